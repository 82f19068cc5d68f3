"""Ordinary losses and optimizers that do something unusual."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core
from jax.interpreters import mlir

from jaxckpt import (
    BudgetError,
    ConfigError,
    JaxckptError,
    Loss,
    MemoryConfig,
    accumulate,
    explain,
    make_train_step,
)
from tests import zoo

KEY = jax.random.key(0)
WEIGHTS, X = zoo.mlp_weights(3), zoo.normal(0, 256, 16)


def weighted(weights, x, key):
    return Loss(zoo.scoped_mlp(weights, x), weight=len(x))


def checked(loss_fn, model=WEIGHTS, tolerance=2e-5, **options):
    """The step, once its gradient is known to be `jax.grad`'s."""
    step = make_train_step(loss_fn, optax.sgd(1.0), model, X, return_gradients=True, **options)
    got = step(step.init(model, KEY), X)[1]["gradients"]
    want = jax.jit(jax.grad(lambda m: loss_fn(m, X, KEY)))(model)
    zoo.assert_close(got, {"params": want["params"]} if "params" in want else want, tolerance)
    return step


def floor_of(loss_fn, model=WEIGHTS):
    with pytest.raises(BudgetError) as refusal:
        checked(loss_fn, model, memory=MemoryConfig(1))
    return MemoryConfig(refusal.value.minimum_bytes)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 64}, {"precision": "bfloat16"}])
def test_python_numbers_in_aux(options):
    def loss_fn(weights, x, key):
        aux = {"beta": 0.25, "rows": len(x), "on": True, "numpy": np.float32(2)}
        return Loss(zoo.scoped_mlp(weights, x), weight=len(x), aux=aux)

    step = make_train_step(loss_fn, optax.sgd(1.0), WEIGHTS, X, **options)
    aux = step(step.init(WEIGHTS, KEY), X)[1]["aux"]
    assert aux == {"beta": 0.25, "rows": 256, "on": True, "numpy": 2}


def with_a_ref(weights, x, key):
    penalty = jax.new_ref(jnp.zeros(()))
    for i, w in enumerate(weights):
        with jax.named_scope(f"layer_{i}"):
            x = zoo.mlp_layer(w, jnp.sin(x))
            penalty[...] += x.mean()
    return jnp.mean(x**2) + penalty[...]


def test_a_local_ref_is_left_as_it_is():
    plain, lean = checked(with_a_ref), checked(with_a_ref, memory=floor_of(with_a_ref))
    assert lean.plan.peak_bytes < plain.plan.peak_bytes
    assert any(
        "test_programs.py" in note and "never recomputed" in note for note in lean.plan.notes
    )
    checked(with_a_ref, tolerance=0.02, precision="bfloat16")


@pytest.mark.parametrize("mode", ["weighted_mean", "mean"])
def test_accumulate_gets_the_losss_weight(mode):
    def loss_fn(w, batch, key):
        return Loss(jnp.mean(w * batch["x"], where=batch["on"]), weight=batch["on"].sum())

    batches = [{"x": jnp.full(4, x), "on": jnp.arange(4) < n} for x, n in [(8.0, 1), (4.0, 3)]]
    optimizer = optax.chain(optax.identity(), accumulate(optax.sgd(1.0), every=2, mode=mode))
    step = make_train_step(loss_fn, optimizer, jnp.zeros(()), batches[0])
    state = step.init(jnp.zeros(()), KEY)
    for batch in batches:
        state, _ = step(state, batch)
    assert state.model == {"weighted_mean": -5, "mean": -6}[mode]


@pytest.mark.parametrize("backtrack", [False, True])
@pytest.mark.slow
def test_a_line_search_takes_the_steps_of_a_hand_written_loop(backtrack):
    search = {"linesearch": optax.scale_by_backtracking_linesearch(8, store_grad=True)}
    optimizer, weights = optax.lbfgs(**search if backtrack else {}), WEIGHTS[:1]
    step = make_train_step(weighted, optimizer, weights, X, microbatch_size=64)

    @jax.jit
    def by_hand(weights, state):
        def value_fn(w):
            return zoo.scoped_mlp(w, X)

        value, grad = jax.value_and_grad(value_fn)(weights)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        updates, state = optimizer.update(grad, state, weights, **extra)
        return optax.apply_updates(weights, updates), state

    state, opt_state = step.init(weights, KEY), optimizer.init(weights)
    for _ in range(3):
        state, _ = step(state, X)
        weights, opt_state = by_hand(weights, opt_state)
    zoo.assert_close(state.model, weights, 1e-4)


