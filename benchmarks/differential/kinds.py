"""Draws a small model that is no transformer, and compares it at its least budget with `jax.jit`.

Each kind has its own awkward cases: repeated and out-of-range indices, empty segments, ties,
lengths that no tile divides, and any stride, dilation and padding.
"""

import dataclasses
import json
import random
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from benchmarks.differential import compare

Array = jax.Array
# Takes the weights and the batch to the loss, and to an array from which the step takes a metric.
Loss = Callable[[Any, Any], tuple[Array, Array]]
Model = tuple[Loss, Any, Any]
CHOICES: dict[str, list[Any]] = {
    "kind": ["graph", "experts", "volume", "sets", "recurrence"],
    "stack": ["one", "scan", "checkpoint"],
    "dropout": [0, 0, 0.1],
    "pooling": ["sum", "mean", "max", "softmax"],
    "routing": ["argsort", "scatter", "add", "capacity", "masked", "spare"],
    "stride": [1, 1, 2],
    "dilation": [1, 1, 2],
    "padding": ["SAME", "VALID", "CIRCULAR", "CAUSAL"],
    "norm": ["none", "none", "group", "layer"],
    "resample": ["none", "max", "mean", "transposed"],
    "pairing": ["contrastive", "nearest", "kernel"],
    "reverse": [False, True],
    "picks": [1, 2],
}


@dataclasses.dataclass(frozen=True)
class Drawn:
    """A model with one of each of the `CHOICES`, of which its kind reads a few."""

    seed: int
    chosen: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        return self.chosen[name]

    def normal(self, **shapes: tuple[int, ...]) -> dict[str, Array]:
        rng = np.random.default_rng([self.seed, *map(ord, "".join(shapes))])
        return {name: jnp.asarray(rng.normal(size=x), "f") for name, x in shapes.items()}

    def weights(self, **shapes: tuple[int, ...]) -> dict[str, Array]:
        """Returns the weights of two stacked layers."""
        drawn = self.normal(**{name: (2, *shape) for name, shape in shapes.items()})
        return {name: x / np.sqrt(x.shape[-2]) for name, x in drawn.items()}

    def layers(self, layer: Callable[[Array, Any], Array], x: Array, w: Any) -> Array:
        if self.stack == "scan":
            return jax.lax.scan(lambda x, own: (layer(x, own), None), x, w)[0]
        layer = jax.checkpoint(layer) if self.stack == "checkpoint" else layer
        return layer(x, jax.tree.map(lambda a: a.mean(0), w))

    def dropped(self, x: Array) -> Array:
        keep = jax.random.bernoulli(jax.random.key(self.seed), 1.0 - self.dropout, x.shape)
        return x * keep if self.dropout else x


def step_of(seed: int, **fixed: Any) -> Drawn:
    draw = random.Random(seed)
    chosen = {name: draw.choice(options) for name, options in CHOICES.items()}
    kinds = CHOICES["kind"]
    return Drawn(seed, chosen | {"kind": kinds[seed % len(kinds)]} | fixed)


def graph(x: Drawn) -> Model:
    rng, nodes, edges = np.random.default_rng(x.seed), 61, 4099
    # Edges repeat, the last nodes receive none, and some are padding that points past the end.
    senders, receivers = rng.integers(0, nodes, edges), rng.integers(0, nodes - 5, edges)
    receivers[::17] = nodes

    def loss(w: Any, batch: Any) -> tuple[Array, Array]:
        h, senders, receivers = batch

        def layer(h: Array, w: Any) -> Array:
            sent = x.dropped(jnp.tanh(h[senders] @ w["from"] + h[receivers] @ w["to"]))
            total = lambda y: jax.ops.segment_sum(y, receivers, nodes)  # noqa: E731
            if x.pooling == "max":
                pooled = jnp.maximum(jax.ops.segment_max(sent, receivers, nodes), -1)
            elif x.pooling == "softmax":
                peaks = jnp.maximum(jax.ops.segment_max(sent, receivers, nodes), -1)
                terms = jnp.exp(sent - peaks[receivers])
                pooled = total(sent * terms / (total(terms)[receivers] + 1e-3))
            else:
                count = jnp.maximum(total(jnp.ones((edges, 1))), 1) if x.pooling == "mean" else 70
                pooled = total(sent) / count
            return h + pooled @ w["out"]

        h = x.layers(layer, h, w)
        return jnp.mean(h**2), h

    shapes = {"from": (16, 64), "to": (16, 64), "out": (64, 16)}
    return loss, x.weights(**shapes), (x.normal(h=(nodes, 16))["h"], senders, receivers)


