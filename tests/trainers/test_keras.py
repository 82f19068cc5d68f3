"""`attach` on Keras models, against the same model without it."""

import os
import subprocess
import sys

import jax
import keras
import numpy as np
import pytest

import jaxckpt
from jaxckpt import BudgetError, ConfigError
from tests.zoo import assert_close

BUDGET, CLASSES = 2**20, 1024
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(40, 32, 4)).astype(np.float32)
Y = RANDOM.integers(3, size=(40, 32)).astype(np.int32)
WEIGHTS = RANDOM.uniform(size=(40, 32)).astype(np.float32)


def built(*middle):
    keras.utils.set_random_seed(0)
    first = keras.layers.Dense(8, "tanh", kernel_regularizer="l2")
    return keras.Sequential([keras.Input((32, 4)), first, *middle, keras.layers.Dense(CLASSES)])


def compiled(model, optimizer=None, **options):
    model.compile(
        optimizer or keras.optimizers.SGD(1.0, momentum=0.9),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
        **options,
    )
    return model


def fit(model, rows=32, **options):
    """Returns the logs that callbacks saw, the history and the weights."""
    seen = []

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append((batch, dict(logs), self.model.get_weights()[0]))

    options = {"batch_size": 16, "shuffle": False, "verbose": 0, "callbacks": [Record()]} | options
    return seen, model.fit(X[:rows], Y[:rows], **options).history, model.get_weights()


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_close(a, b, 1e-4)


@pytest.mark.slow
def test_fit_is_as_before_with_dropout_weights_validation_and_a_short_batch(tmp_path):
    ours, theirs = (compiled(built(keras.layers.Dropout(0.2, seed=1))) for _ in range(2))
    handle = jaxckpt.attach(ours, memory=BUDGET)
    assert handle.plan is None and handle.eval_plan is None
    options = {"sample_weight": WEIGHTS, "validation_data": (X[:16], Y[:16]), "epochs": 2}
    for _ in range(2):
        assert_same(fit(ours, 40, **options), fit(theirs, 40, **options))
    assert handle._train._cache_size() == 2
    for plan in (handle.plan, handle.eval_plan):
        assert plan.peak_bytes <= BUDGET < plan.plain_peak_bytes
    # The momentum stays on the device while it evaluates.
    given = handle._eval.compiled.memory_analysis().argument_size_in_bytes
    assert given > 2 * 4 * ours.count_params()
    ours.save(tmp_path / "model.keras")
    assert_same(keras.saving.load_model(tmp_path / "model.keras").get_weights(), ours.get_weights())


@pytest.mark.slow
def test_compile_may_come_later_with_accumulation_and_several_steps_an_execution():
    ours, theirs = built(), built()
    handle = jaxckpt.attach(ours, memory=BUDGET)
    for model in (ours, theirs):
        optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2, global_clipnorm=0.1)
        compiled(model, optimizer, steps_per_execution=2)
    assert_same(*(fit(model, 36, batch_size=12, epochs=2) for model in (ours, theirs)))
    assert ours.jit_compile and handle.plan.plain_peak_bytes > BUDGET


@pytest.mark.slow
def test_evaluating_weights_that_are_the_optimizers_own_averages():
    ours, theirs = (compiled(built(), keras.optimizers.SGD(1.0, use_ema=True)) for _ in range(2))
    jaxckpt.attach(ours, memory=BUDGET)
    assert_same(fit(ours), fit(theirs))
    for _ in range(2):  # The first evaluation uses up the averages.
        assert_same(*(model.evaluate(X[:16], Y[:16], verbose=0) for model in (ours, theirs)))


@pytest.mark.slow
def test_a_refusal_leaves_the_model_whole_and_its_minimum_works():
    ours, theirs = (compiled(built(keras.layers.BatchNormalization())) for _ in range(2))
    first = jaxckpt.attach(ours, memory="10KiB")
    with pytest.raises(BudgetError) as caught:
        fit(ours)
    assert_same(ours.get_weights(), theirs.get_weights())
    handle = jaxckpt.attach(ours, memory=caught.value.minimum_bytes)
    first.detach()  # The second has replaced it.
    assert_same(fit(ours), fit(theirs))
    plan = handle.plan
    assert plan.peak_bytes <= caught.value.minimum_bytes < plan.plain_peak_bytes / 3
    handle.detach()
    assert vars(ours).keys() == vars(theirs).keys()
    assert_same(ours.train_on_batch(X, Y), theirs.train_on_batch(X, Y))
    assert handle.plan is plan


@pytest.mark.slow
@pytest.mark.parametrize("who", ["keras", "planner"])
def test_several_devices(who):
    options = {"validation_data": (X[:16], Y[:16]), "epochs": 2}
    expected = fit(compiled(built()), **options)
    if who == "keras":
        with keras.distribution.DataParallel().scope():
            handle = jaxckpt.attach(model := compiled(built()), memory=BUDGET // 2)
            assert_same(fit(model, **options), expected)
    else:
        mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
        handle = jaxckpt.attach(model := compiled(built()), memory=BUDGET // 2, mesh=mesh)
        assert_same(fit(model, **options), expected)
    assert len(model.weights[0].value.sharding.device_set) == 4
    assert handle.plan.peak_bytes <= BUDGET // 2


def test_what_cannot_work_is_refused():
    with pytest.raises(ConfigError, match=r"not a builtins.dict.*capture_grads=True"):
        jaxckpt.attach({}, memory=BUDGET)
    model = built()
    with pytest.raises(ConfigError, match="no argument 'budget'"):
        jaxckpt.attach(model, memory=BUDGET, budget=1)
    assert "make_train_function" not in vars(model)
    jaxckpt.attach(model, memory=BUDGET)
    for options in ({"run_eagerly": True}, {"jit_compile": False}):
        with pytest.raises(ConfigError, match="needs a compiled step"):
            compiled(model, **options).make_train_function()


ELSEWHERE = """
import sys, jaxckpt
jaxckpt.attach
assert not {"keras", "tunix", "flax.nnx"} & sys.modules.keys()
import keras
jaxckpt.attach(keras.Sequential(), memory="1GiB")
"""


@pytest.mark.slow
def test_another_backend_is_refused_and_no_trainer_is_imported_for_us():
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], env=environment, capture_output=True)
    assert b"this Keras runs on numpy. Set KERAS_BACKEND=jax" in done.stderr
