"""Predicts how a program's values are sharded, so that its memory and time are one device's.

On an automatic mesh only XLA knows the shardings, and asking it costs a compilation. But each
operation runs some dimensions of its operands and results over one index. Mesh axes spread through
those groups from the arguments and the constraints, as in XLA's own propagation, and those that
shard the data, by rows or by tokens, go first.
"""

import dataclasses
import math
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from jaxckpt.ir.axes.links import DimensionGroup, dimension_groups, regrouped_dimensions
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import MeshAxis, Node, Program, Split

# A value: the program that it is in, and its number there.
_Value = tuple[Program, int]
# Dimensions of values that share their sharding.
_Group = list[tuple[_Value, int]]
# XLA pads data that a mesh does not divide, such as all tokens but the last. That is expected
# of a dimension with at least this many slices for each device.
_WORTH_PADDING = 4


def split_of(sharding: Any, rank: int, leading: Collection[str] = ()) -> Split:
    """Converts a `NamedSharding` of an array of this rank. Any other sharding splits nothing.

    The mesh axes that are named in `leading` spread before all others.
    """
    sizes = getattr(getattr(sharding, "mesh", None), "shape", {})
    entries = [*getattr(sharding, "spec", ()), *[None] * rank][:rank]
    named = (e if isinstance(e, tuple) else (e,) if isinstance(e, str) else () for e in entries)
    return tuple(
        tuple(MeshAxis(name, sizes[name], name in leading) for name in names if sizes[name] > 1)
        for names in named
    )


def with_shardings(
    program: Program, known: Mapping[int, Split], named: Mapping[str, Split] | None = None
) -> Program:
    """Returns `program` with the sharding of every value, given those of some.

    `known` has them by number, and `named` by their `checkpoint_name`, in nested programs too.
    """
    spread = _Propagation(program, known, named or {})
    if not any(any(split) for split in spread.splits.values()):
        return program
    # Tokens that are flattened together with their rows stay sharded, which takes an all-to-all.
    while spread.sweep(spread.groups, leading_only=True) or spread.sweep(
        spread.regrouped, leading_only=True
    ):
        pass
    while spread.sweep(spread.groups, leading_only=False):
        pass
    return spread.result(program)


def scanned_dims(program: Program) -> dict[int, set[int]]:
    """Maps the position of each input to its dimensions that some scan steps through."""
    spread, found = _Propagation(program, {}, {}), set[tuple[_Value, int]]()

    def seed(program: Program) -> None:
        for node in program.nodes:
            if scan := node.scan:
                found.update(((program, v), 0) for v in node.inputs[scan.consts + scan.carry :])
            for body in node.bodies:
                seed(body)

    seed(program)
    while (
        more := {x for group in spread.groups if found.intersection(group) for x in group} - found
    ):
        found |= more
    return {
        i: {dim for dim in range(len(program.shape(v))) if ((program, v), dim) in found}
        for i, v in enumerate(program.inputs)
    }


def with_shardings_like(program: Program, like: Program) -> Program:
    """Returns `program` with the shardings that follow from the inputs and outputs of `like`.

    Both must have been read from the same jaxpr.
    """
    if not like.splits:
        return program
    ends = zip(program.inputs + program.outputs, like.inputs + like.outputs, strict=True)
    return with_shardings(program, {v: like.split(other) for v, other in ends})


class Exchange(NamedTuple):
    """The work and the communication of one sharded matmul.

    Attributes:
        devices: How many devices share its work.
        scratch: The bytes of the operands that it gathers, and of a result before it is scattered.
        traffic: The bytes that a device receives.
    """

    devices: int = 1
    scratch: int = 0
    traffic: int = 0


