"""`profile`, for each kind of function, against what that function's own `jit` compiles."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt import ConfigError, profile
from jaxckpt.planning.compile import peak_of


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if text in line)


def arguments_of(report):
    return {x.name: x for x in report.at_peak if x.phase == "argument"}


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


def descend(w, x):
    return w - 0.1 * jaxckpt.grad(loss)(w, x)


SMALL = floats(8, 512), floats(256, 8)


def test_a_step_that_no_machine_holds_allocates_nothing():
    def nearest(points, *, rank, mode):
        scores = points @ points.T if mode == "dot" else points
        return jnp.sort(scores)[:, -rank], mode

    alive = len(jax.live_arrays())
    report = profile(nearest, floats(2**20, 4), rank=2, mode="dot")
    assert len(jax.live_arrays()) <= alive
    assert report.at_peak[0].nbytes == 4 * 2**40
    assert sum(x.nbytes for x in report.at_peak) + report.padding_bytes == report.peak_bytes
    text = str(report)
    assert "float32[1048576,1048576]" in text
    assert f"test_profile.py:{report.at_peak[0].source.line}" in text
    assert max(map(len, text.splitlines())) <= 80


def test_jax_jit_keeps_its_donation_statics_and_shardings():
    rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))

    @functools.partial(jax.jit, static_argnums=1, donate_argnames="w", in_shardings=(None, rows))
    def step(w, steps, x):
        for _ in range(steps):
            w = w - jax.grad(loss)(w, x)
        return w

    w = jnp.ones((8, 512))
    report = profile(step, w, 2, SMALL[1])
    assert report.peak_bytes == peak_of(step.lower(w, 2, SMALL[1]).compile())
    given = arguments_of(report)
    assert given["w"].is_donated and given["x"].shape == (64, 8) and not w.is_deleted()
    assert report.devices == 4 and "each of 4 × cpu" in str(report)


def test_a_method_a_partial_and_an_unused_argument():
    class Trainer:
        @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
        def step(self, w, spare, target):
            return w - jax.grad(loss)(w, target)

    bound = functools.partial(Trainer().step, target=SMALL[1])
    given = arguments_of(profile(bound, SMALL[0], floats(100)))
    assert {name: x.is_donated for name, x in given.items()} == {
        "w": True,
        "spare": False,
        "target": False,
    }


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(32, 32, rngs=rngs) for _ in range(3)])

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.sin(layer(x))
        return x


@pytest.mark.parametrize("mode", [{"graph": True}, {"graph": False}], ids=["graph", "tree"])
def test_nnx_jit(mode):
    @nnx.jit(donate_argnums=(0, 1), **mode)
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum(), **mode)(model))

    def make():
        model = Stack(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    args = *nnx.eval_shape(make), floats(512, 32)
    report = profile(step, *args)
    own = peak_of(step.lower(*args).lowered.compile())
    assert report.peak_bytes == pytest.approx(own, rel=0.001)
    given = arguments_of(report)
    assert given["model.layers[1].kernel"].shape == (32, 32)
    assert given["optimizer.opt_state[0].mu.layers[2].bias"].is_donated
    kept = [x for x in report.at_peak if x.phase == "forward" and x.shape == (512, 32)]
    assert {x.source.line for x in kept} == {line_of(Stack, "layer(x)")}
    assert "layers/1" in {x.module for x in report.memory.buffers}


def test_the_state_that_nnx_copies_is_named():
    model = nnx.eval_shape(lambda: Stack(nnx.Rngs(0)))
    results = {x.name for x in profile(model, floats(4, 32)).at_peak if x.phase == "result"}
    assert {"result", "new model"} <= results


def test_equinox_filter_jit_and_a_model_as_the_function():
    @eqx.filter_jit(donate="all-except-first")
    def step(x, model, how):
        grads = eqx.filter_grad(lambda model: getattr(jax.vmap(model)(x), how)())(model)
        return eqx.apply_updates(model, grads)

    model = eqx.nn.MLP(8, 8, 64, 2, key=jax.random.key(0))
    given = arguments_of(report := profile(step, jnp.ones((128, 8)), model, "sum"))
    own = peak_of(step.lower(jnp.ones((128, 8)), model, "sum").lowered.compile())
    assert report.peak_bytes == pytest.approx(own, rel=0.001)
    assert given["model.layers[1].weight"].is_donated and not given["x"].is_donated
    assert "layers/1" in {x.module for x in report.memory.buffers}
    abstract = eqx.filter_eval_shape(lambda: model)
    assert "model.layers[0].weight" in arguments_of(profile(abstract, floats(8)))


def test_linen_gives_the_users_line_from_deep_in_the_library():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.MultiHeadDotProductAttention(2, name="attention")(x)

    x = floats(1, 128, 8)
    params = jax.eval_shape(Block().init, jax.random.key(0), x)
    report = profile(jax.grad(lambda p, x: Block().apply(p, x).sum()), params, x)
    assert (report.at_peak[0].module, report.at_peak[0].shape[-2:]) == ("attention", (128, 128))
    temporaries = (x for x in report.memory.buffers if x.is_temporary)
    lines = {x.source.line for x in temporaries if x.module.startswith("attention")}
    assert lines == {line_of(Block, "MultiHead")}


def test_a_function_with_no_line_of_the_users_has_its_librarys():
    top = profile(optax.losses.ntxent, floats(256, 4), jax.ShapeDtypeStruct((256,), "int32"))
    assert str(top.at_peak[0].source).startswith("optax/losses/")


def test_names_stay_text_and_long_paths_break_between_words():
    def fn(x):
        with jax.named_scope("[bold red]a\x1b[2J"):
            scores = jnp.sort(x @ x.T)
        with jax.named_scope("/".join(f"a_long_name_{i}" for i in range(9))):
            return jnp.sort(scores @ scores)[0]

    text = str(profile(fn, floats(64, 2)))
    assert "[bold red]a" in text and "\x1b" not in text
    assert "…a_long_name_6/a_long_name_7/a_long_name_8" in text


@pytest.mark.slow
def test_a_plan_is_shown_before_and_after():
    step = jaxckpt.jit(descend, memory="300KiB", donate_argnums=0)
    report = profile(step, *SMALL, minimum=True)
    assert report.peak_bytes == step.plan.peak_bytes <= report.budget_bytes == 300 * 1024
    assert report.before.peak_bytes == step.plan.plain_peak_bytes > 2 * report.peak_bytes
    for memory in (report.before, report.memory):
        assert memory.at_peak[0].source.line == line_of(loss, "tanh")
    assert "Before the plan" in str(report) and "After the plan" in str(report)
    assert report.leanest.peak_bytes == report.minimum_bytes < report.peak_bytes
    assert step.plan.profile().peak_bytes == report.peak_bytes


@pytest.mark.slow
def test_the_minimum_of_a_plain_gradient_is_a_budget_that_works():
    def step(w, x):
        return w - 0.1 * jax.grad(loss)(w, x)

    report = profile(jax.jit(step, donate_argnums=0), *SMALL, minimum=True)
    assert report.minimum_bytes < report.peak_bytes / 4
    assert "capture_grads=True" in str(report).splitlines()[-1]
    planned = jaxckpt.jit(step, memory=report.minimum_bytes, donate_argnums=0, capture_grads=True)
    assert planned.plan_for(*SMALL).peak_bytes == report.minimum_bytes


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_shows_the_plain_step_and_runs_no_tuning():
    report = profile(jaxckpt.jit(descend, memory="1KiB", tune=True), *SMALL)
    assert report.peak_bytes == peak_of(jax.jit(descend).lower(*SMALL).compile())
    assert 1024 < report.minimum_bytes < report.peak_bytes
    assert "No plan meets the budget" in str(report)


@pytest.mark.slow
def test_a_train_step():
    step = jaxckpt.make_train_step(
        lambda w, x, key: jaxckpt.Loss(loss(w, x), len(x)),
        optax.adam(0.1),
        *SMALL,
        memory=jaxckpt.MemoryConfig("400KiB"),
    )
    state = step.init(SMALL[0], jax.random.key(0))
    report = profile(step, state, SMALL[1], minimum=True)
    assert report.minimum_bytes < report.peak_bytes == step.plan.peak_bytes
    assert "state.opt_state[0].mu" in arguments_of(report)
    with pytest.raises(ConfigError, match="other shapes"):
        profile(step, state, floats(3, 8))


def test_bad_input():
    with pytest.raises(ConfigError, match="takes a function and then its arguments"):
        profile(SMALL[0], loss)
    with pytest.raises(ConfigError, match="Unknown target"):
        profile(loss, *SMALL, target="h1000")
    with pytest.raises(ConfigError, match="minimum"):
        profile(loss, *SMALL, minimum="20GiB")


@pytest.mark.cuda
def test_a_step_that_does_not_fit_an_absent_gpu():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.sum(jnp.sin(jnp.sin(x @ w) @ w.T)))(w)

    report = profile(step, jnp.ones((64, 2**15)), floats(2**20, 64), target="h100")
    assert report.peak_bytes > report.device_bytes > 70 * 2**30
    assert report.at_peak[0].source.line == line_of(step, "sin")
    assert "H100" in report.device and "which has only" in " ".join(str(report).split())
    assert "H100" in profile(lambda: jnp.sort(jnp.arange(9.0) ** 2), target="h100").device


@pytest.mark.cuda
def test_shardings_and_a_plan_move_to_the_target():
    rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    report = profile(jax.jit(descend, in_shardings=(None, rows)), *SMALL, target="h100-4")
    assert report.devices == 4 and arguments_of(report)["x"].shape == (64, 8)
    step = jaxckpt.jit(descend, memory="1GiB")
    report = profile(step, floats(64, 8192), floats(2**16, 64), target="h100")
    assert report.peak_bytes <= 2**30 < report.before.peak_bytes and step.plan is None
    assert report.at_peak[0].source.line == line_of(loss, "tanh")
