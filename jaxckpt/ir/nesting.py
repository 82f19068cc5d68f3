"""Runs a call, a branch or a loop again, with other functions in place of its bodies.

A rewrite of a program must also reach the programs nested in it. Editing their jaxprs in place
would tie each rewrite to the private parameters of each primitive. This module calls the public
function again (`lax.scan`, `lax.switch` and so on), and lets JAX trace the new bodies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.scans import rescan, split_operands
from jaxckpt.types import Value

# The operations that enclose programs which a rewrite can enter.
CONTROL_FLOW = (Op.CALL, Op.CHECKPOINT, Op.CUSTOM_DERIVATIVE, Op.SCAN, Op.COND, Op.WHILE)
Function = Callable[..., list[Value]]
# Takes a body, and for each of its inputs the number of the node's operand behind it, or None for a
# carry. Returns the function to run in the body's place.
Replace = Callable[[Program, Sequence[int | None]], Function]


class Wiring(NamedTuple):
    """The way in which a node's operands reach its bodies. All numbers are positions.

    Attributes:
        operands: For each body, the operand behind each of its inputs.
        carries: The operands that the body's first results replace in the next iteration.
        scanned: The operands of which each iteration takes one slice.
        test: The body that is a `while` loop's condition.
    """

    operands: list[Sequence[int]]
    carries: Sequence[int] = ()
    scanned: Sequence[int] = ()
    test: int | None = None


def wiring(node: Node) -> Wiring:
    """Returns which of the node's operands feed which inputs of its bodies."""
    every = range(len(node.inputs))
    if scan := node.scan:
        _, carries, scanned = split_operands(scan, every)
        return Wiring([every], carries, scanned)
    if not node.is_a(Op.WHILE):  # A body takes the last operands: a `cond`'s first is its index.
        return Wiring([every[len(every) - len(body.inputs) :] for body in node.bodies])
    low = node.params["cond_nconsts"]
    high = low + node.params["body_nconsts"]
    parts = {"cond_jaxpr": [*every[:low], *every[high:]], "body_jaxpr": every[low:]}
    names = [key for key in node.params if key in parts]
    return Wiring([parts[name] for name in names], every[high:], test=names.index("cond_jaxpr"))


def solve_operands(node: Node) -> dict[str, list[int]]:
    """Lists the operands behind the inputs of each body that a linear solve has, by its name."""
    counts, found, start = node.params["const_lengths"], {}, 0
    for name, count in counts._asdict().items():
        if getattr(node.params["jaxprs"], name) is not None:
            found[name] = [*range(start, start + count), *range(sum(counts), len(node.inputs))]
        start += count
    return found


def linear_solve(
    node: Node, args: list[Value], replace: Callable[[Program], Function]
) -> list[Value]:
    """Runs a `custom_linear_solve` with other functions in place of its bodies."""
    places = solve_operands(node)
    count = len(args) - sum(node.params["const_lengths"])

    def bound(name: str) -> Function:
        body = replace(node.bodies[list(places).index(name)])
        return lambda xs: body(*(args[p] for p in places[name][:-count]), *xs)

    def solver(name: str) -> Callable[..., tuple[list[Value], list[Value]]]:
        def solve(_: object, sides: list[Value]) -> tuple[list[Value], list[Value]]:
            results = bound(name)(sides)
            return results[:count], results[count:]

        return solve

    transposed = solver("transpose_solve") if "transpose_solve" in places else None
    solution, aux = lax.custom_linear_solve(
        bound("matvec"), args[-count:], solver("solve"), transposed, has_aux=True
    )
    return [*solution, *aux]


def wrapped_as(node: Node, fn: Function) -> Function:
    """Wraps `fn` as `node` wraps its body: in the same checkpoint, or in a `jit`'s shardings."""
    if node.is_a(Op.CHECKPOINT):
        barrier = any(jax.tree.leaves(node.params["prevent_cse"]))
        return jax.checkpoint(fn, policy=node.params["policy"], prevent_cse=barrier)

    def place(arrays: Sequence[Value], key: str) -> list[Value]:
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, jax.sharding.Sharding) else x
            for x, s in zip(arrays, node.params[key], strict=True)
        ]

    return lambda *args: place(fn(*place(args, "in_shardings")), "out_shardings")


def is_control_flow(node: Node) -> bool:
    """Returns whether `control_flow` can run the node.

    It cannot run the `cond` of `lax.platform_dependent`, or a scan whose `node.scan` is None.
    """
    is_branch = node.is_a(Op.COND) and node.params.get("branches_platforms") is None
    return is_branch or node.is_a(Op.WHILE) or node.scan is not None


def control_flow(node: Node, args: list[Value], replace: Replace) -> list[Value]:
    """Runs a scan, `while` or `cond` on `args`, with each body exchanged through `replace`."""
    if scan := node.scan:
        consts, _, xs = split_operands(scan, node.inputs)
        body = replace(scan.body, [*consts, *[None] * scan.carry, *xs])
        carry, ys, _ = rescan(
            scan, lambda it: (body(*it.consts_and_carry, *it.xs), None), *split_operands(scan, args)
        )
        return [*carry, *ys]
    if node.is_a(Op.WHILE):
        return _while(node, args, replace)
    return lax.switch(args[0], [replace(body, node.inputs[1:]) for body in node.bodies], *args[1:])


def _while(node: Node, args: list[Value], replace: Replace) -> list[Value]:
    places, carries, _, tester = wiring(node)

    def bound(i: int) -> Function:
        fixed = [p for p in places[i] if p not in carries]
        fn = replace(node.bodies[i], [*(node.inputs[p] for p in fixed), *[None] * len(carries)])
        return functools.partial(fn, *(args[p] for p in fixed))

    test, body = bound(tester or 0), bound(1 - (tester or 0))
    return lax.while_loop(
        # Under `vmap` the condition has a value for each example, and finished ones must stay.
        lambda carry: jnp.any(test(*carry)[0]),
        lambda carry: _advance(test(*carry)[0], body(*carry), carry),
        [args[p] for p in carries],
    )


def _advance(running: jax.Array, new: list[Value], old: list[Value]) -> list[Value]:
    """Returns the `new` carry for the examples that are `running`, and the `old` for the rest."""
    if not jnp.ndim(running):
        return new
    masks = (lax.broadcast_in_dim(running, x.shape, range(running.ndim)) for x in old)
    return [lax.select(*choice) for choice in zip(masks, new, old, strict=True)]
