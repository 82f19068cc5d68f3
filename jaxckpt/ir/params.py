"""Answers questions about a node that depend on its parameters.

JAX's parameters are not a stable interface, so no other folder reads them.
"""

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
    """Returns the name by which users know a node, such as "matmul" or "relu"."""
    inner = node.bodies[0].nodes if node.name.startswith("custom_") and node.bodies else ()
    if holds_tiles(node):
        return "fused attention" if node.is_a(Op.OUR_KERNEL) else "tiles"
    if inner:
        return inner[0].frames[0].name if inner[0].frames else label(inner[-1])
    return _LABELS.get(node.name, node.name)


def given_name(node: Node) -> str:
    """Returns the name that a `checkpoint_name` node gives, or "" for any other node."""
    return str(node.params["name"]) if node.is_a(Op.NAME) else ""


def tile_scope(iterations: int = 1) -> str:
    """Returns the name of the scope that marks a loop over tiles.

    A `while` loop has no length, so the name holds the number of `iterations` that it expects.
    """
    return f"{_TILES}{iterations}"


def loops_over_tiles(node: Node) -> bool:
    """Returns whether a node is a loop that was traced directly inside a `tile_scope`."""
    is_loop = node.is_a(Op.SCAN, Op.WHILE) and bool(node.frames)
    return is_loop and node.frames[-1].name.startswith(_TILES)


def has_rare_branch(node: Node) -> bool:
    """Returns whether a node is a `cond` that was traced directly inside `RARE_BRANCH`."""
    return node.is_a(Op.COND) and bool(node.frames) and node.frames[-1].name == RARE_BRANCH


def holds_tiles(node: Node) -> bool:
    """Returns whether a node runs a tiled region or a fused kernel."""
    if node.is_a(Op.OUR_PASS, Op.OUR_KERNEL):
        return True
    return node.is_a(Op.CUSTOM_DERIVATIVE) and any(map(loops_over_tiles, node.bodies[0].nodes))


def iterations(node: Node) -> int:
    """Returns how often a node runs its body. A user's `while` counts as one iteration."""
    if node.is_a(Op.SCAN):
        return int(node.params["length"])
    return int(node.frames[-1].name.removeprefix(_TILES)) if loops_over_tiles(node) else 1


def kept_range(node: Node, program: Program) -> tuple[int, int, int] | None:
    """Returns the dimension, start and stop of a slice that cuts one dimension with no stride."""
    if node.name != "slice" or any(step != 1 for step in node.params["strides"] or ()):
        return None
    before, after = program.shape(node.inputs[0]), program.shape(node.outputs[0])
    dims = [d for d in range(len(before)) if before[d] != after[d]]
    starts, stops = node.params["start_indices"], node.params["limit_indices"]
    return (dims[0], int(starts[dims[0]]), int(stops[dims[0]])) if len(dims) == 1 else None


def counted_axis(node: Node) -> int | None:
    """Returns the axis along which an `iota` counts, or None for any other node."""
    return node.params["dimension"] if node.name == "iota" else None


def running_axis(node: Node) -> int | None:
    """Returns the axis of a `cumsum` from the front, or None for any other node."""
    return node.params["axis"] if node.name == "cumsum" and not node.params["reverse"] else None


def is_jax_function(node: Node) -> bool:
    """Returns whether a custom derivative is one of JAX's own, and so is the true derivative."""
    return defining_file(node).is_relative_to(jax.__path__[0])


def is_our_function(node: Node) -> bool:
    """Returns whether a custom derivative is this package's, as a rounded softmax's is."""
    return defining_file(node).is_relative_to(pathlib.Path(__file__).parents[1])


def casts_below_16_bits(node: Node) -> bool:
    """Returns whether a node casts to a dtype of one byte or less."""
    return node.is_a(Op.CAST) and node.params["new_dtype"].itemsize < 2


def defining_file(node: Node) -> pathlib.Path:
    """Returns the source file of the function with a custom derivative that `node` calls."""
    return pathlib.Path(node.params["call_jaxpr"].jaxpr.debug_info.func_filename or "")


