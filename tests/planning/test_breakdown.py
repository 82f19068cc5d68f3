"""A plan says what each byte at the peak is for, and which module and line it comes from."""

import dataclasses
import inspect
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxckpt
from jaxckpt.planning import planner
from jaxckpt.planning.compile import compile_step
from jaxckpt.report import memory
from jaxckpt.text import Paragraph, render, simple_table
from tests import zoo

X, ADAM = zoo.normal(0, 48, 16), optax.adam(0.1)


def size(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{inspect.getfile(fn).rpartition('/')[2]}:{first + [text in x for x in lines].index(1)}"


def error_of(step, *args, **options):
    with pytest.raises(jaxckpt.BudgetError) as caught:
        jaxckpt.jit(step, memory=1, **options).plan_for(*args)
    return str(caught.value)


# Each returns a step, its arguments with the batch last, and the bytes for each use.


def with_tuples():
    def step(state, average, frozen, x):
        w, moments = state
        grads = jaxckpt.grad(lambda w: zoo.scoped_mlp([*frozen, *w], x[:, :16]))(w)
        updates, moments = ADAM.update(grads, moments)
        w = optax.apply_updates(w, updates)
        return (w, moments), optax.incremental_update(w, average, 0.1)

    w, average, frozen = (zoo.mlp_weights(1) for _ in range(3))
    moments, x = ADAM.init(w), jnp.tile(X, 2)
    uses = {"parameters": size(w), "optimizer state": size(moments), "batch": x.nbytes}
    return step, ((w, moments), average, frozen, x), uses | {"other arguments": 2 * size(w)}


def with_train_state():
    class State(TrainState):
        statistics: dict

    def step(state, x):
        def loss(params):
            variables = {"params": params, "batch_stats": state.statistics}
            return state.apply_fn(variables, x["image"], train=False).var()

        return state.apply_gradients(grads=jaxckpt.grad(loss)(state.params))

    model = zoo.LinenNet(depth=1)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), X, train=False))
    statistics, params = jax.tree.map(lambda x: jnp.ones(x.shape), dict(shapes)).values()
    state = State.create(apply_fn=model.apply, params=params, tx=ADAM, statistics=statistics)
    uses = {"parameters": size(params), "optimizer state": size(state.opt_state)}
    return step, (state, {"image": X}), uses | {"other model state": size(statistics)}


