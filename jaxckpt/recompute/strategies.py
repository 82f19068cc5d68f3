"""Defines the public strategies, each of which turns a traced call into a remat schedule.

`Uniform`, `SqrtStrategy` and `Custom` go by the call's layers. `MemoryBased` asks the solver.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from jaxckpt import checks
from jaxckpt.cost.estimates import estimate_cost
from jaxckpt.dicts import Alternative
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.ir import params
from jaxckpt.ir.call_sites import repeated_calls
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanRange, ScanSchedule, chunked
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import LayerRange
from jaxckpt.recompute.policies import check_names, checked_policy, stored_name
from jaxckpt.recompute.report import tiling_advice
from jaxckpt.recompute.summary import largest_tensors
from jaxckpt.sizes import format_size, parse_size
from jaxckpt.types import Policy


@dataclasses.dataclass(frozen=True)
class CheckpointStrategy(Alternative, abc.ABC):
    """A rule for what a call keeps for its backward pass, and what it recomputes."""

    def to_dict(self) -> dict[str, Any]:
        """Returns the strategy as plain values. Only the ready-made policies can be written."""
        values = super().to_dict()
        return values | ({"policy": stored_name(values["policy"])} if "policy" in values else {})

    @abc.abstractmethod
    def _schedule(self, analysis: Analysis) -> RematSchedule:
        """Returns the remat schedule that this strategy chooses for a traced call."""


@dataclasses.dataclass(frozen=True)
class Uniform(CheckpointStrategy):
    """Keeps the input of every Nth layer, and recomputes the layers between.

    Its string form is "uniform", or "uniform:4" for every fourth layer.

    Attributes:
        every: The number of layers in a segment.
        nested: Whether to checkpoint each layer inside a segment too. That takes less memory, and
            one more forward pass.
        policy: One of `jax.checkpoint_policies`, which chooses what else to keep.
    """

    _kind: ClassVar[str] = "uniform"
    every: int = 1
    _: dataclasses.KW_ONLY
    nested: bool = False
    policy: Policy | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", checks.whole_number("every", self.every, minimum=1))
        object.__setattr__(self, "policy", checked_policy(self.policy))
        checks.flag("nested", self.nested)

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        sections = _sections(analysis, "Uniform", self.policy)
        return sum((_segments(s, self.every, self.nested, self.policy) for s in sections), ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class SqrtStrategy(CheckpointStrategy):
    """Cuts L layers into about √L segments, and keeps the input of each (Chen et al., 2016).

    Its string form is "sqrt".

    Attributes:
        nested: Whether to checkpoint each layer inside a segment too. That takes less memory, and
            one more forward pass.
        policy: One of `jax.checkpoint_policies`, which chooses what else to keep.
    """

    _kind: ClassVar[str] = "sqrt"
    nested: bool = False
    policy: Policy | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", checked_policy(self.policy))
        checks.flag("nested", self.nested)

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        sections = _sections(analysis, "SqrtStrategy", self.policy)
        return sum((_segments(s, _root(s), self.nested, self.policy) for s in sections), ())


@dataclasses.dataclass(frozen=True, init=False)
class Custom(CheckpointStrategy):
    """Recomputes the given layers, each on its own.

    Its string form lists them, as in "custom:0,3,dec*".

    Attributes:
        layers: Indices, paths or globs. A path may also name a part of a layer, as "*/attention"
            does. A mapping gives each its own policy; where two match a layer, the first counts.
        policy: The policy of the layers that have none of their own.
    """

    _kind: ClassVar[str] = "custom"
    layers: tuple[int | str, ...]
    policy: Policy | None = None
    _policies: tuple[Policy | None, ...] = dataclasses.field(default=(), repr=False)

    def __init__(
        self,
        layers: int | str | Iterable[int | str] | Mapping[Any, Policy | None],
        *,
        policy: Policy | None = None,
    ) -> None:
        many = isinstance(layers, Iterable) and not isinstance(layers, str)
        listed: list[Any] = list(layers) if many else [layers]  # type: ignore[arg-type]
        typed = all(isinstance(x, numbers.Integral | str) for x in listed)
        if not listed or not typed or any(isinstance(x, bool) or x == "" for x in listed):
            raise ConfigError(f"Custom's layers must be indices, paths or globs, not {layers!r}.")
        own = layers.values() if isinstance(layers, Mapping) else [None] * len(listed)
        selectors = tuple(x if isinstance(x, str) else int(x) for x in listed)
        object.__setattr__(self, "layers", selectors)
        object.__setattr__(self, "policy", checked_policy(policy))
        object.__setattr__(self, "_policies", tuple(checked_policy(p) for p in own))

    def to_dict(self) -> dict[str, Any]:
        """Returns the strategy as plain values. A layer with its own policy becomes a pair."""
        pairs = zip(self.layers, self._policies, strict=True)
        layers = [layer if own is None else [layer, stored_name(own)] for layer, own in pairs]
        return super().to_dict() | {"layers": layers}

    @classmethod
    def _build(cls, data: Mapping[str, Any]) -> Self:
        layers = data.get("layers")
        if isinstance(layers, Sequence) and not isinstance(layers, str):
            # Whatever is malformed is left as it is, for the constructor to refuse.
            with contextlib.suppress(TypeError, ValueError):
                pairs = ((x, None) if isinstance(x, int | str) else x for x in layers)
                data = {**data, "layers": dict(pairs) or layers}
        return super()._build(data)

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        check_names(analysis, [self.policy, *self._policies])
        items: list[RematSegment | ScanSchedule] = []
        # The segments inside scans, by the scan's position and the iteration.
        scanned: dict[tuple[int, int], list[RematSegment]] = defaultdict(list)
        for selector, own in zip(self.layers, self._policies, strict=True):
            policy = own or self.policy
            for layer in _select(analysis, selector):
                if layer.iteration is None:
                    items.append(RematSegment(layer.start, layer.stop, policy=policy))
                else:
                    parts = (RematSegment(*part, policy=policy) for part in layer.parts)
                    scanned[layer.start, layer.iteration] += parts
        for start in sorted({start for start, _ in scanned}):
            length = params.iterations(analysis.program.nodes[start])
            bodies = (_outermost(scanned[start, i]) for i in range(length))
            runs = (ScanRange(len(list(same)), body) for body, same in itertools.groupby(bodies))
            items.append(ScanSchedule(start, tuple(runs)))
        return _outermost(items)


@dataclasses.dataclass(frozen=True)
class MemoryBased(CheckpointStrategy):
    """Recomputes as little as it can while the estimated peak of activations fits `max_bytes`.

    The peak covers the forward and the backward pass. It leaves out the call's arguments and their
    gradients. It is an estimate: `make_train_step` is what checks a budget with the compiler. The
    string form is as in "memory:2GiB".

    Attributes:
        max_bytes: A number of bytes, or a size such as "2GiB".
    """

    _kind: ClassVar[str] = "memory"
    max_bytes: int | float | str

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_bytes", parse_size(self.max_bytes, "max_bytes"))
        if not self.max_bytes:
            raise ConfigError('max_bytes must be more than 0. Give a size such as "2GiB".')

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        budget = int(self.max_bytes)
        if estimate_cost(analysis.chain(), ()).peak <= budget:
            return ()
        index = analysis.front.fastest_within(budget)
        if index is not None:
            return analysis.front.schedule(index)
        least = int(analysis.front.peaks[0])
        raise BudgetError(
            f"No recomputation fits max_bytes={format_size(budget)}. The least that does is "
            f"{format_size(least)} ({least} bytes). Raise max_bytes, or use a smaller batch. "
            f"{tiling_advice(largest_tensors(analysis), least)}".strip(),
            least,
        )


@dataclasses.dataclass(frozen=True)
class WholeCall(CheckpointStrategy):
    """The default strategy: one segment for the whole call, or one for each of `layers=`."""

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        if analysis.selectors is not None:
            return Uniform()._schedule(analysis)
        return (RematSegment(0, len(analysis.program.nodes)),) if analysis.program.nodes else ()


@dataclasses.dataclass(frozen=True)
class EachModule(CheckpointStrategy):
    """Does what `nn.remat` on the repeated modules would. Work between them is not recomputed."""

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        layers = analysis.outline.layers(analysis.selectors, with_glue=False)
        return sum((_segments(s, 1, False, None) for s in _grouped(layers)), ())


@dataclasses.dataclass(frozen=True)
class EachCall(CheckpointStrategy):
    """Does what `jax.checkpoint` on the repeated Python functions would. It needs no names."""

    def _schedule(self, analysis: Analysis) -> RematSchedule:
        return tuple(RematSegment(*call) for call in repeated_calls(analysis.program))


def as_strategy(strategy: object) -> CheckpointStrategy:
    """Converts a strategy, its string form, or None for the default, into a strategy."""
    if strategy is None:
        return WholeCall()
    if isinstance(strategy, CheckpointStrategy):
        return strategy
    if isinstance(strategy, str):
        name, colon, rest = (part.strip() for part in strategy.partition(":"))
        match name.lower(), bool(colon):
            case "uniform", False:
                return Uniform()
            case "uniform", True:
                return Uniform(_number_or_text(rest))
            case "sqrt", False:
                return SqrtStrategy()
            case "custom", True:
                return Custom([_number_or_text(part.strip()) for part in rest.split(",")])
            case "memory", True:
                return MemoryBased(rest)
    raise ConfigError(
        f"Unknown strategy {strategy!r}. Pass Uniform(), SqrtStrategy(), Custom(...) or "
        'MemoryBased(...), or a string such as "uniform", "uniform:4", "sqrt", "custom:0,3,dec*" '
        'or "memory:2GiB".'
    )


def _number_or_text(text: str) -> Any:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _sections(analysis: Analysis, strategy: str, policy: Policy | None) -> list[list[LayerRange]]:
    """Checks `policy`, and returns the grouped layers. `strategy` is the name for errors."""
    check_names(analysis, [policy])
    return _grouped(analysis.required_layers(strategy))


def _grouped(layers: Sequence[LayerRange]) -> list[list[LayerRange]]:
    """Groups layers into each scan's iterations and the runs between. No segment spans two."""
    groups = itertools.groupby(layers, lambda x: None if x.iteration is None else x.start)
    return [list(group) for _, group in groups]


