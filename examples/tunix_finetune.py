"""Trains LoRA adapters on a small Qwen3 with Tunix, in a fraction of the memory that it would take.

It needs `google-tunix`. The model has random weights, and learns to count.
"""

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from tunix.models.qwen3 import model as qwen
from tunix.sft import peft_trainer, utils

import jaxckpt

config = qwen.ModelConfig(
    num_layers=1,
    vocab_size=8192,
    embed_dim=32,
    hidden_dim=64,
    num_heads=2,
    head_dim=16,
    num_kv_heads=1,
    rope_theta=10_000,
    norm_eps=1e-5,
)


def model_inputs(tokens: jax.Array) -> dict[str, jax.Array]:
    mask = tokens != 0
    return {
        "input_tokens": tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


model = qwen.Qwen3(config, rngs=nnx.Rngs(0))
adapters = qwix.LoraProvider(module_path=".*(q|v|o)_proj", rank=4, alpha=8.0)
model = qwix.apply_lora_to_model(model, adapters, rngs=nnx.Rngs(1), **model.get_model_input())
settings = peft_trainer.TrainingConfig(eval_every_n_steps=100)
trainer = peft_trainer.PeftTrainer(model, optax.adam(0.01), settings)
trainer.with_gen_model_input_fn(model_inputs)

budget = jaxckpt.attach(trainer, memory="16MiB")

trainer.train([1 + np.arange(16 * 64).reshape(16, 64) % 100] * 6)
for loss in trainer.metrics_logger.get_metric_history("", "loss", "train"):
    print(f"loss: {loss:.3f}")
print(budget.plan)
