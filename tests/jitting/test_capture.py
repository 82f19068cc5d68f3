"""`jit(..., capture_grads=True)`, against the same step under `jax.jit`."""

import concurrent.futures
import inspect
import logging
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import grad as imported_grad

import jaxckpt
from jaxckpt import BudgetError, ConfigError
from jaxckpt.jitting import tracing
from jaxckpt.planning import cache
from tests.zoo import assert_close

BUDGET = 300 * 1024
W = np.linspace(-1, 1, 8 * 512, dtype=np.float32).reshape(8, 512)
X = np.sin(np.arange(256 * 8, dtype=np.float32)).reshape(256, 8)


def names():
    return jax.grad, jax.value_and_grad, nnx.grad, nnx.value_and_grad


@pytest.fixture(autouse=True)
def names_are_put_back():
    before = names()
    yield
    assert names() == before


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


def step(w, x):
    return w - jax.grad(loss)(w, x)


def captured(fn, memory=BUDGET, **options):
    return jaxckpt.jit(fn, memory=memory, capture_grads=True, **options)


def is_planned(fn, *args):
    return tracing.SCOPE in jax.jit(fn).lower(*args).as_text(debug_info=True)


@pytest.fixture
def losses(monkeypatch):
    """The names of the losses that the latest trace handed to the planner."""
    found, original = [], jaxckpt.jitting.user_step.FlatLoss

    def recording(loss, *args):
        found.append(loss.name)
        return original(loss, *args)

    monkeypatch.setattr("jaxckpt.jitting.user_step.FlatLoss", recording)
    return found


def with_aux(w, x):
    def both(x, w, *, scale):
        return scale * loss(w, x), {"mean": x.mean()}

    return jax.value_and_grad(fun=both, argnums=1, has_aux=True)(x, w, scale=3.0)


def in_a_scan(w, x):
    return jax.lax.scan(lambda w, _: (step(w, x), None), w, length=2)[0]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "fn", [step, with_aux, in_a_scan, lambda w, x: jax.grad(loss, (0, 1), False)(w, x)]
)
def test_plain_gradients_are_planned(fn):
    planned = captured(fn)
    assert_close(planned(W, X), jax.jit(fn)(W, X))
    assert planned.plan.peak_bytes <= BUDGET < planned.plan.plain_peak_bytes


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.wide, self.drop = nnx.Linear(8, 512, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return jnp.mean(jnp.tanh(self.drop(self.wide(x))) ** 2)


IMPORTED_FROM_NNX = nnx.value_and_grad


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: nnx.value_and_grad(f),
        lambda f: nnx.grad(argnums=nnx.DiffState(0, nnx.PathContains("kernel")))(f),
        IMPORTED_FROM_NNX,
    ],
    ids=["call", "decorator", "imported"],
)
def test_nnx_gradients_are_planned_once_and_advance_their_streams(transform, losses):
    def fn(net, x):
        return transform(lambda net, x: net(x))(net, x=x)

    planned, plain, ours, theirs = captured(fn, 2 * BUDGET), nnx.jit(fn), Net(), Net()
    for _ in range(2):
        assert_close(planned(ours, X), plain(theirs, X))
    assert len(losses) == 1 and planned.plan.plain_peak_bytes > 2 * BUDGET


@pytest.mark.slow
def test_an_inner_nnx_jit_that_another_model_has_warmed_is_planned():
    """Its cached trace gives the model attributes that equal its own, and are other objects."""
    ours, theirs, inner = Net(), Net(), nnx.jit(lambda net, x: net(x))
    ours.scale, theirs.scale = float("0.5"), float("0.5")

    def fn(net, x):
        return nnx.grad(lambda net, x: inner(net, x))(net, x)

    expected = nnx.jit(fn)(theirs, X)
    assert_close(captured(fn, 2 * BUDGET)(ours, X), expected)


@pytest.mark.slow
def test_an_equinox_gradient_from_before_the_trace_is_planned():
    @eqx.filter_value_and_grad
    def fn(net, x):
        return jnp.mean(jax.vmap(net)(x) ** 2)

    net = eqx.nn.MLP(8, 1, 512, 1, key=jax.random.key(0))
    planned = captured(lambda net, x: fn(net, x))
    assert_close(planned(net, X), fn(net, X))
    assert planned.plan.plain_peak_bytes > BUDGET


