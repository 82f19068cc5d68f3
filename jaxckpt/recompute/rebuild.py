"""Runs a program with one `jax.checkpoint` for each span of a recipe."""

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
from jaxckpt.recompute.scans import Body, Sink, run_scan, shielded
from jaxckpt.types import Aval, Value

KEPT = "jaxckpt_kept"


@dataclasses.dataclass(frozen=True)
class Recomputer:
    """Evaluates `program` in the current trace.

    Attributes:
        shield: Put each checkpoint in a branch, for a compiler that drops its barrier.
        eager: The compiler starts each operation as soon as it can, as a CPU's does.
    """

    program: Program
    shield: bool = False
    eager: bool = False

    def __call__(
        self,
        args: Sequence[Value],
        schedule: RematSchedule,
        *,
        in_scan: bool = False,
        sinks: Mapping[int, Sink] | None = None,
    ) -> list[Value]:
        """The program's results, followed by the `sinks` of those inputs that have one."""
        program = self.program
        env = Values(program, zip(program.inputs, args, strict=True))
        # The sink of value `v` is kept under `~v`.
        with_sinks = {~v: sink for v, sink in (sinks or {}).items()}
        env |= with_sinks
        end = len(program.nodes)
        if in_scan and schedule and self._is_last_work(schedule[-1]):
            # The loop keeps this recomputation apart from the forward pass, and it comes first in
            # the backward one. A barrier would only make XLA copy each kept array out of its stack.
            *others, last = schedule
            self.run(env, 0, last.start, tuple(others))
            self._item(env, last, barrier=False)
            self.run(env, last.stop, end, ())
        else:
            self.run(env, 0, end, schedule)
        outputs = (*program.outputs, *with_sinks)
        return [jnp.asarray(env[v]) if v in program.literals else env[v] for v in outputs]

    def run(
        self,
        env: Values,
        start: int,
        stop: int,
        schedule: RematSchedule,
        keep: Collection[int] | None = None,
    ) -> None:
        """Evaluates a range of nodes into `env`. Inside a checkpoint, it names those to `keep`."""
        items = {item.start: item for item in self._repeatable(schedule)}

        def block(position: int) -> int | None:
            node = self.program.nodes[position]
            if node.scan and any(~v in env for v in node.inputs):
                items.setdefault(position, ScanSchedule(position, (ScanRange(node.scan.length),)))
            if position in items:
                self._item(env, items[position], barrier=True)
                return items[position].stop
            return self._whole_call(env, position, stop, items) if keep is None else None

        apply = naming(dict.fromkeys(keep or (), KEPT), self._apply)
        evaluate(self.program, env, start, stop, apply=apply, block=block, forget=True)

    def _is_last_work(self, item: RematSegment | ScanSchedule) -> bool:
        """Whether it is one checkpoint, and no matmul follows it."""
        later = (inner for node in self.program.nodes[item.stop :] for inner in node.walk())
        return [*self._repeatable((item,))] == [item] and not any(x.is_a(Op.MATMUL) for x in later)

    def _whole_call(
        self, env: Values, start: int, limit: int, items: Collection[int]
    ) -> int | None:
        """Runs a jitted function that starts here and that the recipe leaves alone, as one node.

        Inlined, its gradients would join a residual stream term by term. XLA then fuses that whole
        stream into each layer, and takes a time that grows with the square of the depth.
        """
        for stop, call in self.program.calls_at.get(start, ()):
            ready = all(
                (v in env or v in self.program.given) and ~v not in env for v in call.inputs
            )
            if ready and stop <= limit and not any(start <= i < stop for i in items):
                run_node(call, env)
                return stop
        return None

    def _apply(self, node: Node, args: list[Value]) -> list[Value]:
        """Runs one node, such that any debug callbacks in it run in the forward pass only."""
        if not (node.prints and node.repeatable):
            return node.apply(args)
        if node.scan:
            runs = [ScanRange(node.scan.length)]
            return run_scan(node.scan, args, runs, self._body(node.scan), {}, self.shield)
        if node.is_a(Op.COND):
            branches = [functools.partial(Recomputer(body), schedule=()) for body in node.bodies]
            return lax.switch(args[0], branches, args[1:])
        if node.outputs:
            return node.apply(args)
        _forward_only(node, args)
        return []

    def _repeatable(self, schedule: RematSchedule) -> Iterator[RematSegment | ScanSchedule]:
        """Cuts spans around the nodes whose effects must not stand inside a checkpoint."""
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

    def _item(self, env: Values, item: RematSegment | ScanSchedule, *, barrier: bool) -> None:
        if isinstance(item, ScanSchedule):
            node = self.program.nodes[item.start]
            assert node.scan is not None
            args = [env[v] for v in node.inputs]
            sinks = {i: env[~v] for i, v in enumerate(node.inputs) if ~v in env}
            results = run_scan(
                node.scan, args, item.runs, self._body(node.scan), sinks, self.shield
            )
            env.update(
                zip((*node.outputs, *(~node.inputs[i] for i in sinks)), results, strict=True)
            )
            return
        taken, handed_on = self.program.boundary(item.start, item.stop)
        args = self._keys_wait(taken, [env[v] for v in taken])
        with_sinks = [~v for v in taken if ~v in env]
        taken, handed_on, args = (
            taken + with_sinks,
            handed_on + with_sinks,
            args + [env[v] for v in with_sinks],
        )
        branched = barrier and (self.shield or self._loops_would_start_early(item))
        inside = dataclasses.replace(self, eager=False) if branched else self

        def segment(*args: Value) -> list[Value]:
            inner = Values(self.program, zip(taken, args, strict=True))
            inside.run(inner, item.start, item.stop, item.inner, item.keep)
            return [inner[v] for v in handed_on]

        policy = jax.checkpoint_policies.save_only_these_names(KEPT) if item.keep else item.policy
        checkpointed = jax.checkpoint(segment, policy=policy, prevent_cse=barrier)
        results = shielded(checkpointed, args) if branched else checkpointed(*args)
        env.update(zip(handed_on, results, strict=True))

    def _loops_would_start_early(self, span: RematSegment) -> bool:
        """Whether the span has one of several scans.

        A scan's buffers start as zeros, which wait for nothing. Outside a branch, an eager compiler
        fills those of all layers, for both passes, at the start of the program.
        """
        nodes = self.program.nodes
        has_scan = self.eager and any(node.scan for node in nodes[span.start : span.stop])
        return has_scan and sum(node.is_a(Op.SCAN) for node in nodes) > 2

    def _keys_wait(self, taken: Sequence[int], args: list[Value]) -> list[Value]:
        """Makes a span's random keys wait for its input.

        Otherwise the compiler is free to draw the dropout masks of all layers at the start.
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

    def _body(self, scan: Scan) -> Body:
        return functools.partial(Recomputer(scan.body, self.shield), in_scan=True)


def _is_key(aval: Aval) -> bool:
    raw_key = getattr(aval, "dtype", None) == jnp.uint32 and aval.shape == (2,)
    return raw_key or (hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _forward_only(node: Node, args: list[Value]) -> None:
    """Runs a debug callback, hidden in a call that `jax.checkpoint` does not repeat."""

    @jax.custom_jvp
    def hidden(*args: Value) -> list[Value]:
        return node.apply(args)

    hidden.defjvp(lambda primals, _: (hidden(*primals), []))
    hidden(*args)
