"""Answers the questions about a node that its parameters decide."""

import math
import pathlib
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxckpt.ir.flow import downstream
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program

_LABELS = {"dot_general": "matmul", "conv_general_dilated": "conv", "convert_element_type": "cast"}
_TILES = "jaxckpt.tiles."
# The scope of a `cond` whose last branch is a fallback, and so does not count towards its time.
RARE_BRANCH = "jaxckpt.rare_branch"


def label(node: Node) -> str:
    """What users call it. A function with a derivative of its own, like `relu`, has its name."""
    inner = node.bodies[0].nodes if node.name.startswith("custom_") and node.bodies else ()
    if holds_tiles(node):
        return "fused attention" if node.is_a(Op.OUR_KERNEL) else "tiles"
    if inner:
        return inner[0].frames[0].name if inner[0].frames else label(inner[-1])
    return _LABELS.get(node.name, node.name)


def given_name(node: Node) -> str:
    """The name, if the node is a `checkpoint_name`."""
    return str(node.params["name"]) if node.is_a(Op.NAME) else ""


def tile_scope(iterations: int = 1) -> str:
    """The name for a loop over tiles. A `while` loop gives the `iterations` that it expects."""
    return f"{_TILES}{iterations}"


def loops_over_tiles(node: Node) -> bool:
    is_loop = node.is_a(Op.SCAN, Op.WHILE) and bool(node.frames)
    return is_loop and node.frames[-1].name.startswith(_TILES)


def has_rare_branch(node: Node) -> bool:
    return node.is_a(Op.COND) and bool(node.frames) and node.frames[-1].name == RARE_BRANCH


def holds_tiles(node: Node) -> bool:
    """Whether the node is a tiled region."""
    if node.is_a(Op.OUR_PASS, Op.OUR_KERNEL):
        return True
    return node.is_a(Op.CUSTOM_DERIVATIVE) and any(map(loops_over_tiles, node.bodies[0].nodes))


def iterations(node: Node) -> int:
    """How often the node runs its body. A `while` of the user's counts as one iteration."""
    if node.is_a(Op.SCAN):
        return int(node.params["length"])
    return int(node.frames[-1].name.removeprefix(_TILES)) if loops_over_tiles(node) else 1


def kept_range(node: Node, program: Program) -> tuple[int, int, int] | None:
    """The dimension, start and stop of a slice that shortens only that one, without a stride."""
    if node.name != "slice" or any(step != 1 for step in node.params["strides"] or ()):
        return None
    before, after = program.shape(node.inputs[0]), program.shape(node.outputs[0])
    dim, *others = [d for d in range(len(before)) if before[d] != after[d]] or (0, 0)
    keys = ("start_indices", "limit_indices")
    return None if others else (dim, int(node.params[keys[0]][dim]), int(node.params[keys[1]][dim]))


def counted_axis(node: Node) -> int | None:
    """The axis along which the node counts, if it is an `iota`."""
    return node.params["dimension"] if node.name == "iota" else None


def running_axis(node: Node) -> int | None:
    """The axis along which the node sums, if it is a `cumsum` from the front."""
    return node.params["axis"] if node.name == "cumsum" and not node.params["reverse"] else None


def is_jax_function(node: Node) -> bool:
    """Whether a node with a custom derivative is one of JAX's own, and so has the true one."""
    return defining_file(node).is_relative_to(jax.__path__[0])


def is_our_function(node: Node) -> bool:
    """Whether a node with a custom derivative is this package's, as a rounded softmax is."""
    return defining_file(node).is_relative_to(pathlib.Path(__file__).parents[1])


def casts_below_16_bits(node: Node) -> bool:
    return node.is_a(Op.CAST) and node.params["new_dtype"].itemsize < 2


def defining_file(node: Node) -> pathlib.Path:
    """Returns the source file of the function with a custom derivative that `node` calls."""
    return pathlib.Path(node.params["call_jaxpr"].jaxpr.debug_info.func_filename or "")


def sets_type(node: Node) -> bool:
    return node.is_a(Op.CAST) or node.params.get("out_dtype") is not None


