"""A plan that runs out of memory, while it compiles or is timed, is a miss and no more."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from benchmarks.peer import peak_of
from jaxckpt.devices.exhaustion import is_out_of_memory, needed_bytes
from jaxckpt.jitting.request import Request
from jaxckpt.planning import compile as build
from tests import zoo

GIB = 2**30
EXHAUSTED = "RESOURCE_EXHAUSTED: "
ALLOCATOR = f"{EXHAUSTED}Out of memory while trying to allocate"
AUTOTUNER = f"INTERNAL: Autotuning failed for HLO: %dot = f32[8,8] with error: {ALLOCATOR} 1.0KiB."
WEIGHTS, X = zoo.mlp_weights(3), zoo.normal(0, 512, 16)
UPDATED = jax.tree.map(lambda w, g: w - 0.1 * g, WEIGHTS, jax.grad(zoo.scoped_mlp)(WEIGHTS, X))


@pytest.mark.parametrize(
    ("message", "gib"),
    [
        ("Ran out of memory in memory space hbm. Used 49.34G of 32.00G hbm.", 49.34),
        ("TPU TensorCore Hbm usage: 34.82G, SparseCore Hbm usage 174.10G, exceeding", 208.92),
        ("it's unlikely to have enough memory. Requires 3.84T, has 90.96G available.", 3932.16),
        ("Allocation (size=107374182400) would exceed memory (size=17179869184) space=hbm", 101),
        ("Error loading program 'jit_f': Attempting to reserve 29.49G at the bottom", 30.49),
        ("Out of memory while trying to allocate 12.50GiB.", 13.5),
        ("Out of memory while trying to allocate 2147483648 bytes.", 3),
        ("Failed to allocate request for 512.00MiB (536870912B) on device ordinal 0", 1.5),
        ("Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory", 1),
    ],
)
def test_each_wording_gives_its_size(message, gib):
    for wrapping in ("", "UNKNOWN: Failed to determine best cudnn convolution algorithm: "):
        assert needed_bytes(wrapping + EXHAUSTED + message, GIB) == pytest.approx(gib * GIB)


@pytest.mark.parametrize(
    "message",
    [
        f"{EXHAUSTED}Allocation (size=134217728) would exceed memory (size=67108864) space=vmem",
        f"{EXHAUSTED}Ran out of memory in memory space vmem. Used 17.00M of 16.00M vmem.",
        f"{EXHAUSTED}Shared memory size limit exceeded: requested 262144, available: 232448",
        "INTERNAL: Autotuning failed for HLO: %dot = f32[8,8] with error: No valid config found!",
    ],
)
def test_other_failures_are_not_misses(message):
    assert needed_bytes(message, GIB) is None


def test_a_real_failed_allocation_is_recognized():
    with pytest.raises(jax.errors.JaxRuntimeError) as failure:
        jnp.zeros((2**30, 2**28)).block_until_ready()
    assert is_out_of_memory(failure.value)


def with_make_train_step(budget, **options):
    def loss_fn(weights, x, key):
        return zoo.scoped_mlp(weights, x)

    memory = jaxckpt.MemoryConfig(budget)
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(0.1), WEIGHTS, X, memory=memory, **options)
    return step.plan, lambda: step(step.init(WEIGHTS, jax.random.key(0)), X)[0].model


def with_jit(budget, **options):
    @jaxckpt.jit(memory=budget, **options)
    def step(weights, x):
        grads = jaxckpt.grad(zoo.scoped_mlp)(weights, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads)

    return step.plan_for(WEIGHTS, X), lambda: step(WEIGHTS, X)


both_ways = pytest.mark.parametrize("planned", [with_make_train_step, with_jit])


def fail_compiles(monkeypatch, fails):
    """Makes the compiler raise the autotuner's error where `fails(compiled, options)`."""
    real = build._staged

    def failing(plans, options, respell):
        def compile_or_fail():
            if fails(compiled := staged.compile(), options):
                raise jax.errors.JaxRuntimeError(AUTOTUNER)
            return compiled

        staged = real(plans, options, respell)
        return staged._replace(compile=compile_or_fail)

    monkeypatch.setattr(build, "_staged", failing)


def fail_runs(monkeypatch, fails):
    """Makes a step raise where `fails(peak)`, after it has used up its donated arguments."""
    real, stage = jax.stages.Compiled.__call__, Request.stage

    def run_or_fail(run, compiled, *args):
        results = run(*args)
        if fails(peak_of(compiled)):
            raise ValueError(f"{ALLOCATOR} 1.0KiB.")
        return results

    def of_train_step(compiled, *args):
        return run_or_fail(functools.partial(real, compiled), compiled, *args)

    def of_jit(*args):
        staged = stage(*args)
        return staged._replace(call=functools.partial(run_or_fail, staged.call, staged.compile()))

    monkeypatch.setattr(jax.stages.Compiled, "__call__", of_train_step)
    monkeypatch.setattr(Request, "stage", of_jit)


@both_ways
def test_the_search_goes_on_after_a_compile_that_runs_out(planned, monkeypatch):
    room = planned("1GiB")[0].peak_bytes * 0.8
    fail_compiles(monkeypatch, lambda compiled, _: peak_of(compiled) > room)
    plan, run = planned("1GiB")
    assert plan.peak_bytes <= room
    zoo.assert_close(run(), UPDATED)


@both_ways
def test_a_step_that_only_the_autotuner_has_no_room_for_is_kept(planned, monkeypatch):
    peak, options = planned("1GiB")[0].peak_bytes, build.compiler_options
    monkeypatch.setattr(build, "compiler_options", lambda _, **given: options("gpu", **given))
    fail_compiles(monkeypatch, lambda _, options: "xla_gpu_autotune_level" not in options)
    plan, _ = planned("1GiB")
    assert plan.peak_bytes == peak and any("autotuner ran out" in note for note in plan.notes)


@both_ways
def test_tuning_goes_on_when_the_favourite_runs_out(planned, monkeypatch):
    room = planned("1GiB")[0].peak_bytes - 1
    fail_runs(monkeypatch, lambda peak: peak > room)
    plan, run = planned("1GiB", tune=1e-3)
    assert plan.timings and all(timing.peak_bytes <= room for timing in plan.timings)
    assert any("ran out of memory in a trial run" in note for note in plan.notes)
    zoo.assert_close(run(), UPDATED)


def test_tuning_keeps_the_favourite_when_its_rivals_run_out(monkeypatch):
    def loss_fn(weights, x, key):
        return jaxckpt.Loss(zoo.scoped_mlp(weights, x), weight=len(x))

    def fails(peak):
        peaks.append(peak)
        return peak != peaks[0]

    peaks = []
    fail_runs(monkeypatch, fails)
    problem = loss_fn, optax.sgd(0.1), WEIGHTS, zoo.normal(0, 2, 2048, 16)
    plan = jaxckpt.make_train_step(*problem, memory=jaxckpt.MemoryConfig("6MB"), tune=True).plan
    assert len(set(peaks)) > 1 and {timing.peak_bytes for timing in plan.timings} == {peaks[0]}


def test_a_step_is_left_untuned_if_no_trial_run_has_room(monkeypatch):
    peak = with_make_train_step("1GiB")[0].peak_bytes
    fail_runs(monkeypatch, lambda _: True)
    with pytest.warns(UserWarning, match="not tuned.*ran out of memory"):
        plan, _ = with_make_train_step("1GiB", tune=True)
    assert plan.peak_bytes == peak and not plan.timings
