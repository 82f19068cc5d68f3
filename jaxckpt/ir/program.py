"""Reads jaxprs into flat programs. Every difference between JAX's lines is absorbed here."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import pathlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core, source_info_util

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
_CALLS = frozenset({"jit", "closed_call", "core_call"})
_WRAPPERS = frozenset({"custom_jvp_call", "custom_vjp_call", "remat2"})
# Constants of up to this many bytes are part of the code on every line of JAX.
_TINY = 32
# `jax.checkpoint` refuses to differentiate through any other effect.
_REPEATABLE_EFFECTS = frozenset({"DebugEffect", "OrderedDebugEffect", "NamedAxisEffect"})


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
    """One equation, with its values numbered within a `Program`."""

    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    frames: tuple[Frame, ...]
    name_stack: Any

    @functools.cached_property
    def name(self) -> str:
        return _spelling(self.eqn)[0]

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return _spelling(self.eqn)[1]

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects)

    @property
    def prints(self) -> bool:
        """Whether the node is or holds a debug callback."""
        return any("Debug" in type(effect).__name__ for effect in self.eqn.effects)

    @property
    def repeatable(self) -> bool:
        """Whether the node may stand inside a `jax.checkpoint`."""
        if any(is_ref(var.aval) for var in (*self.eqn.invars, *self.eqn.outvars)):
            return False
        return all(type(effect).__name__ in _REPEATABLE_EFFECTS for effect in self.eqn.effects)

    @property
    def source(self) -> str:
        """The user's file and line that made the node."""
        return source_info_util.summarize(self.eqn.source_info)

    @property
    def is_jax_function(self) -> bool:
        """Whether a node with a custom derivative is one of JAX's own, and so has the true one."""
        source = self.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
        return pathlib.Path(source).is_relative_to(jax.__path__[0])

    @functools.cached_property
    def bodies(self) -> tuple[Program, ...]:
        """The programs that the node calls: a loop's body, a `cond`'s branches."""
        return tuple(_read(jaxpr, expand=False) for jaxpr in _jaxprs_in(self.params))

    def with_bodies(self, bodies: tuple[Program, ...]) -> Node:
        """The same node, with other descriptions of the programs that it calls."""
        node = dataclasses.replace(self)
        vars(node)["bodies"] = bodies
        return node

    def expanded_bodies(self) -> tuple[Program, ...]:
        return tuple(_read(jaxpr, expand=True) for jaxpr in _jaxprs_in(self.params))

    @functools.cached_property
    def scan(self) -> Scan | None:
        """The node as a loop whose iterations can be recomputed, if it is one."""
        if self.name != "scan" or not self.repeatable or self.params["length"] < 1:
            return None
        if "ft_in" in self.params:
            consts, carry, _ = (len(part) for part in self.params["ft_in"].unpack())
        else:
            consts, carry = self.params["num_consts"], self.params["num_carry"]
        (body,) = self.bodies
        options = (self.params[key] for key in ("length", "reverse", "unroll"))
        return Scan(body, consts, carry, *options)

    def saved_by(self, policy: Callable[..., Any]) -> bool:
        """Whether a checkpoint policy spares the node from running again."""
        primitive = core.primitives.name_p if self.name == "name" else self.eqn.primitive
        verdict = policy(primitive, *(v.aval for v in self.eqn.invars), **self.params)
        return bool(verdict) and "Recompute" not in type(verdict).__name__

    def apply(self, args: Sequence[Any]) -> list[Any]:
        eqn = self.eqn
        stack = source_info_util.current_name_stack() + self.name_stack
        params = eqn.primitive.get_bind_params(eqn.params)
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack):  # noqa: SIM117
            with eqn.ctx.manager:
                if self.name == "name":  # Under `jax_remat3` the equation holds its operand's type.
                    return [checkpoint_name(args[0], self.params["name"])]
                result = eqn.primitive.bind(*args, **params)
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


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr with its `jit` calls inlined, its dead code dropped and its values numbered.

    `splits` holds the values that are known to be sharded. `avals` are always whole arrays.
    `calls` holds each inlined `jit` as the one node that it was.
    """

    avals: Sequence[Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    literals: dict[int, Any]
    closed_over: dict[int, Any]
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

    def split(self, v: int) -> Split:
        return self.splits.get(v) or ((),) * len(getattr(self.avals[v], "shape", ()))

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
        read = dict.fromkeys(v for node in nodes for v in node.inputs)
        taken = [v for v in read if v not in made and v not in self.literals]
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
            yield node
            for body in node.bodies:
                yield from body.walk()

    def constants(self) -> list[Any]:
        """The arrays that the program closes over, in nested programs too, each once."""
        read = {*self.outputs, *(v for node in self.nodes for v in node.inputs)}
        given = self.literals | self.closed_over
        found = [x for v, x in given.items() if v in read and byte_size(self.avals[v]) > _TINY]
        found += (x for node in self.nodes for body in node.bodies for x in body.constants())
        return list({id(x): x for x in found}.values())

    def same_as(self, other: Program) -> bool:
        """Whether two expanded programs are sure to give the same results."""

        def parts(program: Program) -> Iterator[Any]:
            given = program.literals | program.closed_over
            yield program.inputs, program.outputs, [(n.inputs, n.outputs) for n in program.nodes]
            yield from (given[v] for v in sorted(given))
            for node in program.nodes:
                yield from [node.params["callback"]] if "callback" in node.params else ()
                yield from (part for body in node.expanded_bodies() for part in parts(body))

        def equal(a: Any, b: Any) -> bool:
            arrays = hasattr(a, "shape") and hasattr(b, "shape")
            return a is b or bool((a == b).all() if arrays else a == b)

        ours, theirs = (p.outline(0, len(p.nodes), exact=True) for p in (self, other))
        return ours == theirs and all(map(equal, parts(self), parts(other)))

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

        def equation(eqn: Any) -> Any:
            return eqn.replace(params={key: edited(value) for key, value in eqn.params.items()})

        nodes = tuple(dataclasses.replace(node, eqn=equation(node.eqn)) for node in self.nodes)
        return dataclasses.replace(self, nodes=nodes, calls={})

    def outline(self, start: int, stop: int, *, exact: bool) -> list[Any]:
        """A value that is equal for ranges of nodes that do the same work on the same shapes.

        Unless `exact`, it leaves out what may differ from one process to the next.
        """
        local: dict[int, int] = {}
        parts: list[Any] = []
        for node in self.nodes[start:stop]:
            parts.append(node.name)
            for v in node.inputs + node.outputs:
                if v not in local:
                    local[v] = len(local)
                    aval = self.avals[v]
                    parts.append((getattr(aval, "shape", ()), str(getattr(aval, "dtype", ""))))
                    parts += [self.splits[v]] if exact and v in self.splits else []
                parts.append(local[v])
            if exact:
                parts.extend(_describe_param(*item) for item in node.params.items())
            parts.extend(body.outline(0, len(body.nodes), exact=exact) for body in node.bodies)
        return parts

    @functools.cached_property
    def fingerprint(self) -> str:
        outline = self.outline(0, len(self.nodes), exact=False)
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:32]


def trace(fn: Callable[..., Sequence[Any]], *args: Any, expand: bool = False) -> Program:
    """Traces a function from arrays to a list of arrays.

    `expand` also inlines custom derivatives and checkpoints. That suits a program which is only
    measured, as it is what the compiler sees, but it cannot be differentiated again.
    """
    return _read(jax.make_jaxpr(fn)(*args), expand=expand)


def read(jaxpr: Any) -> Program:
    return _read(jaxpr, expand=False)


def byte_size(aval: Any) -> int:
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 0)
    return math.prod(getattr(aval, "shape", ())) * itemsize


def is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _spelling(eqn: Any) -> tuple[str, dict[str, Any]]:
    """An equation's name and parameters, the same with and without `jax_remat3`.

    In that mode a checkpoint and a name are objects of private classes, held by one primitive.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name, eqn.params
    held = eqn.params["_prim"]
    if {"jaxpr", "policy"} <= held.params.keys():
        return "remat2", {"prevent_cse": True, "differentiated": False} | held.params
    return "name" if held.params.keys() == {"name"} else type(held).__name__, held.params