def sets_type(node: Node) -> bool:
    """Returns whether a node's parameters name the dtype of its result."""
    return node.is_a(Op.CAST) or node.params.get("out_dtype") is not None


def axes_restored(total: Node, spread: Node, rank: int) -> tuple[int, ...] | None:
    """Returns the axes of the sum `total`, if the broadcast `spread` acts as `keepdims` would.

    `rank` is that of the sum's operand.
    """
    axes = tuple(total.params["axes"])
    others = tuple(axis for axis in range(rank) if axis not in axes)
    return axes if tuple(spread.params["broadcast_dimensions"]) == others else None


def repeats(node: Node, program: Program, v: int) -> bool:
    """Returns whether a node may read an element of `v` many times, making its gradient a sum."""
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
    """Returns whether a scatter has batching dimensions, so that updates stay in their rows."""
    return bool(node.params["dimension_numbers"].operand_batching_dims)


def picked_axis(node: Node, program: Program) -> int | None:
    """Returns the axis along which a scatter adds to one element of each row, if it does so.

    The gradient of picking a label's logit is such a scatter.
    """
    if not node.is_a(Op.SCATTER_ADD) or node.params["mode"] == lax.GatherScatterMode.CLIP:
        return None
    numbers, (total, places, updates) = node.params["dimension_numbers"], node.inputs
    rows = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    if len(numbers.scatter_dims_to_operand_dims) != 1 or any(list(x) != sorted(x) for x in rows):
        return None
    (axis,) = numbers.scatter_dims_to_operand_dims
    count = math.prod(program.shape(total)[d] for d in rows[0])
    sizes = {program.avals[places].size, program.avals[updates].size, count}
    is_all = count * program.shape(total)[axis] == program.avals[total].size
    return axis if is_all and len(sizes) == 1 else None


def declared_flops(node: Node) -> float | None:
    """Returns the FLOPs in a Pallas kernel's own cost estimate, if it has one."""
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
    """Returns whether a `shard_map` sends parts of these dimensions to other devices.

    `dims` has one dimension for each operand, or None.
    """
    if node.name != "shard_map":
        return False
    (body,), cut = node.bodies, [(i, dim) for i, dim in enumerate(dims) if dim is not None]
    specs = [tuple(node.params["in_specs"][i])[dim : dim + 1] for i, dim in cut]
    names = set(jax.tree.leaves(specs))
    reached = downstream(body.nodes, (body.inputs[i] for i, _ in cut))
    return any(
        inner.name.startswith(("all_gather", "ppermute"))
        and names.intersection(jax.tree.leaves(inner.params["axis_name"]))
        and reached.intersection(inner.inputs)
        for inner in body.nodes
    )


def asks_for_precision(matmul: Node) -> bool:
    """Returns whether a matmul asks for anything but the default precision."""
    precision = matmul.params["precision"]
    asked = precision if isinstance(precision, tuple) else (precision,)
    return any(p not in (None, lax.Precision.DEFAULT) for p in asked)


def matmul_dims(node: Node) -> tuple[list[int], list[int], list[int]] | None:
    """Numbers the dimensions of a `dot_general`'s operands and result, as `einsum` takes them."""
    if node.name != "dot_general":
        return None
    contracted, batch = node.params["dimension_numbers"]
    ranks = [var.aval.ndim for var in node.eqn.invars]  # type: ignore[attr-defined]
    paired = dict(zip((*contracted[1], *batch[1]), (*contracted[0], *batch[0]), strict=True))
    lhs, rhs = list(range(ranks[0])), [paired.get(d, ranks[0] + d) for d in range(ranks[1])]
    return lhs, rhs, [*batch[0], *(n for n in lhs + rhs if n not in paired.values())]


def has_policy(checkpoint: Node) -> bool:
    """Returns whether a `jax.checkpoint` node was given a policy."""
    return checkpoint.params["policy"] is not None


