"""Keeps activations and optimizer state in the host's memory until they are needed.

Each copy crosses a link that is far slower than the device's own memory, and is estimated as if
nothing overlapped it. So offloading wins only where nothing else fits.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

from jaxckpt.cost.estimates import offloaded
from jaxckpt.devices.host_pool import HostPool
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.errors import ConfigError
from jaxckpt.ir.program import Program
from jaxckpt.problem.options import Estimate, Options, Outcome, stored_int
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.rewrites.step import host
from jaxckpt.rewrites.step.marks import MarkedStep
from jaxckpt.sizes import format_size
from jaxckpt.transforms.remat import Remat
from jaxckpt.transforms.update import FusedUpdate, fusion_of

# The estimate of what is held leaves out some small residuals, which should not crowd others out.
_SLACK = 1.1
# State that the pool's regions cannot hold is cut down by this factor at a time.
_SHRINK = 0.95


@dataclasses.dataclass(frozen=True)
class Offload(Decision):
    """Keeps some arrays in the host's pinned memory.

    Attributes:
        activations: The most bytes of them to offload, for each device.
        state: The positions of the optimizer state to offload, among the step's arguments.
    """

    key, edits_loss, edits_step = "offload", False, True
    activations: int = 0
    state: tuple[int, ...] = ()

    @classmethod
    def default(cls, plan: Plan, options: Options) -> Self:
        return cls(state=options.on_host or ())

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        offers, remat = [cls.default(plan, options)], plan[Remat]
        if not (options.host_bytes and options.edit_step and remat.is_sample):
            return offers
        limit, schedule = options.host_bytes, remat.point(plan).schedule()
        for state in _state_choices(plan, limit) if options.on_host is None else [options.on_host]:
            staying = cls(state=state).estimate(plan, Estimate())
            room = min(limit - staying.host_bytes, _room_in_pool(plan, state, limit) or 0)
            most, _ = offloaded(remat.chain(plan), schedule, room)
            moving = (cls(n, state) for n in (min(int(_SLACK * most), room), most // 2))
            offers.append(cls(state=state))
            offers += (x for x in moving if x.estimate(plan, Estimate()).peak < staying.peak)
        return list(dict.fromkeys(offers))

    def estimate(self, plan: Plan, inner: Estimate) -> Estimate:
        gradient, passes, moved, peak = plan.gradient, plan[FusedUpdate].passes, 0, inner.peak
        if self.activations:
            point, chain = plan[Remat].point(plan), plan[Remat].chain(plan)
            moved, remaining = offloaded(chain, point.schedule(), self.activations)
            peak += remaining - point.peak  # `Remat` adds its own peak next.
        state = sum(_sizes(plan, self.state))
        # One weight's state is on the device at a time. That of a stacked weight comes a layer at
        # a time if it is updated inside the scan.
        stacked = fusion_of(gradient, plan.step).params if passes else ()
        whole = (tree_bytes(x) for i, x in enumerate(gradient.params) if i not in stacked)
        peak += state * max(whole, default=0) // max(tree_bytes(gradient.params), 1)
        trips = (1 + max(passes, 1)) * gradient.length / plan.size
        seconds = (trips * moved + 2 * state) / gradient.placement.hardware.host_link
        host_bytes = int(sum(_buffers(plan, self.state)) * _host_factor(plan)) + moved
        return inner._replace(peak=peak, transfer_seconds=seconds, host_bytes=host_bytes)

    def plan_fields(self, plan: Plan) -> dict[str, Any]:
        return {"on_host": self.state}

    def rewrite_step(self, plan: Plan, step: MarkedStep) -> Program:
        program = step.program
        if limit := self.activations * plan.gradient.data_shards:
            program = host.with_residuals_on_host(program, limit)
        return host.with_state_on_host(program, self.state, step.aliases) if self.state else program

    def order_step(self, plan: Plan, step: MarkedStep) -> Program:
        return host.with_state_in_turn(step.program, step.aliases) if self.state else step.program

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        state = tuple(sorted(set(map(stored_int, data["state"]))))
        arrays = plan.step.optimizer_state(plan.gradient) if state else {}
        if not all(i in arrays and arrays[i].shape for i in state):
            raise ConfigError(
                "plan offloads the state of another optimizer. Leave plan= out to plan again."
            )
        return cls(stored_int(data["activations"]), state)

    def notes(self, plan: Plan, outcome: Outcome) -> list[str]:
        notes = [pool_shortage(plan, outcome.offloaded_bytes, outcome.given_host_bytes)]
        if self.is_active and outcome.offloaded_bytes:
            state = sum(_buffers(plan, self.state)) if self.activations else outcome.offloaded_bytes
            uses = {"optimizer state": state, "activations": outcome.offloaded_bytes - state}
            listed = " and ".join(f"{format_size(n)} of {use}" for use, n in uses.items() if n > 0)
            notes.insert(0, f"The host's pinned memory holds {listed}.")
        return notes


def pool_shortage(plan: Plan, offloaded_bytes: int, given_host_bytes: int) -> str:
    """Says what to set if XLA's pool of pinned memory is too small for a step, or returns ""."""
    pool, buffers = plan.gradient.placement.host_pool, _buffers(plan, plan.on_host)
    # All activations share one buffer.
    buffers += [given_host_bytes, offloaded_bytes - sum(buffers)]
    buffers = [size for size in buffers if size > 0]
    if pool is None or pool.holds(buffers):
        return ""
    return (
        f"XLA's pool of pinned memory is capped at {format_size(pool.cap)}, too little for this "
        f"step. Set {pool.setting_for(buffers)} or more before JAX starts."
    )


