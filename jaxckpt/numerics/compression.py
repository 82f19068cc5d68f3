"""Wraps an optax optimizer to keep its moments in 8 or 4 bits.

Adam's two moments take twice the memory of the weights. The wrapper decodes them, runs the
unchanged optimizer, and encodes each new moment as soon as it is computed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxckpt.callers import warn
from jaxckpt.errors import ConfigError
from jaxckpt.ir.program import byte_size
from jaxckpt.numerics import blocks, moments, packing, quantization, variables
from jaxckpt.numerics.inplace import UpdatedLeaf, update_and_store
from jaxckpt.numerics.moments import Rounded, is_stored
from jaxckpt.numerics.packing import Packed
from jaxckpt.optimizers import with_extra_args
from jaxckpt.types import PyTree, Value

_SMALLEST = 4096
_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

# The fields that are decaying averages of gradients, and whether each can be negative. Shapes and
# values cannot tell those from a sum or a copy of the weights, so any other state is left alone.
# Centred RMSProp is left out: it subtracts its moments, and rounding could make that negative.
# A new entry changes the layout of that optimizer's checkpoints.
_MOMENTS: dict[type, dict[str, bool]] = {
    optax.ScaleByAdamState: {"mu": True, "nu": False},
    optax.ScaleByAmsgradState: {"mu": True, "nu": False},
    optax.ScaleByBeliefState: {"mu": True, "nu": False},
    optax.ScaleByLionState: {"mu": True},
    optax.ScaleByRmsState: {"nu": False},
    # Optax does not export this type. Making a real one would start JAX's backends on import.
    type(jax.eval_shape(optax.scale_by_rms(bias_correction=True).init, ())): {"nu": False},
    optax.TraceState: {"trace": True},
    optax.contrib.MuonState: {"mu": True},
}


class CompressedState(NamedTuple):
    """The state of `compress_state`.

    Attributes:
        rounding_step: Updates so far, which decides the direction of each rounding.
        inner_state: The optimizer's own state, with codes and scales in place of each large moment.
    """

    rounding_step: jax.Array
    inner_state: PyTree


def compress_state(
    optimizer: optax.GradientTransformation, *, bits: int = 8
) -> optax.GradientTransformationExtraArgs:
    """Stores an optimizer's moments in blockwise 8 or 4 bits.

    The methods follow Dettmers et al. (2022) and Li et al. (2023).

    It finds the moments of Adam and its relatives, Lion, Muon, momentum SGD and RMSProp, however
    they are chained or masked. Arrays of under 4096 elements, counters, sums and copies of weights
    stay as they are. If that leaves nothing to compress, `init` warns.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> tx = compress_state(optax.adamw(1e-3))
        >>> state = tx.init(jnp.ones((64, 128)))
        >>> mu = state.inner_state[0].mu
        >>> mu.codes.dtype.name, mu.codes.shape, mu.scales.shape
        ('int8', (64, 128), (64, 1))

    Args:
        optimizer: Any optax transformation. Extra arguments of `update` reach it.
        bits: 8 or 4. In 4 bits the steps are noisier, and an array with no axis of even length, of
            32 or more, is stored in 8.
    """
    if isinstance(bits, bool) or bits not in (8, 4):
        raise ConfigError(f"bits must be 8 or 4, not {bits!r}.")
    inner = with_extra_args(optimizer)

    def init(params: PyTree) -> CompressedState:
        state = compressed(inner.init(params), bits)
        if not any(map(is_stored, jax.tree.leaves(state, is_stored))):
            warn(
                "compress_state saves nothing here: the optimizer keeps no moments of Adam, Lion, "
                f"Muon, momentum or RMSProp in arrays of {_SMALLEST} elements or more. Leave "
                "compression off.",
            )
        return variables.without_types(state)

    def update(
        updates: PyTree, state: CompressedState, params: PyTree = None, **extra: Any
    ) -> tuple[Any, CompressedState]:
        if not isinstance(state, CompressedState):
            raise ConfigError(
                f"The optimizer state is a {type(state).__name__}, not a compressed one. Make it "
                "with the init of the optimizer that compress_state returned."
            )
        like, step = updates if params is None else params, state.rounding_step
        typed = variables.with_types(state.inner_state, lambda: _compress(inner.init(like), bits))
        old, structure = jax.tree.flatten(typed, is_stored)
        pairs = _pairs(structure, old)
        groups: dict[int, tuple[int, ...]] = {i: (i,) for i, x in enumerate(old) if is_stored(x)}
        groups |= {i: pair for pair in pairs for i in pair}
        seconds = {first: old[second] for first, second in pairs}

        def store(new: list[UpdatedLeaf]) -> list[Rounded]:
            if len(new) == 1:
                return [moments.round_alone(new[0], old[new[0].position], step)]
            i, j = (leaf.position for leaf in new)
            return moments.round_pair(new, (old[i], old[j]), step, count=pairs[i, j])

        def run(plain: PyTree) -> tuple[Any, Any]:
            return inner.update(updates, plain, params, **extra)

        full = [moments.decode(x, seconds.get(i)) if is_stored(x) else x for i, x in enumerate(old)]
        updates, after = update_and_store(run, full, structure, groups, store)
        after = jax.tree.unflatten(jax.tree.structure(state.inner_state), jax.tree.leaves(after))
        return updates, CompressedState(step + 1, after)

    return optax.GradientTransformationExtraArgs(init, update)


def compressed(state: PyTree, bits: int) -> CompressedState:
    """Converts a plain optimizer's state to the state of `compress_state` that goes on from it."""
    return CompressedState(jnp.zeros((), jnp.uint32), _compress(state, bits))