def with_result_type(matmul: Node, dtype: DTypeLike) -> Node:
    """Returns a matmul that gives `dtype` and uses the default precision."""
    return matmul.with_changed(preferred_element_type=dtype, precision=None)


def is_of_vectors(matmul: Node, program: Program) -> bool:
    """Returns whether a matmul is only an outer product, or one inner product for each row."""
    if matmul.name != "dot_general":
        return False
    lhs = program.shape(matmul.inputs[0])
    (contracted, _), (batch, _) = matmul.params["dimension_numbers"]
    depth, rows = (math.prod(lhs[i] for i in axes) for axes in (contracted, batch))
    return depth <= 1 or program.avals[matmul.outputs[0]].size <= rows


def multiplied_as(matmul: Node, program: Program) -> tuple[str, int]:
    """Returns the format in which a matmul multiplies, and in how many passes.

    The format is "half" for 16 bits or fewer, "tf32", or the name of a float32 `lax.Precision`.
    """
    asked = matmul.params["precision"]
    if isinstance(asked, lax.DotAlgorithm):
        is_half = jax.numpy.dtype(asked.lhs_precision_type).itemsize < 4
        return "half" if is_half else "highest", asked.num_primitive_operations
    if isinstance(asked, lax.DotAlgorithmPreset) and asked != lax.DotAlgorithmPreset.DEFAULT:
        # A preset's name starts with its operands' type, and may end in its passes: "TF32_..._X3".
        formats = {"TF32": "tf32", "F32": "highest", "F64": "highest"}
        passes = int(asked.name.partition("_X")[2] or 1)
        return formats.get(asked.name.partition("_")[0], "half"), passes
    if program.avals[matmul.inputs[0]].dtype.itemsize < 4:
        return "half", 1
    levels = asked if isinstance(asked, tuple) else (lax.Precision.DEFAULT,)
    return max(levels, key=lambda level: level.value).name.lower(), 1


def matmul_flops(node: Node, program: Program) -> float:
    """Counts the FLOPs of a whole matmul or convolution, with two for each multiply-add."""
    lhs, rhs = map(program.shape, node.inputs[:2])
    if node.name == "dot_general":
        depth: float = math.prod(lhs[axis] for axis in node.params["dimension_numbers"][0][0])
    elif node.name == "conv_general_dilated":
        features = rhs[node.params["dimension_numbers"].rhs_spec[0]]
        depth = math.prod(rhs) / max(features, 1) / math.prod(node.params["lhs_dilation"])
    else:
        numbers = node.params["ragged_dot_dimension_numbers"]
        summed = numbers.dot_dimension_numbers[0][0]
        depth = math.prod(lhs[axis] for axis in summed)
        if numbers.lhs_ragged_dimensions[0] in summed:  # Each row adds to one group's result.
            depth /= max(program.shape(node.inputs[2])[-1], 1)
    return 2.0 * math.prod(program.shape(node.outputs[0])) * depth


def columns(node: Node, program: Program) -> int:
    """Counts the features of a convolution's result that are made from one patch of its input."""
    features = program.shape(node.inputs[1])[node.params["dimension_numbers"].rhs_spec[0]]
    groups = node.params["feature_group_count"] * node.params["batch_group_count"]
    return max(features // groups, 1)


def copied_operands(node: Node, program: Program) -> list[int]:
    """Lists the positions of the operands that a CPU first copies into its library's layout."""
    if node.name == "conv_general_dilated":
        layout = tuple(node.params["dimension_numbers"].lhs_spec)
        channels_last = (0, len(layout) - 1, *range(1, len(layout) - 1))
        return [] if layout == channels_last else [0]
    if node.name != "dot_general":
        return []
    copied = []
    for side, (summed, batch) in enumerate(zip(*node.params["dimension_numbers"], strict=True)):
        axes = list(range(len(program.shape(node.inputs[side]))))
        rest = [a for a in axes if a not in (*batch, *summed)]
        # Only the second operand may be taken transposed.
        if axes != [*batch, *rest, *summed] and (side == 0 or axes != [*batch, *summed, *rest]):
            copied.append(side)
    return copied
