"""Counts what a step holds whatever it recomputes."""

from collections.abc import Collection

import jax

from jaxckpt.cost.ledger import Ledger
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.program import Program, byte_size
from jaxckpt.ir.versions import constants_are_arguments
from jaxckpt.training.spec import StepSpec
from jaxckpt.training.traces import Traces


def ledger_of(traces: Traces, rows: int, on_host: Collection[int] = ()) -> Ledger:
    """`on_host` are leaves of the optimizer's state."""
    spec, shards = traces.spec, traces.reduction.shards
    moved = state_bytes(spec, on_host)
    program = traces.program(spec.length if traces.phases else rows)
    aux = sum(
        byte_size(x) // (shards if x.shape[:1] == (spec.length,) else 1)
        for x in jax.tree.leaves(traces.summary.aux)
    )
    return Ledger(
        parameters=tree_bytes(spec.params),
        model_state=tree_bytes(spec.rest),
        optimizer_state=tree_bytes(spec.state.opt_state) - moved,
        second_state=0 if spec.donate else tree_bytes(spec.state) - moved,
        constants=constant_bytes(program, spec.placement),
        batch=tree_bytes(spec.batch),
        gradients=tree_bytes(spec.params) if spec.return_gradients else 0,
        small=tree_bytes((spec.state.step, spec.key)) + aux,
        accumulator=tree_bytes(traces.reduction.accumulator) if rows < spec.length else 0,
    )


def state_bytes(spec: StepSpec, places: Collection[int]) -> int:
    """What these leaves of the optimizer's state take of one device."""
    leaves = jax.tree.leaves(spec.state.opt_state)
    return tree_bytes([leaves[i] for i in places])


def constant_bytes(program: Program, placement: Placement) -> int:
    """What the arrays that it closes over, such as a teacher's weights, take of one device."""
    arrays = program.constants()
    if constants_are_arguments():
        return tree_bytes(placement.resident(arrays))
    return sum(map(byte_size, arrays))


def closed_over_bytes(traces: Traces) -> int:
    """Counts the closed-over arrays that are on the device already, and are part of the peak."""
    constants = traces.program(traces.spec.length).constants() if constants_are_arguments() else ()
    return traces.spec.placement.bytes_in(constants)
