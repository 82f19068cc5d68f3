"""Reads jaxprs into flat programs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import ad_checkpoint
from jax.extend import core, source_info_util

from jaxckpt.callers import LIBRARIES, OURS, PACKAGES
from jaxckpt.ir import masking, versions
from jaxckpt.ir.flow import needed
from jaxckpt.ir.primitives import Op, families
from jaxckpt.types import Aval, Policy, PyTree, Value

Jaxpr = Any  # Open or closed: the lines differ in which a parameter holds.
# Constants of up to this many bytes are part of the code on every line of JAX.
_TINY = 32


class MeshAxis(NamedTuple):
    """`leading` marks an axis that divides the batch's rows."""

    name: str
    size: int
    leading: bool = False


# The mesh axes that divide each of a value's dimensions.
Split = tuple[tuple[MeshAxis, ...], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """One entry into a named scope or a jitted function. Two entries are never equal."""

    name: str
    jitted: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One equation, with its values numbered within a `Program`. `callers` are inlined calls."""

    eqn: core.JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    frames: tuple[Frame, ...]
    name_stack: source_info_util.NameStack
    callers: tuple[core.JaxprEqn, ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return versions.spelling(self.eqn)[0]

    @functools.cached_property
    def params(self) -> versions.Params:
        return versions.spelling(self.eqn)[1]

    @functools.cached_property
    def families(self) -> frozenset[Op]:
        return families(self.name)

    def is_a(self, *ops: Op) -> bool:
        return not self.families.isdisjoint(ops)

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects)

    @property
    def prints(self) -> bool:
        """Whether the node is or holds a debug callback."""
        return any(map(versions.is_printing, self.eqn.effects))

    @functools.cached_property
    def repeatable(self) -> bool:
        """Whether the node may stand inside a `jax.checkpoint`."""
        if any(is_ref(var.aval) for var in (*self.eqn.invars, *self.eqn.outvars)):
            return False
        return all(map(versions.is_repeatable, self.eqn.effects))

    @property
    def source(self) -> str:
        """The user's file and line that made the node, or else a library's."""
        stacks: Any = (eqn.source_info.traceback for eqn in (self.eqn, *self.callers))
        places = [frame for stack in stacks if stack for frame in stack.frames]
        own = (
            f"{f.file_name}:{f.line_num}" for f in places if not f.file_name.startswith(LIBRARIES)
        )
        others = (
            f"{f.file_name.removeprefix(PACKAGES + os.sep)}:{f.line_num}"
            for f in places
            if not f.file_name.startswith((jax.__path__[0] + os.sep, OURS, "<frozen"))
        )
        return next(own, None) or next(others, "an unknown line")

    @functools.cached_property
    def bodies(self) -> tuple[Program, ...]:
        """The programs that the node calls: a loop's body, a `cond`'s branches."""
        if self.is_a(Op.OUR_KERNEL):  # Its insides depend on the machine, and it states its cost.
            return ()
        return tuple(read(jaxpr, expand=False) for jaxpr in jaxprs_in(self.params))

    def walk(self) -> Iterator[Node]:
        """The node, and every node in the programs that it calls."""
        yield self
        for body in self.bodies:
            yield from body.walk()

    def entering(self, body: Program) -> Iterator[tuple[int, int]]:
        """Each operand that goes into the body, with its number there."""
        return zip(self.inputs[::-1], body.inputs[::-1], strict=False)

    def unscoped(self) -> Node:
        """The node without its scopes, for one who enters them again."""
        return dataclasses.replace(self, name_stack=source_info_util.new_name_stack())

    def with_changed(self, **params: object) -> Node:
        return (
            dataclasses.replace(self, eqn=self.eqn.replace(params=self.params | params))
            if params
            else self
        )

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """What is traced in this context has the node's scopes and source line."""
        stack = source_info_util.current_name_stack() + self.name_stack
        return source_info_util.user_context(self.eqn.source_info.traceback, name_stack=stack)

    def with_bodies(self, bodies: tuple[Program, ...]) -> Node:
        """Returns a copy of this node in which `bodies` describe the programs that it calls."""
        node = dataclasses.replace(self)
        vars(node)["bodies"] = bodies
        return node

    def expanded_bodies(self) -> tuple[Program, ...]:
        return tuple(read(jaxpr, expand=True) for jaxpr in jaxprs_in(self.params))

    @functools.cached_property
    def scan(self) -> Scan | None:
        """The node as a loop whose iterations can be recomputed, if it is one."""
        if self.name != "scan" or not self.repeatable or self.params["length"] < 1:
            return None
        (body,) = self.bodies
        options = (self.params[key] for key in ("length", "reverse", "unroll"))
        return Scan(body, *versions.scan_counts(self.params), *options)

    def verdict(self, policy: Policy) -> Literal["recomputed", "kept", "offloaded"]:
        """What a checkpoint policy does with the node's results."""
        primitive = core.primitives.name_p if self.is_a(Op.NAME) else self.eqn.primitive
        answer = policy(primitive, *(v.aval for v in self.eqn.invars), **self.params)
        if isinstance(answer, ad_checkpoint.Offloadable):
            return "offloaded"
        return "kept" if answer and answer is not ad_checkpoint.Recompute else "recomputed"

    def apply(self, args: Sequence[Value]) -> list[Value]:
        eqn = self.eqn
        with self.scope(), eqn.ctx.manager:
            if self.is_a(Op.NAME):  # Under `jax_remat3` the equation holds its operand's type.
                return [ad_checkpoint.checkpoint_name(args[0], self.params["name"])]
            result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        return list(result) if eqn.primitive.multiple_results else [result]


@dataclasses.dataclass(frozen=True)
class Scan:
    """A `lax.scan`. Its inputs are `consts` constants, `carry` carries, then the scanned arrays."""

    body: Program
    consts: int
    carry: int
    length: int
    reverse: bool
    unroll: int

    @property
    def carries(self) -> list[tuple[int, int]]:
        """Each carry's numbers in the body, going in and coming out."""
        return list(
            zip(self.body.inputs[self.consts :], self.body.outputs[: self.carry], strict=False)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr with its `jit` calls inlined, its dead code dropped and its values numbered.

    `splits` holds the values that are known to be sharded. `avals` are always whole arrays.
    `calls` holds each inlined `jit` as the one node that it was.
    """

    avals: Sequence[Aval]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    literals: dict[int, Value]
    closed_over: dict[int, Value]
    nodes: tuple[Node, ...]
    splits: Mapping[int, Split] = dataclasses.field(default_factory=dict)
    calls: Mapping[Frame, Node] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def calls_at(self) -> dict[int, list[tuple[int, Node]]]:
        """The calls that start at each node, outermost first, and where each stops."""
        starts: dict[Frame, int] = {}
        stops: dict[Frame, int] = {}
        for i, node in enumerate(self.nodes):
            for frame in (frame for frame in node.frames if frame in self.calls):
                starts.setdefault(frame, i)
                stops[frame] = i + 1
        found: dict[int, list[tuple[int, Node]]] = {}
        for frame, start in starts.items():
            found.setdefault(start, []).append((stops[frame], self.calls[frame]))
        return found

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The bytes of each value on one device."""
        return [byte_size(aval) // self.shards(v) for v, aval in enumerate(self.avals)]

    @functools.cached_property
    def given(self) -> dict[int, Value]:
        return self.literals | self.closed_over

    def shape(self, v: int) -> tuple[int, ...]:
        return getattr(self.avals[v], "shape", ())

    def split(self, v: int) -> Split:
        return self.splits.get(v) or ((),) * len(self.shape(v))

    def shards(self, v: int) -> int:
        return math.prod(axis.size for axes in self.splits.get(v, ()) for axis in axes)

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """The last node that reads each value. An output is read after every node."""
        last = {v: i for i, node in enumerate(self.nodes) for v in node.inputs}
        return last | dict.fromkeys(self.outputs, len(self.nodes))

    def boundary(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """The values that a range of nodes takes in, and those that it hands on."""
        nodes = self.nodes[start:stop]
        made = dict.fromkeys(v for node in nodes for v in node.outputs)
        used = dict.fromkeys(v for node in nodes for v in node.inputs)
        taken = [v for v in used if v not in made and v not in self.literals]
        return taken, [v for v in made if self.last_use.get(v, -1) >= stop]

    def part(self, start: int, stop: int, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        """A range of nodes as a program of its own, with the same numbers."""
        nodes = self.nodes[start:stop]
        return dataclasses.replace(self, inputs=(*inputs,), outputs=(*outputs,), nodes=nodes)

    @functools.cached_property
    def only_scanned(self) -> frozenset[int]:
        """The values whose one use is to be sliced by a scan, as stacked weights are."""
        uses = Counter((*self.outputs, *(v for node in self.nodes for v in node.inputs)))
        scanned = (n.inputs[n.scan.consts + n.scan.carry :] for n in self.nodes if n.scan)
        return frozenset(v for values in scanned for v in values if uses[v] == 1)

    def walk(self) -> Iterator[Node]:
        """Every node, those in nested programs included."""
        for node in self.nodes:
            yield from node.walk()

    def constants(self) -> list[Value]:
        """The arrays that the program closes over, in nested programs too, each once."""
        used = self.last_use
        found = [x for v, x in self.given.items() if v in used and byte_size(self.avals[v]) > _TINY]
        for node in self.nodes:
            bodies = node.expanded_bodies() if node.is_a(Op.OUR_KERNEL) else node.bodies
            found += (x for body in bodies for x in body.constants())
        return list({id(x): x for x in found}.values())

    def with_params(self, edit: Callable[[Any], Any]) -> Program:
        """The program with `edit` applied to each parameter of each equation, nested ones too.

        It must change no value's type.
        """

        def edited(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(edited, value))
            if isinstance(value, core.Jaxpr):
                return value.replace(eqns=[equation(eqn) for eqn in value.eqns])
            if isinstance(value, core.ClosedJaxpr):
                return value.replace(jaxpr=edited(value.jaxpr))
            return edit(value)

        def equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
            return eqn.replace(params={key: edited(value) for key, value in eqn.params.items()})

        nodes = tuple(dataclasses.replace(node, eqn=equation(node.eqn)) for node in self.nodes)
        return dataclasses.replace(self, nodes=nodes, calls={})


def trace(fn: Callable[..., Sequence[Value]], *args: PyTree, expand: bool = False) -> Program:
    """Traces a function from arrays to a list of arrays.

    `expand` also inlines custom derivatives and checkpoints. That suits a program which is only
    measured, as it is what the compiler sees, but it cannot be differentiated again.
    """
    return read(jax.make_jaxpr(fn)(*args), expand=expand)


def byte_size(aval: Aval) -> int:
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 0)
    return math.prod(getattr(aval, "shape", ())) * itemsize


def is_float(aval: Aval) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def jaxprs_in(params: versions.Params) -> Iterator[Jaxpr]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield item


def _opened(jaxpr: Any) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _inlines(eqn: core.JaxprEqn, expand: bool) -> bool:
    name, params = versions.spelling(eqn)
    if Op.CALL not in families(name):
        opened = (Op.CUSTOM_DERIVATIVE, Op.CHECKPOINT, Op.OUR_PASS)
        return expand and not families(name).isdisjoint(opened)
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    placed = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
    return expand or not (placed or any(layout is not None for layout in layouts))


class _Reader:
    def __init__(self, expand: bool) -> None:
        self.expand = expand
        self.avals: list[Any] = []
        self.literals: dict[int, Any] = {}
        self.closed_over: dict[int, Any] = {}
        self.nodes: list[Node] = []
        self.calls: dict[Frame, Node] = {}
        self.callers: tuple[core.JaxprEqn, ...] = ()
        self.masks: set[int] = set()

    def number(self, aval: Aval) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def inline(
        self,
        closed: Jaxpr,
        args: Sequence[int],
        frames: tuple[Frame, ...],
        stack: source_info_util.NameStack,
    ) -> list[int]:
        jaxpr = _opened(closed)
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            env[var] = self.number(var.aval)
            self.closed_over[env[var]] = value

        def number_of(atom: core.Var | core.Literal) -> int:
            if not isinstance(atom, core.Literal):
                return env[atom]
            index = self.number(atom.aval)
            self.literals[index] = atom.val
            return index

        # JAX makes a new scope object on each entry, which tells two calls of one name apart.
        entries: dict[int, Frame] = {}
        for eqn in jaxpr.eqns:
            inputs = tuple(map(number_of, eqn.invars))
            scopes = [s for s in eqn.source_info.name_stack.stack if isinstance(s, versions.Scope)]
            inner = frames + tuple(entries.setdefault(id(s), Frame(s.name)) for s in scopes)
            inner_stack = stack + eqn.source_info.name_stack
            if _inlines(eqn, self.expand):
                name, params = versions.spelling(eqn)
                if name == "remat2" and params["differentiated"]:
                    inputs = self.fence(eqn, inputs, inner, inner_stack)
                called = Frame(params.get("name", "call"), jitted=True)
                callee = next(jaxprs_in(params))
                self.callers = (eqn, *self.callers)
                takes_mask = not self.masks.isdisjoint(inputs)
                outputs = self.inline(callee, inputs, (*inner, called), inner_stack)
                self.callers = self.callers[1:]
                if name == "jit" and not (eqn.effects or takes_mask):
                    self.calls[called] = Node(eqn, inputs, tuple(outputs), inner, inner_stack)
            else:
                outputs = [self.number(var.aval) for var in eqn.outvars]
                own = self.with_masks(eqn, inputs, outputs)
                self.nodes.append(
                    Node(own, inputs, tuple(outputs), inner, inner_stack, self.callers)
                )
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [number_of(atom) for atom in jaxpr.outvars]

    def with_masks(
        self, eqn: core.JaxprEqn, inputs: Sequence[int], outputs: Sequence[int]
    ) -> core.JaxprEqn:
        """Notes the floats that are cast from bools, and marks a product with one as masking."""
        if eqn.primitive.name == "convert_element_type" and is_float(self.avals[outputs[0]]):
            self.masks.update(outputs if self.avals[inputs[0]].dtype == bool else ())
        if eqn.primitive.name != "mul":
            return eqn
        return masking.marked(eqn, [v in self.masks for v in inputs])

    def fence(
        self,
        eqn: core.JaxprEqn,
        inputs: tuple[int, ...],
        frames: tuple[Frame, ...],
        stack: source_info_util.NameStack,
    ) -> tuple[int, ...]:
        """Stands for the barrier at the head of a recomputation, which nothing fuses across."""
        outputs = tuple(self.number(self.avals[v]) for v in inputs)
        self.nodes.append(Node(eqn, inputs, outputs, frames, stack))
        return outputs


def read(closed: Jaxpr, *, expand: bool = False) -> Program:
    reader = _Reader(expand)
    inputs = [reader.number(var.aval) for var in _opened(closed).invars]
    outputs = reader.inline(closed, inputs, (), source_info_util.new_name_stack())
    nodes, _ = needed(
        reader.nodes,
        outputs,
        lambda node, found: node.has_effects or not found.isdisjoint(node.outputs),
    )
    given = reader.literals, reader.closed_over
    return Program(
        reader.avals, tuple(inputs), tuple(outputs), *given, tuple(nodes), calls=reader.calls
    )
