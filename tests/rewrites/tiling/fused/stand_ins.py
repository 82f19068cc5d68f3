"""The kernels in forms that a CPU can run, and ways to tell which branch of a step has run."""

import contextlib
import functools
import importlib.util

import jax
import jax.numpy as jnp
import pytest

from jaxckpt.rewrites.tiling.blocks import Blocks
from jaxckpt.rewrites.tiling.fused import fused
from jaxckpt.rewrites.tiling.fused.call import CorrectedKernel
from jaxckpt.rewrites.tiling.fused.cudnn import Cudnn
from jaxckpt.rewrites.tiling.fused.splash import Splash
from jaxckpt.rewrites.tiling.fused.tokamax import Tokamax

needs_tokamax = pytest.mark.skipif(
    importlib.util.find_spec("tokamax") is None, reason="Tokamax needs Python 3.12"
)


def like_cudnn(q, k, v, bias, mask, *, implementation, **options):
    """Does what cuDNN documents, and gives NaN wherever it promises nothing.

    Like cuDNN, it takes the backward pass from its rounded result and the log-sum-exp.
    """
    assert implementation == "cudnn" and len(q) < 2**16
    assert q.shape[1] % 2 == k.shape[1] % 2 == 0
    assert all(x is None or x.shape[2:] == (q.shape[1], k.shape[1]) for x in (bias, mask))
    assert bias is mask is None or not options["local_window_size"]
    rows, columns = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    lengths = [
        jnp.full(len(q), x.shape[1]) if options[name] is None else options[name]
        for name, x in (("query_seq_lengths", q), ("key_value_seq_lengths", k))
    ]
    real_queries, real_keys = (
        jnp.arange(x.shape[1]) < n[:, None] for x, n in zip((q, k), lengths, strict=True)
    )
    shown = real_keys[:, None, None] & (True if mask is None else mask) & (rows >= 0)
    shown &= (rows >= columns) | (not options["is_causal"])
    if options["local_window_size"]:
        assert options["is_causal"] and options["local_window_size"][1] == 0
        shown &= rows - columns <= options["local_window_size"][0]
    masks = shown | ~real_queries[:, None, :, None], real_queries, real_keys
    q, k, v = map(jax.lax.optimization_barrier, (q, k, v))  # XLA would skip their rounding.
    return _flash(options["scale"], q, k, v, bias, masks)


def _scores(scale, q, k, bias, shown):
    k = jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q.astype(float), k.astype(float))
    return jnp.where(shown, scores if bias is None else scores + bias, -jnp.inf)


def _mixed(weights, v):
    v = jnp.repeat(v, weights.shape[1] // v.shape[2], axis=2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def _forward(scale, q, k, v, bias, masks):
    scores = _scores(scale, q, k, bias, masks[0])
    norms = jax.nn.logsumexp(scores, axis=-1)
    result = _mixed(jnp.exp(scores - norms[..., None]), v.astype(float)).astype(q.dtype)
    result = jnp.where(masks[1][:, :, None, None], result, jnp.nan)
    return result, (q, k, v, bias, masks, result, norms)


def _gradients(to_scores, weights, v, result, seed):
    seed, result = seed.astype(float), result.astype(float)
    of_weights, dv = jax.vjp(_mixed, weights, v.astype(float))[1](seed)
    of_scores = weights * (of_weights - (seed * result).sum(-1).swapaxes(1, 2)[..., None])
    return *to_scores(of_scores.astype(v.dtype).astype(float)), dv.astype(v.dtype)


def _backward(scale, saved, seed):
    q, k, v, bias, (shown, real_queries, real_keys), result, norms = saved
    real_queries, real_keys = real_queries[:, :, None, None], real_keys[:, :, None, None]
    seed, result = (jnp.where(real_queries, x, 0) for x in (seed, result))
    scores, to_scores = jax.vjp(lambda *x: _scores(scale, *x, shown), q, k, bias)
    weights = jnp.exp(scores - norms[..., None])
    dq, dk, dbias, dv = _gradients(to_scores, weights, v, result, seed)
    dk, dv = (jnp.where(real_keys, x, jnp.nan).astype(q.dtype) for x in (dk, dv))
    return jnp.where(real_queries, dq, jnp.nan), dk, dv, dbias, None


_flash = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0,))
_flash.defvjp(_forward, _backward)


class TokamaxOnCpu(Tokamax):
    """Runs Tokamax's XLA form. That form's own backward pass would ignore what it is handed."""

    @contextlib.contextmanager
    def _operation(self):
        from tokamax._src.ops.attention import base

        yield base.DotProductAttention(vjp=_like_mosaic), base.Mask


def _like_mosaic(stats, result, seed, q, k, v, *, bias, mask, logits_soft_cap, **options):
    """Takes the gradients from the result and each row's maximum and sum, as the GPU kernels do."""
    shown = mask.as_array(q.shape[1], k.shape[1])

    def to_scores(q, k, bias):
        scores = _scores(options["logits_scale"], q, k, bias, True)
        return logits_soft_cap * jnp.tanh(scores / logits_soft_cap) if logits_soft_cap else scores

    scores, pullback = jax.vjp(to_scores, q, k, bias)
    weights = jnp.exp(scores - stats[0][..., None]) / stats[1][..., None]
    weights = weights if shown is None else jnp.where(shown, weights, 0)
    dq, dk, dbias, dv = _gradients(pullback, weights, v, result, seed)
    return {"q": dq, "k": dk, "v": dv, "bias": dbias}


@functools.cache
def kernels():
    device = jax.devices()[0]
    found = {"cudnn": Cudnn(device, like_cudnn), "splash": Splash(device, interpret=True)}
    return found | {"tokamax": TokamaxOnCpu(device)}


def without_blocks(monkeypatch):
    """Makes a step give NaN if it falls back to the blocks."""

    class Spoiled(Blocks):
        def forward(self, args):
            result, *others = super().forward(args)
            return [result * jnp.nan, *others]

    monkeypatch.setattr(fused, "Blocks", Spoiled)


def without_kernel(monkeypatch):
    """Makes a step give NaN if it runs the kernel."""

    class Spoiled(CorrectedKernel):
        def forward(self, x, seen):
            return super().forward(x._replace(v=x.v * jnp.nan), seen)

    monkeypatch.setattr(fused, "CorrectedKernel", Spoiled)