def experts(x: Drawn) -> Model:
    tokens, count, picks = 1030, 4, x.picks
    capacity = 300 * picks + 1

    def through_slots(rows: Array, flat: Array, w: Any) -> Array:
        """Drops rows by an index out of range, by a mask on a shared slot, or to a spare slot."""
        hot, empty = jax.nn.one_hot(flat, count, dtype=int), jnp.zeros((count, capacity, 16))
        places = jnp.cumsum(hot, 0)[jnp.arange(len(flat)), flat] - 1
        kept = places < capacity

        def applied(held: Array) -> Array:
            return x.dropped(jax.nn.gelu(held @ w["up"])) @ w["down"]

        if x.routing == "capacity":
            out = applied(empty.at[flat, places].set(rows, mode="drop"))
            return out.at[flat, places].get(mode="fill", fill_value=0)
        if x.routing == "masked":
            held = empty.at[flat, jnp.minimum(places, capacity - 1)].add(rows * kept[:, None])
            return jnp.where(kept[:, None], applied(held)[flat, places], 0)
        slots = jnp.where(kept, flat * capacity + places, count * capacity)
        held = jnp.zeros((count * capacity + 1, 16)).at[slots].set(rows)[:-1]
        return jnp.pad(applied(held.reshape(empty.shape)).reshape(-1, 16), ((0, 1), (0, 0)))[slots]

    def layer(h: Array, w: Any) -> Array:
        # The last expert is seldom chosen.
        shares, picked = jax.lax.top_k(jax.nn.softmax(h @ w["router"] - jnp.arange(count)), picks)
        flat = picked.reshape(-1)
        if x.routing in ("capacity", "masked", "spare"):
            back = through_slots(jnp.repeat(h, picks, 0), flat, w)
        else:
            order, loads = jnp.argsort(flat), jnp.bincount(flat, length=count)
            inner = x.dropped(jax.nn.gelu(jax.lax.ragged_dot(h[order // picks], w["up"], loads)))
            out = jax.lax.ragged_dot(inner, w["down"], loads)
            if x.routing == "add":
                return h.at[order // picks].add(out * shares.reshape(-1, 1)[order])
            is_sorted = x.routing == "argsort"
            back = out[jnp.argsort(order)] if is_sorted else jnp.zeros_like(out).at[order].set(out)
        return h + (back.reshape(tokens, picks, -1) * shares[..., None]).sum(1)

    def loss(w: Any, h: Array) -> tuple[Array, Array]:
        h = x.layers(layer, h, w)
        return jnp.mean(h**2), h

    weights = x.weights(router=(16, count), up=(count, 16, 128), down=(count, 128, 16))
    return loss, weights, x.normal(h=(tokens, 16))["h"]


def volume(x: Drawn) -> Model:
    class Net(nn.Module):
        @nn.compact
        def __call__(self, image: Array) -> Array:
            padding = [(2 * x.dilation, 0), (1, 1)] if x.padding == "CAUSAL" else x.padding
            h = nn.relu(nn.Conv(16, (3, 3), x.stride, padding, kernel_dilation=x.dilation)(image))
            h = {"group": nn.GroupNorm(2), "layer": nn.LayerNorm()}.get(x.norm, lambda h: h)(h)
            h = x.dropped(h + nn.gelu(nn.Conv(16, (4, 3))(h)))
            if x.resample == "transposed":
                h = nn.ConvTranspose(4, (3, 3), (2, 2))(h)
            elif x.resample != "none":
                h = (nn.max_pool if x.resample == "max" else nn.avg_pool)(h, (3, 3), (2, 2), "SAME")
            return nn.Conv(1, (3, 3))(h)

    def loss(w: Any, image: Array) -> tuple[Array, Array]:
        out = Net().apply(w, image)
        return jnp.mean((out - 1) ** 2), out

    image = x.normal(image=(1, 203 * x.stride, 45 * x.stride, 1))["image"]
    return loss, Net().init(jax.random.key(x.seed), image), image


def sets(x: Drawn) -> Model:
    def loss(w: Any, batch: Any) -> tuple[Array, Array]:
        a, b = (x.layers(lambda h, w: jnp.tanh(h @ w["map"]), h, w) for h in batch)
        if x.pairing == "contrastive":
            scores, labels = x.dropped(3 * a @ b.T), jnp.arange(len(a))
            entropy = optax.softmax_cross_entropy_with_integer_labels
            return (entropy(scores, labels) + entropy(scores.T, labels)).mean(), scores
        gaps = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T
        if x.pairing == "nearest":
            return gaps.min(0).mean() + gaps.min(1).mean(), gaps
        near = jnp.exp(-gaps / 4)
        return jnp.log(near.sum(0)).mean() * near.sum(1).var() + jnp.diagonal(near).mean(), near

    a, b = x.normal(a=(523, 8), b=(523, 8)).values()
    return loss, x.weights(map=(8, 8)), (a, b)


def recurrence(x: Drawn) -> Model:
    def layer(h: Array, w: Any) -> Array:
        rate = jax.nn.softplus(h @ w["rate"])[:, :, None]
        inflow = x.dropped(rate * h[:, :, None] * (h @ w["write"])[:, None])

        def step(state: Array, given: Any) -> tuple[Array, Array]:
            state = given[0] * state + given[1]
            return state, state.mean(1)

        wide = jnp.exp(-rate * jnp.abs(w["decay"])), inflow
        return h + jax.lax.scan(step, jnp.zeros((16, 24)), wide, reverse=x.reverse)[1] / 9

    def loss(w: Any, h: Array) -> tuple[Array, Array]:
        h = x.layers(layer, h, w)
        return jnp.mean(h**2), h

    return (
        loss,
        x.weights(rate=(16, 16), write=(16, 24), decay=(16, 24)),
        x.normal(h=(211, 16))["h"],
    )


_KINDS = {fn.__name__: fn for fn in (graph, experts, volume, sets, recurrence)}


def outcome_of(drawn: Drawn) -> compare.Outcome:
    loss, w, batch = _KINDS[drawn.kind](drawn)

    def step_with(lib: Any) -> Callable[..., Any]:
        def step(w: Any, batch: Any) -> Any:
            (value, shown), grads = lib.value_and_grad(loss, has_aux=True)(w, batch)
            return value, grads, jnp.abs(shown).mean(-1)

        return step

    def results(step: Callable[..., Any]) -> compare.Results:
        value, grads, metric = jax.tree.map(np.asarray, step(w, batch))
        return compare.Results(value, jax.tree.leaves(grads), [metric])

    try:
        least = jaxckpt.jit(step_with(jaxckpt), memory=1).plan_for(w, batch).peak_bytes
    except jaxckpt.BudgetError as error:
        least = error.minimum_bytes
    ours = jaxckpt.jit(step_with(jaxckpt), memory=least)
    faults = list(compare.differences(results(ours), results(jax.jit(step_with(jax))), None))
    decided = {key for part in json.loads(ours.plan.to_json())["gradients"] for key in part}
    rewrites = {*compare.rewrites_in(ours.plan), *decided - {"batch", "remat", "tiles"}}
    return compare.Outcome(faults, {f"{drawn.kind}: {name}" for name in rewrites})
