"""The planner's way in: takes a `Step` and its limits, and returns the fastest one that fits.

`jaxckpt.jit`, `make_train_step` and `recommend_settings` all come through here.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxckpt.devices import agreement
from jaxckpt.errors import ConfigError
from jaxckpt.planning import cache, stored
from jaxckpt.planning.budget import Budget, Limits
from jaxckpt.planning.candidates import Candidates, with_defaults
from jaxckpt.planning.compile import compile_step, compile_within
from jaxckpt.planning.layouts import Layouts
from jaxckpt.planning.progress import Progress, reporting
from jaxckpt.planning.refusal import explained, over_budget
from jaxckpt.planning.search import Candidate, Search, smallest_of
from jaxckpt.planning.tuning import Selection, TrialRuns, Tuner
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.options import Options, StalePlan
from jaxckpt.problem.plan import Plan
from jaxckpt.problem.step import Step
from jaxckpt.report.build import build_report
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.sizes import format_size
from jaxckpt.transforms import TRANSFORMS
from jaxckpt.transforms.batch import plain_peak
from jaxckpt.transforms.offload import Offload, pool_shortage
from jaxckpt.transforms.tiles.transform import Tiles


class Planned(NamedTuple):
    """A compiled step, the budget that it met, and functions that return its report and its JSON.

    Attributes:
        is_cached: Whether its decisions came from the cache of plans, so that nothing was searched.
    """

    executable: Executable
    budget: Budget
    report: Callable[[], TrainPlan]
    encode: Callable[[], str]
    is_cached: bool


def plan_step(
    step: Step,
    limits: Limits,
    options: Options,
    trial_runs: Callable[[Step], TrialRuns],
    given: stored.StoredPlan | None = None,
) -> Planned:
    """Compiles the fastest step within the first of the budgets that any step fits.

    Args:
        trial_runs: Sets up the arguments to time a step's plans on. It is called only for tuning.
        given: A stored plan, which takes the place of the search if its decisions still apply.

    Raises:
        BudgetError: Nothing fits.
    """
    host_bytes = limits.host_bytes if step.placement.has_host_memory else 0
    options = dataclasses.replace(options, host_bytes=host_bytes)
    entry, is_cached = None, False
    with explained(), reporting() as progress:
        if given and given.plans:
            progress("Compiling the given plan")
            executable = _compile_given(given, limits)
            selection, budget = given.selection(executable), _confirmed(executable, limits)
            options = Options(recompute=executable.plan[Tiles].is_active)
        elif not limits.budgets[0].size:
            progress("Compiling")
            options = dataclasses.replace(options, recompute=False)
            roots = _roots(layouts_of(step, options).first)
            executable = compile_step([with_defaults(x, TRANSFORMS, options) for x in roots])
            selection, budget = Selection(executable), _confirmed(executable, limits)
        else:
            entry = cache.entry_for(step.placement, limits, options, step.identity)
            if found := _from_cache(entry, step, limits, progress):
                (selection, budget), options, is_cached = found, _allowed(step, options), True
            else:
                layouts = layouts_of(step, options)
                selection, budget, options = _searched(layouts, limits, trial_runs, progress)

    def encode() -> str:
        plans = selection.executable.plans
        with jax.core.eval_context():
            return stored.encode(plans, budget.size, limits.host_bytes, selection.timings)

    if entry and not is_cached:
        with contextlib.suppress(ConfigError):  # JSON cannot hold a policy of the user's own.
            entry.write(encode())

    @functools.cache
    def report() -> TrainPlan:
        executable, timings = selection.executable, selection.timings
        main = executable.plan
        notes = [*budget.notes, *limits.host_notes, *step.notes, *selection.notes]
        with jax.core.eval_context(), explained():
            plain = with_defaults(Plan.empty(main.step, main.gradient), TRANSFORMS, Options())
            return build_report(
                executable,
                plain,
                options,
                budget=budget.size,
                notes=notes,
                compiles=selection.compiles,
                timings=timings,
                measure_plain=functools.partial(_plain_peak, executable),
                encode=encode,
            )

    return Planned(selection.executable, budget, report, encode, is_cached)


def layouts_of(step: Step, options: Options) -> Layouts:
    """Returns the ways to spread a step over its mesh, each with its search space."""
    return Layouts(step, options, lambda laid_out: candidates_for(laid_out, options))


def candidates_for(step: Step, options: Options) -> Candidates:
    """Returns the search space of a whole step."""
    options = _allowed(step, options)
    main, *others = _roots(step)
    lesser = dataclasses.replace(options, edit_step=False, on_host=())
    options = options if main.gradient.trained else lesser  # An evaluation has no backward pass.
    return Candidates(main, options, [Candidates(root, lesser) for root in others])


def search_for(candidates: Candidates, budget: int, progress: Progress) -> Search[Executable]:
    """Returns the search over `candidates`, with the real compiler as its judge."""
    limit = candidates.options.host_bytes

    def compiler(candidate: Candidate) -> Executable:
        # Any but the smallest of its kind has a smaller one to give way to, at far less cost.
        executable = compile_within(candidate.plan(), 0 if candidate.index else search.budget)
        # One that offloads counts as refused if the compiler moved no bytes, or too many.
        if (
            limit
            and executable.plan[Offload].is_active
            and not 0 < executable.offloaded_bytes <= limit
        ):
            return dataclasses.replace(executable, compiled=None)
        return executable

    search = Search(candidates, compiler, budget, progress)
    return search


def _allowed(step: Step, options: Options) -> Options:
    """Returns the options, less the rewrites that the step does not permit."""
    if step.is_rewritable:
        return options
    return dataclasses.replace(options, recompute=False, split=False)


def _from_cache(
    entry: cache.CacheEntry | None, step: Step, limits: Limits, progress: Progress
) -> tuple[Selection, Budget] | None:
    """Compiles a cached plan, if every process has the same one and it still applies and fits."""
    found = entry.read() if entry else None
    text = found.plan if found else ""
    if not agreement.is_shared(step.placement, "cached plan", text):
        return None
    given = None
    with contextlib.suppress(ConfigError, StalePlan):
        given = stored.decode(json.loads(text), step, must_apply=True)
    if not (agreement.is_shared(step.placement, "applied plan", text if given else "") and given):
        return None
    progress("Compiling the cached plan")
    executable = _compile_given(given, limits)
    try:
        budget = _confirmed(executable, limits)
    except ConfigError:
        return None
    selection = given.selection(executable)
    return selection._replace(notes=(*selection.notes, cache.NOTE)), budget


def _compile_given(given: stored.StoredPlan, limits: Limits) -> Executable:
    """Compiles a stored plan. With "min" it aims for the budget that the plan met before."""
    last = limits.budgets[-1].met_by(int(given.limits.max_memory_bytes or 0))
    return compile_within(given.plans, last.size)


def _roots(step: Step) -> list[Plan]:
    """Returns an empty plan for each gradient, with the one that takes most memory first."""
    roots = [Plan.empty(step, gradient) for gradient in step.gradients]
    main = max(roots, key=plain_peak) if len(roots) > 1 else roots[0]
    return [main, *(root for root in roots if root is not main)]


def _searched(
    layouts: Layouts, limits: Limits, trial_runs: Callable[[Step], TrialRuns], progress: Progress
) -> tuple[Selection, Budget, Options]:
    """Returns the best step within the first budget that any fits, that budget, and its options."""
    searches: dict[Candidates, Search[Executable]] = {}
    for budget in limits.budgets:
        for candidates in layouts.ranked(budget.size):
            if budget is not limits.budgets[-1] and _is_hopeless(candidates, budget.size):
                continue
            search = searches.setdefault(candidates, search_for(candidates, 0, progress))
            search.budget = budget.size
            best = search.choose()
            if budget.word == "min" and _can_run(search.trials[best]):
                budget = budget.met_by(search.trials[best].peak)
                search.budget = budget.size
            if not search.fits(search.trials[best]):
                continue
            elsewhere = sum(len(x.trials) for x in searches.values() if x is not search)
            step, selection = (
                candidates.root.step,
                Selection(search.trials[best], len(search.trials)),
            )
            if limits.tune:
                tuner = Tuner(step.placement, limits.tune, trial_runs(step))
                selection = tuner.select(search, best, progress)
            return (
                selection._replace(compiles=selection.compiles + elsewhere),
                budget,
                candidates.options,
            )
    size = candidates.root.step.placement.memory_limit() if budget.word == "min" else budget.size
    raise over_budget(candidates, search.trials[best], size, limits.host_shortfall)


def _can_run(executable: Executable) -> bool:
    """Tells whether a step compiled, and is no larger than the absent device that it is for."""
    placement = executable.plan.step.placement
    is_within = placement.attached or executable.peak <= placement.memory_limit()
    return executable.compiled is not None and is_within


def _is_hopeless(candidates: Candidates, budget: int) -> bool:
    """Tells without a compile whether the step's arguments and results alone are too large."""
    unsplit = candidates.of_size(candidates.sizes[0])
    return all(c.fixed > budget for c in unsplit) and smallest_of(candidates).fixed > budget


