import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import explain, remat
from tests import zoo

WEIGHTS, X = zoo.mlp_weights(4), zoo.normal(0, 256, 16)
STRATEGIES = ["uniform", pytest.param("sqrt", marks=pytest.mark.slow)]


def stack_of(layer):
    def loss(weights, x):
        for i, w in enumerate(weights):
            with jax.named_scope(f"layer_{i}"):
                x = layer(w, x)
        return jnp.mean(x**2)

    return loss


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_constraints_hold_in_the_forward_pass_and_in_the_recomputation(strategy):
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,))

    def layer(w, x):
        # Nothing but this says that anything is sharded.
        hidden = jax.lax.with_sharding_constraint(x @ w[0], NamedSharding(mesh, P(None, "model")))
        return x + jnp.tanh(hidden) @ w[1]

    compiled = jax.jit(jax.grad(remat(stack_of(layer), strategy))).lower(WEIGHTS, X).compile()
    zoo.assert_close(compiled(WEIGHTS, X), jax.grad(zoo.scoped_mlp)(WEIGHTS, X))
    lines = [line for line in compiled.as_text().splitlines() if " tanh(" in line]
    assert len(lines) > len(WEIGHTS) and all("f32[256,16]" in line for line in lines)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.slow_after(1)
def test_recomputation_around_and_inside_shard_map(kind, inside):
    def mapped(fn, out_specs):
        return jax.shard_map(fn, in_specs=(P(), P("data")), out_specs=out_specs)

    def whole(loss):
        return mapped(lambda w, x: jax.lax.pmean(loss(w, x), "data"), P())

    want = jax.grad(zoo.scoped_mlp)(WEIGHTS, X)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        x = jax.device_put(X, P("data"))
        if inside:
            plain, lean = whole(zoo.scoped_mlp), whole(remat(zoo.scoped_mlp, "uniform"))
            budgeted = whole(remat(zoo.scoped_mlp, "memory:100kB"))
        else:
            plain = stack_of(mapped(zoo.mlp_layer, P("data")))
            lean = remat(plain, "uniform")
            least = explain(plain, WEIGHTS, x, strategy="uniform").peak_bytes
            budgeted = remat(plain, f"memory:{least}")
        for loss in (lean, budgeted):
            zoo.assert_close(jax.jit(jax.grad(loss))(WEIGHTS, x), want)
        assert zoo.gradient_memory(lean, WEIGHTS, x) < zoo.gradient_memory(plain, WEIGHTS, x)
