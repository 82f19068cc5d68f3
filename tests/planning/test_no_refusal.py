"""No budget is refused that the plain step meets, or that a checkpoint on each block does."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxckpt
from jaxckpt.ir.call_sites import repeated_calls
from jaxckpt.ir.program import read
from jaxckpt.problem.xla_options import compiler_options


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def unet(pick):
    side, width, window = pick(32, 48, 64), pick(4, 8), (1, 2, 2, 1)

    def block(kernels, x):
        for kernel in kernels:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
        return x

    def loss(wrap, w, x):
        skip = wrap(block)(w[0], x)
        x = wrap(block)(w[1], lax.reduce_window(skip, -jnp.inf, lax.max, window, window, "VALID"))
        x = wrap(block)(w[2], jnp.concatenate([skip, x.repeat(2, 1).repeat(2, 2)], -1))
        return (x**2).mean()

    w = [(array(3, 3, n, width), array(3, 3, width, width)) for n in (1, width, 2 * width)]
    return loss, w, array(1, side, side, 1)


def graph(pick):
    nodes, edges, width = pick(32, 64), pick(1000, 2048), pick(8, 16)

    def block(w, h, senders, receivers):
        messages = (h @ w)[senders] * jnp.cos(senders - receivers)[:, None]
        return jax.ops.segment_sum(messages, receivers, nodes)

    def loss(wrap, w, data):
        h, *ends = data
        for layer in w:
            h = h + wrap(block)(layer, h, *ends)
        return (h**2).mean()

    ends = array(edges, dtype=jnp.int32)
    return loss, [array(width, width)] * pick(2, 3), (array(nodes, width), ends, ends)


def mixer(pick):
    """Attention mixes all the rows, so the batch cannot be split."""
    rows, width = pick(16, 48), pick(16, 64)

    def block(w, x):
        x = x + jax.nn.softmax(x @ w[0] @ x.T) @ x
        return x + jnp.tanh(x @ w[1])

    def loss(wrap, w, x):
        for layer in w:
            x = wrap(block)(layer, x)
        return x.var()

    return loss, [(array(width, width),) * 2] * pick(2, 3), array(rows, width)


def recurrent(pick):
    steps, rows, width = pick(3, 7, 12), pick(2, 16), pick(16, 64)

    def loss(wrap, w, xs):
        def block(h, x):
            return jnp.tanh((h - h.mean(0)) @ w + x), None

        return lax.scan(wrap(block), xs[0], xs)[0].var()

    return loss, array(width, width), array(steps, rows, width)


def named(pick):
    rows, widths = pick(8, 64), [pick(8, 32, 128) for _ in range(4)]

    def block(w, x):
        return jax.nn.gelu((x - x.mean(0)) @ w)

    def loss(wrap, w, x):
        for i, layer in enumerate(w):
            with jax.named_scope(f"layer_{i}"):
                x = wrap(block)(layer, x)
            x = jnp.cumsum(x, 0)
        return x.var()

    return loss, [array(*pair) for pair in itertools.pairwise(widths)], array(rows, widths[0])


def dropout(pick):
    rows, width = pick(16, 64), pick(8, 32)

    def block(w, x, key):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), jnp.tanh((x - x.mean(0)) @ w), 0)

    def loss(wrap, w, data):
        x, keys = data
        for i, layer in enumerate(w):
            x = x + wrap(block)(layer, x, keys[i])
        return x.var()

    return loss, [array(width, width)] * 3, (array(rows, width), array(3, 2, dtype=jnp.uint32))


def model(kind, seed):
    rng = np.random.default_rng(seed)
    return kind(lambda *choices: int(rng.choice(choices)))


def peak_by_hand(loss, wrap, *args):
    step = jax.jit(jax.grad(lambda *args: loss(wrap, *args)))
    # An older XLA:CPU undoes a checkpoint without these options.
    memory = step.lower(*args).compile(compiler_options("cpu")).memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def unwrapped(block):
    return block


SLOW = [(named, 4), *((kind, 1) for kind in (unet, graph, mixer, recurrent, dropout))]


@pytest.mark.parametrize(
    ("kind", "seed"), [(named, 1), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_a_budget_that_is_met_by_hand_is_not_refused(kind, seed):
    loss, *args = model(kind, seed)
    budget = min(peak_by_hand(loss, wrap, *args) for wrap in (unwrapped, jax.checkpoint))
    step = jaxckpt.jit(jaxckpt.grad(lambda *args: loss(unwrapped, *args)), memory=budget)
    assert step.plan_for(*args).peak_bytes <= budget


@pytest.mark.parametrize("kind", [unet, graph, mixer, named])
def test_the_calls_of_a_block_are_found_without_names(kind):
    def sizes(wrap):
        loss, *args = model(kind, 0)
        return read(jax.make_jaxpr(lambda *args: loss(wrap, *args))(*args))

    by_hand = [len(n.bodies[0].nodes) for n in sizes(jax.checkpoint).nodes if "remat" in n.name]
    assert [stop - start for start, stop in repeated_calls(sizes(unwrapped))] == by_hand
