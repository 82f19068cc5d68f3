"""Offloading stays within XLA's pool of pinned memory, or says what to set."""

import types

import psutil
import pytest

import jaxckpt
from jaxckpt.devices.host_pool import LIMIT_VARIABLE, HostPool
from jaxckpt.devices.placement import Placement
from jaxckpt.planning.planner import candidates_for
from jaxckpt.problem.options import Options
from jaxckpt.training.spec import specify
from jaxckpt.training.written_step import WrittenStep
from tests import zoo
from tests.devices.test_targets import cuda
from tests.training.test_host import large, moments_in

GIB = 2**30
PREALLOCATE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"


@pytest.fixture(autouse=True)
def default_pool(monkeypatch):
    for name in (LIMIT_VARIABLE, PREALLOCATE):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def attached_gpu(monkeypatch):
    """Gives the CPU a GPU's pool of pinned memory, on a host with 100 GiB."""
    monkeypatch.setattr(Placement, "has_host_memory", True)
    monkeypatch.setattr(Placement, "host_pool", property(lambda _: HostPool.from_environment()))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=100 * GIB))


@pytest.mark.parametrize(
    ("variables", "gib"),
    [
        ({}, 64),
        ({LIMIT_VARIABLE: "200"}, 200),
        ({PREALLOCATE: "true"}, 16),
        ({LIMIT_VARIABLE: "x"}, 64),
    ],
)
def test_the_cap_is_xlas(monkeypatch, variables, gib):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert HostPool.from_environment().cap == gib * GIB


def test_buffers_take_whole_regions():
    # 17 GiB take a region of 32, and 31 more fit neither its rest nor what the cap leaves.
    buffers = [17 * GIB, 31 * GIB]
    assert not HostPool(64 * GIB).holds(buffers)
    assert HostPool(64 * GIB).setting_for(buffers) == f"{LIMIT_VARIABLE}=65"
    assert HostPool(64 * GIB, is_preallocated=True).holds(buffers)
    # These take regions of 4, 4, 8 and 16.
    assert HostPool(64 * GIB).room_after([3 * GIB] * 5) == (62 - 32) * GIB


@pytest.mark.usefixtures("attached_gpu")
@pytest.mark.parametrize(
    ("cap", "gib", "cause"), [("64", 62, LIMIT_VARIABLE), ("900", 100, "host has")]
)
def test_the_limit_is_lowered_to_what_can_be_pinned(monkeypatch, cap, gib, cause):
    monkeypatch.setenv(LIMIT_VARIABLE, cap)
    memory = jaxckpt.MemoryConfig("1GiB", max_host_bytes="200GiB")
    loss_fn, _, w, x = problem = large(1, 8)
    own = jaxckpt.jit(jaxckpt.grad(lambda w, x: loss_fn(w, x, None).value), memory=memory)
    for plan in (jaxckpt.make_train_step(*problem, memory=memory).plan, own.plan_for(w, x)):
        assert any(cause in note and f"{gib}.0 GiB" in note for note in plan.notes)


@pytest.mark.usefixtures("attached_gpu")
def test_no_candidate_offloads_more_than_the_regions_hold():
    # Each of the four moments takes 17 GiB. Three are within the limit, but the regions hold two.
    spec = specify(*large(17 * 256, 8))
    options = Options(strategy=jaxckpt.Uniform(), host_bytes=62 * GIB)
    candidates = candidates_for(WrittenStep(spec), options).of_size(1)
    assert 34 * GIB <= max(c.host_bytes for c in candidates) < 51 * GIB


def with_moments_on_the_host(problem, **options):
    plan = jaxckpt.make_train_step(*problem, **options).plan
    moments = moments_in(problem[1], problem[2], lambda x: x.ndim == 3)
    offload = {"activations": 0, "state": moments}
    return zoo.with_decisions(plan, {"max_host_bytes": 200 * GIB}, offload=offload)


@cuda
def test_a_plan_for_an_absent_card_names_the_setting_that_it_needs(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    problem = large(128, 8)  # Each of the four moments takes half a GiB.
    stored = with_moments_on_the_host(problem, target="h100")
    plan = jaxckpt.make_train_step(*problem, plan=stored, target="h100").plan
    assert plan.host_bytes == 2 * GIB and any(f"{LIMIT_VARIABLE}=3 " in x for x in plan.notes)


@pytest.mark.usefixtures("attached_gpu")
def test_a_stored_plan_that_the_pool_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    problem = large(128, 8)
    stored = with_moments_on_the_host(problem)
    with pytest.raises(jaxckpt.ConfigError, match=f"Set {LIMIT_VARIABLE}=3 or more"):
        jaxckpt.make_train_step(*problem, plan=stored)
