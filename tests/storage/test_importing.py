"""`import_weights`, on files that the safetensors library wrote."""

import json
import os
import pickle
import sys
import weakref
import zipfile

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jaxckpt import CheckpointError, ConfigError, CorruptCheckpointError, import_weights
from tests.storage.support import abstract, assert_same
from tests.storage.test_targets import bytes_read

INDEX = "model.safetensors.index.json"
TRANSPOSE = {"*kernel": ("*weight", "in out -> out in")}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def spread(shape, *spec, dtype="float32"):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.fixture
def stored(tmp_path):
    def write(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return write


def test_every_dtype_and_shape_arrives_exactly(stored):
    dtypes = "bool uint8 int16 uint32 float16 bfloat16 float32 complex64 float8_e4m3fn float8_e5m2"
    tensors = {name: np.arange(6).reshape(2, 3).astype(name) for name in dtypes.split()}
    tensors |= {"scalar": np.array(2, np.float32), "empty": np.zeros((0, 3), np.float32)}
    file = stored(tensors)
    assert_same(import_weights(file, abstract(tensors)), jax.device_put(tensors))
    assert_same(import_weights(file.parent, jax.tree.map(np.zeros_like, tensors)), tensors)


def test_values_are_rounded_to_the_target_and_never_mangled(stored):
    values, ids = normal(3, 4) * 1e6, np.array([1, 2**20])
    file = stored({"w": values, "ids": ids})
    target = {"w": jnp.zeros((3, 4), "bfloat16"), "ids": jnp.zeros(2, "int32"), "name": "kept"}
    expected = jax.device_put({"w": values.astype("bfloat16"), "ids": ids.astype("int32")})
    assert_same(import_weights(file, target), expected | {"name": "kept"})
    for name, dtype, message in [
        ("w", "float16", "'w' holds .* does not fit"),
        ("ids", "int16", "'ids' holds 1048576"),
        ("ids", "float32", "ids is float32, and the file has int64"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            import_weights(file, target | {name: target[name].astype(dtype)})


@pytest.mark.parametrize("spec", [(), ("x",), (None, ("x", "y")), ("y", "x")])
def test_shardings_come_from_the_target(stored, spec):
    values, form = normal(4, 8), spread((8, 4), *spec)
    file = stored({"weight": values})
    for target in form, jax.device_put(np.zeros((8, 4), np.float32), form.sharding):
        found = import_weights(file, {"kernel": target}, rename=TRANSPOSE)["kernel"]
        assert found.sharding == form.sharding
        np.testing.assert_array_equal(found, values.T)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_an_abstract_module_is_sharded_over_the_current_mesh(stored, kind):
    values = normal(4, 8)
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType[kind],))
    init = nnx.with_partitioning(nnx.initializers.zeros, (None, "x"))
    with jax.set_mesh(mesh):
        target = nnx.eval_shape(lambda: nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0)))
        model = import_weights(stored({"kernel": values, "bias": values[0]}), target)
        np.testing.assert_allclose(model(jnp.eye(4)), values + values[0])
    assert model.kernel.get_value().sharding == jax.NamedSharding(mesh, jax.P(None, "x"))


def test_a_target_in_host_memory(stored):
    sharding = spread((4, 8), "x").sharding.with_memory_kind("pinned_host")
    target = {"w": jax.ShapeDtypeStruct((4, 8), "float32", sharding=sharding)}
    found = import_weights(stored({"w": normal(4, 8)}), target)["w"]
    assert found.sharding == sharding
    np.testing.assert_array_equal(found, normal(4, 8))


@on_linux
@pytest.mark.parametrize("spec", [("x",), (None, "x"), ()])
def test_a_large_tensor_is_read_once_whatever_its_shards_and_replicas(stored, spec):
    values = normal(1100, 2048)
    file, before = stored({"w": values}), bytes_read()
    found = import_weights(file, {"w": spread(values.shape, *spec)})["w"]
    assert bytes_read() - before < 1.05 * values.nbytes
    np.testing.assert_array_equal(found, values)


