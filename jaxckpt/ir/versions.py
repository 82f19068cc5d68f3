"""What differs between JAX's lines, and what JAX has no public name for.

Each of the latter is found by probing JAX where that can be done, and has a test of its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from jaxckpt.ir.masking import masked_p
from jaxckpt.ir.primitives import Op, families
from jaxckpt.types import Policy

Params = dict[str, Any]

# A GPU's pool starts with 75% of the card on every line. On these it takes more when it must.
POOL_GROWS = jax.__version_info__ >= (0, 12, 1)
# The type of a name stack's entry for `jax.named_scope`.
Scope: Any = type(source_info_util.new_name_stack().extend("probe").stack[0])


def drops_barriers(platform: str) -> bool:
    """Whether the compiler removes `jax.checkpoint`'s barrier before it schedules the program.

    It then merges each recomputation with the forward pass, and nothing is saved.
    """
    return platform == "cpu" and jax.__version_info__ < (0, 12)


def widens_any_matmul() -> bool:
    """Whether a half-precision matmul may give float32. An older CPU fails on transposed ones."""
    return jax.__version_info__ >= (0, 12)


def partitions_layouts() -> bool:
    """Whether an array with a layout constraint stays sharded. Before JAX 0.12 it is gathered."""
    return jax.__version_info__ >= (0, 12)


def constants_are_arguments() -> bool:
    """Whether JAX passes closed-over arrays to the compiled step as arguments, as 0.12 does.

    Otherwise each device holds them whole in its code, where the compiler does not count them.
    """
    flags = jax.config.values
    # JAX 0.12.2 has no such flag. It passes them unless the size limit is -1, which embeds all.
    has_limit = flags["jax_embedded_constants_max_bytes"] >= 0
    return bool(flags.get("jax_use_simplified_jaxpr_constants", has_limit))


def drops_arguments(traced: jax.stages.Traced) -> bool:
    """Whether only `keep_unused=True` would make the compiler count and reuse all arguments.

    Ask before setting it: JAX 0.12 then caches the trace as the value of its own weak key, and so
    holds it, its constants and its compiled code for as long as the process lives.
    """
    jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
    return not all(partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[2])


def transposes_checkpoints() -> bool:
    """Whether a derivative's rule may put a checkpoint around its tangents."""
    # JAX removes an upgrade flag such as this one once its behaviour is the only one.
    return not jax.config.values.get("jax_remat3", True)


def draws_by_position() -> bool:
    """Returns whether each random number depends on its key and its index alone."""
    return bool(jax.config.values.get("jax_threefry_partitionable", True))


def spelling(eqn: core.JaxprEqn) -> tuple[str, Params]:
    """An equation's name and parameters, the same with and without `jax_remat3`.

    In that mode a checkpoint and a name are objects of private classes, held by one primitive.
    """
    if eqn.primitive is masked_p:
        return "mul", eqn.params
    if eqn.primitive.name != "call_hi_primitive":
        return eqn.primitive.name, eqn.params
    held = eqn.params["_prim"]
    if {"jaxpr", "policy"} <= held.params.keys():
        return "remat2", {"prevent_cse": True, "differentiated": False} | held.params
    if Op.EXPANDED in families(type(held).__name__):
        return type(held).__name__, {"call_jaxpr": _expansion(held), "num_consts": 0}
    return "name" if held.params.keys() == {"name"} else type(held).__name__, held.params


def _expansion(held: Any) -> Any:
    def expanded(*args: Any) -> list[Any]:
        return jax.tree.leaves(held.expand(*jax.tree.unflatten(held.in_tree, args)))

    return jax.make_jaxpr(expanded)(*held.in_avals_flat)


def scan_counts(params: Params) -> tuple[int, int]:
    """How many constants and carries a scan has."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def is_being_differentiated() -> bool:
    """Whether the caller runs under `grad` or the like, with no `jit` or loop between."""
    return _has_transform(source_info_util.current_name_stack(), "jvp")


def is_transposed(stack: source_info_util.NameStack) -> bool:
    """Whether an operation with these scopes belongs to a backward pass."""
    return _has_transform(stack, "transpose")


def derivatives_around(stack: source_info_util.NameStack, scope: str) -> int:
    """Counts the derivatives that an operation is under, without those inside a scope."""
    outside = itertools.takewhile(lambda entry: entry.name != scope, stack.stack)
    return sum(entry.name == "jvp" and not isinstance(entry, Scope) for entry in outside)


def _has_transform(stack: source_info_util.NameStack, name: str) -> bool:
    return any(entry.name == name and not isinstance(entry, Scope) for entry in stack.stack)


def is_printing(effect: core.Effect) -> bool:
    return type(effect) in _effects_of(_print)


def is_repeatable(effect: core.Effect) -> bool:
    """`jax.checkpoint` refuses to differentiate through any other effect."""
    return is_printing(effect) or type(effect) in _effects_of(_use_an_axis)


def names_in(policy: Policy | None) -> set[str]:
    """The names that one of JAX's policies holds. JAX offers no way to ask, so this reads it."""
    if not str(getattr(policy, "__module__", "")).startswith("jax."):
        return set()
    cells = [cell.cell_contents for cell in getattr(policy, "__closure__", None) or ()]
    names: set[str] = set()
    for held in (*cells, *getattr(policy, "__dict__", {}).values()):
        if isinstance(held, set | frozenset):
            names.update(name for name in held if isinstance(name, str))
        elif callable(held):
            names |= names_in(held)
    return names


@functools.cache
def _effects_of(fn: Callable[[], object]) -> set[type]:
    eqns = jax.make_jaxpr(fn, axis_env=[("probe", 2)])().eqns
    return {type(effect) for eqn in eqns for effect in eqn.effects}


def _print() -> None:
    for ordered in (False, True):
        jax.debug.callback(lambda: None, ordered=ordered)


def _use_an_axis() -> jax.Array:
    return jax.lax.axis_index("probe")
