"""The gradients take what JAX's and NNX's take, and hand the loss what those would."""

import dataclasses
import enum
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.ode import odeint

import jaxckpt
from tests import zoo

W, X = zoo.normal(0, 4), zoo.normal(1, 8, 4)
Task = enum.Enum("Task", "depth normals")


def planned_like(step, *args, plain=jax):
    """Checks `step(lib, *args)` against the plain library, and returns the plan."""
    ours = jaxckpt.jit(step, memory="1GiB", static_argnums=0)
    zoo.assert_close(ours(jaxckpt, *args), plain.jit(step, static_argnums=0)(plain, *args))
    return ours.plan


def test_a_dict_keeps_its_order_and_what_the_loss_writes_into_it():
    def loss(w, features, log):
        features["total"] = features["user"].sum()
        log.append(features["item"] * 2)
        return jnp.concatenate([features[name] for name in list(features)[:2]]) @ w

    def step(lib, w, x):
        features, log = {"user": x[0, :2], "item": x[1, :2]}, []
        return lib.grad(loss)(w, features, log=log), features["total"], log

    assert not [note for note in planned_like(step, W, X).notes if "unplanned" in note]


def test_other_arguments_need_be_no_pytrees_and_stay_concrete():
    def loss(w, scales, counts, marker):
        assert marker is Task and type(counts) is np.ndarray
        return jnp.sum(w**2 / np.sqrt(counts)) * scales[Task.depth]

    def step(lib, w, x):
        scales = {Task.normals: 1.0, Task.depth: x.sum()}
        return lib.value_and_grad(loss)(w, scales, np.arange(1.0, 5), Task)

    planned_like(step, W, X)
    zoo.assert_close(step(jaxckpt, W, X), step(jax, W, X))


def test_an_nnx_loss_takes_keywords_and_both_work_as_decorators():
    def step(lib, model, x):
        @lib.value_and_grad(has_aux=True)
        def both(model, x):
            return jnp.mean(model(x) ** 2), x.sum()

        return both(model, x=x), lib.grad(argnums=1)(lambda x, m: m(x).sum())(x, m=model)

    planned_like(step, nnx.Linear(4, 4, rngs=nnx.Rngs(0)), X, plain=nnx)


def test_options_may_be_positional():
    planned_like(lambda lib, z: lib.grad(jnp.sin, 0, False, True)(z), jnp.complex64(1j))
    with pytest.raises(TypeError, match="hasaux"):
        jaxckpt.grad(jnp.sin, hasaux=True)


@pytest.mark.skipif(
    "with_logs" not in inspect.signature(jax.grad).parameters, reason="needs a newer JAX"
)
def test_logs_come_where_jax_puts_them():
    def step(lib, w):
        return lib.grad(lambda w: (w @ w, w.sum()), has_aux=True, with_logs=True)(w)

    assert jax.tree.structure(step(jaxckpt, W)) == jax.tree.structure(step(jax, W))
    assert "with_logs" in " ".join(planned_like(step, W).notes)


@pytest.mark.parametrize("made_in", ["step", "loss"])
def test_a_rule_that_closes_over_a_traced_value_runs_as_it_is(made_in):
    def step(lib, w, x):
        outside = x.mean()

        def loss(w):
            strength = outside if made_in == "step" else x.mean()
            reverse = jax.custom_vjp(lambda y: y)
            reverse.defvjp(lambda y: (y, None), lambda _, g: (-strength * g,))
            return jnp.tanh(reverse(x @ w)).mean()

        return lib.grad(loss)(w)

    assert "closes over a traced value" in " ".join(planned_like(step, W, X).notes)


@pytest.mark.parametrize("outer", ["none", "jvp", "grad", "jvp of a scan"])
def test_a_gradient_that_a_plain_derivative_is_taken_of_is_not_rewritten(outer):
    def step(lib, w, x):
        inner = jax.jit(lib.grad(lambda w: jnp.tanh(x @ w).sum()))

        def scanned(w):
            return jax.lax.scan(lambda w, _: (w - inner(w), None), w, length=2)[0]

        if outer == "grad":
            return jax.grad(lambda w: jnp.sum(inner(w) ** 2))(w)
        return (
            scanned(w)
            if outer == "none"
            else jax.jvp(inner if outer == "jvp" else scanned, (w,), (w,))
        )

    notes = planned_like(step, W, X).notes
    assert any("plain derivative" in note for note in notes) == (outer != "none")


def test_a_loss_that_runs_as_it_is_changes_its_arguments_once():
    def loss(model, batch):
        model.eval()
        batch["seen"].append(1)
        batch["x"] = batch["x"] / 2
        return model(batch["x"] + batch.pop("y")).sum() * len(batch["seen"])

    def step(lib, model, x):
        return lib.grad(loss)(model, {"x": x, "y": x, "seen": []})

    def model():
        return nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5))

    ours = jaxckpt.jit(step, memory="1GiB", static_argnums=0)
    zoo.assert_close(ours(jaxckpt, model(), X), step(nnx, model(), X))
    assert "sets an attribute" in " ".join(ours.plan.notes)


def test_a_loss_may_write_to_a_field_of_its_batch():
    batch_of = dataclasses.make_dataclass("Batch", ["x"])

    def loss(w, batch):
        batch.x = batch.x / 2
        return jnp.tanh(batch.x @ w).sum()

    planned_like(lambda lib, w, x: (lib.grad(loss)(w, batch := batch_of(x)), batch.x), W, X)


def test_a_function_of_ours_that_ran_before_may_be_called_in_a_step_or_its_loss():
    forward = jaxckpt.jit(lambda w, x: jnp.tanh(x @ w).sum(), memory="1GiB")
    forward(W, X)

    def step(lib, w, x):
        fn = forward if lib is jaxckpt else forward.__wrapped__
        return lib.grad(fn)(w, x), fn(w, x[:3])

    planned_like(step, W, X)


@pytest.mark.slow
def test_a_custom_rule_may_index_a_constant_with_a_traced_value():
    def loss(w):
        return odeint(lambda y, t: -y * y, w, jnp.array([0.0, 0.5, 1.0])).sum()

    found = jaxckpt.jit(jaxckpt.grad(loss), memory="1GiB")(jnp.ones(3))
    np.testing.assert_allclose(found, jax.grad(loss)(jnp.ones(3)), rtol=1e-5)
