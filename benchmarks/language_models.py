"""Language models of real shapes, as users write them and as a specialist would tile them."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from benchmarks.masking import Batch, Masking

HEAD_SIZE = 64
BY_ROWS = PartitionSpec("data")


def _is_attention(primitive: Any, *_: Any, **__: Any) -> bool:
    # cuDNN's forward kernel. Its results are the output and the log-sum-exp.
    return primitive.name.startswith("dot_product_attention_fwd")


_POLICIES = {
    "attention_saveable": _is_attention,
    "attention_and_dots_saveable": jax.checkpoint_policies.save_from_both_policies(
        _is_attention, jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
}


def _is_sharded() -> bool:
    return jax.sharding.get_abstract_mesh().shape.get("data", 1) > 1


def by_rows(x: jax.Array, constrain: bool) -> jax.Array:
    """Keeps an activation sharded like the batch, as FSDP code must on an automatic mesh."""
    return jax.lax.with_sharding_constraint(x, BY_ROWS) if constrain and _is_sharded() else x


def on_own_rows(fn: Callable[..., jax.Array], in_specs: Any = BY_ROWS) -> Callable[..., jax.Array]:
    """Makes each device of a mesh run `fn` on its own rows of the batch."""
    if not _is_sharded():
        return fn
    return jax.shard_map(fn, in_specs=in_specs, out_specs=BY_ROWS, check_vma=False)


def attention_by_hand(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    tile: int,
    causal: bool = True,
    segments: jax.Array | None = None,
) -> jax.Array:
    """By cuDNN, or `tile` queries at a time, each tile recomputed in the backward pass."""
    if not tile:
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")
    length = q.shape[1]
    tile = min(tile, length)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(_: None, tiles: tuple[jax.Array, jax.Array]) -> tuple[None, jax.Array]:
        queries, first = tiles
        visible = first + jnp.arange(tile)[:, None] >= jnp.arange(length)
        mask = visible[None, None] if causal else None
        if segments is not None:
            own = jax.lax.dynamic_slice_in_dim(segments, first, tile, axis=1)
            mask &= own[:, None, :, None] == segments[:, None, None, :]
        return None, jax.nn.dot_product_attention(queries, k, v, mask=mask)

    tiles = jnp.moveaxis(q.reshape(len(q), -1, tile, *q.shape[2:]), 1, 0)
    _, mixed = jax.lax.scan(attend, None, (tiles, jnp.arange(0, length, tile)))
    return jnp.moveaxis(mixed, 0, 1).reshape(q.shape)


def _loss_and_gradients(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array | None
) -> Any:
    def one_tile(totals: Any, rows: Any) -> Any:
        (loss, of_table), (x, labels, is_real) = totals, rows
        logits = (x @ table.T).astype(jnp.float32)
        norms = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        where = None if is_real is None else is_real[:, None]
        loss += jnp.sum(norms - jnp.take_along_axis(logits, labels[:, None], axis=1), where=where)
        error = (jnp.exp(logits - norms) - jax.nn.one_hot(labels, len(table))).astype(x.dtype)
        error = error if where is None else jnp.where(where, error, 0)
        of_table += jnp.matmul(error.T, x, preferred_element_type=jnp.float32)
        return (loss, of_table), error @ table

    start = jnp.float32(0), jnp.zeros(table.shape, jnp.float32)
    (loss, of_table), of_hidden = jax.lax.scan(one_tile, start, (hidden, targets, mask))
    return loss, (of_hidden, of_table)


@jax.custom_vjp
def head_by_hand(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """The summed loss of tiles of rows, with the gradient taken in the forward pass."""
    return _loss_and_gradients(hidden, table, targets, mask)[0]


head_by_hand.defvjp(
    _loss_and_gradients,
    lambda grads, g: (*((g * x).astype(grads[0].dtype) for x in grads), None, None),
)


class Switches(nn.Module):
    """What people set by hand. With none of them, the model is untouched.

    Attributes:
        tiles: A specialist's sizes, for queries and for the head's tokens. 0 queries means cuDNN.
        remat: Recompute each layer, with the `policy` of that name, JAX's or one for cuDNN.
    """

    dtype: Any = jnp.bfloat16
    tiles: tuple[int, int] | None = None
    remat: bool = False
    policy: str = "nothing_saveable"

    @property
    def query_tile(self) -> int | None:
        return self.tiles and self.tiles[0]

    @nn.nowrap
    def wrapped(self, layer: type, *, in_scan: bool = False) -> Any:
        policy = _POLICIES.get(self.policy) or getattr(jax.checkpoint_policies, self.policy)
        return nn.remat(layer, policy=policy, prevent_cse=not in_scan) if self.remat else layer


class LanguageModel(Switches):
    """With `constrain`, it keeps its activations sharded by rows wherever there is a mesh."""

    layers: int = 0
    width: int = 0
    vocabulary: int = 0
    constrain: bool = True

    def head_loss(self, x: jax.Array, embed: nn.Embed, batch: Batch) -> jax.Array:
        """Returns the mean loss over the tokens that the batch's mask, if any, marks as real."""
        table, targets, mask = embed.embedding.astype(x.dtype), batch["targets"], batch.get("mask")
        if self.tiles is None:
            logits = by_rows(x @ table.T, self.constrain).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(where=mask)

        def summed(table: jax.Array, rows: Any) -> jax.Array:
            size = min(self.tiles[1], rows[1].size)
            x, targets, mask = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[2:]), rows)
            return head_by_hand(x, table, targets, mask)[None]

        total = on_own_rows(summed, (PartitionSpec(), BY_ROWS))(table, (x, targets, mask)).sum()
        return total / (targets.size if mask is None else mask.sum())


