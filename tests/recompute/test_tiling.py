import jax
import jax.numpy as jnp
import optax
import pytest

from jaxckpt import BudgetError, ConfigError, explain, remat, tiled
from tests import zoo

W = zoo.normal(0, 8, 50)


def head(w, hidden, labels):
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ w, labels).sum()


@pytest.mark.parametrize("length", [1, 4, 5, 12, 13])
@pytest.mark.slow_after(1)
def test_a_summed_head_of_any_length(length):
    args = (W, zoo.normal(1, length, 8), jnp.arange(length))
    lean = tiled(head, size=4, in_axes=(None, 0, 0), reduce="sum")
    zoo.assert_close(*(jax.value_and_grad(f, (0, 1))(*args) for f in (lean, head)))


@pytest.mark.parametrize("axis", [1, -2])
def test_results_are_joined_along_the_tiled_axis(axis):
    def mlp(inputs, *, scale):
        h = jnp.tanh(inputs["x"] @ inputs["w"]) * scale
        return {"h": h, "top": h.argmax(-1, keepdims=True)}

    inputs = {"x": zoo.normal(1, 2, 11, 8), "w": W}
    lean = tiled(mlp, size=3, in_axes=({"x": axis, "w": None},))
    zoo.assert_close(lean(inputs, scale=2), mlp(inputs, scale=2))
    zoo.assert_close(
        *(jax.grad(lambda i, f=f: f(i, scale=2)["h"].sum())(inputs) for f in (lean, mlp))
    )


def test_out_axes_may_differ():
    x = zoo.normal(1, 10, 8)
    zoo.assert_close(tiled(jnp.transpose, size=4, out_axes=1)(x), x.T)


def test_half_precision_sums_are_added_in_float32():
    total = tiled(jnp.sum, size=1, reduce="sum")(jnp.ones(512, jnp.bfloat16))
    assert (total, total.dtype) == (512, jnp.bfloat16)


@pytest.mark.parametrize("length", [2048, 2000])
def test_only_a_tile_is_in_memory(length):
    args = (jnp.zeros((8, 1000)), jnp.zeros((length, 8)), jnp.zeros(length, int))
    lean = tiled(head, size=128, in_axes=(None, 0, 0), reduce="sum")
    assert zoo.gradient_memory(lean, *args) < zoo.gradient_memory(head, *args) / 6


def test_the_tensor_that_sets_the_floor_is_named():
    def loss(w, hidden):
        with jax.named_scope("head"):
            return head(w, hidden, jnp.zeros(2048, int))

    args = (jnp.zeros((8, 1000)), jnp.zeros((2048, 8)))
    with pytest.raises(BudgetError, match=r"head matmul \(float32\[2048, 1000\].*jaxckpt\.tiled"):
        explain(loss, *args, strategy="memory:1MiB")
    assert "jaxckpt.tiled" in str(explain(loss, *args))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiled(jnp.sum, size=0), "size"),
        (lambda: tiled(jnp.sum, size=2, reduce="mean"), "reduce"),
        (lambda: tiled(jnp.sum, size=2)(W), 'reduce="sum"'),
        (lambda: tiled(jnp.sin, size=2, reduce="sum")(W), "number of rows"),
        (lambda: tiled(jnp.sin, size=3, reduce="sum")(W), "number of rows"),
        (lambda: tiled(jnp.add, size=2)(W, W[:4]), r"lengths \[4, 8\]"),
        (lambda: tiled(lambda x, m: m(x), size=2)(W.T, m=zoo.NnxNet(1)), "module's state"),
        (lambda: tiled(jnp.add, size=2)(W, 1.0), "Give None"),
        (lambda: tiled(jnp.add, size=2, in_axes=(0,))(W, W), "in_axes"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


@pytest.mark.slow
def test_the_tiles_of_many_layers_do_not_hold_their_buffers_at_once():
    def loss(weights, x):
        for i, w in enumerate(weights):
            with jax.named_scope(f"layer_{i}"):
                x = tiled(zoo.mlp_layer, size=64, in_axes=(None, 0))(w, x)
        return jnp.mean(x**2)

    weights, x = zoo.mlp_weights(16), zoo.normal(0, 2048, 16)
    lean = remat(loss, "uniform:4")
    zoo.assert_close(jax.jit(jax.grad(lean))(weights, x), jax.grad(zoo.scoped_mlp)(weights, x))
    # The inputs of four segments and of four layers, and a few to work in.
    assert zoo.gradient_memory(lean, weights, x) < 16 * x.nbytes
