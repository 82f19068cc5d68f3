"""What we assume of JAX where it has no public way. If one fails, mend jaxckpt/ir/versions.py."""

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback

from jaxckpt.ir import versions
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import trace

POLICIES = jax.checkpoint_policies
OFFLOADING = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=["a"],
    names_which_can_be_offloaded=["b"],
    offload_src="device",
    offload_dst="pinned_host",
)
X = jnp.ones((2, 2))


@pytest.mark.parametrize(
    ("policy", "names"),
    [
        (POLICIES.save_only_these_names("a", "b"), {"a", "b"}),
        (POLICIES.save_any_names_but_these("a"), {"a"}),
        (OFFLOADING, {"a", "b"}),
        (
            POLICIES.save_from_both_policies(
                POLICIES.dots_saveable, POLICIES.save_only_these_names("a")
            ),
            {"a"},
        ),
        (POLICIES.dots_saveable, set()),
    ],
)
def test_the_names_in_a_policy_can_be_read(policy, names):
    assert versions.names_in(policy) == names


def test_a_policys_verdicts_are_told_apart():
    nodes = trace(lambda x: [checkpoint_name(x, name) for name in "abc"], X).nodes
    assert [node.policy_decision(OFFLOADING) for node in nodes] == [
        "kept",
        "offloaded",
        "recomputed",
    ]


@pytest.mark.parametrize(
    ("effect", "prints", "repeatable"),
    [
        (lambda x: jax.debug.print("{}", x), True, True),
        (lambda x: jax.debug.callback(print, x, ordered=True), True, True),
        (lambda x: io_callback(print, None, x), False, False),
    ],
)
def test_effects_are_told_apart(effect, prints, repeatable):
    (node,) = trace(lambda x: [effect(x)], X).nodes
    assert (node.prints, node.repeatable) == (prints, repeatable)


def test_scopes_scans_and_the_rules_of_checkpoints_are_found():
    def fn(w, x):
        with jax.named_scope("outer"):
            return [jax.lax.scan(lambda h, row: (h @ w + row, None), x, x)[0]]

    (node,) = trace(fn, X, X).nodes
    assert [frame.name for frame in node.frames] == ["outer"]
    assert (node.scan.consts, node.scan.carry, node.scan.length) == (1, 1, 2)
    assert trace(lambda x: [jax.checkpoint(jnp.sin)(x)], X).nodes[0].is_a(Op.CHECKPOINT)


@pytest.fixture(params=[1024, -1])
def embedding_limit(request):
    before = jax.config.values["jax_embedded_constants_max_bytes"]
    jax.config.update("jax_embedded_constants_max_bytes", request.param)
    yield
    jax.config.update("jax_embedded_constants_max_bytes", before)


@pytest.mark.usefixtures("embedding_limit")
def test_whether_the_compiler_counts_constants():
    table = jnp.ones((256, 256))
    memory = jax.jit(lambda i: table[i]).lower(0).compile().memory_analysis()
    assert (memory.argument_size_in_bytes > table.nbytes) == versions.constants_are_arguments()
