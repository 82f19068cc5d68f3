"""Writes a step's plans as JSON, and reads them back for the same step.

The JSON has an entry for each gradient, in which each transform stores its decision under its own
key. `old_formats` reads what earlier releases wrote.
"""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxckpt.callers import warn
from jaxckpt.config import MemoryConfig
from jaxckpt.errors import ConfigError
from jaxckpt.planning.tuning import Selection
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import MalformedPlan, StalePlan, require, stored_int
from jaxckpt.problem.plan import Plan
from jaxckpt.problem.step import Step
from jaxckpt.report.timings import Timing, timings_from_json, timings_to_json
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.transforms import TRANSFORMS

FORMAT_VERSION = 3
_EDITED = "plan is not JSON from TrainPlan.to_json(), or was edited. Plan again."


class StoredPlan(NamedTuple):
    """A stored plan, as it applies to one step.

    Attributes:
        plans: One for each gradient with the main one first, or none if they must be made again.
        limits: The budget that it was made for, and its limit on the host's memory.
        pinned_size: The microbatch size, if the caller had pinned that.
    """

    plans: Sequence[Plan]
    limits: MemoryConfig
    pinned_size: int | None
    timings: tuple[Timing, ...]

    def selection(self, executable: Executable) -> Selection:
        """Returns the compiled step, with the stored times if it is the step that was timed."""
        here = executable.peak, executable.plan.step.placement.device.device_kind
        if self.timings and (self.timings[0].peak_bytes, self.timings[0].device) != here:
            note = "The stored times are left out, as they are of another step or kind of device."
            return Selection(executable, notes=(note,))
        return Selection(executable, timings=self.timings)


def encode(plans: Sequence[Plan], budget: int, host_bytes: int, timings: Sequence[Timing]) -> str:
    """Returns the JSON of a step's plans, of which the first is the main one.

    `precision=` is not written. The caller asks for it again, and the fingerprints check that.
    """
    ordered = sorted(plans, key=lambda plan: plan.gradient.index)
    data = {
        "jaxckpt_plan": FORMAT_VERSION,
        "max_memory_bytes": budget,
        "max_host_bytes": host_bytes,
        "main": plans[0].gradient.index,
        "gradients": [{x.key: x.encode(plan) for x in plan.active} for plan in ordered],
    }
    if (step := plans[0].step).layout.is_active:
        data["layout"] = step.layout.encode(step.placement)
    return json.dumps(data | timings_to_json(timings))


def read(source: object) -> dict[str, Any] | None:
    """Returns the data of a `plan=` argument: a `TrainPlan`, its JSON, a file of that, or None."""
    if source is None:
        return None
    if not isinstance(source, TrainPlan | str | os.PathLike):
        raise ConfigError(f"plan must be a TrainPlan, its JSON or a path, not {source!r}.")
    source = source.to_json() if isinstance(source, TrainPlan) else source
    looks_like_json = isinstance(source, str) and source.lstrip("\ufeff \t\r\n")[:1] in "{["
    text = str(source) if looks_like_json and not os.path.isfile(source) else None
    try:
        # From bytes, `json` works out the encoding and skips a byte-order mark.
        data = json.loads(
            pathlib.Path(source).expanduser().read_bytes() if text is None else text.encode()
        )
    except OSError as error:
        raise ConfigError(f"plan={source!r} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        other = "" if text is None else ", nor the name of a file"
        raise ConfigError(f"plan is not JSON from TrainPlan.to_json(){other}: {error}.") from None
    version = data.get("jaxckpt_plan") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ConfigError(_EDITED)
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"plan has format {version}, from a newer jaxckpt. Upgrade, or plan again."
        )
    return dict(data)


def decode(
    data: dict[str, Any], step: Step, stale: str = "", *, must_apply: bool = False
) -> StoredPlan:
    """Applies a plan of the current format to a step, and warns if it must be planned again.

    With `stale`, which says why its decisions no longer apply, only its limits are read. With
    `must_apply` it raises `StalePlan` in place of the warning.
    """
    with checking_form():
        parts = data["gradients"]
        if "layout" in data:
            step = step.laid_out(MeshLayout.decode(step.placement, data["layout"]))
        elif not step.runs_as_given:
            step = step.laid_out(MeshLayout())
        if len(parts) != len(step.gradients):
            raise ConfigError(
                f"plan is not this function's: it has {len(parts)} gradients, and the step takes "
                f"{len(step.gradients)}. Leave plan= out to plan again."
            )
        main, host = stored_int(data["main"], 0, len(parts) - 1), stored_int(data["max_host_bytes"])
        limits = MemoryConfig(stored_int(data["max_memory_bytes"]), max_host_bytes=host)
        batch, plans = parts[main]["batch"], []
        is_pinned = not batch["tiled"] and stored_int(batch["size"], 1) < batch["length"]
        try:
            for i in () if stale else dict.fromkeys([main, *range(len(parts))]):
                plans.append(_decode_plan(parts[i], Plan.empty(step, step.gradients[i])))
        except StalePlan as error:
            if must_apply:
                raise
            stale, plans = str(error), []
        require(not any(x.edits_step for plan in plans[1:] for x in plan.active))
        require(not is_pinned or step.microbatches(step.gradients[main]))
    if stale:
        warn(
            f"{stale} Its budget and any pinned microbatch size apply, and the rest is planned "
            "again. Store the new plan to spare that."
        )
    return StoredPlan(plans, limits, batch["size"] if is_pinned else None, timings_from_json(data))


@contextlib.contextmanager
def checking_form() -> Iterator[None]:
    """Turns the errors from reading JSON of the wrong form into one clear message."""
    try:
        yield
    except (KeyError, IndexError, TypeError, RecursionError, MalformedPlan):
        raise ConfigError(_EDITED) from None


def _decode_plan(data: Any, plan: Plan) -> Plan:
    require(isinstance(data, dict) and data.keys() <= {x.key for x in TRANSFORMS})
    for transform in TRANSFORMS:
        is_stored = transform.key in data or transform().is_active
        plan = plan.then(transform.decode(plan, data[transform.key]) if is_stored else transform())
    return plan
