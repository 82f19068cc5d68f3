"""Carries a layout from the inputs of a step's losses to its arguments and results.

The planner shards what a loss reads, but a user's function may slice, cast or rename its arguments
on the way there, and its optimizer's state is in no loss at all. So the function is traced with a
stand-in for each gradient, and the shardings are spread through that short program.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_in, spec_of
from jaxckpt.ir import params
from jaxckpt.ir.program import Node, Program, Split, is_float
from jaxckpt.ir.sharding import scanned_dims, split_of, with_shardings
from jaxckpt.ir.splice import leading_to
from jaxckpt.jitting.gradient_handler import StandInHandler
from jaxckpt.jitting.tracing import TracedLoss
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.spreading import spread
from jaxckpt.rewrites.step.marks import infer_aliases, mark_gradients
from jaxckpt.types import Value

Abstract = jax.ShapeDtypeStruct
_PREFIX = "jaxckpt.input."


class Ends(NamedTuple):
    """A step's sharded flat `arguments`, and the specs of the `results` that replace some."""

    arguments: list[Abstract]
    results: dict[int, PartitionSpec]


@dataclasses.dataclass
class NamingHandler(StandInHandler):
    """Stands in for each gradient, and names the inputs of its loss."""

    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        prefix = f"{_PREFIX}{len(self.losses)}."
        self.losses.append(loss)
        named = [checkpoint_name(x, f"{prefix}{i}") for i, x in enumerate(args)]
        results, grads = super().differentiate(loss, named)
        return results, mark_gradients(grads)


def traced_ends(
    program: Program,
    given: Sequence[Abstract],
    of_weights: Sequence[Sequence[Abstract]],
    of_state: Sequence[Sequence[Abstract]],
    layout: MeshLayout,
    placement: Placement,
) -> Ends:
    """Spreads the shardings of the losses' inputs through a trace with a `NamingHandler`.

    Args:
        given: The step's flat arguments, as the user has sharded them.
        of_weights: Each loss's inputs, as the layout shards them.
        of_state: The same, with the weights sharded as the optimizer's state is.
    """
    own = {
        v: split_of(x.sharding, x.ndim)
        for v, x in zip(program.inputs, given, strict=True)
        if axes_in(x)
    }

    def spread_from(inputs: Sequence[Sequence[Abstract]]) -> Program:
        named = {
            f"{_PREFIX}{n}.{i}": split_of(x.sharding, x.ndim)
            for n, of_loss in enumerate(inputs)
            for i, x in enumerate(of_loss)
        }
        return with_shardings(program, own, named)

    naming = (n for n in program.nodes if any(_is_name(x) for x in n.walk()))
    before = leading_to(program.nodes, [v for node in naming for v in node.outputs])
    read = {v for node in before for v in node.inputs}
    weights, state = spread_from(of_weights), spread_from(of_state)
    scanned = scanned_dims(program)

    def placed(i: int, v: int, x: Abstract) -> Abstract:
        if v in own:
            return x
        x = x.update(sharding=placement.sharding(_spec((weights if v in read else state).split(v))))
        # This is for weights that no loss reads as they are, such as a teacher's.
        is_left = is_float(x) and not axes_in(x)
        return spread(x, layout.weights, scanned[i]) if is_left else x

    arguments = list(map(placed, range(len(given)), program.inputs, given))
    return Ends(arguments, _replacing(program, arguments))


def ends_by_shape(
    program: Program | None, given: Sequence[Abstract], inputs: Sequence[Abstract]
) -> Ends:
    """Shards each argument like the first of a loss's `inputs` that has its shape and type.

    That serves a function with no planned gradient, which counts as one loss of all its arguments.
    """
    alike = {(x.shape, x.dtype): x.sharding for x in reversed(inputs)}
    arguments = [
        x if axes_in(x) else x.update(sharding=alike.get((x.shape, x.dtype), x.sharding))
        for x in given
    ]
    return Ends(arguments, _replacing(program, arguments) if program else {})


def _replacing(program: Program, arguments: Sequence[Abstract]) -> dict[int, PartitionSpec]:
    return {i: arguments[j].sharding.spec for i, j in infer_aliases(program).items()}


def _is_name(node: Node) -> bool:
    return params.given_name(node).startswith(_PREFIX)


def _spec(split: Split) -> PartitionSpec:
    return spec_of([axis.name for axis in axes] for axes in split)
