import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies
from jax.ad_checkpoint import checkpoint_name

from jaxckpt import (
    BudgetError,
    ConfigError,
    Custom,
    MemoryBased,
    SqrtStrategy,
    Uniform,
    explain,
    remat,
)
from jaxckpt.recompute.strategies import as_strategy
from tests import zoo

WEIGHTS = zoo.mlp_weights(9, hidden=128)
X = zoo.normal(0, 256, 16)
FORMS = {"loop": (zoo.scoped_mlp, WEIGHTS), "scan": (zoo.scanned_mlp, zoo.stacked(WEIGHTS))}
STRATEGIES = [
    Uniform(),
    Uniform(2),
    Uniform(4, nested=True),
    SqrtStrategy(),
    SqrtStrategy(nested=True),
    Custom(range(7)),
    MemoryBased("760KiB"),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
@pytest.mark.slow_after(4)
def test_each_strategy_lowers_compiled_memory_and_keeps_the_gradient(form, strategy):
    loss, weights = FORMS[form]
    lean = jax.jit(jax.value_and_grad(remat(loss, strategy))).lower(weights, X).compile()
    assert lean.memory_analysis().temp_size_in_bytes < 0.7 * zoo.gradient_memory(loss, weights, X)
    zoo.assert_close(lean(weights, X), jax.value_and_grad(loss)(weights, X))


def test_nesting_saves_more():
    flat, nested = (remat(zoo.scoped_mlp, Uniform(3, nested=n)) for n in (False, True))
    assert zoo.gradient_memory(nested, WEIGHTS, X) < zoo.gradient_memory(flat, WEIGHTS, X)


@pytest.mark.parametrize("form", FORMS)
def test_segments_cover_the_layers_asked_for(form):
    loss, weights = FORMS[form]

    def covered(strategy):
        plan = explain(loss, weights, X, strategy=strategy)
        return [[plan.layers.index(path) for path in s.layers] for s in plan.segments]

    assert covered("uniform:4") == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert covered("sqrt") == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert covered("custom:0,-1,*[35]") == [[0], [3], [5], [8]]


def test_a_policy_trades_memory_for_flops():
    full, dots = (
        explain(zoo.scoped_mlp, WEIGHTS, X, strategy=Uniform(policy=policy))
        for policy in (None, policies.dots_saveable)
    )
    assert full.peak_bytes < dots.peak_bytes
    assert dots.recompute_flops < full.recompute_flops / 10
    # Each layer's first matmul is needed again, and its second is not.
    assert full.recompute_flops == pytest.approx(9 * 2 * 256 * 16 * 128, rel=0.1)
    lean, kept = (remat(zoo.scoped_mlp, Uniform(policy=p)) for p in (None, "dots_saveable"))
    assert zoo.gradient_memory(lean, WEIGHTS, X) < zoo.gradient_memory(kept, WEIGHTS, X) / 2


def test_a_mapping_gives_each_layer_its_policy():
    strategy = Custom({0: policies.dots_saveable, "layer_[01]": None})
    plan = explain(zoo.scoped_mlp, WEIGHTS, X, strategy=strategy)
    assert [s.policy for s in plan.segments] == ["dots_saveable", None]


def test_memory_based_recomputes_nothing_if_all_fits():
    for loss, weights in FORMS.values():
        plan = explain(loss, weights, X, strategy="memory:1GiB")
        assert (plan.segments, plan.recompute_flops) == ((), 0)
        assert plan.peak_bytes == plan.plain_peak_bytes


def test_memory_based_chooses_tensors_within_a_layer():
    def gated(weights, x):
        for up, down in weights:
            x += (jax.nn.gelu(x @ up) * jnp.sin(x @ up[::-1])) @ down
        return jnp.mean(x**2)

    weights, x = zoo.mlp_weights(6, 256, 512), jax.ShapeDtypeStruct((256, 256), jnp.float32)
    plain = explain(gated, weights, x).plain_peak_bytes
    plan = explain(gated, weights, x, strategy=MemoryBased(plain * 2 // 3))
    assert any("matmul" in tensor.name for s in plan.segments for tensor in s.kept)
    lean = remat(gated, MemoryBased(plain * 2 // 3))
    assert zoo.gradient_memory(lean, weights, x) < 0.8 * zoo.gradient_memory(gated, weights, x)


@pytest.mark.parametrize("form", FORMS)
def test_more_budget_is_never_slower(form):
    loss, weights = FORMS[form]
    with pytest.raises(BudgetError, match="The least that does") as refusal:
        explain(loss, weights, X, strategy=MemoryBased(1))
    budgets = [int(refusal.value.minimum_bytes * 1.3**i) for i in range(9)]
    plans = [explain(loss, weights, X, strategy=MemoryBased(budget)) for budget in budgets]
    assert all(plan.peak_bytes <= budget for plan, budget in zip(plans, budgets, strict=True))
    times = [plan.extra_time for plan in plans]
    assert times == sorted(times, reverse=True)
    assert plans[0].recompute_flops > plans[-1].recompute_flops


def named(weights, x):
    for i, (up, down) in enumerate(weights):
        with jax.named_scope(f"layer_{i}"):
            x += jnp.tanh(checkpoint_name(x @ up, "hidden")) @ down
    return jnp.mean(x**2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"strategy": "custom:decoder*"},
            "'decoder\\*' in Custom matches nothing.*layer_0, layer_1",
        ),
        ({"strategy": "custom:9"}, "9 layers, from 0 \\(layer_0\\) to 8"),
        ({"strategy": "uniform", "layers": "block*"}, "matches nothing.*layer_0"),
        (
            {"strategy": Uniform(policy=policies.save_only_these_names("hiden"))},
            "'hiden'.*: hidden",
        ),
        (
            {
                "strategy": SqrtStrategy(
                    policy=policies.save_from_both_policies(
                        policies.dots_saveable, policies.save_only_these_names("hidden", "out")
                    )
                )
            },
            "'out'.*: hidden",
        ),
    ],
)
def test_what_matches_nothing_is_refused_with_what_exists(options, message):
    with pytest.raises(ConfigError, match=message):
        remat(named, **options)(WEIGHTS, X)


def test_a_name_that_exists_is_saved():
    strategy = Uniform(policy=policies.save_only_these_names("hidden"))
    kept, full = (explain(named, WEIGHTS, X, strategy=s) for s in (strategy, Uniform()))
    assert kept.recompute_flops < full.recompute_flops / 10


@pytest.mark.parametrize(
    ("text", "strategy"),
    [
        ("uniform", Uniform()),
        (" Uniform: 4", Uniform(4)),
        ("sqrt", SqrtStrategy()),
        ("custom:0, 3,dec*", Custom([0, 3, "dec*"])),
        ("memory:1.5gib", MemoryBased(3 * 2**29)),
    ],
)
def test_string_forms(text, strategy):
    assert as_strategy(text) == strategy
    assert hash(as_strategy(text)) == hash(strategy)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Uniform(0), "every"),
        (lambda: Uniform(nested="false"), "nested"),
        (lambda: SqrtStrategy(policy="dots"), "policy"),
        (lambda: Custom([]), "layers"),
        (lambda: Custom([1.5]), "layers"),
        (lambda: MemoryBased(0), "max_bytes"),
        (lambda: MemoryBased("2 parsecs"), "max_bytes"),
        (lambda: remat(jnp.sin, "uniform:x"), "every"),
        (lambda: remat(jnp.sin, "square"), "Unknown strategy 'square'"),
        (lambda: remat(jnp.sin, layers=3), "layers"),
        (lambda: remat("sqrt"), "strategy="),
    ],
)
def test_bad_configuration_is_refused_at_once(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_plan_prints_as_a_folded_table():
    text = str(explain(zoo.scoped_mlp, WEIGHTS, X, strategy="uniform"))
    assert "layer_0-8" in text
    assert text.isascii()
    assert max(map(len, text.splitlines())) <= 80
