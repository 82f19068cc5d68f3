"""Says why nothing fits a budget, and what would help."""

from jaxckpt.errors import BudgetError
from jaxckpt.planning.candidates import Candidates
from jaxckpt.planning.report import breakdown
from jaxckpt.planning.search import Trial
from jaxckpt.recompute.report import tiling_advice
from jaxckpt.recompute.summary import largest_tensors
from jaxckpt.sizes import format_size


def over_budget(candidates: Candidates, leanest: Trial, budget: int) -> BudgetError:
    uses = breakdown(candidates.problem, leanest)
    listed = ", ".join(f"{use} {format_size(size)}" for use, size in uses.items() if size > 0)
    remedies = _remedies(candidates, leanest, uses, leanest.peak - budget)
    placement, room = candidates.problem.placement, f"max_memory_bytes={leanest.peak} or more"
    if leanest.compiled is None or (
        not placement.attached and leanest.peak > placement.memory_limit()
    ):
        room = "Larger devices, or more of them to shard the model on"
    message = (
        f"No step fits in {format_size(budget)}. The smallest needs {format_size(leanest.peak)}: "
        f"{listed}. What would help:\n- {room}.\n"
    )
    return BudgetError(
        message + "".join(f"- {remedy}\n" for remedy in remedies).rstrip(), leanest.peak
    )


def _remedies(
    candidates: Candidates, leanest: Trial, uses: dict[str, int], excess: int
) -> list[str]:
    problem, size = candidates.problem, leanest.decision.size

    def saving(amount: float) -> str:
        return f"about {format_size(int(amount))} less{', which is enough' * (amount >= excess)}"

    remedies, divisible = [], size > problem.reduction.shards
    if candidates.strategy is not None or not candidates.recompute:
        remedies.append("Letting the planner choose what to recompute.")
    if divisible and candidates.size_is_pinned:
        remedies.append(f"A microbatch size below {size}.")
    elif divisible and problem.summary.statistics:
        remedies.append(
            f"Splitting the batch with microbatch_size=. The planner does not, as "
            f"{problem.unsplittable}, and they would then be those of each microbatch."
        )
    elif divisible and problem.unsplittable:
        remedies.append(
            "Splitting the batch. Return jaxckpt.Loss(value, weight=count), which declares that "
            "the loss is a mean over independent examples or tokens."
        )
    if compressible := problem.compressible_bytes:
        remedies.append(f"MemoryConfig(compress_state=True): {saving(compressible)}.")
    if size < problem.length and (replicas := problem.reduction.replicas):
        gain = uses["gradients"] * (1 - 1 / replicas.count)
        remedies.append(f"MemoryConfig(lazy_gradients=False): up to {format_size(gain)} less.")
    if problem.may_gain_from_half:
        full, half = (Candidates(p, size).leanest() for p in (problem, problem.in_half()))
        if (gain := full.temporaries - half.temporaries) > 0.02 * leanest.peak:
            remedies.append(f'precision="{problem.hardware.half}": {saving(gain)}.')
    if not problem.donate:
        remedies.append(f"use_memory_pool=True: {saving(uses['second copy of the state'])}.")
    if problem.return_gradients:
        remedies.append(f"return_gradients=False: {saving(uses['parameters'])}.")
    largest = largest_tensors(problem.subject(size, accumulating=size < problem.length))
    return [*remedies, *filter(None, [tiling_advice(largest, uses["activations"])])]
