"""The planner with fused kernels: its trials, its notes, its stored plans, and meshes."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.rewrites.tiling.fused import vendors
from jaxckpt.rewrites.tiling.fused.cudnn import Cudnn
from tests import zoo
from tests.rewrites.tiling.fused.stand_ins import kernels, like_cudnn, without_blocks
from tests.rewrites.tiling.support import normal

LENGTH, HEADS, DEPTH = 512, 4, 8


@dataclasses.dataclass(frozen=True)
class Exact(Cudnn):
    """Takes float32, so that a test can be exact."""

    def refusal(self, problem):
        return super().refusal(problem._replace(dtype=np.dtype(jnp.bfloat16), bias=None))


def use(monkeypatch, attend=like_cudnn):
    found = {"cudnn": Exact(jax.devices()[0], attend)} if attend else {}
    monkeypatch.setattr(vendors, "kernels_for", lambda device: found)


def weights(key_heads=2):
    heads = {"q": HEADS, "k": key_heads, "v": key_heads}
    return {name: normal(i, 16, n, DEPTH) / 4 for i, (name, n) in enumerate(heads.items())}


def examples(rows=1):
    real = np.arange(LENGTH) >= 100 * np.arange(1, rows + 1)[:, None] % LENGTH
    return {"x": normal(4, rows, LENGTH, 16), "real": real}


def padded(w, batch, key=None, **options):
    with jax.named_scope("mixer"):
        qkv = (jnp.einsum("btd,dhe->bthe", batch["x"], w[name]) for name in "qkv")
        mask = batch["real"][:, None, None]
        mixed = jax.nn.dot_product_attention(*qkv, mask=mask, is_causal=True, **options)
    return jnp.mean(jnp.tanh(mixed + 1) ** 2)


def planned(loss_fn=padded, w=None, batch=None, budget="1GiB", tolerance=1e-4, **options):
    """Checks a step's gradient against the plain one on a single device, and returns the step."""
    w, batch = w or weights(), batch or examples()
    options |= {"memory": jaxckpt.MemoryConfig(budget), "return_gradients": True}
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(0.1), w, batch, **options)
    _, metrics = step(step.init(w, jax.random.key(0)), batch)
    expected = jax.jit(jax.grad(loss_fn))(*jax.device_get((w, batch)))
    zoo.assert_close(metrics["gradients"], expected, tolerance)
    return step


def methods(plan):
    return [region.method for region in plan.tiled]


@pytest.mark.slow
def test_the_planner_takes_a_kernel_that_passes_and_says_what_it_checks(monkeypatch):
    use(monkeypatch)
    without_blocks(monkeypatch)
    plan = planned().plan
    assert methods(plan) == ["attention by cuDNN"]
    assert any(re.search("in mixer checks each batch.*between tokens", x) for x in plan.notes)
    assert planned(plan=plan).plan.compiles == 1


@pytest.mark.slow
def test_a_stored_plan_follows_the_kernels_that_work(monkeypatch):
    use(monkeypatch, None)
    without = planned(budget="3MiB").plan.to_json()
    use(monkeypatch)
    with pytest.warns(UserWarning, match="without a fused attention kernel that works here"):
        plan = planned(plan=without).plan
    assert methods(plan) == ["attention by cuDNN"]
    use(monkeypatch, None)
    with pytest.warns(UserWarning, match="another device's kernel"):
        assert "cuDNN" not in str(planned(plan=plan.to_json()).plan)


@pytest.mark.slow
def test_a_kernel_that_lost_the_search_does_not_spoil_a_stored_plan(monkeypatch):
    def strided(w, batch, key=None):
        gaps = jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)
        return padded(w, batch, bias=jnp.where(gaps % 2, -1e30, gaps * w["q"][0, :, :1, None] / 99))

    use(monkeypatch)
    plan = planned(strided, budget="4MiB").plan
    assert any(re.search("needs .*MiB for a dense mask.* times as long", x) for x in plan.notes)
    assert zoo.decisions_of(plan)["tiles"][0]["declined"] == [0]
    assert planned(strided, budget="4MiB", plan=plan).plan.compiles == 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_tiles_of_rows_keep_their_kernel(precision, monkeypatch):
    use(monkeypatch)
    without_blocks(monkeypatch)
    tolerance = 3e-2 if precision else 1e-4
    plan = planned(batch=examples(8), budget="24MiB", precision=precision, tolerance=tolerance).plan
    assert plan.settings.gradient_accumulation > 1 and methods(plan) == ["attention by cuDNN"]


