"""The steps that the planner may choose from, with their estimated memory and time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from jax import checkpoint_policies

from jaxckpt.accumulation.rows import named
from jaxckpt.cost.chain import Chain
from jaxckpt.cost.estimates import estimate_cost
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.planning import offloads
from jaxckpt.planning.offers import Offers
from jaxckpt.planning.prices import Prices
from jaxckpt.planning.search import Candidate, Search, Variant
from jaxckpt.recompute.choices import evenly_spaced
from jaxckpt.recompute.strategies import CheckpointStrategy, SqrtStrategy, Uniform
from jaxckpt.training.build import Executable, build
from jaxckpt.training.plan import Offload, StepPlan
from jaxckpt.training.splitting import choose
from jaxckpt.training.traces import Traces

# Microbatch sizes closer together than this differ too little to be worth a trace each.
_SIZE_STEP = 1.4
# A step with two backward passes takes at least this many times as long.
_TWICE = 1.5
# Gradients below this share of the temporaries are left where they are.
_SLIGHT = 0.1
# The recipes that are also priced with offloading.
_MAX_OFFLOADED = 8
_MAX_FRUGAL = 48
# What people set by hand, under the names that the report gives them.
_STOCK: dict[str, CheckpointStrategy | None] = {
    "nothing recomputed": None,
    "dots_saveable": Uniform(policy=checkpoint_policies.dots_saveable),
    "dots_with_no_batch_dims_saveable": Uniform(
        policy=checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
    "every layer recomputed": Uniform(),
    "square-root segments": SqrtStrategy(),
}


@dataclasses.dataclass(frozen=True)
class _Option:
    peak: int
    seconds: float
    schedule: Callable[[], RematSchedule]
    flops: Callable[[], float]

    @classmethod
    def of(cls, chain: Chain, schedule: RematSchedule) -> Self:
        cost = estimate_cost(chain, schedule)
        return cls(cost.peak, cost.seconds, lambda: schedule, lambda: cost.flops)


class Candidates:
    """Traces and solves each microbatch size when it is first asked for.

    Args:
        size: The microbatch size, if the caller pinned it.
        strategy: The strategy, if the caller pinned it.
        recompute: False allows no recomputation.
        split: False keeps the batch whole, unless a size is pinned.
        host: The bytes of the host's memory that may be used.
        inside: False keeps the update after the backward pass.
        on_host: The leaves of the optimizer's state that are on the host, if that is settled.
    """

    def __init__(
        self,
        prices: Prices,
        size: int | None = None,
        strategy: CheckpointStrategy | None = None,
        recompute: bool = True,
        split: bool = True,
        host: int = 0,
        inside: bool = True,
        on_host: tuple[int, ...] | None = None,
    ) -> None:
        self.on_host, self._offload = on_host, Offload(0, on_host or ())
        self._inside = inside and recompute
        self.host = host if prices.spec.placement.has_host_memory else 0
        self.prices, self.strategy, self.recompute = prices, strategy, recompute
        self.size_is_pinned, self._length = size is not None, prices.spec.length
        unit = prices.traces.unit
        if size is not None:
            self.sizes = [_spanning(min(size, self._length), unit)]
        else:
            self.sizes = _worth_trying(prices) if split else [self._length]
        self._options = functools.cache(self._find_options)
        self._offers = functools.cache(functools.partial(Offers, prices.traces))
        self._of, self._forms = functools.cache(self._list), functools.cache(self._find_forms)
        self._stock = functools.cache(self._find_stock)
        self.is_measured = prices.spec.placement.hardware.is_measured

    def search(self, budget: int, report: Callable[[str], None]) -> Search[Executable]:
        def compiler(candidate: Candidate) -> Executable:
            executable = build(self.prices.traces, candidate.plan())
            return within_host(executable, self.host) if self.host else executable

        return Search(self, compiler, budget, report)

    @property
    def may_tile(self) -> bool:
        """Tiles are recomputed, so they are the planner's to choose only if that is."""
        return self.strategy is None and self.recompute

    def of_size(self, size: int) -> list[Candidate]:
        return self._of(size, 0)

    def variants(self, size: int) -> list[Variant]:
        found = []
        for variant, (cap, is_inside) in list(enumerate(self._forms(size)))[1:]:
            seconds = max((o.seconds for o in self._options(self.prices, size)[-1:]), default=0.0)
            seconds += self._offers(size).within(cap).seconds if cap else 0.0
            seconds *= _TWICE if is_inside and self.prices.update_waits_for_all else 1
            candidates = functools.partial(self._of, size, variant)
            found.append(Variant(self.prices.seconds(size, 0, seconds), candidates))
        return found

    def stock(self, size: int) -> list[Candidate]:
        return self._stock(size) if self.may_tile else []

    def every_layer(self, like: Candidate) -> list[Candidate]:
        prices = self._prices(like.size, like.variant)
        if not (self.may_tile and prices.analysis(like.size).layers):
            return []
        found = Candidates(
            prices, like.size, Uniform(), host=self.host, on_host=self.on_host
        ).of_size(like.size)
        return [dataclasses.replace(c, variant=like.variant) for c in found[:1]]

    def unsolved(self) -> StepPlan:
        """The step for no budget: the largest size, and only what the caller asked to recompute."""
        schedules = {rows: self._given(rows) for rows in self._rows(self.sizes[0])}
        return self._with(self.prices, self.sizes[0], schedules)

    def _find_stock(self, size: int) -> list[Candidate]:
        """Of settings that come to the same plan, the first."""
        has_layers = all(self.prices.analysis(rows).layers for rows in self._rows(size))
        found: dict[RematSchedule, Candidate] = {}
        for name, strategy in _STOCK.items():
            pins = self.prices, size, strategy, bool(strategy)
            if has_layers or not strategy:
                for c in Candidates(*pins, on_host=self.on_host).of_size(size):
                    found.setdefault(c.plan().schedule, dataclasses.replace(c, stock=name))
        return list(found.values())

    def _find_forms(self, size: int) -> list[tuple[float | None, bool]]:
        """For each variant, the cap of its tiles and whether its update is in the backward pass."""
        caps = [None, *(self._offers(size).caps if self.may_tile else ())]
        may_move = size == self._length and self._inside and self.prices.holds_gradients
        return [(cap, is_inside) for is_inside in (False, True)[: 1 + may_move] for cap in caps]

    def _prices(self, size: int, variant: int) -> Prices:
        if not variant:
            return self.prices
        cap, is_inside = self._forms(size)[variant]
        tilings = {n: self._offers(n).within(cap).tiling for n in self._rows(size)} if cap else {}
        return self.prices.variant(tilings, self.prices.inside.passes if is_inside else 0)

    def _gains(self, size: int, variant: int) -> bool:
        """Whether it is worth pricing. Where gradients are slight, an update inside is not."""
        if not variant or not self._forms(size)[variant][1]:
            return True
        after = self._of(size, variant - len(self._forms(size)) // 2)[:1]
        weights = self.prices.ledger(size).parameters
        is_slight = any(weights < _SLIGHT * c.temporaries for c in after)
        return not is_slight and self.prices.inside.passes > 0

    def _list(self, size: int, variant: int) -> list[Candidate]:
        if not self._gains(size, variant):
            return []
        prices = self._prices(size, variant)
        options = self._options(prices, size)
        staying = [*options, *self._frugal(prices, size)]
        choices = [(x, offloads.priced(prices, size, (), x.peak, self._offload)) for x in staying]
        for option in evenly_spaced(options, _MAX_OFFLOADED) if self.host else ():
            found = offloads.choices(
                prices, size, option.schedule(), option.peak, self.host, self.on_host
            )
            choices += ((option, choice) for choice in found)
        candidates = [
            Candidate(
                size,
                0,
                prices.ledger(size, choice.offload.state).fixed,
                prices.temporaries(size, choice.peak),
                prices.seconds(size, choice.peak, option.seconds) + choice.seconds,
                functools.partial(self._plan, prices, size, option, choice.offload),
                variant,
                choice.host_bytes,
                functools.cache(lambda option=option: prices.flops(size, option.flops())),
            )
            for option, choice in choices
        ]
        candidates.sort(key=lambda c: c.estimate)
        return [dataclasses.replace(c, index=i) for i, c in enumerate(candidates)]

    def _plan(self, prices: Prices, size: int, chosen: _Option, offload: Offload) -> StepPlan:
        schedules = {size: chosen.schedule()}
        for rows in self._rows(size)[1:]:
            options = self._options(prices, rows)
            fitting = [option for option in options if option.peak <= chosen.peak] or options[:1]
            schedules[rows] = fitting[-1].schedule()
        return dataclasses.replace(self._with(prices, size, schedules), offload=offload)

    def _with(self, prices: Prices, size: int, schedules: dict[int, RematSchedule]) -> StepPlan:
        traces = prices.traces
        in_tiles = bool(traces.phases) and size < self._length
        return StepPlan(
            size,
            traces.rewrites,
            schedules,
            in_tiles,
            traces.tilings,
            prices.update_passes,
            self._offload,
            widens_late=traces.is_widened(size),
        )

    def _rows(self, size: int) -> list[int]:
        return [n for n in (size, self._length % size) if n]

    def _given(self, rows: int) -> RematSchedule:
        return self.strategy._schedule(self.prices.analysis(rows)) if self.strategy else ()

    def _find_options(self, prices: Prices, rows: int) -> Sequence[_Option]:
        analysis = prices.analysis(rows)
        if self.strategy is None and self.recompute:
            front = analysis.front

            def flops(i: int) -> float:
                return estimate_cost(prices.plain_chain(rows), front.schedule(i)).flops

            points = enumerate(zip(front.peaks.tolist(), front.seconds.tolist(), strict=True))
            return [
                _Option(*point, functools.partial(front.schedule, i), functools.partial(flops, i))
                for i, point in points
            ]
        try:
            schedule = self._given(rows)
        except BudgetError:  # MemoryBased's own limit, which a smaller microbatch may meet.
            if rows <= self.sizes[-1]:
                raise
            return []
        except ConfigError:  # A tile may have lost the layers that the strategy needs.
            if rows == self._length or not self.prices.traces.phases:
                raise
            return []
        return [_Option.of(analysis.chain(schedule), schedule)]

    def _frugal(self, prices: Prices, rows: int) -> list[_Option]:
        """For a search that may not recompute more FLOPs than a stock setting does."""
        if self.is_measured or not self.may_tile or prices.update_passes == 2:
            return []
        front, chain = prices.analysis(rows).low_flop_front, prices.plain_chain(rows)
        return [
            _Option.of(chain, front.schedule(i))
            for i in evenly_spaced(range(len(front)), _MAX_FRUGAL)
        ]


def within_host(executable: Executable, limit: int) -> Executable:
    """One that offloads counts as refused if the compiler moved no bytes, or too many."""
    is_sound = not any(executable.plan.offload) or 0 < executable.offloaded_bytes <= limit
    return executable if is_sound else dataclasses.replace(executable, compiled=None)


def sizes_of(traces: Traces) -> list[int]:
    return [traces.unit * n for n in _sizes(traces.spec.length // traces.unit)]


def _worth_trying(prices: Prices) -> list[int]:
    sizes = sizes_of(prices.traces)
    for count, size in enumerate(sizes[1:] if prices.traces.phases else (), 2):
        if sizes[0] % size == 0 and prices.is_small_enough(size):
            return sizes[:count]
    return sizes


def splitting_of(prices: Prices, *, independent: bool = False) -> tuple[Prices, bool, str]:
    """Returns the prices of the batch's tiles, whether it may run in those, and a note on why."""
    if len(sizes_of(prices.traces)) == 1:
        return prices, False, ""
    traces, allowed, note = choose(prices.traces, independent=independent)
    if traces is prices.traces:
        return prices, allowed, note
    in_tiles = Prices(traces, prices.selectors)
    rows = prices.traces.rows
    if (node := rows.mixing or rows.unknown) and in_tiles.tiles_save_little():
        fault = "mixes rows" if rows.mixing else "could not be checked,"
        note = f"The batch is not split, as {named(node)} {fault} before most of the work."
        return prices, False, note
    return in_tiles, True, note


def _spanning(size: int, shards: int) -> int:
    if size % shards:
        raise ConfigError(
            f"A microbatch of {size} cannot span the {shards} shards of the batch. Its size counts "
            f"the examples on all devices: make it a multiple of {shards}."
        )
    return size


def _sizes(length: int) -> list[int]:
    """Falling sizes from `length` to 1: divisors, and others where those lie far apart."""
    divisors = [n for n in range(length, 0, -1) if length % n == 0]

    def falling() -> Iterator[int]:
        size = length
        while size > 1:
            yield size
            near = [n for n in divisors if size / 2 <= n <= size / _SIZE_STEP]
            size = near[0] if near else math.ceil(length / math.ceil(length / (size // 2)))
        yield 1

    return list(falling())
