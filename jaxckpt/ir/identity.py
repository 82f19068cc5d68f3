"""Tells whether two programs, or two ranges of nodes, are alike.

Jaxprs cannot be compared, and hold objects that differ in each trace. So a program is described in
plain values, with as much detail as the question needs: `fingerprint` covers what a plan depends
on, and `digest` covers what the results depend on.
"""

import enum
import hashlib
import numbers
from collections.abc import Iterator

import jax
import numpy as np

from jaxckpt.ir import params
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program
from jaxckpt.ir.reader import jaxprs_in
from jaxckpt.types import Value


def outline(
    program: Program, start: int = 0, stop: int | None = None, *, exact: bool
) -> list[object]:
    """Returns a list that is equal for ranges of nodes with the same operations and shapes.

    With `exact` it also holds parameters and shardings, which may print differently in another
    process. It never holds the values of constants.
    """
    local: dict[int, int] = {}
    parts: list[object] = []
    for node in program.nodes[start:stop]:
        parts.append(node.name)
        for v in node.inputs + node.outputs:
            if v not in local:
                local[v] = len(local)
                parts.append((program.shape(v), str(getattr(program.avals[v], "dtype", ""))))
                if exact and v in program.splits:
                    parts.append(program.splits[v])
            parts.append(local[v])
        if exact:
            parts.extend(_describe_param(*item) for item in node.params.items())
            parts += [params.iterations(node)] if node.bodies else []
        if not node.is_a(Op.EXPANDED):  # Stored fingerprints know these by their names alone.
            parts.extend(outline(body, exact=exact) for body in node.bodies)
    return parts


def fingerprint(program: Program) -> str:
    """Hashes the operations and shapes, which are all that a plan depends on.

    Stored plans hold it, so it cannot change. It ignores constants, which `digest` does not.
    """
    return hashlib.sha256(repr(outline(program, exact=False)).encode()).hexdigest()[:32]


def digest(program: Program) -> str:
    """Hashes all that decides a program's results, in the same way in every process."""
    text, constants = _spelt_out(program)
    return hashlib.sha256(text.encode() + b"".join(map(_content, constants))).hexdigest()


def is_same(one: Program, other: Program) -> bool:
    """Returns whether two programs have the same `digest`, without reading arrays they share."""
    (text, ours), (other_text, theirs) = _spelt_out(one), _spelt_out(other)
    pairs = zip(ours, theirs, strict=True)
    return text == other_text and all(a is b or _content(a) == _content(b) for a, b in pairs)


def _spelt_out(program: Program) -> tuple[str, list[Value]]:
    """Returns the program as text, and its constants in the order of their first use."""
    parts: list[object] = []
    constants: list[Value] = []

    def spell(program: Program) -> None:
        local = {v: i for i, v in enumerate(program.inputs)}
        counted = program.given.keys() - _error_codes(program)

        def number(v: int) -> tuple[object, ...]:
            if v not in local:
                local[v] = len(local)
                constants.extend([program.given[v]] if v in counted else ())
            return local[v], program.shape(v), str(getattr(program.avals[v], "dtype", ""))

        for node in program.nodes:
            settings = _setting(dict(node.params))
            parts.append((node.name, settings, *map(number, node.inputs + node.outputs)))
            for body in node.bodies:
                spell(body)
        parts.append([*map(number, program.inputs + program.outputs)])

    spell(program)
    return repr(parts), constants


def _error_codes(program: Program) -> set[int]:
    """Finds the numbers of `checkify`'s checks, which JAX 0.10 counts up from trace to trace."""
    checked = {v for node in program.nodes if node.is_a(Op.CHECK) for v in node.inputs}
    selects = (n for n in program.nodes if n.is_a(Op.SELECT) and n.outputs[0] in checked)
    return {n.inputs[1] for n in selects if program.avals[n.outputs[0]].dtype == np.int32}


def _setting(value: object) -> object:
    """Describes a parameter by value if it is plain data, and otherwise by its type alone.

    Other objects may differ between two traces of the same function.
    """
    if isinstance(value, dict):
        return sorted((str(key), repr(_setting(x))) for key, x in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(_setting(x)) for x in value)
    if isinstance(value, tuple | list):
        return list(map(_setting, value))
    if isinstance(value, jax.sharding.NamedSharding):
        return str(value.spec), value.memory_kind
    if isinstance(value, np.ndarray):
        return _content(value)
    plain = numbers.Number | str | np.dtype | np.generic | enum.Enum | jax.sharding.PartitionSpec
    return str(value) if isinstance(value, plain) else type(value).__name__


def _content(x: Value) -> bytes:
    """Hashes a constant's bits. One that this process cannot read whole counts by its type."""
    if isinstance(x, jax.core.Tracer | jax.Ref):
        return b""
    if isinstance(x, jax.Array):
        if not (x.is_fully_addressable or x.is_fully_replicated):
            return b""
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                x = jax.random.key_data(x)
    return hashlib.sha256(np.asarray(x).tobytes()).digest()


def same_results(one: Program, other: Program) -> bool:
    """Returns whether two expanded programs are sure to give the same results.

    Unlike `is_same`, it also requires them to call the same callbacks.
    """

    def parts(program: Program) -> Iterator[object]:
        yield program.inputs, program.outputs, [(n.inputs, n.outputs) for n in program.nodes]
        yield from (program.given[v] for v in sorted(program.given))
        for node in program.nodes:
            yield from [node.params["callback"]] if "callback" in node.params else ()
            yield from (part for body in node.expanded_bodies() for part in parts(body))

    def equal(a: Value, b: Value) -> bool:
        arrays = hasattr(a, "shape") and hasattr(b, "shape")
        return a is b or bool((a == b).all() if arrays else a == b)

    alike = outline(one, exact=True) == outline(other, exact=True)
    return alike and all(map(equal, parts(one), parts(other)))


def _describe_param(key: str, value: object) -> str:
    if key == "policy":
        return repr(value)
    # Nested programs are outlined apart, and a rule's repr holds an address that differs each call.
    opaque = callable(value) or hasattr(value, "call_wrapped") or any(jaxprs_in({key: value}))
    return key if opaque else repr(value)