def axes_restored(total: Node, spread: Node, rank: int) -> tuple[int, ...] | None:
    """The axes of a sum, if the broadcast `spread` puts them back as `keepdims` does."""
    axes = tuple(total.params["axes"])
    others = tuple(axis for axis in range(rank) if axis not in axes)
    return axes if tuple(spread.params["broadcast_dimensions"]) == others else None


def repeats(node: Node, program: Program, v: int) -> bool:
    """Whether the node may read an element of `v` many times. Its gradient is then a sum."""
    if node.name == "gather":
        # One pick from each row, as of a label's logit, cannot repeat.
        rows = node.params["dimension_numbers"].start_indices_batching_dims
        picks = (n for dim, n in enumerate(program.shape(node.inputs[1])[:-1]) if dim not in rows)
        return not node.params["unique_indices"] and any(n > 1 for n in picks)
    if node.name in ("reduce_window_max", "reduce_window_min"):
        windows = zip(node.params["window_dimensions"], node.params["window_strides"], strict=True)
        return any(size > stride for size, stride in windows)
    joins = node.name in ("concatenate", "dynamic_update_slice", "pad", "stack")
    return not joins and program.avals[v].size < program.avals[node.outputs[0]].size


def scatters_within_rows(node: Node) -> bool:
    return bool(node.params["dimension_numbers"].operand_batching_dims)


def picked_axis(node: Node, program: Program) -> int | None:
    """The axis along which a scatter adds to one element of each row, as for a label's logit."""
    if not node.is_a(Op.SCATTER_ADD) or node.params["mode"] == lax.GatherScatterMode.CLIP:
        return None
    numbers, (total, places, updates) = node.params["dimension_numbers"], node.inputs
    rows = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    if len(numbers.scatter_dims_to_operand_dims) != 1 or any(list(x) != sorted(x) for x in rows):
        return None
    (axis,), count = (
        numbers.scatter_dims_to_operand_dims,
        math.prod(program.shape(total)[d] for d in rows[0]),
    )
    sizes = {program.avals[places].size, program.avals[updates].size, count}
    is_all = count * program.shape(total)[axis] == program.avals[total].size
    return axis if is_all and len(sizes) == 1 else None


def declared_flops(node: Node) -> float | None:
    """A kernel's own estimate."""
    estimate = node.params.get("cost_estimate")
    return None if estimate is None else float(estimate.flops)


def kernel_cost(node: Node) -> KernelCost:
    """Returns the cost that one of our fused kernels was given."""
    return node.params["cost"]


def mapped_specs(program: Program) -> Iterator[PartitionSpec]:
    """Yields the partition specs of the arguments and results of every `shard_map`."""
    for node in program.walk():
        if node.name == "shard_map":
            yield from (*node.params["in_specs"], *node.params["out_specs"])


def exchanges_along(node: Node, dims: Sequence[int | None]) -> bool:
    """Whether a `shard_map` sends other devices its parts of these dimensions of its operands."""
    if node.name != "shard_map":
        return False
    (body,), cut = node.bodies, [(i, dim) for i, dim in enumerate(dims) if dim is not None]
    names = set(
        jax.tree.leaves([tuple(node.params["in_specs"][i])[dim : dim + 1] for i, dim in cut])
    )
    reached = downstream(body.nodes, (body.inputs[i] for i, _ in cut))
    return any(
        inner.name.startswith(("all_gather", "ppermute"))
        and names.intersection(jax.tree.leaves(inner.params["axis_name"]))
        and reached.intersection(inner.inputs)
        for inner in body.nodes
    )


def asks_for_precision(product: Node) -> bool:
    precision = product.params["precision"]
    asked = precision if isinstance(precision, tuple) else (precision,)
    return any(p not in (None, lax.Precision.DEFAULT) for p in asked)


def matmul_dims(node: Node) -> tuple[list[int], list[int], list[int]] | None:
    """A name for each dimension of a matmul's operands and result, as `einsum` would take them."""
    if node.name != "dot_general":
        return None
    contracted, batch = node.params["dimension_numbers"]
    ranks = [var.aval.ndim for var in node.eqn.invars]  # type: ignore[attr-defined]
    paired = dict(zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0]), strict=True))
    lhs, rhs = list(range(ranks[0])), [paired.get(d, ranks[0] + d) for d in range(ranks[1])]
    return lhs, rhs, [*batch[0], *(n for n in lhs + rhs if n not in paired.values())]