@pytest.mark.slow
def test_jax_grad_of_an_nnx_module_still_returns_a_module():
    net = nnx.Linear(8, 512, rngs=nnx.Rngs(0))

    def fn(net, x):
        return jax.grad(lambda net: jnp.mean(jnp.tanh(net(x)) ** 2))(net).kernel[...]

    assert_close(captured(fn)(net, X), fn(net, X))


def penalized(w, x):
    return loss(w, x) + jnp.sum(jax.grad(loss, 1)(w, x) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn, expected",
    [
        (lambda w, x: jax.grad(penalized)(w, x), ["penalized"]),
        (lambda w, x: jaxckpt.grad(penalized)(w, x), ["penalized"]),
        (lambda w, x: jaxckpt.grad(loss)(step(w, x), x), ["loss", "loss"]),
        (lambda w, x: jax.grad(jaxckpt.value_and_grad(loss).value)(w, x), ["value"]),
    ],
    ids=["nested", "ours", "both", "value"],
)
def test_no_loss_is_planned_twice(fn, expected, losses):
    assert_close(captured(fn, None)(W, X), jax.jit(fn)(W, X))
    assert losses == expected


@pytest.mark.slow
def test_our_own_accumulation_is_left_as_it_is():
    def fn(w, x):
        accumulated = jaxckpt.microbatch_value_and_grad(
            lambda w, x, key: loss(w, x), microbatch_size=32
        )
        return accumulated(w, x, jax.random.key(0))[1]

    planned = captured(fn, None)
    assert_close(planned(W, X), jax.grad(loss)(W, X))
    assert tracing.SCOPE not in planned.lower(W, X).as_text(debug_info=True)


def test_inner_jits_neither_hide_a_gradient_nor_keep_a_planned_one():
    before, after = (jax.jit(lambda w, x: step(w, x)) for _ in range(2))
    expected = before(W, X)
    for inner in (before, after):
        assert_close(captured(inner)(W, X), expected)
        assert not is_planned(inner, W, X)
    with pytest.raises(BudgetError, match="capture_grads=True"):
        jaxckpt.jit(after, memory=BUDGET)(W, X)


@pytest.mark.slow
def test_a_captured_step_keeps_its_capture_inside_another_and_ends_it_there(losses):
    inner = captured(step)
    outer = jaxckpt.jit(lambda w, x: step(inner(w, x), x), memory=None)
    assert_close(outer(W, X), step(step(W, X), X))
    assert losses == ["loss"] and "a plain grad" in " ".join(outer.plan.notes)
    assert_close(captured(lambda w, x: step(inner(w, x), x))(W, X), step(step(W, X), X))


@pytest.mark.slow
def test_a_step_that_is_planned_during_a_capture_is_not_captured():
    def fn(w, x):
        notes.extend(jaxckpt.jit(step, memory=None).plan_for(W, X).notes if not notes else ())
        return step(w, x)

    notes = []
    assert_close(captured(fn)(W, X), step(W, X))
    assert "a plain grad" in " ".join(notes)


def test_an_error_ends_the_capture_and_what_was_saved_is_plain():
    saved = []

    def fn(w, x):
        saved.extend([jax.grad, jax.grad(loss)])
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        captured(fn)(W, X)
    assert saved[0] is not jax.grad and inspect.signature(saved[0]) == inspect.signature(jax.grad)
    for gradient in (saved[0](loss), saved[1]):
        assert_close(gradient(W, X), jax.grad(loss)(W, X))
        assert not is_planned(gradient, W, X)
    notes = jaxckpt.jit(saved[1], memory=None).plan_for(W, X).notes
    assert "a plain grad" in " ".join(notes)


@pytest.mark.slow
def test_threads_keep_to_their_own_captures():
    """All three are in their first traces at once, and the first capture ends before the second."""
    together, first_is_done = threading.Barrier(3, timeout=60), threading.Event()

    def waiting(*events):
        waits = [together.wait, *(lambda x=x: x.wait(60) for x in events)]

        def fn(w, x):
            while waits:
                waits.pop(0)()
            return step(w, x)

        return fn

    def bystander(w, x):
        together.wait()
        return step(w, x)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first = pool.submit(captured(waiting()), W, X)
        first.add_done_callback(lambda _: first_is_done.set())
        second = pool.submit(captured(waiting(first_is_done)), W, X)
        assert not pool.submit(is_planned, bystander, W, X).result()
        assert_close([first.result(), second.result()], [step(W, X)] * 2)


