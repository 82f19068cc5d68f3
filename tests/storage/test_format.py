"""Format version 1, as docs/reference/checkpoint-format.md gives it. It may never change."""

import hashlib
import json
import os
from pathlib import Path

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage.format import manifest
from tests.storage.support import (
    assert_same,
    checkpointer,
    contents,
    data_file,
    files,
    flip,
    rewrite_manifest,
    run,
    save_steps,
    state_at,
)

# Saved once by `save_version_1`, and never again: it stands for the checkpoints that users hold.
FIXTURE = Path(__file__).parent / "version_1"
METRICS = {"loss": 0.25, "tokens": 1024, "worst": float("inf")}
EXTRA = {"epoch": 2, "shards": ["a", None]}


def version_1_state():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    in_blocks = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x", "y"))
    return {
        "model": {
            "kernel": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
            "codes": jnp.asarray(np.array([1, 15], jnp.uint4)),
            "table": jax.device_put(np.arange(8, dtype=np.int16).reshape(2, 4), in_blocks),
            "scale": jnp.asarray(0.5),
        },
        "key": jax.random.wrap_key_data(np.array([1, 2], np.uint32), impl="threefry2x32"),
        "opt_state": [jnp.ones(2)],
        "misc": ([np.arange(2.0), np.int16(3), 4], {5: "five"}, None, jnp.zeros((0, 2)), 2**70),
    }


def version_1_gradients():
    return {"a.b": np.ones(1, np.float32), "a": {"b": np.zeros(1, np.float32)}}


def save_version_1(folder):
    with checkpointer(folder, save_gradients=True, save_optimizer_state=False) as ckpt:
        gradients = version_1_gradients()
        ckpt.save(7, version_1_state(), gradients=gradients, metrics=METRICS, extra=EXTRA)


def test_a_version_1_checkpoint_still_loads():
    restored = checkpointer(FIXTURE).restore()
    assert (restored.step, restored.metrics, restored.extra) == (7, METRICS, EXTRA)
    assert_same(restored.state, version_1_state() | {"opt_state": None})
    assert_same(restored.gradients, version_1_gradients())


def test_what_is_written_today_is_version_1(tmp_path):
    save_version_1(tmp_path)
    new, old = (json.loads((f / "step_7/jaxckpt.json").read_text()) for f in (tmp_path, FIXTURE))
    varying = dict.fromkeys(["crc32c", "time", "files"])
    assert new | varying == old | varying
    on_disk = {
        str(path.relative_to(tmp_path / "step_7")): path.read_bytes()
        for path in files(tmp_path / "step_7")
        if path.name != "jaxckpt.json"
    }
    for name in ("manifest.ocdbt", "default/manifest.ocdbt", "gradients/manifest.ocdbt"):
        assert new["files"][name].pop("sha256") == hashlib.sha256(on_disk[name]).hexdigest()
    assert new["files"] == {
        name: {"size": len(data), "crc32c": f"{google_crc32c.value(data):08x}"}
        for name, data in on_disk.items()
    }


@pytest.mark.parametrize("base", [None, np.ones(1)], ids=["version 1", "version 2"])
def test_every_flipped_bit_of_a_manifest_counts_as_damage(tmp_path, base):
    with checkpointer(tmp_path, base=base) as ckpt:
        ckpt.save(1, base)
    path = tmp_path / "step_1/jaxckpt.json"
    original = path.read_bytes()
    for at, bit in np.ndindex(len(original), 8):
        with path.open("r+b") as file:
            file.write(original[:at] + bytes([original[at] ^ 1 << bit]) + original[at + 1 :])
        with pytest.raises(manifest.Damage):
            manifest.decode(path.read_bytes(), "step_1")


def test_a_newer_version_is_refused_and_never_moved(tmp_path):
    save_steps(tmp_path, [1, 2])
    (tmp_path / "step_2/jaxckpt.json").write_text('{"format": "jaxckpt", "version": 4}')
    newer = contents(tmp_path / "step_2")
    with checkpointer(tmp_path, max_checkpoints=1) as ckpt:
        for call in (ckpt.restore, ckpt.verify, lambda: ckpt.resume({}), lambda: ckpt.save(2, {})):
            with pytest.raises(CheckpointError, match=r"version 4.*Upgrade jaxckpt") as error:
                call()
            assert not isinstance(error.value, CorruptCheckpointError)
        ckpt.save(3, {})
        assert ckpt.steps() == [2, 3]
    assert contents(tmp_path / "step_2") == newer


