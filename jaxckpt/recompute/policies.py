"""Names `jax.checkpoint_policies`, and checks the names that they save."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.ir import params
from jaxckpt.ir.schedule import Policy
from jaxckpt.ir.versions import names_in
from jaxckpt.recompute.analysis import Analysis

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
    names = ", ".join(sorted(names_in(policy)))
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


def check_names(analysis: Analysis, policies: Iterable[Policy | None]) -> None:
    """Refuses a policy that names a value which the call lacks, as it would silently do nothing."""
    wanted = {name for policy in policies for name in names_in(policy)}
    if not wanted:
        return
    known = set(map(params.given_name, analysis.program.walk())) - {""}
    if not wanted <= known:  # Some names appear only once a custom rule is differentiated.
        known |= analysis.chain().names()
    if missing := sorted(wanted - known):
        listed = (
            ", ".join(sorted(known)) or "none; tag values with jax.ad_checkpoint.checkpoint_name"
        )
        raise ConfigError(
            f"The policy names {missing[0]!r}, which matches nothing in this call. "
            f"The names that it has: {listed}."
        )
