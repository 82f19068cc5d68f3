"""`StepSpec`: what the caller asked to train, as shapes."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxckpt import checks
from jaxckpt.accumulation.batches import BatchAxes
from jaxckpt.devices.placement import Placement, checked_mesh
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.devices.targets import find_target
from jaxckpt.models.partition import Layout, refuse_optimizer_state, split_model
from jaxckpt.recompute.layers import Selector
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.optimizer_state import sharded_like_params
from jaxckpt.training.state import TrainState, assemble, merge_arrays
from jaxckpt.training.update import Updater
from jaxckpt.types import Arrays, Batch, Key, LossFn, Model, PyTree, Wrt


@dataclasses.dataclass(frozen=True, eq=False)
class StepSpec:
    """All that the caller asked to train, with abstract arrays that have their shardings.

    Attributes:
        given_bytes: What the caller's model and batch take of the device already.
        held_bytes: What the caller may keep there beside the step's own state and batch: those
            arrays, and the real model that will take an abstract one's place.
        lazy: Whether replicas reduce their gradients once a step.
        layers: The caller's `layers=`, if they named any.
        state_like: The parameters, sharded as the optimizer's state is, if that differs.
    """

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    layout: Layout
    params: Arrays
    rest: Arrays
    batch: Batch
    axes: BatchAxes
    placement: Placement
    given_bytes: int
    arithmetic: Arithmetic = dataclasses.field(default_factory=Arithmetic)
    donate: bool = True
    return_gradients: bool = False
    lazy: bool = True
    layers: Sequence[Selector] | None = None
    held_bytes: int = 0
    state_like: Arrays = None

    @functools.cached_property
    def key(self) -> jax.ShapeDtypeStruct:
        return self.placement.abstract(jax.eval_shape(jax.random.key, 0))

    @property
    def args(self) -> tuple[Arrays, Arrays, Batch, Key]:
        """The abstract arguments of the objective."""
        return self.params, self.rest, self.batch, self.key

    @functools.cached_property
    def updater(self) -> Updater:
        return Updater(self.arithmetic.optimizer(self.optimizer), self.layout)

    @functools.cached_property
    def state(self) -> TrainState:
        """The abstract state that the step takes and returns."""
        with self.placement.context():
            opt_state = self.updater.state_like(self.params)
        count = self.placement.abstract(jax.ShapeDtypeStruct((), jnp.int32))
        model = merge_arrays(self.layout, self.params, self.rest)
        owners = self.params if self.state_like is None else self.state_like
        return assemble(
            self.layout, (count, model, sharded_like_params(opt_state, owners), self.key)
        )

    def state_with(self, on_host: Collection[int]) -> TrainState:
        """Returns the abstract state, with its leaves at these positions in the host's memory."""
        leaves, form = jax.tree.flatten(self.state)
        for i in on_host:
            leaves[i] = self.placement.on_host(leaves[i])
        return jax.tree.unflatten(form, leaves)

    def in_half(self) -> "StepSpec":
        """Returns this spec with the half precision that the device is fast in."""
        arithmetic = dataclasses.replace(self.arithmetic, precision=self.placement.hardware.half)
        return dataclasses.replace(self, arithmetic=arithmetic)


def specify(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    model: Model,
    batch: Batch,
    wrt: Wrt = None,
    target: str | None = None,
    batch_axis: PyTree = 0,
    mesh: Mesh | None = None,
) -> StepSpec:
    """Checks the caller's model and batch, and describes them without keeping any array."""
    checks.loss_function(loss_fn)
    axes = BatchAxes.of(batch, batch_axis)
    axes.length(batch)  # This raises if the batch's arrays disagree.
    layout, params, rest = split_model(model, wrt)
    refuse_optimizer_state(model, layout, wrt)
    placement = Placement.of(
        params,
        rest,
        batch,
        target=None if target is None else find_target(target),
        mesh=checked_mesh(mesh, target),
    )
    given = placement.bytes_in((params, rest, batch))
    is_abstract = [isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((params, rest))]
    params, rest = placement.abstract((params, rest))
    to_come = tree_bytes(list(itertools.compress(jax.tree.leaves((params, rest)), is_abstract)))
    batch = placement.abstract(batch, is_batch=True)
    return StepSpec(
        loss_fn,
        optimizer,
        layout,
        params,
        rest,
        batch,
        axes,
        placement,
        given,
        held_bytes=given + to_come,
    )
