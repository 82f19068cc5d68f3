"""Reads a stored plan of any format. All that is known of formats 1 and 2 lies here.

71a7ce1 wrote format 1, and 568b5b5 both. They had one shape for `make_train_step`, and another
around it for `jit`. Each is translated to the current format. Where a release traced a loss into
other operations than this one does, the plan keeps its budget and the rest is planned again.
"""

from typing import Any

from jaxckpt.devices.shardings import axes_in
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.planning import stored
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import require, stored_int
from jaxckpt.problem.row_tiles import row_tiles
from jaxckpt.problem.step import Step
from jaxckpt.transforms.batch import OtherLossError, falling_sizes


def load(data: dict[str, Any], step: Step) -> stored.StoredPlan:
    """Applies the data from `stored.read` to a step."""
    if data["jaxckpt_plan"] == stored.FORMAT_VERSION:
        return stored.decode(data, step)
    with stored.checking_form():
        is_jit = "gradients" in data
        parts = data["gradients"] if is_jit else [data]
        main = stored_int(data["main"], 0, len(parts) - 1) if is_jit else 0
        given, layout = step, MeshLayout() if is_jit else _implied_layout(step)
        step = step.laid_out(layout) if layout.is_active else step
        gradients = [step.gradients[min(i, len(step.gradients) - 1)] for i in range(len(parts))]
        current: dict[str, Any] = data | {
            "jaxckpt_plan": stored.FORMAT_VERSION,
            "max_memory_bytes": parts[main]["max_memory_bytes"],
            "max_host_bytes": parts[main].get("max_host_bytes", 0),
            "main": main,
            "gradients": [
                _decisions(part, step, gradient, _stand_ins(gradient) if is_jit else 0)
                for part, gradient in zip(parts, gradients, strict=True)
            ],
        }
        if layout.is_active:
            current["layout"] = layout.encode(step.placement)
        if step.is_restructured:
            current |= {"main": 0, "gradients": [current["gradients"][main]] * len(step.gradients)}
            return stored.decode(current, given, "plan leaves out the work around the gradient.")
        if _chose_microbatches(parts[main], step):
            current["gradients"][main]["batch"]["tiled"] = True
            size = parts[main]["microbatch_size"]
            why = (
                f"plan runs the loss on microbatches of {size}, which an earlier release chose by "
                "itself and which may change the result. They are planned again, so as to give the "
                f"whole batch's. If you had pinned that size, pass microbatch_size={size} in place "
                "of plan=."
            )
            return stored.decode(current, given, why)
    try:
        return stored.decode(current, given)
    except OtherLossError:
        if not (why := _why_traced_otherwise(parts[main], gradients[main], is_jit=is_jit)):
            raise
    return stored.decode(current, given, why)


def _implied_layout(step: Step) -> MeshLayout:
    """Returns the layout of an unsharded step on a target of several devices: rows alone."""
    placement = step.placement
    is_implied = placement.target and placement.may_shard and not axes_in(step.gradients[0].inputs)
    return MeshLayout(rows=tuple(placement.axes) if is_implied else ())


def _decisions(old: Any, step: Step, gradient: Gradient, shift: int) -> dict[str, Any]:
    """Translates one gradient's plan, whose values were numbered higher by `shift`."""
    traces = sorted(old["traces"], key=lambda entry: -entry["rows"])
    require(isinstance(offload := old.get("offload", [0, []]), list) and len(offload) == 2)
    # The state was numbered within the optimizer's, which only `make_train_step` could offload.
    first = min(step.optimizer_state(gradient), default=0) if offload[1] else 0
    decisions = {
        "batch": {
            "length": old["batch_size"],
            "size": old["microbatch_size"],
            "tiled": old.get("tiled", False),
            "fingerprints": [entry["fingerprint"] for entry in traces],
        },
        "update": {"passes": old.get("update_passes", 0)},
        "widening": {"late": old.get("widens_late", False)},
        "remat": [
            {
                "fingerprint": entry.get("tiled_fingerprint", entry["fingerprint"]),
                "schedule": _renumbered(entry["recipe"], shift),
            }
            for entry in traces
        ],
        "offload": {"activations": offload[0], "state": [first + i for i in offload[1]]},
    }
    if any(entry.get("tiling") for entry in traces):
        decisions["tiles"] = [{"regions": x.get("tiling", []), "declined": []} for x in traces]
    return decisions


def _stand_ins(gradient: Gradient) -> int:
    """Counts the inputs that `jit` added to a loss: a key, and a weight and a batch if missing."""
    return 1 + (not gradient.trained) + all(axis is None for axis in gradient.batch_axes)


def _renumbered(items: Any, shift: int) -> list[Any]:
    """Lowers the numbers of a schedule's kept values. A scan's body has numbers of its own."""
    return [
        x
        if "scan" in x
        else x | {"keep": [v - shift for v in x["keep"]], "inner": _renumbered(x["inner"], shift)}
        for x in items
    ]


def _chose_microbatches(old: Any, step: Step) -> bool:
    """Tells whether a release may have chosen these microbatches, and tiles can replace them.

    The old formats do not say whether the caller pinned the size.
    """
    gradient, size = step.gradients[0], old["microbatch_size"]
    if old.get("tiled") or not old["max_memory_bytes"] or old["batch_size"] != gradient.length:
        return False
    microbatches = step.microbatches(gradient)
    if not microbatches or size not in falling_sizes(gradient.length, microbatches.unit)[1:]:
        return False
    with gradient.placement.context():
        batch = gradient.batch
        operands = map(batch.axes.states.get, batch.mixing.inputs if batch.mixing else ())
        if batch.unknown or any(isinstance(state, Mapped) for state in operands):
            return False
    return not microbatches.why_order_matters and row_tiles(gradient) is not None


def _why_traced_otherwise(old: Any, gradient: Gradient, *, is_jit: bool) -> str:
    """Says how the release that wrote a plan may have traced this loss otherwise, or returns ""."""
    if gradient.precision and old.get("precision_rules") != 3:
        return "plan is for an earlier release's half precision, or for another model."
    if (tiles := row_tiles(gradient) if old.get("tiled") else None) and tiles.replicas:
        return "plan reduces its gradients after each microbatch, and once a step now does."
    if is_jit:  # It traced copies of a loss's arguments, which differs if two are one array.
        return "plan is for an earlier release's trace of the loss, or for another model."
    return ""
