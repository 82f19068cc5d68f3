import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxckpt import (
    BudgetError,
    ConfigError,
    Loss,
    MemoryConfig,
    MemorySettings,
    TrainPlan,
    Uniform,
    make_train_step,
    recommend_settings,
)
from jaxckpt.sizes import format_size
from tests import zoo

WEIGHTS = zoo.mlp_weights(6)
X = zoo.normal(0, 12, 128, 16)
TX = optax.sgd(0.1, momentum=0.9)


def unweighted(weights, x, key):
    return zoo.scoped_mlp(weights, x)


def weighted(weights, x, key):
    return Loss(zoo.scoped_mlp(weights, x), weight=len(x))


def plan_for(loss_fn, budget=0, **options):
    return make_train_step(loss_fn, TX, WEIGHTS, X, memory=MemoryConfig(budget), **options)


def compiled_peak(step):
    m = step.compiled.memory_analysis()
    return (
        m.argument_size_in_bytes
        + m.output_size_in_bytes
        + m.temp_size_in_bytes
        - m.alias_size_in_bytes
    )


def one_step(step):
    return step(step.init(WEIGHTS, jax.random.key(0)), X)[0].model


@pytest.fixture(scope="module")
def plain():
    return plan_for(weighted)


def test_no_budget_gives_the_plain_step(plain):
    assert plain.plan.settings == MemorySettings(12, False, False, 1)
    assert plain.plan.peak_bytes == compiled_peak(plain) == sum(plain.plan.breakdown.values())
    assert plan_for(weighted, "auto").plan.peak_bytes == plain.plan.peak_bytes


@pytest.mark.parametrize(
    ("loss_fn", "share"), [(weighted, 0.5), (weighted, 0.11), (unweighted, 0.8), (unweighted, 0.55)]
)
@pytest.mark.slow_after(1)
def test_a_planned_step_fits_and_gives_the_plain_result(plain, loss_fn, share):
    budget = int(plain.plan.peak_bytes * share)
    step = plan_for(loss_fn, budget)
    assert step.plan.peak_bytes == compiled_peak(step) <= budget
    assert step.plan.compiles <= 4
    zoo.assert_close(one_step(step), one_step(plain))
    assert "microbatches" in step.plan.notes[0]


@pytest.mark.parametrize("loss_fn", [weighted, unweighted])
@pytest.mark.slow_after(1)
def test_an_impossible_budget_gives_a_minimum_that_works(loss_fn):
    with pytest.raises(BudgetError, match="optimizer state") as refusal:
        plan_for(loss_fn, "1kB")
    minimum = refusal.value.minimum_bytes
    assert compiled_peak(plan_for(loss_fn, minimum)) <= minimum


@pytest.mark.slow
def test_batch_statistics_keep_the_batch_whole():
    def loss_fn(model, x, key):
        return Loss(jnp.mean(model(x) ** 2), weight=len(x))

    problem = (loss_fn, TX, nnx.eval_shape(zoo.NnxNet), jax.ShapeDtypeStruct((512, 8), jnp.float32))
    with pytest.raises(BudgetError, match=r"zoo.py:\d+ mixes rows.*microbatch_size=") as refusal:
        make_train_step(*problem, memory=MemoryConfig(1))
    step = make_train_step(*problem, memory=MemoryConfig(refusal.value.minimum_bytes))
    assert step.plan.settings.gradient_accumulation == 1