def saved_bytes(optimizer: optax.GradientTransformation, params: PyTree, bits: int) -> int:
    """Returns the bytes that `compress_state` saves for `params`, which may be abstract."""
    return saved_bytes_in(jax.eval_shape(with_extra_args(optimizer).init, params), bits)


def saved_bytes_in(tree: PyTree, bits: int) -> int:
    """Returns the bytes that `compress_state` would save of the optimizer states in any tree."""
    nodes = jax.tree.leaves(tree, lambda x: type(x) in _MOMENTS or _is_compressed(x))
    plain = [node for node in nodes if type(node) in _MOMENTS]
    # Only sizes matter here, and the arrays' mesh need not be the one that the caller has set.
    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), plain)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        small = jax.eval_shape(lambda x: _compress(x, bits), plain)
    before, after = (sum(map(byte_size, jax.tree.leaves(state))) for state in (plain, small))
    return before - after


def _pairs(structure: Any, leaves: list[Any]) -> dict[tuple[int, int], jax.Array]:
    """Maps the positions of each compressed first and second moment to their update count."""
    nodes = jax.tree.leaves(structure.unflatten(range(len(leaves))), _has_two_moments)
    return {
        (first, second): leaves[node.count]
        for node in filter(_has_two_moments, nodes)
        for first, second in zip(*map(jax.tree.leaves, (node.mu, node.nu)), strict=True)
        if is_stored(leaves[first]) and is_stored(leaves[second])
    }


def _has_two_moments(node: PyTree) -> bool:
    return len(_MOMENTS.get(type(node), ())) == 2


def _is_compressed(node: PyTree) -> bool:
    return isinstance(node, CompressedState)


def _compress(state: PyTree, bits: int) -> Any:
    """Quantizes the moments in a plain optimizer's state."""

    def quantize(x: Value, second: Any = None, *, signed: bool) -> Any:
        if jnp.size(x) < _SMALLEST or x.dtype not in _DTYPES:
            return x
        # Without the barrier XLA would fold the codes of a constant, which takes seconds an array.
        x = x * jax.lax.optimization_barrier(jnp.ones((), x.dtype))
        if isinstance(second, Packed):
            return packing.encode_relative(x, 0, second)
        if bits == 4 and (shape := packing.scales_shape(x)):
            return packing.encode(x, 0, signed=signed, blocks=shape)
        return quantization.encode(x, 0, signed=signed, blocks=blocks.scales_shape(x.shape))

    def quantize_all(*trees: PyTree, signed: bool) -> PyTree:
        return jax.tree.map(functools.partial(quantize, signed=signed), *trees)

    def visit(node: PyTree) -> Any:
        if _is_compressed(node):
            raise ConfigError(
                "The optimizer's state is already compressed. Use one compress_state, or "
                "MemoryConfig(compress_state=True), but not both."
            )
        if _has_two_moments(node):
            nu = quantize_all(node.nu, signed=False)
            return node._replace(mu=quantize_all(node.mu, nu, signed=True), nu=nu)
        if type(node) not in _MOMENTS:
            return node
        [(name, signed)] = _MOMENTS[type(node)].items()
        return node._replace(**{name: quantize_all(getattr(node, name), signed=signed)})

    return jax.tree.map(visit, state, is_leaf=lambda x: type(x) in _MOMENTS or _is_compressed(x))
