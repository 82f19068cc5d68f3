"""Turns one call of a jitted function into a step for the planner: shapes on chosen devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxckpt.accumulation.batches import BatchAxes
from jaxckpt.config import MemoryConfig
from jaxckpt.devices.placement import Placement, meshes_to_try
from jaxckpt.devices.shardings import axes_in, is_on_host
from jaxckpt.devices.targets import find_target
from jaxckpt.fallbacks import first_that_works
from jaxckpt.jitting import arguments as parts
from jaxckpt.jitting.arguments import Arguments, ArgumentSet
from jaxckpt.jitting.losses import Shape, StepContext
from jaxckpt.jitting.mesh_step import MeshStep
from jaxckpt.jitting.request import Request
from jaxckpt.jitting.user_step import UserStep
from jaxckpt.problem.options import Options
from jaxckpt.types import PyTree, Value


class JitSettings(NamedTuple):
    """The arguments of `jit` that are jaxckpt's own, once they are checked."""

    memory: MemoryConfig
    target: str | None
    mesh: Mesh | None
    options: Options
    batch_axis: PyTree
    precision: str | None
    tune: float
    capture_grads: bool


def requests_for(
    fn: Callable[..., Any],
    settings: JitSettings,
    options: dict[str, Any],
    compiler_options: dict[str, Any],
    arguments: Arguments,
    *,
    is_nnx: bool,
    hides: bool,
) -> list[Callable[[], Request]]:
    """Lists the ways to describe a call of `fn`, one for each mesh that it may be traced on.

    The other arguments are as for `Request`.
    """

    def on(mesh: Mesh | None) -> Request:
        abstract, context = _described(arguments, settings._replace(mesh=mesh), options)
        captures = settings.capture_grads
        return Request(fn, abstract, options, compiler_options, context, is_nnx, hides, captures)

    static = ArgumentSet(options["static_argnums"], options["static_argnames"])
    meshes = meshes_to_try(settings.mesh, parts.arrays_in(static.blanked(arguments)))
    return [functools.partial(on, mesh) for mesh in meshes]


def step_for(requests: Sequence[Callable[[], Request]]) -> UserStep:
    """Traces the first of a call's `requests_for` that JAX accepts."""
    return first_that_works([functools.partial(lambda x: _traced(x()), x) for x in requests])


def _described(
    arguments: Arguments, settings: JitSettings, options: dict[str, Any]
) -> tuple[Arguments, StepContext]:
    """Describes a call by its shapes and shardings, on the devices that it is planned for."""
    static = ArgumentSet(options["static_argnums"], options["static_argnames"])
    dynamic, statics = static.blanked(arguments), static.among(arguments)
    real, abstract = parts.arrays_in(dynamic), parts.mapped(parts.stand_in, dynamic)
    # `in_shardings` has no entries for static arguments.
    positional = tuple(x for i, x in enumerate(abstract[0]) if i not in statics)
    given = _as_given((positional, abstract[1]), options.get("in_shardings"))
    arrays = parts.arrays_in(given)
    target = None if settings.target is None else find_target(settings.target)
    if target:  # There each array gets a sharding, which JAX wants to agree with `in_shardings`.
        sharded = iter(given[0])
        args = tuple(x if i in statics else next(sharded) for i, x in enumerate(abstract[0]))
        abstract = args, abstract[1]
    placement = Placement.of(arrays, target=target, mesh=settings.mesh)
    if options.get("in_shardings") is not None:
        placement = dataclasses.replace(placement, may_shard=False)
    if not (placement.attached or placement.mesh) and all(map(is_on_host, arrays)):
        # A stand-in for a host array names no absent device, so a mesh has to.
        placement = dataclasses.replace(placement, mesh=Mesh([placement.device], ("device",)))

    def placed(x: Value) -> Value:
        if not (placement.target or settings.mesh or is_on_host(x)):
            return x
        moved = placement.abstract(x).update(weak_type=x.weak_type)
        return placement.on_host(moved) if is_on_host(x) else moved

    stand_ins = [
        placement.on_host(moved) if is_on_host(x) else moved
        for x, moved in zip(arrays, placement.abstract(arrays), strict=True)
    ]
    context = StepContext(
        placement=placement,
        arrays=stand_ins,
        given_bytes=placement.bytes_in(real),
        precision=settings.precision,
        lazy_reduction=settings.memory.lazy_gradients,
        batch_axis=_batch_axes(settings.batch_axis, abstract[0]),
    )
    return parts.replaced(parts.mapped(placed, abstract), statics), context


def _traced(request: Request) -> UserStep:
    """Traces a call. Where the planner may shard on an explicit mesh, it tries several ways.

    JAX finds much of a model for one device ambiguous there, but a model that names the mesh's axes
    or closes over its arrays can be traced nowhere else.
    """
    placement, given = request.context.placement, request.flat_arguments
    if not (placement.may_shard and placement.automatic.user_mesh):
        return (MeshStep if placement.mesh else UserStep)(request)

    def replicated(on: Placement) -> MeshStep:
        place = functools.partial(
            parts.mapped, lambda x: x.update(sharding=on.sharding(PartitionSpec()))
        )
        arguments = request.chosen("static").on_others(place, request.arguments)
        arrays = [parts.placed_on(on, x) for x in request.context.arrays]
        context = dataclasses.replace(request.context, placement=on, arrays=arrays)
        return MeshStep(
            dataclasses.replace(
                request, arguments=arguments, context=context, given=given, traced_on=on
            )
        )

    ways = [functools.partial(replicated, on) for on in (placement.automatic, placement)]
    return first_that_works([lambda: MeshStep(request), *ways] if axes_in(given) else ways)


def _batch_axes(batch_axis: PyTree, args: tuple[Any, ...]) -> int | list[tuple[Shape, int | None]]:
    """Returns `batch_axis` if it is one axis, or else each positional array's shape and axis."""
    if type(batch_axis) is int:
        return batch_axis
    prefix = tuple(batch_axis) if isinstance(batch_axis, list) else batch_axis
    dims = BatchAxes.of(args, prefix).dims
    return [(getattr(x, "shape", ()), i) for x, i in zip(jax.tree.leaves(args), dims, strict=True)]


def _as_given(arguments: Arguments, in_shardings: PyTree) -> PyTree:
    """Returns the abstract arguments, with the shardings that `in_shardings` gives them."""

    def apply(sharding: Any, part: PyTree) -> PyTree:
        if isinstance(sharding, PartitionSpec):
            sharding = jax.sharding.NamedSharding(jax.sharding.get_mesh(), sharding)
        if not isinstance(sharding, jax.sharding.Sharding):
            return part
        return parts.mapped(lambda x: x.update(sharding=sharding), part)

    prefix = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
    try:
        return jax.tree.map(apply, prefix, arguments[0], is_leaf=lambda x: x is None), arguments[1]
    except ValueError:  # JAX says better what is wrong with them, when it traces.
        return arguments
