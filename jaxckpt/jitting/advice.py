"""Words the remedies for a `BudgetError` that only a caller of `jit` has, with their savings."""

from collections.abc import Iterator, Sequence

import jax

from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.frameworks import is_nnx
from jaxckpt.ir.program import byte_size
from jaxckpt.jitting.arguments import by_key
from jaxckpt.jitting.request import Request
from jaxckpt.jitting.roles import ArgumentRole
from jaxckpt.numerics.compression import saved_bytes_in
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.options import Shortfall
from jaxckpt.problem.uses import Use
from jaxckpt.sizes import format_size, size_literal

# Each array among the arguments that is on the device, with its role.
Placed = Sequence[tuple[ArgumentRole, jax.ShapeDtypeStruct]]
_STATE = (Use.PARAMETERS, Use.OPTIMIZER_STATE, Use.MODEL_STATE)


def memory_argument(request: Request, shortfall: Shortfall, name: str, value: str) -> str:
    """Spells `memory=` with one field of its `MemoryConfig` changed, and the others as they are."""
    fields = {"max_memory_bytes": size_literal(shortfall.budget, round_up=False)}
    if shortfall.options.host_bytes:
        fields["max_host_bytes"] = size_literal(shortfall.options.host_bytes)
    if not request.context.lazy_reduction:
        fields["lazy_gradients"] = "False"
    fields[name] = value
    budget = fields.pop("max_memory_bytes")
    others = "".join(f", {field}={text}" for field, text in fields.items())
    return f"memory=jaxckpt.MemoryConfig({budget}{others})" if others else f"memory={budget}"


def outer_gradient(inner: Gradient) -> str:
    """Advises to have a second derivative planned, if it could then run in microbatches.

    Nothing else saves much there, as the planner finds no regions to tile in a backward pass.
    """
    with inner.placement.context():
        if inner.length == 1 or inner.batch.mixing or inner.batch.unknown:
            return ""
    return (
        "Take the outer derivative with jaxckpt.grad too, so that the batch can be split. In place "
        "of jax.jvp, write a Hessian-vector product as "
        "jaxckpt.grad(lambda p: optax.tree.vdot(jaxckpt.grad(loss)(p), v))."
    )


def donation(request: Request, placed: Placed, shortfall: Shortfall) -> str:
    """Advises to donate the arguments that the step replaces, or returns "" if it does already."""
    arguments, donated = (
        by_key(request.arguments),
        request.chosen("donate").among(request.arguments),
    )
    gains: dict[int | str, int] = {}
    for key in arguments.keys() - donated.keys():
        own = [(role, tree_bytes(x)) for role, x in placed if role.argument == key]
        replaced = sum(size for role, size in own if role.is_replaced)
        # NNX hands back all variables. Any other array that is donated and not replaced is lost.
        is_safe = is_nnx(arguments[key]) or all(r.is_replaced or r.use in _STATE for r, _ in own)
        if replaced and is_safe and any(r.is_replaced and r.use in _STATE for r, _ in own):
            gains[key] = replaced
    gain = min(sum(gains.values()), shortfall.uses[Use.RESULTS])
    if not shortfall.is_helped_by(gain):
        return ""
    keys = [key for key in arguments if key in gains or key in donated]
    places, names = (tuple(k for k in keys if isinstance(k, kind)) for kind in (int, str))
    options = [
        f"donate_arg{kind}={x[0] if len(x) == 1 else x!r}".replace("'", '"')
        for kind, x in (("nums", places), ("names", names))
        if x
    ]
    return (
        f"Pass {', '.join(options)}, so that the new state overwrites the old. That saves up to "
        f"{format_size(gain)}."
    )


def compression(request: Request, placed: Placed, shortfall: Shortfall) -> Iterator[str]:
    """Advises to keep the optimizer's moments in 8 bits, and in 4 if that is not enough."""
    donated = request.chosen("donate").among(request.arguments)
    state = [(role, x) for role, x in placed if role.use == Use.OPTIMIZER_STATE]
    on_device = sum(tree_bytes(x) * (1 if role.argument in donated else 2) for role, x in state)
    holders = [by_key(request.arguments)[key] for key in {role.argument for role, _ in state}]
    whole = sum(byte_size(x) for _, x in state)
    for bits, option in ((8, ""), (4, ", bits=4")):
        gain = min(saved_bytes_in(holders, bits), whole) * on_device // max(whole, 1)
        if shortfall.is_helped_by(gain):
            yield (
                f"Keep the optimizer's moments in {bits} bits, with "
                f"jaxckpt.compress_state(optimizer{option}). {shortfall.saving(gain)}"
            )
        if gain >= shortfall.excess:
            return
