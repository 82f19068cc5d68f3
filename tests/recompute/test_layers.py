import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from benchmarks.models import CASES
from jaxckpt import ConfigError, explain, remat
from tests import zoo

X = zoo.normal(0, 32, 8)
KEY = jax.random.key(0)


def linen_plan(model, *args, **options):
    variables = jax.eval_shape(model.init, KEY, *args)
    return explain(model, variables, *args, rngs=KEY, mutable=["batch_stats"], **options)


def test_repeated_blocks_are_the_layers():
    assert linen_plan(zoo.LinenNet(depth=2), X).layers == ("LinenBlock_0", "LinenBlock_1")
    assert explain(zoo.NnxNet(2), X).layers == ("blocks/0", "blocks/1")


def test_blocks_under_the_users_own_checkpoint_are_still_layers():
    plan = linen_plan(zoo.LinenNet(nn.remat(zoo.LinenBlock, static_argnums=2), depth=2), X)
    assert plan.layers == ("CheckpointLinenBlock_0", "CheckpointLinenBlock_1")


@pytest.mark.parametrize(
    ("name", "count"), [("gpt", 8), ("gpt-scanned", 8), ("vit", 8), ("resnet", 9), ("unet", 7)]
)
@pytest.mark.slow_after(2)
def test_layers_of_common_architectures(name, count):
    case = CASES[name]
    assert len(linen_plan(case.model, jax.eval_shape(case.batch)).layers) == count


def test_an_encoder_and_a_decoder_both_give_layers():
    class Translator(nnx.Module):
        def __init__(self):
            self.encoder, self.decoder = zoo.NnxNet(2), zoo.NnxNet(2)

        def __call__(self, x):
            return self.decoder(x + self.encoder(x))

    plan = explain(Translator(), X, strategy="custom:dec*", layers=zoo.NnxBlock)
    assert plan.layers == tuple(f"{s}coder/blocks/{i}" for s in ("en", "de") for i in range(2))
    assert [s.layers for s in plan.segments] == [("decoder/blocks/0",), ("decoder/blocks/1",)]


def test_layers_can_be_named_by_class_or_glob():
    by_class = explain(zoo.NnxNet(1), X, layers=nnx.Linear)
    assert by_class.layers == ("blocks/0/up", "blocks/0/down", "head")
    assert len(by_class.segments) == 3
    assert explain(zoo.NnxNet(2), X, layers=["*/up"]).layers == ("blocks/0/up", "blocks/1/up")
    assert linen_plan(zoo.LinenNet(depth=1), X, layers=nn.BatchNorm).layers == (
        "LinenBlock_0/BatchNorm_0",
    )
    with pytest.raises(ConfigError, match=r"Conv in layers= matches nothing.*NnxBlock"):
        explain(zoo.NnxNet(1), X, layers=nnx.Conv)


def test_custom_reaches_a_part_of_each_layer():
    plan = explain(zoo.NnxNet(2), X, strategy="custom:*/norm")
    assert [(s.layers, s.part) for s in plan.segments] == [
        (("blocks/0",), "norm"),
        (("blocks/1",), "norm"),
    ]


def test_each_call_of_a_shared_block_is_a_layer():
    def thrice(block, x):
        return block(block(block(x)))

    def same_name(w, x):
        for _ in range(3):
            with jax.named_scope("block"):
                x = jnp.tanh(x @ w)
        return x

    @jax.jit
    def layer(w, x):
        return jnp.tanh(x @ w)

    w = zoo.normal(1, 8, 8)
    assert len(explain(thrice, zoo.NnxBlock(8, nnx.Rngs(0)), X).layers) == 3
    assert explain(same_name, w, X).layers == ("block", "block#1", "block#2")
    assert explain(lambda w, x: layer(w, layer(w, x)), w, X).layers == ("layer", "layer#1")


def test_equinox_modules_give_layers():
    class Net(eqx.Module):
        blocks: list

        def __call__(self, x):
            for block in self.blocks:
                x += block(x)
            return x

    def loss(model, x):
        return jnp.sum(jax.vmap(model)(x) ** 2)

    model = Net([eqx.nn.MLP(8, 8, 32, 1, key=key) for key in jax.random.split(KEY, 3)])
    assert explain(loss, model, X).layers == ("blocks/0", "blocks/1", "blocks/2")
    lean, plain = (eqx.filter_grad(f)(model, X) for f in (remat(loss, "uniform"), loss))
    zoo.assert_close(lean, plain)


def test_where_there_are_no_layers_the_error_says_how_to_name_them():
    def flat(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w).sum()

    with pytest.raises(ConfigError, match=r"none were found.*jax\.named_scope.*MemoryBased"):
        remat(flat, "sqrt")(zoo.normal(1, 8, 8), X)
