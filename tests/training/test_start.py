"""Starting and resuming with one copy of the model."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxckpt import CheckpointConfig, Checkpointer, ConfigError, make_train_step
from tests import zoo

KEY = jax.random.key(0)
X = zoo.normal(0, 8, 16)


def loss_fn(weights, x, key):
    return zoo.scoped_mlp(weights, x)


def new_bytes(before):
    return sum(x.nbytes for x in jax.live_arrays() if not x.is_deleted()) - before


def test_a_donated_model_moves_into_the_state_and_a_resumed_one_replaces_it(tmp_path):
    before, model = new_bytes(0), zoo.mlp_weights(2, hidden=1024)
    size = new_bytes(before)
    step = make_train_step(loss_fn, optax.sgd(0.1), model, X)
    state = step.init(model, KEY, donate=True)
    assert all(x.is_deleted() for x in jax.tree.leaves(model)) and not KEY.is_deleted()
    assert new_bytes(before) < 1.1 * size
    with Checkpointer(CheckpointConfig(tmp_path)) as checkpointer:
        checkpointer.save(1, state)
        resumed = checkpointer.resume(state, donate=True).state
    assert new_bytes(before) < 1.1 * size
    zoo.assert_close(resumed.model, zoo.mlp_weights(2, hidden=1024))


def test_donating_spares_what_the_loss_closes_over_and_takes_repeated_arrays():
    anchor, twice = jnp.eye(16), jnp.eye(16) / 2
    model = [anchor, twice, twice, KEY]

    def anchored(w, x, key):
        return jnp.sum((x @ w[0] @ w[1] @ w[2] - x @ anchor) ** 2)

    want = anchored(model, X, None)
    step = make_train_step(anchored, optax.sgd(0.1), model, X)
    zoo.assert_close(step(step.init(model, KEY, donate=True), X)[1]["loss"], want)
    assert twice.is_deleted() and not anchor.is_deleted() and not KEY.is_deleted()


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_an_abstract_state_is_a_target_to_restore_into(tmp_path, kind):
    model = [jnp.eye(16)]
    if kind is not None:
        mesh = jax.make_mesh((4,), ("x",), (kind,))
        model = jax.device_put(model, NamedSharding(mesh, PartitionSpec(None, "x")))
    step = make_train_step(lambda w, x, key: (x @ w[0]).var(), optax.adam(0.1), model, X)
    state = step(jax.jit(step.init)(model, KEY), X)[0]
    abstract = step.init(jax.eval_shape(lambda: model), KEY)
    with pytest.raises(ConfigError, match="step needs real arrays"):
        step(abstract, X)
    with Checkpointer(CheckpointConfig(tmp_path)) as checkpointer:
        checkpointer.save(1, state)
        with jax.set_mesh(mesh if kind is AxisType.Explicit else None):
            targets = (abstract, jax.eval_shape(step.init, model, KEY))
            resumed = [checkpointer.resume(target).state for target in targets]
    assert resumed[0].model[0].sharding == state.model[0].sharding
    want = step(state, X)[0].model
    for other in resumed:
        zoo.assert_close(step(other, X)[0].model, want)