def has_policy(checkpoint: Node) -> bool:
    return checkpoint.params["policy"] is not None


def with_result_type(product: Node, dtype: DTypeLike) -> Node:
    return product.with_changed(preferred_element_type=dtype, precision=None)


def is_of_vectors(product: Node, program: Program) -> bool:
    """Whether it is an outer product, or an inner product for each row."""
    if product.name != "dot_general":
        return False
    lhs = program.shape(product.inputs[0])
    (contracted, _), (batch, _) = product.params["dimension_numbers"]
    depth, rows = (math.prod(lhs[i] for i in axes) for axes in (contracted, batch))
    return depth <= 1 or program.avals[product.outputs[0]].size <= rows


def multiplied_as(product: Node, program: Program) -> tuple[str, int]:
    """Returns the format in which a matmul multiplies, and in how many passes.

    The format is "half" for 16 bits or fewer, "tf32", or the name of a float32 `lax.Precision`.
    """
    asked = product.params["precision"]
    if isinstance(asked, lax.DotAlgorithm):
        is_half = jax.numpy.dtype(asked.lhs_precision_type).itemsize < 4
        return "half" if is_half else "highest", asked.num_primitive_operations
    if isinstance(asked, lax.DotAlgorithmPreset) and asked != lax.DotAlgorithmPreset.DEFAULT:
        # A preset's name starts with its operands' type, and may end in its passes: "TF32_..._X3".
        formats = {"TF32": "tf32", "F32": "highest", "F64": "highest"}
        passes = int(asked.name.partition("_X")[2] or 1)
        return formats.get(asked.name.partition("_")[0], "half"), passes
    if program.avals[product.inputs[0]].dtype.itemsize < 4:
        return "half", 1
    levels = asked if isinstance(asked, tuple) else (lax.Precision.DEFAULT,)
    return max(levels, key=lambda level: level.value).name.lower(), 1


def matmul_flops(node: Node, program: Program) -> float:
    lhs, rhs = (program.avals[v].shape for v in node.inputs[:2])
    results = math.prod(program.avals[node.outputs[0]].shape)
    if node.name == "dot_general":
        (contracted, _), _ = node.params["dimension_numbers"]
        return 2.0 * results * math.prod(lhs[axis] for axis in contracted)
    if node.name == "conv_general_dilated":
        features = rhs[node.params["dimension_numbers"].rhs_spec[0]]
        taps = math.prod(rhs) / max(features, 1) / math.prod(node.params["lhs_dilation"])
        return 2.0 * results * taps
    return 2.0 * results * lhs[-1]


def columns(node: Node, program: Program) -> int:
    """The features of a convolution's result that are made from the same patch of its input."""
    features = program.shape(node.inputs[1])[node.params["dimension_numbers"].rhs_spec[0]]
    groups = node.params["feature_group_count"] * node.params["batch_group_count"]
    return max(features // groups, 1)


def copied_operands(node: Node, program: Program) -> list[int]:
    """The operands that a CPU first copies into the layout that its library routines take."""
    if node.name == "conv_general_dilated":
        numbers = node.params["dimension_numbers"]
        rank = len(numbers.lhs_spec)
        channels_last = (0, rank - 1, *range(1, rank - 1))
        return [] if tuple(numbers.lhs_spec) == channels_last else [0]
    if node.name != "dot_general":
        return []
    contracted, batch = node.params["dimension_numbers"]
    copied = []
    for side in (0, 1):
        axes = list(range(len(program.avals[node.inputs[side]].shape)))
        rest = [a for a in axes if a not in (*batch[side], *contracted[side])]
        layouts = [[*batch[side], *rest, *contracted[side]]]
        if side == 1:
            layouts.append([*batch[side], *contracted[side], *rest])
        if axes not in layouts:
            copied.append(side)
    return copied
