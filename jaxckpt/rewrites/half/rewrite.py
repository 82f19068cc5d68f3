"""`autocast`: runs a float32 function's trace again, with its products in half precision."""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jaxckpt.errors import ConfigError
from jaxckpt.ir.derivatives import with_rule
from jaxckpt.ir.program import PRODUCTS, Node, Program, trace
from jaxckpt.rewrites.half import angles, regions, rules, softmax
from jaxckpt.rewrites.half.rules import Kind

# The gradients from so few uses of an activation are added in half precision, as its terms are.
_FEW_USES = 4


def autocast(fn: Callable[..., Any], dtype: Any) -> Callable[..., Any]:
    """`fn` with its float32 products and convolutions, and what lies between them, in `dtype`.

    Args:
        fn: A pure function of array pytrees. Its arguments, results and gradients keep their types.
        dtype: bfloat16 or float16, by name or as a type.
    """
    half = half_type(dtype)

    @functools.wraps(fn)
    def cast(*args: Any, **kwargs: Any) -> Any:
        arrays, structure = jax.tree.flatten((args, kwargs))
        forms = []

        def flat(*arrays: Any) -> list[Any]:
            args, kwargs = jax.tree.unflatten(structure, arrays)
            results, form = jax.tree.flatten(fn(*args, **kwargs))
            forms.append(form)
            return results

        program = trace(flat, *arrays)
        results = _run_whole(program, [_Value(x, Kind.GIVEN) for x in arrays], half)
        return jax.tree.unflatten(forms[0], map(jnp.asarray, results))

    return cast


def half_type(dtype: Any) -> Any:
    for half in (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)):
        if dtype == half.name if isinstance(dtype, str) else dtype in (half, half.type):
            return half
    raise ConfigError(f"precision must be 'bfloat16' or 'float16', not {dtype!r}.")


def left_in_single(program: Program) -> list[str]:
    """A note on the products that are still float32 in the trace of an `autocast` function."""

    def products(program: Program) -> Iterator[Node]:
        for node in program.nodes:
            yield from [node] if rules.is_product(node, program) else ()
            yield from (inner for body in node.bodies for inner in products(body))

    left = list(products(program))
    return [
        f"precision= leaves {len(left)} product{'s' * (len(left) > 1)} in float32, the first at "
        f"{node.source}. It does so with those that feed a sine or cosine, meet a constant out "
        "of range, or lie in a solver, a kernel or a shard_map."
        for node in left[:1]
    ]


class _Value(NamedTuple):
    """An array, which may be in half precision where the trace has float32."""

    array: Any
    kind: Kind


def _values(arrays: Sequence[Any], kinds: Sequence[Kind]) -> list[_Value]:
    return [_Value(*pair) for pair in zip(arrays, kinds, strict=True)]


def _as(array: Any, dtype: Any) -> Any:
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)


def _restored(array: Any, aval: Any) -> Any:
    return _as(array, jnp.float32) if rules.is_single(aval) else array


