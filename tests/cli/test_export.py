"""`jaxckpt export` and `export_weights`, read back by the safetensors library."""

import json
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
from flax import nnx, traverse_util

from jaxckpt import (
    CheckpointError,
    ConfigError,
    CorruptCheckpointError,
    export_weights,
    make_train_step,
)
from jaxckpt.cli import main
from tests.storage.support import (
    assert_same,
    checkpointer,
    data_file,
    flip,
    rewrite_manifest,
    run,
    state_at,
)


def load(path):
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def save(folder, state, **settings):
    with checkpointer(folder, **settings) as ckpt:
        ckpt.save(1, state)
    return folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/weights.safetensors"


def test_a_models_weights_by_their_own_names(tmp_path, out, capsys):
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
    weights = jax.device_get(nnx.to_pure_dict(nnx.state(model)))
    flat = {".".join(map(str, k)): v for k, v in traverse_util.flatten_dict(weights).items()}
    rest = {"opt_state": optax.adam(0.1).init(weights), "key": jax.random.key(0), "name": "a"}
    folder = save(tmp_path / "run", {"model": model, "epoch": 2} | rest)
    assert main(["export", str(folder / "step_1"), str(out), "--only", "model"]) == 0
    assert capsys.readouterr().out == f"Wrote 4 tensors of 24 elements to {out}\n"
    assert_same(load(out), flat)
    with safetensors.safe_open(out, "numpy") as file:
        assert file.metadata() == {"format": "pt", "step": "1"}
    (tmp_path / "plain").touch()
    assert out.stat().st_mode == (tmp_path / "plain").stat().st_mode

    assert main(["export", str(folder), str(out), "--overwrite", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["tensors"]
    assert listed["model.layers.0.kernel"] == {"dtype": "float32", "shape": [3, 4]}
    assert_same(load(out), {f"model.{name}": array for name, array in flat.items()})
    for only, names in [
        ("model/layers/1/", ["bias", "scale"]),
        ("model/layers/0/kernel", ["kernel"]),
        ("opt_state/0/mu/layers/1", ["bias", "scale"]),
    ]:
        assert sorted(export_weights(folder, out, only=only, overwrite=True)) == names


class Side(nnx.Module):
    def __init__(self, embed, rngs):
        self.embed, self.linear = embed, nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


class Holder(nnx.Module):
    def __init__(self, **parts):
        for name, part in parts.items():
            setattr(self, name, part)


def translator():
    """It shares a module, a variable and a list's item, and `head` has no weight of its own."""
    rngs = nnx.Rngs(0)
    embed = nnx.Embed(8, 4, rngs=rngs)
    encoder, decoder = Side(embed, rngs), Side(embed, rngs)
    encoder.linear.bias = decoder.linear.bias
    stack = nnx.List([nnx.Linear(4, 4, rngs=rngs)] * 11)
    return Holder(encoder=encoder, decoder=decoder, head=Holder(table=embed.embedding), stack=stack)


def weights_of(module):
    """NNX's own answer for a module that is taken out of its model."""
    flat = nnx.to_flat_state(nnx.state(module, nnx.Param))
    return {".".join(map(str, path)): np.asarray(variable[...]) for path, variable in flat}


def train_state(model, loss_fn):
    step = make_train_step(loss_fn, optax.sgd(0.1), model, jnp.ones((2, 4)))
    return step.init(model, jax.random.key(0))


@pytest.mark.parametrize("form", ["module", "TrainState"])
def test_a_part_has_the_weights_that_it_shares_and_no_random_streams(tmp_path, out, form):
    model = translator()
    state = {"model": model}
    if form == "TrainState":
        state = train_state(model, lambda model, x, key: model.encoder.linear(x).mean())
    folder = save(tmp_path / "run", state)
    parts = {
        "encoder": model.encoder,
        "decoder": model.decoder,
        "encoder/embed": model.encoder.embed,
        "head": model.head,
    } | {f"stack/{i}": layer for i, layer in enumerate(model.stack)}
    whole = {}
    for only, module in parts.items():
        export_weights(folder, out, only=f"model/{only}", overwrite=True)
        assert_same(load(out), weights_of(module))
        whole |= {f"{only.replace('/', '.')}.{k}": v for k, v in weights_of(module).items()}
    export_weights(folder, out, only="model", overwrite=True)
    assert_same(load(out), whole)


def test_modules_that_refer_to_each_other(tmp_path, out):
    first, second = (Holder(w=nnx.Param(jnp.full(2, i))) for i in (1.0, 2.0))
    first.other, second.other = second, first
    folder = save(tmp_path / "run", Holder(first=first, second=second))
    for only, module in ("first", first), ("second", second), ("second/other", first):
        export_weights(folder, out, only=only, overwrite=True)
        assert_same(load(out), weights_of(module))


def test_equinoxs_shared_layers(tmp_path, out):
    pair = [eqx.nn.Linear(4, 4, key=jax.random.key(i)) for i in (0, 1)]
    model = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
    state = train_state(model, lambda model, x, key: jax.vmap(model()[1])(x).mean())
    export_weights(save(tmp_path / "run", state), out, only="model/pytree/1")
    assert_same(load(out), jax.device_get({"weight": pair[0].weight, "bias": pair[1].bias}))


def test_a_tied_weight_in_the_base_is_reported(tmp_path, out):
    model = translator()
    base = {"model": {"decoder": {"embed": model.decoder.embed}}}
    folder = save(tmp_path / "run", {"model": model}, base=base)
    with pytest.warns(UserWarning, match="1 arrays of step 1"):
        names = export_weights(folder, out, only="model/encoder")
    assert sorted(names) == ["linear.bias", "linear.kernel"]


@pytest.mark.parametrize(
    "ties", [3, [3], [{"path": [], "stored": ["w"]}], [{"path": [["a"]], "stored": ["w"]}]]
)
def test_malformed_ties_are_damage(tmp_path, out, ties):
    folder = save(tmp_path / "run", {"w": np.ones(2)})
    rewrite_manifest(folder / "step_1", lambda document: document["state"].update(ties=ties))
    with pytest.raises(CorruptCheckpointError):
        export_weights(folder, out)


def test_random_streams_of_any_form_are_left_out_and_other_counters_stay(tmp_path, out):
    streams = {
        "stacked": {"key": jax.random.split(jax.random.key(0), 3), "count": np.zeros(3, "uint32")},
        "bare": {"key": np.zeros(2, "uint32"), "count": np.zeros((), "uint32")},
    }
    others = {"key": np.ones((3, 2)), "count": np.zeros(3, "uint32")}
    export_weights(save(tmp_path / "run", streams | {"memory": others}), out)
    assert_same(load(out), {f"memory.{name}": array for name, array in others.items()})


@pytest.mark.parametrize("options", [{}, {"dtype": "float8_e4m3fn"}])
def test_float8_is_written_exactly_with_a_warning_about_its_readers(tmp_path, out, options):
    values = np.array([0.5, -3, 448], jnp.float8_e4m3fn)
    folder = save(tmp_path / "run", {"w": values.astype(np.float32) if options else values})
    with pytest.warns(UserWarning, match="float8_e4m3fn.*cannot load for NumPy.*bfloat16"):
        export_weights(folder, out, **options)
    [(_, tensor)] = safetensors.deserialize(out.read_bytes())
    assert (tensor["dtype"], bytes(tensor["data"])) == ("F8_E4M3", values.tobytes())
    with pytest.raises(AttributeError):  # Once the library can read it, the warning should go.
        load(out)
    export_weights(folder, out, dtype="bfloat16", overwrite=True)
    assert load(out)["w"].tolist() == [0.5, -3, 448]


@pytest.mark.parametrize("dtype", [None, "bfloat16", jnp.float16, "float64"])
def test_a_dtype_converts_the_floating_point_arrays(tmp_path, out, dtype):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
    floats = {
        "sharded": jax.device_put(state_at(1)["w"].reshape(50, 40), sharding),
        "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "half": jnp.asarray([1.5, jnp.inf], jnp.bfloat16),
        "scalar": np.float32(0.1),
        "empty": jnp.zeros((0, 2)),
    }
    others = {"ids": np.array([2**40]), "mask": np.array([True, False])}
    export_weights(
        save(tmp_path / "run", {"a/~/b": floats | others}), out, only="a/~/b", dtype=dtype
    )
    assert_same(
        load(out), {k: np.asarray(np.asarray(v), dtype) for k, v in floats.items()} | others
    )


def test_from_orbaxs_checkpoint_and_from_a_fine_tune(tmp_path, out, capsys):
    with ocp.PyTreeCheckpointer() as plain:
        plain.save(tmp_path / "pretrained", state_at(1))
    export_weights(tmp_path / "pretrained", out)
    assert_same(load(out), jax.device_get(state_at(1)))
    folder = save(tmp_path / "run", state_at(1) | {"lora": np.ones(2)}, base=state_at(1))
    assert main(["export", str(folder), str(out), "--overwrite"]) == 0
    assert "2 arrays of step 1" in capsys.readouterr().err
    assert_same(load(out), {"lora": np.ones(2)})


@pytest.mark.parametrize(
    ("state", "options", "error", "message"),
    [
        ({"w": np.full(2, 1e6)}, {"dtype": "float16"}, CheckpointError, "'w' has values beyond"),
        ({"w": np.ones(2)}, {"dtype": "int8"}, ConfigError, "floating-point type"),
        ({"w": np.ones(2)}, {"dtype": "halfish"}, ConfigError, "floating-point type"),
        ({"w": np.ones(2)}, {"only": "model"}, ConfigError, "under 'model'.*holds: w"),
        ({"w": np.ones(2)}, {"overwrite": False}, ConfigError, "exists"),
        ({"w": np.ones(2, jnp.int4)}, {}, ConfigError, "'w' is int4"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, {}, ConfigError, "name is taken"),
        ({"__metadata__": np.ones(1)}, {}, ConfigError, "name is taken"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, out, state, options, error, message):
    out.write_text("mine")
    with pytest.raises(error, match=message):
        export_weights(save(tmp_path / "run", state), out, **{"overwrite": True} | options)
    assert (os.listdir(out.parent), out.read_text()) == ([out.name], "mine")


def test_bad_places_damage_and_links(tmp_path, out):
    folder = save(tmp_path / "run", state_at(1), compress=False)
    for file in (tmp_path / "no/file", "gs://bucket/file", ""):
        with pytest.raises(ConfigError, match=r"local path|folder that exists"):
            export_weights(folder, file)
    (tmp_path / "blob").write_text("mine")
    out.symlink_to(tmp_path / "blob")
    export_weights(folder, out, overwrite=True)
    assert (tmp_path / "blob").read_text() == "mine"
    flip(data_file(folder / "step_1"))
    with pytest.raises(CorruptCheckpointError):
        export_weights(folder, out, overwrite=True)
    assert_same(load(out), jax.device_get(state_at(1)))


@pytest.mark.slow
def test_a_full_disk_leaves_no_file(tmp_path, out):
    save(tmp_path / "run", state_at(1))
    code = """
    import resource
    from jaxckpt.cli import main

    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    sys.exit(main(["export", str(folder / "run"), str(folder / "out/w.safetensors")]))
    """
    assert "Cannot write" in run(code, tmp_path, expect=2)[1]
    assert os.listdir(out.parent) == []
