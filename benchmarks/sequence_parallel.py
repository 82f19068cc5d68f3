"""`Llama` as a specialist rewrites it to train on one long sequence over several devices.

The recipe is that of Arctic Long Sequence Training (Bekman et al., 2025), without its offloading.
Weights are fully sharded, and gathered a layer at a time. Each device holds a stretch of the
tokens, which it trades for a share of the heads around attention. Every layer is recomputed, and
the MLP and the head run in tiles of tokens.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from benchmarks.language_models import Llama, rotated
from benchmarks.masking import Batch

AXIS = "data"
BY_TOKENS = PartitionSpec(None, AXIS)
# `LlamaLayer`'s matrices, in the order in which Flax numbers them.
_MATRICES = ("query", "key", "value", "out", "gate", "up", "down")


def fully_sharded(x: Any) -> PartitionSpec:
    """Returns how a weight, or an array of the optimizer's state, lies on the mesh."""
    return PartitionSpec(*[None] * (x.ndim - 1), AXIS) if x.ndim else PartitionSpec()


@dataclasses.dataclass(frozen=True)
class SequenceParallel:
    """Computes the loss of a causal `Llama` with a tied head, from that model's own weights.

    Attributes:
        tile: The tokens in a tile of the MLP or the head.
        implementation: As for `jax.nn.dot_product_attention`.
    """

    model: Llama
    mesh: Mesh
    tile: int = 2048
    implementation: Any = "cudnn"

    def __call__(self, variables: Any, batch: Batch) -> jax.Array:
        specs = jax.tree.map(fully_sharded, variables["params"]), BY_TOKENS
        loss = jax.shard_map(
            self._loss, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
        )
        return loss(variables["params"], batch)

    def _loss(self, shards: Any, batch: Batch) -> jax.Array:
        table = self._gathered(shards["tokens"]["embedding"])
        layer = jax.checkpoint(self._layer, prevent_cse=False)
        x, _ = lax.scan(layer, table[batch["tokens"]], shards["layers"])
        x = self._normalised(x, self._gathered(shards["RMSNorm_0"]["scale"]))

        def head(x: jax.Array, targets: jax.Array) -> jax.Array:
            logits = (x @ table.T).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets)

        return lax.pmean(self._in_tiles(head, x, batch["targets"]).mean(), AXIS)

    def _layer(self, x: jax.Array, shards: Any) -> tuple[jax.Array, None]:
        whole = jax.tree.map(self._gathered, shards)
        w = {name: whole[f"Dense_{i}"]["kernel"] for i, name in enumerate(_MATRICES)}
        h = self._normalised(x, whole["RMSNorm_0"]["scale"])
        x += self._attention(h @ w["query"], h @ w["key"], h @ w["value"]) @ w["out"]

        def mlp(x: jax.Array) -> jax.Array:
            h = self._normalised(x, whole["RMSNorm_1"]["scale"])
            return x + (nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

        return self._in_tiles(mlp, x), None

    def _attention(self, *projections: jax.Array) -> jax.Array:
        """Runs attention on all tokens of this device's heads, and returns its tokens' result."""
        trade = functools.partial(lax.all_to_all, axis_name=AXIS, tiled=True)
        heads = (x.reshape(*x.shape[:2], -1, self.model.head_size) for x in projections)
        q, k, v = (trade(x, split_axis=2, concat_axis=1) for x in heads)
        mixed = jax.nn.dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, implementation=self.implementation
        )
        return trade(mixed, split_axis=1, concat_axis=2).reshape(projections[0].shape)

    def _in_tiles(self, fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """Maps a function of tokens over tiles of them, and recomputes each tile."""
        rows, length = arrays[0].shape[:2]
        tiles = [x.reshape(-1, min(self.tile, length), *x.shape[2:]) for x in arrays]
        results = lax.map(jax.checkpoint(lambda tile: fn(*tile), prevent_cse=False), tiles)
        return results.reshape(rows, length, *results.shape[2:])

    def _gathered(self, shard: jax.Array) -> jax.Array:
        """Gathers a weight after casting it, which halves the bytes that are sent."""
        return lax.all_gather(shard.astype(self.model.dtype), AXIS, axis=shard.ndim - 1, tiled=True)

    def _normalised(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return nn.RMSNorm(dtype=x.dtype, parent=None).apply({"params": {"scale": scale}}, x)
