"""Runs a call, a branch or a loop again, with other functions in place of its bodies."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, Scan
from jaxckpt.types import Value

Function = Callable[..., list[Value]]
# From a body, and for each of its inputs the node's operand that it always is (None for a carry),
# to the function that runs in its place.
Replace = Callable[[Program, Sequence[int | None]], Function]


def wrapped_as(node: Node, fn: Function) -> Function:
    """`fn` under the checkpoint that `node` is, or with the shardings of the `jit` that it is."""
    if node.is_a(Op.CHECKPOINT):
        fenced = any(jax.tree.leaves(node.params["prevent_cse"]))
        return jax.checkpoint(fn, policy=node.params["policy"], prevent_cse=fenced)

    def place(arrays: Sequence[Value], key: str) -> list[Value]:
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, jax.sharding.Sharding) else x
            for x, s in zip(arrays, node.params[key], strict=True)
        ]

    return lambda *args: place(fn(*place(args, "in_shardings")), "out_shardings")


def is_control_flow(node: Node) -> bool:
    """Whether `control_flow` can run it."""
    is_branch = node.is_a(Op.COND) and node.params.get("branches_platforms") is None
    return is_branch or node.is_a(Op.WHILE) or node.scan is not None


def control_flow(node: Node, args: list[Value], replace: Replace) -> list[Value]:
    if node.scan is not None:
        return _scan(node, node.scan, args, replace)
    if node.is_a(Op.WHILE):
        return _while(node, args, replace)
    return lax.switch(args[0], [replace(body, node.inputs[1:]) for body in node.bodies], *args[1:])


def _scan(node: Node, scan: Scan, args: list[Value], replace: Replace) -> list[Value]:
    low, high = scan.consts, scan.consts + scan.carry
    body = replace(scan.body, [*node.inputs[:low], *[None] * scan.carry, *node.inputs[high:]])

    def iteration(carry: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*args[:low], *carry, *row)
        return results[: scan.carry], results[scan.carry :]

    carry, rows = lax.scan(
        iteration, args[low:high], args[high:], scan.length, scan.reverse, scan.unroll
    )
    return [*carry, *rows]


def _while(node: Node, args: list[Value], replace: Replace) -> list[Value]:
    low = node.params["cond_nconsts"]
    high = low + node.params["body_nconsts"]
    names = [key for key in node.params if key in ("cond_jaxpr", "body_jaxpr")]
    programs = dict(zip(names, node.bodies, strict=True))
    carried = [None] * (len(args) - high)
    test = replace(programs["cond_jaxpr"], [*node.inputs[:low], *carried])
    body = replace(programs["body_jaxpr"], [*node.inputs[low:high], *carried])
    return lax.while_loop(
        # A vmapped loop has one verdict an example, and its body must skip those that are done.
        lambda carry: jnp.any(test(*args[:low], *carry)[0]),
        lambda carry: _advance(test(*args[:low], *carry)[0], body(*args[low:high], *carry), carry),
        args[high:],
    )


def _advance(running: jax.Array, new: list[Value], old: list[Value]) -> list[Value]:
    if not jnp.ndim(running):
        return new
    masks = (lax.broadcast_in_dim(running, x.shape, range(running.ndim)) for x in old)
    return [lax.select(*choice) for choice in zip(masks, new, old, strict=True)]
