"""Describes one gradient of a user's step as the planner's own kind of problem."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxckpt.accumulation.batches import BatchAxes
from jaxckpt.accumulation.loss import Loss
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_of, spec_of
from jaxckpt.ir.axes import rules
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, byte_size, is_ref
from jaxckpt.ir.splice import leading_to
from jaxckpt.jitting.tracing import Work
from jaxckpt.models.partition import split_model
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.rewrites.step.marks import MarkedStep, as_gradients, with_seed
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.function import tile_loop
from jaxckpt.training.plan import StepPlan
from jaxckpt.training.spec import StepSpec
from jaxckpt.training.traces import Traces
from jaxckpt.types import Aval, Value

Runner = Callable[[list[Value]], tuple[list[Value], list[Value]]]
_UNUSED = jax.ShapeDtypeStruct((1,), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What all gradients of one step share. `arrays` stand in for its arguments."""

    placement: Placement
    arrays: Sequence[jax.ShapeDtypeStruct]
    given_bytes: int
    arithmetic: Arithmetic
    lazy: bool

    def placed(self, aval: Aval, *, has_rows: bool = False) -> jax.ShapeDtypeStruct:
        """On an automatic mesh a trace shows no sharding, so that of a like argument is taken."""
        spec, mesh = aval.sharding.spec, self.placement.mesh
        if mesh is not None and not mesh.explicit_axes:
            alike = (x.sharding.spec for x in self.arrays if x.shape == aval.shape)
            rows = (spec_of(axes_of(x)[:1]) for x in self.arrays if x.shape[:1] == aval.shape[:1])
            spec = next(alike, next(rows if has_rows else iter(()), PartitionSpec()))
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=self.placement.sharding(spec))


class Site:
    """A loss of the trained inputs, the others and those with rows, in that order.

    A function with no gradient gets a loss of zero and a weight that nothing else reads.
    """

    def __init__(
        self, work: Work, around: Surroundings, whole: Callable[[], MarkedStep | None]
    ) -> None:
        self.work, program = work, work.program
        rows = _with_rows(program, work.trained)
        others = [i for i in range(len(program.inputs)) if i not in (*work.trained, *rows)]
        self._groups = [list(work.trained), others, rows]
        trained, others_, batch = (
            [around.placed(program.avals[program.inputs[i]], has_rows=i in rows) for i in group]
            for group in self._groups
        )
        unused = around.placement.abstract(_UNUSED)
        model = {"0": _named(trained or [unused]), "1": _named(others_)}
        layout, params, rest = split_model(model, lambda path, _: path[0] == "0")
        batch = batch or [unused]
        axes, idle = BatchAxes.of(batch), optax.set_to_zero()
        parts = layout, params, rest, batch, axes, axes.length(batch)
        shared = around.placement, around.given_bytes, around.arithmetic
        self.traces = Traces(
            StepSpec(self._loss, idle, *parts, *shared, lazy=around.lazy, whole=whole)
        )

    def runner(self, traces: Traces, plan: StepPlan, *, marked: bool = False) -> Runner:
        """From the work's inputs to its results and gradients. Make it outside any trace."""
        traces = traces.with_tilings(plan.tilings, plan.widens_late)
        count, is_loss = len(self.work.trained) or 1, bool(self.work.trained)
        loop = tile_loop(traces, plan, marked=marked) if plan.tiled else None
        programs = {rows: traces.program(rows) for rows in plan.schedules}
        eager = traces.spec.placement.device.platform == "cpu"

        def whole(trained: list[Value], others: list[Value]) -> tuple[Value, list[Value]]:
            recomputer = Recomputer(programs[plan.microbatch_size], eager=eager)
            results = recomputer([*trained, *others], plan.schedule)
            return results[0], results

        def run(args: list[Value]) -> tuple[list[Value], list[Value]]:
            trained, others, batch = ([args[i] for i in group] for group in self._groups)
            unused = [jnp.zeros(_UNUSED.shape, _UNUSED.dtype)]
            leaves = [*(trained or unused), *others, *(batch or unused), jax.random.key(0)]
            if loop:
                results, grads = loop(leaves, 1.0)
            else:
                loss = with_seed(whole) if marked else whole
                grads, results = jax.grad(loss, has_aux=True)(leaves[:count], leaves[count:])
            if not is_loss:
                return results[1:], []
            return results, as_gradients(grads) if marked else grads

        return run

    def _loss(self, model: Any, batch: list[Value], key: Value) -> Loss:
        parts = (*map(jax.tree.leaves, (model["0"], model["1"])), batch)
        pairs = zip(self._groups, parts, strict=True)
        given = {i: x for group, part in pairs for i, x in zip(group, part, strict=False)}
        program = self.work.program
        # A function that takes refs runs as it is. This trace of it is only priced.
        refs = [is_ref(program.avals[v]) for v in program.inputs]
        args = [jax.new_ref(given[i]) if refs[i] else given[i] for i in sorted(given)]
        results = Recomputer(program)(args, ())
        if self.work.trained:
            return Loss(results[0], aux=results[1:])
        return Loss(0 * parts[0][0][0], aux=results)


def _named(arrays: Sequence[Value]) -> dict[str, Value]:
    """Under names that sort in their order."""
    return {f"{i:09}": x for i, x in enumerate(arrays)}


def _with_rows(program: Program, trained: Sequence[int]) -> list[int]:
    """The inputs that look like the batch. A wrong guess only keeps it from being cut."""
    nodes = leading_to(program.nodes, program.outputs[:1] if trained else program.outputs)
    readers = collections.defaultdict(list)
    for node in nodes:
        for position, v in enumerate(node.inputs):
            readers[v].append((node, position))

    def keeps_rows(v: int, length: int) -> Iterator[bool]:
        for node, position in readers[v]:
            given = [Mapped(0) if i == position else None for i in range(len(node.inputs))]
            if node.scan:
                yield position < node.scan.consts + node.scan.carry
            elif node.bodies:
                yield True
            elif isinstance(sides := rules.forward(node, program, given, length), tuple):
                is_first = any(isinstance(s, Mapped) and s.dim == 0 for s in sides[1])
                is_view = is_first and node.is_a(Op.VIEW, Op.CAST)
                yield from keeps_rows(node.outputs[0], length) if is_view else [is_first]

    lengths = {
        i: program.shape(v)[0]
        for i, v in enumerate(program.inputs)
        if i not in trained and program.shape(v) and any(keeps_rows(v, program.shape(v)[0]))
    }
    made = [program.avals[v] for node in nodes for v in node.outputs]

    def weight(length: int) -> int:
        return sum(byte_size(x) for x in made if getattr(x, "shape", ())[:1] == (length,))

    length = max(sorted({*lengths.values()} - {1}), key=weight, default=None)
    return [i for i, n in lengths.items() if n == length]
