"""Turns a program's nodes into the operations that `kernels` simulates.

This is where the estimates know about primitives and platforms: how each operation fuses, and how
many FLOPs, seconds and scratch bytes it takes. An expanded program is one that was traced with
`expand=True`, so that its calls, checkpoints and custom derivatives are inlined.
"""

import math
from collections.abc import Collection

from jaxckpt.cost.kernels import Fusion, Operation, Usage, simulate
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes import ragged
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.sharding import exchange_of, resharded_bytes, with_shardings_like

_FUSION = {
    Op.VIEW: Fusion.VIEW,
    Op.BARRIER: Fusion.BARRIER,
    Op.CHEAP: Fusion.CHEAP,
    Op.MOVE: Fusion.MOVE,
    Op.COSTLY: Fusion.COSTLY,
    Op.FUSES_OPERANDS: Fusion.REDUCE,
}
# The most elements in a row of a softmax that fits on a TPU's chip.
_ROW_ON_A_TPU = 2**13
# The vector operations that one element takes, where assuming one would be far off.
_COSTLY_STEPS = 12
_THREEFRY_STEPS = 120


def kind_of(node: Node, program: Program) -> Fusion:
    """Returns how XLA fuses the node, leaving aside what only accelerators do."""
    sizes = program.sizes
    if resharded_bytes(node, program):
        return Fusion.HEAVY
    if node.is_a(Op.BROADCAST, Op.CAST) and sizes[node.inputs[0]] == sizes[node.outputs[0]]:
        return Fusion.VIEW
    return next((_FUSION[op] for op in node.families if op in _FUSION), Fusion.HEAVY)


def is_matmul(node: Node) -> bool:
    """Returns whether the node is, or calls, a matmul or a convolution."""
    return any(inner.is_a(Op.MATMUL) for inner in node.walk())


def is_unknown(node: Node) -> bool:
    """Returns whether nothing tells what the node costs, as with a custom kernel or a callback."""
    if node.is_a(Op.KERNEL):
        return params.declared_flops(node) is None
    known = node.is_a(*_FUSION, Op.MATMUL, Op.ONE_PASS, Op.OUR_KERNEL)
    return not (known or node.bodies) and bool(node.outputs)


def lower(program: Program, hardware: Hardware) -> tuple[list[tuple[Node, Operation]], list[int]]:
    """Returns the operations of an expanded program with their nodes, and each tensor's bytes.

    A node may give several operations. Tensors have the numbers of the program's values, and the
    layout copies that a CPU makes get further ones.
    """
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
        if not node.is_a(Op.CHECKPOINT):  # A barrier's operands stay paired with its results.
            inputs = [v for v in inputs if v not in program.literals]
        op = _operation(node, program, hardware)._replace(inputs=tuple(inputs))
        op = op._replace(kind=_fusing_kind(node, program, hardware.platform, op.kind))
        if op.kind == Fusion.MOVE and len(op.outputs) > 1:  # Each part of a split fuses alone.
            ops.extend((node, op._replace(outputs=(v,))) for v in op.outputs)
        elif op.kind == Fusion.VIEW and not op.inputs:  # A literal has no buffer to share.
            ops.append((node, op._replace(kind=Fusion.CHEAP)))
        else:
            ops.append((node, op))
    return ops, sizes


def measure(program: Program, hardware: Hardware, free: Collection[int]) -> tuple[Usage, float]:
    """Simulates one run of an expanded program, and returns its usage and its FLOPs.

    The memory of the values in `free` is not counted.
    """
    lowered, sizes = lower(program, hardware)
    ops = [op for _, op in lowered]
    usage = simulate(ops, sizes, hardware, results=program.outputs, free=free)
    return usage, sum(op.flops for op in ops)


def kernel_seconds(cost: KernelCost, hardware: Hardware) -> float:
    """Estimates a fused kernel's time, without that of reading and writing its operands."""
    return cost.flops / (cost.efficiency * hardware.half_flops) + cost.traffic / hardware.link


