"""NNX and Equinox have no hook on a call, so `marking` wraps it for the time of a trace."""

import concurrent.futures

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxckpt.ir.program import trace
from jaxckpt.models.marks import marking, parse_mark

LAYERS = {
    "nnx": lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
    "equinox": lambda: eqx.nn.Linear(2, 2, key=jax.random.key(0)),
}


def marks_in(layer):
    frames = (f for node in trace(lambda x: [layer(x)], jnp.ones(2)).nodes for f in node.frames)
    return {parse_mark(frame.name) for frame in frames} - {None}


@pytest.mark.parametrize("library", LAYERS)
def test_calls_are_marked_in_this_thread_only_and_the_class_is_restored(library):
    layer = LAYERS[library]()
    original = vars(type(layer))["__call__"]
    with pytest.raises(KeyError), marking((({"first": layer},), {})):
        assert marks_in(layer) == {("first", "Linear")}
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert pool.submit(marks_in, layer).result() == set()
        raise KeyError
    assert vars(type(layer))["__call__"] is original
    assert marks_in(layer) == set()
