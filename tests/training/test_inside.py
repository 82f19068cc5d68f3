"""The update inside the backward pass, against a plain jitted step."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import BudgetError, Loss, MemoryConfig, compress_state, make_train_step
from jaxckpt.ir.schedule import RematSegment, ScanSchedule, chunked
from jaxckpt.planning.compile import compile_step
from jaxckpt.problem.plan import Plan
from jaxckpt.training.spec import specify
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.transforms.remat import Remat
from jaxckpt.transforms.update import FusedUpdate, fusion_of
from tests import zoo

KEY = jax.random.key(0)
LAYERS, WIDTH = 24, 64
X = zoo.normal(0, 4, WIDTH)
W = {
    "in": zoo.normal(1, WIDTH, WIDTH) / 8,
    "up": zoo.normal(2, LAYERS, WIDTH, 2 * WIDTH) / 8,
    "down": zoo.normal(3, LAYERS, 2 * WIDTH, WIDTH) / 40,
    "bias": zoo.normal(4, LAYERS, WIDTH) / 9,
}
BYTES = sum(x.nbytes for x in W.values())
# Its steps are smooth in the gradient, so that rounding stays rounding.
ADAMW = optax.adamw(optax.linear_schedule(1e-2, 0, 9), eps=1e-3, weight_decay=0.1)
CLIP = optax.clip_by_global_norm(0.5)


def layer(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"] + w["bias"], None


def stack(w, x):
    return jax.lax.scan(layer, x, {name: w[name] for name in ("up", "down", "bias")})[0]


def scanned(w, x, key):
    return Loss(jnp.mean((stack(w, x @ w["in"]) @ w["in"].T) ** 2), weight=len(x))


def twice_through(w, x, key):
    return jnp.mean(stack(w, jnp.sin(stack(w, x @ w["in"]))) ** 2)


def penalised(w, x, key):
    return scanned(w, x, key).value + 1e-3 * jnp.sum(w["up"] ** 2)


def cast_first(w, x, key):
    w = w | {"up": w["up"].swapaxes(1, 2).swapaxes(1, 2) * 0.5}
    return scanned(w, x, key)


def unrolled(weights, x, key):
    return zoo.scoped_mlp(weights, x)


def plain_steps(loss_fn, optimizer, w, x, steps=3):
    def value(w):
        loss = loss_fn(w, x, None)
        return getattr(loss, "value", loss)

    @jax.jit
    def step(w, opt_state):
        loss, grads = jax.value_and_grad(value)(w)
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads, opt_state, w, value=loss
        )
        return optax.apply_updates(w, updates), opt_state

    state = w, optimizer.init(w)
    for _ in range(steps):
        state = step(*state)
    return state


def with_passes(passes, loss_fn, optimizer, w=W, x=X, **options):
    """The step of every layer recomputed, with its update where the caller says."""
    problem = loss_fn, optimizer, w, x
    plan = make_train_step(*problem, strategy="uniform", **options).plan
    return make_train_step(
        *problem, plan=zoo.with_decisions(plan, update={"passes": passes}), **options
    )


def trained(step, w=W, x=X, steps=3):
    state = step.init(w, KEY)
    for _ in range(steps):
        state, _ = step(state, x)
    return state


def temporaries(step):
    return step.compiled.memory_analysis().temp_size_in_bytes


def surveyed(loss_fn, optimizer, w=W, x=X):
    step = WrittenStep(specify(loss_fn, optimizer, w, x))
    return fusion_of(step.gradient, step)


def frozen_down():
    labels = {name: name == "down" for name in W}
    return optax.multi_transform({False: ADAMW, True: optax.set_to_zero()}, labels)


# Each with the backward passes that it takes.
OPTIMIZERS = {
    "adamw": (ADAMW, 1),
    "clipped": (optax.chain(CLIP, ADAMW), 2),
    "momentum": (optax.sgd(0.01, 0.9, nesterov=True), 1),
    "noise": (optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.sgd(0.01)), 1),
    "averaged": (optax.chain(ADAMW, optax.ema(0.9)), 1),
    "on a plateau": (optax.chain(ADAMW, optax.contrib.reduce_on_plateau(patience=1)), 1),
    "partly frozen": (frozen_down(), 1),
    "injected": (optax.inject_hyperparams(optax.sgd)(0.01, 0.9), 1),
    "clipped by leaf": (optax.chain(optax.clip_by_block_rms(1e-3), optax.sgd(1.0)), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_result_is_the_plain_steps_and_no_whole_gradient_exists(name):
    optimizer, passes = OPTIMIZERS[name]
    assert surveyed(scanned, optimizer).passes == passes
    step = with_passes(passes, scanned, optimizer)
    state, (w, opt_state) = trained(step), plain_steps(scanned, optimizer, W, X)
    zoo.assert_close(state.model, w)
    for actual, expected in zip(*map(jax.tree.leaves, (state.opt_state, opt_state)), strict=True):
        if jnp.issubdtype(expected.dtype, jnp.number):
            zoo.assert_close(actual, expected)
    assert temporaries(step) <= (0.45 if name == "noise" else 0.3) * BYTES


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_state_is_rounded_as_after_the_backward_pass(bits):
    optimizer = optax.chain(CLIP, compress_state(ADAMW, bits=bits))
    step = with_passes(2, scanned, optimizer)
    actual, expected = trained(step).model, plain_steps(scanned, optimizer, W, X)[0]
    # A value on the edge between two codes may fall either way.
    assert jnp.mean(jnp.abs(actual["up"] - expected["up"]) > 1e-5) < 0.002
    assert temporaries(step) <= 0.3 * BYTES


@pytest.mark.slow
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loss_fn", [twice_through, penalised, cast_first])
def test_weights_that_are_read_elsewhere_too(loss_fn, passes):
    optimizer = optax.chain(CLIP, ADAMW) if passes == 2 else ADAMW
    state = trained(with_passes(passes, loss_fn, optimizer))
    zoo.assert_close(state.model, plain_steps(loss_fn, optimizer, W, X)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "obstacle"),
    [
        (optax.lamb(1e-2, eps=1e-3), "all layers of a stacked weight"),
        (optax.MultiSteps(ADAMW, 2).gradient_transformation(), "several weights at once"),
        (optax.chain(CLIP, ADAMW, optax.clip_by_global_norm(0.01)), "several weights at once"),
    ],
)
def test_an_update_that_needs_whole_gradients_says_so_and_stays_right(optimizer, obstacle):
    found = surveyed(scanned, optimizer)
    assert not found.params and obstacle in found.reason and ".py:" in found.reason
    state = trained(with_passes(2, scanned, optimizer))
    zoo.assert_close(state.model, plain_steps(scanned, optimizer, W, X)[0])


def test_a_backward_pass_that_prints_is_not_repeated():
    echo = jax.custom_vjp(lambda x: x)
    echo.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.print("{}", g.sum()) or g,))

    def loss_fn(w, x, key):
        return jax.lax.scan(lambda x, w: (echo(x @ w[:, :WIDTH]), None), x, w["up"])[0].mean()

    found = surveyed(loss_fn, optax.chain(CLIP, ADAMW))
    assert found.passes == 0 and "must run once" in found.reason


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["chunks", "a checkpoint around all"])
def test_nested_recomputation(schedule):
    step = WrittenStep(specify(scanned, ADAMW, W, X))
    nodes = step.gradient.program.nodes
    place = next(i for i, node in enumerate(nodes) if node.scan)
    body = (RematSegment(0, len(nodes[place].scan.body.nodes)),)
    items = (ScanSchedule(place, chunked(LAYERS, 2, body)),)
    items = items if schedule == "chunks" else (RematSegment(0, place + 1, inner=items),)
    plans = (Plan.empty(step, step.gradient).then(FusedUpdate(n)) for n in (0, 1))
    after, inside = (compile_step([plan.then(Remat({len(X): items}))]) for plan in plans)
    state = make_train_step(scanned, ADAMW, W, X).init(W, KEY)
    state = jax.tree.unflatten(jax.tree.structure(step.spec.state), jax.tree.leaves(state))
    zoo.assert_close(inside.compiled(state, X)[0].model, plain_steps(scanned, ADAMW, W, X, 1)[0])
    assert inside.peak < after.peak - 0.4 * BYTES


@functools.cache
def within(share, clips):
    optimizer = optax.chain(CLIP, ADAMW) if clips else ADAMW
    memory = MemoryConfig(int((3 + share) * BYTES))
    return make_train_step(scanned, optimizer, W, X, memory=memory), optimizer


@pytest.mark.slow
@pytest.mark.parametrize("clips", [True, False])
def test_the_planner_moves_the_update_only_where_it_must(clips):
    step, optimizer = within(0.35, clips)
    assert step.plan.update_passes == 1 + clips and "Update:" in str(step.plan)
    zoo.assert_close(trained(step).model, plain_steps(scanned, optimizer, W, X)[0])
    again = make_train_step(scanned, optimizer, W, X, plan=step.plan.to_json()).plan
    assert (again.peak_bytes, again.update_passes) == (step.plan.peak_bytes, 1 + clips)
    assert within(4, clips)[0].plan.update_passes == 0


@pytest.mark.slow
def test_the_error_says_what_keeps_the_gradients_whole():
    optimizer = optax.chain(CLIP, optax.lamb(1e-2))
    with pytest.raises(BudgetError, match=r"inside the backward pass, as .* all layers"):
        make_train_step(scanned, optimizer, W, X, memory=MemoryConfig(int(3.4 * BYTES)))


@pytest.mark.slow
def test_unrolled_layers_under_a_global_norm():
    w, optimizer = zoo.mlp_weights(16, WIDTH, 2 * WIDTH), optax.chain(CLIP, ADAMW)
    after, inside = (with_passes(n, unrolled, optimizer, w) for n in (0, 2))
    zoo.assert_close(trained(inside, w).model, plain_steps(unrolled, optimizer, w, X)[0])
    assert temporaries(inside) < 0.5 * temporaries(after)


@pytest.mark.slow
def test_float16_skips_a_step_that_is_not_finite():
    after, inside = (with_passes(n, scanned, ADAMW, precision="float16") for n in (0, 2))
    zoo.assert_close(trained(inside, steps=6).model, trained(after, steps=6).model, 1e-3)
    state = trained(inside, steps=6)
    before = jax.tree.map(jnp.copy, (state.model, state.opt_state.inner_state))
    state, metrics = inside(state, X.at[0, 0].set(jnp.inf))
    assert metrics["overflows"] == 1 and temporaries(inside) <= 0.4 * BYTES
    zoo.assert_close((state.model, state.opt_state.inner_state), before, 0)


@pytest.mark.slow
def test_a_large_batch_runs_in_tiles_a_layer_at_a_time():
    w = {
        name: jnp.tile(W[name][:8], (1, 1, 32) if name == "up" else (1, 32, 1))
        for name in ("up", "down")
    }
    w, x = (
        w | {"down": w["down"] / 32, "in": W["in"], "bias": W["bias"][:8]},
        zoo.normal(0, 512, WIDTH),
    )
    weights, optimizer = sum(x.nbytes for x in w.values()), optax.sgd(0.01)
    step = make_train_step(scanned, optimizer, w, x, memory=MemoryConfig(int(1.8 * weights)))
    assert step.plan.update_passes == 1 and step.plan.tiled
    zoo.assert_close(trained(step, w, x).model, plain_steps(scanned, optimizer, w, x)[0])


class Scanned(nnx.Module):
    def __init__(self):
        make = nnx.vmap(lambda key: zoo.NnxBlock(WIDTH, nnx.Rngs(key), norm=True))
        self.blocks = make(jax.random.split(KEY, 12))

    def __call__(self, x):
        return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, self.blocks
        )


@pytest.mark.slow
def test_nnx_with_statistics_and_dropout():
    def loss_fn(model, x, key):
        return jnp.mean(model(x) ** 2)

    steps = [with_passes(n, loss_fn, optax.chain(CLIP, ADAMW), Scanned()) for n in (0, 2)]
    after, inside = (trained(step, Scanned()).model for step in steps)
    zoo.assert_close(*(nnx.state(model, nnx.Not(nnx.RngKey)) for model in (inside, after)))
    assert temporaries(steps[1]) < 0.6 * temporaries(steps[0])


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P(None, "data"), P("data")], ids=["fsdp", "by layer"])
def test_on_a_mesh(spec):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    w, x = jax.device_put((W, X), (NamedSharding(mesh, spec), NamedSharding(mesh, P("data"))))
    optimizer = optax.chain(CLIP, ADAMW)
    assert len(surveyed(scanned, optimizer, w, x).params) == 2 * (spec != P("data"))
    state = trained(with_passes(2, scanned, optimizer, w, x), w, x)
    zoo.assert_close(state.model, plain_steps(scanned, optimizer, W, X)[0])
