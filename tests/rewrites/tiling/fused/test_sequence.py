"""Attention across a sequence that is sharded over four devices, against one device's result."""

import dataclasses
import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.devices import cudnn
from jaxckpt.devices.collectives import sent_bytes
from jaxckpt.devices.rates import CPU
from jaxckpt.ir import params
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.sharding import resharded_bytes, with_shardings
from jaxckpt.rewrites.tiling import blocks
from jaxckpt.rewrites.tiling.fused import seen
from jaxckpt.rewrites.tiling.fused.cudnn import Cudnn
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention
from jaxckpt.rewrites.tiling.fused.ways import Gathered, Regrouped, Traded
from jaxckpt.rewrites.tiling.sites import TileChoice
from jaxckpt.rewrites.tiling.stripes import Gathering
from jaxckpt.transforms.tiles.described import described
from tests import zoo
from tests.rewrites.tiling.fused.stand_ins import (
    kernels,
    like_cudnn,
    needs_tokamax,
    without_blocks,
    without_kernel,
)
from tests.rewrites.tiling.support import Case, normal

L, D, BOTH = 128, 8, ("a", "b")


def data_of(rows, length):
    places, row = np.arange(length), np.arange(rows)[:, None]
    return {
        "left": places >= 29 * (row + 1) % length,
        "gaps": (places + row) % 7 != 3,
        "documents": (places + 3) // (length // 3 + row) + (places > 5) + (places > 6),
    }


def of_jax(**options):
    def attend(w, q, k, v, data):
        given = {name: x(w, data) if callable(x) else x for name, x in options.items()}
        return jax.nn.dot_product_attention(q, k, v, **given)

    return attend


def padded(name):
    return lambda w, data: data[name][:, None, None]


def packed(w, data):
    return data["documents"][:, None, :, None] == data["documents"][:, None, None]


def learned(w, data):
    places = jnp.arange(data["left"].shape[1])
    return (w[:, None, None] * jnp.abs(places[:, None] - places) / 64)[None]


def with_dropout(w, q, k, v, data):
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(1), "broadcast_dropout": False}
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(data["left"]), **options)


def heads_first(w, q, k, v, data):
    """Repeats the keys and widens the scores by hand, as ports from PyTorch do."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = q.astype(np.float32) @ k.astype(np.float32).swapaxes(2, 3) / 3
    scores = jnp.where(jnp.tri(q.shape[2], dtype=bool), scores, -jnp.inf)
    return (jax.nn.softmax(scores).astype(v.dtype) @ v).swapaxes(1, 2)


FORMS = {
    "unmasked": of_jax(),
    "causal": of_jax(is_causal=True),
    "window": of_jax(is_causal=True, local_window_size=(21, 0)),
    "short window": of_jax(is_causal=True, local_window_size=(2, 0)),
    "two-sided window": of_jax(local_window_size=(9, 14)),
    "left padding": of_jax(is_causal=True, mask=padded("left"), local_window_size=(41, 0)),
    "gaps": of_jax(is_causal=True, mask=padded("gaps")),
    "packed": of_jax(is_causal=True, mask=packed),
    "bias": of_jax(bias=learned),
    "dropout": with_dropout,
    "heads first": heads_first,
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes of an attention, and the mesh axes of its rows, queries, keys and heads."""

    heads: int = 4
    key_heads: int = 4
    rows: int = 1
    queries: int = L
    keys: int = L
    axes: tuple = (None, BOTH, BOTH, None)
    dtype: type = np.float32


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), BOTH, (AxisType.Auto,) * 2)):
        yield mesh


def loss_of(name, shape):
    def loss(w, qkv, data):
        q, k, v = (x[:, :n] for x, n in zip(qkv, (shape.queries, *[shape.keys] * 2), strict=True))
        result = FORMS[name](w, q, k, v, {name: x[:, : shape.keys] for name, x in data.items()})
        return jnp.sum(jnp.sin(result.astype(np.float32) + 1)), result

    return loss


