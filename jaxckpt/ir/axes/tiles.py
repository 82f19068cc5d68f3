"""Runs a program on some slices of an axis, and gives exactly their share of its results.

Tracing the user's function again on smaller arrays would change its constants, positions and random
draws. So the whole program's own operations are bound to smaller shapes, and an `iota` or a draw
gives the numbers that belong to the tile's place in the whole.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt.ir import nesting
from jaxckpt.ir.axes import kernels, ragged
from jaxckpt.ir.axes.analysis import Axes, TileRun, rule_axes
from jaxckpt.ir.axes.states import SUM, Mapped, State
from jaxckpt.ir.derivatives import Rule, with_traced_rule
from jaxckpt.ir.evaluate import evaluate
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.types import Value

Shape = tuple[int, ...]
# The parameters that hold a result's shape.
_SHAPES = dict.fromkeys(("broadcast_in_dim", "empty"), "shape")
_SHAPES |= {"reshape": "new_sizes", "dynamic_slice": "slice_sizes"}


@dataclasses.dataclass(frozen=True)
class Tile:
    """A selection of `size` of the `length` slices of an axis.

    The axis is viewed as `shards` equal runs, and the tile takes `size // shards` slices of each,
    from `start` on. So a tile of a sharded array stays on the devices that hold it.

    With several `replicas`, the runs are those of one replica's part of the axis. Each replica's
    starts then follow the last one's, so that only the very first tile starts at 0.

    A tile that runs under a `vmap` over shards is `on` their mesh axes, which it cannot use again.
    """

    length: int
    size: int
    shards: int
    start: Value
    replicas: int = 1
    on: tuple[str, ...] = ()

    def shape(self, whole: Shape, state: State) -> Shape:
        """Returns the shape in this tile of a value whose shape is `whole`."""
        if not isinstance(state, Mapped):
            return whole
        return _with(whole, state.dim, whole[state.dim] // self.length * self.size)

    def cut(self, x: Value, state: State) -> Value:
        """Returns the tile's share of a whole array. A term of a sum goes to the first alone."""
        if state == SUM:
            return jnp.where(self.start == 0, x, jnp.zeros_like(x))
        if not isinstance(state, Mapped):
            return x
        if self.replicas > 1:
            own = self.length // self.replicas
            replica, start = jnp.divmod(self.start, own // self.shards)
            x = Tile(self.length, own, 1, replica * own).cut(x, state)
            return Tile(own, self.size, self.shards, start).cut(x, state)
        share = self._share(*self._in_runs(jnp.asarray(x), state, self.length))
        return share.reshape(self.shape(jnp.shape(x), state))

    def paste(self, whole: jax.Array, part: jax.Array, state: Mapped) -> jax.Array:
        """Returns `whole` with the tile's slices replaced by `part`."""
        runs, axis = self._in_runs(whole, state, self.length)
        share = self._in_runs(part, state, self.size)[0]
        return lax.dynamic_update_slice_in_dim(runs, share, self.start, axis).reshape(whole.shape)

    def _share(self, runs: jax.Array, axis: int) -> jax.Array:
        """Returns the tile's slices of the runs that `axis` steps through."""
        return lax.dynamic_slice_in_dim(runs, self.start, self.size // self.shards, axis)

    def _in_runs(self, x: jax.Array, state: Mapped, length: int) -> tuple[jax.Array, int]:
        """Reshapes `x` so that one axis steps through each shard's run, and returns that too."""
        outer = x.shape[state.dim] // (length * state.inner)
        before, after = (
            [n for n in sizes if n != 1] for sizes in ((outer, self.shards), (state.inner,))
        )
        shape = _with(x.shape, state.dim, *before, length // self.shards, *after)
        return x.reshape(shape), state.dim + len(before)


def run_tile(
    axes: Axes, tile: Tile, args: Sequence[Value], *, with_rules: bool = True
) -> list[Value]:
    """Runs a program on one tile, and returns its outputs in their `wanted` states.

    Args:
        args: The inputs. Those that are mapped along the axis are already cut to the tile.
        with_rules: Whether custom derivatives keep their rules, or give only their values.
    """
    program, runs = axes.program, axes.demand[0]
    # Each value is held in every state in which it has been made.
    values: dict[int, dict[State, Value]] = {v: {None: x} for v, x in program.given.items()}
    values |= {v: {axes.states.get(v): x} for v, x in zip(program.inputs, args, strict=True)}

    def read(held: dict[State, Value], state: State) -> Value:
        return held[state] if state in held else tile.cut(held[None], state)

    def apply(node: Node, operands: list[Value]) -> list[Value]:
        made: list[dict[State, Value]] = [{} for _ in node.outputs]
        for match in runs.get(node, ()):
            given = list(map(read, operands, match.operands))
            results = _apply(node, program, match, tile, given, with_rules)
            for held, state, result in zip(made, match.results, results, strict=True):
                held[state] = result
        return made

    evaluate(program, values, apply=apply)
    return [
        jnp.asarray(read(values[v], s)) for v, s in zip(program.outputs, axes.wanted, strict=True)
    ]


def _apply(
    node: Node, program: Program, match: TileRun, tile: Tile, args: list[Value], with_rules: bool
) -> list[Value]:
    """Runs one node on a tile, with the parameters that hold shapes or positions adjusted."""
    if match.bodies:
        with node.scope():
            return _nested(node, match, tile, args, with_rules)
    if tile.on and node.name == "sharding_constraint":
        return node.with_changed(sharding=_off(node.params["sharding"], tile.on)).apply(args)
    if tile.on and node.name == "threefry2x32":  # A tile of rows has made it of a draw.
        return node.apply([*args[:2], *_mapped_alike(*args[2:])])
    state = next((s for s in match.results if isinstance(s, Mapped)), None)
    if node.scan and any(isinstance(s, Mapped) for s in match.operands):
        return node.with_changed(length=len(args[-1])).apply(args)
    if state is None:
        return node.apply(args)
    if node.is_a(Op.KERNEL, Op.CUDNN, Op.VMAPPED):
        shapes = list(map(tile.shape, map(program.shape, node.outputs), match.results))
        return node.with_changed(**kernels.resized(node, match.results, shapes)).apply(args)
    if node.is_a(Op.RAGGED_DOT) and match.operands[1] is None:  # The rows are cut, not a batch.
        count = program.shape(node.inputs[0])[ragged.row_dim(node)]
        with node.scope():
            positions = tile.cut(lax.iota(np.int32, count), Mapped(0, state.inner))
            args = [*args[:2], ragged.sizes_among(jnp.asarray(args[2]), positions)]
    whole = program.shape(node.outputs[0])
    shape = tile.shape(whole, state)
    if node.name == "iota":
        dim = node.params["dimension"]
        return [_positions(whole, dim, node.params["dtype"], tile, state)]
    if node.is_a(Op.RANDOM_BITS) and not any(match.operands):
        with node.scope():
            return [_random_bits(args[0], whole, node.params["bit_width"], tile, state)]
    changes: dict[str, object] = {_SHAPES[node.name]: shape} if node.name in _SHAPES else {}
    if node.name == "slice":
        strides, start = node.params["strides"], node.params["start_indices"][state.dim]
        if strides and strides[state.dim] > 1:
            stop = jnp.shape(args[0])[state.dim]
        else:
            start = start // tile.length * tile.size
            stop = start + shape[state.dim]
        for key, index in {"start_indices": start, "limit_indices": stop}.items():
            changes[key] = _with(node.params[key], state.dim, index)
    elif node.name == "split" and node.params["axis"] == state.dim:
        changes["sizes"] = tuple(int(n) // tile.length * tile.size for n in node.params["sizes"])
    elif node.name == "gather":
        changes["slice_sizes"] = tuple(map(min, node.params["slice_sizes"], jnp.shape(args[0])))
    return node.with_changed(**changes).apply(args)


def _nested(
    node: Node, match: TileRun, tile: Tile, args: list[Value], with_rules: bool
) -> list[Value]:
    """Runs a loop, a branch, a checkpoint or a custom derivative with its bodies on the tile."""
    is_custom = node.is_a(Op.CUSTOM_DERIVATIVE)

    def runner(body: Program, _: object = None) -> nesting.Function:
        axes = match.bodies[node.bodies.index(body)]
        return lambda *xs: run_tile(axes, tile, xs, with_rules=with_rules and not is_custom)

    if nesting.is_control_flow(node):
        return nesting.control_flow(node, args, runner)
    if node.is_a(Op.LINEAR_SOLVE):
        return nesting.linear_solve(node, args, runner)
    if not is_custom:
        return nesting.wrapped_as(node, runner(node.bodies[0]))(*args)
    if not with_rules:
        return runner(node.bodies[0])(*args)

    # A rule runs after the trace in which it was made, so it takes `start` as an argument.
    def primal(start: Value, *xs: Value) -> list[Value]:
        moved = dataclasses.replace(tile, start=start)
        return run_tile(match.bodies[0], moved, xs, with_rules=False)

    def of_rule(rule: Rule, outputs: slice, start: Value, *xs: Value) -> list[Value]:
        axes = rule_axes(node, rule, match, tile.length)
        program = dataclasses.replace(axes.program, outputs=axes.program.outputs[outputs])
        axes = dataclasses.replace(axes, program=program, wanted=axes.wanted[outputs])
        # The custom derivatives that a rule calls count in a second derivative.
        return run_tile(axes, dataclasses.replace(tile, start=start), xs)

    return with_traced_rule(node, primal, of_rule)(tile.start, *args)


def _positions(whole: Shape, dim: int, dtype: np.dtype, tile: Tile, state: Mapped) -> jax.Array:
    """Returns the tile of an array that holds each element's index along `dim`."""
    shape = tile.shape(whole, state)
    if dim != state.dim:
        return lax.broadcasted_iota(dtype, shape, dim)
    own = tile.cut(lax.iota(dtype, whole[dim]), Mapped(0, state.inner))
    return lax.broadcast_in_dim(own, shape, (dim,))


def _random_bits(key: jax.Array, whole: Shape, width: int, tile: Tile, state: Mapped) -> jax.Array:
    """Returns the tile of a whole draw. Threefry makes each number from its flat index alone."""
    high = low = jnp.zeros(tile.shape(whole, state), np.uint32)
    for dim in range(key.ndim, len(whole)):
        index = _positions(whole, dim, np.dtype(np.uint32), tile, state)
        stride = math.prod(whole[dim + 1 :])
        term = index * np.uint32(stride % 2**32)
        low += term
        if math.prod(whole[key.ndim :]) > 2**32:
            high += _high_word(index, stride) + (low < term).astype(np.uint32)
    if tile.replicas > 1 or tile.on:
        high, low = _mapped_alike(high, low)
    data = jax.random.key_data(key)
    words = (lax.broadcast_in_dim(data[..., i], low.shape, range(key.ndim)) for i in (0, 1))
    high, low = threefry2x32_p.bind(*words, high, low)
    return (high ^ low).astype(f"uint{width}")


def _mapped_alike(high: Value, low: Value) -> tuple[Value, Value]:
    """Makes `high` depend on `low`. Under `vmap`, JAX's cipher fails if only one is mapped."""
    return high + low * np.uint32(0), low


def _off(sharding: NamedSharding, names: Collection[str]) -> NamedSharding:
    """Returns `sharding` without the mesh axes in `names`."""

    def entry(axes: Any) -> Any:
        if axes is PartitionSpec.UNCONSTRAINED:
            return axes
        return tuple(name for name in jax.tree.leaves(axes) if name not in names) or None

    return sharding.update(spec=PartitionSpec(*map(entry, sharding.spec)))


def _high_word(x: jax.Array, factor: int) -> jax.Array:
    """Returns bits 32 to 63 of `x * factor`, from 16-bit halves, as x64 may be disabled."""
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    (a, b), (c, d) = (x >> half, x & mask), np.array(divmod(factor % 2**32, 2**16), np.uint32)
    middle = ((b * d) >> half) + ((a * d) & mask) + ((b * c) & mask)
    carried = ((a * d) >> half) + ((b * c) >> half) + (middle >> half)
    return a * c + carried + x * np.uint32(factor >> 32)


def _with(shape: Sequence[int], dim: int, *sizes: int) -> Shape:
    """Returns `shape` with `sizes` in place of dimension `dim`."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])
