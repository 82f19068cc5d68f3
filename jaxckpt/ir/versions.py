"""Holds all that differs between JAX versions, and all that JAX has no public name for.

Where it can, it finds a private type by probing JAX and does not import it. Each such assumption
has a test of its own, so that a new version fails there first.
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

# A GPU's memory pool starts with 75% of the card. From this version on it grows when it must.
POOL_GROWS = jax.__version_info__ >= (0, 12, 1)
# The type of a name stack's entry for `jax.named_scope`.
Scope: Any = type(source_info_util.new_name_stack().extend("probe").stack[0])


def drops_barriers(platform: str) -> bool:
    """Returns whether XLA removes `jax.checkpoint`'s barrier before it schedules the program.

    XLA then merges each recomputation with the forward pass, and no memory is saved.
    """
    return platform == "cpu" and jax.__version_info__ < (0, 12)


def widens_any_matmul() -> bool:
    """Returns whether every half-precision matmul can give a float32 result.

    Before JAX 0.12 the CPU backend fails on transposed ones.
    """
    return jax.__version_info__ >= (0, 12)


def partitions_layouts() -> bool:
    """Returns whether a layout constraint leaves an array sharded. Older versions gather it."""
    return jax.__version_info__ >= (0, 12)


def constants_are_arguments() -> bool:
    """Returns whether JAX passes closed-over arrays to a compiled step as arguments.

    JAX 0.12 does. Otherwise each device holds them whole in its code, where the compiler does not
    count them.
    """
    flags = jax.config.values
    # JAX 0.12.2 has no such flag. It passes them unless the size limit is -1, which embeds all.
    has_limit = flags["jax_embedded_constants_max_bytes"] >= 0
    return bool(flags.get("jax_use_simplified_jaxpr_constants", has_limit))


def drops_arguments(traced: jax.stages.Traced) -> bool:
    """Returns whether a function has unused arguments, which `jax.jit` would drop.

    The compiler counts and reuses those only with `keep_unused=True`. Ask before setting that: JAX
    0.12 then caches the trace as the value of its own weak key, and so holds it, its constants and
    its compiled code for as long as the process lives.
    """
    jaxpr = getattr(traced.jaxpr, "jaxpr", traced.jaxpr)
    return not all(partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))[2])


def transposes_checkpoints() -> bool:
    """Returns whether a custom JVP rule may put a checkpoint around its tangents."""
    # JAX removes an upgrade flag such as this one once its behaviour is the only one.
    return not jax.config.values.get("jax_remat3", True)


def draws_by_position() -> bool:
    """Returns whether each random number depends on its key and its index alone."""
    return bool(jax.config.values.get("jax_threefry_partitionable", True))


def spelling(eqn: core.JaxprEqn) -> tuple[str, Params]:
    """Returns an equation's name and parameters, alike with and without `jax_remat3`.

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
    """Traces the plain operations that one of JAX's function objects expands to."""

    def expanded(*args: Any) -> list[Any]:
        return jax.tree.leaves(held.expand(*jax.tree.unflatten(held.in_tree, args)))

    return jax.make_jaxpr(expanded)(*held.in_avals_flat)


def scan_counts(params: Params) -> tuple[int, int]:
    """Returns how many constants and how many carries a scan with these parameters has."""
    if "ft_in" in params:  # Newer versions hold a tree of the operands in place of the counts.
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def closes_over_tracer(traced: jax.stages.Traced) -> bool:
    """Returns whether a trace uses another's tracer. If that leaked, JAX raises only on a call."""
    return any(isinstance(x, jax.core.Tracer) for x in getattr(traced, "_consts", ()))


def is_being_differentiated() -> bool:
    """Returns whether the caller runs under `grad` or `jvp`, with no `jit` or loop between."""
    return _has_transform(source_info_util.current_name_stack(), "jvp")


def is_transposed(stack: source_info_util.NameStack) -> bool:
    """Returns whether an operation with this name stack belongs to a backward pass."""
    return _has_transform(stack, "transpose")


def derivatives_around(stack: source_info_util.NameStack, scope: str) -> int:
    """Counts the derivatives in a name stack that are outside the named `scope`."""
    outside = itertools.takewhile(lambda entry: entry.name != scope, stack.stack)
    return sum(entry.name == "jvp" and not isinstance(entry, Scope) for entry in outside)


def _has_transform(stack: source_info_util.NameStack, name: str) -> bool:
    return any(entry.name == name and not isinstance(entry, Scope) for entry in stack.stack)


def is_printing(effect: core.Effect) -> bool:
    """Returns whether an effect is that of `jax.debug.print` or `jax.debug.callback`."""
    return type(effect) in _effects_of(_print)


def is_repeatable(effect: core.Effect) -> bool:
    """Returns whether `jax.checkpoint` can differentiate through an effect."""
    return is_printing(effect) or type(effect) in _effects_of(_use_an_axis)


def names_in(policy: Policy | None) -> set[str]:
    """Returns the `checkpoint_name`s that one of JAX's policies mentions.

    JAX offers no way to ask, so this reads the policy's closure and attributes.
    """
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
    """Returns the types of the effects that `fn` has, which are private to JAX."""
    eqns = jax.make_jaxpr(fn, axis_env=[("probe", 2)])().eqns
    return {type(effect) for eqn in eqns for effect in eqn.effects}


def _print() -> None:
    for ordered in (False, True):
        jax.debug.callback(lambda: None, ordered=ordered)


def _use_an_axis() -> jax.Array:
    return jax.lax.axis_index("probe")
