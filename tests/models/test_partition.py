import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, nnx

from jaxckpt import ConfigError
from jaxckpt.models.partition import split_model
from jaxckpt.models.paths import named_leaves, show


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(5, 3, rngs=rngs)
        self.head = self.embed.embedding
        block = nnx.Linear(3, 3, rngs=rngs)
        self.blocks = nnx.List([block, block])
        self.norm = nnx.BatchNorm(3, use_bias=False, use_scale=False, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.table = nnx.data(jnp.ones(2))


def names(tree):
    return {show(path) for path, _, _ in named_leaves(tree)}


def is_plain(tree):
    if type(tree) is dict:
        return all(map(is_plain, tree.values()))
    return isinstance(tree, jax.Array)


def linen_variables():
    return {
        "params": {"a": {"kernel": jnp.ones((2, 2))}, "b": {"kernel": jnp.ones(2)}},
        "batch_stats": {"a": {"mean": jnp.zeros(2)}},
    }


def test_nnx_model_becomes_plain_dicts_with_shared_weights_once():
    model = Tied()
    layout, params, rest = split_model(model)
    assert names(params) == {"blocks/0/bias", "blocks/0/kernel", "embed/embedding"}
    assert names(rest) == {"drop/rngs/count", "drop/rngs/key", "norm/mean", "norm/var", "table"}
    assert is_plain(params) and is_plain(rest)
    merged = layout.merge(params, rest)
    assert merged.head is merged.embed.embedding
    assert merged.blocks[0] is merged.blocks[1]
    assert merged.head is not model.head
    np.testing.assert_array_equal(merged.head[...], model.head[...])


def test_abstract_and_concrete_models_have_one_layout():
    layout, params, _ = split_model(nnx.eval_shape(Tied))
    concrete = split_model(Tied())[0]
    assert layout == concrete and hash(layout) == hash(concrete)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params))
    evaluating = Tied()
    evaluating.eval()
    assert split_model(evaluating)[0] != layout


def test_layout_splits_another_model_and_names_a_difference():
    layout = split_model(nnx.eval_shape(Tied))[0]
    model = Tied()
    assert layout.adopt(model)[1]["embed"]["embedding"] is model.head.get_raw_value()
    model.more = nnx.Param(jnp.ones(1))
    with pytest.raises(ConfigError, match="unexpected leaf more"):
        layout.adopt(model)


def test_bare_array_lost_by_eval_shape_is_named():
    class Masked(nnx.Linear):
        def __init__(self):
            super().__init__(2, 2, rngs=nnx.Rngs(0))
            self.mask = jnp.ones(2)

    assert names(split_model(Masked())[2]) == {"mask"}
    with pytest.raises(ConfigError, match=r"self\.mask = nnx\.data"):
        split_model(nnx.eval_shape(Masked))


def test_lora_leaves_frozen_weights_in_rest():
    model = nnx.LoRALinear(3, 3, lora_rank=1, rngs=nnx.Rngs(0))
    _, params, rest = split_model(model, nnx.LoRAParam)
    assert names(params) == {"lora/lora_a", "lora/lora_b"}
    assert names(rest) == {"bias", "kernel"}


def test_container_of_nnx_modules():
    pair = {"student": nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "teacher": Tied()}
    layout, params, rest = split_model(pair, nnx.All(nnx.Param, nnx.PathContains("student")))
    assert names(params) == {"student/bias", "student/kernel"}
    assert isinstance(layout.merge(params, rest)["teacher"], Tied)


@pytest.mark.parametrize("wrap", [dict, core.freeze])
def test_linen_trains_only_params(wrap):
    variables = wrap(linen_variables())
    layout, params, rest = split_model(variables)
    assert names(params) == {"params/a/kernel", "params/b/kernel"}
    assert names(rest) == {"batch_stats/a/mean"}
    assert jax.tree.structure(layout.merge(params, rest)) == jax.tree.structure(variables)
    assert jax.tree.structure(layout.gradients(params)) == jax.tree.structure(
        wrap({"params": linen_variables()["params"]})
    )


def test_linen_partitioning_boxes_stay_in_the_layout():
    variables = {"params": {"kernel": nn.Partitioned(jnp.ones(2), names=("model",))}}
    layout, params, rest = split_model(variables)
    assert is_plain(params) and names(params) == {"params/kernel"}
    assert layout.merge(params, rest)["params"]["kernel"].names == ("model",)


@pytest.mark.parametrize(
    "wrt",
    [lambda path, leaf: "b" in path, {"params": {"a": False, "b": True}, "batch_stats": False}],
)
def test_wrt_as_predicate_or_prefix(wrt):
    _, params, rest = split_model(linen_variables(), wrt)
    assert names(params) == {"params/b/kernel"}
    assert names(rest) == {"params/a/kernel", "batch_stats/a/mean"}


def test_equinox_module_keeps_its_other_leaves_static():
    def build(rate):
        return eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)), eqx.nn.Dropout(rate)

    layout, params, rest = split_model(build(0.5))
    assert names(params) == {f"0/layers/{i}/{n}" for i in (0, 1) for n in ("weight", "bias")}
    assert rest == {}
    assert eqx.tree_equal(layout.merge(params, rest), build(0.5))
    assert {layout, split_model(build(0.5))[0]} == {layout}
    assert split_model(build(0.1))[0] != layout


def test_equinox_filter_tree_is_a_prefix_although_callable():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    wrt = eqx.tree_at(lambda m: m.bias, jax.tree.map(lambda _: False, model), True)
    assert names(split_model(model, wrt)[1]) == {"bias"}


def test_integers_and_keys_are_never_trained_but_python_floats_are():
    model = {"w": jnp.ones(2), "b": 0.5, "ids": jnp.arange(2), "key": jax.random.key(0)}
    _, params, rest = split_model(model, lambda path, leaf: True)
    assert (names(params), names(rest)) == ({"w", "b"}, {"ids", "key"})


def test_bare_array():
    weights = jnp.ones(2)
    layout, params, rest = split_model(weights)
    assert layout.merge(params, rest) is weights


@pytest.mark.parametrize(
    ("build", "wrt", "message"),
    [
        (Tied, nnx.LoRAParam, "selects no floating-point array.*blocks/0/bias"),
        (Tied, 3, "must be an NNX filter"),
        (linen_variables, lambda path, leaf: False, "selects no floating-point array"),
        (linen_variables, {"param": True}, "must be a prefix"),
        (linen_variables, "params", "function of .path, leaf. or a tree of bools"),
        (linen_variables, nnx.Param, "not NNX"),
        (lambda: nn.Dense(2), None, "a Dense, holds no arrays"),
        (lambda: {"w": jnp.ones(1), "tags": {"a"}}, None, "a set at tags"),
    ],
)
def test_refusals(build, wrt, message):
    with pytest.raises(ConfigError, match=message):
        split_model(build(), wrt)
