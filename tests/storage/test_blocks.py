"""Arrays larger than one block, and arrays in shards."""

import json
import math

import google_crc32c
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt.errors import CorruptCheckpointError
from jaxckpt.storage.format import blocks
from tests.storage.support import assert_same, checkpointer, data_file, flip, orbax_reads_fail, run


@pytest.mark.parametrize(
    ("shape", "shard"),
    [
        ((50257, 768), (50257, 768)),
        ((2 * 50021, 4096), (50021, 4096)),
        ((2 * 10_000_019,), (10_000_019,)),
        ((12, 4096, 14336), (12, 4096, 1792)),
        ((3, 2**24), (3, 2**23)),
        ((8, 8), (2, 4)),
    ],
)
def test_a_block_is_of_a_useful_size_and_within_one_shard(shape, shard):
    block = blocks.choose(shape, shard, 4)
    assert min(2**12, math.prod(shard)) <= math.prod(block) <= 2**24
    for whole, part, size in zip(shape, shard, block, strict=True):
        assert size <= part and (part == whole or part % size == 0)


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y"), ("y", "x"), (("x", "y"),)])
@pytest.mark.parametrize("compress", [True, False])
def test_each_block_has_the_checksum_that_the_format_describes(
    tmp_path, monkeypatch, spec, compress
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    values = np.random.default_rng(0).standard_normal((44, 10), np.float32)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    with checkpointer(tmp_path, compress=compress) as ckpt:
        ckpt.save(1, {"w": jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))})
        assert_same(ckpt.restore({"w": values}).state, {"w": values})
    with ocp.PyTreeCheckpointer() as plain:
        assert_same(plain.restore(tmp_path / "step_1"), {"w": values})
    node = json.loads((tmp_path / "step_1/jaxckpt.json").read_text())["state"]["nodes"][1]
    rows, columns = node["block"]
    expected = [
        google_crc32c.value(values[row : row + rows, column : column + columns].tobytes())
        for row in range(0, 44, rows)
        for column in range(0, 10, columns)
    ]
    assert len(expected) >= 4
    assert node["crc32c"] == "".join(f"{checksum:08x}" for checksum in expected)


@orbax_reads_fail
def test_a_flip_in_a_large_array_is_caught_when_only_a_part_is_read(tmp_path):
    state = {"model": np.random.default_rng(0).standard_normal((1001, 1100)), "opt_state": 1}
    with checkpointer(tmp_path, compress=False) as ckpt:
        ckpt.save(1, state)
        assert_same(ckpt.restore().state, state)
    flip(data_file(tmp_path / "step_1"))
    with pytest.raises(CorruptCheckpointError):
        ckpt.restore({"model": state["model"]})


@pytest.mark.slow
def test_host_memory_holds_one_copy_while_saving_and_none_while_restoring(tmp_path):
    code = """
    from benchmarks.checkpoint_memory import extra_bytes
    from benchmarks.checkpoint_speed import random_weights

    save_steps(folder, [0])
    state = random_weights(32, 16 * 10**6)
    with checkpointer(folder) as ckpt:
        print(extra_bytes(lambda: (ckpt.save(1, state), ckpt.wait()))[0] / 512e6)
        print(extra_bytes(lambda: ckpt.resume(state, donate=True))[0] / 512e6)
    """
    # Otherwise malloc keeps what was freed, and the resident set is no measure of what is in use.
    output, _ = run(code, tmp_path, MALLOC_MMAP_THRESHOLD_=str(2**20))
    saving, restoring = map(float, output.split())
    assert 0.9 < saving < 1.4 and restoring < 0.6
