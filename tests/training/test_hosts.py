"""Real processes on loopback, with two CPU devices each."""

import os
import pathlib
import re
import signal
import socket
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
pytestmark = pytest.mark.slow

WORKER = """
import sys, jax, optax, jaxckpt
address, index = sys.argv[2], int(sys.argv[4])
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from tests import zoo
from tests.training import sharded

tx = optax.sgd(0.1)
loss_fn, model, batch = sharded.setup("dp")
step = jaxckpt.make_train_step(loss_fn, tx, model, batch, microbatch_size=8)
zoo.assert_close(sharded.train(step, model, batch)[0].model, sharded.by_hand(tx)[0])
print(step.plan.notes[-1])
try:
    jaxckpt.make_train_step(loss_fn, tx, model, batch, microbatch_size=4 << index)
except jaxckpt.ConfigError as error:
    print("Options:", error)
try:
    jaxckpt.make_train_step(lambda *args: loss_fn(*args).value * (2 + index), tx, model, batch)
except jaxckpt.ConfigError as error:
    print("Constants:", error)
"""


# Each process's stopwatch is wrong in its own way, and the second allows more time.
TUNING = """
import hashlib, random, sys, time, jax, optax, jaxckpt
address, index = sys.argv[2], int(sys.argv[4])
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from tests import zoo
from tests.training import sharded

clock, errors = time.perf_counter, random.Random(index)
time.perf_counter = lambda: clock() + errors.uniform(0, 1e-3)
tx = optax.sgd(0.1)
loss_fn, model, batch = sharded.setup("dp")
step = jaxckpt.make_train_step(loss_fn, tx, model, batch, tune=8 + 100 * index)
zoo.assert_close(sharded.train(step, model, batch)[0].model, sharded.by_hand(tx)[0])
print("Plan", len(step.plan.timings), hashlib.sha256(step.plan.to_json().encode()).hexdigest())
"""

# The planner shards one row's tokens and the weights over both processes.
SPREAD = """
import sys, jax
address, index = sys.argv[2], int(sys.argv[4])
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from jax.experimental.multihost_utils import process_allgather
from tests.planning.test_layouts import *

jax.config.update("jax_disable_most_optimizations", True)
batches = [text(1, 16, seed) for seed in range(2)]
size = sum(x.nbytes for x in jax.tree.leaves(spread.weights(128)))
step = planned(int(1.6 * size), mesh_of())
found = process_allgather(trained(step, first_state(width=128), batches), tiled=True)
assert_close(found, on_one_device(batches, first_state(width=128)))
print(sorted(layout_of(step.plan)))
"""

# Each process has its own cache. The second one's is lost before the second start.
CACHING = """
import shutil, sys, tempfile, jax, numpy as np, jaxckpt
address, index = sys.argv[2], int(sys.argv[4])
jax.distributed.initialize(
    address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from jax.experimental.multihost_utils import process_allgather
from jaxckpt.planning import cache
from tests.planning.test_cache import W, X, jitted, step_of

mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
with tempfile.TemporaryDirectory() as folder:
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)  # Only plans are kept.
    for start in range(3):
        step = jitted(memory="150KiB", mesh=mesh)
        found = process_allgather(step(W, X)[0], tiled=True)
        np.testing.assert_allclose(found, step_of(jax)(W, X)[0], atol=1e-6)
        print("Cached:", cache.NOTE in step.plan.notes)
        if (start, index) == (0, 1):
            shutil.rmtree(cache.folder())
"""

# The example. Process 1 dies in its second save, before it syncs its shards.
DOOMED = """
import os, runpy, signal, sys

drafts = set()

def die(event, args):
    if event == "open" and "ocdbt.process_1/d/" in str(args[0]):
        drafts.add(str(args[0]).partition("ocdbt.process_1")[0])
        if len(drafts) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[-1] == "1":
    sys.addaudithook(die)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_together(commands, devices, *, one_dies=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        # With the cache, XLA's collectives between CPU processes often hang.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAXCKPT_PLAN_CACHE": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, *command]
            + (["--join", address, str(len(commands)), str(i)] if len(commands) > 1 else []),
            env=env | {"PYTHONHASHSEED": str(i)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for i, command in enumerate(commands)
    ]
    try:
        if one_dies:
            output = processes[-1].communicate(timeout=600)[0]
            assert processes[-1].returncode == -signal.SIGKILL, output
            return None
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()
    assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return outputs


def example(budget, *options):
    return [ROOT / "examples/fsdp.py", "--steps", "11", "--budget", budget, *options]


def losses(output):
    return [float(x) for x in re.findall(r"loss ([\d.]+)", output)]


@pytest.fixture(scope="module")
def alone():
    return run_together([example("5MiB")], devices=4)[0]


def test_two_processes_agree_on_one_plan_and_train_as_one_does(alone):
    # Left alone, the second would recompute nothing and the two would never meet again.
    pair = run_together([example("5MiB"), example("1GiB")], devices=2)
    assert len({re.search(r"Plan \w{12}", output)[0] for output in (*pair, alone)}) == 1
    assert all("the smallest applies to all" in output for output in pair)
    first, second, expected = map(losses, (*pair, alone))
    assert first == second == pytest.approx(expected, abs=1e-3)
    assert expected[-1] < expected[0] - 1


def test_a_job_loses_a_process_in_a_save_and_goes_on_with_fewer_devices(alone, tmp_path):
    command = example("5MiB", "--checkpoint-dir", tmp_path, "--every", "4")
    run_together([["-c", DOOMED, *command]] * 2, devices=2, one_dies=True)
    (output,) = run_together([[*command, "--budget", "1GiB"]], devices=2)
    assert "after step 4, on 2 devices" in output
    assert losses(output) == pytest.approx(losses(alone)[-1:], abs=1e-3)
    assert sorted(path.name for path in tmp_path.glob("step_*")) == ["step_4", "step_8"]


def test_replicas_span_processes_and_different_requests_are_refused_on_both():
    for output in run_together([["-c", WORKER]] * 2, devices=2):
        assert "across 'data' once a step" in output
        for cause in ("Options", "Constants"):
            assert re.search(f"{cause}: .* are planning different steps", output)


def test_the_planner_shards_tokens_and_weights_across_processes():
    for output in run_together([["-c", SPREAD]] * 2, devices=2):
        assert "['state', 'tokens', 'weights']" in output


def test_processes_whose_clocks_differ_tune_to_one_plan():
    outputs = run_together([["-c", TUNING]] * 2, devices=2)
    one, other = (re.search(r"Plan (\d+) (\w+)", output).groups() for output in outputs)
    assert one == other and int(one[0]) >= 1


def test_a_cached_plan_is_used_only_if_every_process_has_it():
    for output in run_together([["-c", CACHING]] * 2, 2):
        assert re.findall(r"Cached: (\w+)", output) == ["False", "False", "True"], output