class GPT2Block(nn.Module):
    dtype: Any
    tile: int | None
    causal: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        dense, norm = (functools.partial(f, dtype=self.dtype) for f in (nn.Dense, nn.LayerNorm))
        parts = jnp.split(dense(3 * width)(norm()(x)), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], -1, HEAD_SIZE) for part in parts)
        if self.tile is not None:
            mixed = attention_by_hand(q, k, v, self.tile, self.causal)
        else:
            mask = nn.make_causal_mask(x[:1, :, 0], dtype=bool) if self.causal else None
            mixed = nn.dot_product_attention(q, k, v, mask=mask)
        x += dense(width)(mixed.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width)(norm()(x)))
        return x + dense(width)(hidden)


class GPT2(LanguageModel):
    """Its layers are unrolled. The defaults have the shape of GPT-2."""

    layers: int = 12
    width: int = 768
    vocabulary: int = 50304

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        length = batch["tokens"].shape[1]
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype, name="tokens")
        places = nn.Embed(length, self.width, dtype=self.dtype, name="places")
        x = embed(batch["tokens"]) + places(jnp.arange(length))
        block = self.wrapped(GPT2Block)
        for i in range(self.layers):
            x = block(self.dtype, self.query_tile, name=f"block_{i}")(x)
        return self.head_loss(nn.LayerNorm(dtype=self.dtype)(x), embed, batch)


def rotated(x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    rates = 5e5 ** (-2 * jnp.arange(x.shape[-1] // 2) / x.shape[-1])
    angles = (jnp.arange(x.shape[1]) if positions is None else positions)[..., None, None] * rates
    (real, imaginary), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class LlamaLayer(nn.Module):
    dtype: Any
    tile: int | None
    hidden: int
    head_size: int
    masking: Masking
    constrain: bool

    @nn.compact
    def __call__(self, x: jax.Array, fields: Batch) -> tuple[jax.Array, None]:
        width, dense = x.shape[-1], functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        kept = functools.partial(by_rows, constrain=self.constrain)
        h = nn.RMSNorm(dtype=self.dtype)(x)
        q, k, v = (
            kept(dense(width // n)(h)).reshape(*x.shape[:2], -1, self.head_size) for n in (1, 4, 4)
        )
        q, k = (rotated(part, fields.get("positions")) for part in (q, k))
        if self.tile is None:
            mixed = self.masking.attend(q, k, v, fields)
        elif self.tile == 0:
            mixed = on_own_rows(self.masking.attend_by_cudnn)(q, k, v, fields)
        else:
            mixed = attention_by_hand(q, k, v, self.tile, segments=self.masking.segments(fields))
        x = kept(x + dense(width)(mixed.reshape(x.shape)))
        h = nn.RMSNorm(dtype=self.dtype)(x)
        gate, up = kept(dense(self.hidden)(h)), kept(dense(self.hidden)(h))
        return kept(x + dense(width)(nn.silu(gate) * up)), None


class Llama(LanguageModel):
    """Its layers run under one scan. The defaults have the shape of Llama 3.2 1B."""

    layers: int = 16
    width: int = 2048
    vocabulary: int = 128256
    hidden: int = 8192
    head_size: int = HEAD_SIZE
    tied: bool = True
    masking: Masking = Masking()

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype, name="tokens")
        layer = self.wrapped(LlamaLayer, in_scan=True)
        stack = nn.scan(
            layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.layers,
        )
        sizes = self.query_tile, self.hidden, self.head_size
        layers = stack(self.dtype, *sizes, self.masking, self.constrain, name="layers")
        fields = {name: x for name, x in batch.items() if name not in ("tokens", "targets")}
        if (positions := self.masking.positions(batch)) is not None:
            fields["positions"] = positions
        x, _ = layers(by_rows(embed(batch["tokens"]), self.constrain), fields)
        head = embed if self.tied else nn.Embed(self.vocabulary, self.width, name="head")
        return self.head_loss(nn.RMSNorm(dtype=self.dtype)(x), head, batch)


LLAMA_8B = Llama(layers=32, width=4096, hidden=14336, head_size=128, tied=False)
