"""Plans and programs that are cached beside JAX's compilation cache."""

import concurrent.futures
import functools
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.planning import cache
from tests.zoo import assert_close

BUDGET = "300KiB"
W = np.linspace(-1, 1, 8 * 512, dtype=np.float32).reshape(8, 512)
X = np.sin(np.arange(256 * 8, dtype=np.float32)).reshape(256, 8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    """JAX keeps the folder that it first used, so only the plans go to this one."""
    monkeypatch.delenv(cache.SWITCH, raising=False)
    caplog.set_level(logging.INFO, "jaxckpt.planner")
    before = jax.config.values["jax_compilation_cache_dir"]
    if before is None:
        pytest.skip("JAX's cache cannot load what it compiled for an absent device")
    jax.jit(lambda: jnp.zeros(3) + 1)()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / cache.FOLDER
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.fixture
def source(caplog):
    """Returns what a call's step came from, and the call's result."""

    def of(fn, *args, **kwargs):
        caplog.clear()
        result = fn(*args, **kwargs)
        if "Compiling plan" in caplog.text:
            return "search", result
        return "plan" if "cached plan" in caplog.text else "program", result

    return of


def loss(w, x, scale=2.0):
    return jnp.mean(jnp.tanh(x @ w * scale) ** 2)


def step_of(lib, loss=loss):
    return lambda w, x, count=0: (w - lib.grad(loss)(w, x), count + 1)


def jitted(loss=loss, memory=BUDGET, **options):
    return jaxckpt.jit(step_of(jaxckpt, loss), memory=memory, **options)


def test_a_second_start_runs_the_cached_program_and_reports_the_same_plan(source):
    first, second = jitted(donate_argnums=0), jitted(donate_argnums=0)
    assert source(first, jnp.array(W), X, 0)[0] == "search"
    origin, result = source(second, donated := jnp.array(W), X, 0)
    expected = jax.jit(step_of(jax))(W, X, 0)
    assert origin == "program" and donated.is_deleted()
    assert_close(result, expected)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, expected)
    assert not result[0].committed
    second(result[0], X, result[1])
    assert second._cache_size() == 1
    assert second.plan.to_json() == first.plan.to_json() and cache.NOTE in second.plan.notes
    assert second.compiled.memory_analysis().temp_size_in_bytes <= first.plan.peak_bytes


def test_a_cached_step_that_has_changed_since_says_why_it_has_no_plan(source):
    losses = [loss]
    first, second = (jitted(lambda w, x: losses[0](w, x)) for _ in range(2))
    assert [source(fn, W, X)[0] for fn in (first, second)] == ["search", "program"]
    losses.clear()
    assert first.plan.peak_bytes
    with pytest.raises(jaxckpt.ConfigError, match="read the plan before the change"):
        _ = second.plan
    assert_close(second(W, X), step_of(jax)(W, X))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jnp.asarray, nnx.Param])
def test_debug_nans_names_the_operation_in_a_cached_program(source, wrap):
    with jax.debug_nans(True):
        steps = [jaxckpt.jit(lambda w, x: loss(w[...], x), memory=BUDGET) for _ in range(2)]
        assert [source(fn, wrap(W), X)[0] for fn in steps] == ["search", "program"]
        with pytest.raises(FloatingPointError, match="dot_general"):
            steps[1](wrap(W), jnp.full_like(X, np.inf))


def clipping(bound):
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -bound, bound),))
    return lambda w, x: loss(clip(w), x)


def shifted(by):
    table = np.arange(512, dtype=np.float32) * by
    return lambda w, x: loss(w + table, x)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "losses",
    [
        [clipping(1.0), clipping(1e-5)],
        [shifted(1e-3), shifted(-2e-3)],
        [loss, lambda w, x: loss(w, x, 3.0)],
    ],
    ids=["backward rule", "closed-over array", "literal"],
)
def test_any_change_to_the_program_is_a_miss(source, losses):
    for origin in ("search", "program"):
        for fn in losses:
            found = source(jitted(fn), W, X)
            assert found[0] == origin
            assert_close(found[1], step_of(jax, fn)(W, X))


@pytest.mark.slow
def test_functions_that_read_different_arguments_are_told_apart():
    for i in (0, 1):
        step = jaxckpt.jit(lambda *ws, i=i: jaxckpt.grad(loss)(ws[i], X), memory="1MiB")
        assert_close(step(W, W / 2), jax.grad(loss)((W, W / 2)[i], X))