def arrays_of(shape):
    """Each length is a multiple of the devices here, and is cut to `shape` within the loss."""
    queries, keys = (-(-n // 4) * 4 for n in (shape.queries, shape.keys))
    sizes = (queries, shape.heads), *[(keys, shape.key_heads)] * 2
    qkv = [normal(i, shape.rows, *size, D, dtype=shape.dtype) for i, size in enumerate(sizes)]
    return jax.device_get((normal(3, shape.heads), qkv, data_of(shape.rows, keys)))


def sharded_case(name, shape, **options):
    (rows, queries, keys, heads), (w, (q, k, v), data) = shape.axes, arrays_of(shape)
    of_keys = P(rows, keys, heads if shape.key_heads > 1 else None)
    qkv = jax.device_put([q, k, v], [P(rows, queries, heads), of_keys, of_keys])
    data = jax.device_put(data, P(rows, keys))
    options = {"kernels": kernels(), "leading": jax.tree.leaves(shape.axes[:3])} | options
    return Case(loss_of(name, shape), w, qkv, data, **options)


def sizes_for(form):
    return (40, 48) if form == "blocks" else ()


def words(case, form):
    """Returns what the plan's report would say of the attention."""
    (site,) = (site for site in case.sites if any(x.form == form for x in site.methods))
    method = next(method for method in site.methods if method.form == form)
    return described(site, TileChoice(0, form, method.dim, sizes_for(form))).method


def on_one_device(name, shape, fn=lambda gradient, *arrays: gradient(*arrays)):
    with jax.set_mesh(None):
        gradient = jax.grad(loss_of(name, shape), (0, 1), has_aux=True)
        return jax.device_get(jax.tree.leaves(jax.jit(partial(fn, gradient))(*arrays_of(shape))))


def checked(name, form, shape):
    """Compares the result and the gradients with one device's, and returns the compiled step."""
    case = sharded_case(name, shape)
    args = case.arrays[: case.count], case.arrays[case.count :]
    compiled = jax.jit(case.gradient(case.tiled(form, *sizes_for(form)))).lower(*args).compile()
    grads, (_, result) = jax.device_get(compiled(*args))
    zoo.assert_close([*grads, result], on_one_device(name, shape), 2e-5)
    return compiled


def only(monkeypatch, kind):
    """Leaves the kernels and the blocks one kind of way across the sequence."""
    every = StandardAttention._ways_across

    def of_kind(self, plain):
        found = [way for way in every(self, plain) if isinstance(way, kind)]
        assert found or not self.attention.sequence
        return found

    monkeypatch.setattr(StandardAttention, "_ways_across", of_kind)
    if kind is Gathered:
        monkeypatch.setattr(blocks, "trades_of", lambda attention: [])
    else:
        monkeypatch.setattr(Gathering, "traffic", np.inf)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "form"), [("causal", "cudnn"), ("causal", "blocks"), ("heads first", "cudnn")]
)
def test_a_trade_sends_each_array_and_its_gradient_once(name, form):
    sent = sent_bytes(checked(name, form, Shape(16, 4)))
    own = L // 4 * (16 + 4 + 4 + 16) * D * 4
    assert sent.pop("all-to-all") == 2 * own * 3 // 4
    assert sum(sent.values()) < 64  # The loss is summed.


@pytest.mark.slow
def test_operands_that_were_only_widened_travel_narrow():
    case = sharded_case("heads first", Shape(16, 4, dtype=jnp.bfloat16))
    program = with_shardings(case.both_passes(case.tiled("cudnn")), {})
    moved = [node.outputs[0] for node in program.nodes if resharded_bytes(node, program)]
    assert [program.avals[v].dtype for v in moved] == [jnp.bfloat16] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "form", "shape"),
    [
        (Traded, "dropout", "blocks", Shape()),
        (Traded, "unmasked", "cudnn", Shape(1, 1, rows=4)),
        pytest.param(Traded, "packed", "tokamax", Shape(4, 1, 1, 127, 127), marks=needs_tokamax),
        (Traded, "causal", "cudnn", Shape(8, 4, axes=(None, "b", "b", "a"))),
        (Traded, "unmasked", "blocks", Shape(queries=96, axes=(None, None, BOTH, None))),
        (Regrouped, "two-sided window", "cudnn", Shape(6, 2)),
        (Regrouped, "bias", "cudnn", Shape(3, 3, queries=127, keys=127)),
        (Regrouped, "causal", "cudnn", Shape(6, 1, axes=(None, "a", "a", "b"))),
        (Gathered, "short window", "cudnn", Shape(2, 1, queries=132, keys=132)),
        (Gathered, "left padding", "cudnn", Shape(2, 2, rows=2, axes=("a", "b", "b", None))),
        (Gathered, "packed", "cudnn", Shape(6, 2, axes=(None, "b", "b", "a"))),
        pytest.param(Gathered, "packed", "tokamax", Shape(2, 1), marks=needs_tokamax),
        (Gathered, "bias", "cudnn", Shape(2, 1)),
        (Gathered, "unmasked", "cudnn", Shape(queries=96, axes=(None, BOTH, None, None))),
        (Gathered, "dropout", "blocks", Shape(3, 3, queries=127, keys=127)),
        (Gathered, "packed", "blocks", Shape(2, 1, rows=2, axes=("a", "b", "b", None))),
    ],
)
def test_each_way_gives_one_devices_result(kind, name, form, shape, monkeypatch):
    only(monkeypatch, kind)
    without_blocks(monkeypatch)
    checked(name, form, shape)


