"""Writes a `StepPlan` as JSON, and reads it back for the same model."""

import json
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxckpt.callers import warn
from jaxckpt.errors import ConfigError
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.identity import fingerprint
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import Policy, RematSchedule, RematSegment, ScanRange, ScanSchedule
from jaxckpt.planning.candidates import sizes_of
from jaxckpt.planning.config import MemoryConfig
from jaxckpt.planning.timings import Timing, as_data
from jaxckpt.recompute.policies import checked_policy, policy_name
from jaxckpt.rewrites.tiling.sites import TileChoice, Tiling
from jaxckpt.training.plan import Offload, StepPlan
from jaxckpt.training.splitting import in_tiles, tile_traces
from jaxckpt.training.traces import Traces

# A plan that needs no more is written in format 1, which earlier releases read too.
FORMAT_VERSION = 2
# Raised whenever `precision=` rewrites a loss into other operations than it did.
_PRECISION_RULES = 3
EDITED = "plan is not JSON from TrainPlan.to_json(), or was edited. Plan again."


def encode(
    plan: StepPlan, traces: Traces, budget: int, host: int, timings: Sequence[Timing] = ()
) -> str:
    """Rewrites are not written: the caller asks for them again, and the fingerprints check that."""
    entries = [
        {
            "rows": rows,
            "fingerprint": fingerprint(traces.untiled(rows)),
            "recipe": _encode_recipe(schedule),
        }
        | (
            {
                "tiling": plan.tilings.get(rows, ()),
                "tiled_fingerprint": fingerprint(traces.program(rows)),
            }
            if rows in plan.tilings or plan.widens_late
            else {}
        )
        | ({"declined": sites} if (sites := _declined(traces, rows, plan.tilings)) else {})
        for rows, schedule in plan.schedules.items()
    ]
    newer: dict[str, Any] = {"update_passes": plan.update_passes} if plan.update_passes else {}
    newer |= {"widens_late": True} if plan.widens_late else {}
    pinned = (
        {"pinned": True} if plan.microbatch_size < traces.spec.length and not plan.tiled else {}
    )
    apart = {"apart": True} if plan.tiled and traces.reduction.replicas else {}
    newer |= {"offload": plan.offload, "max_host_bytes": host} if any(plan.offload) else {}
    return json.dumps(
        {
            "jaxckpt_plan": FORMAT_VERSION if plan.tilings or newer else 1,
            "max_memory_bytes": budget,
            "batch_size": traces.spec.length,
            "microbatch_size": plan.microbatch_size,
            "precision_rules": _PRECISION_RULES,
            "tiled": plan.tiled,
            "traces": entries,
        }
        | newer
        | pinned
        | apart
        | as_data(timings)
    )


def _declined(traces: Traces, rows: int, tilings: Mapping[int, Tiling]) -> list[int]:
    """Lists the sites of a tiled plan that a fused kernel could run here, and that run otherwise.

    A plan stores them, so that a kernel that lost the search can be told from one that was missing.
    """
    if not (traces.vendors.kernels and tilings.get(rows)):
        return []
    fused = {choice.site for choice in tilings[rows] if choice.form in traces.vendors.kernels}
    return [i for i, x in enumerate(traces.sites(rows)) if i not in fused and traces.has_kernel(x)]


