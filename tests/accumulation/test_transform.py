import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state

from jaxckpt import ConfigError, Sum, WeightedMean, accumulate

ZERO = jnp.zeros(())


def assert_close(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6), actual, expected
    )


def feed(tx, grads, state=None, **per_call):
    """The update for each scalar gradient, and the last state."""
    state = tx.init(ZERO) if state is None else state
    updates = []
    for i, grad in enumerate(grads):
        options = {name: values[i] for name, values in per_call.items()}
        update, state = tx.update(jnp.float32(grad), state, ZERO, **options)
        updates.append(float(update))
    return updates, state


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("sum", 12), ("mean", 4), (WeightedMean([1, 0, 3]), 5), (WeightedMean([2, 1, 1, 9]), 3.5)],
)
def test_modes(mode, expected):
    updates, _ = feed(accumulate(optax.identity(), 3, mode), [2, 4, 6] * 2)
    assert updates == [0, 0, expected] * 2


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_window_is_skipped_and_counted_and_the_next_is_normal(bad, every):
    tx = accumulate(optax.adam(0.1), every)
    updates, state = feed(tx, [1] * every + [bad, 1][:every] + [3] * every)
    expected, inner = feed(optax.adam(0.1), [1, 3])
    assert_close(updates[every - 1 :: every], [expected[0], 0, expected[1]])
    assert_close(state.inner_opt_state, inner)
    assert (state.skipped, state.gradient_step) == (1, 2)


def test_weight_0_hides_a_nan_and_an_empty_window_is_skipped():
    tx = accumulate(optax.identity(), 3, "weighted_mean")
    updates, state = feed(tx, [10, 20, np.nan, *[np.nan] * 3], weight=[1, 9, 0, 0, 0, 0])
    assert updates == [0, 0, 19, 0, 0, 0]
    assert (state.skipped, state.gradient_step) == (1, 1)


def test_a_traced_weight_that_is_not_finite_skips_the_window():
    tx = accumulate(optax.identity(), 2, "weighted_mean")
    jitted = tx._replace(update=jax.jit(tx.update))
    updates, state = feed(jitted, [1, 1, 2, 2], weight=[np.inf, 1.0, 1.0, 1.0])
    assert (updates, state.skipped) == ([0, 0, 0, 2], 1)


def test_mean_of_512_bfloat16_ones():
    one = jnp.ones(2, jnp.bfloat16)
    tx = accumulate(optax.identity(), 512)
    _, updates = jax.lax.scan(lambda s, _: tx.update(one, s)[::-1], tx.init(one), length=512)
    assert (updates[-1].tolist(), updates.dtype) == ([1, 1], jnp.bfloat16)


def test_every_1_has_no_buffer():
    state = accumulate(optax.sgd(0.1), 1).init(jnp.zeros(100))
    assert all(leaf.size == 1 for leaf in jax.tree.leaves(state))
    tx = accumulate(optax.identity(), 1, "weighted_mean")
    assert feed(tx, [3, np.nan], weight=[7, 0])[0] == [3, 0]


@pytest.mark.parametrize("jit", [False, True])
def test_flush_applies_a_partial_window_and_schedules_count_updates(jit):
    tx = accumulate(optax.scale_by_schedule(lambda count: 10.0**count), 4)
    tx = tx._replace(update=jax.jit(tx.update)) if jit else tx
    updates, state = feed(tx, [1, 2, 3, 4, 5, 6], flush=[False] * 5 + [True])
    assert_close(updates, [0, 0, 0, 2.5, 0, 55])
    assert (state.total_mini_steps, state.gradient_step, state.mini_step) == (6, 2, 0)


def test_flush_without_a_gradient():
    tx = accumulate(optax.identity(), 4, WeightedMean([1, 3, 5, 7]))
    _, state = feed(tx, [8, 4])
    first, state = tx.update(None, state, ZERO, flush=True)
    second, state = tx.update(None, state, ZERO, flush=True)
    assert (first, second) == (5, 0)
    assert (state.total_mini_steps, state.gradient_step, state.skipped) == (2, 1, 0)


def test_flush_without_a_gradient_at_every_1_does_nothing():
    tx = accumulate(optax.adam(0.1), 1)
    update, state = tx.update(None, tx.init(ZERO), ZERO + 5, flush=True)
    assert (update, state.gradient_step) == (0, 0)


def test_every_follows_a_schedule_of_updates():
    every = optax.piecewise_constant_schedule(1, {2: 3})
    assert feed(accumulate(optax.identity(), every, Sum()), [1] * 8)[0] == [1, 1, 0, 0, 3, 0, 0, 3]


def test_extra_arguments_reach_the_inner_optimizer_through_chain():
    def update(updates, state, params=None, *, factor, finish, sign):
        return finish(updates * factor) * {"minus": -1}[sign], state

    inner = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
    tx = optax.chain(optax.scale(2), accumulate(optax.chain(inner), 2, "weighted_mean"))
    updates, _ = feed(
        tx, [1, 5], weight=[3, 1], factor=[0, 2], finish=[jnp.square] * 2, sign=["minus"] * 2
    )
    assert updates == [0, -64]


