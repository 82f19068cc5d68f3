"""Tries a kernel before a plan relies on it, since kernels can fail or be wrong on some machines.

The kernel is compiled at the real lengths, on which its limits depend. On an attached device it
also runs a short problem with the same kind of mask, and with offsets in its keys and values.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.cudnn import deviceless_options
from jaxckpt.rewrites.tiling.fused.call import CorrectedKernel, uncentred
from jaxckpt.rewrites.tiling.fused.problem import BatchMask, FusedKernel, Operands, Problem
from jaxckpt.rewrites.tiling.fused.seen import as_array, with_blind
from jaxckpt.rewrites.tiling.masks.bands import Band
from jaxckpt.types import PyTree, Value

_BATCH, _LENGTH = 2, 768
# The offset of the keys and values, in standard deviations.
_OFFSET = 2.0
# A kernel's error may be this many times that of plain attention in the same type.
_TOLERANCE = 3.0


def trial_failure(kernel: FusedKernel, problem: Problem, attached: bool) -> str:
    """Returns how a kernel differs from plain attention, as words to follow its name, or "".

    A driver or a compiler may raise any error.
    """
    sharding = jax.sharding.make_single_device_sharding(kernel.device)
    options: dict[str, Any] = {}
    if kernel.device.platform == "gpu":
        options = {"xla_gpu_autotune_level": 0} | ({} if attached else deviceless_options())

    def abstract(x: Value) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def compiled(call: CorrectedKernel, args: PyTree) -> jax.stages.Compiled:
        traced = jax.jit(functools.partial(_by_kernel, call)).trace(*jax.tree.map(abstract, args))
        with jax.default_device(kernel.device):  # Mosaic GPU reads its architecture from that.
            return traced.lower().compile(options)

    real, forms = problem._replace(batch=min(problem.batch, _BATCH)), list[Problem]()

    def first_case() -> PyTree:  # It is only traced, as the real lengths may not fit in memory.
        args = next(_cases(kernel, real))
        forms.extend(form for _, form in kernel.variants(real, args[1]))
        return args

    args = jax.eval_shape(first_case)
    for form in forms:
        compiled(CorrectedKernel(kernel, form), args)
    if not attached:
        return ""
    short, kernel = _shortened(problem), kernel.for_trial(problem)
    for args in _cases(kernel, short):
        args = jax.device_put(args, sharding)
        fit = next((form for fits, form in kernel.variants(short, args[1]) if fits), None)
        if fit and not _agrees(short, compiled(CorrectedKernel(kernel, fit), args)(*args), args):
            return "gave another result than plain attention"
    return ""


def _shortened(problem: Problem) -> Problem:
    """Returns the same kind of problem on a few blocks. Lengths keep their remainder."""
    queries, keys = (min(n, _LENGTH + n % 128) for n in (problem.queries, problem.keys))
    short = problem._replace(batch=_BATCH, queries=queries, keys=keys)
    if problem.queries == problem.keys == queries or problem.band == Band():
        return short
    farthest = max(abs(bound or 0) for bound in problem.band)
    # A short window stays short, so that the trial also runs a backward pass in pieces.
    reach = keys // 8 if problem.keys > 8 * farthest else keys // 2
    low, high = (None if n is None else int(np.clip(n, -reach, reach)) for n in problem.band)
    low = None if low is None else min(low, keys - queries, 0)
    return short._replace(band=Band(low, None if high is None else max(high, 0)))


def _cases(kernel: FusedKernel, problem: Problem) -> Iterator[tuple[Operands, BatchMask, Value]]:
    """Yields operands, a mask and a cotangent, for each form that the problem's mask may take."""
    streams = iter(jax.random.split(jax.random.key(0), 7))

    def normal(shape: tuple[int, ...], offset: float = 0.0) -> Value:
        drawn = jax.random.normal(next(streams), shape)
        return drawn + offset * jax.random.normal(next(streams), shape[-1:]) if offset else drawn

    q, k, v, cotangent = map(normal, problem.shapes, (0.0, _OFFSET, _OFFSET, 0.0))
    q /= problem.scale * np.sqrt(problem.depth)  # So that no row's softmax is flat or one-hot.
    x = Operands(*(array.astype(problem.dtype) for array in (q, k, v)))
    if problem.bias:
        x = x._replace(bias=normal(problem.bias_shape).astype(problem.bias.dtype))
    like = jnp.zeros((problem.batch, problem.queries), np.int32)
    for is_two_sided in (False, True) if problem.padding or problem.pairs else (False,):
        seen = _mask(problem, like, is_two_sided)
        if problem.pairs and kernel.is_dense(problem):
            runs = BatchMask(start=seen.start, end=seen.end)
            seen = BatchMask(seen.keys, dense=as_array(runs, Band(), problem.queries, problem.keys))
        if problem.padding or problem.pairs:
            seen = with_blind(seen, problem.band, like, problem.keys)
        yield x, seen, cotangent.astype(problem.dtype)


