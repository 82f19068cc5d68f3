"""Hands attention to Tokamax's Mosaic GPU kernel, which takes soft caps and runs of keys.

This is the only module that imports Tokamax. Runs of keys and the backward pass have no public
names there, and a test fails if these private ones change.

Its backward kernel skips blocks by the causal flag alone, and loses that flag if it is given the
runs' ends. So a causal mask is handed over as the flag, the runs' starts and a row of padding.
Under a window, or over packed documents, the backward pass runs in pieces.
"""

import contextlib
import dataclasses
import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.fused.pieces import Documents, Keys, Queries, Windows
from jaxckpt.rewrites.tiling.fused.problem import (
    BatchMask,
    FusedKernel,
    KernelOutput,
    Operands,
    Problem,
)
from jaxckpt.rewrites.tiling.masks.bands import CAUSAL, Band
from jaxckpt.types import Value

# Its rate as a share of a plain matmul's. Its authors' timings on an H100 are 1.05 times cuDNN's.
_EFFICIENCY, _EFFICIENCY_WITH_BIAS = 0.57, 0.35


@dataclasses.dataclass(frozen=True)
class Tokamax(FusedKernel):
    """The Tokamax kernel. With `in_small_pieces`, even short packed rows are cut into blocks."""

    name = "Tokamax"
    in_small_pieces: bool = False

    def for_trial(self, problem: Problem) -> Self:
        return dataclasses.replace(self, in_small_pieces=bool(Documents.of(problem)))

    def refusal(self, problem: Problem) -> str:
        if problem.dtype.itemsize > 2:
            return 'takes half precision only, which precision="bfloat16" gives'
        if problem.pairs == "any":
            return "takes no mask that shows a query more than one run of keys"
        return ""

    def missing(self, attached: bool) -> str:
        if importlib.util.find_spec("tokamax"):
            return ""
        newer = "" if sys.version_info >= (3, 12) else ", on Python 3.12 or newer"
        return f"Tokamax is not installed: install jaxckpt with its [kernels] extra{newer}."

    def square_bytes(self, problem: Problem) -> int:
        if problem.bias is None:
            return 0
        # It writes out the gradient of every score, and sums that to the bias's afterwards.
        scores = problem.batch * problem.heads * problem.groups * problem.queries * problem.keys
        return int(scores + np.prod(problem.bias_shape)) * problem.bias.dtype.itemsize

    def variants(self, problem: Problem, seen: BatchMask) -> list[tuple[Value, Problem]]:
        if not problem.pairs or problem.queries != problem.keys:
            return [(True, problem)]
        places, last = jnp.arange(problem.queries), seen.end.max(axis=1, keepdims=True)
        end = jnp.minimum(seen.end, problem.band.ranges(places, problem.keys)[1])
        if problem.band.high == 0 and not problem.padding:
            return [(jnp.all(seen.blind | (end == places + 1)), problem)]
        # Keys past the last that any query sees are padding, even if the mask does not show that.
        is_causal = jnp.all(seen.blind | (end == jnp.minimum(places + 1, last)))
        causal = problem._replace(band=problem.band._replace(high=0), padding="any")
        if problem.band.high == 0:
            return [(is_causal, causal)]
        return [(is_causal, causal), (True, problem)]

    def forward(self, problem: Problem, x: Operands, seen: BatchMask) -> KernelOutput:
        keys, start, end = _mask(problem, seen)
        with self._operation() as (operation, make_mask):
            mask = make_mask(**_mask_options(keys, start, end, _is_causal(problem)))
            result, stats = operation(*x[:3], **_options(problem, x, mask), return_residuals=True)
        return result, list(stats)

    def backward(
        self, problem: Problem, x: Operands, seen: BatchMask, output: KernelOutput, cotangent: Value
    ) -> Operands:
        def gradients(queries: Queries, keys: Keys, is_causal: bool) -> Operands:
            saved = tuple(stat.swapaxes(1, 2) for stat in queries.stats)
            with self._operation() as (operation, make_mask):
                mask = make_mask(**_mask_options(keys.shown, queries.start, queries.end, is_causal))
                bound = operation.bind(queries.q, keys.k, keys.v, **_options(problem, x, mask))
                args = saved, queries.result, queries.cotangent, *bound.args
                return Operands(*map(operation.vjp(*args, **bound.kwargs).get, Operands._fields))

        shown, start, end = _mask(problem, seen)
        stats = [stat.swapaxes(1, 2) for stat in output[1]]
        queries = Queries(x.q, output[0], cotangent, stats, start=start, end=end)
        keys, is_causal = Keys(x.k, x.v, shown), _is_causal(problem)
        if windows := Windows.of(problem):
            start, end = _runs(problem, seen)
            return windows.backward(gradients, queries._replace(start=start, end=end), keys)
        if is_causal and (documents := Documents.of(problem, self.in_small_pieces)):
            return documents.backward(gradients, queries, keys)
        return gradients(queries, keys, is_causal)

    def log_sums(self, problem: Problem, seen: BatchMask, stats: Sequence[Value]) -> Value:
        peaks, sums = stats
        return (peaks + jnp.log(sums)).swapaxes(1, 2)

    def costs(self, problem: Problem) -> tuple[KernelCost, KernelCost]:
        # Its backward pass is two kernels, which both work out the scores and their gradient.
        efficiency = _EFFICIENCY_WITH_BIAS if problem.bias else _EFFICIENCY
        forward = problem.matmul_flops(problem.band)
        backward = problem.matmul_flops(CAUSAL if _is_causal(problem) else Band())
        copies = 2 if Documents.of(problem) else 0
        if windows := Windows.of(problem):
            backward = problem.matmul_flops(Band()) * windows.span * windows.size / problem.keys
            copies = 2 * windows.span
        scratch = 2 * copies * problem.query_bytes // problem.groups + self.square_bytes(problem)
        return KernelCost(2 * forward, efficiency, 0), KernelCost(7 * backward, efficiency, scratch)

    @contextlib.contextmanager
    def _operation(self) -> Iterator[tuple[Any, Any]]:
        """Yields Tokamax's operation and its mask class, in the context that tracing them needs."""
        import tokamax  # It takes seconds.
        from tokamax._src.ops.attention import base, pallas_mosaic_gpu

        logger = logging.getLogger("absl")
        logger.addFilter(_is_news)
        try:
            # It reads the compute capability from the default device, which may be absent.
            with jax.default_device(self.device), tokamax.config.cross_compile(True):
                yield pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(), base.Mask
        finally:
            logger.removeFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the page of JSON that Tokamax logs for each shape that it has no tuned tiles for."""
    return not str(record.msg).startswith("Autotuning cache miss")


def _options(problem: Problem, x: Operands, mask: Any) -> dict[str, Any]:
    cap = problem.cap or None
    return {"bias": x.bias, "mask": mask, "logits_scale": problem.scale, "logits_soft_cap": cap}


def _is_causal(problem: Problem) -> bool:
    """Returns whether the causal flag can stand for the runs' ends, which `variants` checks."""
    return problem.band.high == 0 and problem.queries == problem.keys


