"""One `rename=` serves both ways, and gives the tensors that NumPy gives by hand."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxckpt import CheckpointError, ConfigError, export_weights, import_weights
from jaxckpt.cli import main
from tests.storage.support import assert_same, checkpointer, contents, names
from tests.storage.test_importing import INDEX, normal, spread

A, B, C = (normal(4, 6, 8, seed=seed) for seed in range(3))
CASES = {
    "the first rule wins": (
        {"a.0.b.scale": A, "a.scale": B, "other": C},
        {"a.*.*.scale": "x.*.y.*", "*.scale": "*.weight"},
        {"x.0.y.b": A, "a.weight": B, "other": C},
    ),
    "heads merged": (
        {"q": A, "o": B},
        {
            "q": ("q", "in heads dim -> (heads dim) in"),
            "o": ("o", "heads dim out -> out (heads dim)"),
        },
        {"q": A.reshape(4, 48).T, "o": B.reshape(24, 8).T},
    ),
    "rotary pairs": (
        {"q": A[0]},
        {"q": ("q", "in (heads=2 half pair=2) -> (heads pair half) in")},
        {"q": A[0].T[[0, 2, 1, 3, 4, 6, 5, 7]]},
    ),
    "unit axes and the rest": (
        {"w": A},
        {"w": ("w", "... c -> 1 c ...")},
        {"w": np.moveaxis(A, -1, 0)[None]},
    ),
    "paired choices": (
        {"l.07.query": A, "l.1.key": B},
        {"l.{i}.{query,key}": "h.{i}.{q,k}_proj"},
        {"h.07.q_proj": A, "h.1.k_proj": B},
    ),
    "stacked": (
        {"s.kernel": A, "s.bias": B},
        {"s.kernel": ("h.{layer}.weight", "in out -> out in"), "s.*": "h.{layer}.*"},
        {f"h.{i}.weight": A[i].T for i in range(4)} | {f"h.{i}.bias": B[i] for i in range(4)},
    ),
    "stacked on two inner axes": (
        {"w": A},
        {"w": ("h.{layer}.e.{expert}", "expert layer d -> d")},
        {f"h.{i}.e.{e}": A[e, i] for i in range(6) for e in range(4)},
    ),
    "stacked in the file": (
        {"h.0": A, "h.1": B},
        {"h.{layer}": ("w", "... -> layer=2 ...")},
        {"w": np.stack([A, B])},
    ),
    "stacked and fused": (
        {"qkv": np.concatenate([A, B, C], -1)},
        {"qkv": ("h.{layer}.{q,k,v}", "in (part out) -> out in")},
        {f"h.{i}.{n}": x[i].T for i in range(4) for n, x in zip("qkv", (A, B, C), strict=True)},
    ),
    "fused in the file, head by head": (
        {"a.q": A, "a.k": B, "a.other": A, "a.v": C},
        {"*.{q,k,v}": ("*.qkv", "in heads dim -> (heads part dim) in")},
        {"a.qkv": np.stack([A, B, C], 2).reshape(4, -1).T, "a.other": A},
    ),
    "a function": (
        {"a": A[0], "b": B},
        lambda name: ("A", "i o -> o i") if name == "a" else name.upper(),
        {"A": A[0].T, "B": B},
    ),
}


@pytest.mark.parametrize(("ours", "rename", "theirs"), CASES.values(), ids=CASES)
def test_both_ways(tmp_path, ours, rename, theirs):
    theirs = {name: np.ascontiguousarray(values) for name, values in theirs.items()}
    save_file(theirs, tmp_path / "theirs.safetensors")
    for spec in [(), ("x", "y"), (..., ("x", "y"))]:
        target = {
            name: spread(x.shape, *([None] * (x.ndim - 1) + [spec[1]] if ... in spec else spec))
            for name, x in ours.items()
        }
        found = import_weights(tmp_path / "theirs.safetensors", target, rename=rename)
        assert_same(jax.device_get(found), ours)
    listed = export_weights(found, tmp_path / "ours.safetensors", rename=rename)
    assert_same(load_file(tmp_path / "ours.safetensors"), theirs)
    assert listed == {name: ("float32", values.shape) for name, values in theirs.items()}
    export_weights(found, tmp_path / "shards", rename=rename, max_shard_size=500)
    assert_same(import_weights(tmp_path / "shards", jax.tree.map(np.zeros_like, theirs)), theirs)


def test_an_optional_prefix_and_a_weight_that_is_only_ours(tmp_path):
    rename, file = {"lora": None, "*": "[model.]*"}, tmp_path / "a.safetensors"
    assert list(export_weights({"w": A, "lora": B}, file, rename=rename)) == ["model.w"]
    for name in "model.w", "w":
        save_file({name: A}, file)
        assert_same(import_weights(file, {"w": C, "lora": B}, rename=rename), {"w": A, "lora": B})


def test_a_stack_of_another_depth_is_never_a_new_weight(tmp_path):
    save_file({f"h.{i}": A[i] for i in range(3)}, tmp_path / "a.safetensors")
    options = {"rename": {"s": "h.{layer}"}, "allow_missing": "*"}
    for depth, message in (4, "s, looked for as h.3"), (2, "Only in the file.*\n  h.2"):
        with pytest.raises(CheckpointError, match=message):
            import_weights(tmp_path, {"s": A[:depth]}, **options)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"a": ("a", (1, 0))}, "name and a layout"),
        ({"a": ""}, "name and a layout"),
        ({"a": "*.a"}, "as many \\*"),
        ({"{a,b}": "{x,y,z}"}, "as many choices"),
        ({"a": "{x,y}.{u,v}"}, "repeats a placeholder"),
        ({"a": ("a", "T")}, "one arrow"),
        ({"a": ("a", "i o -> o i")}, r"'a', of shape \(4, 6, 8\): it describes 2 axes"),
        ({"a": ("a", "i j k -> i j")}, "'k' must be either"),
        ({"a": ("a.{k}", "i j k -> i j k")}, "'k' must be either"),
        ({"a": ("a", "i i k -> i i k")}, "twice"),
        ({"a": ("a", "(i j) ... -> j i ...")}, "length of 'i' is unknown"),
        ({"a": ("a", "(i=3 j) ... -> j i ...")}, "length 4 cannot be"),
        ({"a": ("a", "(i ... -> i ...")}, "is no axis"),
        ({"*": "same"}, "'a' and 'b' would be 'same'"),
        ({"{a,b,c}": ("w", "... -> part ...")}, "fused from 3"),
        ({"*": None}, "nothing to export"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_before_writing(tmp_path, rename, message):
    with pytest.raises(ConfigError, match=message):
        export_weights({"a": A, "b": B}, tmp_path / "out", rename=rename)
    assert names(tmp_path) == []


def read_folder(folder):
    """Reads a folder as Transformers does, and checks that no other weights lie in it."""
    if (folder / "model.safetensors").exists():
        assert names(folder) == ["config.json", "model.safetensors"]
        return load_file(folder / "model.safetensors")
    index = json.loads((folder / INDEX).read_text())
    assert set(names(folder)) == {"config.json", INDEX, *index["weight_map"].values()}
    tensors = {name: load_file(folder / file)[name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())
    return tensors


def test_an_export_replaces_a_folders_weights_or_leaves_them(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for number, shards in enumerate([2, 2, 4, 1, 2]):
        tree = dict.fromkeys("abcd", A + number)
        options = {"max_shard_size": 4 * A.nbytes // shards, "overwrite": True}
        export_weights(tree, tmp_path, **options)
        assert_same(read_folder(tmp_path), tree)
        assert len(list(tmp_path.glob("*.safetensors"))) == shards
        before = contents(tmp_path)
        for place in tmp_path, tmp_path / "new":
            with pytest.raises(CheckpointError, match="'d' has values beyond"):
                export_weights(tree | {"d": A * 1e9}, place, dtype="float16", **options)
        with pytest.raises(ConfigError, match="exists"):
            export_weights(tree, tmp_path)
        assert contents(tmp_path) == before
    assert "model-00002-of-00002.safetensors" in names(tmp_path)
    with pytest.raises(ConfigError, match="Give a folder"):
        export_weights(tree, tmp_path / "one.safetensors", max_shard_size="1GB")
    with pytest.raises(ConfigError, match="abstract"):
        export_weights({"w": spread((2,))}, tmp_path / "one.safetensors")


def test_the_command_takes_rules_from_a_file(tmp_path):
    ours, rename, theirs = CASES["stacked"]
    with checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, {"model": ours, "data": b"not a weight"})
    (tmp_path / "out").mkdir()
    rules = tmp_path / "out/config.json"
    rules.write_text(json.dumps({f"model.{key}": value for key, value in rename.items()}))
    options = ["--rename", str(rules), "--max-shard-size", "1kB"]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *options]) == 0
    assert_same(read_folder(tmp_path / "out"), theirs)
