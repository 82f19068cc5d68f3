"""The predicted shardings, against those that JAX's explicit types work out."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt.ir.program import trace
from jaxckpt.ir.sharding import exchange_of, split_of, with_shardings


def traced(fn, arguments, kind):
    mesh = AbstractMesh((2, 4), ("data", "model"), (kind, kind))
    arrays = [
        jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))
        for shape, spec in arguments
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        program = trace(lambda *args: [fn(*args)], *arrays)
    # The first argument is the batch.
    splits = [split_of(x.sharding, x.ndim, ["data"] * (x is arrays[0])) for x in arrays]
    return with_shardings(program, dict(zip(program.inputs, splits, strict=True)))


def attention(x, w):
    heads = (x @ w).reshape(8, 6, 4, 4).transpose(0, 2, 1, 3)
    return jax.nn.softmax(heads @ heads.swapaxes(2, 3)).sum(2)


def looped(x, w):
    return jax.lax.scan(lambda x, _: (jnp.tanh(x), jax.nn.relu(x @ w)), x, length=3)[1]


def joined(x, w):
    return jnp.stack(jnp.split(jnp.concatenate([x @ w] * 2, 1), 2, 1), 1).max(2)[:, :1].squeeze(1)


@pytest.mark.parametrize("fn", [attention, looped, joined])
def test_automatic_axes_spread_as_explicit_ones_do(fn):
    arguments = (((8, 6, 12), P("data")), ((12, 16), P(None, "model")))
    predicted, typed = (traced(fn, arguments, k) for k in (AxisType.Auto, AxisType.Explicit))
    result = typed.avals[typed.outputs[0]]
    shard = jax.ShapeDtypeStruct(result.sharding.shard_shape(result.shape), result.dtype)
    assert predicted.sizes[predicted.outputs[0]] == 4 * shard.size == 4 * result.size // 8


@pytest.mark.parametrize(
    ("rows", "weight", "devices", "gathered", "traffic"),
    [
        (P("data"), P(), 2, 0, 0),
        (P("data"), P("data"), 2, 4 * 16 * 32, 4 * 16 * 32),
        (P("data"), P(None, "data"), 2, 4 * 16 * 32, 4 * 16 * 32),
        (P("data", "model"), P("model"), 8, 0, 2 * 4 * 4 * 32),
    ],
    ids=["replicated", "fsdp", "fsdp-columns", "partial-sums"],
)
def test_what_a_product_exchanges(rows, weight, devices, gathered, traffic):
    program = traced(jnp.dot, (((8, 16), rows), ((16, 32), weight)), AxisType.Auto)
    assert exchange_of(program.nodes[0], program) == (devices, gathered, traffic)
