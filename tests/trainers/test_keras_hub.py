"""`attach` on KerasHub's GPT-2. It runs under `make test-trainers`."""

import pathlib
import re
import runpy

import keras
import keras_hub
import numpy as np

import jaxckpt
from tests.trainers.test_keras import assert_same

ROOT = pathlib.Path(__file__).parents[2]


def gpt2():
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=4096,
        num_layers=1,
        num_heads=2,
        hidden_dim=16,
        intermediate_dim=32,
        max_sequence_length=64,
    )
    model = keras_hub.models.GPT2CausalLM(backbone)
    model.compile(optimizer=keras.optimizers.SGD(1.0, momentum=0.9))
    return model


def test_a_language_model_fits_as_before_and_its_logits_never_exist_whole():
    tokens = np.arange(32 * 65, dtype=np.int32).reshape(32, 65) % 7
    mask = np.arange(64) < np.arange(32, 64)[:, None]
    data = {"token_ids": tokens[:, :-1], "padding_mask": mask}, tokens[:, 1:]
    options = {"sample_weight": mask, "batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}
    ours, theirs, logits = gpt2(), gpt2(), 16 * 64 * 4096 * 4
    handle = jaxckpt.attach(ours, memory=logits // 3)
    histories = [m.fit(*data, validation_data=data, **options).history for m in (ours, theirs)]
    assert_same(*histories)
    assert histories[0]["val_sparse_categorical_accuracy"][-1] > 0
    for a, b in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)
    assert max(handle.plan.peak_bytes, handle.eval_plan.peak_bytes) <= logits // 3


def test_the_example(capsys):
    plan = runpy.run_path(str(ROOT / "examples/keras_fit.py"))["budget"].plan
    losses = [float(x) for x in re.findall(r"loss: ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] and plan.peak_bytes < plan.plain_peak_bytes / 4
