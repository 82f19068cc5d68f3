"""What the storage tests share."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import CheckpointConfig, Checkpointer

REPOSITORY = Path(__file__).parents[2]

# When one of Orbax's reads fails, the others still call back into the event loop that it closed.
orbax_reads_fail = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def checkpointer(folder, base=None, **settings):
    return Checkpointer(CheckpointConfig(folder, **settings), base=base)


def state_at(step, size=2000):
    """Incompressible, and large enough for Orbax to keep it in a data file."""
    values = np.random.default_rng(step).standard_normal(size, np.float32)
    return {"w": jnp.asarray(values), "n": jnp.int32(step)}


def save_steps(folder, steps, **settings):
    with checkpointer(folder, **settings) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step))


def assert_same(actual, expected):
    """Same structure, and leaves of the same type, dtype, shape, weakness and bytes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert type(a) is type(e), path
        if not hasattr(e, "dtype"):
            assert a == e, path
            continue
        assert (a.dtype, a.shape) == (e.dtype, e.shape), path
        if isinstance(e, jax.Array):
            assert jax.typeof(a).weak_type == jax.typeof(e).weak_type, path
            if jax.dtypes.issubdtype(e.dtype, jax.dtypes.prng_key):
                a, e = jax.random.key_data(a), jax.random.key_data(e)
        assert np.asarray(a).tobytes() == np.asarray(e).tobytes(), path


def abstract(tree):
    return jax.eval_shape(lambda: tree)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".jaxckpt-lock")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def data_file(step_dir):
    return max(step_dir.glob("**/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)


def flip(path, at=None, bit=0):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1 << bit
    path.write_bytes(data)


def rewrite_manifest(step_dir, change):
    """Edits a manifest and seals it again, by the rule in docs/reference/checkpoint-format.md."""
    path = step_dir / "jaxckpt.json"
    document = json.loads(path.read_bytes())
    change(document)
    document["crc32c"] = "00000000"
    blank = json.dumps(document, separators=(",", ":")).encode()
    path.write_bytes(blank.replace(b"00000000", b"%08x" % google_crc32c.value(blank), 1))


def needs(*command):
    """Skips the test unless this machine lets `command` run, and returns it as a prefix."""
    if not shutil.which(command[0]) or subprocess.run([*command, "true"]).returncode:
        pytest.skip(f"cannot run {' '.join(command)}")
    return command


PRELUDE = """
import os, signal, sys
from pathlib import Path
from tests.storage.support import *
folder = Path(sys.argv[1])
"""


def start(code, folder, *, prefix=(), prelude=PRELUDE, **environment):
    """Starts a Python child, in which `folder` and this module's names are defined."""
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", prelude + textwrap.dedent(code), str(folder)],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY), "JAX_PLATFORMS": "cpu"} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(code, folder, *, expect=0, **options):
    """Runs a child to its end, and returns its standard output and error."""
    with start(code, folder, **options) as child:
        try:
            output, errors = child.communicate(timeout=180)
        finally:
            child.kill()
    assert child.returncode == expect, errors
    return output, errors
