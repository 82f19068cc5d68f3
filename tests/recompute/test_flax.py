import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxckpt import ConfigError, MemoryBased, explain, remat
from tests import zoo

X = zoo.normal(0, 32, 8)
RNGS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
STRATEGIES = ["uniform", "sqrt", "custom:0,2", MemoryBased("48KiB")]


def linen_step(model):
    variables = model.init(RNGS, X)

    def loss(params):
        given = {**variables, "params": params}
        y, changed = model.apply(given, X, rngs=RNGS, mutable=["batch_stats"])
        return jnp.mean(y**2), changed

    return variables, jax.jit(jax.value_and_grad(loss, has_aux=True))(variables["params"])


@functools.cache
def plain_linen():
    return linen_step(zoo.LinenNet())


@pytest.mark.parametrize(
    "build",
    [
        lambda: zoo.LinenNet(remat(zoo.LinenBlock)),
        lambda: zoo.LinenNet(lambda norm: remat(zoo.LinenBlock(norm))),
        lambda: remat(zoo.LinenNet, "uniform:2")(),
        lambda: remat(remat(zoo.LinenNet, "uniform"), "uniform:2")(remat(zoo.LinenBlock)),
        *(lambda s=s: remat(zoo.LinenNet(), s) for s in STRATEGIES),
    ],
)
@pytest.mark.slow
def test_linen_keeps_paths_values_masks_and_statistics(build):
    variables, result = linen_step(build())
    jax.tree.map(np.testing.assert_array_equal, variables, plain_linen()[0])
    assert jax.tree.structure(result) == jax.tree.structure(plain_linen()[1])
    zoo.assert_close(result, plain_linen()[1])


@pytest.mark.slow
def test_linen_methods_setup_and_repeated_calls():
    def build(wrap):
        class Inner(nn.Module):
            @wrap
            @nn.compact
            def __call__(self, x):
                self.sow("intermediates", "x", x.sum())
                return nn.Dropout(0.5, deterministic=False)(nn.Dense(8)(x))

        class Outer(nn.Module):
            def setup(self):
                self.inner, self.block = Inner(), wrap(zoo.LinenBlock())

            def __call__(self, x):
                return self.block(self.block(self.inner(self.inner(x))))

        model = Outer()
        variables = model.init(RNGS, X)
        return model.apply(variables, X, rngs=RNGS, mutable=True)

    lean, plain = build(remat), build(lambda x: x)
    assert jax.tree.structure(lean) == jax.tree.structure(plain)
    zoo.assert_close(lean, plain)


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((False,), {}), ((), {"train": False})])
def test_a_train_flag_needs_no_configuration(args, kwargs):
    block = zoo.LinenBlock()
    variables = block.init(RNGS, X)
    run = [
        m.apply(variables, X, *args, rngs=RNGS, mutable=["batch_stats"], **kwargs)
        for m in (remat(block), block)
    ]
    zoo.assert_close(*run)
    lean, plain = remat(zoo.NnxBlock)(8, nnx.Rngs(0)), zoo.NnxBlock(8, nnx.Rngs(0))
    zoo.assert_close(lean(X, *args, **kwargs), plain(X, *args, **kwargs))


def nnx_steps(model, call):
    step = nnx.jit(nnx.value_and_grad(lambda m: jnp.mean(call(m)(X) ** 2)))
    return [step(model), step(model), nnx.state(model, nnx.BatchStat)]


@functools.cache
def plain_nnx():
    return nnx_steps(zoo.NnxNet(), lambda m: m)


@pytest.mark.parametrize(
    ("build", "call"),
    [
        (lambda: zoo.NnxNet(block=remat(zoo.NnxBlock)), lambda m: m),
        (lambda: remat(zoo.NnxNet, "sqrt")(), lambda m: m),
        (zoo.NnxNet, lambda m: remat(m.__call__, "uniform")),
        (zoo.NnxNet, lambda m: remat(functools.partial(m, train=True), "uniform")),
        (zoo.NnxNet, lambda m: lambda x: remat(lambda m, x: m(x), "uniform")(m, x)),
        *((lambda s=s: remat(zoo.NnxNet(), s), lambda m: m) for s in STRATEGIES),
    ],
)
@pytest.mark.slow
def test_nnx_gives_two_masks_and_advances_statistics_once_a_call(build, call):
    result = nnx_steps(build(), call)
    assert result[0][0] != result[1][0]
    zoo.assert_close(result, plain_nnx())


def test_an_nnx_instance_shares_its_variables_and_is_not_modified():
    model, call = zoo.NnxNet(), vars(zoo.NnxBlock)["__call__"]
    lean = remat(model, "uniform")
    lean(X)
    assert type(model) is zoo.NnxNet
    assert isinstance(lean, zoo.NnxNet)
    assert vars(zoo.NnxBlock)["__call__"] is call
    assert lean.head.kernel is model.head.kernel
    assert model.blocks[0].dropout.rngs.count[...] == 1
    model.eval()
    np.testing.assert_array_equal(lean(X), lean(X))


@pytest.mark.slow
def test_tied_embeddings_get_one_summed_gradient():
    def grads(model):
        return nnx.grad(lambda m: jnp.mean(m(jnp.arange(11)) ** 2))(model)

    zoo.assert_close(grads(remat(zoo.TiedNet(), "uniform")), grads(zoo.TiedNet()))


def test_nnx_new_variables_and_rngs_arguments_come_out():
    class Recording(nnx.Module):
        def __call__(self, x, rngs):
            self.total = nnx.Intermediate(x.sum())
            return x + rngs.normal(x.shape)

    model, rngs = remat(Recording)(), nnx.Rngs(0)
    expected = nnx.Rngs(0)
    for _ in range(2):
        zoo.assert_close(model(X, rngs), X + expected.normal(X.shape))
    zoo.assert_close(model.total.get_value(), X.sum())


def test_a_closed_over_module_with_state_is_refused():
    model = zoo.NnxNet()
    with pytest.raises(ConfigError, match="Pass the module as an argument"):
        remat(lambda x: model(x))(X)


def test_explain_takes_abstract_models_and_changes_nothing():
    model = zoo.NnxNet()
    plans = [explain(m, X, strategy="uniform") for m in (model, nnx.eval_shape(zoo.NnxNet))]
    assert plans[0] == plans[1]
    assert model.blocks[0].dropout.rngs.count[...] == 0


@pytest.mark.parametrize("strategy", ["uniform", "sqrt", "custom:0,1,2,3,4,5", "memory:3MiB"])
@pytest.mark.slow
def test_modules_use_less_compiled_memory(strategy):
    x = jax.ShapeDtypeStruct((2048, 8), jnp.float32)
    linen = zoo.LinenNet(depth=9, norm=False)
    variables = jax.eval_shape(lambda x: linen.init(RNGS, x), x)

    def linen_memory(model):
        return zoo.gradient_memory(lambda v, x: model.apply(v, x, rngs=RNGS).sum(), variables, x)

    def nnx_memory(model):
        graphdef, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params, rest, x):
            return nnx.merge(graphdef, params, rest, copy=True)(x).sum()

        return zoo.gradient_memory(loss, params, rest, x)

    assert linen_memory(remat(linen, strategy)) < 0.75 * linen_memory(linen)
    model = zoo.NnxNet(9, norm=False)
    assert nnx_memory(remat(model, strategy)) < 0.75 * nnx_memory(model)
