import jax
import pytest

import jaxckpt
from jaxckpt.rewrites.tiling.loops import RegionLoop
from tests import zoo

W, X = zoo.mlp_weights(1, hidden=256), zoo.normal(0, 1, 1024, 16)


def test_a_fault_in_a_rewrite_raises_in_tests_and_only_costs_users_that_rewrite(monkeypatch):
    def step():
        return jaxckpt.jit(jaxckpt.grad(zoo.scoped_mlp), memory="1GiB")

    monkeypatch.delattr(RegionLoop, "_run")
    with pytest.raises(AttributeError, match="_run"):
        step()(W, X)
    monkeypatch.delenv("JAXCKPT_STRICT")
    zoo.assert_close(step()(W, X), jax.grad(zoo.scoped_mlp)(W, X))