@pytest.mark.slow
def test_the_budget_the_options_the_shapes_and_the_versions_are_in_the_key(source, monkeypatch):
    jitted()(W, X)
    assert source(jitted(memory="290KiB"), W, X)[0] == "search"
    assert source(jitted(donate_argnums=0), W, X)[0] == "search"
    assert source(jitted(precision="bfloat16"), W, X)[0] == "search"
    assert source(jitted(), W, X[:128])[0] == "search"
    assert source(jitted(), jax.device_put(W, jax.devices()[1]), X)[0] == "search"
    with pytest.raises(jaxckpt.BudgetError):
        jaxckpt.jit(step_of(jax), memory=BUDGET)(W, X)
    assert source(jitted(), W, X)[0] == "program"
    monkeypatch.setattr(cache, "_software", lambda: "a later release")
    assert source(jitted(), W, X)[0] == "search"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
    ids=["half-written", "empty", "a flipped bit"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(source, folder, damage):
    jitted()(W, X)
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for origin in ("search", "program"):
        found = source(jitted(), W, X)
        assert found[0] == origin
        assert_close(found[1], step_of(jax)(W, X))


def test_writers_that_share_the_folder_never_leave_a_torn_entry(folder):
    jitted()(W, X)
    path = min(folder.iterdir(), key=lambda x: x.stat().st_size)
    limits = cache.Limits([jaxckpt.planning.budget.Budget(300 * 1024)], 0, 0, (), "")
    entry = cache.CacheEntry(cache.epath.Path(path), limits)
    plan = entry.read().plan

    def write_and_read(i):
        entry.write(plan, bytes([i]) * 100_000)
        return entry.read()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(len(set(x.program)) == 1 for x in pool.map(write_and_read, range(40)))
    assert not list(folder.glob("*.tmp"))


@pytest.mark.slow
def test_nothing_is_kept_while_caching_is_off_and_a_bad_folder_is_only_logged(
    folder, monkeypatch, caplog
):
    monkeypatch.setenv(cache.SWITCH, "0")
    jitted()(W, X)
    assert not folder.exists()
    monkeypatch.delenv(cache.SWITCH)
    folder.write_text("A file is in the way.")
    assert_close(jitted()(W, X), step_of(jax)(W, X))
    assert "could not be cached" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["min", "auto", "50%"])
def test_a_budget_in_words_is_cached_too(source, memory):
    steps = [jitted(memory=memory) for _ in range(2)]
    assert [source(step, W, X)[0] for step in steps] == ["search", "program"]
    assert steps[0].plan.peak_bytes == steps[1].plan.peak_bytes


@pytest.mark.slow
def test_a_tuned_plan_keeps_its_times(source):
    steps = [jitted(tune=1) for _ in range(2)]
    assert [source(step, W, X)[0] for step in steps] == ["search", "program"]
    assert steps[0].plan.timings == steps[1].plan.timings != ()


@pytest.mark.slow
def test_a_step_with_a_callback_has_its_plan_cached_and_calls_its_own_callback(source):
    def reporting(seen):
        def step(w, x):
            value, grads = jaxckpt.value_and_grad(loss)(w, x)
            jax.debug.callback(seen.append, value)
            return grads

        return jaxckpt.jit(step, memory=BUDGET)

    for origin in ("search", "plan"):
        seen = []
        assert source(reporting(seen), W, X)[0] == origin
        jax.effects_barrier()
        assert_close(seen, [loss(W, X)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(source, kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
        for origin in ("search", "program"):
            found = source(jitted(memory="150KiB"), W, x)
            assert found[0] == origin
            assert_close(found[1], step_of(jax)(W, X))
    for origin in ("search", "plan"):
        found = source(jitted(memory="150KiB", mesh=mesh), W, X)
        assert found[0] == origin
        assert_close(found[1], step_of(jax)(W, X))


@pytest.mark.slow
def test_nnx_objects_are_updated_in_place_by_a_cached_program(source):
    def trained(jit, lib):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(8, 256, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.gelu
        model = nnx.Sequential(*layers, nnx.Linear(256, 8, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

        @functools.partial(jit, static_argnames="power")
        def step(model, optimizer, x, power):
            optimizer.update(model, lib.grad(lambda m: jnp.mean(m(x) ** power))(model))

        origin = source(step, model, optimizer, X, power=2)[0]
        step(model, optimizer, X, power=2)
        return origin, jax.tree.leaves(nnx.state((model, optimizer), nnx.Not(nnx.RngKey)))

    expected = trained(nnx.jit, nnx)[1]
    for origin in ("search", "program"):
        found = trained(functools.partial(jaxckpt.jit, memory="500KiB"), jaxckpt)
        assert found[0] == origin
        assert_close(found[1], expected)


@pytest.mark.slow
def test_an_equinox_module_keeps_its_settings(source):
    model = eqx.nn.MLP(8, 8, 256, 1, key=jax.random.key(0))

    def step(model, x):
        grads = jaxckpt.grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(model)
        return eqx.apply_updates(model, grads)

    for origin in ("search", "program"):
        found = source(jaxckpt.jit(step, memory=BUDGET), model, X)
        assert found[0] == origin and found[1].activation is model.activation
        assert_close(*(eqx.filter(x, eqx.is_array) for x in (found[1], step(model, X))))


@pytest.mark.slow
def test_make_train_step_uses_the_cache(source):
    def made(rate):
        memory = jaxckpt.MemoryConfig(BUDGET)
        return jaxckpt.make_train_step(
            lambda w, x, key: loss(w, x), optax.sgd(rate), W, X, memory=memory
        )

    found = [source(made, rate) for rate in (1.0, 1.0, 0.5)]
    assert [origin for origin, _ in found] == ["search", "plan", "search"]
    step = found[1][1]
    assert step.plan.to_json() == found[0][1].plan.to_json()
    assert_close(step(step.init(W, jax.random.key(0)), X)[0].model, step_of(jax)(W, X)[0])
