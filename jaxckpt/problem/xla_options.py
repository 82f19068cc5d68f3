"""The XLA options under which a compiled step recomputes what its plan says, and nothing else.

XLA:GPU rematerializes on its own once a program nears a share of the card, and that share differs
between an absent card and an attached one. The peak would then hold for neither the plan nor the
other card. An older XLA:CPU does the opposite, and undoes `jax.checkpoint`.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from jaxckpt.devices.cudnn import deviceless_options
from jaxckpt.ir.versions import drops_barriers

_DISABLED = "xla_disable_hlo_passes"
_ONLY = "xla_enable_hlo_passes_only"


def compiler_options(
    platform: str,
    *,
    attached: bool = True,
    autotune: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the options to pass to `Lowered.compile`.

    Args:
        platform: The devices' platform: "cpu", "gpu" or "tpu".
        attached: Whether those devices are on this machine.
        autotune: Whether a GPU's compiler may time kernels, if its card is attached.
        overrides: The user's options. They win, except that disabled passes add up.
    """
    options: dict[str, Any] = {}
    passes = []
    if drops_barriers(platform):
        passes.append("cse_barrier_expander")
    if platform == "gpu":
        passes.append("rematerialization")
        if not (autotune and attached):
            options["xla_gpu_autotune_level"] = 0
        if not attached:
            options |= deviceless_options()
    options.update(overrides or {})
    # XLA refuses a list of disabled passes beside a list of the only enabled ones.
    if passes and not _setting(_ONLY, options):
        theirs = filter(None, _setting(_DISABLED, options).split(","))
        options[_DISABLED] = ",".join(dict.fromkeys([*theirs, *passes]))
    return options


def _setting(name: str, options: Mapping[str, Any]) -> str:
    """Reads an option, or else the flag in `XLA_FLAGS` that the option would replace."""
    flags = re.findall(rf"--{name}=['\"]?([^\s'\"]*)", os.environ.get("XLA_FLAGS", ""))
    return str(options.get(name, ",".join(flags)))
