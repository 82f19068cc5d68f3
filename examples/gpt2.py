"""GPT-2 (Radford et al., 2019) in Flax NNX, and its pretrained weights. It has no dropout."""

import json
import pathlib
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import tokenizers
from flax import nnx

import jaxckpt

# Our names to those of Transformers, which has GPT-2's matrices in Flax's layout. The files of some
# GPT-2s have the prefix, and others do not.
RENAME = {
    "h.{i}.c_*.kernel": "[transformer.]h.{i}.mlp.c_*.weight",
    "h.{i}.c_*.bias": "[transformer.]h.{i}.mlp.c_*.bias",
    "*.{kernel,scale,embedding}": "[transformer.]*.weight",
    "*": "[transformer.]*",
}
MASKS = ["attn.bias", "attn.masked_bias"]  # Constants that older files hold beside the weights.


class ModelError(Exception):
    """A model that cannot be loaded."""


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        parts = jnp.split(self.c_attn(x), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :], is_causal=True)
        return self.c_proj(mixed.reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, epsilon: float, rngs: nnx.Rngs) -> None:
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = Attention(width, heads, rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x), mask)
        return x + self.c_proj(nnx.gelu(self.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """Returns the last hidden states. The logits are their product with `wte.embedding`."""

    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, heads, epsilon = config["n_embd"], config["n_head"], config["layer_norm_epsilon"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List([Block(width, heads, epsilon, rngs) for _ in range(config["n_layer"])])
        self.ln_f = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> jax.Array:
        """Runs rows that are padded on the right. `mask` is true at their real tokens."""
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x, mask)
        return self.ln_f(x)


def load(name: str) -> tuple[GPT2, tokenizers.CompiledTokenizer]:
    """Loads the model and tokenizer in a folder, or under that name on the Hugging Face Hub."""
    config = json.loads(_fetch(name, "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ModelError(f"{name} is a {config.get('model_type')!r} model, not a GPT-2.")
    tokenizer = tokenizers.Tokenizer.from_file(str(_fetch(name, "tokenizer.json"))).compile()
    folder = pathlib.Path(name).expanduser()
    weights = folder if folder.is_dir() else _fetch(name, "model.safetensors")
    abstract = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    return jaxckpt.import_weights(weights, abstract, rename=RENAME, ignore=MASKS), tokenizer


def export(model: GPT2, folder: pathlib.Path, *, like: str) -> None:
    """Writes a folder that Transformers opens, with the settings of the model named `like`."""
    jaxckpt.export_weights(model, folder, rename=RENAME, overwrite=True)
    for file in ("config.json", "tokenizer.json"):
        (folder.expanduser() / file).write_bytes(_fetch(like, file).read_bytes())


def add_adapters(model: GPT2, rank: int) -> None:
    """Puts a LoRA adapter (Hu et al., 2021) on each block's queries, keys and values."""
    rngs = nnx.Rngs(0)
    for block in model.h:
        frozen = block.attn.c_attn
        inputs, outputs = frozen.kernel.shape
        block.attn.c_attn = nnx.LoRA(inputs, rank, outputs, base_module=frozen, rngs=rngs)


def merge_adapters(model: GPT2) -> GPT2:
    """Returns a plain GPT-2 that computes what `model` does with its adapters."""
    merged = nnx.clone(model)
    for block in merged.h:
        if isinstance(adapter := block.attn.c_attn, nnx.LoRA):
            block.attn.c_attn = linear = adapter.base_module
            linear.kernel = nnx.Param(linear.kernel + adapter.lora_a[...] @ adapter.lora_b[...])
    return merged


def _fetch(name: str, file: str) -> pathlib.Path:
    folder = pathlib.Path(name).expanduser()
    if folder.is_dir():
        if not (folder / file).is_file():
            raise ModelError(f"{folder} has no {file}. Download it with the model.")
        return folder / file
    try:
        return pathlib.Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # Its errors share no base class.
        raise ModelError(
            f"{name!r} is no folder, and its {file} cannot be downloaded: {error}"
        ) from None
