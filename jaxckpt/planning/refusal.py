"""Says why a step cannot be made, and what would help.

Each remedy that gives a size has been worked out, by estimating the plan that it would allow.
"""

import contextlib
import dataclasses
import math
import sys
import traceback
from collections.abc import Iterator, Sequence

from jaxckpt.errors import BudgetError, JaxckptError
from jaxckpt.planning.candidates import Candidates
from jaxckpt.planning.more_devices import more_devices
from jaxckpt.planning.search import smallest_at
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.options import NOTICEABLE, Shortfall
from jaxckpt.problem.plan import Plan
from jaxckpt.report.memory import memory_at_peak
from jaxckpt.sizes import format_size, size_literal
from jaxckpt.text import render
from jaxckpt.transforms.remat import Remat

# The groups of buffers that an error names.
_ROWS = 6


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
    plan, peak, step = smallest.plan, smallest.peak, smallest.plan.step
    memory = memory_at_peak(smallest)
    shortfall = Shortfall(candidates.options, peak, budget, memory.uses)
    remedies = [
        _more_room(smallest, shortfall),
        *step.notes,
        *step.remedies(shortfall, plan.on_host),
        *(remedy for decision in plan.decisions for remedy in decision.remedies(plan, shortfall)),
        _half_precision(candidates, smallest, shortfall),
        host_shortfall,
        _offloading(candidates, smallest, shortfall),
        more_devices(smallest, budget),
    ]
    obstacles = [x for decision in plan.decisions for x in decision.obstacles(plan, shortfall)]
    table = memory.table(_ROWS, temporaries_only=False)
    sections = [
        f"The step does not fit in {format_size(budget)}. Its leanest plan needs "
        f"{format_size(peak)}.\nAt that peak: {memory.by_use()}.",
        render(table) if table else "",
        memory.caveat,
        _listed("What would help:", remedies),
        _listed("What keeps it from being smaller:", obstacles),
    ]
    return BudgetError("\n\n".join(filter(None, sections)), peak)


def _listed(heading: str, items: Sequence[str]) -> str:
    """Lists items under a heading. They are not wrapped, so that code in them can be copied."""
    lines = "".join(f"\n- {item}" for item in items if item)
    return lines and heading + lines


def _more_room(smallest: Executable, shortfall: Shortfall) -> str:
    """Gives the least budget that works, unless the device is too small for it."""
    step, peak = smallest.plan.step, smallest.peak
    limit = math.inf if step.placement.attached else step.placement.memory_limit()
    if smallest.compiled is None or peak > limit:
        return f"Use devices with more than {format_size(peak)} of memory."
    # Rounding up adds less than a hundredth, which a target must have room for.
    size = size_literal(peak) if 1.01 * peak <= limit else str(peak)
    return f"Raise the budget to {step.memory_setting(shortfall, 'max_memory_bytes', size)}."


def _offloading(candidates: Candidates, smallest: Executable, shortfall: Shortfall) -> str:
    """Suggests the least host memory that is estimated to be enough, or else all that is of use."""
    plan, options = smallest.plan, candidates.options
    if not (plan.step.placement.has_host_memory and options.edit_step):
        return ""
    now, more = (
        candidates.completions(plan.before(plan[Remat]), dataclasses.replace(options, host_bytes=n))
        for n in (options.host_bytes, sys.maxsize)
    )
    gains = {c: now[0].estimate - c.estimate for c in more if c.host_bytes > options.host_bytes}
    enough = (c for c, gain in gains.items() if gain >= shortfall.excess)
    best = min(enough, key=lambda c: c.host_bytes, default=None) or next(iter(gains), None)
    if best is None or not shortfall.is_helped_by(gains[best]):
        return ""
    mebibytes = math.ceil(1.1 * best.host_bytes / 2**20)
    limit = f"{math.ceil(mebibytes / 1024)}GiB" if mebibytes > 1024 else f"{mebibytes}MiB"
    setting = plan.step.memory_setting(shortfall, "max_host_bytes", f'"{limit}"')
    return f"Offload to the host's memory, with {setting}. {shortfall.saving(gains[best])}"


def _half_precision(candidates: Candidates, smallest: Executable, shortfall: Shortfall) -> str:
    """Suggests `precision=` if the same microbatch would need noticeably less with it."""
    plan, step, half = smallest.plan, smallest.plan.step, smallest.plan.step.placement.hardware.half
    if not (may_gain_from_half(plan.gradient) and step.is_rewritable and half in step.half_types):
        return ""
    root = Plan.empty(step, dataclasses.replace(plan.gradient, precision=half))
    in_half = Candidates(root, candidates.options)
    sizes = (min(x.sizes, key=lambda n: abs(n - plan.size)) for x in (candidates, in_half))
    full, halved = map(smallest_at, (candidates, in_half), sizes)
    gain = full[0].temporaries - halved[0].temporaries if full and halved else 0
    if gain <= NOTICEABLE * smallest.peak:
        return ""
    return f'Run the matmuls in half precision, with precision="{half}". {shortfall.saving(gain)}'
