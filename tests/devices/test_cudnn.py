"""Tests compiling cuDNN's kernels for an absent GPU, and the machines on which that is done."""

import os
import pathlib
import re
import subprocess
import sys
import textwrap
import tomllib
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt import target_mesh
from jaxckpt.devices import cudnn
from jaxckpt.devices.datasheets import GPUS
from jaxckpt.devices.targets import compute_capability, find_target, with_cudnn_version

ROOT = pathlib.Path(__file__).parents[2]
usable = pytest.mark.skipif(bool(cudnn.why_not_deviceless()), reason=cudnn.why_not_deviceless())


def machine(monkeypatch, *, jax_version="0.12.1", version=(9, 23, 2), has_libcuda=True):
    package = types.SimpleNamespace(version=jax_version)
    plugin = types.SimpleNamespace(name="xla_cuda13", dist=package) if jax_version else None
    monkeypatch.setattr(cudnn, "cuda_plugin", lambda: plugin)
    monkeypatch.setattr(cudnn, "installed_version", lambda: version)
    monkeypatch.setattr(cudnn, "load_library", lambda: object() if has_libcuda else None)


def attention_hlo(target):
    sharding = NamedSharding(target_mesh(target), PartitionSpec())
    x = jax.ShapeDtypeStruct((1, 1024, 4, 64), jnp.bfloat16, sharding=sharding)

    def loss(q, k, v):
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        return y.astype(jnp.float32).sum()

    options = {"xla_gpu_autotune_level": 0} | cudnn.deviceless_options()
    return jax.jit(jax.grad(loss)).lower(x, x, x).compile(options).as_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"jax_version": None}, r"none is installed: .*\[cuda-deviceless\]"),
        ({"jax_version": "0.10.2"}, "0.10.2 is installed: .* on Python 3.12 or newer"),
        ({"version": None}, r"cuDNN is not installed: .*\[cuda-deviceless\]"),
        ({"version": (9, 29, 0)}, 'cuDNN 9.29.0 is not .*pip install "nvidia-cudnn-cu13>='),
        ({"version": (9, 5, 1)}, "cuDNN 9.5.1 is not"),
        ({"has_libcuda": False}, "libcuda.so.1 .* conda-forge cuda-compat.*LD_LIBRARY_PATH"),
    ],
)
def test_an_obstacle_says_what_to_install(monkeypatch, fault, message):
    machine(monkeypatch, **fault)
    assert re.search(message, cudnn.why_not_deviceless())
    assert cudnn.deviceless_options() == {}


def test_the_extra_installs_the_cudnn_that_the_obstacle_asks_for(monkeypatch):
    machine(monkeypatch, version=None)
    wanted = re.search(r'pip install "(.*)"', cudnn.why_not_deviceless())[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert wanted in [r.split(";")[0] for r in project["optional-dependencies"]["cuda-deviceless"]]
    pin = re.search(r"nvidia-cudnn-cu13==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text())
    machine(monkeypatch, version=(int(pin[1]), int(pin[2]), 0))
    assert cudnn.why_not_deviceless() == "" and cudnn.deviceless_options()


def test_a_description_gains_only_the_versions_that_it_lacks(monkeypatch):
    machine(monkeypatch, version=(9, 23, 1))
    text = with_cudnn_version('# gpu_device_info { dnn_version }\ngpu_device_info: { name: "#1" }')
    assert " ".join(text.split()) == (
        'gpu_device_info: { dnn_version: "9.23.1" name: "#1" } '
        "dnn_version_info { major: 9 minor: 23 patch: 1 }"
    )
    machine(monkeypatch, version=(9, 24, 0))
    assert with_cudnn_version(text) == text


@pytest.mark.cuda
@usable
@pytest.mark.parametrize("target", ["h100", "a100-80gb"])
def test_both_passes_compile_for_an_absent_card(target):
    calls = set(re.findall(r'custom_call_target="(__cudnn\$fmha\w+)"', attention_hlo(target)))
    assert calls == {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}


@pytest.mark.cuda
@usable
def test_a_users_description_needs_no_version(tmp_path):
    file = tmp_path / "card.txtpb"
    file.write_text(GPUS["h100"].description() + " dnn_version_info { major: 9 minor: 10 }")
    assert "__cudnn$fmha" in attention_hlo(file)


@pytest.mark.cuda
@usable
def test_a_card_of_another_kind_is_not_the_target(monkeypatch):
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda: [types.SimpleNamespace(device_kind="NVIDIA L4")])
    assert find_target("l4").attached
    target = find_target("h100")
    assert not target.attached and compute_capability(target.devices[0]) == (9, 0)


@pytest.mark.cuda
@pytest.mark.parametrize("left_over", [False, True])
def test_a_fresh_process_plans_quietly_beside_a_drivers_remains(left_over):
    if os.path.exists("/dev/nvidia0"):
        pytest.skip("this machine has a card")
    script = f"""
        import os
        exists = os.path.exists  # JAX looks for the file in the same way.
        os.path.exists = lambda path: {left_over} if path == "/dev/nvidiactl" else exists(path)

        import jax, optax, jaxckpt
        from jaxckpt.devices import cudnn
        cudnn.why_not_deviceless()
        x = jax.ShapeDtypeStruct((8, 8), "float32")
        loss_fn = lambda w, x, key: (x @ w).sum()
        print(jaxckpt.make_train_step(loss_fn, optax.sgd(0.1), x, x, target="h100").plan.device)
    """
    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("NVIDIA H100 80GB HBM3\n", "")


@pytest.mark.cuda
@pytest.mark.parametrize("name", GPUS)
def test_an_absent_card_has_its_compute_capability(name):
    assert compute_capability(find_target(name).devices[0]) == GPUS[name].capability


def test_other_devices_have_no_compute_capability():
    amd = types.SimpleNamespace(platform="gpu", compute_capability="gfx942")
    assert compute_capability(amd) is None and compute_capability(jax.devices("cpu")[0]) is None