@pytest.mark.slow
def test_a_batch_that_the_kernel_cannot_take_runs_in_blocks(monkeypatch):
    only(monkeypatch, Regrouped)
    without_kernel(monkeypatch)
    checked("gaps", "cudnn", Shape(4, 2))


@pytest.mark.slow
def test_stripes_in_half_precision_err_about_as_plain_attention_does(monkeypatch):
    only(monkeypatch, Gathered)
    half = Shape(2, 1, dtype=jnp.bfloat16)
    case = sharded_case("window", half)
    grads, (_, result) = jax.device_get(case.results(case.tiled("cudnn")))

    def widened(gradient, w, qkv, data):
        return gradient(w, [x.astype(np.float32) for x in qkv], data)

    others = on_one_device("window", half), on_one_device("window", half, widened)
    for arrays in zip([*grads, result], *others, strict=True):
        ours, plain, true = (np.asarray(x, np.float64) for x in arrays)
        assert np.linalg.norm(ours - true) <= 2 * np.linalg.norm(plain - true)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cudnn", "blocks"])
def test_second_derivatives_with_gathered_keys(form, monkeypatch):
    def curvature(gradient, w, qkv, data):
        return jax.jvp(lambda qkv: gradient(w, qkv, data)[0][1], [qkv], [qkv])[1]

    only(monkeypatch, Gathered)
    case = sharded_case("causal", shape := Shape(2, 1))
    whole = case.gradient(case.tiled(form, *sizes_for(form)))

    def gradient(w, qkv, data):
        (dw, *grads), results = whole([w, *qkv], data)
        return (dw, grads), results

    w, *arrays = case.arrays
    ours = jax.device_get(jax.jit(partial(curvature, gradient))(w, arrays[:3], arrays[3:]))
    zoo.assert_close(ours, on_one_device("causal", shape, curvature), 1e-4)


@pytest.mark.slow
@needs_tokamax
def test_packed_documents_are_read_with_no_collective_in_the_loop(monkeypatch):
    monkeypatch.setattr(seen, "_ENTRIES_AT_ONCE", 4 * L)
    case = sharded_case("packed", Shape(2, 1))
    text = jax.jit(partial(run, case.tiled("tokamax"))).lower(case.arrays).compile().as_text()
    lines = [x for x in text.splitlines() if "/while/body/" in x and "/cond/" not in x]
    assert lines and not any(re.search(r" (all-\S+|collective-permute)\(", x) for x in lines)


def matmul_flops(program):
    """Counts the FLOPs in all loops. Under `shard_map` they are one device's."""
    return sum(
        params.matmul_flops(node, program)
        if node.is_a(Op.MATMUL)
        else params.iterations(node) * sum(map(matmul_flops, node.expanded_bodies()))
        for node in program.nodes
    )