@pytest.mark.slow
def test_a_budget_below_a_kernels_needs_gets_blocks_or_tiles(monkeypatch):
    use(monkeypatch)  # Its stand-in holds all scores, which take 4 MiB.
    plan = planned(budget="1MiB").plan
    assert "cuDNN" not in methods(plan)[0]
    assert any("no room for its workspace" in note for note in plan.notes)


def unpadded(*args, **options):
    return like_cudnn(*args, **options | {"key_value_seq_lengths": None})


def with_a_wrong_gradient(q, k, *args, **options):
    return like_cudnn(q, (k + jax.lax.stop_gradient(k)) / 2, *args, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attend", "fault"),
    [
        (jax.nn.dot_product_attention, "failed"),  # A CPU has no cuDNN.
        (unpadded, "gave another result"),
        (with_a_wrong_gradient, "gave another result"),
    ],
)
def test_a_kernel_that_fails_its_trial_gives_way_and_the_plan_says_so(attend, fault, monkeypatch):
    use(monkeypatch, attend)
    plan = planned(budget="3MiB").plan
    assert "cuDNN" not in methods(plan)[0]
    assert any(re.search(f"In a trial, cuDNN {fault}.* times as long", x) for x in plan.notes)


@pytest.mark.slow
def test_jit_says_why_attention_that_fits_whole_is_not_fused(monkeypatch):
    monkeypatch.setattr(vendors, "kernels_for", lambda device: {"cudnn": kernels()["cudnn"]})
    step = jaxckpt.jit(jaxckpt.grad(padded), memory="1GiB")
    notes = step.plan_for(weights(), examples()).notes
    assert any('cuDNN takes half precision only, which precision="bfloat16"' in x for x in notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "key_heads", "kind"),
    [
        ((2, 2), 2, AxisType.Auto),
        ((2, 2), 2, AxisType.Explicit),
        ((2, 2), 1, AxisType.Auto),
        ((4, 1), 2, AxisType.Explicit),
        ((1, 4), 4, AxisType.Explicit),
        ((1, 1), 2, AxisType.Auto),
    ],
)
def test_on_a_mesh_each_device_runs_its_own_rows_and_heads(shape, key_heads, kind, monkeypatch):
    seen = set()

    def attend(q, *args, **options):
        seen.add((len(q), q.shape[2]))
        return like_cudnn(q, *args, **options)

    use(monkeypatch, attend)
    without_blocks(monkeypatch)
    devices = jax.devices()[: np.prod(shape)]
    mesh = jax.make_mesh(shape, ("data", "model"), (kind,) * 2, devices=devices)
    w = {
        name: jax.device_put(x, NamedSharding(mesh, P(None, "model" if x.shape[1] > 1 else None)))
        for name, x in weights(key_heads).items()
    }
    step = planned(w=w, batch=jax.device_put(examples(4), NamedSharding(mesh, P("data"))))
    assert methods(step.plan) == ["attention by cuDNN"]
    assert (4 // shape[0], HEADS // shape[1]) in seen
    assert "all-gather" not in step.compiled.as_text()


@pytest.mark.slow
def test_replicas_that_accumulate_apart_each_run_the_kernel(monkeypatch):
    def weighted(w, batch, key=None):
        return jaxckpt.Loss(padded(w, batch), len(batch["x"]))

    use(monkeypatch)
    without_blocks(monkeypatch)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    w = jax.device_put(weights(), NamedSharding(mesh, P()))
    batch = jax.device_put(examples(8), NamedSharding(mesh, P("data")))
    options = {"memory": jaxckpt.MemoryConfig("1GiB"), "return_gradients": True}
    step = jaxckpt.make_train_step(weighted, optax.sgd(1), w, batch, microbatch_size=4, **options)
    _, metrics = step(step.init(w, jax.random.key(0)), batch)
    zoo.assert_close(metrics["gradients"], jax.grad(padded)(weights(), examples(8)), 1e-4)
    assert methods(step.plan) == ["attention by cuDNN"]
