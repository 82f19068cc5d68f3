"""Turns a program's nodes into operations with a kind and a cost."""

import math
from collections.abc import Collection

from jaxckpt.cost.kernels import Fusion, Operation, Usage, simulate
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir import nesting, params
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.sharding import divided_like, exchange_of

_FUSION = {
    Op.VIEW: Fusion.VIEW,
    Op.BARRIER: Fusion.FENCE,
    Op.CHEAP: Fusion.CHEAP,
    Op.MOVE: Fusion.MOVE,
    Op.COSTLY: Fusion.COSTLY,
    Op.FUSES_OPERANDS: Fusion.REDUCE,
}
_ROW_ON_A_TPU = 2**13
# Vector operations an element, where one would be far off.
_COSTLY_STEPS = 12
_THREEFRY_STEPS = 120


def kind_of(node: Node, program: Program) -> Fusion:
    kind = next((_FUSION[op] for op in node.families if op in _FUSION), Fusion.HEAVY)
    if node.is_a(Op.BROADCAST, Op.CAST):
        same_size = program.sizes[node.inputs[0]] == program.sizes[node.outputs[0]]
        return Fusion.VIEW if same_size else kind
    return kind


def is_matmul(node: Node) -> bool:
    """Whether the node is, or calls, a matrix product or a convolution."""
    return any(inner.is_a(Op.MATMUL) for inner in node.walk())


def is_unknown(node: Node) -> bool:
    """Whether nothing tells what the node costs, as with a kernel or a callback."""
    if node.is_a(Op.KERNEL):
        return params.declared_flops(node) is None
    known = node.is_a(*_FUSION, Op.MATMUL, Op.ONE_PASS, Op.OUR_KERNEL)
    return not (known or node.bodies) and bool(node.outputs)


def lower(program: Program, hardware: Hardware) -> tuple[list[tuple[Node, Operation]], list[int]]:
    """The operations of an expanded program, and the sizes of all tensors that they name."""
    sizes = list(program.sizes)
    ops: list[tuple[Node, Operation]] = []
    for node in program.nodes:
        inputs = list(node.inputs)
        for index in params.copied_operands(node, program) if hardware.platform == "cpu" else ():
            sizes.append(sizes[inputs[index]])
            ops.append((node, Operation(Fusion.MOVE, (inputs[index],), (len(sizes) - 1,))))
            inputs[index] = len(sizes) - 1
        if params.loops_over_tiles(node):  # Its results take the place of the carries.
            inputs = [v for i, v in enumerate(inputs) if i not in nesting.wiring(node).carries]
        op = _operation(node, program, hardware)._replace(
            inputs=tuple(v for v in inputs if v not in program.literals or node.is_a(Op.CHECKPOINT))
        )
        op = op._replace(kind=_fusing_kind(node, program, hardware.platform, op.kind))
        if op.kind == Fusion.MOVE and len(op.outputs) > 1:
            ops.extend((node, op._replace(outputs=(v,))) for v in op.outputs)
        elif op.kind == Fusion.VIEW and not op.inputs:
            ops.append((node, op._replace(kind=Fusion.CHEAP)))
        else:
            ops.append((node, op))
    return ops, sizes


def measure(program: Program, hardware: Hardware, free: Collection[int]) -> tuple[Usage, float]:
    """The usage and the FLOPs of one run of an expanded program."""
    lowered, sizes = lower(program, hardware)
    ops = [op for _, op in lowered]
    usage = simulate(ops, sizes, hardware, results=program.outputs, free=free)
    return usage, sum(op.flops for op in ops)


def kernel_seconds(cost: KernelCost, hardware: Hardware) -> float:
    """Estimates a fused kernel's time, without that of reading and writing its operands."""
    return cost.flops / (cost.efficiency * hardware.half_flops)


def convolution_gradient_flops(program: Program, differentiated: Collection[int]) -> float:
    """The FLOPs of the gradients of those convolutions that lie in no loop or branch."""
    active, flops = downstream(program.nodes, differentiated), 0.0
    for node in program.nodes:
        if operands := sum(v in active for v in node.inputs):
            if node.is_a(Op.CONVOLUTION):
                flops += (
                    operands * params.matmul_flops(node, program) / program.shards(node.outputs[0])
                )
            elif node.is_a(Op.CHECKPOINT):
                (body,) = node.bodies
                inner = [b for v, b in node.entering(body) if v in active]
                flops += convolution_gradient_flops(body, inner)
    return flops


