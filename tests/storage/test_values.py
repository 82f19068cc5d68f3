"""What goes in comes back as it was."""

import collections
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt.errors import CheckpointError, ConfigError
from tests.storage.support import abstract, assert_same, checkpointer, names, state_at

DTYPES = """bool int2 int4 uint4 int8 uint8 int16 int32 uint32 bfloat16 float16 float32 complex64
float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2
float8_e5m2fnuz float8_e8m0fnu"""

TREES = {
    "dotted keys": lambda: {
        "a.b": jnp.ones(2),
        "a": {"b": jnp.zeros(2)},
        "c.0": 1,
        "c": [2],
        "a%2Eb": 3,
    },
    "keys like paths": lambda: {"": 1, "..": 2, "/": 3, "../x": 4, "\n": 5, "é" * 300: 6},
    "keys like chunks": lambda: {"a": np.ones(1), "a/0": np.zeros(1), "mlp/~/linear": 1.5},
    "integer keys": lambda: {10: jnp.ones(2), 2: {0: jnp.zeros(1)}, -1: 4},
    "zero size": lambda: {"e": jnp.zeros((0, 3), jnp.int8), "n": np.zeros(0), "w": jnp.ones(1)},
    "only zero size": lambda: [jnp.zeros((2, 0))],
    "bare array": lambda: jnp.arange(3.0),
    "bare zero": lambda: 0,
    "empty": dict,
    "empty parts": lambda: ({}, [], (), None, {"a": [None, {"b": ()}]}, jnp.ones(1)),
    "scalars": lambda: [np.float32(1.5), np.float64(0.1), np.bool_(True), np.array(2), 2**100],
    "python": lambda: [True, 7, 2**62, -0.1, 1j, "text ✓", ""],
    "weak": lambda: [jnp.asarray(1.0), jnp.asarray(2), jnp.full((2, 2), 3.0), jnp.float32(1)],
    "keys": lambda: [
        jax.random.key(1),
        jax.random.split(jax.random.key(2, impl="rbg"), 3),
        jax.random.PRNGKey(3),
    ],
    "dtypes": lambda: {
        name: jnp.asarray(np.array([1, 0.5, 1]).astype(getattr(jnp, name)))
        for name in DTYPES.split()
    },
    "odd floats": lambda: jnp.array([jnp.nan, -0.0, jnp.inf]),
    "strided": lambda: [np.arange(12).reshape(3, 4).T, np.arange(9.0)[::-2]],
    "float0": lambda: [np.zeros(3, jax.dtypes.float0), jnp.ones(1)],
}


@pytest.mark.parametrize("name", TREES)
def test_round_trip(tmp_path, name):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(0, TREES[name]())
        assert_same(ckpt.restore().state, TREES[name]())
        assert_same(ckpt.resume(TREES[name]()).state, TREES[name]())


@pytest.mark.parametrize("name", ["weak", "keys", "dtypes", "bare array"])
def test_abstract_target(tmp_path, name):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(0, TREES[name]())
        assert_same(ckpt.restore(abstract(TREES[name]())).state, TREES[name]())


def random_tree(rng, depth=0):
    kind = rng.integers(5) if depth < 3 else 3
    if kind >= 3:
        return jnp.asarray(rng.standard_normal(rng.integers(3, size=rng.integers(3))), jnp.float32)
    children = [random_tree(rng, depth + 1) for _ in range(rng.integers(4))]
    keys = rng.permutation(["a", "0", "a.0", "a/0", "0.a", ".", "value", "a.a"]).tolist()
    return [dict(zip(keys, children, strict=False)), children, tuple(children)][kind]


@pytest.mark.parametrize("seed", range(6))
def test_random_trees(tmp_path, seed):
    rng = np.random.default_rng(seed)
    tree = {key: random_tree(rng) for key in ("a", "a.0", "a.a", "b")}
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, tree)
        assert_same(ckpt.restore().state, tree)
        assert_same(ckpt.resume(jax.tree.map(jnp.zeros_like, tree)).state, tree)


def test_the_other_byte_order(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, np.arange(3, dtype=">i4"))
        assert_same(ckpt.restore().state, np.arange(3, dtype=np.int32))


def test_classes_and_functions_come_from_the_target(tmp_path):
    Pair = collections.namedtuple("Pair", "left right")

    def make(seed):
        mlp = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(seed))
        return Pair(mlp, collections.OrderedDict({("b", 1): seed, "a": float(seed)}))

    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, make(1))
        assert_same(ckpt.resume(make(2)).state, make(1))
        assert ckpt.restore().state["right"] == {"('b', 1)": 1, "a": 1.0}