def _confirmed(executable: Executable, limits: Limits) -> Budget:
    """Returns the first budget that a step fits which was not searched for, or raises."""
    plan, peak, offloaded = executable.plan, executable.peak, executable.offloaded_bytes
    budget = next((x for x in limits.budgets if peak <= x.size), limits.budgets[-1]).met_by(peak)
    if executable.compiled is None and not budget.size:
        raise ConfigError(
            f"The step needs {format_size(peak)}, more than the device has. "
            'Set a budget, such as MemoryConfig("auto").'
        )
    if plan[Offload].is_active:
        shortage = pool_shortage(plan, offloaded, executable.given_host_bytes)
        if shortage and plan.step.placement.attached:
            raise ConfigError(f"{shortage} Or leave plan= out to plan again.")
        if offloaded > limits.host_bytes:
            remedy = "Raise max_host_bytes, or leave plan= out to plan again."
            raise ConfigError(
                f"plan keeps {format_size(offloaded)} in the host's memory, and the limit is "
                f"{format_size(limits.host_bytes)}. {limits.host_shortfall or remedy}"
            )
    if executable.compiled is None or 0 < budget.size < peak:
        raise ConfigError(
            f"plan needs {format_size(peak)} here, and the budget is {format_size(budget.size)}. "
            "Raise max_memory_bytes, or leave plan= out to plan again."
        )
    return budget


def _plain_peak(executable: Executable) -> int:
    """Returns the compiler's peak for the same step with nothing done to it."""
    plans: Sequence[Plan] = executable.plans
    if all(plan.is_plain for plan in plans):
        return executable.peak
    with jax.core.eval_context():
        return compile_step([Plan.empty(x.step, x.gradient) for x in plans], to_run=False).peak
