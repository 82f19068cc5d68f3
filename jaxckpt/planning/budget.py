"""Works out a step's budget from what the caller gave and what the devices have."""

import math
import os
from typing import NamedTuple, Protocol

import psutil

from jaxckpt.config import MemoryConfig
from jaxckpt.devices import agreement
from jaxckpt.devices.free_memory import OUTSIDE_POOL
from jaxckpt.devices.host_pool import LIMIT_VARIABLE
from jaxckpt.devices.placement import Placement
from jaxckpt.errors import ConfigError
from jaxckpt.ir.versions import POOL_GROWS
from jaxckpt.planning.tuning import shared_limit
from jaxckpt.sizes import format_size

# The share of a device's memory that is left for the compiled code and for fragmentation.
HEADROOM = 0.05
# The share of a GPU's memory that JAX starts with unless it is told otherwise.
_GPU_SHARE = 0.75
# JAX raises if both of these are set.
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# About what a CUDA context takes of a card.
_CONTEXT = 2**29


class Budget(NamedTuple):
    """A limit on the peak, or 0 for none, with notes on where it came from.

    Attributes:
        needs_model_freed: Whether the device has that much only once the caller's model is gone.
        word: "auto", "min" or the percentage, if the caller gave no size.
    """

    size: int
    notes: tuple[str, ...] = ()
    needs_model_freed: bool = False
    word: str = ""

    def met_by(self, peak: int) -> "Budget":
        """Returns the budget of a plan with this peak. Only that of "min" depends on it."""
        return self._replace(size=peak) if self.word == "min" else self


class Occupant(Protocol):
    """What a budget needs to know of a step. `Step` describes the attributes."""

    placement: Placement
    given_bytes: int
    held_bytes: int

    def closed_over_bytes(self) -> int: ...


class Limits(NamedTuple):
    """All that bounds one step's plan, as every process of the job has agreed on it.

    Attributes:
        budgets: The budget, and then a larger one if there is one to fall back on.
        tune: The seconds that timing plans may take, or 0 for no timing.
        host_bytes: What a plan may offload from each device.
        host_shortfall: Why that is less than the caller asked for, if it is.
    """

    budgets: list[Budget]
    tune: float
    host_bytes: int
    host_notes: tuple[str, ...]
    host_shortfall: str


def resolve_limits(
    step: Occupant, asked: MemoryConfig, stored: MemoryConfig | None = None, tune: float = 0
) -> Limits:
    """Works out a step's limits. Those of a `stored` plan apply where none is `asked` for."""
    stored, tune = stored or MemoryConfig(), shared_limit(tune, step.placement)
    size = asked.max_memory_bytes or stored.max_memory_bytes
    budgets = _resolve_budgets(size or ("auto" if tune else 0), step)
    host = _resolve_host(int(asked.max_host_bytes or stored.max_host_bytes), step.placement)
    return Limits(budgets, tune, *host)


def _resolve_budgets(asked: int | float | str, step: Occupant) -> list[Budget]:
    """Turns a size or a word into the budgets to try. With a target, 0 means "auto"."""
    placement = step.placement
    asked = asked or ("auto" if placement.target else 0)
    if asked == "min":  # Nothing fits in one byte, so the search ends on the leanest plan.
        first = last = Budget(1, ('The budget is "min", so this is the leanest plan.',), word="min")
    elif isinstance(asked, str):
        found = _of_attached(step, asked) if placement.attached else [_of_absent(placement, asked)]
        first, last = (found[i]._replace(word=asked) for i in (0, -1))
    else:
        first = last = Budget(int(asked))
    if placement.target and not placement.attached and last.size > placement.memory_limit():
        raise ConfigError(
            f"max_memory_bytes is {format_size(last.size)}, but a device of "
            f"{placement.target.name} has {format_size(placement.memory_limit())}. The budget is "
            "for each device: lower it, or leave it out."
        )
    first, last = _agreed(first, placement), _agreed(last, placement)
    return [first, last] if last.size > first.size else [first]