def exchange_of(node: Node, program: Program) -> Exchange:
    """Estimates how devices share a matmul, and what they send each other for it.

    Each mesh axis can divide the work along one group of dimensions. An operand that has the axis
    elsewhere, as a fully sharded weight has the batch's, is gathered first.
    """
    if not program.splits:
        return Exchange()
    groups = list(dimension_groups(node, program))
    claims = [(a, group) for group in groups for v, dim in group for a in program.split(v)[dim]]
    owner: dict[str, tuple[MeshAxis, DimensionGroup]] = {}
    for axis, group in sorted(claims, key=lambda claim: not claim[0].leading):
        owner.setdefault(axis.name, (axis, group))
    scratch = traffic = 0
    for v in {*node.inputs[:2], *node.outputs}:
        own = math.prod(a.size for a, group in owner.values() if any(v == w for w, _ in group))
        working = program.sizes[v] * program.shards(v) // own
        if working > program.sizes[v]:
            scratch, traffic = scratch + working, traffic + working
        elif v in node.outputs and own < math.prod(a.size for a, _ in owner.values()):
            traffic += 2 * working  # Partial sums, which every device needs in full.
    return Exchange(math.prod(axis.size for axis, _ in owner.values()), scratch, traffic)


def resharded_bytes(node: Node, program: Program) -> int:
    """Returns what a device receives for a constraint that changes its operand's sharding, or 0."""
    if node.name not in ("sharding_constraint", "reshard"):
        return 0
    (before,), (after,) = node.inputs, node.outputs
    pairs = zip(program.split(before), program.split(after), strict=True)
    # A device slices what it holds, unless some dimension loses a mesh axis.
    moves = any({a.name for a in old} - {a.name for a in new} for old, new in pairs)
    return program.sizes[after] if moves else 0


