"""Splits the batch, so that only one microbatch's activations exist at a time.

That costs an accumulator for the gradients, and smaller matmuls. The planner itself only ever cuts
tiles of rows, which give the whole batch's result. Microbatches of the loss need a pinned size.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax

from jaxckpt.accumulation.rows import describe_node
from jaxckpt.cost.estimates import estimate_cost, forward_pass
from jaxckpt.cost.passes import Cost
from jaxckpt.errors import ConfigError
from jaxckpt.ir.identity import fingerprint
from jaxckpt.ir.program import Program
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.options import Estimate, Options, Outcome, Shortfall, require, stored_int
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.problem.row_tiles import (
    RowTiles,
    batch_axis_advice,
    recurrence_over_rows,
    row_tiles,
    why_not_tiled,
)
from jaxckpt.problem.runner import stacked_params
from jaxckpt.problem.splits import BatchSplit
from jaxckpt.problem.xla_options import compiler_options
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.sizes import format_size

# Microbatch sizes closer together than this differ too little to be worth a trace each.
_SIZE_STEP = 1.4
# One part of the step is negligible beside another if it takes this share of its memory or less.
_SLIGHT = 1 / 4


class OtherLossError(ConfigError):
    """A stored plan was made for other operations or shapes."""


@dataclasses.dataclass(frozen=True)
class Batch(Decision):
    """Runs the gradient on `size` rows at a time, by `split` if that is less than the whole batch.

    Attributes:
        note: What the report says about whether and how the batch can be split.
    """

    key, label, is_active = "batch", "Microbatches", True
    size: int = 0
    split: BatchSplit | None = None
    note: str = dataclasses.field(default="", compare=False)

    @classmethod
    def default(cls, plan: Plan, options: Options) -> Self:
        length = plan.gradient.length
        size = min(options.microbatch_size or length, length)
        if size == length:
            return cls(length)
        tiles = _tiles_or_note(plan, independent=True)[0] if options.independent_rows else None
        split = tiles or plan.step.microbatches(plan.gradient)
        assert split is not None
        if size % split.unit:
            raise ConfigError(
                f"A microbatch of {size} cannot span the {split.unit} shards of the batch. Its "
                f"size counts the examples on all devices: make it a multiple of {split.unit}."
            )
        return cls(size, split, split.note(size))

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        length = plan.gradient.length
        if options.microbatch_size or not options.split:
            return [cls.default(plan, options)]
        tiles, note = _tiles_or_note(plan, independent=options.independent_rows)
        if tiles and options.independent_rows:
            # Settings may go to the user's own loop, which runs the loss on each microbatch alone.
            pinned = plan.step.microbatches(plan.gradient)
            if reason := pinned and pinned.why_result_changes(pinned.unit):
                tiles, note = None, f"The batch is not split, as {reason}."
        if tiles is None:
            return [cls(length, note=note)]
        sizes = falling_sizes(length, tiles.unit)
        for count, size in enumerate(sizes[1:], 2):
            # Once a tile is small beside what follows the loop, a smaller one saves nothing.
            tile_peak = plain_peak(plan) * size / length
            if length % size == 0 and tile_peak <= _SLIGHT * _peak_after_tiles(plan, tiles):
                del sizes[count:]
                break
        return [cls(size, tiles, note) for size in sizes]

    def guess_seconds(self, plan: Plan, seconds: float) -> float:
        return self.estimate(plan, Estimate(seconds=seconds)).seconds

    def adjust_analysis(self, plan: Plan, rows: int, analysis: Analysis) -> Analysis:
        if not plan.split:
            return analysis
        stacked = stacked_params(plan.gradient, [plan.program(rows)])
        sinks = [analysis.program.inputs[i] for i in stacked]
        return dataclasses.replace(analysis, gradients="consumed", with_sinks=sinks)

    def estimate(self, plan: Plan, inner: Estimate) -> Estimate:
        hardware, length, split = plan.gradient.placement.hardware, plan.gradient.length, plan.split
        peak, each, once = inner.peak, inner.seconds, 0.0
        if isinstance(split, RowTiles):
            between, after = _outside_tiles(plan.gradient, split)
            peak, once = between + max(peak, _peak_after_tiles(plan, split)), after.seconds
            if split.phases.takes_two_passes:
                each += forward_pass(plan.plain_chain().stages).seconds
        peak += plan.accumulator_bytes
        # Each microbatch reads its gradients and the accumulator, and writes the accumulator.
        adding = math.ceil(length / self.size) * (3 * plan.accumulator_bytes / hardware.bandwidth)
        seconds = length / self.size * each + adding + hardware.allocation_seconds(peak) + once
        return Estimate(peak, seconds + inner.transfer_seconds, host_bytes=inner.host_bytes)

    def recomputed_flops(self, plan: Plan, inner: float) -> float:
        if isinstance(plan.split, RowTiles) and plan.split.phases.takes_two_passes:
            inner += forward_pass(plan.plain_chain().stages).flops
        return plan.gradient.length / self.size * inner

    def plan_fields(self, plan: Plan) -> dict[str, Any]:
        is_whole = self.size == plan.gradient.length
        return {"size": self.size, "split": None if is_whole else self.split}

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        return plan.split.program(rows) if plan.split else program

    def encode(self, plan: Plan) -> Any:
        programs = (self.rewrite_loss(plan, rows, plan.gradient.program) for rows in plan.sizes)
        return {
            "length": plan.gradient.length,
            "size": self.size,
            "tiled": isinstance(plan.split, RowTiles),
            "fingerprints": list(map(fingerprint, programs)),
        }

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        gradient, again = plan.gradient, "Leave plan= out to plan again."
        if data["length"] != gradient.length:
            raise ConfigError(
                f"plan is for a batch of {data['length']}, and this one has {gradient.length}. "
                f"{again}"
            )
        require(type(data["tiled"]) is bool)
        size, split = stored_int(data["size"], 1, gradient.length), None
        if size < gradient.length:
            split = row_tiles(gradient) if data["tiled"] else plan.step.microbatches(gradient)
            if split is None:
                how = "microbatches" if data["tiled"] else "pinned microbatches"
                raise ConfigError(f"plan runs the batch in {how}, and this loss cannot. {again}")
            shards = gradient.reduction.shards
            require(size % (split.unit // shards) == 0)
            if size % split.unit:
                raise ConfigError(
                    f"plan has microbatches of {size}, which cannot span the {shards} shards of "
                    f"this batch. {again}"
                )
        batch = cls(size, split)
        if batch.encode(plan.then(batch))["fingerprints"] != data["fingerprints"]:
            raise OtherLossError(
                "plan does not match this model: the loss, the shapes, the shardings, the "
                f"precision or the version of JAX or Flax differ. {again}"
            )
        return batch if split is None or data["tiled"] else cls(size, split, split.note(size))

    def describe(self, plan: Plan) -> str:
        # A row may be an example, a token or a time step.
        count, rows = (
            math.ceil(plan.gradient.length / self.size),
            "rows" if self.size > 1 else "row",
        )
        return f"{count} of {self.size} {rows}" if count > 1 else ""

    def notes(self, plan: Plan, outcome: Outcome) -> list[str]:
        reduction = plan.gradient.reduction
        notes = [
            self.note,
            reduction.idle_note(plan.gradient.layout.rows + plan.gradient.layout.tokens),
        ]
        if plan.split and reduction.shards > 1:
            notes.append(reduction.timing_note(plan.split.why_replicas_cannot_wait))
        return notes

    def remedies(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        is_pinned = bool(shortfall.options.microbatch_size)
        return [self._smaller_parts(plan, is_pinned=is_pinned), _eager_reduction(plan, shortfall)]

    def obstacles(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        is_whole = not (self.split or shortfall.options.microbatch_size)
        return [self.note] if is_whole and not self._smaller_parts(plan, is_pinned=False) else []

    def _smaller_parts(self, plan: Plan, *, is_pinned: bool) -> str:
        """Says how the caller could split the batch further, or returns "" if they cannot."""
        gradient = plan.gradient
        can_pin = plan.step.microbatches(gradient) is not None
        is_divisible = self.size > (self.split.unit if self.split else gradient.reduction.shards)
        if is_pinned:
            return f"Choose a microbatch size below {self.size}." if is_divisible else ""
        if not plan.step.is_rewritable:
            return ""
        with gradient.placement.context():
            unknown = gradient.batch.unknown if gradient.length > 1 else None
        pin = f"microbatch_size={gradient.reduction.shards}"
        if unknown:
            how = f"pass {pin}" if can_pin else f"use jaxckpt.microbatch_value_and_grad with {pin}"
            return (
                f"If the rows of the batch are independent, {how}, or a multiple of that. The "
                f"planner cannot tell, as {describe_node(unknown)} could not be checked."
            )
        if batch_axis_advice(gradient):
            return self.note
        if (
            self.split
            or not (can_pin and is_divisible and self.note)
            or recurrence_over_rows(gradient)
        ):
            return ""
        return (
            f"{self.note} To split it anyway, pass {pin}, or a multiple of that. The loss then "
            "runs on each microbatch alone, which changes its result."
        )


def _eager_reduction(plan: Plan, shortfall: Shortfall) -> str:
    """Advises to shard the accumulator among the replicas, if that is likely to save memory."""
    if not (replicas := plan.split and plan.split.replicas):
        return ""
    gain = plan.accumulator_bytes - plan.accumulator_bytes // replicas.count
    # Each weight's gradient is then whole for a moment, and so is a buffer to reduce it in.
    largest = max(plan.gradient.weights_in_use[: plan.gradient.trained], default=0)
    if not shortfall.is_helped_by(gain - 2 * largest):
        return ""
    setting = plan.step.memory_setting(shortfall, "lazy_gradients", "False")
    return (
        f"Reduce the gradients after each microbatch, with {setting}. That saves up to "
        f"{format_size(gain)}."
    )


def plain_peak(plan: Plan) -> int:
    """Estimates the temporaries of a plan's gradient if nothing at all is done to it."""
    cache = plan.gradient.cache
    if plain_peak not in cache:
        chain = Plan.empty(plan.step, plan.gradient).plain_chain()
        cache[plain_peak] = estimate_cost(chain, ()).peak
    return int(cache[plain_peak])


