import dataclasses
import types

import jax
import jax.numpy as jnp
import optax
import psutil
import pytest

from jaxckpt import MemoryConfig, make_train_step
from jaxckpt.cost.operations import lower
from jaxckpt.devices.free_memory import free_in_containers
from jaxckpt.devices.rates import CPU, hardware_of
from jaxckpt.ir.program import read


def described(kind, **more):
    platform = "tpu" if kind.startswith("TPU") else "gpu"
    return types.SimpleNamespace(platform=platform, device_kind=kind, **more)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Tesla T4", "T4"),
        ("NVIDIA L4", "L4"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("AMD Instinct MI300X", "MI300X"),
        ("TPU v5", "TPU v5"),
        ("TPU v5p", "TPU v5"),
        ("TPU v5e", "TPU v5 lite"),
        ("TPU v6e", "TPU v6 lite"),
        ("TPU7x", "TPU7x"),
    ],
)
def test_known_devices_have_their_own_rates(kind, name):
    hardware = hardware_of(described(kind))
    assert (hardware.name, hardware.notes(kind)) == (name, [])
    assert hardware.half == ("float16" if name == "T4" else "bfloat16")


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (described("NVIDIA GeForce RTX 4090", compute_capability="8.9"), "A100"),
        (described("NVIDIA GeForce RTX 2080", compute_capability="7.5"), "T4"),
        (described("TPU v4 lite"), "TPU v5 lite"),
    ],
)
def test_an_unknown_device_gets_a_note(device, name):
    (note,) = hardware_of(device).notes(device.device_kind)
    assert device.device_kind in note and f"estimated as on a {name}" in note


@pytest.mark.parametrize(
    ("kind", "one_way"),
    [("NVIDIA H200", 64e9), ("NVIDIA GH200 144G HBM3e", 450e9), ("NVIDIA GB200", 225e9)],
)
def test_the_link_to_the_host_is_near_its_makers_figure(kind, one_way):
    assert 0.6 * one_way < hardware_of(described(kind)).host_link < one_way


def matmul(x, precision):
    return jnp.matmul(x, x, precision=precision)


def convolution(x, precision):
    return jax.lax.conv(x[..., None], x[..., None], (1,), "VALID", precision)


def in_context(x, precision):
    with jax.default_matmul_precision(precision):
        return x @ x


# An H100's peak rates in TFLOP/s are 989 in 16 bits, 494 in TF32 and 67 in float32.
@pytest.mark.parametrize(
    ("kind", "fn", "dtype", "precision", "slowdown"),
    [
        ("NVIDIA H100", matmul, "float32", "high", 1),
        ("NVIDIA H100", matmul, "float32", "highest", 494 / 67),
        ("NVIDIA H100", matmul, "float32", ("default", "highest"), 494 / 67),
        ("NVIDIA H100", convolution, "float32", "highest", 494 / 67),
        ("NVIDIA H100", in_context, "float32", "float32", 494 / 67),
        ("NVIDIA H100", matmul, "bfloat16", "highest", 1),
        ("NVIDIA H100", matmul, "float32", jax.lax.DotAlgorithmPreset.DEFAULT, 1),
        ("NVIDIA H100", matmul, "float32", "BF16_BF16_F32", 494 / 989),
        ("NVIDIA H100", matmul, "float32", "BF16_BF16_F32_X6", 6 * 494 / 989),
        ("NVIDIA H100", in_context, "float32", "TF32_TF32_F32_X3", 3),
        ("NVIDIA H100", matmul, "bfloat16", "F32_F32_F32", 989 / 67),
        ("Tesla T4", matmul, "float32", "highest", 1),
        ("TPU v5e", matmul, "float32", "high", 3),
        ("TPU v5e", matmul, "float32", "highest", 6),
        ("TPU v5e", matmul, "bfloat16", "highest", 1),
        (
            "TPU v5e",
            matmul,
            "float32",
            jax.lax.DotAlgorithm(*["bfloat16"] * 2, "float32", 1, 1, 3),
            3,
        ),
    ],
)
def test_precision_is_estimated_at_its_own_rate(kind, fn, dtype, precision, slowdown):
    def seconds(precision):
        traced = jax.make_jaxpr(lambda x: fn(x, precision))(jax.ShapeDtypeStruct((64, 64), dtype))
        return sum(op.seconds for _, op in lower(read(traced), hardware_of(described(kind)))[0])

    assert seconds(precision) / seconds(None) == pytest.approx(slowdown, rel=0.03)


@pytest.mark.parametrize(
    ("listing", "files", "free"),
    [
        ("0::/", {"memory.max": "900", "memory.current": "500"}, [500]),
        ("0::/job/task", {"job/memory.max": "900", "job/memory.current": "200"}, [800]),
        ("0::/job", {"job/memory.max": "max"}, []),
        (
            "5:cpu,cpuacct:/a\n4:memory:/docker/a",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "600"},
            [450],
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, listing, files, free):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{listing}\n")
    for name, text in files.items():
        path = tmp_path / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        path.with_name("memory.stat").write_text("inactive_file 100\ntotal_inactive_file 150\n")
    assert list(free_in_containers(tmp_path)) == free


def test_auto_takes_what_is_free_and_not_all_there_is():
    problem = (lambda w, x, key: (w * x).sum(), optax.sgd(1.0), jnp.ones(()), jnp.ones(4))
    plan = make_train_step(*problem, memory=MemoryConfig("auto")).plan
    assert 0 < plan.max_memory_bytes < 0.95 * psutil.virtual_memory().total - 2**27
    assert "has free" in plan.notes[0] and jax.default_backend() == "cpu"


def test_a_narrow_convolution_costs_a_cpu_more_than_its_flops_say():
    def seconds(features, rows, hardware):
        def convolve(x, kernel):
            numbers = ("NHWC", "HWIO", "NHWC")
            return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers)

        shapes = (rows, 8, 8, features), (3, 3, features, features)
        traced = jax.make_jaxpr(convolve)(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
        return sum(op.seconds for _, op in lower(read(traced), hardware)[0])

    # Both have the same FLOPs.
    gpu = dataclasses.replace(CPU, platform="gpu")
    assert 2 < seconds(16, 1024, CPU) / seconds(128, 16, CPU) < 3.5
    assert seconds(16, 1024, gpu) == seconds(128, 16, gpu)
