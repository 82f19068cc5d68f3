"""`Plan`, a list of decisions for one gradient, and `Decision`, the base of every transform.

The planner knows no saving by name. It asks each transform in turn for its offers, folds their
estimates, applies the winner's rewrites, and collects their JSON and their lines of the report.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from jaxckpt.cost.chain import Chain, Gradients
from jaxckpt.devices.shardings import tree_bytes, without
from jaxckpt.ir.program import Program, Split
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.ir.sharding import split_of, with_shardings
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.options import Estimate, Options, Outcome, Shortfall, require
from jaxckpt.problem.runner import Runner
from jaxckpt.problem.splits import BatchSplit
from jaxckpt.problem.step import FixedMemory, Step
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.rewrites.step.marks import MarkedStep
from jaxckpt.rewrites.step.passes import with_loops_opened

D = TypeVar("D", bound="Decision")


@dataclasses.dataclass(frozen=True)
class Decision:
    """One choice of one transform. Each subclass is a transform, and each instance a decision.

    A subclass is a frozen dataclass whose default values mean "do nothing". It overrides only the
    methods that concern it. In `default`, `offer`, `settle`, `rewrite_loss` and `decode`, the
    `plan` holds the decisions before this one. Elsewhere it also holds this one and later ones.

    Attributes:
        key: The transform's name in stored plans, which therefore cannot change.
        label: The label of its line in a report, if it has one.
        edits_loss: False if neither `rewrite_loss` nor `adjust_analysis` is overridden.
        edits_step: Whether `rewrite_step` is, which costs another trace of the whole step.
    """

    key: ClassVar[str]
    label: ClassVar[str] = ""
    edits_loss: ClassVar[bool] = True
    edits_step: ClassVar[bool] = False

    @property
    def is_active(self) -> bool:
        """Whether it does anything. Otherwise it is not estimated, applied or stored."""
        return self != type(self)()

    # Offering

    @classmethod
    def default(cls, plan: Plan, options: Options) -> Self:
        """Returns the decision to take without a search, as for a step with no budget."""
        return cls()

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        """Lists the decisions that are worth weighing, from `default` to the smallest."""
        return [cls.default(plan, options)]

    def guess_seconds(self, plan: Plan, seconds: float) -> float:
        """Adjusts a time roughly and cheaply, so that the search can skip a slow offer."""
        return seconds

    def settle(
        self, plan: Plan, options: Options, least_without: Callable[[], int | None]
    ) -> Self | None:
        """Completes an offer that the search wants, or returns None to withdraw it.

        Work that is too costly to do for every offer belongs here. `least_without` returns the
        smallest estimate of temporaries that the same plan reaches without this decision.
        """
        return self

    # Estimating. Later decisions lie inside earlier ones, so the last is asked first.

    def adjust_analysis(self, plan: Plan, rows: int, analysis: Analysis) -> Analysis:
        """Tells the cost model what it cannot read from the rewritten loss."""
        return analysis

    def estimate(self, plan: Plan, inner: Estimate) -> Estimate:
        """Adds its own effect on memory and time to that of the decisions after it."""
        return inner

    def recomputed_flops(self, plan: Plan, inner: float) -> float:
        """Adds the FLOPs that it computes more than once to those of the decisions after it."""
        return inner

    # Applying

    def plan_fields(self, plan: Plan) -> dict[str, Any]:
        """Returns the attributes of `Plan` that this decision sets."""
        return {}

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        """Returns a program with the results of `program`, the loss on a microbatch of `rows`."""
        return program

    def rewrite_step(self, plan: Plan, step: MarkedStep) -> Program:
        """Returns a program with the results of the whole step: both passes and the update."""
        return step.program

    def order_step(self, plan: Plan, step: MarkedStep) -> Program:
        """Adds barriers that order the step's operations, after every `rewrite_step` is done."""
        return step.program

    # Storing

    def encode(self, plan: Plan) -> Any:
        """Returns the decision as data for JSON. Fields of plain types need no override."""
        return dataclasses.asdict(self)

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        """Reads what `encode` wrote. Raises `MalformedPlan`, `StalePlan` or a `ConfigError`."""
        require(isinstance(data, dict) and data.keys() <= vars(cls()).keys())
        require(all(type(x) is type(getattr(cls(), name)) for name, x in data.items()))
        return cls(**data)

    # Describing

    def describe(self, plan: Plan) -> str:
        """Returns the text that follows `label` in a report, or "" to leave the line out."""
        return ""

    def notes(self, plan: Plan, outcome: Outcome) -> list[str]:
        """Returns sentences for the end of a report. It is asked even if it is not active."""
        return []

    def remedies(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        """Tells the reader of a `BudgetError` what to change. It is asked even if not active."""
        return []

    def obstacles(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        """Says in a `BudgetError` why it saves no more, where no argument would change that."""
        return []


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The decisions for one gradient of a step, one from each transform, in their fixed order.

    The last four attributes follow from the decisions, and are what a `Runner` and a `Step` need.

    Attributes:
        size: The rows in a microbatch, on all devices together.
        split: How the batch is split, or None if it runs whole.
        schedules: What is recomputed, for each of the `sizes`.
        on_host: The positions of the step's optimizer state that lives in the host's memory.
    """

    step: Step
    gradient: Gradient
    decisions: tuple[Decision, ...]
    size: int
    split: BatchSplit | None = None
    schedules: Mapping[int, RematSchedule] = dataclasses.field(default_factory=dict)
    on_host: tuple[int, ...] = ()

    @classmethod
    def empty(cls, step: Step, gradient: Gradient) -> Self:
        """Returns the plan that has decided nothing yet."""
        return cls(step, gradient, (), gradient.length)

    def then(self, decision: Decision) -> Plan:
        """Returns this plan with one more decision."""
        decisions = (*self.decisions, decision)
        return dataclasses.replace(self, decisions=decisions, **decision.plan_fields(self))

    def before(self, decision: Decision) -> Plan:
        """Returns the plan as it was when `decision` was offered."""
        return dataclasses.replace(self, decisions=self.decisions[: self.decisions.index(decision)])

    def __getitem__(self, transform: type[D]) -> D:
        """Returns a transform's decision, or its idle one if it has not decided yet."""
        return next((x for x in self.decisions if isinstance(x, transform)), None) or transform()

    @property
    def active(self) -> list[Decision]:
        """The decisions that do something."""
        return [decision for decision in self.decisions if decision.is_active]

    @property
    def sizes(self) -> list[int]:
        """The rows in a full microbatch, and in a shorter last one if there is one."""
        return [rows for rows in (self.size, self.gradient.length % self.size) if rows]

    @property
    def is_plain(self) -> bool:
        """Whether the gradient runs just as it is written."""
        edits_step = any(decision.edits_step for decision in self.active)
        is_same = self.program(self.size) is self.gradient.program
        return is_same and not (edits_step or self.schedules.get(self.size))

    @property
    def fixed_memory(self) -> FixedMemory:
        """The step's arguments, results and constants on the device."""
        return self.step.fixed_memory(self.gradient, self.on_host)

    @property
    def accumulator_bytes(self) -> int:
        """What the running sum of the microbatches' gradients takes of one device."""
        return _accumulator_bytes(self.gradient) if self.split else 0

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Enters the mesh under which the plan's programs are traced and rewritten."""
        return (self.split or self.gradient.placement).context()

    def program(self, rows: int) -> Program:
        """Returns the loss on a microbatch of `rows`, with every decision's rewrite applied."""
        program = self.gradient.program
        for decision in (x for x in self.active if x.edits_loss):
            key = decision, rows, program
            if key not in self.gradient.cache:
                with self.context():
                    rewritten = decision.rewrite_loss(self.before(decision), rows, program)
                self.gradient.cache[key] = rewritten
            program = self.gradient.cache[key]
        return program

    def input_splits(self, program: Program) -> dict[int, Split]:
        """Says how each input of one of the plan's programs is sharded, as its devices see it."""
        gradient, replicas = self.gradient, self.split and self.split.replicas
        known: dict[int, Split] = {}
        inputs = gradient.inputs if gradient.placement.mesh else ()
        for i, (v, x) in enumerate(zip(program.inputs, inputs, strict=False)):
            spec = without(
                gradient.padded.get(i, x.sharding.spec), replicas.axes if replicas else ()
            )
            leading = () if gradient.batch_axes[i] is None else gradient.placement.axes
            known[v] = split_of(x.sharding.update(spec=spec), x.ndim, leading)
        return known

    def analysis(self, rows: int | None = None) -> Analysis:
        """Returns the cost model's view of a microbatch of `rows`, by default a full one."""
        rows, cache = rows or self.size, self.gradient.cache
        editing = tuple(x for x in self.active if x.edits_loss)
        if (editing, rows) not in cache:
            program, analysis = self.program(rows), self._plain_analysis(rows)
            for decision in reversed(editing):
                analysis = decision.adjust_analysis(self, rows, analysis)
            # An analysis solves its remat problem once, so equal ones must be one object.
            key = program, analysis.gradients, tuple(analysis.with_sinks)
            cache[editing, rows] = cache.setdefault(key, analysis)
        return cache[editing, rows]

    def plain_chain(self, rows: int | None = None) -> Chain:
        """Returns the stages of a microbatch of `rows`, before any remat schedule cuts them."""
        return _plain_chain(self.gradient, self.analysis(rows))

    def estimate(self) -> Estimate:
        """Estimates the temporaries and the time of the gradient, without the compiler."""
        estimate = Estimate()
        for decision in reversed(self.active):
            estimate = decision.estimate(self, estimate)
        return estimate

    def recomputed_flops(self) -> float:
        """Counts the FLOPs that the gradient computes more than once on each device."""
        flops = 0.0
        for decision in reversed(self.active):
            flops = decision.recomputed_flops(self, flops)
        return flops

    def runner(self) -> Runner:
        """Returns what computes the gradient. Call it outside any trace, as it traces itself."""
        programs = {rows: self.program(rows) for rows in self.sizes}
        schedules = {rows: self.schedules.get(rows, ()) for rows in self.sizes}
        marked = any(decision.edits_step for decision in self.active)
        return Runner(self.gradient, self.size, self.split, programs, schedules, marked)

    def rewrite_step(self, step: MarkedStep) -> Program:
        """Applies every decision's rewrite of the whole step."""
        program = with_loops_opened(step.program)
        for decision in reversed(self.active):
            program = decision.rewrite_step(self, step._replace(program=program))
        for decision in self.active:
            program = decision.order_step(self, step._replace(program=program))
        return program

    def _plain_analysis(self, rows: int) -> Analysis:
        """Returns the analysis of the rewritten loss, before any decision adjusts it."""
        step, gradient, program = self.step, self.gradient, self.program(rows)
        splits = self.input_splits(program)
        program = with_shardings(program, splits) if splits else program
        use: Gradients = "consumed"
        if step.returns_gradients:
            use = "results"
        elif not self.split and step.update_needs_all_gradients(gradient):
            use = "held"
        trained = program.inputs[: gradient.trained]
        return Analysis(program, gradient.placement.hardware, step.layers, trained, use)


@per_gradient
def _plain_chain(gradient: Gradient, analysis: Analysis) -> Chain:
    return analysis.chain()


@per_gradient
def _accumulator_bytes(gradient: Gradient) -> int:
    return tree_bytes(gradient.reduction.accumulator)
