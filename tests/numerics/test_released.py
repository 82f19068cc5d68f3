"""Compressed states that released commits saved. The files stand for users' and may never change.

Each holds `optax.adam(1.0)` after 20 updates, with an outlier in four rows and a column of zeros.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxckpt import CheckpointConfig, Checkpointer, compress_state
from jaxckpt.numerics.moments import decode
from tests.numerics.test_compression import normal

RELEASED = Path(__file__).parent / "released"


def as_documented(stored, bits):
    """Decodes by the table in docs/reference/numerics.md. Each row is one block."""
    codes, signed = np.asarray(stored.codes), stored.codes.dtype == np.int8
    if bits == 8:
        c = codes.astype(float)
        fraction = np.sign(c) * (c / 127) ** 4 if signed else (c / 255) ** 8
    else:
        both = codes.view(np.uint8)
        c = np.stack([both & 15, both >> 4], -1).reshape(32, 128).astype(float)
        fraction = np.sign(c - 8) * ((c - 8) / 7) ** 2 if signed else 2 ** (c - 15) * (c > 0)
    return (fraction * np.asarray(stored.scales)).astype(np.float32)


@pytest.mark.parametrize(("commit", "bits"), [("71a7ce1", 8), ("568b5b5", 8), ("568b5b5", 4)])
def test_a_released_state_restores_with_its_meaning_and_trains_on(commit, bits):
    plain = optax.adam(1.0)
    tx, part = compress_state(plain, bits=bits), f"bits_{bits}"
    fresh = tx.init({"w": jnp.zeros((32, 128))})
    state = Checkpointer(CheckpointConfig(RELEASED / commit)).restore({part: fresh}).state[part]
    adam = state.inner_state[0]
    assert state.rounding_step == adam.count == 20
    mu, nu = (as_documented(moment["w"], bits) for moment in (adam.mu, adam.nu))
    np.testing.assert_allclose(decode(adam.mu["w"], adam.nu["w"]), mu, 1e-5)
    np.testing.assert_allclose(decode(adam.nu["w"]), nu, 1e-5)

    grads = {"w": normal(1, 32, 128)}
    want, _ = plain.update(grads, (adam._replace(mu={"w": mu}, nu={"w": nu}), *fresh[1][1:]))
    got, _ = jax.jit(tx.update)(grads, state)
    error = np.linalg.norm((got["w"] - want["w"])[4:]) / np.linalg.norm(want["w"][4:])
    assert error < (0.03 if bits == 8 else 0.35)
