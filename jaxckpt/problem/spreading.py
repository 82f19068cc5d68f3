"""Works out the sharding of each input of a loss under a `MeshLayout`.

Nothing here goes by an array's name. The tokens are the axis of the batch along which most of the
model's matmuls can be divided. A weight is cut along its longest axis, but never along the one that
a scan steps through, since each device could then no longer gather one layer at a time.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import jax

from jaxckpt.devices.shardings import axes_in, sharded_over, spec_of
from jaxckpt.ir import params
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import MeshAxis, Program
from jaxckpt.ir.sharding import scanned_dims, with_shardings
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.layout import MeshLayout

# A collective for an array with fewer elements than this costs more than the array does.
_SMALLEST = 1024
# An axis of features is in the result of up to half of the matmuls, and one of tokens in all.
_CARRIED = 0.6


def laid_out(gradient: Gradient, layout: MeshLayout) -> Gradient:
    """Returns the gradient with its inputs sharded by `layout`, but for those that are already."""
    placement = gradient.placement
    weights = sharded_weights(gradient, layout.weights)
    tokens = token_axes(gradient, placement.size(layout.tokens)) if layout.tokens else {}
    inputs, padded = list(weights), {}
    for i, axis in enumerate(gradient.batch_axes):
        if axis is None or axes_in(x := inputs[i]):
            continue
        wanted = {axis: layout.rows if x.shape[axis] >= placement.size(layout.rows) else ()}
        wanted |= {tokens[i]: layout.tokens} if i in tokens else {}
        axes = [wanted.get(dim, ()) for dim in range(x.ndim)]
        # An argument's shards must be equal. Values inside the step may be padded.
        even = [() if n % placement.size(a) else a for n, a in zip(x.shape, axes, strict=True)]
        inputs[i] = x.update(sharding=placement.sharding(spec_of(even)))
        if even != axes:
            padded[i] = spec_of(axes)
    return dataclasses.replace(
        gradient,
        inputs=inputs,
        placement=dataclasses.replace(placement, gathered_over=layout.weights),
        layout=layout,
        padded=padded,
    )


def sharded_weights(
    gradient: Gradient, names: Sequence[str], *, further: bool = False
) -> list[jax.ShapeDtypeStruct]:
    """Returns the gradient's inputs, with the model's sharded over the mesh axes `names`.

    Those that the user has sharded stay as they are, or with `further` take the axes they lack.
    """
    scanned = _scanned(gradient) if names else {}
    return [
        spread(x, names, scanned.get(i, ()))
        if i < gradient.weights and (further or not axes_in(x))
        else x
        for i, x in enumerate(gradient.inputs)
    ]


def spread(
    x: jax.ShapeDtypeStruct, names: Sequence[str], scanned: Collection[int]
) -> jax.ShapeDtypeStruct:
    """Shards a weight over those of `names` that it lacks, along no `scanned` dimension."""
    if x.size < _SMALLEST or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return x
    return sharded_over(x, [name for name in names if name not in axes_in(x)], but=scanned)


@per_gradient
def token_axes(gradient: Gradient, count: int) -> dict[int, int]:
    """Finds the axis, other than the rows, along which the model can run on `count` devices.

    Returns:
        Its dimension in each input of the batch that has it, or nothing if there is no such axis.
    """
    program, probe = gradient.program, MeshAxis("tokens", count, leading=True)
    batch = {i: axis for i, axis in enumerate(gradient.batch_axes) if axis is not None}
    best, most = {}, _CARRIED * _matmul_flops(program, lambda *_: True)
    seen: set[tuple[int, int]] = set()
    for i, rows in batch.items():
        shape = gradient.inputs[i].shape
        for dim, length in enumerate(shape):
            if dim == rows or length < count or (i, dim) in seen:
                continue
            split = tuple((probe,) if d == dim else () for d in range(len(shape)))
            sharded = with_shardings(program, {program.inputs[i]: split})
            found = {
                j: d
                for j in batch
                for d, axes in enumerate(sharded.split(program.inputs[j]))
                if axes and d != batch[j]
            }
            seen.update(found.items())
            if (flops := _matmul_flops(sharded, lambda body, v: body.shards(v) > 1)) > most:
                best, most = found, flops
    return best


def _matmul_flops(program: Program, counts: Callable[[Program, int], bool]) -> float:
    """Adds up the FLOPs of the matmuls, in loops too, whose result `counts`."""
    return math.fsum(
        params.matmul_flops(node, program) * counts(program, node.outputs[0])
        if node.is_a(Op.MATMUL)
        else params.iterations(node) * sum(_matmul_flops(x, counts) for x in node.bodies)
        for node in program.nodes
    )


@per_gradient
def _scanned(gradient: Gradient) -> dict[int, set[int]]:
    return scanned_dims(gradient.program)
