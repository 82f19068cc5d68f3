"""Draws a training step from a seed: its batch, layers, head, reduction, order and optimizer."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, HEADS, IGNORED = 16, 2, -100
# Each choice is drawn alike from its list, so one that is listed twice is twice as likely.
CHOICES: dict[str, list[Any]] = {
    "door": ["jit", "jit", "make_train_step"],
    "devices": [1, 1, 1, 1, 2],
    "dtype": ["float32", "float32", "float32", "bfloat16"],
    "rows": [1, 2, 4, 6],
    "length": [136, 192],
    "offset": [0, 0, 3],
    "data": ["plain", "plain", "noise", "mixup", "callback"],
    "layer": ["attention", "attention", "mlp", "mlp", "both"],
    "stack": ["one", "one", "scan", "checkpoint"],
    "mask": ["none", "causal", "window", "padding", "causal padding", "packed"],
    "hiding": ["where -inf", "where min", "where min", "add -1e9", "zero after"],
    "dropout": [0, 0, 0.1],
    "rule": ["none", "none", "surrogate", "reversed", "clipped", "batch norm"],
    "head": ["cross-entropy", "cross-entropy", "z-loss", "squares", "contrastive"],
    "mean": ["all", "bool", "float", "where", "each row", "epsilon", "floored"],
    "guard": ["none", "none", "none", "finite", "root"],
    "aux": ["none", "metrics", "rows"],
    "order": ["first"] * 9 + ["forward over reverse", "reverse over reverse", *["penalty"] * 2],
    "optimizer": ["none", "momentum", "adamw", "clipped adamw"],
}
# Planning takes far longer than a step, so each plan runs on all of these paddings and fillers.
BATCHES = [(padding, 0.5) for padding in ("none", "right", "left", "empty row", "empty batch")]
BATCHES += [("right", np.nan), ("left", np.nan), ("empty row", np.nan)]
OPTIMIZERS = {
    "none": optax.sgd(1.0),
    "momentum": optax.sgd(0.5, 0.9),
    # With the usual epsilon, Adam would turn the rounding of a tiny gradient into a whole step.
    "adamw": optax.adamw(0.1, eps=0.1),
    "clipped adamw": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, eps=0.1)),
}


def _with_backward(rule: Callable[[jax.Array], jax.Array]) -> Any:
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (rule(g),))
    return fn


_surrogate = jax.custom_jvp(jnp.tanh)
_surrogate.defjvp(lambda xs, ts: (_surrogate(*xs), ts[0] / (1 + xs[0] ** 2)))
RULES = {
    "none": lambda h: h,
    "surrogate": _surrogate,
    "reversed": _with_backward(lambda g: -g / 2),
    "clipped": _with_backward(lambda g: 1e-4 * jnp.tanh(g * 1e4)),
    "batch norm": lambda h: h - h.mean((0, 1)),
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A training step, with one of each of the `CHOICES`."""

    seed: int
    chosen: dict[str, Any]

    @classmethod
    def of(cls, seed: int, **fixed: Any) -> "Step":
        draw = random.Random(seed)
        chosen = {name: draw.choice(options) for name, options in CHOICES.items()} | fixed
        if chosen["rows"] % chosen["devices"] or chosen["data"] == "callback":
            chosen["devices"] = 1
        if chosen["door"] == "make_train_step" and "over" in chosen["order"]:
            chosen["order"] = "first"  # That step takes its one gradient itself.
        if chosen["order"] == "forward over reverse" and chosen["rule"] in ("reversed", "clipped"):
            chosen["rule"] = "surrogate"  # JAX has no forward mode for these.
        return cls(seed, chosen)

    def __getattr__(self, name: str) -> Any:
        return self.chosen[name]

    def weights(self) -> dict[str, Any]:
        """Returns float32 weights that half precision holds exactly."""
        rng = np.random.default_rng(self.seed)
        shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) if self.layer != "mlp" else {}
        shapes |= {"up": (WIDTH, 256), "down": (256, WIDTH)} if self.layer != "attention" else {}
        depth = (3,) * (self.stack == "scan")

        def normal(*shape: int) -> np.ndarray:
            x = rng.normal(size=shape) / np.sqrt(shape[-2])
            return x.astype(jnp.bfloat16).astype(np.float32)

        layers = {name: normal(*depth, *shape) for name, shape in shapes.items()}
        return {"in": normal(WIDTH, WIDTH), "layers": layers, "out": normal(WIDTH, 500)}

    def key(self, number: int) -> jax.Array:
        """Returns the key that `make_train_step` would give the step with this number."""
        return jax.random.fold_in(jax.random.key(self.seed), number)

    def batch(self, padding: str, filler: float) -> dict[str, Any]:
        """Returns a batch whose padded tokens have the `filler` for their features."""
        rng, shape = np.random.default_rng(self.seed + 1), (self.rows, self.length)
        counts = rng.integers(9, self.length, self.rows)
        counts[:] = {"none": self.length, "empty batch": 0}.get(padding, counts)
        counts[-1] *= padding != "empty row"
        real = np.arange(self.length) < counts[:, None]
        real = real[:, ::-1] if padding == "left" else real
        x = rng.normal(size=(*shape, WIDTH)).astype(jnp.bfloat16).astype(np.float32)
        x[~real] = filler
        labels = np.where(real, rng.integers(500, size=shape), IGNORED).astype(np.int32)
        documents = np.cumsum(rng.random(shape) < 0.02, axis=1).astype(np.int32)
        return {"x": x, "labels": labels, "documents": documents}

    def loss(self, w: Any, batch: Any, key: jax.Array, dtype: str, grad: Any) -> tuple[Any, Any]:
        """Returns the loss and its aux. `grad` takes the inner gradient of a penalty."""
        if self.order != "penalty":
            return self._loss(w, batch, key, dtype)
        inner, aux = grad(lambda w: self._loss(w, batch, key, dtype), has_aux=True)(w)
        return sum(jnp.sum(g**2) for g in jax.tree.leaves(inner)), aux

    def _loss(self, w: Any, batch: Any, key: jax.Array, dtype: str) -> tuple[Any, Any]:
        w, real = jax.tree.map(lambda x: x.astype(dtype), w), batch["labels"] != IGNORED
        h = self._prepared(batch["x"], key).astype(dtype) @ w["in"]

        def layer(h: jax.Array, pair: Any) -> tuple[jax.Array, None]:
            own, key = pair
            if "q" in own:
                h += self._attention(own, h, real, batch["documents"], key)
            if "up" in own:
                h += self._dropped(RULES[self.rule](jax.nn.gelu(h @ own["up"])), key) @ own["down"]
            return h, None

        if self.stack == "scan":
            h = jax.lax.scan(layer, h, (w["layers"], jax.random.split(key, 3)))[0]
        else:
            run = jax.checkpoint(layer) if self.stack == "checkpoint" else layer
            h = run(h, (w["layers"], key))[0]
        each = self._head(w["out"], RULES[self.rule](h), jnp.where(real, batch["labels"], 0))
        value = self._mean(each, real)
        if self.guard != "none":
            value = (
                jnp.where(jnp.isfinite(value), value, 0)
                if self.guard == "finite"
                else jnp.sqrt(value + 1)
            )
        # XLA's maximum across CPU devices drops NaNs, under `jax.jit` as well.
        largest = jnp.nanmax(each) if "mesh" in self.chosen else each.max()
        aux = {"metrics": (largest, real.sum(), jnp.median(each)), "rows": each.mean(1)}
        return value, aux.get(self.aux, ())

    def _prepared(self, x: jax.Array, key: jax.Array) -> jax.Array:
        if self.data == "noise":
            return x + jax.random.normal(jax.random.key(1), x.shape) * jax.random.uniform(key)
        if self.data == "mixup":
            return x + jnp.roll(x, 1, axis=0) * jax.random.uniform(key)
        if self.data == "callback":
            return jax.pure_callback(lambda x: np.cumsum(np.array(x), 0) / 2, jax.typeof(x), x)
        return x

    def _dropped(self, x: jax.Array, key: jax.Array) -> jax.Array:
        if not self.dropout:
            return x
        return jnp.where(jax.random.bernoulli(key, 1 - self.dropout, x.shape), x / 0.9, 0)

    def _attention(self, w: Any, h: Any, real: Any, documents: Any, key: jax.Array) -> jax.Array:
        q, k, v = (
            (h @ w[name] + self.offset * (name != "q")).reshape(*h.shape[:2], HEADS, -1)
            for name in "qkv"
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=np.float32) / 3
        back = jnp.arange(self.length)[:, None] - jnp.arange(self.length)
        masks = {
            "causal": back >= 0,
            "window": (back >= 0) & (back < 40),
            "padding": real[:, None, None],
            "causal padding": (back >= 0) & real[:, None, None],
            "packed": (back >= 0) & (documents[:, None, :, None] == documents[:, None, None]),
        }
        if (seen := masks.get(self.mask)) is not None:
            if self.hiding == "add -1e9":
                scores += jnp.where(seen, 0, -1e9)
            else:
                fill = jnp.finfo(np.float32).min if self.hiding == "where min" else -np.inf
                scores = jnp.where(seen, scores, fill)
        weights = jax.nn.softmax(scores).astype(v.dtype)
        if seen is not None and self.hiding == "zero after":
            weights = jnp.where(seen, weights, 0)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", self._dropped(weights, key), v)
        return mixed.reshape(h.shape) @ w["o"] / (1 + self.offset)

    def _head(self, w: jax.Array, h: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns a loss for each token."""
        if self.head == "contrastive":
            pooled = jnp.tanh(h @ w).mean(1).astype(np.float32)
            each = -jnp.diagonal(jax.nn.log_softmax(pooled[:, :250] @ pooled[:, 250:].T))
            return each[:, None] + jnp.mean(h.astype(np.float32) ** 2, -1)
        logits = (h @ w).astype(np.float32)
        if self.head == "squares":
            return jnp.mean((logits - jax.nn.one_hot(labels, 500)) ** 2, -1)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return each + 0.01 * jax.nn.logsumexp(logits, -1) ** 2 if self.head == "z-loss" else each

    def _mean(self, each: jax.Array, real: jax.Array) -> jax.Array:
        shares, counts = jnp.minimum(real * 2.0, 1), real.sum(1)
        means = {
            "all": lambda: each.mean(),
            "bool": lambda: (each * real).sum() / real.sum(),
            "float": lambda: (each * shares).sum() / shares.sum(),
            "where": lambda: jnp.where(real.any(), each.mean(where=real), 0),
            "each row": lambda: jnp.where(counts > 0, (each * real).sum(1) / counts, 0).mean(),
            "epsilon": lambda: (each * shares * 1e-7).sum() / (shares.sum() * 1e-7 + 1e-6),
            "floored": lambda: jnp.where(real, each, 0).sum() / jnp.maximum(real.sum(), 1),
        }
        return means[self.mean]()

    def function(self, lib: Any, dtype: str) -> Callable[..., Any]:
        """Returns the whole step, with the gradients of `lib`, which is `jax` or `jaxckpt`."""
        optimizer = OPTIMIZERS[self.optimizer]

        def both(w: Any, batch: Any, key: jax.Array) -> Any:
            def loss(w: Any, batch: Any) -> Any:
                return self.loss(w, batch, key, dtype, lib.grad)

            return lib.value_and_grad(loss, has_aux=True)(w, batch)

        def step(w: Any, state: Any, batch: Any, key: jax.Array) -> Any:
            # Inside a jitted helper, our gradient cannot see the derivative around it.
            def first(w: Any) -> Any:
                results, grads = jax.jit(lambda *args: both(*args))(w, batch, key)
                return grads, results

            if self.order == "forward over reverse":
                _, grads, (value, aux) = jax.jvp(first, (w,), (w,), has_aux=True)
            elif self.order == "reverse over reverse":
                _, pullback, (value, aux) = jax.vjp(first, w, has_aux=True)
                (grads,) = pullback(w)
            else:
                (value, aux), grads = both(w, batch, key)
            updates, state = optimizer.update(grads, state, w)
            return optax.apply_updates(w, updates), state, value, aux

        return step
