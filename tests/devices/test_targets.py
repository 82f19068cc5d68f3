"""Tests that need a compiler skip without the [tpu] or [cuda] extra."""

import importlib.util
import json
import os
import pathlib
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

from benchmarks.language_models import GPT2
from jaxckpt import (
    BudgetError,
    ConfigError,
    Loss,
    MemoryConfig,
    Uniform,
    make_train_step,
    recommend_settings,
    target_mesh,
)
from jaxckpt.devices.datasheets import GPUS
from tests import zoo
from tests.training import sharded

ROOT = pathlib.Path(__file__).parents[2]
GIB = 2**30
HAS = {
    "tpu": importlib.util.find_spec("libtpu") is not None,
    "cuda": importlib.util.find_spec("jax_cuda13_plugin") is not None,
}
tpu, cuda = pytest.mark.skipif(not HAS["tpu"], reason="needs the [tpu] extra"), pytest.mark.cuda


def each(*targets):
    marked = (pytest.param(t, marks=tpu if t.startswith("v") else cuda) for t in targets)
    return pytest.mark.parametrize("target", list(marked))


def mlp(rows=256, layers=2, width=128, hidden=512):
    """The arguments of `make_train_step`, with no array made."""
    shapes = ((layers, width, hidden), (layers, hidden, width), (rows, width))
    up, down, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return lambda w, x, key: Loss(zoo.scanned_mlp(w, x), len(x)), optax.sgd(0.1), (up, down), x


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("h1000", "Unknown target 'h1000'. Name one of a100-40gb, "),
        ("h100-0", "Unknown target"),
        ("", "Unknown target"),
        ("v5e-3", "no known slice. Choose from v5e-1, v5e-4, v5e-8"),
        ("absent.txtpb", "cannot be read"),
        (8, "target must be a name"),
    ],
)
def test_a_wrong_target_is_refused(target, message):
    with pytest.raises(ConfigError, match=message):
        make_train_step(*mlp(), target=target)


@pytest.mark.parametrize(("target", "extra"), [("v5e-8", "tpu"), ("h100", "cuda")])
def test_a_missing_compiler_gives_the_install_command(target, extra):
    if HAS[extra]:
        pytest.skip("the compiler is installed")
    with pytest.raises(ConfigError, match=rf'\[{extra}\] extra, or run: pip install "jax\['):
        recommend_settings(*mlp(), target=target)


@each("v5e", "h100")
def test_a_small_step_compiles_and_cannot_run(target):
    args = mlp()
    step = make_train_step(*args, target=target)
    share = 1 if jax.__version_info__ >= (0, 12, 1) else 0.75  # There a GPU's pool can grow.
    kind, usable = {"v5e": ("TPU v5 lite", 15.75), "h100": ("NVIDIA H100", 79.1 * share)}[target]
    assert step.plan.device.startswith(kind)
    assert step.plan.max_memory_bytes == pytest.approx(0.95 * usable * GIB, rel=0.001)
    assert step.plan.peak_bytes >= step.plan.breakdown["parameters"] == 2**20
    assert "5% of headroom" in step.plan.notes[0] and "Compile-only" in str(step.plan)
    for call in (lambda: step.init(args[2], sharded.KEY), lambda: step(None, args[3])):
        with pytest.raises(ConfigError, match="devices that are not attached"):
            call()
    with pytest.raises(ConfigError, match=f"but a device of {target} has"):
        make_train_step(*args, target=target, memory=MemoryConfig("1TiB"))


@pytest.mark.slow
@tpu
def test_long_attention_compiles_for_a_tpu_in_little_memory():
    def loss_fn(w, x, key):
        q, k, v = (jnp.einsum("btd,dhe->bthe", x, w[i].astype(x.dtype)) for i in range(3))
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).astype(float).mean()

    w = jax.ShapeDtypeStruct((3, 256, 4, 128), jnp.float32)
    x = jax.ShapeDtypeStruct((1, 32768, 256), jnp.bfloat16)
    memory = MemoryConfig("2GiB")  # The scores take 16.
    plan = make_train_step(loss_fn, optax.sgd(0.1), w, x, memory=memory, target="v5e").plan
    assert "by Splash" in plan.tiled[0].method


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [pytest.param("v5e", marks=tpu), pytest.param("h100", marks=cuda)]
)
@pytest.mark.parametrize("policy", ["dots_saveable", "dots_with_no_batch_dims_saveable"])
def test_at_a_baselines_peak_no_more_flops_are_recomputed(target, policy):
    model = GPT2(layers=3, vocabulary=2048)
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((8, 1024), jnp.int32))
    variables = jax.eval_shape(model.init, jax.random.key(0), batch)
    problem = lambda w, batch, key: model.apply(w, batch), optax.adamw(1e-3), variables, batch
    options = {"target": target, "microbatch_size": 8}
    baseline = make_train_step(*problem, strategy=Uniform(policy=policy), **options).plan
    ours = make_train_step(*problem, memory=MemoryConfig(baseline.peak_bytes), **options).plan
    assert (
        ours.recompute_flops <= baseline.recompute_flops and ours.extra_time <= baseline.extra_time
    )


DEVICES = {
    "a100-40gb": (1, "NVIDIA A100-SXM4-40GB"),
    "A100-80GB-4": (4, "NVIDIA A100-SXM4-80GB"),
    "h100-16": (16, "NVIDIA H100 80GB HBM3"),
    "h200": (1, "NVIDIA H200"),
    "l4-2": (2, "NVIDIA L4"),
    "v4-16": (8, "TPU v4"),
    "v5e": (1, "TPU v5 lite"),
    "v5e-256": (256, "TPU v5 lite"),
    "v5p-8": (4, "TPU v5"),
    "v6e-4": (4, "TPU v6 lite"),
}