@pytest.mark.slow
@pytest.mark.parametrize(("form", "devices"), [("cudnn", 4), ("blocks", 1)])
def test_gathered_causal_work_is_even(form, devices, monkeypatch):
    """All devices run one program, so the busiest has the mean work if no more is done in all."""

    def attend(*args, **options):
        assert options["is_causal"]
        return like_cudnn(*args, **options)

    def work(shape):
        case = sharded_case("causal", shape, kernels={"cudnn": Cudnn(jax.devices()[0], attend)})
        return matmul_flops(case.both_passes(case.tiled(form, *(16, 16) * (form == "blocks"))))

    only(monkeypatch, Gathered)
    assert 0 < devices * work(Shape(2, 1)) == work(Shape(2, 1, axes=(None,) * 4))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("name", "shape", "form", "link", "way"),
    [
        ("causal", Shape(8, 4), "cudnn", 1e9, "tokens traded for heads"),
        ("causal", Shape(3, 3, rows=4), "cudnn", 1e9, "tokens traded for rows"),
        ("causal", Shape(4, 2), "cudnn", 1e9, "tokens traded for heads with repeated keys"),
        ("causal", Shape(7, 7), "cudnn", 1e6, "tokens traded for padded heads"),
        ("causal", Shape(7, 7), "cudnn", 1e15, "keys gathered for striped queries"),
        ("unmasked", Shape(8, 1), "cudnn", 1e9, "keys gathered"),
        ("causal", Shape(3, 3), "blocks", 1e9, "keys gathered for striped queries"),
    ],
)
def test_the_faster_way_is_taken(name, shape, form, link, way):
    hardware = dataclasses.replace(CPU, link=link, bandwidth=1e15)
    assert words(sharded_case(name, shape, hardware=hardware), form).endswith(f", {way}")


def planned(loss_fn, w, batch, mesh, budget, **options):
    """Plans a step whose weights are replicated, and whose tokens are sharded."""

    def on(spec, x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    w = jax.tree.map(partial(on, P()), w)
    batch = jax.tree.map(partial(on, P(None, mesh.axis_names)), batch)
    memory = jaxckpt.MemoryConfig(budget)
    return jaxckpt.make_train_step(loss_fn, optax.sgd(1.0), w, batch, memory=memory, **options)


def layers_of(name):
    def loss_fn(w, batch, key=None):
        def layer(x, w):
            qkv = (jnp.einsum("btd,dhe->bthe", x, w[name].astype(x.dtype)) for name in "qkv")
            mixed = FORMS[name](None, *qkv, batch)
            return x + jnp.einsum("bthe,dhe->btd", mixed, w["q"].astype(x.dtype)), None

        return jnp.mean(jnp.sin(jax.lax.scan(layer, batch["x"], w)[0].astype(np.float32)))

    return loss_fn


@pytest.mark.slow
def test_the_planner_runs_layers_in_blocks_across_the_sequence(mesh):
    w = {name: normal(i, 2, 16, 2, D) / 4 for i, name in enumerate("qkv")}
    w, batch = jax.device_get((w, {"x": normal(4, 1, 1024, 16)}))
    step = planned(layers_of("causal"), w, batch, mesh, "2MiB", return_gradients=True)
    state = step.init(jax.device_put(w, P()), jax.random.key(0))
    _, metrics = step(state, jax.device_put(batch, P(None, BOTH)))
    assert [x.method.endswith("striped queries") for x in step.plan.tiled] == [True]
    with jax.set_mesh(None):
        expected = jax.jit(jax.grad(layers_of("causal")))(w, batch)
        zoo.assert_close(jax.device_get(metrics["gradients"]), expected, 1e-4)


@pytest.mark.cuda
@pytest.mark.skipif(bool(cudnn.why_not_deviceless()), reason=cudnn.why_not_deviceless())
@pytest.mark.parametrize(
    ("name", "heads", "key_heads", "way"),
    [
        ("causal", 16, 8, "cuDNN, tokens traded for heads"),
        ("causal", 16, 4, "tokens traded for heads with repeated keys"),
        ("causal", 12, 12, "cuDNN, keys gathered for striped queries"),
    ],
)
def test_eight_absent_cards_run_the_kernel_with_no_square_array(name, heads, key_heads, way):
    length, counts = 2**18, {"q": heads, "k": key_heads, "v": key_heads}
    w = {x: jax.ShapeDtypeStruct((2, 256, n, 64), np.float32) for x, n in counts.items()}
    batch = {"x": jax.ShapeDtypeStruct((1, length, 256), jnp.bfloat16)}
    with jax.set_mesh(None):
        cards = jaxckpt.target_mesh("h100-8", axis_types=(AxisType.Auto,))
        step = planned(layers_of(name), w, batch, cards, "6GiB", target="h100-8")
        assert [x.method.endswith(way) for x in step.plan.tiled] == [True]
        assert "__cudnn$fmhaSoftmaxBackward" in step.compiled.as_text()
    # One head's scores for one device's queries would take 16 GiB.
    assert step.plan.peak_bytes <= 6 * 2**30
