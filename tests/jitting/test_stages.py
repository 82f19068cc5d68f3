"""What `jax.jit` offers besides a call, and budgets that are given in words."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from tests.zoo import assert_close

W = np.linspace(-1, 1, 8 * 512, dtype=np.float32).reshape(8, 512)
X = np.sin(np.arange(256 * 8, dtype=np.float32)).reshape(256, 8)


def loss(w, x, power=2):
    return jnp.mean(jnp.tanh(x @ w) ** power)


def step(w, power, x):
    return w - jaxckpt.grad(loss)(w, x, power)


def jitted(memory="300KiB"):
    return jaxckpt.jit(step, memory=memory, static_argnums=1)


def test_each_stage_is_that_of_the_planned_step():
    fn, abstract = jitted(), jax.ShapeDtypeStruct(X.shape, X.dtype)
    traced = fn.trace(W, 2, abstract)
    lowered = fn.lower(W, 2, abstract)
    compiled = lowered.compile()
    assert isinstance(traced, jax.stages.Traced) and isinstance(compiled, jax.stages.Compiled)
    assert traced.out_info.shape == W.shape and "scan" in str(traced.jaxpr)
    assert isinstance(lowered, jax.stages.Lowered) and "stablehlo.while" in lowered.as_text()
    assert 0 < compiled.memory_analysis().temp_size_in_bytes < fn.plan.peak_bytes <= 300 * 1024
    assert compiled.cost_analysis()["flops"] > 0
    assert_close(compiled(W, X), W - jax.grad(loss)(W, X))
    with pytest.raises(TypeError, match="other shapes"):
        compiled(W, X[:5])
    with pytest.raises(jaxckpt.ConfigError, match="compiler_options= would compile another"):
        lowered.compile({"xla_cpu_enable_fast_math": True})
    fn(W, 2, X)
    assert fn._cache_size() == 1
    fn.clear_cache()
    assert fn._cache_size() == 0 and fn.plan is None
    assert_close(fn(W, 2, X), compiled(W, X))


def test_eval_shape_needs_no_plan():
    fn = jitted(memory=1)
    assert fn.eval_shape(W, 2, X) == jax.jit(step, static_argnums=1).eval_shape(W, 2, X)
    assert fn.plan is None
    model = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))
    assert jaxckpt.jit(lambda m: m, memory=1).eval_shape(model).activation is model.activation


class Trained(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(8, 512, rngs=nnx.Rngs(0))

    def loss(self, x):
        return jnp.mean(jnp.tanh(self.linear(x)) ** 2)

    @jaxckpt.jit(memory="300KiB")
    def descend(self, x):
        grads = jaxckpt.grad(Trained.loss)(self, x)
        nnx.update(self, jax.tree.map(jnp.subtract, nnx.state(self), grads))


def update(model, optimizer, x):
    value, grads = jaxckpt.value_and_grad(Trained.loss)(model, x)
    optimizer.update(model, grads)
    return value


def after_steps(bind):
    model = Trained()
    call = bind(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param))
    for _ in range(3):
        call(X)
    return nnx.to_pure_dict(nnx.state(model))


def as_compiled(fn):
    def bind(*state):
        compiled = fn.lower(*state, X).compile()
        return lambda x: compiled(*state, x)

    return bind


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "way",
    [
        lambda fn: lambda *state: nnx.cached_partial(fn, *state),
        lambda fn: lambda model, _: model.descend,
        as_compiled,
    ],
    ids=["cached_partial", "method", "compiled"],
)
def test_nnx_objects_are_updated(way):
    fn = jaxckpt.jit(update, memory="300KiB")
    expected = after_steps(lambda *state: lambda x: update(*state, x))
    assert_close(after_steps(way(fn)), expected)
    assert fn._cache_size() <= 1


@pytest.mark.slow
def test_min_is_the_least_budget_that_works():
    with pytest.raises(jaxckpt.BudgetError) as caught:
        jitted(1)(W, 2, X)
    fn = jitted(" MIN ")
    assert_close(fn(W, 2, X), W - jax.grad(loss)(W, X))
    assert fn.plan.peak_bytes == fn.plan.max_memory_bytes == caught.value.minimum_bytes
    arguments = lambda w, x, key: loss(w, x), optax.sgd(0.1), W, X
    made = jaxckpt.make_train_step(*arguments, memory=jaxckpt.MemoryConfig("min"))
    assert made.plan.peak_bytes == made.plan.max_memory_bytes < made.plan.plain_peak_bytes / 4


def test_none_is_no_budget_and_a_percentage_is_of_what_is_free():
    plans = {x: jitted(x).plan_for(W, 2, X) for x in (None, "auto", "19 %")}
    assert plans[None].max_memory_bytes == 0
    share = plans["19 %"].max_memory_bytes / plans["auto"].max_memory_bytes
    assert share == pytest.approx(0.19 / 0.95, rel=0.2)


@pytest.mark.parametrize("memory", ["0%", "120%", "%", "80GiB%", "-5%", "80,5%"])
def test_a_bad_percentage_is_refused(memory):
    with pytest.raises(jaxckpt.ConfigError, match="not a share of the free memory"):
        jitted(memory)
