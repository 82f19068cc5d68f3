"""What "auto" takes of a card: beside the caller's arrays, the CUDA context and other processes."""

import ctypes
import gc
import shutil
import subprocess
import types

import jax
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt.devices import free_memory, placement
from jaxckpt.devices.cuda import CardMemory, card_memory
from jaxckpt.planning import budget
from jaxckpt.training.spec import specify
from jaxckpt.training.written_step import WrittenStep
from tests import zoo
from tests.devices.test_targets import cuda, mlp

MIB, GIB = 2**20, 2**30
AUTO, KEY = jaxckpt.MemoryConfig("auto"), jax.random.key(0)
VARIABLES = ("MEM_FRACTION", "PREALLOCATE", "ALLOCATOR")


def live_bytes():
    return sum(x.nbytes for x in jax.live_arrays())


class Card:
    """Stands in for a device of `size` bytes, of which each array that is made takes its share."""

    def __init__(self, monkeypatch, size):
        gc.collect()
        self.size, self._before = size, live_bytes()
        monkeypatch.setattr(placement, "free_bytes", lambda *_: size - self.used())

    def used(self):
        return live_bytes() - self._before

    def peak(self, step, *arguments):
        """What the card holds during a step: the step's peak, and all arrays but its arguments."""
        own = sum(x.nbytes for x in jax.tree.leaves(arguments))
        return self.used() - own + step.plan.peak_bytes


def loss_fn(weights, x, key):
    return jaxckpt.Loss(zoo.scoped_mlp(weights, x), weight=len(x))


def problem():
    """A model of 1 MiB, whose plain step takes several more."""
    return loss_fn, optax.adam(0.1), zoo.mlp_weights(4, 128, 256), zoo.normal(0, 512, 128)


@pytest.fixture(scope="module")
def peaks():
    """The plain step's peak, and the least."""
    with pytest.raises(jaxckpt.BudgetError) as refusal:
        jaxckpt.make_train_step(*problem(), memory=jaxckpt.MemoryConfig(1))
    return jaxckpt.make_train_step(*problem()).plan.peak_bytes, refusal.value.minimum_bytes


@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_step_fits_beside_the_model_that_init_copies(monkeypatch, peaks, is_abstract):
    card = Card(monkeypatch, int(1.06 * peaks[0]))
    *_, model, x = arguments = problem()
    if is_abstract:
        arguments = *arguments[:2], *jax.eval_shape(lambda *args: args, model, x)
        del model, x, _
    step = jaxckpt.make_train_step(*arguments, memory=AUTO)
    *_, model, x = problem() if is_abstract else arguments
    state, _ = step(step.init(model, KEY), x)
    assert card.peak(step, state, x) <= card.size


def test_a_model_on_the_host_takes_no_room(monkeypatch):
    Card(monkeypatch, 100 * MIB)
    arguments = *problem()[:2], *jax.tree.map(np.array, problem()[2:])
    plan = jaxckpt.make_train_step(*arguments, memory=AUTO).plan
    assert plan.max_memory_bytes == 95 * MIB


def test_a_step_that_fits_only_without_the_model_waits_for_it_to_go(monkeypatch, peaks):
    card = Card(monkeypatch, int(1.06 * peaks[1]))
    _, optimizer, model, x = problem()
    step = jaxckpt.make_train_step(loss_fn, optimizer, model, x, memory=AUTO)
    assert "donate=True" in step.plan.notes[0]
    again = jaxckpt.make_train_step(loss_fn, optimizer, model, x, memory=AUTO, plan=step.plan)
    assert again.plan.peak_bytes == step.plan.peak_bytes
    state = step.init(model, KEY)
    with pytest.raises(jaxckpt.ConfigError, match=r"drop yours, or call step\.init with donate"):
        step(state, x)
    del model
    state, _ = step(state, x)
    assert card.peak(step, state, x) <= card.size


