"""Makes the loss run as its `MeshLayout` means it to, and describes that layout.

The layout itself is chosen in `planning/layouts`, before any transform, since it changes the step's
arguments.
"""

import dataclasses
from typing import Self

from jaxckpt.devices.shardings import axes_in, axes_of, tree_bytes
from jaxckpt.ir.program import Program
from jaxckpt.ir.sharding import with_shardings
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.options import Estimate, Options
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.problem.spreading import token_axes
from jaxckpt.rewrites.pinning import with_pins
from jaxckpt.text import quoted


@dataclasses.dataclass(frozen=True)
class Sharding(Decision):
    """Pins the loss's values to their predicted shardings, if `pinned`."""

    key = "sharding"
    pinned: bool = False

    @classmethod
    def default(cls, plan: Plan, options: Options) -> Self:
        gradient, mesh = plan.gradient, plan.gradient.placement.mesh
        if mesh is None or mesh.explicit_axes or not plan.step.is_rewritable:
            return cls()
        # With only its rows sharded, a step leaves XLA no choice. Where the user has sharded both
        # rows and weights, they may know better than the prediction does.
        has_choice = gradient.layout.is_active and axes_in(gradient.inputs[: gradient.weights])
        return cls(bool(has_choice or gradient.padded or _shards_tokens(gradient)))

    def estimate(self, plan: Plan, inner: Estimate) -> Estimate:
        # The cost model prices each matmul's gathering and scattering. Shards of a gradient that
        # are replicated along further axes are summed over those too.
        gradient, placement = plan.gradient, plan.gradient.placement
        others = [name for name in placement.axes if name not in gradient.layout.weights]
        if not gradient.layout.weights or placement.size(others) == 1:
            return inner
        seconds = 2 * tree_bytes(gradient.params) / placement.link(others)
        return inner._replace(seconds=inner.seconds + seconds)

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        return with_pins(with_shardings(program, plan.input_splits(program)))


def described(gradient: Gradient) -> str:
    """Says what the planner has sharded over which mesh axes, or returns "" if nothing."""
    layout, placement, parts = gradient.layout, gradient.placement, []
    if layout.rows:
        parts.append(f"rows over {quoted(layout.rows)}")
    if layout.tokens:
        found = token_axes(gradient, placement.size(layout.tokens))
        where = "".join(
            f", axis {dim} of {list(gradient.inputs[i].shape)}," for i, dim in [*found.items()][:1]
        )
        parts.append(f"tokens{where} over {quoted(layout.tokens)}")
    if layout.weights:
        what = "weights, gradients and optimizer state" if gradient.trained else "weights"
        parts.append(f"{what} over {quoted(layout.weights)}, gathered a layer at a time")
    elif layout.state:
        parts.append(f"optimizer state over {quoted(layout.state)}")
    if parts and not layout.weights:
        is_own = axes_in(gradient.inputs[: gradient.weights])
        parts.append("weights as you sharded them" if is_own else "weights replicated")
    return "; ".join(parts)


def _shards_tokens(gradient: Gradient) -> bool:
    """Tells whether some array of the batch is sharded along another axis than its rows."""
    pairs = zip(gradient.inputs, gradient.batch_axes, strict=True)
    return any(
        names and dim != axis
        for x, axis in pairs
        if axis is not None
        for dim, names in enumerate(axes_of(x))
    )
