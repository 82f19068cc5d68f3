"""Describes one gradient of a step in the only terms that the planner needs.

`jaxckpt.jit` and `make_train_step` meet losses in very different forms. Both reduce theirs to a
function of flat arrays, so that nothing downstream knows of models, optimizers or pytrees.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.sharding import PartitionSpec

from jaxckpt.accumulation.rows import BatchAnalysis
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_in
from jaxckpt.ir.program import Program, byte_size
from jaxckpt.ir.sharding import scanned_dims
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.reduction import Reduction
from jaxckpt.problem.replicas import Replicas
from jaxckpt.rewrites.half.casting import HalfPrecision, half_type
from jaxckpt.rewrites.tiling.fused.vendors import Vendors

F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Gradient:
    """A loss of flat arrays, which a step differentiates with respect to the first few.

    Attributes:
        name: What messages call the loss.
        trace: Traces the loss on abstract inputs. The program's first output is the loss.
        inputs: The abstract inputs for the whole batch, with their shardings.
        trained: How many of the first inputs get a gradient. With 0 the loss is only evaluated.
        weights: How many of the first inputs belong to the model, trained or not.
        batch_axes: For each input, the axis that holds the batch's rows, or None.
        precision: The half-precision type for matmuls, if the caller asked for one. That changes
            results, so it is a part of the problem and never the planner's decision.
        lazy_reduction: Whether replicas should reduce a split batch's gradients only once a step.
        index: Its position among the step's gradients.
        layout: What the planner has sharded of its inputs.
        padded: By position, the shardings that inputs get only inside the step, as the mesh does
            not divide them.
    """

    name: str
    trace: Callable[[Sequence[jax.ShapeDtypeStruct]], Program]
    inputs: Sequence[jax.ShapeDtypeStruct]
    trained: int
    weights: int
    batch_axes: Sequence[int | None]
    placement: Placement
    precision: str | None
    lazy_reduction: bool
    index: int = 0
    layout: MeshLayout = dataclasses.field(default_factory=MeshLayout)
    padded: Mapping[int, PartitionSpec] = dataclasses.field(default_factory=dict)
    cache: dict[object, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @property
    def params(self) -> Sequence[jax.ShapeDtypeStruct]:
        """The abstract inputs that get a gradient."""
        return self.inputs[: self.trained]

    @functools.cached_property
    def length(self) -> int:
        """The number of rows in the batch, or 1 if no input has a batch axis."""
        return next((x.shape[axis] for x, axis in self.batched), 1)

    @functools.cached_property
    def program(self) -> Program:
        """The loss on the whole batch, before any decision of a plan."""
        return self.traced(self.length)

    @functools.cached_property
    def batch(self) -> BatchAnalysis:
        """The result of following the batch axis through `program`."""
        return BatchAnalysis(self.program, self.trained, self.batch_axes, self.length)

    @functools.cached_property
    def reduction(self) -> Reduction:
        """How the batch and the gradients are spread over the devices."""
        return Reduction(self.placement, self.params, self.batched, self.lazy_reduction)

    @property
    def data_shards(self) -> int:
        """The number of devices among which the batch is divided, by rows or by tokens."""
        names = axes_in([x for x, _ in self.batched]).union(self.layout.rows, self.layout.tokens)
        return self.placement.size(names)

    @functools.cached_property
    def weights_in_use(self) -> list[int]:
        """The whole bytes of each weight that are used at once: one layer's, if it is scanned."""
        scanned = scanned_dims(self.program)
        return [
            byte_size(x) // max(math.prod(x.shape[dim] for dim in scanned[i]), 1)
            for i, x in enumerate(self.inputs[: self.weights])
        ]

    @functools.cached_property
    def vendors(self) -> Vendors:
        """The fused attention kernels that are made for its device."""
        return Vendors(self.placement)

    def identity(self) -> object:
        """Returns what decides its plan besides its operations, such as the names of its layers."""
        scopes = [[frame.name for frame in node.frames] for node in self.program.walk()]
        roles = self.trained, self.weights, self.batch_axes
        return self.inputs, roles, self.precision, self.lazy_reduction, scopes

    def traced(self, rows: int, replicas: Replicas | None = None) -> Program:
        """Traces the loss anew on a batch of `rows`, as one of the `replicas` sees the mesh."""

        def in_precision(inputs: Sequence[jax.ShapeDtypeStruct]) -> Program:
            program = self.trace(inputs)
            return HalfPrecision(half_type(self.precision))(program) if self.precision else program

        inputs = [
            x if axis is None else x.update(shape=(*x.shape[:axis], rows, *x.shape[axis + 1 :]))
            for x, axis in zip(self.inputs, self.batch_axes, strict=True)
        ]
        with self.placement.context():
            return replicas.trace(in_precision, inputs) if replicas else in_precision(inputs)

    @property
    def batched(self) -> list[tuple[jax.ShapeDtypeStruct, int]]:
        """Each abstract input that has rows, with its batch axis."""
        pairs = zip(self.inputs, self.batch_axes, strict=True)
        return [(x, axis) for x, axis in pairs if axis is not None]


def per_gradient(fn: F) -> F:
    """Caches `fn(gradient, *args)` in the gradient, so that all plans share each costly trace.

    `functools.cache` would keep every program alive for as long as the process.
    """

    @functools.wraps(fn)
    def cached(gradient: Gradient, *args: object) -> Any:
        if (fn, args) not in gradient.cache:
            gradient.cache[fn, args] = fn(gradient, *args)
        return gradient.cache[fn, args]

    return cast(F, cached)