def _operation(node: Node, program: Program, hardware: Hardware) -> Operation:
    """Returns the node as one operation, with its FLOPs, its time and its scratch memory."""
    if node.is_a(Op.CHECKPOINT):  # An expanded program keeps only its barrier.
        return Operation(Fusion.BARRIER, node.inputs, node.outputs)
    op = Operation(kind_of(node, program), node.inputs, node.outputs)
    if op.kind in (Fusion.VIEW, Fusion.BARRIER, Fusion.MOVE):
        return op
    if received := resharded_bytes(node, program):
        return op._replace(seconds=received / hardware.link)
    if node.is_a(Op.MATMUL):
        exchange = exchange_of(node, program)
        flops = params.matmul_flops(node, program) / exchange.devices
        copies = 0 if hardware.platform == "tpu" else ragged.dense_bytes(node, program)
        passes = ragged.group_count(node, program) if copies else 1
        rate = hardware.matmul_flops(*params.multiplied_as(node, program))
        # A CPU first packs the second operand, which is what small microbatches cost there.
        packed = program.sizes[node.inputs[1]] if hardware.platform == "cpu" else 0
        # Devices communicate while they compute. For a small batch that takes the longer.
        seconds = max(passes * flops / rate, exchange.traffic / hardware.link)
        seconds += 2 * (packed + copies) / hardware.bandwidth
        if node.is_a(Op.CONVOLUTION) and hardware.platform == "cpu":
            # It gathers every patch in float32, which outweighs the matmul if features are few.
            seconds += 4 * flops / (2 * params.columns(node, program)) / hardware.bandwidth
        return op._replace(flops=flops, seconds=seconds, scratch=exchange.scratch + copies)
    if node.is_a(Op.OUR_KERNEL):
        cost = params.kernel_cost(node)
        seconds = kernel_seconds(cost, hardware)
        return op._replace(flops=cost.flops, seconds=seconds, scratch=cost.scratch)
    if is_unknown(node) or node.is_a(Op.KERNEL):
        flops = _opaque_flops(node, program)
        dtypes = (getattr(program.avals[v], "dtype", None) for v in op.inputs)
        half = any(dtype in ("bfloat16", "float16") for dtype in dtypes)
        rate = hardware.half_flops if half else hardware.flops
        return op._replace(flops=flops, seconds=flops / rate)
    if op.kind == Fusion.HEAVY and node.bodies:
        return _call(op, node, hardware)
    elements = _most_elements(node, program)
    steps = _COSTLY_STEPS if op.kind in (Fusion.COSTLY, Fusion.HEAVY) else 1
    if node.is_a(Op.RANDOM_BITS, Op.THREEFRY):
        steps = _THREEFRY_STEPS
        if hardware.platform == "cpu":  # A loop over rounds, which holds both halves twice.
            op = op._replace(scratch=12 * elements)
        elif len(node.outputs) == 1:
            op = op._replace(kind=Fusion.COSTLY)
    return op._replace(flops=elements, seconds=elements * steps / hardware.vector_flops)


def _fusing_kind(node: Node, program: Program, platform: str, kind: Fusion) -> Fusion:
    """Adjusts a node's `kind` for the platform.

    An accelerator's compiler fuses more than a CPU's, as its memory is slow beside its cores.
    """
    if platform == "gpu" and node.is_a(Op.CHEAP_ON_A_GPU):
        return Fusion.CHEAP
    if platform != "cpu" and node.is_a(Op.SCATTER_ADD):
        # To a TPU, picking one element of each row is a comparison.
        picks = platform == "tpu" and params.scatters_within_rows(node)
        return Fusion.MOVE if picks else Fusion.REDUCE
    if platform != "tpu":
        return kind
    if node.is_a(Op.MATMUL):  # A TPU computes a matmul's operands as it reads them.
        return Fusion.REDUCE
    if kind != Fusion.COSTLY or not node.is_a(Op.COSTLY):
        return kind
    # Only a softmax is stored, if a row of it fits on the chip.
    row = math.prod(program.avals[node.outputs[0]].shape[-1:])
    return kind if node.is_a(Op.DIV) and row <= _ROW_ON_A_TPU else Fusion.CHEAP


def _call(op: Operation, node: Node, hardware: Hardware) -> Operation:
    """Gives `op`, which is a loop or a branch, the cost of its costliest body."""
    repeats = params.iterations(node)
    bodies = map(with_shardings_like, node.expanded_bodies(), node.bodies)
    if params.loops_over_tiles(node):
        runs = [_measure_tile(body, hardware) for body in bodies]
    else:
        runs = [measure(body, hardware, body.inputs) for body in bodies]
    usual = runs[:-1] if params.has_rare_branch(node) else runs
    seconds = max(usage.seconds for usage, _ in usual)
    if node.is_a(Op.WHILE, Op.COND):
        seconds += hardware.round_trip
    flops, scratch = max(flops for _, flops in usual), max(usage.peak for usage, _ in runs)
    return op._replace(flops=repeats * flops, seconds=repeats * seconds, scratch=scratch)


def _measure_tile(body: Program, hardware: Hardware) -> tuple[Usage, float]:
    """Works as `measure` does, for a loop's body that reads and writes one tile of each array.

    Only the tile's bytes count as traffic, and not those of the whole arrays.
    """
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
    """Returns a kernel's own estimate of its FLOPs, or else those of attention on its arrays.

    Attention is taken as two matmuls of the largest array along the longest axis but the batch's.
    That errs on the high side, so that the result is kept where there is room.
    """
    if (declared := params.declared_flops(node)) is not None:
        return declared
    lengths = (n for v in node.inputs + node.outputs for n in program.shape(v)[1:])
    return 4.0 * _most_elements(node, program) * max(lengths, default=1)


def _most_elements(node: Node, program: Program) -> int:
    """Returns the elements that one device holds of the node's largest operand or result."""
    values = node.inputs + node.outputs
    return max((math.prod(program.shape(v)) // program.shards(v) for v in values), default=0)