def test_linen_boxes_and_equinox_functions_stay(stored):
    weight, bias, x = normal(4, 3), normal(4, seed=1), normal(3, seed=2)
    dense = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.zeros, (None, "y")))
    file = stored({"weight": weight, "bias": bias})
    rename = {"params.kernel": ("weight", "in out -> out in"), "params.*": "*"}
    variables = import_weights(
        file, jax.eval_shape(dense.init, jax.random.key(0), x), rename=rename
    )
    assert variables["params"]["kernel"].names == (None, "y")
    np.testing.assert_allclose(dense.apply(variables, x), weight @ x + bias, rtol=1e-5)

    mlp = eqx.filter_eval_shape(eqx.nn.MLP, 3, 4, 1, depth=0, key=jax.random.key(0))
    mlp = import_weights(file, mlp, rename={"layers.0.*": "*"})
    np.testing.assert_allclose(mlp(x), weight @ x + bias, rtol=1e-5)


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.dropout = nnx.Embed(5, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = self.embed.embedding


@pytest.mark.parametrize("names", [["head"], ["embed.embedding"], ["head", "embed.embedding"]])
def test_a_tied_weight_may_have_any_of_its_names(stored, names):
    values, target = normal(5, 3), Tied()
    model = import_weights(stored(dict.fromkeys(names, values)), target)
    assert model.head is model.embed.embedding
    np.testing.assert_array_equal(model.head[...], values)
    assert not np.array_equal(target.head[...], values)
    np.testing.assert_array_equal(model.dropout(values), target.dropout(values))


def test_weights_that_differ_are_not_tied_silently(stored):
    file = stored({"head": normal(5, 3), "embed.embedding": normal(5, 3, seed=1)})
    with pytest.raises(CheckpointError, match=r"ties .* and they differ"):
        import_weights(file, Tied())
    model = import_weights(file, Tied(), rename={"head": None}, ignore="head")
    np.testing.assert_array_equal(model.head[...], normal(5, 3, seed=1))


def test_a_state_an_abstract_module_and_modules_that_share(stored):
    values = normal(5, 3)
    file = stored({"embed.embedding": values})
    state = import_weights(file, nnx.state(Tied(), nnx.Param))
    np.testing.assert_array_equal(state["embed"]["embedding"][...], values)
    with pytest.warns(UserWarning, match="stay abstract.*nnx.reseed"):
        model = import_weights(file, nnx.eval_shape(Tied))
    nnx.reseed(model, default=0)
    assert set(np.unique(model.dropout(model.head[...]) / values)) == {0, 2}
    pair = import_weights(file, {"a": model.embed, "embed": model.embed})
    assert pair["a"] is pair["embed"]


@on_linux
def test_one_error_names_every_mismatch_before_any_data_is_read(stored):
    tensors = {f"h.{i}.{name}": normal(2) for i in range(12) for name in ("norm.weight", "mask")}
    file = stored(tensors | {"fc": normal(4, 2), "large": normal(2**20), "odd": normal(3)})
    target = {"h": [{"norm": {"scale": np.ones(2)}}] * 12, "fc": np.ones((2, 4))}
    target |= {"large": jnp.zeros(2**20), "odd": spread((3,), "x")}
    before = bytes_read()
    with pytest.raises(CheckpointError) as error:
        import_weights(file, target, donate=True)
    assert bytes_read() - before < 2**20 and not target["large"].is_deleted()
    for part in [
        "allow_missing=:\n  h.{0..11}.norm.scale\n",
        "fc needs fc to be (2, 4), and it is (4, 2), its transpose",
        "odd has the shape (3,), which its sharding does not divide",
        "ignore=:\n  h.{0..11}.mask\n  h.{0..11}.norm.weight\n",
        "Did you mean rename={'h.0.norm.scale': 'h.0.norm.weight'}?",
    ]:
        assert part in str(error.value)


def test_a_new_head_and_unwanted_buffers_need_to_be_named(stored):
    body = {"c_attn.bias": normal(2)}
    file = stored(body | {"attn.bias": normal(3), "head.kernel": normal(2, 9)})
    head = {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}
    target = {"c_attn": {"bias": jnp.zeros(2)}, "head": head}
    options = {"allow_missing": "head", "ignore": "attn.bias"}
    for left_out in options:
        with pytest.raises(CheckpointError, match=f"{left_out}="):
            import_weights(file, target, **options | {left_out: "ead"})
    with pytest.raises(CheckpointError, match=r"abstract in the target.*\n  head.bias"):
        import_weights(file, abstract(target), **options)
    found, skipped = import_weights(file, target, **options, donate=True, return_skipped=True)
    assert_same(found, {"c_attn": {"bias": jnp.asarray(normal(2))}, "head": head})
    assert skipped == (("head.bias", "head.kernel"), ("attn.bias", "head.kernel"))
    assert target["c_attn"]["bias"].is_deleted()


def test_a_target_that_nothing_else_holds_is_freed_as_it_is_replaced(stored):
    alive = []

    def make():
        tree = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
        alive.append(weakref.ref(tree["a"]))
        return tree

    file = stored({"a": normal(2), "b": np.full(2, 1e300)})
    with pytest.raises(CheckpointError, match="'b' holds") as error:
        import_weights(file, make())
    assert error.traceback and alive[0]() is None  # The traceback keeps the call's frame alive.


def test_shards_that_are_links_as_in_the_hugging_face_cache(tmp_path):
    tensors, folder = {"a": normal(2), "b": normal(3)}, tmp_path / "snapshot"
    folder.mkdir()
    for name, values in tensors.items():
        save_file({name: values}, tmp_path / name)
        (folder / f"{name}.safetensors").symlink_to(f"../{name}")
    with pytest.raises(CheckpointError, match="download the index"):
        import_weights(folder, tensors)
    (folder / INDEX).write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ab"}}))
    for place in folder, folder / INDEX:
        assert_same(import_weights(place, jax.tree.map(np.zeros_like, tensors)), tensors)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"w": "../model.safetensors"}}, "outside its folder"),
        ({"weight_map": {"w": "/model.safetensors"}}, "outside its folder"),
        ({"weight_map": {"w": "lost.safetensors"}}, "not there: lost.safetensors"),
        ({"weight_map": {"v": "model.safetensors"}}, "which lacks it"),
        ({"weight_map": {"w": 1}}, "not an index"),
        ([], "not an index"),
    ],
)
def test_a_bad_index(stored, index, message):
    file = stored({"w": normal(2)}).with_name(INDEX)
    file.write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        import_weights(file, {"w": normal(2)})


