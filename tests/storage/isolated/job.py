"""A `jax.distributed` job on loopback, and a state that is spread over it."""

import contextlib
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tests.storage.support import PRELUDE, assert_same, start

_ports = itertools.count(29500)


def join():
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_num_cpu_devices", int(os.environ["DEVICES"]))
    jax.distributed.initialize(
        os.environ["ADDRESS"],
        2,
        int(os.environ["RANK"]),
        coordinator_bind_address=os.environ["ADDRESS"],
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )
    return jax.process_index()


@contextlib.contextmanager
def two_processes(code, folder, devices=2):
    """Starts `code` twice, with `rank` and this module's names defined."""
    prelude = f"{PRELUDE}import pytest, jaxckpt\nfrom {__name__} import *\nrank = join()\n"
    settings = {"ADDRESS": f"127.0.0.1:{next(_ports)}", "DEVICES": str(devices)}
    with contextlib.ExitStack() as stack:
        children = []
        for rank in "01":
            child = stack.enter_context(start(code, folder, prelude=prelude, RANK=rank, **settings))
            stack.callback(child.kill)
            children.append(child)
        yield children


def finish(children, expect=0):
    """Returns the last line that each printed."""
    results = [child.communicate(timeout=240) for child in children]
    assert [child.returncode for child in children] == [expect] * 2, "\n".join(
        map(str.join, "  ", results)
    )
    return [output.rstrip().rpartition("\n")[2] for output, _ in results]


def spread(value, *spec):
    sharding = NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), PartitionSpec(*spec))
    return jax.jit(lambda: value, out_shardings=sharding)()


def spread_state(seed, spec=("x",)):
    rng = np.random.default_rng(seed)
    return {
        "w": spread(rng.standard_normal((96, 96), np.float32), *spec),
        "codes": spread(rng.integers(99, size=(12, 12), dtype=np.int8), *spec),
        "bias": spread(rng.standard_normal(96).astype(jnp.bfloat16)),
        "keys": spread(jax.random.split(jax.random.key(seed), 12), "x"),
        "weak": spread(float(seed)),
        "empty": spread(np.zeros((12, 0), np.float32), "x"),
        "local": jnp.full(2, seed),
        "step": seed,
    }


@jax.jit
def _descend(w):
    return w - 0.1 * jax.grad(lambda w: jnp.mean((w @ w.T) ** 2))(w)


def train(state):
    w = jax.device_put(_descend(state["w"]), state["w"].sharding)
    return state | {"w": w, "step": state["step"] + 1}


def assert_same_here(actual, expected):
    """Compares the shardings, and the shards that this process holds."""

    def here(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        shards = [shard.data for shard in leaf.addressable_shards if leaf.size]
        return str(jax.typeof(leaf)), jax.typeof(leaf).weak_type, leaf.sharding, shards

    assert_same(jax.tree.map(here, actual), jax.tree.map(here, expected))
