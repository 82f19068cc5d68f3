"""The predicted shardings, against those that JAX's explicit types work out."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt.ir.program import trace
from jaxckpt.ir.sharding import exchange_of, resharded_bytes, split_of, with_shardings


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


def test_tokens_lead_through_a_constraint_and_a_length_that_the_mesh_does_not_divide():
    def shifted(x, w):
        return jax.lax.with_sharding_constraint(x, P(None, "data"))[:, :-1] @ w

    arguments = (((1, 16, 12), P(None, "data")), ((12, 16), P(None, "data")))
    program = traced(shifted, arguments, AxisType.Auto)
    rows, tokens, features = program.split(program.outputs[0])
    assert (rows, [axis.name for axis in tokens], features) == ((), ["data"], ())


def test_only_a_constraint_that_drops_a_mesh_axis_moves_data():
    def gathered(x, w):
        x = jax.lax.with_sharding_constraint(x, P("data", "model"))
        return x @ jax.lax.with_sharding_constraint(w, P())

    program = traced(gathered, (((8, 12), P("data")), ((12, 16), P("data"))), AxisType.Auto)
    assert [resharded_bytes(node, program) for node in program.nodes] == [0, 12 * 16 * 4, 0]


def test_tokens_stay_sharded_when_they_are_flattened_with_their_rows():
    def flattened(x, w):
        return (x.reshape(-1, 12) @ w).reshape(3, 16, -1)

    program = traced(flattened, (((3, 16, 12), P(None, "data")), ((12, 6), P())), AxisType.Auto)
    assert [program.shards(node.outputs[0]) for node in program.nodes] == [2, 2, 2]
    assert [len(axes) for axes in program.split(program.outputs[0])] == [0, 1, 0]
