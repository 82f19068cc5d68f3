"""Weighs ways to use the host's memory, by the speed of the link to it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jaxckpt.cost.estimates import offloaded
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.planning.prices import Prices
from jaxckpt.rewrites.step.host import SMALLEST
from jaxckpt.sizes import format_size
from jaxckpt.training.build import Executable
from jaxckpt.training.memory import state_bytes
from jaxckpt.training.plan import Offload
from jaxckpt.training.spec import StepSpec

# The estimate of what is held leaves out some small residuals, which should not crowd others out.
_SLACK = 1.1
# State that the pool's regions cannot hold is cut down by this factor at a time.
_SHRINK = 0.95


class Choice(NamedTuple):
    """`peak` is a microbatch's, and `seconds` are those of all transfers, with no overlap."""

    offload: Offload
    host_bytes: int
    peak: int
    seconds: float


def choices(
    prices: Prices,
    size: int,
    schedule: RematSchedule,
    peak: int,
    limit: int,
    settled: tuple[int, ...] | None,
) -> Iterator[Choice]:
    """For one recipe, whose own peak is `peak`. The state that is on the host may be `settled`."""
    spec = prices.spec
    sizes = list(map(tree_bytes, jax.tree.leaves(spec.state.opt_state)))
    # An absent device's pool is the concern of the machine that will run the plan.
    pool = spec.placement.host_pool if spec.placement.attached else None

    def room_after(state: tuple[int, ...]) -> int | None:
        return pool.room_after(_buffers(spec, state)) if pool else limit

    def fits(state: tuple[int, ...]) -> bool:
        return room_after(state) is not None

    for state in _states(sizes, limit // _copies(spec), fits) if settled is None else [settled]:
        staying = priced(prices, size, schedule, peak, Offload(0, state))
        yield from [staying] * bool(state and settled is None)
        room = min(limit - staying.host_bytes, room_after(state) or 0)
        most, _ = offloaded(prices.chain(size, schedule), schedule, room)
        amounts = (min(int(_SLACK * most), room), most // 2)
        found = (priced(prices, size, schedule, peak, Offload(n, state)) for n in amounts)
        yield from (choice for choice in found if choice.peak < staying.peak)


def priced(
    prices: Prices, size: int, schedule: RematSchedule, peak: int, offload: Offload
) -> Choice:
    if not any(offload):
        return Choice(offload, 0, peak, 0.0)
    spec, moved = prices.spec, 0
    if offload.activations:
        moved, peak = offloaded(prices.chain(size, schedule), schedule, offload.activations)
    state = state_bytes(spec, offload.state)
    # A stacked weight's state comes a layer at a time if it is updated inside the loop.
    stacked = prices.inside.leaves if prices.update_passes else ()
    whole = (x for i, x in enumerate(jax.tree.leaves(spec.params)) if i not in stacked)
    fetched = state * max(map(tree_bytes, whole), default=0) // max(tree_bytes(spec.params), 1)
    trips = (1 + max(prices.update_passes, 1)) * spec.length / size
    seconds = (trips * moved + 2 * state) / spec.placement.hardware.host_link
    return Choice(offload, _copies(spec) * state + moved, peak + fetched, seconds)


def notes(executable: Executable, spec: StepSpec) -> list[str]:
    """Says what the planner offloaded, by the compiler's figure, and what that takes to run."""
    found = []
    if any(executable.plan.offload) and executable.offloaded_bytes:
        state = sum(_buffers(spec, executable.plan.offload.state))
        uses = {"optimizer state": state, "activations": executable.offloaded_bytes - state}
        listed = " and ".join(f"{format_size(n)} of {use}" for use, n in uses.items() if n > 0)
        found.append(f"The host's pinned memory holds {listed}.")
    if shortage := pool_shortage(executable, spec):
        found.append(shortage)
    return found


def pool_shortage(executable: Executable, spec: StepSpec) -> str:
    """Says what to set if XLA's pool of pinned memory is too small for the step."""
    pool = spec.placement.host_pool
    if pool is None:
        return ""
    buffers = _buffers(spec, executable.plan.offload.state)
    # All activations share one buffer.
    buffers += [executable.given_host_bytes, executable.offloaded_bytes - sum(buffers)]
    buffers = [size for size in buffers if size > 0]
    if pool.holds(buffers):
        return ""
    return (
        f"XLA's pool of pinned memory is capped at {format_size(pool.cap)}, too little for this "
        f"step. Set {pool.setting_for(buffers)} or more before JAX starts."
    )


def _copies(spec: StepSpec) -> int:
    return 1 if spec.donate else 2


def _buffers(spec: StepSpec, state: tuple[int, ...]) -> list[int]:
    """Lists the sizes of the host's buffers for these leaves of the optimizer's state."""
    leaves = jax.tree.leaves(spec.state.opt_state)
    return [tree_bytes(leaves[i]) for i in state] * _copies(spec)


def _states(
    sizes: list[int], limit: int, fits: Callable[[tuple[int, ...]], bool]
) -> list[tuple[int, ...]]:
    """None of the leaves, about half of what fits, and all that fits."""

    def within(room: int) -> tuple[int, ...]:
        taken = []
        for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
            if SMALLEST <= sizes[i] <= room:
                taken.append(i)
                room -= sizes[i]
        return tuple(sorted(taken))

    most = within(limit)
    while not fits(most):
        most = within(int(_SHRINK * sum(sizes[i] for i in most)))
    return list(dict.fromkeys([(), within(sum(sizes[i] for i in most) // 2), most]))
