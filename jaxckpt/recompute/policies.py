"""Names `jax.checkpoint_policies`, and checks the names that they save."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.ir.recipe import Policy
from jaxckpt.recompute.analysis import Subject

_READY_MADE = (
    "nothing_saveable",
    "everything_saveable",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
)


def checked_policy(policy: Any, setting: str = "policy") -> Policy | None:
    """`policy` as a function. The ready-made ones may also be given by name."""
    if isinstance(policy, str) and policy in _READY_MADE:
        return getattr(jax.checkpoint_policies, policy)
    if policy is not None and not callable(policy):
        raise ConfigError(
            f"{setting} must be one of jax.checkpoint_policies, or None, not {policy!r}. "
            f"These also go by name: {', '.join(_READY_MADE)}."
        )
    return policy


def policy_name(policy: Policy) -> str:
    for name in _READY_MADE:
        if policy is getattr(jax.checkpoint_policies, name):
            return name
    names = ", ".join(sorted(_names_in(policy)))
    return f"a policy on {names}" if names else "a policy"


def stored_name(policy: Policy) -> str:
    """The name under which `checked_policy` finds the policy again."""
    name = policy_name(policy)
    if name not in _READY_MADE:
        raise ConfigError(
            f"Plain data cannot hold {name}. Build this strategy in code, or use one of these: "
            f"{', '.join(_READY_MADE)}."
        )
    return name


def check_names(subject: Subject, policies: Iterable[Policy | None]) -> None:
    """Refuses a policy that names a value which the call lacks, as it would silently do nothing."""
    wanted = {name for policy in policies for name in _names_in(policy)}
    if not wanted:
        return
    known = {node.params["name"] for node in subject.program.walk() if node.name == "name"}
    if not wanted <= known:  # Some names appear only once a custom rule is differentiated.
        known |= subject.chain().names()
    if missing := sorted(wanted - known):
        listed = (
            ", ".join(sorted(known)) or "none; tag values with jax.ad_checkpoint.checkpoint_name"
        )
        raise ConfigError(
            f"The policy names {missing[0]!r}, which matches nothing in this call. "
            f"The names that it has: {listed}."
        )


def _names_in(policy: Any) -> set[str]:
    """The names that one of JAX's policies holds. JAX offers no way to ask for them."""
    if not str(getattr(policy, "__module__", "")).startswith("jax."):
        return set()
    cells = [cell.cell_contents for cell in getattr(policy, "__closure__", None) or ()]
    names: set[str] = set()
    for held in (*cells, *getattr(policy, "__dict__", {}).values()):
        if isinstance(held, set | frozenset):
            names.update(name for name in held if isinstance(name, str))
        elif callable(held):
            names |= _names_in(held)
    return names
