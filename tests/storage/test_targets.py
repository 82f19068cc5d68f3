"""Restoring into a target: Flax's classes, parts, shardings and mismatches."""

import collections
import dataclasses
import sys
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxckpt.errors import CheckpointError, ConfigError, CorruptCheckpointError
from tests.storage.support import (
    abstract,
    assert_same,
    checkpointer,
    data_file,
    files,
    flip,
    save_steps,
    state_at,
)

ADAM = optax.adam(0.1)
DENSE = nn.Dense(3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    step: jax.Array
    model: dict
    opt_state: optax.OptState
    key: jax.Array


def make_state(seed):
    model = {"dense": {"kernel": state_at(seed)["w"], "bias": jnp.full(2, seed, jnp.bfloat16)}}
    opt_state = jax.tree.map(lambda x: x + seed, ADAM.init(model))
    return State(jnp.int32(seed), model, opt_state, jax.random.key(seed))


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.tied = self.layers[0].kernel

    def __call__(self, x):
        return self.dropout(self.layers[1](self.layers[0](x))) @ self.tied[...]


def nnx_parts(seed):
    model = Net(seed)
    return {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}


@nnx.jit
def nnx_step(model, optimizer):
    x = jnp.arange(8.0).reshape(4, 2)
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))


def test_a_train_state_with_a_real_abstract_or_no_target(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, make_state(1))
        target = make_state(0)
        assert_same(ckpt.restore(target).state, make_state(1))
        assert_same(target, make_state(0))
        assert_same(ckpt.restore(abstract(target)).state, make_state(1))
        plain = ckpt.restore().state
    assert list(plain) == ["step", "model", "opt_state", "key"]
    assert_same(plain["opt_state"][0]["mu"], make_state(1).opt_state[0].mu)


def test_resume_in_a_new_folder_gives_the_state_back(tmp_path):
    state = make_state(0)
    restored = checkpointer(tmp_path / "new").resume(state, donate=True)
    assert restored.state is state and not state.step.is_deleted()
    assert (restored.step, restored.metrics, restored.extra) == (0, {}, None)
    assert not (tmp_path / "new").exists()


def test_linen_train_state(tmp_path):
    def create(seed):
        params = DENSE.init(jax.random.key(seed), jnp.ones(2))["params"]
        return train_state.TrainState.create(apply_fn=DENSE.apply, params=params, tx=ADAM)

    trained = jax.jit(lambda state: state.apply_gradients(grads=state.params))(create(1))
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(0, create(1))  # Its step is a Python int, and later an array.
        ckpt.save(1, trained)
        assert_same(ckpt.resume(create(0)).state, trained)
        assert_same(ckpt.restore(abstract(create(0)), 0).state, jax.jit(lambda s: s)(create(1)))


@pytest.mark.parametrize("make_target", [nnx_parts, lambda s: nnx.eval_shape(lambda: nnx_parts(s))])
def test_nnx_training_carries_on_as_if_unbroken(tmp_path, make_target):
    unbroken = nnx_parts(1)
    nnx_step(**unbroken)
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, unbroken)
        resumed = ckpt.resume(make_target(2)).state
    assert resumed["model"].tied is resumed["model"].layers[0].kernel
    nnx_step(**unbroken)
    nnx_step(**resumed)
    assert_same(nnx.state(resumed), nnx.state(unbroken))


def test_a_module_its_state_and_its_pure_dict_are_interchangeable(tmp_path):
    forms = [Net, lambda s: nnx.state(Net(s)), lambda s: nnx.to_pure_dict(nnx.state(Net(s)))]
    with checkpointer(tmp_path) as ckpt:
        for step, saved in enumerate(forms):
            ckpt.save(step, saved(1))
            for wanted in forms:
                restored = ckpt.restore(wanted(2)).state
                assert_same(jax.tree.leaves(restored), jax.tree.leaves(wanted(1)))


def test_what_two_modules_share_stays_shared(tmp_path):
    def pair(seed):
        first, second = Net(seed), Net(seed + 1)
        second.dropout = first.dropout
        return [first, second]

    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, pair(1))
        first, second = ckpt.resume(pair(5)).state
        assert first.dropout is second.dropout
        assert_same(nnx.state(second), nnx.state(pair(1)[1]))