def _operation(node: Node, program: Program, hardware: Hardware) -> Operation:
    if node.is_a(Op.CHECKPOINT):  # An expanded program keeps only its barrier.
        return Operation(Fusion.FENCE, node.inputs, node.outputs)
    op = Operation(kind_of(node, program), node.inputs, node.outputs)
    if op.kind in (Fusion.VIEW, Fusion.FENCE, Fusion.MOVE):
        return op
    if node.is_a(Op.MATMUL):
        exchange = exchange_of(node, program)
        flops = params.matmul_flops(node, program) / exchange.devices
        rate = hardware.matmul_flops(*params.multiplied_as(node, program))
        # A CPU first packs the second operand, which is what small microbatches cost there.
        packed = program.sizes[node.inputs[1]] if hardware.platform == "cpu" else 0
        # Devices talk while they compute. With few rows the talking takes longer.
        seconds = max(flops / rate, exchange.traffic / hardware.link)
        seconds += 2 * packed / hardware.bandwidth
        if node.is_a(Op.CONVOLUTION) and hardware.platform == "cpu":
            # It gathers every patch in float32, which outweighs the product if features are few.
            seconds += 4 * flops / (2 * params.columns(node, program)) / hardware.bandwidth
        return op._replace(flops=flops, seconds=seconds, scratch=exchange.scratch)
    if node.is_a(Op.OUR_KERNEL):
        cost = params.kernel_cost(node)
        seconds = kernel_seconds(cost, hardware)
        return op._replace(flops=cost.flops, seconds=seconds, scratch=cost.scratch)
    if is_unknown(node) or node.is_a(Op.KERNEL):
        flops = _opaque_flops(node, program)
        half = any(
            getattr(program.avals[v], "dtype", None) in ("bfloat16", "float16") for v in op.inputs
        )
        return op._replace(
            flops=flops, seconds=flops / (hardware.half_flops if half else hardware.flops)
        )
    if op.kind == Fusion.HEAVY and node.bodies:
        return _call(op, node, hardware)
    shapes = {v: program.shape(v) for v in node.inputs + node.outputs}
    elements = max((math.prod(s) // program.shards(v) for v, s in shapes.items()), default=0)
    steps = _COSTLY_STEPS if op.kind >= Fusion.COSTLY and op.kind != Fusion.REDUCE else 1
    if node.is_a(Op.RANDOM_BITS, Op.THREEFRY):
        steps = _THREEFRY_STEPS
        if hardware.platform == "cpu":  # A loop over rounds, which holds both halves twice.
            op = op._replace(scratch=12 * elements)
        elif len(node.outputs) == 1:
            op = op._replace(kind=Fusion.COSTLY)
    return op._replace(flops=elements, seconds=elements * steps / hardware.vector_flops)


def _fusing_kind(node: Node, program: Program, platform: str, kind: Fusion) -> Fusion:
    """An accelerator's compiler fuses more than a CPU's, as its memory is slow beside its cores."""
    if platform == "gpu" and node.is_a(Op.CHEAP_ON_A_GPU):
        return Fusion.CHEAP
    if platform != "cpu" and node.is_a(Op.SCATTER_ADD):
        # To a TPU, picking one element of each row is a comparison.
        picks = platform == "tpu" and params.scatters_within_rows(node)
        return Fusion.MOVE if picks else Fusion.REDUCE
    if platform != "tpu":
        return kind
    if node.is_a(Op.MATMUL):  # They compute their operands as they read them.
        return Fusion.REDUCE
    if kind != Fusion.COSTLY or not node.is_a(Op.COSTLY):
        return kind
    # Only a softmax is stored, if a row of it fits on the chip.
    row = math.prod(program.avals[node.outputs[0]].shape[-1:])
    return kind if node.is_a(Op.DIV) and row <= _ROW_ON_A_TPU else Fusion.CHEAP


def _call(op: Operation, node: Node, hardware: Hardware) -> Operation:
    """A loop or branch, priced by its dearest body."""
    repeats = params.iterations(node)
    bodies = map(divided_like, node.expanded_bodies(), node.bodies)
    if params.loops_over_tiles(node):
        runs = [_measure_tile(body, hardware) for body in bodies]
    else:
        runs = [measure(body, hardware, body.inputs) for body in bodies]
    usual = runs[:-1] if params.has_rare_branch(node) else runs
    seconds = max(usage.seconds for usage, _ in usual)
    if node.is_a(Op.WHILE, Op.COND):
        seconds += hardware.round_trip
    return op._replace(
        flops=repeats * max(flops for _, flops in usual),
        seconds=repeats * seconds,
        scratch=max(usage.peak for usage, _ in runs),
    )


def _measure_tile(body: Program, hardware: Hardware) -> tuple[Usage, float]:
    """One round of a loop that reads and writes only its own part of each array."""
    lowered, sizes = lower(body, hardware)
    ops, free = [], {*body.inputs, *body.outputs}
    for node, op in lowered:
        if node.is_a(Op.PART) and node.inputs[0] in free:
            free.add(len(sizes))
            sizes.append(sizes[op.outputs[0]])
            op = op._replace(inputs=(len(sizes) - 1,))
        elif node.is_a(Op.PASTE) and op.outputs[0] in free:
            sizes[op.outputs[0]] = sizes[node.inputs[1]]
            op = op._replace(inputs=node.inputs[1:2], flops=0.0, seconds=0.0)
        ops.append(op)
    usage = simulate(ops, sizes, hardware, results=body.outputs, free=free)
    return usage, sum(op.flops for op in ops)


def _opaque_flops(node: Node, program: Program) -> float:
    """A kernel's own estimate, or else what attention would cost on its largest array.

    That is two products along the longest axis but the batch's. It errs on the dear side, so that
    the result is kept where there is room.
    """
    if (declared := params.declared_flops(node)) is not None:
        return declared
    shapes = {v: program.shape(v) for v in node.inputs + node.outputs}
    elements = max(math.prod(shape) // program.shards(v) for v, shape in shapes.items())
    return 4.0 * elements * max((n for shape in shapes.values() for n in shape[1:]), default=1)