def read(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The data of a plan's JSON, or of a file that holds it."""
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
    if type(version) is int and version > FORMAT_VERSION:
        raise ConfigError(
            f"plan has format {version}, from a newer jaxckpt. Upgrade, or plan again."
        )
    if type(version) is not int or version < 1:
        raise ConfigError(EDITED)
    return dict(data)


def decode(data: Any, traces: Traces) -> tuple[Traces, int | None, StepPlan | None, MemoryConfig]:
    """Returns a plan's traces, its microbatch size if that was pinned, its decisions and limits.

    The decisions are None if they were made under other rules for half precision, for tiles or for
    splitting the batch, or without a kernel that works here.
    """
    try:
        _require(isinstance(data, dict))
        _require(all(type(data.get(key, False)) is bool for key in ("tiled", "pinned", "apart")))
        tiles = tile_traces(traces) if data.get("tiled") else traces
        limits = limits_of(data)
        size, plan = _plan(data, tiles)
        is_pinned = not data.get("tiled") and size < traces.spec.length
        if is_pinned and not data.get("pinned") and _was_chosen(size, traces, limits):
            warn(
                f"plan runs the loss on microbatches of {size}, which an earlier release chose by "
                "itself and which may change the result. Its budget applies, and the rest is "
                "planned again, in tiles of the whole batch. Store the new plan to spare that. If "
                f"you had pinned that size, pass microbatch_size={size} in place of plan=."
            )
            is_pinned, plan = False, None
        traces = tiles.with_tilings({}, plan.widens_late) if plan else traces
        return traces, size if is_pinned else None, plan, limits
    except (KeyError, TypeError, RecursionError, _Malformed):
        raise ConfigError(EDITED) from None


def limits_of(data: Any) -> MemoryConfig:
    """Returns the budget that a plan was made for, and its limit on the host's memory."""
    try:
        budget, host = _number(data["max_memory_bytes"]), _number(data.get("max_host_bytes", 0))
    except (KeyError, TypeError, _Malformed):
        raise ConfigError(EDITED) from None
    return MemoryConfig(budget, max_host_bytes=host)


class _Malformed(Exception):
    pass


def _was_chosen(size: int, traces: Traces, limits: MemoryConfig) -> bool:
    """Whether 71a7ce1 or 568b5b5 may have chosen these microbatches, and tiles can replace them.

    Their plans do not say whether the caller pinned the size.
    """
    if not limits.max_memory_bytes or traces.unsplittable or size not in sizes_of(traces):
        return False
    with traces.spec.placement.context():
        rows = traces.rows
        operands = map(rows.axes.states.get, rows.mixing.inputs if rows.mixing else ())
        if rows.unknown or any(isinstance(state, Mapped) for state in operands):
            return False
    return in_tiles(traces) is not None


def _plan(data: dict[str, Any], traces: Traces) -> tuple[int, StepPlan | None]:
    if data["batch_size"] != traces.spec.length:
        raise ConfigError(
            f"plan is for a batch of {data['batch_size']}, and this one has {traces.spec.length}. "
            "Leave plan= out to plan again."
        )
    size = _number(data["microbatch_size"], 1, traces.spec.length)
    _require(size % (traces.unit // traces.reduction.shards) == 0)
    if size % traces.unit:
        raise ConfigError(
            f"plan has microbatches of {size}, which cannot span the {traces.reduction.shards} "
            "shards of this batch. Leave plan= out to plan again."
        )
    entries = {_number(entry["rows"]): entry for entry in data["traces"]}
    _require(entries.keys() == {size, traces.spec.length % size} - {0})
    schedules, tilings, is_late = {}, {}, data.get("widens_late", False)
    _require(type(is_late) is bool)
    for rows, entry in entries.items():
        program = traces.untiled(rows)
        if entry["fingerprint"] != fingerprint(program):
            if traces.spec.arithmetic.precision and data.get("precision_rules") != _PRECISION_RULES:
                warn(
                    "plan is from a release whose half precision ran other operations, or for "
                    "another model. Its budget and any pinned microbatch size apply, and the "
                    "rest is planned again. Store the new plan to spare that.",
                )
                return size, None
            if traces.phases and traces.reduction.replicas and not data.get("apart"):
                warn(
                    "plan reduces its gradients after each tile, and they can now be reduced once "
                    "a step. Its budget applies, and the rest is planned again. Store the new plan "
                    "to spare that."
                )
                return size, None
            raise ConfigError(
                "plan does not match this model: the loss, the shapes, the shardings, the "
                "precision or the version of JAX or Flax differ. Leave plan= out to plan "
                "again."
            )
        if "tiling" in entry:
            tilings[rows] = tuple(map(_decode_choice, entry["tiling"]))
            if traces.can_tile(rows, tilings[rows]):
                program = traces.with_tilings(tilings, is_late).program(rows)
            if entry["tiled_fingerprint"] != fingerprint(program):
                warn(
                    "plan has tiles that do not apply here: they need another device's kernel, "
                    "are from another release, or were edited. Its budget and any pinned "
                    "microbatch size apply, and the rest is planned again. Store the new plan to "
                    "spare that.",
                )
                return size, None
            if {*_declined(traces, rows, tilings)} - {*map(_number, entry.get("declined", []))}:
                warn(
                    "plan was made without a fused attention kernel that works here. Its budget "
                    "and any pinned microbatch size apply, and the rest is planned again. Store "
                    "the new plan to spare that.",
                )
                return size, None
        schedules[rows] = _decode_recipe(entry["recipe"], program, 0, len(program.nodes))
    passes = _number(data.get("update_passes", 0), 0, 2 * (size == traces.spec.length))
    offload = _decode_offload(data.get("offload", [0, []]), traces)
    tiled = bool(traces.phases)
    return size, StepPlan(
        size, traces.rewrites, schedules, tiled, tilings, passes, offload, is_late
    )


def _decode_offload(item: Any, traces: Traces) -> Offload:
    _require(isinstance(item, list) and len(item) == 2)
    offload = Offload(_number(item[0]), tuple(sorted(set(map(_number, item[1])))))
    leaves = jax.tree.leaves(traces.spec.state.opt_state)
    if not all(i < len(leaves) and leaves[i].shape for i in offload.state):
        raise ConfigError(
            "plan offloads the state of another optimizer. Leave plan= out to plan again."
        )
    return offload


def _decode_choice(item: Any) -> TileChoice:
    _require(isinstance(item, list) and len(item) == 4 and isinstance(item[1], str))
    site, form, dim, sizes = item
    return TileChoice(_number(site), form, _number(dim), tuple(_number(n, 1) for n in sizes))


def _encode_recipe(schedule: RematSchedule) -> list[dict[str, Any]]:
    return [
        {"scan": item.start, "runs": [_encode_run(run) for run in item.runs]}
        if isinstance(item, ScanSchedule)
        else {
            "span": [item.start, item.stop],
            "keep": list(item.keep),
            "policy": _encode_policy(item.policy),
            "inner": _encode_recipe(item.inner),
        }
        for item in schedule
    ]


def _encode_run(run: ScanRange) -> dict[str, Any]:
    body, policy = _encode_recipe(run.body), _encode_policy(run.policy)
    return {"count": run.count, "chunk": run.chunk, "policy": policy, "body": body}


def _encode_policy(policy: Policy | None) -> str | None:
    if policy is None:
        return None
    try:
        checked_policy(policy_name(policy))
    except ConfigError:
        raise ConfigError(
            "This plan uses a policy that JSON cannot hold. Pass the same strategy= and "
            "microbatch_size= again instead: with both pinned, nothing is searched."
        ) from None
    return policy_name(policy)


def _decode_recipe(items: Any, program: Program, low: int, high: int) -> RematSchedule:
    schedule: list[RematSegment | ScanSchedule] = []
    for item in items:
        if "scan" in item:
            start = _number(item["scan"], low, high - 1)
            scan = program.nodes[start].scan
            if scan is None:
                raise _Malformed
            runs = tuple(_decode_run(run, scan.body) for run in item["runs"])
            _require(sum(run.count for run in runs) == scan.length)
            schedule.append(ScanSchedule(start, runs))
        else:
            _require(len(item["span"]) == 2)
            start = _number(item["span"][0], low, high - 1)
            stop = _number(item["span"][1], start + 1, high)
            keep = tuple(map(_number, item["keep"]))
            _require({v for node in program.nodes[start:stop] for v in node.outputs} >= set(keep))
            inner = _decode_recipe(item["inner"], program, start, stop)
            schedule.append(RematSegment(start, stop, keep, checked_policy(item["policy"]), inner))
        low = schedule[-1].stop
    return tuple(schedule)


def _decode_run(run: Any, body: Program) -> ScanRange:
    count, chunk = _number(run["count"], 1), _number(run["chunk"])
    _require(count % (chunk or 1) == 0)
    schedule = _decode_recipe(run["body"], body, 0, len(body.nodes))
    return ScanRange(count, schedule, chunk, checked_policy(run["policy"]))


def _number(value: Any, low: int = 0, high: float = float("inf")) -> int:
    _require(type(value) is int and low <= value <= high)
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise _Malformed
