import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import (
    BudgetError,
    ConfigError,
    Loss,
    MemoryConfig,
    make_train_step,
    recommend_settings,
)
from tests import zoo
from tests.training import sharded
from tests.training.sharded import KEY, collectives, train

TX = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))
QUICK = {("dp", False), ("dp+tp", True)}
EVERY_LAYOUT = [
    pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow])
    for case in ((layout, explicit) for layout in sharded.LAYOUTS for explicit in (False, True))
]


def data_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("data",), (kind,))


def on_rows(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, P("data")))


def local_bytes(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@functools.cache
def expected():
    return sharded.by_hand(TX)


@functools.cache
def split_step(layout, explicit, lazy=True, size=4):
    loss_fn, model, batch = sharded.setup(layout, explicit)
    memory = MemoryConfig(lazy_gradients=lazy)
    options = {"memory": memory, "microbatch_size": size, "strategy": "uniform"}
    return make_train_step(loss_fn, TX, model, batch, **options), model, batch


def assert_as_on_one_device(step, model, batch):
    (state, metrics), (weights, loss) = train(step, model, batch), expected()
    zoo.assert_close(state.model, weights)
    for name in ("errors", "count", "half", "any"):
        zoo.assert_close(metrics["aux"][name], loss.aux[name])
    zoo.assert_close(metrics["loss"], loss.value)
    assert metrics["weight"] == loss.weight
    return state


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("layout", "explicit"), EVERY_LAYOUT)
def test_results_equal_one_devices_and_the_state_follows_the_parameters(layout, explicit):
    step, model, batch = split_step(layout, explicit)
    state = assert_as_on_one_device(step, model, batch)
    momentum = optax.tree.get(state.opt_state, "trace")
    for name, given in model.items():
        for array in (state.model[name], momentum[name]):
            assert array.sharding.is_equivalent_to(given.sharding, given.ndim)
    uses = step.plan.breakdown
    assert (
        uses["parameters"] == uses["optimizer state"] == uses["accumulator"] == local_bytes(model)
    )
    assert uses["batch"] == local_bytes(batch)
    assert sum(uses.values()) == step.plan.peak_bytes
    assert "4 × cpu" in str(step.plan)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "explicit"), EVERY_LAYOUT)
@pytest.mark.parametrize(("lazy", "size"), [(False, 4), (True, 12), (True, 16)])
def test_so_do_eager_reduction_a_short_last_microbatch_and_the_whole_batch(
    layout, explicit, lazy, size
):
    assert_as_on_one_device(*split_step(layout, explicit, lazy, size))


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lazy_gradients_are_reduced_once_a_step_and_others_once_a_microbatch(explicit):
    def reduces_embedding(found):
        return sum(kind == "all-reduce" and "f32[12,16]" in types for kind, types in found)

    lazy, model, _ = split_step("dp", explicit)
    inside, outside = collectives(lazy.compiled)
    assert inside == [] and reduces_embedding(outside) == 1
    # Nothing but sums crosses devices, so each microbatch spans them and no row has moved.
    assert {kind for kind, _ in outside} == {"all-reduce"}
    assert "across 'data' once a step" in lazy.plan.notes[-1]

    eager, _, batch = split_step("dp", explicit, False)
    inside, outside = collectives(eager.compiled)
    assert (reduces_embedding(inside), reduces_embedding(outside)) == (1, 0)
    assert {kind for kind, _ in inside} == {"all-reduce"}
    assert eager.plan.breakdown["accumulator"] == local_bytes(model) // 4
    assert_as_on_one_device(eager, model, batch)