def test_without_optimizer_state_resume_keeps_the_fresh_one_and_warns(tmp_path):
    with checkpointer(tmp_path, save_optimizer_state=False, compress=False) as ckpt:
        ckpt.save(1, make_state(1))
        fresh = make_state(2)
        with pytest.warns(UserWarning, match="save_optimizer_state=False"):
            resumed = ckpt.resume(fresh, donate=True).state
        assert_same(resumed, dataclasses.replace(make_state(1), opt_state=make_state(2).opt_state))
        assert ckpt.restore().state["opt_state"] is None
        with pytest.raises(CheckpointError, match="left out by save_optimizer_state=False"):
            ckpt.restore(abstract(make_state(0)))
        stored = b"".join(path.read_bytes() for path in files(tmp_path))
        assert np.asarray(resumed.model["dense"]["kernel"]).tobytes() in stored
        assert np.asarray(make_state(1).opt_state[0].mu["dense"]["kernel"]).tobytes() not in stored

        trained = nnx_parts(1)
        nnx_step(**trained)
        ckpt.save(2, trained)
        with pytest.warns(UserWarning, match="optimizer state"):
            optimizer = ckpt.resume(nnx_parts(2)).state["optimizer"]
        assert (optimizer.step[...], optimizer.opt_state[0].count[...]) == (1, 0)


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")
def test_weights_alone_are_read_without_the_rest(tmp_path):
    state = {"model": state_at(1), "opt_state": state_at(2, size=2**22)}
    with checkpointer(tmp_path, save_gradients=True) as ckpt:
        ckpt.save(1, state, gradients=state["opt_state"])
        ckpt.wait()
        before = bytes_read()
        restored = ckpt.restore({"model": state_at(0)})
        between = bytes_read()
        ckpt.restore(state)
        assert between - before < 2**21 < 2**24 < bytes_read() - between
    assert_same(restored.state, {"model": state_at(1)})
    assert restored.gradients is None


def test_a_smaller_model_does_not_load_unasked(tmp_path):
    bias_only = {"model": {"dense": {"bias": jnp.zeros(2, jnp.bfloat16)}}}
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, make_state(1))
        with pytest.raises(CheckpointError, match=r"'model/dense/kernel' was saved.*partial=True"):
            ckpt.restore(bias_only)
        assert ckpt.restore(bias_only, partial=True).state["model"]["dense"]["bias"][0] == 1
        with pytest.raises(CheckpointError, match="'step' was saved, and the target lacks it"):
            ckpt.resume({"model": make_state(0).model})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"w": np.zeros(2, np.int8)}, "'a/w' was saved as float32.*int8; pass cast=True"),
        ({"w": np.zeros(3, np.float32)}, r"'a/w' was saved with shape \(2,\).*\(3,\)"),
        ({"w": 0.0}, "'a/w' was saved with shape"),
        ({"w": "text"}, "'a/w' was saved as float32, not str"),
        ({"w": object()}, "'a/w' is a object"),
        ({"v": np.zeros(2, np.float32)}, "'a/v' was not saved; 'a' holds w, key, count"),
        ({"key": jax.random.key(0, impl="rbg")}, "'a/key' was saved as key<fry>"),
        ({"rate": np.float16(0)}, "'a/rate' was saved as 0.1, which does not fit"),
        ({"count": np.int8(0)}, "'a/count' was saved as 300, which does not fit"),
    ],
)
def test_a_target_that_differs_is_refused_with_the_path(tmp_path, target, message):
    saved = collections.OrderedDict(
        w=jnp.array([300.5, 1]), key=jax.random.key(0), count=300, rate=0.1
    )
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"a": saved})
        with pytest.raises(CheckpointError, match=message):
            ckpt.restore({"a": target}, partial=True)