def _agreed(budget: Budget, placement: Placement) -> Budget:
    """Returns the smallest of the processes' budgets."""
    sizes = agreement.gather(placement, "budget", budget.size)
    if len(set(sizes)) == 1:
        return budget
    note = "The processes' budgets differ, and the smallest applies to all."
    return budget._replace(size=min(filter(None, sizes)), notes=(*budget.notes, note))


def _of_attached(step: Occupant, word: str) -> list[Budget]:
    """Returns the budget beside the caller's model and batch, and the one in their place."""
    free = step.placement.memory_limit() + step.given_bytes + step.closed_over_bytes()

    def within(limit: int, advice: str) -> Budget:
        source = f"the {format_size(limit)} that the device has free for the step"
        return _share_of(limit, word, source, advice)

    if not step.held_bytes:
        return [within(free, "")]
    held = f"the {format_size(step.held_bytes)} of model and batch that you hold beside the state"
    instead = within(
        free,
        f"The step fits only without {held}: call step.init with donate=True, or drop the model.",
    )
    beside = within(
        max(free - step.held_bytes, 0),
        f"It leaves room for {held}. If you donate or drop those, max_memory_bytes can be "
        f"{format_size(instead.size)}.",
    )
    return [beside, instead._replace(needs_model_freed=True)]


def _of_absent(placement: Placement, word: str) -> Budget:
    """Returns what the device would give a process with this one's environment variables."""
    limit = placement.memory_limit()
    whole = f"the device's {format_size(limit)}"
    if placement.device.platform != "gpu":
        return _share_of(limit, word, whole, "")
    most = limit - _CONTEXT - OUTSIDE_POOL
    variable = next(filter(os.environ.get, _FRACTIONS), _FRACTIONS[0])
    if not os.environ.get(variable) and _pool_grows():
        advice = f"JAX starts with {_GPU_SHARE:.0%}, and grows as the step needs."
        return _share_of(limit, word, whole, advice, most)
    share = min(float(os.environ.get(variable) or _GPU_SHARE), 1.0)
    advice = f"To use more, raise {variable}."
    source = f"the {share:.0%} of {whole} that JAX takes"
    return _share_of(int(limit * share), word, source, advice, most)


def _pool_grows() -> bool:
    """Tells whether a GPU's pool goes past its first share. Only a preallocated BFC pool does."""
    is_preallocated = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower()
    return POOL_GROWS and is_preallocated and allocator in ("default", "bfc")


def _share_of(limit: int, word: str, source: str, advice: str, most: float = math.inf) -> Budget:
    """Returns "auto" or a percentage of `limit` bytes, with a note that names their `source`."""
    if word != "auto":
        size = max(int(min(limit * float(word.removesuffix("%")) / 100, most)), 1)
        return Budget(size, (f"The budget is {word} of {source}. {advice}".strip(),))
    size = max(int(min(limit * (1 - HEADROOM), most)), 1)
    share = 1 - size / limit if limit > size else HEADROOM
    headroom = f"{share:.0%} of headroom ({format_size(max(limit - size, 0))})"
    return Budget(size, (f"The budget is {source}, less {headroom}. {advice}".strip(),))


def _resolve_host(asked: int, placement: Placement) -> tuple[int, tuple[str, ...], str]:
    """Lowers `max_host_bytes` to what the host can pin. Returns it, notes, and why it fell."""
    size, shortfall = asked, ""
    if placement.attached and placement.has_host_memory:
        sharing = len(placement.mesh.local_devices) if placement.mesh else 1
        if (share := psutil.virtual_memory().total // sharing) < size:
            size, shortfall = share, f"The host has only {format_size(share)} for each device."
        if (pool := placement.host_pool) and pool.usable < size:
            size = pool.usable
            shortfall = (
                f"XLA's pool of pinned memory has only {format_size(size)} to offload to. For "
                f"more, raise {LIMIT_VARIABLE} before JAX starts."
            )
    size = min(agreement.gather(placement, "host memory", size))
    if size and not placement.has_host_memory:
        kind = placement.device.device_kind
        note = f"Nothing is offloaded, as a {kind} device has no host memory besides its own."
        return size, (note,), ""
    return size, (shortfall,), shortfall
