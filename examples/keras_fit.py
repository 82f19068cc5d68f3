"""Trains a small KerasHub GPT-2 with `fit`, in a fraction of the memory that it would take.

It needs `keras-hub`. The model has random weights, and learns to count.
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import keras_hub
import numpy as np

import jaxckpt

backbone = keras_hub.models.GPT2Backbone(
    vocabulary_size=8192, num_layers=1, num_heads=2, hidden_dim=32, intermediate_dim=64
)
model = keras_hub.models.GPT2CausalLM(backbone)
model.compile(optimizer=keras.optimizers.Adam(0.01))

budget = jaxckpt.attach(model, memory="16MiB")

tokens = np.arange(32 * 65, dtype=np.int32).reshape(32, 65) % 100
inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((32, 64), bool)}
model.fit(inputs, tokens[:, 1:], batch_size=16, epochs=3, shuffle=False, verbose=2)
print(budget.plan)