def falling_sizes(length: int, unit: int) -> list[int]:
    """Lists the microbatch sizes to try, from `length` down to `unit`, in multiples of `unit`.

    They divide `length` where its divisors lie close enough, as a shorter last microbatch needs a
    program of its own.
    """
    count = length // unit
    divisors = [n for n in range(count, 0, -1) if count % n == 0]
    sizes = [count]
    while (size := sizes[-1]) > 1:
        near = [n for n in divisors if size / 2 <= n <= size / _SIZE_STEP]
        sizes.append(near[0] if near else math.ceil(count / math.ceil(count / (size // 2))))
    return [unit * n for n in sizes]


def _tiles_or_note(plan: Plan, *, independent: bool) -> tuple[RowTiles | None, str]:
    """Returns the batch's tiles if they are possible and save memory, with a note either way."""
    gradient = plan.gradient
    if gradient.length == gradient.reduction.shards and not recurrence_over_rows(gradient):
        return None, ""
    if reason := why_not_tiled(gradient, independent=independent):
        return None, f"The batch is not split, as {reason}. {batch_axis_advice(gradient)}".strip()
    tiles, batch = row_tiles(gradient), gradient.batch
    assert tiles is not None
    if node := batch.mixer or batch.unknown:
        # Most of the memory may lie after rows are mixed, as it does with batch statistics.
        between, after = _outside_tiles(gradient, tiles)
        if between + after.peak > max(plain_peak(plan) / 2, plan.analysis().front.peaks[0]):
            fault = "mixes rows" if batch.mixing else "could not be checked,"
            return (
                None,
                f"The batch is not split, as {describe_node(node)} {fault} before most of the "
                "work.",
            )
    return tiles, tiles.note(tiles.unit)


@per_gradient
def _outside_tiles(gradient: Gradient, tiles: RowTiles) -> tuple[int, Cost]:
    """Returns the bytes that pass between the phases, and the cost of the last, on one device."""
    phases, shards = tiles.phases, gradient.reduction.shards
    after, tiled = phases.after, phases.tiled.program
    cotangents = [tiled.outputs[i] for i in phases.needs_grad]
    passed = (*phases.before.outputs, *tiled.outputs, *cotangents)
    differentiated = [*after.inputs[: gradient.trained], *cotangents]
    with gradient.placement.context():
        chain = Analysis(after, gradient.placement.hardware, (), differentiated).chain()
    cost = estimate_cost(chain, ())
    return sum(after.sizes[v] for v in passed) // shards, cost._replace(peak=cost.peak // shards)


def _peak_after_tiles(plan: Plan, tiles: RowTiles) -> int:
    """Returns the temporaries of the phase after the tiles, which runs on the whole batch."""
    gradient = plan.gradient
    estimate = _outside_tiles(gradient, tiles)[1].peak
    # No plan changes this peak, and it may be the step's. So the compiler is asked, unless even a
    # tile of one row needs far more.
    if estimate * gradient.length <= _SLIGHT * plain_peak(plan):
        return estimate
    measured = _compile_after_tiles(gradient, tiles)
    return estimate if measured is None else measured // gradient.reduction.shards


@per_gradient
def _compile_after_tiles(gradient: Gradient, tiles: RowTiles) -> int | None:
    """Compiles the last phase alone, and returns its temporaries, or None if that fails."""
    after, placement = tiles.phases.after, gradient.placement
    if not all(node.repeatable for node in after.nodes):
        return None  # An effect, such as a check of `checkify`, may need the step around it.
    args = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement.sharding(x.sharding.spec))
        for x in (after.avals[v] for v in after.inputs)
    ]
    with placement.context():
        lowered = jax.jit(tiles.phases.finish).lower(args, 1.0)
    platform = placement.device.platform
    options = compiler_options(platform, attached=placement.attached, autotune=False)
    try:
        memory: Any = lowered.compile(options).memory_analysis()
    except jax.errors.JaxRuntimeError:
        return None
    return int(memory.temp_size_in_bytes)