def test_unknown_fields_are_ignored_and_file_checksums_alone_suffice(tmp_path):
    def change(document):
        document["added_later"] = 1
        for node in document["state"]["nodes"]:
            node.pop("crc32c", None)
            node["added_later"] = 1

    save_steps(tmp_path, [1])
    rewrite_manifest(tmp_path / "step_1", change)
    part = {"w": state_at(1)["w"]}
    assert_same(checkpointer(tmp_path).restore(part).state, part)
    flip(data_file(tmp_path / "step_1"))
    with pytest.raises(CorruptCheckpointError):
        checkpointer(tmp_path).restore(part)


def add_file(name):
    return lambda document: document["files"].update({name: {"size": 0, "crc32c": "00000000"}})


def edit_leaf(**fields):
    return lambda document: document["state"]["nodes"][-1].update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_file("../outside"), "points outside"),
        (add_file("/outside"), "points outside"),
        (add_file("d/../../outside"), "points outside"),
        (add_file("pipe"), "not a regular file"),
        (lambda document: document.update(extra=json.loads("[" * 66 + "]" * 66)), "limit of 64"),
        (lambda document: document.update(files=[]), "bad 'files'"),
        (lambda document: document.update(metrics={"loss": []}), "bad metric"),
        (lambda document: document["state"].update(nodes=[]), "without a root"),
        (edit_leaf(path=["a"] * 65), "limit of 64"),
        (edit_leaf(path=["no", "parent"]), "misplaced"),
        (edit_leaf(path=["n"]), "misplaced"),
        (edit_leaf(kind="pickle"), "unknown kind"),
        (edit_leaf(shape=[-1]), "bad 'shape'"),
        (edit_leaf(block=[0]), "bad 'block'"),
        (edit_leaf(block=[1000]), "bad 'crc32c'"),
        (edit_leaf(crc32c="12345678"), "not the array that was saved"),
        (edit_leaf(shape=[10**12]), "not the array that was saved"),
        (edit_leaf(dtype="int32"), "not the array that was saved"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, change, message):
    save_steps(tmp_path, [1])
    (tmp_path / "outside").touch()
    os.mkfifo(tmp_path / "step_1/pipe")
    rewrite_manifest(tmp_path / "step_1", change)
    with pytest.raises(CorruptCheckpointError, match=message):
        checkpointer(tmp_path).restore()


def test_an_oversized_or_bottomless_manifest_is_refused(tmp_path):
    path = tmp_path / "step_1/jaxckpt.json"
    path.parent.mkdir()
    path.write_text("[" * 10**6)
    with pytest.raises(CorruptCheckpointError, match="limit of 64"):
        checkpointer(tmp_path).restore()
    os.truncate(path, 64 * 2**20 + 1)
    with pytest.raises(CorruptCheckpointError, match="larger than the limit"):
        checkpointer(tmp_path).restore()


def test_a_manifest_too_large_to_read_is_not_committed(tmp_path):
    with checkpointer(tmp_path, async_save=False) as ckpt:
        with pytest.raises(CheckpointError, match=r"step 1 .*the limit is"):
            ckpt.save(1, {"text": "x" * 64 * 2**20})
        assert ckpt.steps() == []


def test_listing_and_verifying_need_neither_jax_nor_orbax():
    code = """
    import sys
    from jaxckpt import CheckpointConfig
    from jaxckpt.storage.steps import folder
    from jaxckpt.storage.stores import opening as store
    root = store.open_store(sys.argv[1])
    print(folder.verify(root, folder.whole_steps(root)), folder.check(root, 7).metrics["loss"])
    print(sorted({"jax", "orbax", "flax", "numpy"} & set(sys.modules)))
    """
    assert run(code, FIXTURE, prelude="")[0] == "{7: None} 0.25\n[]\n"