def _describe_param(key: str, value: Any) -> str:
    if key == "policy":
        return repr(value)
    # Nested programs are outlined apart, and a rule's repr holds an address that differs each call.
    opaque = callable(value) or hasattr(value, "call_wrapped") or any(_jaxprs_in({key: value}))
    return key if opaque else repr(value)


def _jaxprs_in(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield item


def _inlines(eqn: Any, expand: bool) -> bool:
    name, params = _spelling(eqn)
    if name not in _CALLS:
        return expand and name in _WRAPPERS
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

    def number(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def inline(
        self, closed: Any, args: Sequence[int], frames: tuple[Frame, ...], stack: Any
    ) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            env[var] = self.number(var.aval)
            self.closed_over[env[var]] = value

        def read(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return env[atom]
            index = self.number(atom.aval)
            self.literals[index] = atom.val
            return index

        # JAX makes a new scope object on each entry, which tells two calls of one name apart.
        entries: dict[int, Frame] = {}
        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            scopes = [s for s in eqn.source_info.name_stack.stack if type(s).__name__ == "Scope"]
            inner = frames + tuple(entries.setdefault(id(s), Frame(s.name)) for s in scopes)
            inner_stack = stack + eqn.source_info.name_stack
            if _inlines(eqn, self.expand):
                name, params = _spelling(eqn)
                if name == "remat2" and params["differentiated"]:
                    inputs = self.fence(eqn, inputs, inner, inner_stack)
                called = Frame(params.get("name", "call"), jitted=True)
                callee = next(_jaxprs_in(params))
                outputs = self.inline(callee, inputs, (*inner, called), inner_stack)
                if name == "jit" and not eqn.effects:
                    self.calls[called] = Node(eqn, inputs, tuple(outputs), inner, inner_stack)
            else:
                outputs = [self.number(var.aval) for var in eqn.outvars]
                self.nodes.append(Node(eqn, inputs, tuple(outputs), inner, inner_stack))
            env.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def fence(
        self, eqn: Any, inputs: tuple[int, ...], frames: tuple[Frame, ...], stack: Any
    ) -> tuple[int, ...]:
        """Stands for the barrier at the head of a recomputation, which nothing fuses across."""
        outputs = tuple(self.number(self.avals[v]) for v in inputs)
        self.nodes.append(Node(eqn, inputs, outputs, frames, stack))
        return outputs


def _read(closed: Any, *, expand: bool) -> Program:
    reader = _Reader(expand)
    inputs = [reader.number(var.aval) for var in getattr(closed, "jaxpr", closed).invars]
    outputs = reader.inline(closed, inputs, (), source_info_util.new_name_stack())
    nodes = _live(reader.nodes, outputs)
    given = reader.literals, reader.closed_over
    return Program(reader.avals, tuple(inputs), tuple(outputs), *given, nodes, calls=reader.calls)


def _live(nodes: Sequence[Node], outputs: Iterable[int]) -> tuple[Node, ...]:
    needed = set(outputs)
    live = []
    for node in reversed(nodes):
        if node.has_effects or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return tuple(reversed(live))