def _jit_as(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    fn.__name__ = name
    return jax.jit(fn)


def _run_whole(
    program: Program, args: Sequence[_Value], half: Any, exact: Collection[int] | None = None
) -> list[Any]:
    """The program's results, in the types that it was traced with."""
    exact = angles.feeding_angles(program) if exact is None else exact
    results = _Run(program, half, [False] * len(program.outputs), exact)(args)
    pairs = zip(results, program.outputs, strict=True)
    return [_restored(result.array, program.avals[v]) for result, v in pairs]


class _Run:
    """One pass through a program.

    `wanted` says which of its results lead on to a product. The values in `exact` stay in float32.
    """

    def __init__(
        self, program: Program, half: Any, wanted: Sequence[bool], exact: Collection[int]
    ) -> None:
        self.program, self.half, self.exact = program, half, exact
        uses = Counter(v for node in program.nodes for v in node.inputs)
        self.shared = {v for v, count in uses.items() if count > _FEW_USES}
        leading = rules.leads_to_product(program, rules.chosen(program.outputs, wanted))
        self.roundable = leading - set(rules.chosen(program.outputs, [not w for w in wanted]))
        self.values = {
            v: _Value(x, rules.constant_kind(x, program.avals[v], half))
            for v, x in (program.literals | program.closed_over).items()
        }
        self.rounded: dict[int, Any] = {}
        self.softmaxes = softmax.find_softmaxes(program)
        self.softmax_terms = {found.terms for found in self.softmaxes.values()}

    def __call__(self, args: Sequence[_Value]) -> list[_Value]:
        self.keep(self.program.inputs, args)
        self.span(0, len(self.program.nodes), depth=0)
        return [self.values[v] for v in self.program.outputs]

    def keep(self, names: Sequence[int], values: Sequence[_Value]) -> None:
        """An activation with many uses is widened, so that their gradients are added in float32."""
        for v, (array, kind) in zip(names, values, strict=True):
            widened = v in self.shared and kind != Kind.GIVEN
            self.values[v] = _Value(
                _restored(array, self.program.avals[v]) if widened else array, kind
            )

    def inside(self, node: Node, body: Program) -> set[int]:
        return angles.inside(node, body, [v in self.exact for v in node.outputs])

    def span(self, start: int, stop: int, depth: int) -> None:
        """Runs nodes that share `depth` frames, and enters their further frames again.

        So each cast, and each rebuilt loop, belongs to the same layer as its node.
        """
        for frame, low, high in regions.divide(self.program, start, stop, depth):
            inside = functools.partial(self.span, low, high, depth + 1)
            if frame is None:
                self.stretch(low, high)
            elif frame.jitted:
                self.enclose(low, high, inside, functools.partial(_jit_as, frame.name))
            else:
                with jax.named_scope(frame.name):
                    inside()

    def stretch(self, start: int, stop: int) -> None:
        def run() -> None:
            for node in self.program.nodes[start:stop]:
                bare = dataclasses.replace(node, name_stack=source_info_util.new_name_stack())
                self.keep(node.outputs, self.step(bare))

        # The backward pass of a normalization reads several float32 arrays. They are
        # cheap to make again from its input, which is half the size of one.
        taken, given = self.program.boundary(start, stop)
        if (
            regions.normalizes(self.program, start, stop, self.softmax_terms)
            and not self.roundable.isdisjoint(given)
            and any(self.values[v].kind != Kind.GIVEN for v in self.singles(taken))
        ):
            self.enclose(start, stop, run, jax.checkpoint)
        else:
            run()

    def enclose(
        self, start: int, stop: int, run: Callable[[], None], wrap: Callable[..., Any]
    ) -> None:
        """Calls `run`, which runs a range of nodes, under a transformation such as `jax.jit`."""
        given, rounded = self.program.boundary(start, stop)[1], dict(self.rounded)

        def enclosed() -> list[Any]:
            run()
            return [self.values[v].array for v in given]

        for v, array in zip(given, wrap(enclosed)(), strict=True):
            self.values[v] = self.values[v]._replace(array=array)
        self.rounded = rounded

    def step(self, node: Node) -> list[_Value]:
        kinds = [self.values[v].kind for v in self.singles(node.inputs)]
        exact = any(v in self.exact for v in node.outputs)
        if exact and node.name != "remat2" and not rules.holds_products(node):
            kind = Kind.WIDE if node.name in PRODUCTS else max(kinds, default=Kind.GIVEN)
            return [_Value(x, kind and max(kind, Kind.WIDE)) for x in node.apply(self.wide(node))]
        if rules.is_product(node, self.program) and Kind.EXTREME not in kinds:
            params = node.params | {"preferred_element_type": self.half, "precision": None}
            product = dataclasses.replace(node, eqn=node.eqn.replace(params=params))
            return _values(product.apply(self.narrow(node)), [Kind.HALF])
        if node.outputs and (found := self.softmaxes.get(node.outputs[0])):
            (result,) = node.apply(self.wide(node))
            logits = _as(self.values[found.logits].array, jnp.float32)
            return [_Value(softmax.rounded(logits, result, found.axes, self.half), Kind.HALF)]
        if node.name == "remat2":
            return self.checkpoint(node)
        if rules.holds_products(node):
            if node.name == "jit":
                return self.placed_call(node)
            return [_Value(x, Kind.WIDE) for x in self.nested(node)]
        harmless = rules.is_harmless(node, self.program)
        kind = rules.result_kind(node, kinds, harmless=harmless, dtype=self.half)
        return [_Value(x, kind) for x in self.plain(node, kind)]

    def plain(self, node: Node, kind: Kind) -> list[Any]:
        """Runs a node that holds no product."""
        operands = [self.values[v] for v in self.singles(node.inputs)]
        if kind != Kind.HALF or not self.singles(node.outputs):
            return node.apply(self.wide(node))
        varying = (v for v in self.singles(node.inputs) if v not in self.program.literals)
        sums = any(rules.repeats(node, self.program, v) for v in varying)
        if node.name in rules.MOVES and all(
            jax.typeof(x.array).dtype == self.half for x in operands
        ):
            return self.through_single(node) if sums else node.apply(self.narrow(node))
        if self.roundable.isdisjoint(node.outputs):
            return node.apply(self.wide(node))
        # A weight or constant is not rounded first, and its gradient is summed in float32.
        mixed = node.name in rules.ARITHMETIC and any(x.kind == Kind.GIVEN for x in operands)
        typed = node.name == "convert_element_type" or node.params.get("out_dtype") is not None
        if mixed or typed or node.name in rules.CUSTOM:
            return self.through_single(node)
        if sums and node.name in ("mul", "div"):  # Its backward pass would keep widened operands.
            return jax.checkpoint(lambda: self.through_single(node), prevent_cse=False)()
        return self.through_single(node) if sums else node.apply(self.narrow(node))

    def through_single(self, node: Node) -> list[Any]:
        """Runs a node in float32, and so its backward pass too, and rounds its results."""
        results = zip(node.apply(self.wide(node)), node.outputs, strict=True)
        return [_as(x, self.half) if self.singles([v]) else x for x, v in results]

    def singles(self, values: Sequence[int]) -> list[int]:
        return [v for v in values if rules.is_single(self.program.avals[v])]

    def wide(self, node: Node) -> list[Any]:
        return [_restored(self.values[v].array, self.program.avals[v]) for v in node.inputs]

    def narrow(self, node: Node) -> list[Any]:
        for v in self.singles(node.inputs):
            array, kind = self.values[v]
            # An activation is rounded once, so that one copy is kept. A shared weight is rounded
            # for each use, so that its gradients are added in float32.
            if kind == Kind.GIVEN or v in self.shared or v not in self.rounded:
                self.rounded[v] = _as(array, self.half)
        return [self.rounded.get(v, self.values[v].array) for v in node.inputs]

    def call(self, node: Node, wrap: Callable[..., Any]) -> list[_Value]:
        """Runs a node's one body through `wrap`. Half precision crosses its boundary both ways."""
        (body,) = node.bodies
        arrays, kinds = ([self.values[v][part] for v in node.inputs] for part in (0, 1))
        after: list[Kind] = []

        def run(*arrays: Any) -> list[Any]:
            wanted = [v in self.roundable for v in node.outputs]
            results = _Run(body, self.half, wanted, self.inside(node, body))(_values(arrays, kinds))
            after[:] = [result.kind for result in results]
            return [result.array for result in results]

        return _values(wrap(run)(*arrays), after)

    def checkpoint(self, node: Node) -> list[_Value]:
        fenced = any(jax.tree.leaves(node.params["prevent_cse"]))
        policy = node.params["policy"]
        return self.call(node, functools.partial(jax.checkpoint, policy=policy, prevent_cse=fenced))

    def placed_call(self, node: Node) -> list[_Value]:
        """A `jit` that names shardings. All others were inlined when the trace was read."""

        def place(arrays: Sequence[Any], key: str) -> list[Any]:
            return [
                lax.with_sharding_constraint(x, s) if isinstance(s, jax.sharding.Sharding) else x
                for x, s in zip(arrays, node.params[key], strict=True)
            ]

        return self.call(
            node, lambda run: lambda *xs: place(run(*place(xs, "in_shardings")), "out_shardings")
        )

    def nested(self, node: Node) -> list[Any]:
        """Rebuilds a loop, branch or custom derivative. Its results keep their traced types."""
        args, kinds = self.wide(node), [self.values[v].kind for v in node.inputs]

        def runner(body: Program, kinds: Sequence[Kind]) -> Callable[..., list[Any]]:
            exact = self.inside(node, body)
            return lambda *arrays: _run_whole(body, _values(arrays, kinds), self.half, exact)

        feeds_angle = node.name in rules.CUSTOM and any(v in self.exact for v in node.outputs)
        if feeds_angle or rules.is_solver(node):
            return node.apply(args)
        if node.name in rules.CUSTOM:
            primal = runner(node.bodies[0], kinds)
            return with_rule(node, args, primal, lambda fn: autocast(fn, self.half))
        if node.name == "cond" and node.params.get("branches_platforms") is None:
            return lax.switch(args[0], [runner(body, kinds[1:]) for body in node.bodies], *args[1:])
        if node.name == "while":
            return _while(node, args, kinds, runner)
        if node.scan is not None:
            # Scanned arrays may come in as they are. Constants may not: their gradients add up.
            fixed = node.scan.consts + node.scan.carry
            args[fixed:] = [self.values[v].array for v in node.inputs[fixed:]]
            return _scan(node, args, kinds, runner)
        warnings.warn(
            f"The matrix products inside a {node.name} stay in float32, as precision= cannot "
            "reach into it. Cast their operands yourself to run them in half precision.",
            stacklevel=2,
        )
        return node.apply(args)


_Runner = Callable[[Program, Sequence[Kind]], Callable[..., list[Any]]]


def _scan(node: Node, args: list[Any], kinds: list[Kind], runner: _Runner) -> list[Any]:
    scan = node.scan
    assert scan is not None
    low, high = scan.consts, scan.consts + scan.carry
    body = runner(scan.body, [*kinds[:low], *[Kind.WIDE] * scan.carry, *kinds[high:]])

    def iteration(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*args[:low], *carry, *row)
        return results[: scan.carry], results[scan.carry :]

    carry, rows = lax.scan(
        iteration, args[low:high], args[high:], scan.length, scan.reverse, scan.unroll
    )
    return [*carry, *rows]


def _while(node: Node, args: list[Any], kinds: list[Kind], runner: _Runner) -> list[Any]:
    low = node.params["cond_nconsts"]
    high = low + node.params["body_nconsts"]
    names = [key for key in node.params if key in ("cond_jaxpr", "body_jaxpr")]
    programs = dict(zip(names, node.bodies, strict=True))
    carried = [Kind.WIDE] * (len(args) - high)
    test = runner(programs["cond_jaxpr"], kinds[:low] + carried)
    body = runner(programs["body_jaxpr"], kinds[low:high] + carried)
    return lax.while_loop(
        # A vmapped loop has one verdict an example, and its body must skip those that are done.
        lambda carry: jnp.any(test(*args[:low], *carry)[0]),
        lambda carry: _advance(test(*args[:low], *carry)[0], body(*args[low:high], *carry), carry),
        args[high:],
    )


def _advance(running: jax.Array, new: list[Any], old: list[Any]) -> list[Any]:
    if not jnp.ndim(running):
        return new
    masks = (lax.broadcast_in_dim(running, x.shape, range(running.ndim)) for x in old)
    return [lax.select(*choice) for choice in zip(masks, new, old, strict=True)]
