"""A scan that is run again with another body, against plain `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace
from jaxckpt.ir.scans import rescan, split_operands
from tests import zoo

W, H, XS = zoo.normal(0, 3), zoo.normal(1, 3), zoo.normal(2, 7, 3)
both_directions = pytest.mark.parametrize("reverse", [False, True])


def cell(w, h, x):
    return jnp.tanh(h * w + x), h.sum()


def plain(w, h, xs, reverse):
    return list(lax.scan(lambda h, x: cell(w, h, x), h, xs, reverse=reverse, unroll=2))


def traced_scan(reverse):
    (node,) = trace(lambda *args: plain(*args, reverse), W, H, XS).nodes
    return node.scan


def own_body(scan):
    return lambda it: (run(scan.body, [*it.consts_and_carry, *it.xs]), None)


def test_the_operands_are_split_by_role():
    assert split_operands(traced_scan(False), "whx") == (["w"], ["h"], ["x"])


@both_directions
def test_its_own_body_gives_the_same_loop(reverse):
    scan = traced_scan(reverse)

    def again(*args):
        carry, ys, _ = rescan(scan, own_body(scan), *split_operands(scan, args))
        return [*carry, *ys]

    zoo.assert_close(again(W, H, XS), plain(W, H, XS, reverse))
    (node,) = trace(again, W, H, XS).nodes
    assert (node.scan.length, node.scan.reverse, node.scan.unroll) == (7, reverse, 2)


@both_directions
def test_a_new_body_with_an_index_and_an_extra_carry(reverse):
    def body(it):
        h, y = cell(*it.consts_and_carry, it.xs["x"] * it.index)
        return [h, y], {"total": it.extra["total"] / 2 + y}

    def step(state, row):
        h, y = cell(W, state[0], row[0] * row[1].astype(jnp.float32))
        return (h, state[1] / 2 + y), y

    options = {"extra": {"total": jnp.zeros(())}, "indexed": True}
    found = rescan(traced_scan(reverse), body, [W], [H], {"x": XS}, **options)
    (h, total), ys = lax.scan(step, (H, jnp.zeros(())), (XS, jnp.arange(7)), reverse=reverse)
    zoo.assert_close(found, (h, ys, total))


@both_directions
def test_a_range_of_iterations_is_counted_in_the_order_of_execution(reverse):
    scan, rows = traced_scan(reverse), slice(3, 6) if reverse else slice(1, 4)

    def body(it):
        return [*own_body(scan)(it)[0], it.index], None

    (h,), (ys, indices), _ = rescan(
        scan, body, [W], [H], [XS], indexed=True, iterations=range(1, 4)
    )
    zoo.assert_close([h, ys], plain(W, H, XS[rows], reverse))
    np.testing.assert_array_equal(indices, np.arange(7)[rows])


def test_another_loop_can_run_the_iterations():
    scan = traced_scan(False)

    def checkpointed(step, *args):
        return lax.scan(jax.checkpoint(step), *args)

    def loss(w):
        return rescan(scan, own_body(scan), [w], [H], [XS], loop=checkpointed)[0][0].sum()

    zoo.assert_close(jax.grad(loss)(W), jax.grad(lambda w: plain(w, H, XS, False)[0].sum())(W))
    assert trace(lambda w: [loss(w)], W).nodes[0].scan.body.nodes[0].name == "remat2"
