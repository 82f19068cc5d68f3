"""Runs a program under a remat schedule, with one `jax.checkpoint` for each segment.

The checkpoints go around ranges of traced operations, so the user's model need not be edited, and a
segment can span their own Python loop. Much of this module keeps XLA from undoing the saving, by
merging a recomputation with the forward pass or by starting work early.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.evaluate import Values, evaluate, naming, run_node
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, Scan, is_float
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanRange, ScanSchedule
from jaxckpt.recompute.scans import GradientSink, in_branch, run_scan
from jaxckpt.types import Aval, Value

# The `checkpoint_name` of the values that a segment saves.
_KEPT = "jaxckpt_kept"
# The sink of each stacked weight that has one, by the weight's number. It is updated in place.
Sinks = dict[int, GradientSink]


@dataclasses.dataclass(frozen=True)
class Recomputer:
    """A function that evaluates `program` in the current trace, with checkpoints.

    Attributes:
        use_branches: Whether to put each checkpoint in a `lax.cond`, for a compiler that drops the
            checkpoint's own barrier.
        eager: Whether the compiler starts each operation as soon as it can, as a CPU's does.
    """

    program: Program
    use_branches: bool = False
    eager: bool = False

    def __call__(
        self,
        args: Sequence[Value],
        schedule: RematSchedule,
        *,
        in_scan: bool = False,
        sinks: Mapping[int, GradientSink] | None = None,
    ) -> list[Value]:
        """Runs the program on `args` under `schedule`. Returns its results, and then the sinks.

        Args:
            in_scan: Whether the program is the body of a scan.
            sinks: For inputs that are stacked weights, the sinks that take their gradients, by the
                input's number in the program.
        """
        program, sinks = self.program, dict(sinks or {})
        env = Values(program, zip(program.inputs, args, strict=True))
        end, literals = len(program.nodes), program.literals
        if in_scan and schedule and self._is_last_work(schedule[-1]):
            # The loop keeps this recomputation apart from the forward pass, and it comes first in
            # the backward one. A barrier would only make XLA copy each kept array out of its stack.
            last = schedule[-1]
            self._run(env, sinks, 0, last.start, schedule[:-1])
            self._item(env, sinks, last, barrier=False)
            self._run(env, sinks, last.stop, end, ())
        else:
            self._run(env, sinks, 0, end, schedule)
        results = (jnp.asarray(env[v]) if v in literals else env[v] for v in program.outputs)
        return [*results, *sinks.values()]

    def _run(
        self,
        env: Values,
        sinks: Sinks,
        start: int,
        stop: int,
        schedule: RematSchedule,
        keep: Collection[int] | None = None,
    ) -> None:
        """Evaluates nodes `start` to `stop` into `env`.

        Inside a checkpoint, `keep` lists the values to name for its policy. Outside it is None.
        """
        items = {item.start: item for item in self._repeatable(schedule)}

        def block(position: int) -> int | None:
            node = self.program.nodes[position]
            if node.scan and any(v in sinks for v in node.inputs):
                items.setdefault(position, ScanSchedule(position, (ScanRange(node.scan.length),)))
            if position in items:
                self._item(env, sinks, items[position], barrier=True)
                return items[position].stop
            return self._whole_call(env, sinks, position, stop, items) if keep is None else None

        apply = naming(dict.fromkeys(keep or (), _KEPT), self._apply)
        evaluate(self.program, env, start, stop, apply=apply, block=block, forget=True)

    def _is_last_work(self, item: RematSegment | ScanSchedule) -> bool:
        """Returns whether no side effect splits `item`, and no matmul follows it."""
        later = (inner for node in self.program.nodes[item.stop :] for inner in node.walk())
        return [*self._repeatable((item,))] == [item] and not any(x.is_a(Op.MATMUL) for x in later)

    def _whole_call(
        self, env: Values, sinks: Sinks, start: int, limit: int, items: Collection[int]
    ) -> int | None:
        """Runs an inlined `jit` that starts at node `start` as one call, and returns where it ends.

        It returns None if there is no such call that ends by `limit`, takes no weight with a sink,
        and holds none of the positions `items` at which the schedule's items start.

        Inlined, the call's gradients would join a residual stream term by term. XLA then fuses that
        whole stream into each layer, and takes a time that grows with the square of the depth.
        """
        for stop, call in self.program.calls_at.get(start, ()):
            ready = all(v in env or v in self.program.given for v in call.inputs)
            is_edited = any(start <= i < stop for i in items) or sinks.keys() & call.inputs
            if ready and stop <= limit and not is_edited:
                run_node(call, env)
                return stop
        return None

    def _apply(self, node: Node, args: list[Value]) -> list[Value]:
        """Runs one node, such that any debug callbacks in it run in the forward pass only."""
        if not (node.prints and node.repeatable):
            return node.apply(args)
        if node.scan:
            return self._scan(node.scan, args, [ScanRange(node.scan.length)], {})[0]
        if node.is_a(Op.COND):
            branches = [functools.partial(Recomputer(body), schedule=()) for body in node.bodies]
            return lax.switch(args[0], branches, args[1:])
        if node.outputs:
            return node.apply(args)
        _forward_only(node, args)
        return []

    def _repeatable(self, schedule: RematSchedule) -> Iterator[RematSegment | ScanSchedule]:
        """Splits segments around the nodes whose effects must not stand inside a checkpoint."""
        for item in schedule:
            nodes = self.program.nodes
            fixed = [i for i in range(item.start, item.stop) if not nodes[i].repeatable]
            if isinstance(item, ScanSchedule) or not fixed:
                yield item
            elif item.inner:
                yield from self._repeatable(item.inner)
            else:
                starts = [item.start, *(i + 1 for i in fixed)]
                for start, stop in zip(starts, [*fixed, item.stop], strict=True):
                    if start < stop:
                        yield dataclasses.replace(item, start=start, stop=stop)

    def _item(
        self, env: Values, sinks: Sinks, item: RematSegment | ScanSchedule, *, barrier: bool
    ) -> None:
        """Evaluates one item of a schedule into `env`. `barrier` sets `prevent_cse`."""
        if isinstance(item, ScanSchedule):
            node = self.program.nodes[item.start]
            assert node.scan is not None
            own = {i: sinks[v] for i, v in enumerate(node.inputs) if v in sinks}
            results, after = self._scan(node.scan, [env[v] for v in node.inputs], item.runs, own)
            env.update(zip(node.outputs, results, strict=True))
            sinks.update((node.inputs[i], sink) for i, sink in after.items())
            return
        taken, handed_on = self.program.boundary(item.start, item.stop)
        with_sinks = [v for v in taken if v in sinks]
        args = self._delay_keys(taken, [env[v] for v in taken]), [sinks[v] for v in with_sinks]
        branched = barrier and (self.use_branches or self._loops_would_start_early(item))
        inside = dataclasses.replace(self, eager=False) if branched else self

        def segment(values: list[Value], own: list[GradientSink]) -> tuple[list[Value], ...]:
            inner = Values(self.program, zip(taken, values, strict=True))
            inner_sinks = dict(zip(with_sinks, own, strict=True))
            inside._run(inner, inner_sinks, item.start, item.stop, item.inner, item.keep)
            return [inner[v] for v in handed_on], list(inner_sinks.values())

        policy = jax.checkpoint_policies.save_only_these_names(_KEPT) if item.keep else item.policy
        checkpointed = jax.checkpoint(segment, policy=policy, prevent_cse=barrier)
        results, passed = in_branch(checkpointed, args) if branched else checkpointed(*args)
        env.update(zip(handed_on, results, strict=True))
        sinks.update(zip(with_sinks, passed, strict=True))

    def _loops_would_start_early(self, segment: RematSegment) -> bool:
        """Returns whether the segment holds one of several scans, on an eager compiler.

        A scan's buffers start as zeros, which wait for nothing. Outside a branch, an eager compiler
        fills those of all layers, for both passes, at the start of the program.
        """
        nodes = self.program.nodes
        has_scan = self.eager and any(node.scan for node in nodes[segment.start : segment.stop])
        return has_scan and sum(node.is_a(Op.SCAN) for node in nodes) > 2

    def _delay_keys(self, taken: Sequence[int], args: list[Value]) -> list[Value]:
        """Makes the random keys among a segment's `args` wait for its latest activation.

        Otherwise the compiler is free to draw the dropout masks of all layers at the start. `taken`
        holds the numbers of `args`, which is changed in place and returned.
        """
        program = self.program
        given: Collection[int] = {*program.inputs, *program.closed_over}
        keys = [i for i, v in enumerate(taken) if _is_key(program.avals[v])]
        computed = [i for i, v in enumerate(taken) if v not in given and is_float(program.avals[v])]
        if keys and computed:
            latest = lax.stop_gradient(args[max(computed, key=taken.__getitem__)])
            _, waiting = lax.optimization_barrier((latest, [args[i] for i in keys]))
            for i, key in zip(keys, waiting, strict=True):
                args[i] = key
        return args

    def _scan(
        self, scan: Scan, args: list[Value], ranges: Sequence[ScanRange], sinks: Sinks
    ) -> tuple[list[Value], Mapping[int, GradientSink]]:
        """Calls `run_scan` with a recomputer of the scan's body. `sinks` go by position."""
        body = functools.partial(Recomputer(scan.body, self.use_branches), in_scan=True)
        return run_scan(scan, args, ranges, body, sinks, self.use_branches)


def _is_key(aval: Aval) -> bool:
    """Returns whether `aval` is a typed random key, or looks like a raw one."""
    raw_key = getattr(aval, "dtype", None) == jnp.uint32 and aval.shape == (2,)
    return raw_key or (hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _forward_only(node: Node, args: list[Value]) -> None:
    """Runs a debug callback, hidden in a call that `jax.checkpoint` does not repeat."""

    @jax.custom_jvp
    def hidden(*args: Value) -> list[Value]:
        return node.apply(args)

    hidden.defjvp(lambda primals, _: (hidden(*primals), []))
    hidden(*args)
