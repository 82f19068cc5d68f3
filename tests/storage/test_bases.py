"""A fine-tune saves only what has changed, and is restored only onto the same base."""

import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import CheckpointError, ConfigError
from jaxckpt.cli import main
from jaxckpt.storage.format import fingerprints
from tests.storage.support import abstract, assert_same, checkpointer, files, state_at

WIDTH = 512


class Tuned(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        layers = [nnx.LoRALinear(WIDTH, WIDTH, lora_rank=8, rngs=rngs) for _ in range(2)]
        self.layers = nnx.List(layers)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.norm(self.layers[0](x)))


def batch_at(step):
    return np.random.default_rng(step).standard_normal((8, WIDTH), np.float32)


def test_a_lora_run_saves_its_adapters_and_resumes_exactly(tmp_path):
    def train(state, steps):
        for number in steps:
            state, _ = step(state, batch_at(number))
        return state

    problem = (lambda model, x, key: model(x).var(), optax.adam(0.01), Tuned(0), batch_at(0))
    step, model = jaxckpt.make_train_step(*problem, wrt=nnx.LoRAParam), Tuned(0)
    with checkpointer(tmp_path, base={"model": model}, compress=False) as ckpt:
        state = train(step.init(model, jax.random.key(0)), range(2))
        trained = nnx.state(state.model, (nnx.LoRAParam, nnx.BatchStat)), state.opt_state
        needed = sum(leaf.nbytes for leaf in jax.tree.leaves(trained))
        ckpt.save(2, state)
        unbroken = train(state, range(2, 4))
    assert needed < sum(path.stat().st_size for path in files(tmp_path)) <= 1.1 * needed
    restored = checkpointer(tmp_path).resume(step.init(Tuned(0), jax.random.key(1)), donate=True)
    assert_same(train(restored.state, range(2, 4)), unbroken)
    other = step.init(Tuned(1), jax.random.key(0))
    with pytest.raises(CheckpointError, match=r"not the one .* 2 of its 6 .*layers/0/kernel"):
        checkpointer(tmp_path).resume(other, donate=True)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(other))


@pytest.fixture
def base():
    return {"frozen": {"w": state_at(1)["w"]}, "list": [np.arange(4.0), jnp.zeros(2)]}


@pytest.fixture
def tuned(tmp_path, base):
    state = {"frozen": base["frozen"], "list": [base["list"][0], jnp.ones(2)], "new": jnp.ones(3)}
    with checkpointer(tmp_path, base=base) as ckpt:
        ckpt.save(1, state)
    return state