def _mask(problem: Problem, like: Value, is_two_sided: bool) -> BatchMask:
    """Makes a mask of causal documents that are padded on the right.

    With `is_two_sided`, they are padded at both ends, and a query sees all keys of its document.
    """
    keys, seen = problem.keys, BatchMask()
    rows = jnp.arange(1, problem.batch + 1, dtype=np.int32)[:, None]
    if problem.padding:
        places = jnp.arange(keys)
        first = rows * (keys // 7) if is_two_sided else 0
        seen = seen._replace(keys=(places >= first) & (places < keys - rows * (keys // 5)))
    if problem.pairs:
        places = like + jnp.arange(problem.queries, dtype=np.int32) * keys // problem.queries
        length = keys // (rows + 2) + 1
        start = places // length * length
        end = jnp.minimum(start + length, keys) if is_two_sided else places + 1
        seen = seen._replace(start=start, end=end)
    return seen


def _by_kernel(
    call: CorrectedKernel, x: Operands, seen: BatchMask, cotangent: Value
) -> list[Value]:
    result, centre, _ = saved = call.forward(x, seen)
    return [uncentred(result, centre), *jax.tree.leaves(call.backward(x, seen, saved, cotangent))]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _plain(
    problem: Problem, dtype: Any, x: Operands, seen: BatchMask, cotangent: Value
) -> list[Value]:
    """Runs attention as people write it, with its weights and their gradient rounded to `dtype`."""
    mask = as_array(seen, problem.band, problem.queries, problem.keys)[:, None]

    def attend(x: Operands) -> Value:
        k, v = (jnp.repeat(array, problem.groups, axis=2) for array in (x.k, x.v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", x.q, k, precision="highest").astype(np.float32)
        scores = scores * problem.scale + (0 if x.bias is None else x.bias)
        if problem.cap:
            scores = problem.cap * jnp.tanh(scores / problem.cap)
        weights = jax.nn.softmax(jnp.where(mask, scores, -1e30)).astype(dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")

    result, pullback = jax.vjp(attend, jax.tree.map(lambda array: array.astype(dtype), x))
    return [result, *jax.tree.leaves(pullback(cotangent.astype(dtype)))]


def _agrees(problem: Problem, results: list[Value], args: PyTree) -> bool:
    """Returns whether a kernel's result and gradients are about as exact as plain attention's."""
    # A TPU multiplies in bfloat16 even for float32.
    half = problem.dtype if problem.dtype.itemsize == 2 else np.dtype(jnp.bfloat16)
    exact, rounded = (_plain(problem, dtype, *args) for dtype in (np.dtype(np.float32), half))
    for arrays in zip(results, rounded, exact, strict=True):
        theirs, plain, true = (np.asarray(x, np.float64) for x in arrays)
        if not np.linalg.norm(theirs - true) <= _TOLERANCE * np.linalg.norm(plain - true):
            return False
    return True
