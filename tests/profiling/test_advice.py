"""What a profile advises works as it is written."""

import re

import jax.numpy as jnp
import optax
import pytest

import jaxckpt


@pytest.mark.slow
def test_the_way_to_a_train_steps_minimum():
    def loss(w, x, key):
        return jnp.mean(jnp.tanh(x @ w) ** 2)

    problem = loss, optax.sgd(0.1), jnp.ones((8, 512)), jnp.ones((256, 8))
    report = jaxckpt.profile(jaxckpt.make_train_step(*problem), minimum=True)
    (memory,) = re.findall(r"with memory=(\S+)\.$", " ".join(str(report).split()))
    step = jaxckpt.make_train_step(*problem, memory=eval(memory))
    assert step.plan.peak_bytes == report.minimum_bytes
