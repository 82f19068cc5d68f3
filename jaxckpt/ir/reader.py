"""Flattens a jaxpr into one list of equations over numbered values.

A `jit` call hides its operations from an analysis, and every `jax.numpy` function is one. So the
reader inlines calls, and records in each node the scopes and calls that it was in. A node reads its
own bodies with this module, which therefore takes the node class as an argument and does not import
it. Use it through `program.read`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxckpt.ir import masking, versions
from jaxckpt.ir.primitives import Op, families
from jaxckpt.types import Aval, Value

Jaxpr = Any  # Open or closed: JAX versions differ in which of the two a parameter holds.


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """One entry into a named scope or a jitted function. Two entries are never equal."""

    name: str
    jitted: bool = False


class JaxprReader:
    """The values and nodes that have been read from one jaxpr, with the fields of a `Program`.

    `make_node` takes the fields of a `Node`, and `expand` is as for `program.trace`.
    """

    def __init__(self, closed: Jaxpr, make_node: Callable[..., Any], *, expand: bool) -> None:
        self._make_node, self._expand = make_node, expand
        self.avals: list[Aval] = []
        self.literals: dict[int, Value] = {}
        self.closed_over: dict[int, Value] = {}
        self.nodes: list[Any] = []
        self.calls: dict[Frame, Any] = {}
        self._masks: set[int] = set()  # The floats that were cast from bools.
        jaxpr: Any = getattr(closed, "jaxpr", closed)
        self.inputs = self._number(jaxpr.invars)
        self.outputs = self._inline(closed, self.inputs, (), source_info_util.new_name_stack(), ())

    def _number(self, atoms: Sequence[Any]) -> tuple[int, ...]:
        """Gives each of a jaxpr's variables or literals a new number."""
        self.avals += (atom.aval for atom in atoms)
        return tuple(range(len(self.avals) - len(atoms), len(self.avals)))

    def _inline(
        self,
        closed: Jaxpr,
        args: Sequence[int],
        outer_frames: tuple[Frame, ...],
        outer_stack: source_info_util.NameStack,
        callers: tuple[core.JaxprEqn, ...],
    ) -> tuple[int, ...]:
        """Adds a jaxpr's equations, applied to the values `args`, and returns its outputs."""
        jaxpr: Any = getattr(closed, "jaxpr", closed)
        consts = self._number(jaxpr.constvars)
        self.closed_over.update(zip(consts, getattr(closed, "consts", ()), strict=True))
        env = dict(zip((*jaxpr.invars, *jaxpr.constvars), (*args, *consts), strict=True))

        def number_of(atom: core.Var | core.Literal) -> int:
            if not isinstance(atom, core.Literal):
                return env[atom]
            (v,) = self._number([atom])
            self.literals[v] = atom.val
            return v

        # JAX makes a new scope object on each entry, which tells two calls of one name apart.
        entries: dict[int, Frame] = {}
        for eqn in jaxpr.eqns:
            inputs = tuple(map(number_of, eqn.invars))
            scopes = [s for s in eqn.source_info.name_stack.stack if isinstance(s, versions.Scope)]
            frames = outer_frames + tuple(entries.setdefault(id(s), Frame(s.name)) for s in scopes)
            stack = outer_stack + eqn.source_info.name_stack
            name, params = versions.spelling(eqn)
            if _inlines(name, params, self._expand):
                if name == "remat2" and params["differentiated"]:
                    # A recomputation starts with a barrier, which nothing fuses across.
                    before, inputs = inputs, self._number(eqn.invars)
                    self.nodes.append(self._make_node(eqn, before, inputs, frames, stack))
                called = Frame(params.get("name", "call"), jitted=True)
                callee = next(jaxprs_in(params))
                outputs = self._inline(callee, inputs, (*frames, called), stack, (eqn, *callers))
                # Running the original call again would undo the marking of its masks.
                if name == "jit" and not eqn.effects and self._masks.isdisjoint(inputs):
                    self.calls[called] = self._make_node(eqn, inputs, outputs, frames, stack)
            else:
                outputs = self._number(eqn.outvars)
                self._masks.update(outputs if masking.makes_mask(eqn) else ())
                marked = masking.marked(eqn, [v in self._masks for v in inputs])
                self.nodes.append(self._make_node(marked, inputs, outputs, frames, stack, callers))
            env.update(zip(eqn.outvars, outputs, strict=True))
        return tuple(map(number_of, jaxpr.outvars))


def jaxprs_in(params: versions.Params) -> Iterator[Jaxpr]:
    """Yields the jaxprs among an equation's parameters, in the order of the parameters."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield item


def _inlines(name: str, params: versions.Params, expand: bool) -> bool:
    """Returns whether to inline an equation. A call that sets shardings or layouts must stay."""
    if Op.CALL not in families(name):
        opened = (Op.CUSTOM_DERIVATIVE, Op.CHECKPOINT, Op.OUR_PASS)
        return expand and not families(name).isdisjoint(opened)
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    placed = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
    return expand or not (placed or any(layout is not None for layout in layouts))