def _sizes(plan: Plan, state: Sequence[int]) -> Iterator[int]:
    """Yields what each of these arrays of the optimizer's state takes of one device."""
    arrays = plan.step.optimizer_state(plan.gradient) if state else {}
    return (tree_bytes(arrays[i]) for i in state)


def _buffers(plan: Plan, state: Sequence[int]) -> list[int]:
    """Lists the sizes of the host's buffers for this state. Without donation each has two."""
    return list(_sizes(plan, state)) * (1 if plan.step.donates_state else 2)


def _host_factor(plan: Plan) -> float:
    """Returns the host memory that a byte of offloaded state takes.

    An update inside a scan writes each layer's new state to a buffer of its own on the host first.
    """
    stacked = fusion_of(plan.gradient, plan.step).params if plan[FusedUpdate].passes else ()
    weights = plan.gradient.params
    return 1 + max((1 / weights[i].shape[0] for i in stacked), default=0)


def _room_in_pool(plan: Plan, state: Sequence[int], limit: int) -> int | None:
    """Returns the largest buffer that fits in XLA's pool beside `state`, or None if it is full."""
    placement = plan.gradient.placement
    # An absent device's pool is the concern of the machine that will run the plan.
    pool: HostPool | None = placement.host_pool if placement.attached else None
    return pool.room_after(_buffers(plan, state)) if pool else limit


def _state_choices(plan: Plan, limit: int) -> list[tuple[int, ...]]:
    """Lists three sets of state to offload: none, about half of what fits, and all that fits."""
    sizes = {i: tree_bytes(x) for i, x in plan.step.optimizer_state(plan.gradient).items()}

    def largest_within(room: int) -> tuple[int, ...]:
        taken = []
        for i in sorted(sizes, key=lambda i: -sizes[i]):
            if host.SMALLEST <= sizes[i] <= room:
                taken.append(i)
                room -= sizes[i]
        return tuple(sorted(taken))

    most = largest_within(int(limit / _host_factor(plan) / (1 if plan.step.donates_state else 2)))
    while _room_in_pool(plan, most, limit) is None:
        most = largest_within(int(_SHRINK * sum(sizes[i] for i in most)))
    return list(dict.fromkeys([(), largest_within(sum(sizes[i] for i in most) // 2), most]))