@each(*DEVICES)
def test_each_name_gives_its_devices(target):
    mesh = target_mesh(target)
    assert (mesh.size, mesh.devices[0].device_kind) == DEVICES[target]


@pytest.mark.slow
@each("a100-40gb", "l4", "v6e-4", "v4-8")
def test_an_unsharded_step_is_data_parallel(target):
    step = make_train_step(*mlp(), target=target)
    assert step.plan.breakdown["batch"] == 256 * 128 * 4 // target_mesh(target).size


@pytest.mark.slow
@each("v5e-4", "h100-4")
@pytest.mark.parametrize("explicit", [False, True])
def test_lazy_gradients_on_a_targets_mesh(target, explicit):
    kind = AxisType.Explicit if explicit else AxisType.Auto
    mesh = target_mesh(target, axis_types=[kind])

    def moved(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, x.sharding.spec))

    model, batch = jax.tree.map(moved, sharded.setup("dp", explicit)[1:])
    loss_fn = sharded.loss_on("data", explicit, mesh)
    # The mesh alone names the target.
    step = make_train_step(loss_fn, optax.sgd(0.1), model, batch, microbatch_size=4)
    inside, outside = sharded.collectives(step.compiled)
    assert outside and not inside
    assert step.plan.mesh == {"data": 4} and "Compile-only" in str(step.plan)


@cuda
def test_a_mesh_of_other_devices_moves_to_the_target():
    _, model, batch = sharded.setup("fsdp")
    args = (sharded.loss_on(), optax.sgd(0.1), model, batch)
    plan = make_train_step(*args, target="l4-4").plan
    assert (plan.device, plan.mesh) == ("NVIDIA L4", {"data": 4})
    with pytest.raises(ConfigError, match="mesh of 4, and target='l4' has 1 device"):
        make_train_step(*args, target="l4")
    with pytest.raises(ConfigError, match="product must be the 4 of"):
        target_mesh("l4-4", (2, 4), ("data", "model"))
    with pytest.raises(ConfigError, match="The loss names devices"):
        make_train_step(sharded.setup("fsdp")[0], *args[1:], target="l4-4")


@cuda
def test_a_users_own_description_of_a_card(tmp_path):
    file = tmp_path / "card.txtpb"
    file.write_text(GPUS["l4"].description().replace("NVIDIA L4", "Our card"))
    assert make_train_step(*mlp(), target=file).plan.device == "Our card"
    file.write_text("not a description")
    with pytest.raises(ConfigError, match="GpuTargetConfigProto in text form"):
        make_train_step(*mlp(), target=file)


@pytest.mark.slow
@tpu
def test_the_compilers_out_of_memory_error_is_a_data_point():
    args = mlp(rows=2**20, layers=32)  # Each layer keeps some gigabytes.
    pinned = {"strategy": Uniform(policy="everything_saveable"), "microbatch_size": 2**20}
    with pytest.raises(BudgetError, match="Use devices with more than") as refusal:
        make_train_step(*args, target="v5e", **pinned)
    assert refusal.value.minimum_bytes > 64 * GIB
    assert make_train_step(*args, target="v5e").plan.peak_bytes < 15 * GIB


@pytest.mark.slow
@each("v5e", "h100")
def test_offloaded_activations_move_to_the_host(target):
    def plan(policy):
        options = {"strategy": Uniform(policy=policy), "microbatch_size": 2**15}
        return make_train_step(*mlp(rows=2**15, layers=16), target=target, **options).plan

    kept = plan("dots_with_no_batch_dims_saveable")
    moved = plan(jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"))
    assert kept.host_bytes == 0 and moved.host_bytes >= 16 * 2**15 * 512 * 2
    assert moved.peak_bytes < kept.peak_bytes - moved.host_bytes / 2
    assert moved.estimated_peak_bytes < kept.estimated_peak_bytes - moved.host_bytes / 2
    assert "Host memory:" in str(moved)


@pytest.mark.slow
@cuda
def test_settings_for_a_target():
    args = mlp(rows=2**16, layers=8)
    settings = recommend_settings(*args, "200MiB", target="h100")
    step = make_train_step(*args, settings=settings, target="h100")
    assert step.plan.peak_bytes <= 200 * 2**20 < step.plan.plain_peak_bytes


@pytest.mark.slow
@each("v5e-4", "h100-4")
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_planning_from_a_fresh_process_contacts_no_address(target, tmp_path):
    log, script = tmp_path / "calls", tmp_path / "small.py"
    script.write_text(
        "import jax, optax\n"
        "def build():\n"
        "    x = jax.numpy.ones((8, 8))\n"
        "    return lambda w, x, key: (x @ w).sum(), optax.sgd(0.1), x, x\n"
    )
    env = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"} | {"PYTHONPATH": str(ROOT)}
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg", "-o", log]
    command = [sys.executable, "-m", "jaxckpt", "plan", f"{script}:build", "--target", target]
    done = subprocess.run([*tracer, *command, "--json"], env=env, capture_output=True, text=True)
    assert json.loads(done.stdout)["mesh"] == {"data": 4}, done.stderr
    assert "Traceback" not in done.stderr
    assert "AF_INET" not in log.read_text()