def test_inner_optimizer_runs_once_a_window_and_is_traced_once():
    runs, traces = [], []

    def update(updates, state, params=None):
        traces.append(None)
        jax.debug.callback(runs.append, updates)
        return updates, state

    feed(accumulate(optax.GradientTransformation(lambda _: (), update), 3), range(7))
    jax.effects_barrier()
    assert (runs, len(traces)) == ([1, 4], 1)


X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)


def test_linen_train_state():
    module = nn.Dense(2)
    params = module.init(jax.random.key(0), X[0])

    @jax.jit
    def step(state, x):
        grads = jax.grad(lambda p: (module.apply(p, x) ** 2).mean())(state.params)
        return state.apply_gradients(grads=grads)

    def create(tx):
        return train_state.TrainState.create(apply_fn=module.apply, params=params, tx=tx)

    state = step(step(create(accumulate(optax.adamw(0.1), 2)), X[0]), X[1])
    assert_close(state.params, step(create(optax.adamw(0.1)), X).params)


@pytest.mark.parametrize("every", [1, 2])
def test_nnx_optimizer(every):
    def train(tx, batches, **options):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model), **options)

        for x in batches * 2:
            step(model, optimizer, x)
        return nnx.state(model)

    tx = accumulate(optax.adamw(0.1), every, "weighted_mean")
    assert_close(train(tx, np.split(X, every), weight=4), train(optax.adamw(0.1), [X]))


def test_resumes_from_a_state_saved_mid_window():
    def make():
        return accumulate(optax.adam(0.1), 3, "weighted_mean")

    grads, weights = [1, -2, 3, 4, -5, 6], [1, 2, 3, 4, 5, 6]
    unbroken, _ = feed(make(), grads, weight=weights)
    saved = serialization.to_bytes(feed(make(), grads[:4], weight=weights[:4])[1])
    restored = serialization.from_bytes(make().init(ZERO), saved)
    assert feed(make(), grads[4:], restored, weight=weights[4:])[0] == unbroken[4:]


def test_state_keeps_its_types_and_can_be_donated():
    params = {"half": jnp.ones(2, jnp.bfloat16), "single": jnp.ones(2)}
    tx = accumulate(optax.adam(0.1, mu_dtype=jnp.float32), 2)
    state = tx.init(params)
    before = jax.tree.map(jax.typeof, state)
    for _ in range(2):
        updates, state = jax.jit(tx.update, donate_argnums=1)(params, state, params)
    assert jax.tree.map(jax.typeof, state) == before
    assert updates["half"].dtype == jnp.float32  # as Adam with a float32 moment gives them


def test_fewer_temporaries_than_multisteps_whatever_the_window():
    params = [jax.ShapeDtypeStruct((256, 256), jnp.float32)] * 4

    def temporaries(tx):
        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        state = jax.eval_shape(tx.init, params)
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    adamw = optax.adamw(0.1)
    ours = temporaries(accumulate(adamw, 8))
    assert ours == temporaries(accumulate(adamw, 800))
    assert ours < temporaries(optax.MultiSteps(adamw, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((optax.sgd(1), 0), "every must be a whole number of at least 1"),
        ((optax.sgd(1), 2.0), "every must be a whole number"),
        ((optax.sgd(1), lambda _: 0), r"every\(0\) is 0"),
        ((optax.sgd(1), 2, "median"), "mode must be one of"),
        ((optax.sgd(1), 3, WeightedMean([1, 2])), "every=3 needs 3 weights, but mode has 2"),
        ((optax.sgd(1), lambda _: 2, WeightedMean([1, 2])), "schedule for every"),
        ((optax.sgd, 2), "optimizer must be an optax transformation"),
    ],
)
def test_bad_configuration(arguments, message):
    with pytest.raises(ConfigError, match=message):
        accumulate(*arguments)


@pytest.mark.parametrize(
    ("mode", "grads", "options", "message"),
    [
        ("mean", {"w": ZERO}, {"weight": 2}, "weight= has no effect"),
        ("weighted_mean", {"w": ZERO}, {}, "needs weight="),
        ("weighted_mean", {"w": ZERO}, {"weight": np.nan}, "weight must be one finite number"),
        ("mean", {"w": ZERO}, {"flush": "no"}, "flush must be True or False"),
        ("mean", {"w": ZERO}, {"flush": np.ones(2, bool)}, "flush must be one bool"),
        ("mean", {"w": jnp.zeros(2)}, {}, r"at w has shape \(2,\)"),
        ("mean", None, {}, "gradients are None"),
    ],
)
def test_bad_calls(mode, grads, options, message):
    tx = accumulate(optax.sgd(1), 2, mode)
    with pytest.raises(ConfigError, match=message):
        tx.update(grads, tx.init({"w": ZERO}), {"w": ZERO}, **options)
