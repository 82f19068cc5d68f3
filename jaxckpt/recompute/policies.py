"""Converts checkpoint policies to and from names, and checks the value names that they save.

A policy is a function, so only the ready-made ones of `jax.checkpoint_policies` can be stored.
"""

from collections.abc import Iterable
from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.ir import params
from jaxckpt.ir.versions import names_in
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.types import Policy

_READY_MADE = (
    "nothing_saveable",
    "everything_saveable",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
)


def checked_policy(policy: Any) -> Policy | None:
    """Returns `policy` as a function or None. A ready-made policy may be given by its name.

    Anything else raises a `ConfigError`.
    """
    if isinstance(policy, str) and policy in _READY_MADE:
        return getattr(jax.checkpoint_policies, policy)
    if policy is not None and not callable(policy):
        raise ConfigError(
            f"policy must be one of jax.checkpoint_policies, or None, not {policy!r}. "
            f"These also go by name: {', '.join(_READY_MADE)}."
        )
    return policy


def policy_name(policy: Policy) -> str:
    """Returns the name of a ready-made policy, or a short description of any other."""
    for name in _READY_MADE:
        if policy is getattr(jax.checkpoint_policies, name):
            return name
    names = ", ".join(sorted(names_in(policy)))
    return f"a policy on {names}" if names else "a policy"


def stored_name(policy: Policy) -> str:
    """Returns the name by which `checked_policy` finds the policy, or raises if it has none."""
    name = policy_name(policy)
    if name not in _READY_MADE:
        raise ConfigError(
            f"Plain data cannot hold {name}. Build this strategy in code, or use one of these: "
            f"{', '.join(_READY_MADE)}."
        )
    return name


def check_names(analysis: Analysis, policies: Iterable[Policy | None]) -> None:
    """Raises if a policy names a value that the call lacks, as it would silently do nothing."""
    wanted = {name for policy in policies for name in names_in(policy)}
    if not wanted:
        return
    known = set(map(params.given_name, analysis.program.walk())) - {""}
    if not wanted <= known:  # Some names appear only once a custom rule is differentiated.
        known.update(*(content.names() for _, content in analysis.chain().straight_stages()))
    if missing := sorted(wanted - known):
        advice = "none; tag values with jax.ad_checkpoint.checkpoint_name"
        raise ConfigError(
            f"The policy names {missing[0]!r}, which matches nothing in this call. "
            f"The names that it has: {', '.join(sorted(known)) or advice}."
        )