@pytest.mark.slow
def test_eager_reduction_has_the_lower_peak():
    mesh = data_mesh()
    weights, x = zoo.mlp_weights(8, 128, 512), on_rows(zoo.normal(0, 8, 128), mesh)

    def peak(lazy):
        return make_train_step(
            lambda w, x, key: Loss(zoo.scanned_mlp(w, x), weight=len(x)),
            optax.sgd(0.1),
            zoo.stacked(weights),
            x,
            memory=MemoryConfig(lazy_gradients=lazy),
            microbatch_size=4,
        ).plan.peak_bytes

    assert peak(False) < peak(True) - local_bytes(weights) / 3


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.slow
def test_8_bit_state_follows_the_parameters(explicit):
    weights, memory = sharded.weights(1, 32, 256), MemoryConfig(compress_state=True)
    loss_fn, model, batch = sharded.setup("fsdp", explicit, weights)
    adam = optax.adam(1e-3, eps=1e-3)
    state, _ = train(make_train_step(loss_fn, adam, model, batch, memory=memory), model, batch)
    for stored in optax.tree.get(state.opt_state, "nu")["up"]:
        assert stored.sharding.is_equivalent_to(model["up"].sharding, 3)
    alone = make_train_step(sharded.loss_on(), adam, weights, sharded.examples(), memory=memory)
    zoo.assert_close(state.model, train(alone, weights, sharded.examples())[0].model)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.01, min_dim_size_to_factor=8),
        optax.multi_transform(
            {"a": optax.adam(0.01, eps=1e-3), "b": optax.sgd(0.1)},
            {"up": "a", "down": "a", "embed": "b", "bias": "b"},
        ),
    ],
    ids=["factored", "masked"],
)
def test_other_shapes_of_optimizer_state(optimizer, explicit):
    loss_fn, model, batch = sharded.setup("fsdp", explicit)
    state, _ = train(make_train_step(loss_fn, optimizer, model, batch), model, batch)
    zoo.assert_close(state.model, sharded.by_hand(optimizer)[0])
    large = [x for x in jax.tree.leaves(state.opt_state) if x.size >= model["up"].size]
    assert not any(x.sharding.is_fully_replicated for x in large)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_on_replicas(precision, explicit):
    loss_fn, model, batch = sharded.setup("dp+tp", explicit)
    options = {"precision": precision, "microbatch_size": 4, "return_gradients": True}

    def small(*args):  # So that float16 does not overflow at the first loss scale.
        loss = loss_fn(*args)
        return Loss(loss.value / 64, loss.weight)

    step = make_train_step(small, TX, model, batch, **options)
    assert "once a step" in step.plan.notes[-1]
    plain = jax.grad(lambda w: sharded.loss_on()(w, sharded.examples(), None).value / 64)
    _, metrics = train(step, model, batch, 1)
    zoo.assert_close(metrics["gradients"], plain(sharded.weights()), 0.03)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_replica_draws_its_own_random_numbers(kind):
    def loss_fn(model, x, key):
        masks = {"stream": model.layers[1](x), "key": jax.random.uniform(key, x.shape)}
        return Loss(jnp.mean(model.layers[0](x)), weight=len(x), aux=masks)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 1, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    x = on_rows(jnp.ones((8, 64)), data_mesh(kind))
    step = make_train_step(loss_fn, TX, model, x, microbatch_size=4)
    assert "once a step" in step.plan.notes[-1]
    state, metrics = train(step, model, x, 1)
    for masks in metrics["aux"].values():
        assert len(np.unique(masks, axis=0)) == 8
    before, after = model.layers[1].rngs, state.model.layers[1].rngs
    assert int(after.count[...]) == int(before.count[...]) + 2
    np.testing.assert_array_equal(*(jax.random.key_data(s.key[...]) for s in (before, after)))


@pytest.mark.slow
def test_statistics_and_masks_are_those_of_one_device():
    def loss_fn(model, x, key):
        return Loss(jnp.mean(model(x) ** 2), weight=len(x))

    model, x = zoo.NnxNet(depth=2), zoo.normal(0, 16, 8)
    rows = on_rows(x, data_mesh())
    with pytest.warns(UserWarning, match="mixes rows"):
        alone, step = (make_train_step(loss_fn, TX, model, b, microbatch_size=8) for b in (x, rows))
    assert "after each microbatch, as the model updates statistics" in step.plan.notes[-1]
    results = [train(*case)[0].model for case in ((step, model, rows), (alone, model, x))]
    zoo.assert_close(*(nnx.state(m, (nnx.Param, nnx.BatchStat)) for m in results))


