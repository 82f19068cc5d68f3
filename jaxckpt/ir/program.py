"""Defines `Program`, the flat form of a jaxpr that every analysis and rewrite works on.

A jaxpr nests its operations in calls, and names its values by objects that differ in each trace. A
program has the calls inlined and numbers its values, so that a plan can refer to a node or a value
by an integer that is the same whenever the function is traced.
"""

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
import numpy as np
from jax import ad_checkpoint
from jax.extend import core, source_info_util

from jaxckpt.callers import LIBRARIES, OURS, PACKAGES
from jaxckpt.ir import versions
from jaxckpt.ir.flow import needed
from jaxckpt.ir.primitives import Op, families
from jaxckpt.ir.reader import Frame, Jaxpr, JaxprReader, jaxprs_in
from jaxckpt.types import Aval, Policy, PyTree, Value

# Constants of up to this many bytes are embedded in the compiled code in every JAX version.
LITERAL_BYTES = 32


class MeshAxis(NamedTuple):
    """One axis of a device mesh. It is `leading` if it shards the data, by rows or tokens."""

    name: str
    size: int
    leading: bool = False


# The mesh axes that divide each of a value's dimensions.
Split = tuple[tuple[MeshAxis, ...], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One equation of a `Program`. Nodes are compared and hashed by identity.

    Attributes:
        eqn: JAX's own equation.
        inputs: The numbers of its operands in the program.
        outputs: The numbers of its results.
        frames: The named scopes and inlined calls that it is in, outermost first.
        name_stack: JAX's name stack for it, with those of the inlined calls in front.
        callers: The equations of the inlined calls, innermost first.
    """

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
        """Returns whether the node's primitive is in any of these families."""
        return not self.families.isdisjoint(ops)

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects)

    @property
    def prints(self) -> bool:
        """Returns whether the node is or holds a debug callback."""
        return any(map(versions.is_printing, self.eqn.effects))

    @functools.cached_property
    def repeatable(self) -> bool:
        """Returns whether the node may be recomputed inside a `jax.checkpoint`."""
        if any(is_ref(var.aval) for var in (*self.eqn.invars, *self.eqn.outvars)):
            return False
        return all(map(versions.is_repeatable, self.eqn.effects))

    @property
    def source(self) -> str:
        """Returns the file and line that made the node: the user's, or else a library's."""
        stacks: Any = (eqn.source_info.traceback for eqn in (self.eqn, *self.callers))
        places = [frame for stack in stacks if stack for frame in stack.frames]
        ignored = (jax.__path__[0] + os.sep, OURS, "<frozen")
        for skipped in (LIBRARIES, ignored):
            if place := next((p for p in places if not p.file_name.startswith(skipped)), None):
                return f"{place.file_name.removeprefix(PACKAGES + os.sep)}:{place.line_num}"
        return "an unknown line"

    @functools.cached_property
    def bodies(self) -> tuple[Program, ...]:
        """Returns the programs that the node calls, such as a loop's body or branches."""
        if self.is_a(Op.OUR_KERNEL):  # Its insides depend on the machine, and it states its cost.
            return ()
        return tuple(read(jaxpr, expand=False) for jaxpr in jaxprs_in(self.params))

    def walk(self) -> Iterator[Node]:
        """Yields the node, and then every node in the programs that it calls."""
        yield self
        for body in self.bodies:
            yield from body.walk()

    def entering(self, body: Program) -> Iterator[tuple[int, int]]:
        """Pairs the node's last operands with the inputs of `body`, both by number."""
        return zip(self.inputs[::-1], body.inputs[::-1], strict=False)

    def unscoped(self) -> Node:
        """Returns a copy without the name stack, to run inside this node's `scope()`."""
        return dataclasses.replace(self, name_stack=source_info_util.new_name_stack())

    def with_changed(self, **params: object) -> Node:
        """Returns the node with these parameters of its equation replaced."""
        if not params:  # Nodes are keys by identity, and hold what has been computed of them.
            return self
        return dataclasses.replace(self, eqn=self.eqn.replace(params=self.params | params))

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context that gives new operations this node's scopes and source line."""
        stack = source_info_util.current_name_stack() + self.name_stack
        return source_info_util.user_context(self._traceback, name_stack=stack)

    @functools.cached_property
    def _traceback(self) -> Any:
        """Returns the node's Python stack, or an inlined call's if only that reaches the user.

        JAX cuts a stack off at the innermost `jit`, and most of `jax.numpy` and `jax.nn` has one.
        """
        stacks: Any = [eqn.source_info.traceback for eqn in (self.eqn, *self.callers)]
        for stack in filter(None, stacks if self.callers else ()):
            if not all(code.co_filename.startswith(LIBRARIES) for code in stack.raw_frames()[0]):
                return stack
        return stacks[-1]

    def with_bodies(self, bodies: tuple[Program, ...]) -> Node:
        """Returns a copy of this node in which `bodies` describe the programs that it calls."""
        node = dataclasses.replace(self)
        vars(node)["bodies"] = bodies
        return node

    def expanded_bodies(self) -> tuple[Program, ...]:
        """Returns the programs that the node calls, read as by `trace(expand=True)`."""
        return tuple(read(jaxpr, expand=True) for jaxpr in jaxprs_in(self.params))

    @functools.cached_property
    def scan(self) -> Scan | None:
        """Describes the node as a scan if it is one that has iterations and is repeatable."""
        if self.name != "scan" or not self.repeatable or self.params["length"] < 1:
            return None
        (body,) = self.bodies
        options = (self.params[key] for key in ("length", "reverse", "unroll"))
        return Scan(body, *versions.scan_counts(self.params), *options)

    def policy_decision(self, policy: Policy) -> Literal["recomputed", "kept", "offloaded"]:
        """Returns what a checkpoint policy does with the node's results."""
        primitive = core.primitives.name_p if self.is_a(Op.NAME) else self.eqn.primitive
        answer = policy(primitive, *(v.aval for v in self.eqn.invars), **self.params)
        if isinstance(answer, ad_checkpoint.Offloadable):
            return "offloaded"
        return "kept" if answer and answer is not ad_checkpoint.Recompute else "recomputed"

    @property
    def mesh(self) -> Any:
        """Returns the abstract mesh under which the node was traced."""
        with self.eqn.ctx.manager:
            return jax.sharding.get_abstract_mesh()

    def apply(self, args: Sequence[Value], mesh: Any = None) -> list[Value]:
        """Runs the node's primitive on `args` in the current trace, and lists its results.

        It runs under its own abstract mesh, unless `mesh` is another.
        """
        eqn = self.eqn
        other = jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()
        with self.scope(), eqn.ctx.manager, other:
            if self.is_a(Op.NAME):  # Under `jax_remat3` the equation holds its operand's type.
                return [ad_checkpoint.checkpoint_name(args[0], self.params["name"])]
            if self.name == "custom_vjp_call":
                # A constant may be NumPy's by now, which a rule cannot index with a traced value.
                args = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in args]
            result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        return list(result) if eqn.primitive.multiple_results else [result]


