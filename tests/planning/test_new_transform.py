"""A saving that the planner has never heard of needs one class and one line of registration."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxckpt
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.problem.plan import Decision
from jaxckpt.transforms import TRANSFORMS
from jaxckpt.transforms.remat import Remat
from tests import zoo


def chained_matmuls(program):
    """Yields the nodes of each `(a @ b) @ c` whose inner result has no other use."""
    matmuls = [node for node in program.nodes if node.is_a(Op.MATMUL)]
    for inner in matmuls:
        readers = [node for node in program.nodes if inner.outputs[0] in node.inputs]
        if len(readers) == 1 and readers[0] in matmuls and readers[0].inputs[0] in inner.outputs:
            yield inner, readers[0]


@dataclasses.dataclass(frozen=True)
class Reassociate(Decision):
    """Computes `(a @ b) @ c` as `a @ (b @ c)`."""

    key, label = "reassociate", "Reassociated"
    chains: int = 0

    @classmethod
    def offer(cls, plan, options):
        count = len(list(chained_matmuls(plan.program(plan.size))))
        return [cls(), cls(count)] if count else [cls()]

    def rewrite_loss(self, plan, rows, program):
        edits = [
            Edit([ab, abc], [*ab.inputs, abc.inputs[1]], abc.outputs, lambda a, b, c: [a @ (b @ c)])
            for ab, abc in chained_matmuls(program)
        ]
        return spliced(program, edits)

    def describe(self, plan):
        return f"{self.chains} chain of matmuls"


W = {"up": zoo.normal(0, 8, 2048) / 9, "down": zoo.normal(1, 2048, 8) / 9}
X = zoo.normal(2, 256, 8)
# The result of the first matmul alone takes 2 MiB.
BUDGET = "1MiB"


def loss_fn(w, x, key=None):
    return jnp.mean(jnp.tanh(jnp.cumsum(x @ w["up"] @ w["down"], 0) / 99) ** 2)


def by_make_train_step(**options):
    memory = jaxckpt.MemoryConfig(BUDGET)
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(1.0), W, X, memory=memory, **options)
    after, _ = step(step.init(W, jax.random.key(0)), X)
    return step.plan, jax.tree.map(jnp.subtract, W, after.model)


def by_jit(**options):
    step = jaxckpt.jit(jaxckpt.grad(loss_fn), memory=BUDGET, **options)
    grads = step(W, X)
    return step.plan, grads


@pytest.fixture
def registered():
    TRANSFORMS.insert(TRANSFORMS.index(Remat), Reassociate)
    yield
    TRANSFORMS.remove(Reassociate)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("planned", [by_make_train_step, by_jit])
def test_it_is_offered_estimated_applied_stored_and_described(planned):
    plan, grads = planned()
    zoo.assert_close(grads, jax.grad(loss_fn)(W, X), 1e-4)
    assert "Reassociated: 1 chain of matmuls" in " ".join(str(plan).split())
    assert not plan.tiled and plan.settings.gradient_accumulation == 1
    assert max(plan.estimated_peak_bytes, plan.peak_bytes) < 2**20 < 2**21 < plan.plain_peak_bytes
    assert json.loads(plan.to_json())["gradients"][0]["reassociate"] == {"chains": 1}
    again, grads = planned(plan=plan.to_json())
    assert (again.peak_bytes, again.compiles) == (plan.peak_bytes, 1)
    zoo.assert_close(grads, jax.grad(loss_fn)(W, X), 1e-4)
    with pytest.raises(jaxckpt.ConfigError, match="was edited"):
        planned(plan=zoo.with_decisions(plan, reassociate={"chains": "all"}))
