"""The edits to a head's backward pass keep its gradient, and leave no scatter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt.ir.versions import widens_any_matmul
from tests.rewrites.tiling.support import Case, integers, normal

ROWS, WORDS = 96, 50


def head(labels, dtype=np.float32, **options):
    def loss(w, x, labels):
        logits = (x.astype(dtype) @ w.astype(dtype).T).astype(np.float32)
        picked = jnp.take_along_axis(logits, labels, axis=-1, **options)
        return jnp.sum(
            jnp.where(jnp.isnan(picked), 0, jax.nn.logsumexp(logits, -1)[:, None] - picked)
        )

    return Case(loss, normal(0, WORDS, 8), normal(1, ROWS, 8), labels)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("odd", [-100, -1, WORDS])
def test_labels_out_of_range_get_the_plain_gradient(odd, count, mode):
    case = head(integers(2, WORDS, ROWS, count).at[::5].set(odd), mode=mode)
    case.check(case.tiled("summed", 32, length=ROWS))


def test_a_labels_gradient_is_no_scatter_and_a_weights_is_summed_in_float32():
    case = head(integers(2, WORDS, ROWS, 1), jnp.bfloat16)
    program = case.tiled("summed", 32, length=ROWS)
    case.check(program, 2e-2)
    equations = [node.eqn for node in case.both_passes(program).walk()]
    assert not [eqn for eqn in equations if "scatter" in eqn.primitive.name]
    products = (eqn.outvars[0].aval for eqn in equations if eqn.primitive.name == "dot_general")
    wanted = np.float32 if widens_any_matmul() else jnp.bfloat16
    assert [aval.dtype for aval in products if aval.size == WORDS * 8] == [wanted]