@dataclasses.dataclass(frozen=True)
class Scan:
    """One `lax.scan`. Its inputs are `consts` constants, `carry` carries, then scanned arrays."""

    body: Program
    consts: int
    carry: int
    length: int
    reverse: bool
    unroll: int

    @property
    def carries(self) -> list[tuple[int, int]]:
        """Lists each carry's number among the body's inputs and among its outputs."""
        inputs, outputs = self.body.inputs[self.consts :], self.body.outputs[: self.carry]
        return list(zip(inputs, outputs, strict=False))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr with its `jit` calls inlined, its dead code dropped and its values numbered.

    Attributes:
        avals: The type of each value, by number. It is the whole array's, even if that is sharded.
        inputs: The numbers of the arguments.
        outputs: The numbers of the results.
        literals: The jaxpr's literals, by number.
        closed_over: The arrays and tracers that the function closed over, by number.
        nodes: The operations, in the order in which they run.
        splits: The sharding of each value that is known to be sharded.
        calls: Each inlined `jit` that can still run in place of its nodes, as one node.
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
    def call_ranges(self) -> dict[Frame, slice]:
        """Maps each of `calls` that has any nodes to the range from its first node to its last."""
        found: dict[Frame, slice] = {}
        for i, node in enumerate(self.nodes):
            for frame in (frame for frame in node.frames if frame in self.calls):
                found[frame] = slice(found[frame].start if frame in found else i, i + 1)
        return found

    @functools.cached_property
    def calls_at(self) -> dict[int, list[tuple[int, Node]]]:
        """Maps a position to the calls that start there, outermost first, each with its stop."""
        found: dict[int, list[tuple[int, Node]]] = {}
        for frame, nodes in self.call_ranges.items():
            found.setdefault(nodes.start, []).append((nodes.stop, self.calls[frame]))
        return found

    @functools.cached_property
    def sizes(self) -> list[int]:
        """Lists the bytes that each value takes on one device."""
        return [byte_size(aval) // self.shards(v) for v, aval in enumerate(self.avals)]

    @functools.cached_property
    def given(self) -> dict[int, Value]:
        """Maps the numbers of all constants, literal or closed over, to their values."""
        return self.literals | self.closed_over

    def shape(self, v: int) -> tuple[int, ...]:
        return getattr(self.avals[v], "shape", ())

    def split(self, v: int) -> Split:
        """Returns the mesh axes that shard each dimension of the value `v`."""
        return self.splits.get(v) or ((),) * len(self.shape(v))

    def shards(self, v: int) -> int:
        """Counts the parts into which the value `v` is sharded."""
        return math.prod(axis.size for axes in self.splits.get(v, ()) for axis in axes)

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        """Maps each value that is neither an input nor a constant to the node that computes it."""
        return {v: node for node in self.nodes for v in node.outputs}

    @functools.cached_property
    def last_use(self) -> dict[int, int]:
        """Maps each value to the position of its last reader, or the end for an output."""
        last = {v: i for i, node in enumerate(self.nodes) for v in node.inputs}
        return last | dict.fromkeys(self.outputs, len(self.nodes))

    def boundary(self, start: int, stop: int) -> tuple[list[int], list[int]]:
        """Lists the values that a range of nodes takes in, and those that are read later."""
        nodes = self.nodes[start:stop]
        made = dict.fromkeys(v for node in nodes for v in node.outputs)
        used = dict.fromkeys(v for node in nodes for v in node.inputs)
        taken = [v for v in used if v not in made and v not in self.literals]
        return taken, [v for v in made if self.last_use.get(v, -1) >= stop]

    def part(self, start: int, stop: int, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        """Returns a range of nodes as a program of its own, with the same numbers."""
        nodes = self.nodes[start:stop]
        return dataclasses.replace(self, inputs=(*inputs,), outputs=(*outputs,), nodes=nodes)

    @functools.cached_property
    def only_scanned(self) -> frozenset[int]:
        """Returns the values that nothing but one scan slices, such as stacked weights."""
        uses = Counter((*self.outputs, *(v for node in self.nodes for v in node.inputs)))
        scanned = (n.inputs[n.scan.consts + n.scan.carry :] for n in self.nodes if n.scan)
        return frozenset(v for values in scanned for v in values if uses[v] == 1)

    def walk(self) -> Iterator[Node]:
        """Yields every node, including those of nested programs."""
        for node in self.nodes:
            yield from node.walk()

    def constants(self) -> list[Value]:
        """Lists each large constant that this program or a nested one reads, once."""
        used = self.last_use
        found = [
            x
            for v, x in self.given.items()
            if v in used and byte_size(self.avals[v]) > LITERAL_BYTES
        ]
        for node in self.nodes:
            bodies = node.expanded_bodies() if node.is_a(Op.OUR_KERNEL) else node.bodies
            found += (x for body in bodies for x in body.constants())
        return list({id(x): x for x in found}.values())

    def with_params(self, edit: Callable[[Any], Any]) -> Program:
        """Returns the program with `edit` applied to every parameter, in nested jaxprs too.

        `edit` must not change the type of any value.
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


def read(closed: Jaxpr, *, expand: bool = False) -> Program:
    """Reads an open or closed jaxpr as a program. `expand` is as for `trace`."""
    flat = JaxprReader(closed, Node, expand=expand)
    given, nodes = (flat.literals, flat.closed_over), live_nodes(flat.nodes, flat.outputs)
    return Program(flat.avals, flat.inputs, flat.outputs, *given, nodes, calls=flat.calls)


def live_nodes(nodes: Sequence[Node], outputs: Sequence[int]) -> tuple[Node, ...]:
    """Drops dead code: the nodes that neither `outputs` nor any side effect depends on."""

    def is_live(node: Node, used: set[int]) -> bool:
        return node.has_effects or not used.isdisjoint(node.outputs)

    return tuple(needed(nodes, outputs, is_live)[0])


def byte_size(aval: Aval) -> int:
    """Returns the bytes of a whole array, or 0 for a value such as a token."""
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 0)
    return math.prod(getattr(aval, "shape", ())) * itemsize


def is_float(aval: Aval) -> bool:
    """Returns whether a value has a floating-point or complex dtype."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_ref(aval: Aval) -> bool:
    """Returns whether an abstract value is that of a mutable `jax.Ref`."""
    return isinstance(aval, jax.ref.AbstractRef)
