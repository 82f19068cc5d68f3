"""Says why a step cannot be made, and what would help.

Each remedy that gives a size has been worked out, by estimating the plan that it would allow.
"""

import contextlib
import dataclasses
import math
import sys
import traceback
from collections.abc import Iterator

from jaxckpt.errors import BudgetError, JaxckptError
from jaxckpt.planning.candidates import Candidates
from jaxckpt.planning.more_devices import more_devices
from jaxckpt.planning.search import smallest_at
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.options import NOTICEABLE, saving
from jaxckpt.problem.plan import Plan
from jaxckpt.sizes import format_size
from jaxckpt.transforms.remat import Remat


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Gives words to a bare assertion that fails in a library. One in the user's code is theirs."""
    try:
        yield
    except AssertionError as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        module = frame.f_globals.get("__name__", "")
        if error.args or module.partition(".")[0] not in ("jax", "jaxckpt", "flax", "equinox"):
            raise
        raise JaxckptError(
            f"The step could not be built: an assertion failed in {module}, line {line}. If "
            "jax.jit(jax.grad(...)) runs this loss, leave out precision= or pin strategy= to find "
            "which rewrite fails, and report it with this traceback."
        ) from error


def may_gain_from_half(gradient: Gradient) -> bool:
    """Tells whether half precision is still open, and could help. A CPU widens its operands."""
    return gradient.placement.hardware.platform != "cpu" and gradient.precision is None


def over_budget(
    candidates: Candidates, smallest: Executable, budget: int, host_shortfall: str = ""
) -> BudgetError:
    """Returns the error for a budget that even the `smallest` step exceeds."""
    plan, peak, placement = smallest.plan, smallest.peak, smallest.plan.step.placement
    outcome = smallest.outcome(candidates.options, is_tight=True)
    room = f"max_memory_bytes={peak} or more."
    if smallest.compiled is None or (not placement.attached and peak > placement.memory_limit()):
        room = "Larger devices."
    remedies = [
        room,
        more_devices(smallest, budget),
        *plan.step.notes,
        host_shortfall,
        *plan.step.remedies(outcome.uses, peak - budget),
        _offloading(candidates, smallest, peak - budget),
        _half_precision(candidates, smallest, peak - budget),
        *(remedy for decision in plan.decisions for remedy in decision.remedies(plan, outcome)),
    ]
    uses = ", ".join(f"{use} {format_size(size)}" for use, size in outcome.uses.items() if size > 0)
    message = (
        f"No step fits in {format_size(budget)}. The smallest needs {format_size(peak)}: {uses}."
    )
    advice = "".join(f"\n- {remedy}" for remedy in remedies if remedy)
    return BudgetError(f"{message} What would help:{advice}", peak)


def _offloading(candidates: Candidates, smallest: Executable, excess: int) -> str:
    """Suggests the least host memory that is estimated to be enough, or else all that is of use."""
    plan, options = smallest.plan, candidates.options
    if not (plan.step.placement.has_host_memory and options.edit_step):
        return ""
    now, more = (
        candidates.completions(plan.before(plan[Remat]), dataclasses.replace(options, host_bytes=n))
        for n in (options.host_bytes, sys.maxsize)
    )
    gains = {c: now[0].estimate - c.estimate for c in more if c.host_bytes > options.host_bytes}
    enough = (c for c, gain in gains.items() if gain >= excess)
    best = min(enough, key=lambda c: c.host_bytes, default=None) or next(iter(gains), None)
    if best is None or gains[best] < min(excess, NOTICEABLE * smallest.peak):
        return ""
    mebibytes = math.ceil(1.1 * best.host_bytes / 2**20)
    limit = f"{math.ceil(mebibytes / 1024)}GiB" if mebibytes > 1024 else f"{mebibytes}MiB"
    return f'MemoryConfig(max_host_bytes="{limit}"): {saving(gains[best], excess)}.'


def _half_precision(candidates: Candidates, smallest: Executable, excess: int) -> str:
    """Suggests `precision=` if the same microbatch would need noticeably less with it."""
    plan, half = smallest.plan, smallest.plan.step.placement.hardware.half
    if not (may_gain_from_half(plan.gradient) and plan.step.is_rewritable):
        return ""
    root = Plan.empty(plan.step, dataclasses.replace(plan.gradient, precision=half))
    in_half = Candidates(root, candidates.options)
    sizes = (min(x.sizes, key=lambda n: abs(n - plan.size)) for x in (candidates, in_half))
    full, halved = map(smallest_at, (candidates, in_half), sizes)
    gain = full[0].temporaries - halved[0].temporaries if full and halved else 0
    return (
        f'precision="{half}": {saving(gain, excess)}.' if gain > NOTICEABLE * smallest.peak else ""
    )
