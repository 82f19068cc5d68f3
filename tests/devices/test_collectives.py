"""Checks the count of bytes sent against figures worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.devices.collectives import sent_bytes, sent_in_module
from jaxckpt.ir.params import RARE_BRANCH

BOTH = ("a", "b")
SHARD = 8 * 32 * 4  # The bytes of each device's float32[8, 32].


def sent_by(local, devices=None):
    mesh = Mesh(np.reshape(jax.devices() if devices is None else devices, (2, -1)), BOTH)
    x = jax.ShapeDtypeStruct((8 * mesh.size, 32), "float32", sharding=NamedSharding(mesh, P(BOTH)))
    step = jax.shard_map(local, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH), check_vma=False)
    return sent_bytes(jax.jit(step).lower(x).compile())


def rotated(x):
    size = lax.axis_size("b")
    return jnp.sin(lax.ppermute(x, "b", [(i, (i + 1) % size) for i in range(size)]))


def summed(x):
    return lax.psum(x, BOTH)


def of_each_kind(x):
    x = lax.psum_scatter(jnp.sin(lax.all_gather(x, BOTH, tiled=True)), "b", tiled=True)
    x = lax.fori_loop(0, 5, lambda _, x: rotated(x), x)
    x = lax.all_to_all(x, BOTH, 1, 0, tiled=True)
    return jnp.multiply(*lax.psum((x, jnp.cos(x)), "a"))


def test_each_kind_is_priced_as_a_ring_of_its_own_group():
    assert sent_by(of_each_kind) == {
        "all-gather": 3 * SHARD,
        "reduce-scatter": 4 * SHARD // 2,
        "collective-permute": 5 * 2 * SHARD,
        "all-to-all": 2 * SHARD * 3 // 4,
        "all-reduce": 2 * (2 * 2 * SHARD) // 2,
    }


@pytest.mark.cuda
def test_a_gpus_asynchronous_collectives_count_once():
    assert sent_by(of_each_kind, jaxckpt.target_mesh("h100-8").devices) == {
        "all-gather": 7 * SHARD,
        "reduce-scatter": 8 * SHARD * 3 // 4,
        "collective-permute": 5 * 2 * SHARD,
        "all-to-all": 2 * SHARD * 7 // 8,
        "all-reduce": 2 * (2 * 2 * SHARD) // 2,
    }


def test_the_partitioners_own_collectives_count():
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), BOTH)
    x = jax.ShapeDtypeStruct((16, 32), "float32", sharding=NamedSharding(mesh, P("a")))
    step = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    assert sent_bytes(step.lower(x).compile()) == {"all-gather": SHARD}


def test_a_step_that_sends_nothing_has_no_entries():
    assert sent_by(jnp.sin) == {}
    assert sent_by(lambda x: lax.ppermute(x, "b", [(0, 0), (1, 1)])) == {}


def test_nested_loops_multiply_and_one_of_unknown_length_counts_once():
    def thrice(x):
        return lax.fori_loop(0, 3, lambda _, x: rotated(x), x)

    def local(x):
        x = lax.fori_loop(0, 7, lambda _, x: thrice(x), x)
        return lax.while_loop(lambda x: x[0, 0] < 0.5, thrice, x)

    assert sent_by(local) == {"collective-permute": (21 + 3) * SHARD}


def test_a_conditional_counts_as_its_costliest_branch():
    branches = rotated, summed, jnp.sin
    sent = sent_by(lambda x: lax.switch(x[0, 0].astype(int), branches, x))
    assert sent == {"all-reduce": 2 * SHARD * 3 // 4}


def test_a_rare_branch_is_left_out():
    def local(x):
        with jax.named_scope(RARE_BRANCH):
            return lax.cond(x[0, 0] > 0, summed, rotated, x)

    assert sent_by(local) == {"collective-permute": SHARD}


def module(entry, **others):
    """Wraps instructions as computations whose parameter %p has 100 bytes."""
    bodies = {f"%{name}": body for name, body in others.items()} | {"ENTRY %main": entry}
    return "HloModule step, num_partitions=8\n" + "".join(
        f"{name} () -> () {{\n  %p = bf16[50]{{0}} parameter(0)\n  {body}\n}}\n"
        for name, body in bodies.items()
    )


GATHER = "ROOT %all = bf16[400]{0} all-gather(%p), replica_groups="


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{}", 8),
        ("{{0,1,2,3},{4,5,6,7}}", 4),
        ("[4,2]<=[2,4]T(1,0)", 2),
        ("mesh['a'=2,'b'=4] {'b'}", 4),
        ("mesh['a'=2,'b'=2,'c'=2] {'a','c'}", 4),
        ("mesh['axis_0'=4,'axis_1'=2], device_ids=([2,2,2]T(0,2,1)) {'axis_0':(2)2}", 2),
        ("a spelling to come", 8),
    ],
)
def test_each_spelling_of_the_groups_is_read(groups, size):
    text = module(f"{GATHER}{groups}, dimensions={{0}}")
    assert sent_in_module(text) == {"all-gather": 100 * (size - 1)}


def test_a_collective_wrapped_in_an_async_pair_counts_once():
    pair = (
        "%start = ((bf16[50]{0}), bf16[400]{0}) async-start(%p), calls=%wrapped\n"
        "  ROOT %done = bf16[400]{0} async-done(%start), calls=%wrapped"
    )
    assert sent_in_module(module(pair, wrapped=GATHER + "{}")) == {"all-gather": 700}


def test_the_fallback_of_a_fused_kernel_is_left_out():
    kernel = '%k = bf16[50]{0} custom-call(%p), custom_call_target="__cudnn$fmhaSoftmax"'
    text = module(
        "ROOT %r = bf16[400]{0} conditional(%p, %p, %p), branch_computations={%fused, %blocks}",
        fused=f"{kernel}\n  {GATHER}[4,2]<=[8]",
        blocks=GATHER + "{}",
    )
    assert sent_in_module(text) == {"all-gather": 100}


def test_text_that_is_not_understood_counts_for_nothing():
    loop = "ROOT %r = bf16[50]{0} while(%p), condition=%missing, body=%body"
    text = module(loop, body=GATHER + "{}")
    assert sent_in_module(text) == {"all-gather": 700}
    for cut in range(len(text)):
        assert sent_in_module(text[:cut] + "?" + text[cut + 1 :]).keys() <= {"all-gather"}
    assert sent_in_module(text[:-3]) == sent_in_module("all-gather") == {}