def _root(section: Sequence[LayerRange]) -> int:
    """Returns a segment length near √L for a section of L layers.

    In a scan it prefers one that divides L, which spares a copy of the weights.
    """
    count = len(section)
    root = round(math.sqrt(count))
    near = sorted(range(math.ceil(root * 0.7), int(root * 1.5) + 1), key=lambda n: abs(n - root))
    divisors = [n for n in near if count % n == 0 and n < count]
    return divisors[0] if divisors and section[0].iteration is not None else root


def _segments(
    section: Sequence[LayerRange], every: int, nested: bool, policy: Policy | None
) -> RematSchedule:
    """Returns the schedule that puts each `every` layers of a section under one checkpoint."""
    first = section[0]
    if first.iteration is not None:
        each = tuple(RematSegment(*part, policy=policy) for part in first.parts)
        if every == 1:
            return (ScanSchedule(first.start, (ScanRange(len(section), each),)),)
        body, outer = (each, None) if nested else ((), policy)
        return (ScanSchedule(first.start, chunked(len(section), every, body, outer)),)
    segments = []
    for low in range(0, len(section), every):
        group = section[low : low + every]
        start, stop = group[0].start, group[-1].stop
        if nested and len(group) > 1:
            inner = tuple(RematSegment(layer.start, layer.stop, policy=policy) for layer in group)
            segments.append(RematSegment(start, stop, inner=inner))
        else:
            segments.append(RematSegment(start, stop, policy=policy))
    return tuple(segments)


def _select(analysis: Analysis, selector: int | str) -> Sequence[LayerRange]:
    """Returns the layers that an index or a glob of `Custom` names, or raises if there are none."""
    if isinstance(selector, int):
        layers = analysis.required_layers("Custom with an index")
        if -len(layers) <= selector < len(layers):
            return [layers[selector]]
        raise ConfigError(
            f"Index {selector} in Custom matches nothing in this call. It has {len(layers)} "
            f"layers, from 0 ({layers[0].path}) to {len(layers) - 1} ({layers[-1].path})."
        )
    found = analysis.outline.glob(selector, analysis.layers)
    if not found:
        raise ConfigError(analysis.outline.no_match("Custom", selector, analysis.layers))
    return found


def _outermost(items: Sequence[RematSegment | ScanSchedule]) -> RematSchedule:
    """Sorts the items, and drops each that starts inside an earlier or a larger one."""
    kept: list[RematSegment | ScanSchedule] = []
    for item in sorted(items, key=lambda item: (item.start, -item.stop)):
        if not kept or item.start >= kept[-1].stop:
            kept.append(item)
    return tuple(kept)
