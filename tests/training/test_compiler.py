"""The compiled step recomputes what its plan says, whatever else the compiler is told."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from jaxckpt.problem.xla_options import compiler_options
from tests import zoo
from tests.devices.test_targets import cuda

DISABLED = "xla_disable_hlo_passes"
# Six of these take 18 GiB, which an L4 holds, but not within the 80% that XLA aims at.
X = jax.ShapeDtypeStruct((3 * 2**18, 1024), jnp.float32)
W = [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 4
PEAK = 6 * X.size * 4


def loss_fn(weights, x, key=None):
    for w in weights:
        x = jnp.sin(x @ w)
    return x.sum()


@cuda
def test_xla_rematerializes_nothing_in_a_step_that_fills_the_card():
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(0.1), W, X, target="l4")
    assert step.plan.recompute_flops == 0 and ".remat" not in step.compiled.as_text()
    assert step.plan.peak_bytes == pytest.approx(PEAK, rel=0.01)


@cuda
def test_nor_does_it_under_jit_when_the_user_disables_another_pass():
    options = {DISABLED: "cse"}
    unplanned = jaxckpt.jit(jax.grad(loss_fn), memory=0, target="l4", compiler_options=options)
    assert unplanned.plan_for(W, X).peak_bytes == pytest.approx(PEAK, rel=0.01)


def test_the_users_options_win_and_disabled_passes_add_up(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to=here --{DISABLED}=cse,dce")
    assert compiler_options("gpu") == {DISABLED: "cse,dce,rematerialization"}
    assert compiler_options("tpu") == {}
    theirs = {DISABLED: "algsimp", "xla_gpu_autotune_level": 2}
    merged = compiler_options("gpu", autotune=False, overrides=theirs)
    assert merged == {DISABLED: "algsimp,rematerialization", "xla_gpu_autotune_level": 2}
    only = {"xla_enable_hlo_passes_only": "cse"}
    assert compiler_options("gpu", overrides=only) == only


def test_a_users_disabled_pass_does_not_undo_recomputation_on_a_cpu():
    def peak(**options):
        memory = jaxckpt.MemoryConfig(checkpoint_interval=1)
        step = jaxckpt.jit(jaxckpt.grad(zoo.scoped_mlp), memory=memory, **options)
        return step.plan_for(zoo.mlp_weights(4), zoo.normal(0, 512, 16)).peak_bytes

    assert peak(compiler_options={DISABLED: "no-such-pass"}) == peak()