MADE_EARLIER, JITTED_LOSS = jax.grad(loss), jax.jit(loss)
OUT_OF_REACH = {
    "imported": lambda w, x: imported_grad(loss)(w, x),
    "made earlier": lambda w, x: MADE_EARLIER(w, x),
    "vjp": lambda w, x: jax.vjp(loss, w, x)[1](1.0),
    "of a jit": lambda w, x: imported_grad(JITTED_LOSS)(w, x),
}


def line_of(fn):
    return f"test_capture.py:{fn.__code__.co_firstlineno}."


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("fn", OUT_OF_REACH.values(), ids=OUT_OF_REACH)
def test_a_gradient_out_of_reach_is_named_by_its_line(fn):
    with pytest.raises(BudgetError, match="cannot reach the call at") as caught:
        captured(fn)(W, X)
    assert line_of(fn) in str(caught.value)


@pytest.mark.slow
def test_each_gradient_out_of_reach_is_named_beside_one_that_is_planned():
    def fn(w, x):
        return step(w, x), [each(w, x) for each in OUT_OF_REACH.values()]

    planned = captured(fn, None)
    assert_close(planned(W, X), jax.jit(fn)(W, X))
    notes = [note for note in planned.plan.notes if "cannot reach" in note]
    assert len(notes) == len(OUT_OF_REACH)
    assert all(line_of(each) in " ".join(notes) for each in OUT_OF_REACH.values())


@pytest.mark.slow
def test_the_cache_serves_a_captured_step_and_tells_it_from_a_plain_one(
    tmp_path, monkeypatch, caplog, request
):
    monkeypatch.delenv(cache.SWITCH, raising=False)
    caplog.set_level(logging.INFO, "jaxckpt.planner")
    if (before := jax.config.values["jax_compilation_cache_dir"]) is None:
        pytest.skip("JAX's cache cannot load what it compiled for an absent device")
    expected = jax.jit(step)(W, X)  # JAX keeps the folder that it first used.
    request.addfinalizer(lambda: jax.config.update("jax_compilation_cache_dir", before))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    for searches in (True, False):
        caplog.clear()
        planned = captured(step)
        assert_close(planned(W, X), expected)
        assert ("Compiling plan" in caplog.text) == searches and "cached plan" not in caplog.text
    assert cache.NOTE in planned.plan.notes
    with pytest.raises(BudgetError):
        jaxckpt.jit(step, memory=BUDGET)(W, X)


def test_bad_input_gets_the_usual_errors():
    with pytest.raises(ConfigError, match="capture_grads"):
        jaxckpt.jit(step, memory=None, capture_grads="yes")
    with pytest.raises(TypeError, match="scalar-output"):
        captured(lambda w, x: jax.grad(lambda w: x @ w)(w))(W, X)
    with pytest.raises(TypeError, match="fun"):
        captured(lambda w, x: jax.grad(argnums=0))(W, X)


def test_a_loss_that_stores_values_in_its_closure_runs_as_written():
    def noisy(w, x, key):
        logs = {}

        def drawing(w):
            nonlocal key
            key, own = jax.random.split(key)
            logs["rows"] = jnp.sum(x[:, 0] > 0)
            return loss(w, x + jax.random.normal(own, x.shape))

        return jax.grad(drawing)(w), key, logs

    fn, key = captured(noisy, memory="10MiB"), jax.random.PRNGKey(0)
    assert_close(fn(W, X, key), jax.jit(noisy)(W, X, key))
    assert "stores a traced value outside itself" in " ".join(fn.plan.notes)


def test_a_leak_that_jax_refuses_is_still_an_error():
    def leaking(w, x):
        kept = []
        jax.grad(lambda w: kept.append(loss(w, x)) or kept[0])(w)
        return kept

    with pytest.raises(jax.errors.UnexpectedTracerError):
        captured(leaking)(W, X)