def test_targets_that_hold_the_base_or_not(tmp_path, tuned):
    ckpt, zeroed = checkpointer(tmp_path), tuned | {"new": jnp.zeros(3)}
    assert_same(ckpt.resume(zeroed).state, tuned)
    assert_same(ckpt.restore(jax.device_get(zeroed)).state, jax.device_get(tuned))
    assert_same(ckpt.restore({"new": jnp.zeros(3)}).state["new"], tuned["new"])
    alone = ckpt.restore({"list": {1: jnp.zeros(2)}}, partial=True).state
    assert_same(alone["list"][1], tuned["list"][1])
    with pytest.warns(UserWarning, match="2 arrays .* base"):
        plain = ckpt.restore().state
    assert_same(plain, tuned | {"frozen": {"w": None}, "list": [None, jnp.ones(2)]})
    w = tuned["frozen"]["w"]
    for frozen, message in [
        (abstract({"w": w}), "give the real array"),
        ({"w": w.astype(jnp.bfloat16)}, r"was float32.2000,. in the run's base"),
        ({"w": w.at[7].set(np.nextafter(w[7], 9))}, "1 of its 2 arrays differ, such as 'frozen/w'"),
        ({"w": w[::-1]}, "1 of its 2 arrays differ"),
        ({}, "the target lacks it"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            ckpt.resume(tuned | {"frozen": frozen}, cast=True)


def test_an_array_is_saved_once_it_changes_even_in_place(tmp_path, base):
    with checkpointer(tmp_path, base=base) as ckpt:
        ckpt.save(1, base)
        base["list"][0][0] = 5
        ckpt.save(2, base)
        fresh = base | {"list": [np.arange(4.0), jnp.zeros(2)]}
        assert ckpt.restore(fresh, 1).state["list"][0][0] == 0
        assert ckpt.restore(fresh, 2).state["list"][0][0] == 5


def test_only_such_a_step_needs_version_2_and_orbax_reads_what_changed(tmp_path, tuned):
    assert json.loads((tmp_path / "step_1/jaxckpt.json").read_text())["version"] == 2
    with ocp.PyTreeCheckpointer() as plain:
        expected = {"list": [None, np.ones(2, np.float32)], "new": np.ones(3, np.float32)}
        assert_same(plain.restore(tmp_path / "step_1"), expected)
    with checkpointer(tmp_path, base=tuned["frozen"]) as ckpt:
        with pytest.warns(UserWarning, match="No array of the state is as it was in base"):
            ckpt.save(2, tuned)
        assert_same(ckpt.restore().state, tuned)
    assert json.loads((tmp_path / "step_2/jaxckpt.json").read_text())["version"] == 1


def test_the_commands_tell_a_base_from_saved_arrays(tmp_path, tuned, capsys):
    other = tuned | {"frozen": {"w": state_at(2)["w"]}}
    with checkpointer(tmp_path, base={"frozen": other["frozen"]}) as ckpt:
        ckpt.save(2, other)
    assert main(["show", str(tmp_path), "1"]) == 0
    assert "frozen/w float32 (2000,) in the base" in " ".join(capsys.readouterr().out.split())
    assert main(["diff", str(tmp_path), "1", "1"]) == 0
    assert main(["diff", str(tmp_path), "1", "2"]) == 1
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "frozen/w: from another base",
        "list/0: left to the base in the first, so not compared",
    ]


def test_a_base_needs_values_and_is_not_kept_alive(tmp_path):
    w = jnp.ones(3)
    alive, ckpt = weakref.ref(w), checkpointer(tmp_path, base={"w": w})
    del w
    assert ckpt.steps() == [] and alive() is None
    gone = jnp.ones(3)
    gone.delete()
    for bad in ({"w": gone}, abstract(jnp.ones(3)), {}, "runs/base"):
        with pytest.raises(ConfigError, match=r"base (has no values|holds no arrays)"):
            checkpointer(tmp_path, base=bad)


def by_the_formula(array):
    """As docs/reference/checkpoint-format.md gives it, in Python's own integers."""
    size, bits = min(array.dtype.itemsize, 4), min(jax.dtypes.itemsize_bits(array.dtype), 32)
    data, first, second = array.tobytes(), 0, 0
    for i in range(len(data) // size):
        word = int.from_bytes(data[i * size : (i + 1) * size], "little") % 2**bits
        h = (word + (2 * i + 1) * 0x9E3779B9) % 2**32
        h = (h ^ h >> 16) * 0x85EBCA6B % 2**32
        h = (h ^ h >> 13) * 0xC2B2AE35 % 2**32
        h ^= h >> 16
        first, second = first + h, second + h * (2 * word + 2 * i + 1)
    return f"{first % 2**32:08x}{second % 2**32:08x}"


@pytest.mark.parametrize(
    "dtype",
    [
        *("float32", "bfloat16", "int4", "bool", "int8", "float8_e4m3fn", "float4_e2m1fn"),
        *("float64", "complex64", "complex128"),
    ],
)
@pytest.mark.slow_after(3)
def test_a_fingerprint_is_the_same_wherever_the_array_lies(dtype, monkeypatch):
    monkeypatch.setattr(fingerprints, "_WORDS_AT_ONCE", 7)
    values = np.random.default_rng(0).integers(-6, 6, (4, 6, 2))
    array = (values + 1j * values[::-1] if "complex" in dtype else values).astype(dtype)
    with jax.enable_x64(array.dtype.itemsize > 4), jax.numpy_rank_promotion("raise"):
        places = [jax.devices()[1]]
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
            places += [jax.NamedSharding(mesh, jax.P("y", "x"))]
        places.append(places[1].with_memory_kind("pinned_host"))
        copies = [array, np.asfortranarray(array), *(jax.device_put(array, p) for p in places)]
        assert set(fingerprints.of_arrays(copies)) == {by_the_formula(array)}
        one = array[0, 0, 0, ...]
        assert set(fingerprints.of_arrays([one, jnp.asarray(one)])) == {by_the_formula(one)}