@pytest.mark.parametrize(
    ("limit", "pool", "driver_free", "free"),
    [
        (80, 60, 19, 68),  # A growing pool, beside a context of 1.
        (80, 60, 4, 53),  # The same beside another process.
        (60, 60, 0, 50),  # A fixed pool has all its memory already.
        (60, 16, 63, 50),  # One that is not preallocated stops at its limit,
        (60, 16, 20, 25),  # or where the card is full.
        (60, None, 0, 50),  # CUDA's own allocator does not say what it has reserved.
        (160, 16, 0, 150),  # Unified memory.
    ],
)
def test_a_pool_grows_only_into_what_the_driver_has_free(
    monkeypatch, limit, pool, driver_free, free
):
    stats = {"bytes_limit": limit * GIB, "bytes_in_use": 10 * GIB}
    stats |= {"pool_bytes": pool * GIB} if pool else {}
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    device = types.SimpleNamespace(
        platform="gpu", client=client, local_hardware_id=3, memory_stats=lambda: stats
    )
    monkeypatch.setattr(
        free_memory, "card_memory", {3: CardMemory(driver_free * GIB, 80 * GIB)}.get
    )
    assert free_memory.free_bytes(device) == free * GIB


def test_without_a_driver_the_allocators_figures_stand():
    assert free_memory.free_in_pool({"bytes_limit": 100, "bytes_in_use": 30}) == 70
    assert free_memory.free_in_pool({}) is None


# The signatures are those of cuda.h. Only card 1 exists, and it answers only in its own context.
DRIVER = """
#include <stddef.h>
int retained, pushed;
static void *const context = (void *)0x7f0012345678;
int cuDeviceGet(int *device, int ordinal) { *device = 7; return ordinal != 1; }
int cuDevicePrimaryCtxRetain(void **c, int device) { *c = context; retained++; return device != 7; }
int cuDevicePrimaryCtxRelease_v2(int device) { retained -= device == 7; return 0; }
int cuCtxPushCurrent_v2(void *c) { pushed += c == context; return 0; }
int cuCtxPopCurrent_v2(void **c) { *c = context; pushed--; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *free = 19ull << 30; *total = 80ull << 30; return !pushed;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_driver_is_asked_in_the_cards_context_and_left_as_it_was(tmp_path, monkeypatch):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "driver.so", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    driver = ctypes.CDLL(tmp_path / "driver.so")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    assert (card_memory(0), card_memory(1)) == (None, (19 * GIB, 80 * GIB))
    assert [ctypes.c_int.in_dll(driver, name).value for name in ("retained", "pushed")] == [0, 0]


@cuda
@pytest.mark.parametrize(
    ("variables", "gib", "note"),
    [
        ({}, 21.9 - 1.5, "grows"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 21.9 * 0.75 * 0.95, "raise XLA_CLIENT_MEM"),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}, 21.9 * 0.75 * 0.95, "the 75% of"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, 21.9 * 0.5 * 0.95, "raise XLA_PYTHON_CLIENT"),
        ({"XLA_CLIENT_MEM_FRACTION": "1.0"}, 21.9 - 1.5, "the 100% of"),
    ],
)
def test_an_absent_card_gives_what_jax_would_take_of_it(monkeypatch, variables, gib, note):
    monkeypatch.setattr(budget, "POOL_GROWS", True)
    step = WrittenStep(specify(*mlp(), target="l4"))
    for name in ("XLA_CLIENT_MEM_FRACTION", *(f"XLA_PYTHON_CLIENT_{x}" for x in VARIABLES)):
        monkeypatch.setenv(name, variables.get(name, ""))
        if name not in variables:
            monkeypatch.delenv(name)
    (found,) = budget.resolve_limits(step, jaxckpt.MemoryConfig("auto")).budgets
    assert found.size == pytest.approx(gib * GIB, rel=0.001) and note in found.notes[0]