def _runs(problem: Problem, seen: BatchMask) -> tuple[Value, Value]:
    """Returns the start and the end of each query's run of keys, as `[batch, queries]`."""
    places = jnp.broadcast_to(jnp.arange(problem.queries), (problem.batch, problem.queries))
    start, end = problem.band.ranges(places.astype(np.int32), problem.keys)
    if seen.start is None:
        return start, end
    return jnp.maximum(start, seen.start), jnp.minimum(end, seen.end)


def _mask(problem: Problem, seen: BatchMask) -> tuple[Value, Value, Value]:
    """Returns the keys that are shown, and the runs' starts and ends. None hides nothing."""
    keys, (start, end) = seen.keys, _runs(problem, seen)
    if _is_causal(problem):
        # The causal kernel would wait for blocks that are never loaded if a run began later.
        start = jnp.minimum(start, jnp.arange(problem.queries, dtype=np.int32))
        if problem.pairs and problem.padding:
            before_last = jnp.arange(problem.keys) < seen.end.max(axis=1, keepdims=True)
            keys = before_last if keys is None else keys & before_last
    has_start = problem.pairs or problem.band.low is not None
    has_end = (problem.pairs or problem.band.high is not None) and not _is_causal(problem)
    return keys, start if has_start else None, end if has_end else None


def _mask_options(keys: Value, start: Value, end: Value, is_causal: bool) -> dict[str, Any]:
    return {
        "bool_mask": None if keys is None else keys[:, None, None],
        "k_start": None if start is None else start[:, None],
        "k_end": None if end is None else end[:, None],
        "is_causal": is_causal,
    }