@pytest.mark.parametrize(
    "kind", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit]
)
def test_a_loss_with_its_own_shard_map(kind):
    mesh = data_mesh(kind)
    weights, x = zoo.mlp_weights(2), zoo.normal(0, 8, 16)

    def loss_fn(weights, x, key):
        @jax.shard_map(in_specs=(P(), P("data")), out_specs=P())
        def mean(weights, x):
            return jax.lax.psum(zoo.scoped_mlp(weights, x), "data") / 4

        return Loss(mean(weights, x), weight=len(x))

    options = {"microbatch_size": 4, "return_gradients": True}
    with pytest.warns(UserWarning, match="shard_map at .* could not be checked"):
        step = make_train_step(loss_fn, TX, weights, on_rows(x, mesh), **options)
    assert "as the loss has a shard_map" in step.plan.notes[-1]
    _, metrics = train(step, weights, on_rows(x, mesh), 1)
    zoo.assert_close(metrics["gradients"], jax.grad(zoo.scoped_mlp)(weights, x))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "explicit"), EVERY_LAYOUT)
def test_the_budget_is_for_each_device(layout, explicit):
    large = sharded.weights(6, 32, 128), sharded.examples(16, 128)
    loss_fn, model, batch = sharded.setup(layout, explicit, *large)
    plain = make_train_step(loss_fn, TX, model, batch).plan
    assert 0.6 < plain.estimated_peak_bytes / plain.peak_bytes < 1.4
    budget = plain.peak_bytes // 3
    step = make_train_step(loss_fn, TX, model, batch, memory=MemoryConfig(budget))
    memory = step.compiled.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes <= budget
    alone = make_train_step(sharded.loss_on(), TX, *large)
    assert plain.peak_bytes < alone.plan.peak_bytes / 2
    zoo.assert_close(train(step, model, batch)[0].model, train(alone, *large)[0].model)


@pytest.mark.slow
def test_settings_and_refusals_know_that_a_microbatch_spans_the_devices():
    loss_fn, model, batch = sharded.setup("dp", batch=sharded.examples(32, 64))
    plain = make_train_step(loss_fn, TX, model, batch).plan.peak_bytes
    settings = recommend_settings(loss_fn, TX, model, batch, plain // 2)
    assert settings.max_batch_size % 4 == 0
    assert settings.gradient_accumulation == math.ceil(32 / settings.max_batch_size)
    step = make_train_step(loss_fn, TX, model, batch, settings=settings)
    assert step.plan.peak_bytes <= plain // 2
    again = make_train_step(loss_fn, TX, model, batch, plan=step.plan.to_json())
    assert again.plan.peak_bytes == step.plan.peak_bytes
    with pytest.raises(BudgetError, match="lazy_gradients=False"):
        make_train_step(loss_fn, TX, model, batch, memory=MemoryConfig(1000))


def test_mistakes_in_placement_are_named():
    step, model, batch = split_step("dp", False)
    loss_fn = sharded.loss_on()
    with pytest.raises(ConfigError, match="microbatch of 6 cannot span the 4 shards"):
        make_train_step(loss_fn, TX, model, batch, microbatch_size=6)
    with pytest.raises(ConfigError, match="different meshes"):
        make_train_step(loss_fn, TX, sharded.setup("tp")[1], batch)
    rows = NamedSharding(data_mesh().abstract_mesh, P("data"))
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), batch)
    with pytest.raises(ConfigError, match="abstract mesh, which has no devices"):
        make_train_step(loss_fn, TX, sharded.weights(), abstract)
    with pytest.raises(ConfigError, match=r"batch has .* at mask, but the step was planned for"):
        step(step.init(model, KEY), jax.device_put(batch, jax.devices()[0]))


def test_arrays_from_the_host_are_placed_as_planned():
    step, _, _ = split_step("fsdp", False)
    assert_as_on_one_device(step, jax.device_get(sharded.weights()), sharded.examples())
