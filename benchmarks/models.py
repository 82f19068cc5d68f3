"""The benchmark models, in linen. They know nothing of jaxckpt.

Each takes `recompute`, which is how the peer applies `nn.remat`, and is the identity for us.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxckpt

Layer = Callable[[nn.Module, Any], Any]


@dataclasses.dataclass(frozen=True)
class Baseline:
    """A baseline: no recomputation, one checkpoint a layer with a policy, or √L segments."""

    name: str = "nothing"

    def wrap(self, fn: Layer, *, in_scan: bool = False) -> Layer:
        if self.name == "nothing":
            return fn
        policy = getattr(jax.checkpoint_policies, self.name, None)
        return nn.remat(fn, policy=policy, prevent_cse=not in_scan)

    def segment_length(self, layers: int) -> int:
        return round(math.sqrt(layers)) if self.name == "sqrt" else 1

    def run(self, parent: nn.Module, layers: Sequence[Layer], x: Any) -> Any:
        length = self.segment_length(len(layers))
        for low in range(0, len(layers), length):

            def segment(module: nn.Module, x: Any, low: int = low) -> Any:
                for layer in layers[low : low + length]:
                    x = layer(module, x)
                return x

            x = self.wrap(segment)(parent, x)
        return x


BASELINES = tuple(
    map(
        Baseline,
        ("nothing", "per-layer", "dots_saveable", "dots_with_no_batch_dims_saveable", "sqrt"),
    )
)


def attend(q: jax.Array, positions: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> Any:
    mask = positions[:, None] >= jnp.arange(k.shape[1]) if causal else None
    return nn.dot_product_attention(q, k, v, mask=mask if mask is None else mask[None, None])


class Block(nn.Module):
    heads: int
    causal: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        h = nn.LayerNorm()(x)
        split = (self.heads, width // self.heads)
        q, k, v = (nn.DenseGeneral(split, name=name)(h) for name in ("query", "key", "value"))
        h = attend(q, jnp.arange(x.shape[1]), k, v, self.causal)
        x = x + nn.DenseGeneral(width, axis=(-2, -1), name="out")(h)
        h = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(width, name="down")(h)


def _named(cls: type, name: str, **options: Any) -> Layer:
    return lambda module, x: cls(name=name, parent=module, **options)(x)


def token_loss(hidden: jax.Array, targets: jax.Array, table: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets).sum()


class Scanned(nn.Module):
    block: Layer
    layers: int
    baseline: Baseline

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def repeat(fn: Layer, length: int) -> Layer:
            lifted = nn.scan(
                lambda module, x, _: (fn(module, x), None),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=length,
            )
            return lambda module, x: lifted(module, x, None)[0]

        lengths = range(1, self.baseline.segment_length(self.layers) + 1)
        length = max(n for n in lengths if self.layers % n == 0)
        segment = repeat(self.block, length) if length > 1 else self.block
        return repeat(self.baseline.wrap(segment, in_scan=True), self.layers // length)(self, x)


class GPT(nn.Module):
    layers: int = 8
    width: int = 192
    heads: int = 4
    vocabulary: int = 512
    scanned: bool = False
    baseline: Baseline = Baseline()

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        tokens = batch["tokens"]
        embed = nn.Embed(self.vocabulary, self.width)
        positions = nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1]))
        x = embed(tokens) + positions
        options = {"heads": self.heads}
        if self.scanned:
            x = Scanned(_named(Block, "block", **options), self.layers, self.baseline)(x)
        else:
            blocks = [_named(Block, f"block_{i}", **options) for i in range(self.layers)]
            x = self.baseline.run(self, blocks, x)
        return token_loss(nn.LayerNorm()(x), batch["targets"], embed.embedding) / tokens.size


def label_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class ViT(nn.Module):
    layers: int = 8
    width: int = 192
    baseline: Baseline = Baseline()

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        x = nn.Conv(self.width, (8, 8), strides=8)(batch["images"])
        x = x.reshape(x.shape[0], -1, self.width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        blocks = [_named(Block, f"block_{i}", heads=3, causal=False) for i in range(self.layers)]
        x = self.baseline.run(self, blocks, x)
        return label_loss(nn.Dense(100)(nn.LayerNorm()(x).mean(1)), batch["labels"])


class Residual(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = functools.partial(nn.BatchNorm, use_running_average=False)
        conv = functools.partial(nn.Conv, self.width, use_bias=False)
        h = nn.relu(norm()(conv((3, 3), self.stride)(x)))
        h = norm()(conv((3, 3))(h))
        if h.shape != x.shape:
            x = norm()(conv((1, 1), self.stride)(x))
        return nn.relu(x + h)


class ResNet(nn.Module):
    blocks: int = 3
    baseline: Baseline = Baseline()

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        x = nn.Conv(16, (3, 3))(batch["images"])
        blocks = [
            _named(Residual, f"block_{s}_{i}", width=16 << s, stride=2 if s and not i else 1)
            for s in range(3)
            for i in range(self.blocks)
        ]
        x = self.baseline.run(self, blocks, x)
        return label_loss(nn.Dense(100)(x.mean((1, 2))), batch["labels"])


class Level(nn.Module):
    """One level of a U-Net. It takes and returns the features, followed by the open skips."""

    width: int
    direction: str

    @nn.compact
    def __call__(self, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x, *skips = state
        if self.direction == "up":
            x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1)
        for _ in range(2):
            x = nn.silu(nn.GroupNorm(8)(nn.Conv(self.width, (3, 3))(x)))
        if self.direction == "down":
            b, h, w, c = x.shape
            x, skips = x.reshape(b, h // 2, 2, w // 2, 2, c).mean((2, 4)), [*skips, x]
        return x, *skips


class UNet(nn.Module):
    baseline: Baseline = Baseline()

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        levels = [("down", 16), ("down", 32), ("down", 64), ("middle", 128)]
        levels += [("up", 64), ("up", 32), ("up", 16)]
        layers = [_named(Level, f"{d}_{w}", width=w, direction=d) for d, w in levels]
        (x,) = self.baseline.run(self, layers, (batch["images"],))
        return jnp.mean((nn.Conv(3, (1, 1))(x) - batch["images"]) ** 2)


@dataclasses.dataclass(frozen=True)
class Case:
    """A model and its batch."""

    model: Any
    shapes: dict[str, tuple[int, ...]]

    @property
    def batch_size(self) -> int:
        return next(iter(self.shapes.values()))[0]

    def batch(self) -> dict[str, jax.Array]:
        key = jax.random.key(0)
        return {
            name: jax.random.normal(key, shape)
            if name == "images"
            else jax.random.randint(key, shape, 0, 100)
            for name, shape in self.shapes.items()
        }


def loss_of(model: nn.Module) -> Callable[..., jaxckpt.Loss]:
    def loss_fn(variables: Any, batch: Any, key: Any) -> jaxckpt.Loss:
        value, updates = model.apply(variables, batch, mutable=["batch_stats"])
        weight = batch["mask"].sum() if "mask" in batch else len(jax.tree.leaves(batch)[0])
        return jaxckpt.Loss(value, weight=weight, updates=updates)

    return loss_fn


def _text(batch: int, length: int) -> dict[str, tuple[int, ...]]:
    return {"tokens": (batch, length), "targets": (batch, length)}


CASES = {
    "gpt": Case(GPT(), _text(8, 256)),
    "gpt-scanned": Case(GPT(scanned=True), _text(8, 256)),
    "gpt-long": Case(GPT(), _text(1, 1024)),
    "vit": Case(ViT(), {"images": (16, 80, 80, 3), "labels": (16,)}),
    "resnet": Case(ResNet(), {"images": (64, 32, 32, 3), "labels": (64,)}),
    "unet": Case(UNet(), {"images": (4, 96, 96, 3)}),
}