class _Propagation:
    """The shardings found so far for the values of a program and of its nested programs.

    A `fixed` dimension of a value has a stated sharding, and takes no further mesh axes.
    """

    def __init__(
        self, program: Program, known: Mapping[int, Split], named: Mapping[str, Split]
    ) -> None:
        self._named = named
        self.splits: dict[_Value, list[tuple[MeshAxis, ...]]] = {}
        self.fixed: set[tuple[_Value, int]] = set()
        self._knows_data = any(a.leading for split in known.values() for x in split for a in x)
        self.groups: list[_Group] = []
        self.regrouped: list[_Group] = []
        self._read(program)
        for v, split in known.items():
            self._fix((program, v), split)

    def sweep(self, groups: Sequence[_Group], *, leading_only: bool) -> bool:
        """Spreads mesh axes forward and then backward, and returns whether any value took one."""
        moved = False
        for group in (*groups, *reversed(groups)):
            known = (self.splits[value][dim] for value, dim in group if value in self.splits)
            offered = (axis for axes in known for axis in axes)
            for axis in dict.fromkeys(a for a in offered if a.leading or not leading_only):
                for value, dim in group:
                    moved |= self._offer(value, dim, axis)
        return moved

    def result(self, program: Program) -> Program:
        """Returns `program` with the shardings that were found, in its nested programs too."""
        nodes = tuple(
            node.with_bodies(tuple(map(self.result, node.bodies))) if node.bodies else node
            for node in program.nodes
        )
        found = ((v, self.splits.get((program, v), ())) for v in range(len(program.avals)))
        splits = {v: tuple(split) for v, split in found if any(split)}
        return dataclasses.replace(program, nodes=nodes, splits=splits)

    def _offer(self, value: _Value, dim: int, axis: MeshAxis) -> bool:
        """Shards a dimension over `axis` if it can take that, and returns whether it did."""
        shape = _shape(value)
        split = self.splits.setdefault(value, [()] * len(shape))
        if axis.leading and (plain := axis._replace(leading=False)) in split[dim]:
            split[dim] = tuple(axis if a == plain else a for a in split[dim])
            return True
        if (value, dim) in self.fixed or any(a.name == axis.name for axes in split for a in axes):
            return False
        shards = axis.size * math.prod(a.size for a in split[dim])
        if shape[dim] % shards and not (axis.leading and shape[dim] >= _WORTH_PADDING * shards):
            return False
        split[dim] += (axis,)
        return True

    def _fix(self, value: _Value, split: Split, but: Collection[int] = ()) -> None:
        self.splits[value] = list(split)
        self.fixed.update((value, dim) for dim in range(len(split)) if dim not in but)

    def _stated(self, sharding: Any, rank: int) -> Split:
        """Converts a type's or a constraint's sharding, which does not say what shards the data.

        If no input says so either, the first dimension is taken to, as it is usually the batch.
        """
        return tuple(
            tuple(a._replace(leading=dim == 0 and not self._knows_data) for a in axes)
            for dim, axes in enumerate(split_of(sharding, rank))
        )

    def _read(self, program: Program) -> None:
        """Collects the groups of dimensions and the stated shardings of a program."""
        for v, aval in enumerate(program.avals):
            sharding = getattr(aval, "sharding", None)
            if sharding is not None and sharding.mesh.explicit_axes:  # Its type says so.
                still_open = range(aval.ndim) if sharding.mesh.auto_axes else ()
                self._fix((program, v), self._stated(sharding, aval.ndim), still_open)
        for node in program.nodes:
            for group in dimension_groups(node, program):
                self.groups.append([((program, v), dim) for v, dim in group])
            for group in regrouped_dimensions(node, program):
                self.regrouped.append([((program, v), dim) for v, dim in group])
            named = self._named.get(node.params["name"]) if node.is_a(Op.NAME) else None
            # Under `vmap` a named value has one more dimension, in a place that nothing tells.
            if named is not None and len(named) == len(program.shape(node.outputs[0])):
                self._fix((program, node.outputs[0]), named)
            for v, sharding in _declared(node):
                split = self._stated(sharding, len(program.shape(v)))
                if (program, v) in self.splits:
                    for dim, axis in ((d, a) for d, axes in enumerate(split) for a in axes):
                        self._offer((program, v), dim, axis)
                else:
                    self._fix((program, v), split, _open_dims(node, sharding))
            # The body of a `shard_map` has one device's shapes already.
            for body in node.bodies if node.name != "shard_map" else ():
                self._enter(program, node, body)

    def _enter(self, program: Program, node: Node, body: Program) -> None:
        """Reads a node's body, and groups its inputs and outputs with those of the node."""

        def join(one: _Value, other: _Value) -> None:
            # A scanned array has one more dimension outside the loop.
            ranks = len(_shape(one)), len(_shape(other))
            dims = [range(rank - min(ranks), rank) for rank in ranks]
            if [_shape(one)[d] for d in dims[0]] == [_shape(other)[d] for d in dims[1]]:
                self.groups += ([(one, a), (other, b)] for a, b in zip(*dims, strict=True))

        for outer, inner in node.entering(body):
            join((program, outer), (body, inner))
        self._read(body)
        for outer, inner in zip(node.outputs, body.outputs, strict=False):
            join((program, outer), (body, inner))
        for before, after in node.scan.carries if node.scan else ():
            join((body, before), (body, after))


def _shape(value: _Value) -> tuple[int, ...]:
    return value[0].shape(value[1])


def _open_dims(node: Node, sharding: Any) -> set[int]:
    """Returns the dimensions that a constraint leaves open. JAX versions store them apart."""
    entries = enumerate(getattr(sharding, "spec", ()))
    in_spec = {dim for dim, entry in entries if entry is PartitionSpec.UNCONSTRAINED}
    return in_spec.union(node.params.get("unconstrained_dims", ()))


def _declared(node: Node) -> Iterator[tuple[int, Any]]:
    """Yields each result whose sharding a node states, with that sharding."""
    if node.name == "sharding_constraint":
        yield node.outputs[0], node.params["sharding"]
    elif node.name == "shard_map":
        for v, spec in zip(node.outputs, node.params["out_specs"], strict=True):
            yield v, types.SimpleNamespace(mesh=node.params["mesh"], spec=spec)