def with_nnx():
    def step(optimizer, model, x):
        optimizer.update(model, jaxckpt.grad(lambda m: m(x).var())(model))

    model = nnx.Linear(16, 8, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    uses = {"parameters": size(nnx.state(model)), "optimizer state": size(nnx.state(optimizer))}
    return step, (optimizer, model, X), uses


def with_equinox():
    def step(model, moments, x):
        updates, moments = ADAM.update(jaxckpt.grad(lambda m: jax.vmap(m)(x).var())(model), moments)
        return eqx.apply_updates(model, updates), moments

    model = eqx.nn.MLP(16, 8, 8, 1, key=jax.random.key(0))
    moments = ADAM.init(eqx.filter(model, eqx.is_array))
    return step, (model, moments, X), {"parameters": size(model), "optimizer state": size(moments)}


def with_several_steps_in_a_scan():
    def step(w, moments, xs):
        def one(state, x):
            updates, moments = ADAM.update(jaxckpt.grad(zoo.scoped_mlp)(state[0], x), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        return jax.lax.scan(one, (w, moments), xs)[0]

    w = zoo.mlp_weights(1)
    uses = {"parameters": size(w), "optimizer state": size(ADAM.init(w)), "batch": 2 * X.nbytes}
    return step, (w, ADAM.init(w), jnp.stack([X, X])), uses


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("donated", [(0, 1), ()])
@pytest.mark.parametrize(
    "case", [with_tuples, with_train_state, with_nnx, with_equinox, with_several_steps_in_a_scan]
)
def test_a_users_arguments_are_told_apart(case, donated):
    step, args, expected = case()
    donated = donated[: len(args) - 1]
    plan = jaxckpt.jit(step, memory=None, donate_argnums=donated).plan_for(*args)
    expected = {"batch": X.nbytes, "other arguments": 0, "other model state": 0} | expected
    assert {use: plan.breakdown[use] for use in expected} == expected
    assert sum(plan.breakdown.values()) == plan.peak_bytes and min(plan.breakdown.values()) >= 0
    assert (plan.breakdown["results"] >= expected["optimizer state"]) == (not donated)


@pytest.mark.slow
def test_the_batch_of_a_vmapped_equinox_model_is_split():
    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    model, x = eqx.nn.MLP(16, 8, 128, 1, key=jax.random.key(0)), zoo.normal(0, 200, 16)
    step = jaxckpt.jit(jaxckpt.grad(loss), memory="120KiB")
    zoo.assert_close(step(model, x), eqx.filter_grad(loss)(model, x))
    assert step.plan.settings.gradient_accumulation > 1


def test_one_long_sequence_is_the_batch():
    def loss(table, tokens):
        return jnp.tanh(table[tokens]).mean()

    step = jaxckpt.jit(jaxckpt.grad(loss), memory=None)
    plan = step.plan_for(jnp.ones((256, 16)), jnp.zeros((1, 2048), jnp.int32))
    assert (plan.breakdown["batch"], plan.breakdown["parameters"]) == (8192, 16384)


@pytest.mark.slow
def test_temporaries_are_the_compilers_and_are_read_only_on_request(monkeypatch):
    def step(w, x):
        return jax.tree.map(jnp.subtract, w, jaxckpt.grad(zoo.scoped_mlp)(w, x))

    reads, read = [], memory.read_buffers
    monkeypatch.setattr(memory, "read_buffers", lambda x: reads.append(x) or read(x))
    w, x = zoo.mlp_weights(2, 24, 200), zoo.normal(0, 1000, 24)
    jitted = jaxckpt.jit(step, memory="500KiB", donate_argnums=0)
    plan = jitted.plan_for(w, x)
    assert plan.settings.gradient_accumulation > 1 and not reads
    uses = plan.breakdown
    temporaries = sum(uses[x] for x in ("accumulator", "gradients", "activations", "padding"))
    assert temporaries == jitted.compiled.memory_analysis().temp_size_in_bytes
    assert uses["accumulator"] == size(w) and uses["padding"] < 0.1 * temporaries
    assert re.search(rf"layer_\S+ +\S*{line_of(zoo.mlp_layer, 'tanh')}", str(plan))
    assert reads == [jitted.compiled]


def test_without_buffers_the_report_says_so(monkeypatch):
    monkeypatch.setattr(memory, "read_buffers", lambda compiled: None)  # As on a TPU.
    step, args, expected = with_tuples()
    plan = jaxckpt.jit(step, memory=None).plan_for(*args)
    assert "lists no buffers" in str(plan) and plan.breakdown["batch"] == expected["batch"]
    assert sum(plan.breakdown.values()) == plan.peak_bytes > plan.breakdown["activations"] > 0


def test_a_step_that_the_compiler_refuses_is_explained_from_its_arguments(monkeypatch):
    def refused(plans, budget):  # As when a GPU's compiler runs out of memory.
        return dataclasses.replace(compile_step(plans), compiled=None)

    monkeypatch.setattr(planner, "compile_within", refused)
    text = error_of(jaxckpt.grad(lambda w, x: jnp.tanh(x @ w).sum()), jnp.ones((16, 64)), X[:1])
    assert "It gave no buffers" in text and "parameters (w)" in text and "memory=" not in text


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.up, self.down = nnx.Linear(16, width, rngs=rngs), nnx.Linear(width, 16, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(x)))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(16)(jnp.tanh(nn.Dense(333)(x)))


def merged():
    graph, params = nnx.split(nnx.Sequential(*(Block(331, nnx.Rngs(i)) for i in range(2))))
    return lambda params: nnx.merge(graph, params)(X).var(), params, "layers/*", Block


def closed_over():
    model = nn.Sequential([nn.Sequential([nn.relu, LinenBlock()]), LinenBlock()])
    params = jax.eval_shape(model.init, jax.random.key(0), X)
    return lambda params: model.apply(params, X).var(), params, "layers_0/layers_1", LinenBlock


class EquinoxBlock(eqx.Module):
    up: jax.Array
    down: jax.Array

    def __call__(self, x, key=None):
        return x + jnp.tanh(x @ self.up) @ self.down


def combined():
    model = eqx.nn.Sequential([EquinoxBlock(*w) for w in zoo.mlp_weights(2, 16, 335)])
    params, rest = eqx.partition(model, eqx.is_array)
    return lambda params: eqx.combine(params, rest)(X).var(), params, "layers/*", EquinoxBlock


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", [merged, closed_over, combined])
def test_a_model_that_the_loss_puts_together_has_modules_and_lines(case):
    loss, params, path, block = case()
    plan = jaxckpt.jit(jaxckpt.grad(loss), memory=None).plan_for(params)
    where = rf"{re.escape(path)}\s+\S*{line_of(block, 'tanh')}"
    assert re.search(where, str(plan)) and plan.remat.layers


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
def test_the_scatter_is_named_and_not_the_activation_after_it(scanned):
    def loss(w, edges, to):
        def layer(state, w):
            edges, nodes = state
            edges = jnp.tanh((edges + nodes[to]) @ w)
            summed = jax.ops.segment_sum(edges, to, 16)
            return (edges, jax.nn.relu(summed @ w)), None

        state = edges, jnp.ones((16, 8))
        if scanned:
            return jax.lax.scan(layer, state, w)[0][1].mean()
        for i in range(3):
            state = layer(state, w[i])[0]
        return state[1].mean()

    args = jnp.ones((3, 8, 8)), jnp.ones((512, 8)), jnp.arange(512) % 16
    notes = jaxckpt.jit(jaxckpt.grad(loss), memory="1GiB").plan_for(*args).notes
    assert re.search(rf"the scatter-add at \S*{line_of(loss, 'segment_sum')}", notes[0])


@pytest.mark.slow
def test_an_error_names_the_tensor_that_sets_the_minimum():
    def loss(w, x):
        wide = jnp.tanh(x @ w @ x.T)
        return jnp.sum(wide @ wide @ wide)

    text = error_of(jaxckpt.grad(loss), jnp.ones((4, 4)), jnp.ones((101, 4)))
    first = text.split("---\n")[1].splitlines()
    assert "float32[101,101]" in first[0] and "test_breakdown.py:" in first[1]


def test_a_size_stays_on_one_line_with_its_unit():
    assert render(Paragraph("word " * 15 + "12.0 MiB")).splitlines()[1] == "12.0 MiB"


def test_long_paths_break_after_a_slash_or_an_underscore():
    table, path = simple_table("Module", "Other"), "encoder/blocks/0/self_attention/" * 3 + "query"
    table.add_row(path, "a_very_long_name_" * 4)
    rows = [line.split() for line in render(table).splitlines()[2:]]
    assert "".join(row[0] for row in rows) == path and len(rows) > 1
    assert all(word.endswith(("/", "_", "query")) for row in rows for word in row)
