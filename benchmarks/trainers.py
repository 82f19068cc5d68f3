"""Compiles the training step of KerasHub's GPT-2, plainly and with the least budget.

python -m benchmarks.trainers [--rows 8] [--tokens 1024] [--layers 12] [--target h100]

It needs the environment of `make test-trainers`. The model has random weights, and its default loss
and metric. The step is the one that `jaxckpt.attach` plans, and it is not run.
"""

import argparse
import os
import time

import jax
import numpy as np

import jaxckpt
from jaxckpt.sizes import format_size

os.environ["KERAS_BACKEND"] = "jax"


def least_plan(rows: int, tokens: int, layers: int, target: str | None) -> jaxckpt.TrainPlan:
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=50257,
        num_layers=layers,
        num_heads=12,
        hidden_dim=768,
        intermediate_dim=3072,
        max_sequence_length=1024,
    )
    model = keras_hub.models.GPT2CausalLM(backbone)
    ids, mask = np.zeros((rows, tokens), np.int32), np.ones((rows, tokens), bool)
    batch = {"token_ids": ids, "padding_mask": mask}, ids, mask
    # Keras builds its metrics on their first batch.
    logs = model.test_on_batch(*jax.tree.map(lambda x: x[:1, :2], batch), return_dict=True)
    print("metrics:", *logs)
    model.optimizer.build(model.trainable_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in group] for group in groups)
    step = jaxckpt.jit(
        model.train_step, memory="min", target=target, donate_argnums=0, capture_grads=True
    )
    return step.plan_for(state, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--target")
    start = time.perf_counter()
    plan = least_plan(**vars(parser.parse_args()))
    print(plan)
    print(
        f"plain peak {format_size(plan.plain_peak_bytes)}, least budget "
        f"{format_size(plan.peak_bytes)}, ratio {plan.peak_bytes / plan.plain_peak_bytes:.3f}, "
        f"in {time.perf_counter() - start:.0f} s"
    )


if __name__ == "__main__":
    main()