def test_a_resumed_step_does_not_compile_again(tmp_path, caplog):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    sharded = NamedSharding(mesh, PartitionSpec("x"))
    step = jax.jit(lambda tree: tree)
    states = [
        {"weak": jnp.asarray(1.0), "w": jnp.ones(4), "key": jax.random.key(0)},
        jax.device_put([jnp.full(4, 1.0), jax.random.split(jax.random.key(0), 4)], sharded),
    ]
    with checkpointer(tmp_path) as ckpt:
        for number, state in enumerate(states):
            ckpt.save(number, state)
            restored = ckpt.resume(state).state
            for tree, compiles in (state, True), (restored, False):
                caplog.clear()
                with jax.log_compiles():
                    step(tree)
                assert ("Compiling" in caplog.text) == compiles


def test_later_changes_do_not_reach_the_save(tmp_path):
    size = 2**20
    raw = np.zeros(size + 16, np.float32)
    aligned = raw[(-raw.ctypes.data % 64) // 4 :][:size]
    aliased = jax.device_put(aligned, may_alias=True)
    state = {"numpy": np.zeros(size), "aliased": aliased, "donated": jnp.zeros(size)}
    metrics, extra = {"loss": np.array(1.0)}, {"seen": [1]}
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state, metrics=metrics, extra=extra)
        aligned[:] = state["numpy"][:] = metrics["loss"][...] = 9
        jax.jit(lambda x: x + 9, donate_argnums=0)(state["donated"])
        extra["seen"].append(2)
        metrics["more"] = 1
        restored = ckpt.restore()
    assert aliased[0] == 9 and state["donated"].is_deleted()
    assert [np.any(x) for x in restored.state.values()] == [False] * 3
    assert (restored.metrics, restored.extra) == ({"loss": 1.0}, {"seen": [1]})


def test_metrics_and_extra(tmp_path):
    metrics = {"loss": jnp.bfloat16(0.5), "n": jnp.int32(3), "bad": math.nan, "low": -math.inf}
    rng_state = np.random.default_rng(0).bit_generator.state
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {}, metrics=metrics, extra={"rng": rng_state, "at": (np.int64(1), "00000000")})
        restored = ckpt.restore()
    assert math.isnan(restored.metrics.pop("bad"))
    assert restored.metrics == {"loss": 0.5, "n": 3, "low": -math.inf}
    assert restored.extra == {"rng": rng_state, "at": [1, "00000000"]}


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def test_the_deepest_that_can_be_saved_can_be_read(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, nested(64), extra=nested(64))
        restored = ckpt.restore()
    assert restored.state == restored.extra == nested(64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": {"a": [object()]}}, "'a/0', a object"),
        ({"state": {"a": np.array(["text"])}}, "'a', an array of <U4"),
        ({"state": {"a": np.array([{}])}}, "'a', an array of object"),
        ({"state": {"a": jax.ShapeDtypeStruct((1,), "int32")}}, "'a', a ShapeDtypeStruct"),
        ({"state": collections.OrderedDict({1: 1, "1": 2})}, "spelt the same"),
        ({"state": nested(65)}, "limit of 64"),
        ({"extra": nested(65)}, "limit of 64"),
        ({"extra": {"a": {1: 2}}}, r"extra\['a'\] has the key 1"),
        ({"extra": [np.ones(2)]}, r"extra\[0\]"),
        ({"extra": math.inf}, "JSON cannot hold"),
        ({"metrics": {"loss": np.ones(2)}}, r"metrics\['loss'\]"),
        ({"metrics": 0.5}, "metrics must map"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_the_call(tmp_path, arguments, message):
    with checkpointer(tmp_path) as ckpt, pytest.raises(ConfigError, match=message):
        ckpt.save(1, **{"state": state_at(1)} | arguments)
    assert names(tmp_path) == []


def test_traced_donated_and_oversized_values_are_refused(tmp_path):
    donated = jnp.ones(2)
    donated.delete()
    with checkpointer(tmp_path) as ckpt:
        with pytest.raises(ConfigError, match=r"outside of jax\.jit"):
            jax.jit(lambda x: ckpt.save(1, x))(1.0)
        with pytest.raises(ConfigError, match="'w': its buffer was donated"):
            ckpt.save(1, {"w": donated})
        with pytest.raises(ConfigError, match="limit"):
            ckpt.save(1, {}, extra="x" * 2**24)


def test_64_bit_arrays_are_not_narrowed_unasked(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        with jax.enable_x64(True):
            ckpt.save(1, jnp.array([0.1], jnp.float64))
        with pytest.raises(CheckpointError, match="jax_enable_x64"):
            ckpt.restore()
        assert_same(ckpt.restore(np.zeros(1)).state, np.array([0.1]))