def test_what_is_pinned_is_left_alone(plain):
    budget = plain.plan.peak_bytes // 4
    by_strategy = plan_for(weighted, budget, strategy=Uniform(3)).plan
    assert [len(s.layers) for s in by_strategy.remat.segments] == [3, 3]
    by_size = plan_for(weighted, 3 * budget, microbatch_size=12).plan
    assert by_size.settings == MemorySettings(12, True, False, 1)
    with pytest.raises(BudgetError, match="microbatch size below 12"):
        plan_for(weighted, budget // 4, microbatch_size=12)


def test_planning_a_huge_model_runs_and_allocates_nothing():
    ran = []

    def loss_fn(weights, x, key):
        jax.debug.callback(lambda: ran.append(1))
        return weighted(weights, x, key)

    shape = jax.ShapeDtypeStruct((2**16, 2**16), jnp.float32)  # 16 GiB each.
    batch = jax.ShapeDtypeStruct((2, 2**16, 2**16), jnp.float32)
    before = sum(x.nbytes for x in jax.live_arrays())
    step = make_train_step(loss_fn, TX, [(shape, shape)] * 4, batch, memory=MemoryConfig("800GiB"))
    assert 256 * 2**30 < step.plan.peak_bytes <= 800 * 2**30
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 2**20
    assert not ran


def test_the_report_is_plain_and_narrow(plain):
    text = str(plan_for(unweighted, plain.plan.peak_bytes * 2 // 3).plan)
    assert all(word in text for word in ("Planned peak", "Plain peak", "Recomputed", "layer_"))
    assert text.isascii()
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(("loss_fn", "share"), [(weighted, 0.15), (unweighted, 0.15)])
@pytest.mark.slow_after(1)
def test_recommended_settings_fit_and_one_more_example_does_not(plain, loss_fn, share):
    budget = int(plain.plan.peak_bytes * share)
    settings = recommend_settings(loss_fn, TX, WEIGHTS, X, budget)
    step = plan_for(loss_fn, settings=settings)
    assert step.plan.settings == settings
    assert compiled_peak(step) <= budget
    size = settings.max_batch_size + 1
    assert size <= 12
    larger = MemorySettings(size, settings.use_gradient_checkpointing, False, -(-12 // size))
    with pytest.raises(BudgetError):
        plan_for(loss_fn, budget, settings=larger)


@pytest.mark.slow
def test_recommended_settings_recompute_and_do_not_split_rows_that_mix(plain):
    def mixed(weights, x, key):
        return zoo.scoped_mlp(weights, x - x.mean(0))

    settings = recommend_settings(mixed, TX, WEIGHTS, X, int(plain.plan.peak_bytes * 0.6))
    assert settings == MemorySettings(12, True, False, 1)


@pytest.mark.slow
def test_recommendations_at_the_extremes(plain):
    recommended = recommend_settings(weighted, TX, WEIGHTS, X, plain.plan.peak_bytes)
    assert recommended == MemorySettings(12, False, False, 1)
    with pytest.raises(BudgetError) as refusal:
        recommend_settings(weighted, TX, WEIGHTS, X, 1)
    assert (
        recommend_settings(weighted, TX, WEIGHTS, X, refusal.value.minimum_bytes).max_batch_size
        == 1
    )


def test_settings_without_a_budget_recompute_every_layer():
    plan = plan_for(weighted, settings=MemorySettings(4, True, False, 3)).plan
    assert (len(plan.remat.segments), plan.settings.gradient_accumulation) == (6, 3)


@pytest.fixture(scope="module")
def planned(plain):
    return plan_for(weighted, plain.plan.peak_bytes // 3, microbatch_size=5)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.slow_after(1)
def test_a_plan_in_json_gives_the_same_step(planned, tmp_path, encoding):
    source = planned.plan.to_json()
    if encoding:
        (tmp_path / "plan.json").write_text(source, encoding)
        source = tmp_path / "plan.json"
    again = plan_for(weighted, plan=source)
    assert isinstance(again.plan, TrainPlan)
    assert again.plan.remat.segments
    assert (again.plan.remat, again.plan.peak_bytes) == (
        planned.plan.remat,
        planned.plan.peak_bytes,
    )
    assert again.plan.compiles == 1
    assert jax.tree.all(jax.tree.map(jnp.array_equal, one_step(again), one_step(planned)))


def test_a_plan_for_a_scan_goes_through_json():
    problem = (lambda w, x, key: zoo.scanned_mlp(w, x), TX, zoo.stacked(WEIGHTS), X)
    first = make_train_step(*problem, strategy=Uniform(4, nested=True, policy="dots_saveable")).plan
    assert make_train_step(*problem, plan=first).plan.remat == first.remat


def test_a_plan_that_does_not_match_is_refused(planned, tmp_path):
    text = planned.plan.to_json()
    with pytest.raises(ConfigError, match="does not match this model"):
        make_train_step(weighted, TX, WEIGHTS[:5], X, plan=text)
    with pytest.raises(ConfigError, match="batch of 12"):
        make_train_step(weighted, TX, WEIGHTS, X[:10], plan=text)
    with pytest.raises(ConfigError, match="Raise max_memory_bytes"):
        plan_for(weighted, 1000, plan=text)
    edited = json.loads(text)
    edited["gradients"][0]["remat"][0]["schedule"][0]["span"][1] = 10**6
    for source, message in [
        (json.dumps(edited), "edited"),
        (json.dumps({**edited, "jaxckpt_plan": 99}), "newer jaxckpt"),
        (text[:-9], "not JSON"),
        ("[]", "not JSON"),
        (tmp_path / "missing.json", "cannot be read"),
    ]:
        with pytest.raises(ConfigError, match=message):
            plan_for(weighted, plan=source)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MemoryConfig(-1), "max_memory_bytes"),
        (lambda: MemoryConfig("2 GiBs of it"), "max_memory_bytes"),
        (lambda: MemoryConfig(use_memory_pool="false"), "use_memory_pool"),
        (lambda: MemoryConfig(checkpoint_interval=-1), "checkpoint_interval"),
        (lambda: MemorySettings(0, False, False, 1), "max_batch_size"),
        (lambda: plan_for(weighted, microbatch_size=0), "microbatch_size"),
        (lambda: plan_for(weighted, strategy="all"), "Unknown strategy"),
        (lambda: plan_for(weighted, settings=MemorySettings(4, False, False, 2)), "makes 3"),
        (
            lambda: plan_for(
                weighted, settings=MemorySettings(4, False, False, 3), strategy="sqrt"
            ),
            "both",
        ),
        (lambda: make_train_step(weighted, TX, WEIGHTS, X, memory="2GiB"), "MemoryConfig"),
        (lambda: make_train_step(weighted, optax.sgd, WEIGHTS, X), "optimizer"),
        (lambda: make_train_step(weighted, TX, WEIGHTS, {"a": X, "b": X[:3]}), "a has 12, b has 3"),
    ],
)
def test_bad_configuration_is_refused_by_name(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_the_plain_peak_is_the_compilers(plain, planned):
    assert planned.plan.plain_peak_bytes == compiled_peak(plain)
    assert format_size(compiled_peak(plain)) + " without a plan" in str(planned.plan)


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray])
def test_arrays_that_the_loss_closes_over_count_once_under_their_own_name(convert):
    teacher = convert(zoo.normal(0, 16, 2**14))

    def loss_fn(weights, x, key):
        taught = jax.jit(lambda x: x[0, :1] @ teacher)(x).mean() + teacher[0, 0]
        return zoo.scoped_mlp(weights[:1], x[:1]) * taught

    plan = plan_for(loss_fn).plan
    assert plan.breakdown["closed-over arrays"] == teacher.nbytes
    assert sum(plan.breakdown.values()) == plan.peak_bytes
    assert min(plan.breakdown.values()) >= 0
    with pytest.raises(BudgetError, match=r"closed-over arrays 1\.00 MiB"):
        plan_for(loss_fn, teacher.nbytes)


@pytest.mark.parametrize("name", ["[a] plan.json", "{a}.json"])
def test_a_file_name_that_looks_like_json(planned, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="nor the name of a file"):
        plan_for(weighted, plan=name)
    (tmp_path / name).write_text(planned.plan.to_json())
    assert plan_for(weighted, plan=name).plan.remat == planned.plan.remat


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_minimum_is_the_least_and_every_budget_above_it_fits(seed):
    random = np.random.default_rng(seed)
    sizes = (int(random.choice(n)) for n in ([3, 4, 6], [16, 64], [32, 128], [4, 6], [16, 128]))
    depth, width, hidden, rows, tokens = sizes
    weights, x = zoo.mlp_weights(depth, width, hidden), zoo.normal(0, rows, tokens, width)
    model, fn = (zoo.stacked(weights), zoo.scanned_mlp) if seed > 1 else (weights, zoo.scoped_mlp)

    def peak_within(budget):
        def loss_fn(w, x, key):
            return Loss(fn(w, x), weight=len(x) if seed % 2 else None)

        try:
            return make_train_step(
                loss_fn, TX, model, x, memory=MemoryConfig(budget)
            ).plan.peak_bytes
        except BudgetError as error:
            return error.minimum_bytes

    least = peak_within(1)
    assert peak_within(least - 1) == peak_within(int(least * 0.97)) == peak_within(least) == least
    for budget in (least * random.uniform(1, [1.05, 1.2, 1.6])).astype(int).tolist():
        assert least <= peak_within(budget) <= budget
