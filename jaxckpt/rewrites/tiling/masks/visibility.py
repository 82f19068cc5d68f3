"""Sorts the conditions of a mask into a band, which is known while planning, and the rest."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxckpt.rewrites.tiling.masks.bands import MAX_ENTRIES, Band, band_of, sampled
from jaxckpt.rewrites.tiling.masks.factors import Factor

_SAMPLES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Visibility:
    """A mask in two parts: a query sees a key if that lies in `band`, and all `others` hold.

    `lengths` are the numbers of queries and of keys.
    """

    lengths: tuple[int, int]
    band: Band
    others: Sequence[Factor]

    @classmethod
    def of(cls, factors: Sequence[Factor], lengths: tuple[int, int]) -> "Visibility":
        """Merges the factors that are bands into one, as long as that leaves each query a key."""
        band, others = Band(), []
        for factor in factors:
            own = band_of(factor) if factor.term.is_static and not factor.assumed else None
            start, end = (band & (own or Band())).ranges(np.arange(lengths[0]), lengths[1])
            if own is not None and np.all(start < end):
                band &= own
            else:
                others.append(factor)
        return cls(lengths, band, others)

    @property
    def is_known_ahead(self) -> bool:
        """Returns whether the blocks that run can be listed while planning."""
        is_small = self.lengths[0] * self.lengths[1] <= MAX_ENTRIES
        return all(is_small and factor.term.is_static for factor in self.others)

    @functools.cached_property
    def share(self) -> float:
        """Estimates the share of the keys between the first and the last that a query sees.

        It supposes that no input hides anything.
        """
        queries, keys = self.lengths
        if self._samples is None:
            return self.band.pairs(queries, keys) / (queries * keys)
        start, end = self.band.ranges(self._places[:, None], keys)
        seen = self._samples & (np.arange(keys) >= start) & (np.arange(keys) < end)
        return float(np.mean(1 - (seen.argmax(1) + seen[:, ::-1].argmax(1)) / keys))

    @property
    def has_holes(self) -> bool:
        """Returns whether some sampled query is known to see keys that are not consecutive."""
        if self._samples is None:
            return False
        return bool((np.diff(self._samples, prepend=False, append=False).sum(1) > 2).any())

    @property
    def _places(self) -> np.ndarray:
        return ((np.arange(_SAMPLES) + 0.5) * self.lengths[0] / _SAMPLES).astype(np.int32)

    @functools.cached_property
    def _samples(self) -> np.ndarray | None:
        """Returns a few evenly spaced rows of the static part of `others`, if there is one."""
        static = [x for x in self.others if x.term.is_static and x.term.is_pairwise]
        return sampled(static, self._places) if static else None