def test_casting_on_request(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, [jnp.array([300.5, 1]), jnp.float32(2)])
        restored = ckpt.resume([jnp.zeros(2, jnp.bfloat16), 0], cast=True)
        assert_same(restored.state, [jnp.array([300, 1], jnp.bfloat16), 2])
        with pytest.raises(ConfigError, match="needs a target"):
            ckpt.restore(cast=True)


@pytest.mark.parametrize(
    ("saved", "dtype", "fitting"),
    [
        (np.int64(2**40), jnp.int32, -(2**31)),
        (np.int32(-1), np.uint32, 7),
        (np.uint64(2**63), np.int64, 2**63 - 1),
        (np.float32(300.5), jnp.int8, 127),
        (np.float32(2**31), jnp.int32, -(2**31)),
        (np.float32("nan"), jnp.int32, 0),
        (np.float32(1e5), jnp.float16, np.inf),
        (np.float64(1e300), jnp.bfloat16, -np.inf),
        (np.float32(1e3), jnp.float8_e4m3fn, 448),
        (np.int32(10**5), jnp.float16, 2048),
        (np.int8(8), jnp.int4, -8),
        (np.int8(2), bool, 1),
        (np.complex64(1j), jnp.float32, 3),
    ],
)
def test_casting_rounds_but_never_overflows(tmp_path, saved, dtype, fitting):
    good = np.array([fitting], saved.dtype)
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"good": good, "bad": np.array([good[0], saved])})
        restored = ckpt.restore({"good": np.zeros(1, dtype)}, cast=True).state["good"]
        assert (restored.dtype, restored.astype(saved.dtype)) == (dtype, good)
        with pytest.raises(CheckpointError, match=r"'bad' was saved as .*, which does not fit"):
            ckpt.restore({"bad": np.zeros(2, dtype)}, cast=True)


def test_missing_steps(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint"):
        checkpointer(tmp_path).restore()
    save_steps(tmp_path, [1, 2])
    for call in (checkpointer(tmp_path).restore, checkpointer(tmp_path).verify):
        with pytest.raises(CheckpointError, match=r"no step 3.*\[1, 2\]"):
            call(step=3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_arrays_take_the_sharding_of_the_target(tmp_path, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(axis_type,) * 2)
    values = np.arange(32, dtype=np.float32).reshape(4, 8)
    wanted = NamedSharding(mesh, PartitionSpec(None, ("y", "x")))
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, jax.device_put(values, NamedSharding(mesh, PartitionSpec("x"))))
        real = jax.device_put(np.zeros_like(values), wanted)
        for target in (real, jax.ShapeDtypeStruct((4, 8), jnp.float32, sharding=wanted)):
            restored = ckpt.restore(target).state
            assert restored.sharding == wanted
            np.testing.assert_array_equal(restored, values)
        if axis_type == AxisType.Explicit:
            with jax.set_mesh(mesh):
                target = jax.eval_shape(lambda x: x * 2, real)
                assert ckpt.restore(target).state.sharding == wanted


def test_the_target_is_freed_before_the_saved_state_is_built(tmp_path):
    originals, alive_at_rebuild = [], []

    @jax.tree_util.register_pytree_node_class
    class Watched:
        def __init__(self, array):
            self.array = array
            originals.append(weakref.ref(array))

        def tree_flatten(self):
            return [self.array], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            alive_at_rebuild.append(originals[-1]() is not None)
            return cls(*leaves)

    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, Watched(jnp.ones(3)))
        ckpt.resume(Watched(jnp.zeros(3)))
        ckpt.restore(Watched(jnp.zeros(3)))
    assert alive_at_rebuild == [False, False]


def test_a_donated_target_is_deleted_only_if_the_step_is_good(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip(data_file(tmp_path / "step_2"))
    ckpt, target = checkpointer(tmp_path), state_at(0)
    with pytest.raises(CorruptCheckpointError):
        ckpt.restore(target, 2, donate=True)
    with pytest.raises(CheckpointError, match="not saved"):
        ckpt.restore(target | {"more": 1}, 1, donate=True)
    assert_same(target, state_at(0))
    assert_same(ckpt.restore(target, 1, donate=True).state, state_at(1))
    assert target["w"].is_deleted()
