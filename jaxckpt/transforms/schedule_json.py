"""Writes a remat schedule as data for JSON, and reads it back with checks against its program."""

from typing import Any

from jaxckpt.errors import ConfigError
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanRange, ScanSchedule
from jaxckpt.problem.options import MalformedPlan, require, stored_int
from jaxckpt.recompute.policies import checked_policy, policy_name
from jaxckpt.types import Policy


def encode_schedule(schedule: RematSchedule) -> list[dict[str, Any]]:
    """Returns the schedule as lists and dicts. Raises if it holds a policy that has no name."""
    return [
        {"scan": item.start, "runs": list(map(_encode_range, item.runs))}
        if isinstance(item, ScanSchedule)
        else {
            "span": [item.start, item.stop],
            "keep": list(item.keep),
            "policy": _encode_policy(item.policy),
            "inner": encode_schedule(item.inner),
        }
        for item in schedule
    ]


def decode_schedule(
    items: Any, program: Program, low: int = 0, high: int | None = None
) -> RematSchedule:
    """Reads a schedule whose items must lie in order within the nodes `low` to `high`."""
    high = len(program.nodes) if high is None else high
    schedule: list[RematSegment | ScanSchedule] = []
    for item in items:
        if "scan" in item:
            start = stored_int(item["scan"], low, high - 1)
            if (scan := program.nodes[start].scan) is None:
                raise MalformedPlan
            ranges = tuple(_decode_range(x, scan.body) for x in item["runs"])
            require(sum(x.count for x in ranges) == scan.length)
            schedule.append(ScanSchedule(start, ranges))
        else:
            require(len(item["span"]) == 2)
            start = stored_int(item["span"][0], low, high - 1)
            stop = stored_int(item["span"][1], start + 1, high)
            keep = tuple(map(stored_int, item["keep"]))
            require({v for node in program.nodes[start:stop] for v in node.outputs} >= set(keep))
            inner = decode_schedule(item["inner"], program, start, stop)
            schedule.append(RematSegment(start, stop, keep, checked_policy(item["policy"]), inner))
        low = schedule[-1].stop
    return tuple(schedule)


def _encode_range(part: ScanRange) -> dict[str, Any]:
    body, policy = encode_schedule(part.body), _encode_policy(part.policy)
    return {"count": part.count, "chunk": part.chunk, "policy": policy, "body": body}


def _decode_range(item: Any, body: Program) -> ScanRange:
    count, chunk = stored_int(item["count"], 1), stored_int(item["chunk"])
    require(count % (chunk or 1) == 0)
    schedule = decode_schedule(item["body"], body)
    return ScanRange(count, schedule, chunk, checked_policy(item["policy"]))


def _encode_policy(policy: Policy | None) -> str | None:
    """Returns a policy's name among JAX's own, and raises if it has none."""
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
