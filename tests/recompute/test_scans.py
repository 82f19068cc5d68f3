import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxckpt import Custom, MemoryBased, SqrtStrategy, Uniform, explain, remat
from tests import zoo

STRATEGIES = [Uniform(), Uniform(5), SqrtStrategy(nested=True), Custom([0, 1, 7, -1])]


def rnn(params, xs, reverse=False):
    def cell(carry, x):
        h, count = carry
        h = jnp.tanh(jnp.tanh(h @ params[0]) @ params[1] + x)
        return (h, count + 1), (h.sum(-1) * count, count)

    (h, _), (ys, counts) = jax.lax.scan(cell, (xs[0], 0), xs, reverse=reverse)
    return jnp.mean(h) + jnp.mean(ys * jnp.arange(len(xs))[:, None]) / len(xs) ** 2, counts


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("strategy", [*STRATEGIES, MemoryBased("24KiB")], ids=repr)
@pytest.mark.slow_after(2)
def test_a_recurrence_of_prime_length(strategy, reverse):
    args = (zoo.mlp_weights(1)[0], zoo.normal(0, 13, 4, 16), reverse)
    lean, plain = (
        jax.value_and_grad(f, (0, 1), has_aux=True)(*args) for f in (remat(rnn, strategy), rnn)
    )
    zoo.assert_close(lean[0][0], plain[0][0])
    assert lean[0][1].tolist() == plain[0][1].tolist()
    zoo.assert_close(lean[1], plain[1])


@pytest.mark.parametrize("strategy", ["sqrt", "memory:2MiB"])
def test_a_long_recurrence_needs_about_the_root_of_its_length(strategy):
    def loss(w, h):
        return jax.lax.scan(lambda h, _: (zoo.mlp_layer(w, h), None), h, length=10_007)[0].sum()

    args = zoo.mlp_weights(1)[0], zoo.normal(0, 32, 16)
    assert zoo.gradient_memory(remat(loss, strategy), *args) < zoo.gradient_memory(loss, *args) / 50


class ScannedLinen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.scan(
            lambda block, x, _: (block(x), None),
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True, "dropout": True},
            length=12,
        )(zoo.LinenBlock(name="blocks"), x, None)[0]


class ScannedNnx(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda key: zoo.NnxBlock(8, nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 12)
        )

    def __call__(self, x):
        layer = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return layer(x, self.blocks)


X = zoo.normal(0, 256, 8)


def linen_gradient(wrap):
    model = wrap(ScannedLinen())
    variables = model.init(jax.random.key(0), X)

    def loss(variables):
        y, changed = model.apply(variables, X, rngs=jax.random.key(1), mutable=["batch_stats"])
        return jnp.mean(y**2), changed

    return jax.jit(jax.grad(loss, has_aux=True)).lower(variables).compile(), (variables,)


def nnx_gradient(wrap):
    graphdef, params, rest = nnx.split(wrap(ScannedNnx()), nnx.Param, ...)

    def loss(params, rest):
        model = nnx.merge(graphdef, params, rest, copy=True)
        return jnp.mean(model(X) ** 2), nnx.state(model, nnx.BatchStat)

    return jax.jit(jax.grad(loss, has_aux=True)).lower(params, rest).compile(), (params, rest)


@pytest.mark.parametrize("gradient", [linen_gradient, nnx_gradient])
@pytest.mark.slow
def test_every_strategy_reaches_into_flax_scans(gradient):
    plain, args = gradient(lambda model: model)
    for strategy in ("uniform", "sqrt", Custom(range(9)), "memory:700KiB"):
        lean, _ = gradient(lambda model, strategy=strategy: remat(model, strategy))
        memory = [c.memory_analysis().temp_size_in_bytes for c in (lean, plain)]
        assert memory[0] < memory[1] / 2, strategy
        zoo.assert_close(lean(*args), plain(*args))


def test_a_class_names_the_iterations_of_a_scan():
    plan = explain(ScannedNnx(), X, strategy="uniform:4", layers=zoo.NnxBlock)
    assert (len(plan.layers), len(plan.segments)) == (12, 3)


def test_the_time_steps_inside_a_few_recurrent_layers_are_the_layers():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                x = nn.RNN(nn.GRUCell(4))(x)
            return x

    x = jnp.ones((2, 49, 4))
    plan = explain(Stack(), jax.eval_shape(Stack().init, jax.random.key(0), x), x, strategy="sqrt")
    assert (len(plan.layers), len(plan.segments)) == (98, 14)
