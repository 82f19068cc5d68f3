"""Finds the outputs of a function that are its inputs, untouched.

Flax's lifted transforms send all of a module's state in and out again, so a frozen weight comes
back from `nnx.remat` or `nnx.jit` as a new object although nothing changed it. Only the trace
can tell. Whatever is not understood here counts as changed, which costs memory but is never wrong.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

_CALLS = frozenset({"jit", "closed_call", "remat2"})


def untouched(fn: Callable[[list[Any]], list[Any]], arrays: list[Any]) -> list[bool]:
    """For each of `arrays`, whether `fn(arrays)` returns it as it is, in the same position."""
    sources = _sources(jax.make_jaxpr(fn)(arrays))
    return [source == position for position, source in enumerate(sources)]


def _sources(jaxpr: Any) -> list[int | None]:
    """For each output, the position of the input that it is, or None."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known: dict[Any, int | None] = {var: position for position, var in enumerate(jaxpr.invars)}

    def source_of(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        for var, position in zip(eqn.outvars, _forwarded(eqn), strict=False):
            if position is not None:
                known[var] = source_of(eqn.invars[position])
    return [source_of(atom) for atom in jaxpr.outvars]


def _forwarded(eqn: Any) -> list[int | None]:
    """Like `_sources`, for one equation. It may stop short."""
    name = eqn.primitive.name
    if name in _CALLS:
        return _sources(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])
    if name == "scan":
        return _forwarded_by_scan(eqn)
    if name == "cond":
        branches = zip(*map(_sources, eqn.params["branches"]), strict=True)
        # The first operand picks the branch.
        return [s[0] + 1 if s[0] is not None and len(set(s)) == 1 else None for s in branches]
    return []


def _forwarded_by_scan(eqn: Any) -> list[int | None]:
    body = eqn.params["jaxpr"].jaxpr

    def stacked(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.ndim != b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # Operands are constants, carries, then stacked values. Their ranks give the boundaries on
    # every version of JAX, where the equation's parameters differ.
    carries = len(eqn.outvars) - stacked(eqn.outvars, body.outvars)
    first_stacked = len(eqn.invars) - stacked(eqn.invars, body.invars)
    forwarded: list[int | None] = []
    for position, source in enumerate(_sources(body)):
        if position < carries:
            same = source == first_stacked - carries + position
        else:
            same = source is not None and source >= first_stacked
        forwarded.append(source if same else None)
    return forwarded
