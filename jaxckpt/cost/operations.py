"""Turns a program's nodes into operations with a kind and a cost."""

import math
from collections.abc import Collection

from jaxckpt.cost.kernels import Kind, Op, Usage, simulate
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.program import PRODUCTS, Node, Program
from jaxckpt.ir.sharding import divided_like, exchange_of

_NAMES = {
    Kind.VIEW: """name stop_gradient copy copy_p reshape squeeze expand_dims sharding_constraint
        reshard pvary random_wrap random_unwrap reduce_precision""",
    Kind.FENCE: "optimization_barrier",
    Kind.CHEAP: """add add_any sub mul neg abs sign max min clamp and or xor not eq ne lt le gt ge
        select_n convert_element_type bitcast_convert_type integer_pow square floor ceil round
        is_finite shift_left shift_right_logical shift_right_arithmetic real imag complex conj
        one_minus_square""",
    Kind.MOVE: """broadcast_in_dim iota transpose slice dynamic_slice pad concatenate rev split
        gather stack unstack tile""",
    Kind.COSTLY: """exp exp2 expm1 log log1p tanh logistic div rem pow sqrt rsqrt cbrt sin cos tan
        asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma""",
    Kind.REDUCE: """reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin
        dynamic_update_slice""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# These cost about as much as a pass over their operands.
_ONE_PASS = (
    *("scatter", "cum", "reduce", "select_and_", "random_", "threefry", "rng_", "sort", "top_k"),
    *("approx_top_k", "fft", "igamma", "bessel", "polygamma", "regularized", "zeta", "nextafter"),
    *("shift_", "population_count", "clz", "device_put", "layout_constraint", "empty", "debug_"),
    *("psum", "pmax", "pmin", "ppermute", "pbroadcast", "all_", "axis_index", "platform_index"),
    *("new_ref", "get", "swap", "addupdate", "freeze", "unvmap", "nonbatchable", "nondiff"),
)
_CHEAP_ON_A_GPU = frozenset({"exp", "exp2", "div", "sqrt", "rsqrt"})
_ROW_ON_A_TPU = 2**13
# Vector operations an element, where one would be far off.
_COSTLY_STEPS = 12
_THREEFRY_STEPS = 120


def kind_of(node: Node, program: Program) -> Kind:
    kind = _KINDS.get(node.name, Kind.HEAVY)
    if node.name in ("broadcast_in_dim", "convert_element_type"):
        same_size = program.sizes[node.inputs[0]] == program.sizes[node.outputs[0]]
        return Kind.VIEW if same_size else kind
    return kind


def is_product(node: Node) -> bool:
    """Whether the node is, or calls, a matrix product or a convolution."""
    return node.name in PRODUCTS or any(
        inner.name in PRODUCTS for body in node.bodies for inner in body.walk()
    )


def is_unknown(node: Node) -> bool:
    """Whether nothing tells what the node costs, as with a kernel or a callback."""
    if node.name == "pallas_call":
        return node.params.get("cost_estimate") is None
    known = node.name in _KINDS or node.name in PRODUCTS or node.name.startswith(_ONE_PASS)
    return not (known or node.bodies) and bool(node.outputs)


def lower(program: Program, hardware: Hardware) -> tuple[list[tuple[Node, Op]], list[int]]:
    """The operations of an expanded program, and the sizes of all tensors that they name."""
    sizes = list(program.sizes)
    ops: list[tuple[Node, Op]] = []
    for node in program.nodes:
        inputs = list(node.inputs)
        for index in _copied_operands(node, program) if hardware.platform == "cpu" else ():
            sizes.append(sizes[inputs[index]])
            ops.append((node, Op(Kind.MOVE, (inputs[index],), (len(sizes) - 1,))))
            inputs[index] = len(sizes) - 1
        op = _operation(node, program, hardware)._replace(
            inputs=tuple(v for v in inputs if v not in program.literals or node.name == "remat2")
        )
        op = op._replace(kind=_fusing_kind(node, program, hardware.platform, op.kind))
        if op.kind == Kind.MOVE and len(op.outputs) > 1:
            ops.extend((node, op._replace(outputs=(v,))) for v in op.outputs)
        elif op.kind == Kind.VIEW and not op.inputs:
            ops.append((node, op._replace(kind=Kind.CHEAP)))
        else:
            ops.append((node, op))
    return ops, sizes


def measure(program: Program, hardware: Hardware, free: Collection[int]) -> tuple[Usage, float]:
    """The usage and the FLOPs of one run of an expanded program."""
    lowered, sizes = lower(program, hardware)
    ops = [op for _, op in lowered]
    usage = simulate(ops, sizes, hardware, results=program.outputs, free=free)
    return usage, sum(op.flops for op in ops)


def convolution_gradient_flops(program: Program, differentiated: Collection[int]) -> float:
    """The FLOPs of the gradients of those convolutions that lie in no loop or branch."""
    active, flops = set(differentiated), 0.0
    for node in program.nodes:
        if operands := sum(v in active for v in node.inputs):
            active.update(node.outputs)
            if node.name == "conv_general_dilated":
                flops += operands * _product_flops(node, program) / program.shards(node.outputs[0])
            elif node.name == "remat2":
                (body,) = node.bodies
                inner = [b for v, b in zip(node.inputs, body.inputs, strict=True) if v in active]
                flops += convolution_gradient_flops(body, inner)
    return flops


def _operation(node: Node, program: Program, hardware: Hardware) -> Op:
    if node.name == "remat2":  # An expanded program keeps only its barrier.
        return Op(Kind.FENCE, node.inputs, node.outputs)
    op = Op(kind_of(node, program), node.inputs, node.outputs)
    if op.kind in (Kind.VIEW, Kind.FENCE, Kind.MOVE):
        return op
    if node.name in PRODUCTS:
        exchange = exchange_of(node, program)
        flops = _product_flops(node, program) / exchange.devices
        half = program.avals[node.inputs[0]].dtype.itemsize < 4
        rate = hardware.half_flops if half else hardware.flops
        # A CPU first packs the second operand, which is what small microbatches cost there.
        packed = program.sizes[node.inputs[1]] if hardware.platform == "cpu" else 0
        # Devices talk while they compute. With few rows the talking takes longer.
        seconds = max(flops / rate, exchange.traffic / hardware.link)
        seconds += 2 * packed / hardware.bandwidth
        return op._replace(flops=flops, seconds=seconds, scratch=exchange.scratch)
    if is_unknown(node) or node.name == "pallas_call":
        flops = _opaque_flops(node, program)
        half = any(
            getattr(program.avals[v], "dtype", None) in ("bfloat16", "float16") for v in op.inputs
        )
        return op._replace(
            flops=flops, seconds=flops / (hardware.half_flops if half else hardware.flops)
        )
    if op.kind == Kind.HEAVY and node.bodies:
        return _call(op, node, hardware)
    shapes = {v: getattr(program.avals[v], "shape", ()) for v in node.inputs + node.outputs}
    elements = max((math.prod(s) // program.shards(v) for v, s in shapes.items()), default=0)
    steps = _COSTLY_STEPS if op.kind >= Kind.COSTLY and op.kind != Kind.REDUCE else 1
    if node.name in ("random_bits", "threefry2x32"):
        steps = _THREEFRY_STEPS
        if hardware.platform == "cpu":  # A loop over rounds, which holds both halves twice.
            op = op._replace(scratch=12 * elements)
        elif len(node.outputs) == 1:
            op = op._replace(kind=Kind.COSTLY)
    return op._replace(flops=elements, seconds=elements * steps / hardware.vector_flops)


def _fusing_kind(node: Node, program: Program, platform: str, kind: Kind) -> Kind:
    """An accelerator's compiler fuses more than a CPU's, as its memory is slow beside its cores."""
    if platform == "gpu" and node.name in _CHEAP_ON_A_GPU:
        return Kind.CHEAP
    if platform != "cpu" and node.name == "scatter-add":
        # To a TPU, picking one element of each row is a comparison.
        picks = platform == "tpu" and node.params["dimension_numbers"].operand_batching_dims
        return Kind.MOVE if picks else Kind.REDUCE
    if platform != "tpu":
        return kind
    if node.name in PRODUCTS:  # They compute their operands as they read them.
        return Kind.REDUCE
    if kind != Kind.COSTLY or node.name not in _KINDS:
        return kind
    # Only a softmax is stored, if a row of it fits on the chip.
    row = math.prod(program.avals[node.outputs[0]].shape[-1:])
    return kind if node.name == "div" and row <= _ROW_ON_A_TPU else Kind.CHEAP


def _call(op: Op, node: Node, hardware: Hardware) -> Op:
    """A loop or branch, priced by its dearest body. A `while` counts as one iteration."""
    repeats = node.params["length"] if node.name == "scan" else 1
    bodies = map(divided_like, node.expanded_bodies(), node.bodies)
    runs = [measure(body, hardware, body.inputs) for body in bodies]
    return op._replace(
        flops=repeats * max(flops for _, flops in runs),
        seconds=repeats * max(usage.seconds for usage, _ in runs),
        scratch=max(usage.peak for usage, _ in runs),
    )


def _opaque_flops(node: Node, program: Program) -> float:
    """A kernel's own estimate, or else what attention would cost on its largest array.

    That is two products along the longest axis but the batch's. It errs on the dear side, so that
    the result is kept where there is room.
    """
    if estimate := node.params.get("cost_estimate"):
        return float(estimate.flops)
    shapes = {v: getattr(program.avals[v], "shape", ()) for v in node.inputs + node.outputs}
    elements = max(math.prod(shape) // program.shards(v) for v, shape in shapes.items())
    return 4.0 * elements * max((n for shape in shapes.values() for n in shape[1:]), default=1)


def _product_flops(node: Node, program: Program) -> float:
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


def _copied_operands(node: Node, program: Program) -> list[int]:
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
