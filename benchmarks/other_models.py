"""Seven models that are no dense transformers, each as a user and as a specialist would write it.

Every function takes `by_hand` and `small`, and returns a `Workload`. At the small size, which a CPU
can run, both forms give the same gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

Array = jax.Array
Shapes = dict[str, jax.ShapeDtypeStruct]
# Integers in a made-up batch are below this, which is the small graph's number of nodes.
SMALL_GRAPH = 256


class Workload(NamedTuple):
    """A loss of the weights and a batch, with the shapes of both."""

    loss: Callable[[Any, Any], Array]
    weights: Shapes
    batch: Any


def _shaped(**shapes: tuple[int, ...]) -> Shapes:
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def _dtype(small: bool) -> Any:
    return jnp.float32 if small else jnp.bfloat16


def _remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpoints the body of a loop, which needs no barrier."""
    return jax.checkpoint(fn, prevent_cse=False)


def _rms_norm(x: Array) -> Array:
    squares = jnp.square(x.astype(jnp.float32))
    return (x * lax.rsqrt(squares.mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _mean_square(x: Array) -> Array:
    return jnp.square(x.astype(jnp.float32)).mean()


def _chunks(x: Array, size: int) -> Array:
    return x.reshape(len(x) // size, size, *x.shape[1:])


def _by_chunks(fn: Callable[[Array], Array], x: Array, size: int) -> Array:
    """Applies `fn`, which keeps the shape, to `size` rows at a time, and recomputes each chunk."""
    return lax.map(_remat(fn), _chunks(x, size)).reshape(x.shape)


def _layers(layer: Callable[[Array, Any], Array], x: Array, weights: Any, by_hand: bool) -> Array:
    """Scans over stacked weights in the type of `x`. A specialist checkpoints each layer."""

    def body(x: Array, own: dict[str, Array]) -> tuple[Array, None]:
        return layer(x, {name: w.astype(x.dtype) for name, w in own.items()}), None

    return lax.scan(_remat(body) if by_hand else body, x, weights)[0]


def rollout(by_hand: bool, small: bool) -> Workload:
    """A simulator with a learned term, through thousands of steps. Checkpoints are nested."""
    side, root = (32, 16) if small else (512, 64)

    def loss(w: Any, field: Array) -> Array:
        def advance(u: Array, _: None) -> tuple[Array, Array]:
            around = sum(jnp.roll(u, shift, axis) for axis in (0, 1) for shift in (-1, 1))
            u += 0.1 * (around - 4 * u) + 0.01 * jnp.tanh(u @ w["up"]) @ w["down"]
            return u, _mean_square(u)

        def several(u: Array, _: None) -> tuple[Array, Array]:
            return lax.scan(_remat(advance), u, length=root)

        body, length = (_remat(several), root) if by_hand else (advance, root**2)
        return lax.scan(body, field, length=length)[1].mean()

    field = jax.ShapeDtypeStruct((side, side, 16), jnp.float32)
    return Workload(loss, _shaped(up=(16, 32), down=(32, 16)), field)


def state_space(by_hand: bool, small: bool) -> Workload:
    """Selective state-space layers. A specialist carries the state from chunk to chunk."""
    depth, length, width, chunk = (2, 1024, 32, 64) if small else (24, 65536, 2048, 512)

    def compose(first: Any, second: Any) -> tuple[Array, Array]:
        return first[0] * second[0], second[0] * first[1] + second[1]

    def layer(x: Array, w: Any) -> Array:
        def recur(start: Array | None, u: Array) -> tuple[Array, Array]:
            rate = jax.nn.softplus(u @ w["rate"]).astype(jnp.float32)[:, :, None]
            inflow = rate * u[:, :, None] * (u @ w["write"])[:, None, :]
            kept, states = lax.associative_scan(
                compose, (jnp.exp(-rate * jnp.exp(w["decay"])), inflow)
            )
            if start is not None:
                states += kept * start
            return states[-1], jnp.einsum("tws,ts->tw", states, u @ w["read"]).astype(x.dtype)

        u = jax.nn.silu(_rms_norm(x) @ w["enter"])
        if by_hand:
            y = lax.scan(_remat(recur), jnp.zeros((width, 16)), _chunks(u, chunk))[1]
        else:
            y = recur(None, u)[1]
        return x + y.reshape(x.shape) @ w["leave"]

    def loss(w: Any, x: Array) -> Array:
        return (_rms_norm(_layers(layer, x, w, by_hand)) - x).astype(jnp.float32).var()

    square, thin = (depth, width, width), (depth, width, 16)
    weights = _shaped(enter=square, rate=square, leave=square, decay=thin, write=thin, read=thin)
    return Workload(loss, weights, jax.ShapeDtypeStruct((length, width), _dtype(small)))


def graph_network(by_hand: bool, small: bool) -> Workload:
    """Message passing. A specialist adds up the messages of a chunk of edges at a time."""
    depth, nodes, width = (2, SMALL_GRAPH, 32) if small else (8, 2**18, 512)
    edges, chunk = (8192, 512) if small else (2**23, 2**16)

    def loss(w: Any, graph: Any) -> Array:
        def layer(x: Array, w: Any) -> Array:
            def received(pairs: Array) -> Array:
                both = jnp.concatenate([x[pairs[:, 0]], x[pairs[:, 1]]], axis=1)
                messages = jax.nn.silu(both @ w["pair"]) @ w["send"]
                return jax.ops.segment_sum(messages.astype(jnp.float32), pairs[:, 1], nodes)

            def add(total: Array, pairs: Array) -> tuple[Array, None]:
                return total + _remat(received)(pairs), None

            if by_hand:
                total = lax.scan(add, jnp.zeros(x.shape), _chunks(graph["edges"], chunk))[0]
            else:
                total = received(graph["edges"])
            return x + _rms_norm(total).astype(x.dtype) @ w["update"]

        return _mean_square(_layers(layer, graph["nodes"], w, by_hand))

    square = depth, width, width
    graph = {
        "nodes": jax.ShapeDtypeStruct((nodes, width), _dtype(small)),
        "edges": jax.ShapeDtypeStruct((edges, 2), jnp.int32),
    }
    return Workload(
        loss, _shaped(pair=(depth, 2 * width, width), send=square, update=square), graph
    )


def volume(by_hand: bool, small: bool) -> Workload:
    """Four convolutions over one 3-D image. A specialist cuts slabs with a halo of four."""
    side, channels, thickness = (32, 16, 4) if small else (512, 64, 16)
    halo = 4

    def convolved(x: Array, kernel: Array, first_padding: int) -> Array:
        padding, names = [(first_padding,) * 2, (1, 1), (1, 1)], ("NXYZC", "XYZIO", "NXYZC")
        y = lax.conv_general_dilated(
            x[None], kernel.astype(x.dtype), (1,) * 3, padding, None, None, names
        )
        return jax.nn.gelu(y[0])

    def loss(w: Any, image: Array) -> Array:
        kernels = [w["enter"], *w["between"], w["leave"]]
        if not by_hand:
            x = image
            for kernel in kernels:
                x = convolved(x, kernel, 1)
            return _mean_square(x.astype(jnp.float32) - image)
        padded = jnp.pad(image, [(halo, halo)] + [(0, 0)] * 3)

        def of_slab(start: Array) -> Array:
            x = given = lax.dynamic_slice_in_dim(padded, start, thickness + 2 * halo)
            for done, kernel in enumerate(kernels, 1):
                x = convolved(x, kernel, 0)
                places = start - (halo - done) + jnp.arange(len(x))
                x = jnp.where(((places >= 0) & (places < side)).reshape(-1, 1, 1, 1), x, 0)
            return _mean_square(x.astype(jnp.float32) - given[halo:-halo])

        return lax.map(_remat(of_slab), jnp.arange(0, side, thickness)).mean()

    cube = 3, 3, 3
    weights = _shaped(
        enter=(*cube, 1, channels),
        between=(2, *cube, channels, channels),
        leave=(*cube, channels, 1),
    )
    return Workload(loss, weights, jax.ShapeDtypeStruct((side, side, side, 1), _dtype(small)))


def experts(by_hand: bool, small: bool) -> Workload:
    """A dropless mixture of experts. A specialist routes a chunk of the tokens at a time."""
    depth, tokens, width, hidden = (2, 2048, 32, 64) if small else (8, 131072, 2048, 768)
    count, picks, chunk = (4, 2, 128) if small else (32, 8, 4096)

    def layer(x: Array, w: Any) -> Array:
        def mixed(x: Array) -> Array:
            shares, picked = lax.top_k(jax.nn.softmax(x @ w["router"]), picks)
            by_expert = jnp.argsort(picked.reshape(-1))
            loads = jnp.bincount(picked.reshape(-1), length=count).astype(jnp.int32)
            inner = jax.nn.silu(lax.ragged_dot(x[by_expert // picks], w["up"], loads))
            answers = lax.ragged_dot(inner, w["down"], loads)[jnp.argsort(by_expert)]
            return jnp.einsum("tpw,tp->tw", answers.reshape(-1, picks, width), shares)

        return x + (_by_chunks(mixed, _rms_norm(x), chunk) if by_hand else mixed(_rms_norm(x)))

    weights = _shaped(
        router=(depth, width, count),
        up=(depth, count, width, hidden),
        down=(depth, count, hidden, width),
    )
    batch = jax.ShapeDtypeStruct((tokens, width), _dtype(small))
    return Workload(lambda w, x: _mean_square(_layers(layer, x, w, by_hand)), weights, batch)


def pairs(by_hand: bool, small: bool) -> Workload:
    """Attention along each axis of a pair tensor. A specialist takes some rows at a time."""
    depth, side, width, chunk = (2, 64, 16, 4) if small else (8, 1536, 128, 16)

    def layer(z: Array, w: Any) -> Array:
        bias = jnp.moveaxis(_rms_norm(z) @ w["bias"], 2, 0)

        def attended(rows: Array) -> Array:
            heads = (_rms_norm(rows) @ w["heads"]).reshape(len(rows), side, 4, -1)
            q, k, v = jnp.split(heads, 3, axis=3)
            scores = (jnp.einsum("rqhd,rkhd->rhqk", q, k) + bias).astype(jnp.float32)
            mix = jnp.einsum("rhqk,rkhd->rqhd", jax.nn.softmax(scores).astype(z.dtype), v)
            return mix.reshape(rows.shape) @ w["leave"]

        return jnp.swapaxes(z + (_by_chunks(attended, z, chunk) if by_hand else attended(z)), 0, 1)

    weights = _shaped(
        bias=(depth, width, 4), heads=(depth, width, 3 * width), leave=(depth, width, width)
    )
    batch = jax.ShapeDtypeStruct((side, side, width), _dtype(small))
    return Workload(lambda w, z: _mean_square(_layers(layer, z, w, by_hand)), weights, batch)


def two_towers(by_hand: bool, small: bool) -> Workload:
    """A symmetric contrastive loss. A specialist goes over the similarities once for each side."""
    rows, width, chunk = (1024, 16, 64) if small else (2**17, 1024, 2048)

    def loss(w: Any, batch: Any) -> Array:
        left, right = (_rms_norm(batch[side] @ w[side]) / width**0.25 for side in ("left", "right"))
        if not by_hand:
            scores, entropy = left @ right.T, optax.softmax_cross_entropy_with_integer_labels
            return sum(entropy(x, jnp.arange(rows)) for x in (scores, scores.T)).mean()

        def log_sums(own: Array, others: Array) -> Array:
            each = _remat(lambda some: jax.nn.logsumexp(some @ others.T, axis=1))
            return lax.map(each, _chunks(own, chunk)).mean()

        return log_sums(left, right) + log_sums(right, left) - 2 * jnp.sum(left * right, 1).mean()

    square, tall = (width, width), (rows, width)
    return Workload(loss, _shaped(left=square, right=square), _shaped(left=tall, right=tall))


WORKLOADS = {
    fn.__name__: fn
    for fn in (rollout, state_space, pairs, graph_network, experts, volume, two_towers)
}