def test_an_optimizer_that_needs_more_is_refused_by_name():
    def update(updates, state, params, *, hessian, **extra):
        return updates, state

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
    with pytest.raises(ConfigError, match=r"hessian.*wrapper"):
        make_train_step(weighted, optimizer, WEIGHTS, X)


@pytest.mark.slow
def test_a_diffrax_solve_stays_in_float32_and_the_plan_says_so():
    import diffrax

    def loss_fn(weights, x, key):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ weights[1][0]) @ weights[1][1])
        control = diffrax.PIDController(rtol=1e-5, atol=1e-5)
        start = zoo.mlp_layer(weights[0], x)
        solved = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, start, stepsize_controller=control
        )
        return jnp.mean(solved.ys**2)

    step = checked(loss_fn, WEIGHTS[:2], 0.02, precision="bfloat16")
    assert any("in float32" in note for note in step.plan.notes)


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.tanh(nn.BatchNorm(False, axis_name="rows")(nn.Dense(16)(x)))
        return x


def test_a_named_axis_works_under_the_losss_own_vmap_and_is_refused_outside():
    variables = jax.jit(Normalized().init)(KEY, X)

    def outside(v, x, key):
        return jnp.mean(Normalized().apply(v, x, mutable=["batch_stats"])[0] ** 3)

    def mapped(v, x, key):
        return jax.vmap(lambda row: outside(v, row, key), axis_name="rows")(x).mean()

    checked(mapped, variables, strategy="uniform")
    with pytest.raises(ConfigError, match=r"named axis.*rows.*jax\.vmap"):
        checked(outside, variables)


kernel_p = core.Primitive("fused_kernel")
kernel_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(kernel_p, mlir.lower_fun(jnp.tanh, multiple_results=False))
kernel = jax.custom_vjp(lambda x: kernel_p.bind(x))
kernel.defvjp(lambda x: (kernel(x),) * 2, lambda y, g: (g * (1 - y**2),))


def test_an_unknown_kernel_is_not_free_to_recompute():
    def loss_fn(weights, x, key):
        return jnp.mean(kernel(x @ weights[0][0]) ** 2)

    assert any("fused_kernel" in note for note in checked(loss_fn).plan.notes)
    queries = jax.ShapeDtypeStruct((2, 1024, 4, 64), jnp.float32)
    attention = 4 * 2 * 4 * 1024**2 * 64
    assert explain(lambda q: kernel(q).sum(), queries).recompute_flops >= attention


@pytest.mark.slow
def test_a_rule_that_cannot_be_analysed_is_left_as_it_is():
    fussy = jax.custom_jvp(lambda x, scale: x * scale)

    def rule(primals, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        return fussy(*primals), tangents[0] * primals[1]

    fussy.defjvp(rule, symbolic_zeros=True)
    constant = jax.custom_jvp(lambda x: x)
    constant.defjvp(lambda p, t: (p[0], jax.custom_derivatives.SymbolicZero(t[0].aval)), True)

    def loss_fn(weights, x, key):
        scale = constant(weights[0][0].sum())
        for w in weights:
            x = fussy(zoo.mlp_layer(w, x), jnp.cos(scale))
        return jnp.mean(x**2)

    assert any("cannot be analysed" in note for note in checked(loss_fn).plan.notes)
    checked(loss_fn, memory=floor_of(loss_fn))


def test_only_the_users_own_assertions_reach_them_bare():
    def own(weights, x, key):
        assert len(x) == 1

    with pytest.raises(AssertionError):
        make_train_step(own, optax.sgd(1.0), WEIGHTS, X)
    in_a_library = {"__name__": "jax.interpreters"}
    exec("def loss_fn(weights, x, key): assert False", in_a_library)
    with pytest.raises(JaxckptError, match=r"assertion failed in jax\.interpreters"):
        make_train_step(in_a_library["loss_fn"], optax.sgd(1.0), WEIGHTS, X)


def test_with_no_budget_the_compiler_gets_no_more_work_than_under_jit():
    weights = zoo.mlp_weights(12)

    def loss_fn(weights, x, key):
        for up, down in weights:
            x = x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return jnp.mean(x**2)

    def by_hand(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss_fn)(weights, x, None))

    ours = make_train_step(loss_fn, optax.sgd(1.0), weights, X).compiled
    plain = jax.jit(by_hand).lower(weights, X).compile()
    assert ours.as_text().count("\n") < 1.15 * plain.as_text().count("\n")
