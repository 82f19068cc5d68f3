"""`remat` on callable pytrees, and on methods other than `__call__`."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx, struct

from jaxckpt import remat
from jaxckpt.ir.program import byte_size
from tests import zoo

KEY = jax.random.key(0)
X = zoo.normal(0, 256, 8)
WEIGHTS = zoo.mlp_weights(3, width=8)


def kept(fn, *args):
    """The bytes that wait for the backward pass."""
    pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args)
    return sum(map(byte_size, jax.tree.leaves(pullback)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Registered:
    weights: list

    def __call__(self, x):
        return zoo.scoped_mlp(self.weights, x)


class Equinox(eqx.Module):
    weights: list

    def __call__(self, x):
        return self.encode(x)

    def encode(self, x):
        return zoo.scoped_mlp(self.weights, x)


TREES = {
    "equinox": Equinox(WEIGHTS),
    "equinox method": Equinox(WEIGHTS).encode,
    "dataclass": Registered(WEIGHTS),
    "partial": jax.tree_util.Partial(zoo.scoped_mlp, WEIGHTS),
}


@pytest.mark.parametrize("name", TREES)
def test_a_callable_pytree_keeps_its_leaves_paths_and_gradients(name):
    plain, lean = TREES[name], remat(TREES[name], "uniform")
    paths = [[(p, id(x)) for p, x in jax.tree.leaves_with_path(tree)] for tree in (plain, lean)]
    assert paths[0] == paths[1]
    assert jax.tree.structure(lean) == jax.tree.structure(remat(plain, "uniform"))
    zoo.assert_close(*(jax.jit(jax.grad(lambda f: f(X)))(f) for f in (lean, plain)))
    assert kept(lambda f: f(X), lean) < kept(lambda f: f(X), plain) / 3


def test_an_equinox_layer_and_class_stay_modules():
    layer = remat(eqx.nn.Linear(8, 8, key=KEY))
    assert isinstance(layer, eqx.nn.Linear)
    assert eqx.tree_at(lambda m: m.bias, layer, jnp.ones(8))(jnp.zeros(8)).sum() == 8
    plain, lean = Equinox(WEIGHTS), remat(Equinox, "uniform")(WEIGHTS)
    assert kept(lambda m: m.encode(X), lean) < kept(lambda m: m.encode(X), plain) / 3


class LinenCoder(nn.Module):
    activation: object = nn.tanh

    def setup(self):
        self.first, self.second = ([zoo.LinenBlock(False) for _ in range(2)] for _ in range(2))

    def through(self, blocks, x):
        for block in getattr(self, blocks):
            x = block(x)
        return x

    def encode(self, x):
        return self.activation(self.through("first", x))

    def decode(self, x):
        return self.through("second", x)


@pytest.mark.slow
def test_linen_methods_are_recomputed_with_the_same_masks():
    def coded(module, x):
        return module.decode(module.encode(x)).var()

    plain, lean = LinenCoder(), remat(LinenCoder(), "uniform")
    variables = jax.jit(lambda: lean.init(KEY, X, method=coded))()
    losses = [
        lambda v, m=m: m.apply(v, X, method=coded, rngs={"dropout": KEY}) for m in (lean, plain)
    ]
    zoo.assert_close(*(jax.jit(jax.value_and_grad(f))(variables) for f in losses))
    assert kept(losses[0], variables) < kept(losses[1], variables) / 3


class NnxCoder(zoo.NnxNet):
    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def score(self, x):
        return self.head(x).sum()

    def rename(self, name):
        self.name = name
        return self.score(X)

    def first(self):
        return self.blocks[0]

    def record(self, log, x):
        log.append(self.score(x))
        return 2 * x

    def positive(self, x):
        return self.score(x) if x.sum() > 0 else -self.score(x)


@pytest.mark.slow
def test_nnx_methods_are_recomputed_with_the_same_state():
    def loss_of(model):
        graphdef, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params):
            model = nnx.merge(graphdef, params, rest, copy=True)
            return model.score(model.encode(model.encode(X))) / len(X)

        return loss, params

    (lean, params), (plain, _) = loss_of(remat(NnxCoder(2), "uniform")), loss_of(NnxCoder(2))
    zoo.assert_close(*(jax.jit(jax.value_and_grad(f))(params) for f in (lean, plain)))
    assert kept(lean, params) < kept(plain, params) / 3


def test_helpers_keep_all_of_their_effects():
    def use(model):
        log = []
        model.rename("b"), model.record(log, X)
        assert (model.name, len(log)) == ("b", 1)
        assert model.first() is model.blocks[0]
        return model.positive(X) + log[0]

    zoo.assert_close(nnx.grad(use)(remat(NnxCoder(1))), nnx.grad(use)(NnxCoder(1)))


def test_a_method_that_the_strategy_does_not_reach_says_so():
    with pytest.warns(UserWarning, match="NnxCoder.encode recomputes nothing.*'dec\\*'"):
        nnx.eval_shape(lambda m: m.encode(X), remat(NnxCoder(2), "custom:dec*"))


class Stateful(eqx.Module):
    w: jax.Array
    index: eqx.nn.StateIndex

    def __call__(self, x, state):
        return jnp.tanh(x @ self.w).sum() * state.get(self.index), state.set(self.index, x.sum())

    encode = __call__


@pytest.mark.parametrize("method", ["__call__", "encode"])
def test_equinox_state_goes_in_and_comes_out(method):
    model = Stateful(jnp.eye(8), eqx.nn.StateIndex(jnp.ones(())))
    state = eqx.nn.State(model)
    run = eqx.filter_jit(eqx.filter_grad(lambda m, s: getattr(m, method)(X, s), has_aux=True))
    zoo.assert_close(run(remat(model), state), run(model, state))


class Opaque:
    def __init__(self, mean):
        self.mean = mean


class Variational(nn.Module):
    def setup(self):
        self.block = zoo.LinenBlock(False)

    def encode(self, x):
        return Opaque(self.block(x))

    def decode(self, x):
        return self.block(x)


def test_a_linen_method_that_runs_as_it_is_draws_the_original_masks():
    def coded(m, x):
        return m.decode(m.encode(m.decode(m.encode(x).mean)).mean)

    variables = jax.jit(lambda: Variational().init(KEY, X, method=coded))()
    runs = (
        jax.jit(lambda v, m=m: m.apply(v, X, method=coded, rngs={"dropout": KEY}))(variables)
        for m in (remat(Variational()), Variational())
    )
    zoo.assert_close(*runs)


class Caching(nnx.Module):
    def __init__(self):
        self.w, self.cache, self.log = nnx.Param(jnp.eye(8)), nnx.data(None), []

    def fill(self, x):
        self.cache = nnx.Cache(x @ self.w)

    def reset(self):
        self.cache = None
        return self.w.sum()

    def note(self, x):
        self.log.append(1)
        return x @ self.w


def test_nnx_methods_that_change_the_structure_do_so_once():
    def use(model):
        model.fill(X)
        total = model.cache.sum() + model.reset() + model.note(X).sum()
        assert (model.cache, model.log) == (None, [1])
        return total

    zoo.assert_close(*(jax.jit(lambda c=c: use(c()))() for c in (remat(Caching), Caching)))


def test_replacing_a_field_keeps_a_pytree_wrapped():
    @struct.dataclass
    class Struct(Registered):
        weights: list

    lean = remat(Struct(WEIGHTS), "uniform")
    assert jax.tree.structure(lean.replace(weights=WEIGHTS)) == jax.tree.structure(lean)