def test_files_that_are_not_what_they_should_be(stored, tmp_path):
    target = {"w": normal(100)}
    file = stored(target)
    for size in (400, 20, 3, 0):
        os.truncate(file, size)
        with pytest.raises(CorruptCheckpointError, match="truncated"):
            import_weights(file, target)
    for data, message in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"<html>Not found</html>", "not a safetensors file"),
        (pickle.dumps(target), "pickle.*never opens"),
    ]:
        file.write_bytes(data)
        with pytest.raises(CheckpointError, match=message):
            import_weights(file, target)
    file.unlink()
    for place, message in (tmp_path, "holds no .safetensors"), (file, "snapshot_download"):
        with pytest.raises(CheckpointError, match=message):
            import_weights(place, target)
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", pickle.dumps(target))
    for place in tmp_path, tmp_path / "pytorch_model.bin":
        with pytest.raises(CheckpointError, match=r"pickle.*never opens"):
            import_weights(place, target)


def test_bad_arguments(stored):
    target = {"w": normal(2)}
    file = stored(target)
    for call, message in [
        (lambda: import_weights(target, file), "local path"),
        (lambda: import_weights(file, None), "no weights"),
        (lambda: import_weights(file, target, allow_missing=True), "'\\*' for all"),
        (lambda: import_weights(file, target, rename="w"), "must be a dict"),
        (lambda: jax.jit(lambda tree: import_weights(file, tree))(target), "outside of jax.jit"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
