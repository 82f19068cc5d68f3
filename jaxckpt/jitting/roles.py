"""Tells a user's arguments apart: parameters, optimizer state, the batch and other state.

A jitted function's arguments have no types that say so, and may be packed in any way. So the
function is traced with a stand-in for each gradient, and each array is known by where it goes.
"""

import collections
import dataclasses
import functools
import inspect
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxckpt.cost.operations import is_matmul
from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.ir import params
from jaxckpt.ir.program import Program
from jaxckpt.jitting.arguments import Arguments
from jaxckpt.jitting.gradient_handler import StandInHandler
from jaxckpt.jitting.losses import StepContext, batch_axes_of
from jaxckpt.jitting.request import Request
from jaxckpt.jitting.tracing import TracedLoss
from jaxckpt.models.paths import Path, named_leaves, plain
from jaxckpt.problem.uses import Use
from jaxckpt.types import Value

# The names that the stand-in gives to a loss's inputs, its results and its gradients.
_TRAINED, _ROWS, _READ, _RESULT, _GRADIENT = (f"jaxckpt.role.{i}" for i in range(5))


class ArgumentRole(NamedTuple):
    """What one array among a call's arguments is for.

    Attributes:
        argument: The position or keyword of the argument that holds it.
        path: That argument's name, and the array's path in it.
        is_replaced: Whether the function returns a new value for it.
    """

    argument: int | str
    path: Path
    use: Use
    is_replaced: bool


class _Sources(NamedTuple):
    """The inputs that a value depends on, as the bits of an integer.

    Attributes:
        direct: The ones that reach it through no matmul. A teacher's weights are thus not taken for
            the batch that they help to make.
    """

    every: int = 0
    direct: int = 0

    def __or__(self, other: "_Sources") -> "_Sources":
        return _Sources(self.every | other.every, self.direct | other.direct)


_NONE = _Sources()


@dataclasses.dataclass
class _RoleHandler(StandInHandler):
    """Stands in for each gradient, and names the inputs and results of its loss by their roles."""

    context: StepContext = dataclasses.field(kw_only=True)

    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        program = loss.program
        names = dict.fromkeys(batch_axes_of(program, loss.trained, self.context), _ROWS)
        names |= dict.fromkeys(loss.trained, _TRAINED)
        named = [
            checkpoint_name(x, names.get(i, _READ))
            for i, x in enumerate(args)
            if i in names or program.inputs[i] in program.last_use
        ]
        results, grads = super().differentiate(loss, args)
        # The barrier keeps the names from being dropped as dead code.
        results, grads = jax.lax.optimization_barrier((results, grads, named))[:2]
        return checkpoint_name(results, _RESULT), checkpoint_name(grads, _GRADIENT)


def roles_in(request: Request, batch: Sequence[int] = ()) -> list[ArgumentRole]:
    """Returns the role of each of a call's `flat_leaves`.

    `batch` has the positions of those that are known to hold rows, for a function with no gradient.
    """
    arrays, handler = request.flat_arguments, _RoleHandler(context=request.context)
    places = _places(request)
    program = dataclasses.replace(request, reach="").whole_program(handler)
    if program is None or len(program.inputs) != len(arrays):
        return [ArgumentRole(*place, Use.OTHER_ARGUMENTS, False) for place in places]
    named: dict[str, int] = collections.defaultdict(int)
    gradient = 1 << len(arrays)
    given = {v: _Sources(1 << i, 1 << i) for i, v in enumerate(program.inputs)}
    results = [
        (program.avals[v], sources.every)
        for v, sources in zip(
            program.outputs, _follow(program, given, named, gradient), strict=True
        )
    ]
    alike: dict[object, int] = collections.defaultdict(int)
    once = twice = 0
    for aval, sources in results:
        alike[aval.shape, aval.dtype] |= sources
        if sources & gradient:
            once, twice = once | sources, twice | (once & sources)
    replaced = [bool(alike[x.shape, x.dtype] >> i & 1) for i, x in enumerate(arrays)]

    def use_of(i: int) -> Use | None:
        if named[_TRAINED] >> i & 1:
            return Use.PARAMETERS
        if named[_ROWS] >> i & 1 or i in batch:
            return Use.BATCH
        # A moment goes into its own new value and a weight's. An average of weights goes into one.
        if replaced[i] and twice >> i & 1 and not named[_READ] >> i & 1:
            return Use.OPTIMIZER_STATE
        return None

    uses = list(map(use_of, range(len(arrays))))
    beside = {(argument, use) for (argument, _), use in zip(places, uses, strict=True)}

    def by_company(i: int) -> Use:
        argument, shape = places[i][0], arrays[i].shape
        is_read = named[_READ] >> i & 1
        if (argument, Use.PARAMETERS) in beside:
            return Use.MODEL_STATE
        if (argument, Use.OPTIMIZER_STATE) in beside and not is_read:
            return Use.OPTIMIZER_STATE
        # A batch of one example has no rows to find.
        is_single = is_read and any(
            shape[n] == 1 for n in request.context.possible_batch_axes(shape)
        )
        if (argument, Use.BATCH) in beside or (is_single and len(shape) > 1):
            return Use.BATCH
        return Use.OTHER_ARGUMENTS

    return [
        ArgumentRole(*places[i], use or by_company(i), replaced[i]) for i, use in enumerate(uses)
    ]


def _follow(
    program: Program, sources: dict[int, _Sources], named: dict[str, int], gradient: int
) -> list[_Sources]:
    """Returns the sources of a program's outputs, and adds those of each named value to `named`.

    `gradient` is the bit that stands for any gradient.
    """
    for node in program.nodes:
        found = functools.reduce(operator.or_, (sources.get(v, _NONE) for v in node.inputs), _NONE)
        if name := params.given_name(node):
            named[name] |= found.direct
        for body in node.bodies:
            entering = {inner: sources.get(v, _NONE) for v, inner in node.entering(body)}
            found = functools.reduce(operator.or_, _follow(body, entering, named, gradient), found)
        if name in (_RESULT, _GRADIENT):
            found = _Sources(gradient if name == _GRADIENT else 0)
        sources |= dict.fromkeys(node.outputs, _Sources(found.every) if is_matmul(node) else found)
    return [sources.get(v, _NONE) for v in program.outputs]


def _places(request: Request) -> list[tuple[int | str, Path]]:
    """Returns the argument that holds each of the `flat_leaves`, and the leaf's path by name."""
    try:
        parameters = list(inspect.signature(request.fn).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        parameters = []
    names = {i: p.name for i, p in enumerate(parameters) if p.kind < p.VAR_POSITIONAL}
    paths = _flat_paths(request.chosen("static").blanked(request.arguments))
    return [
        (key, (names.get(key, f"args[{key}]") if isinstance(key, int) else key, *rest))
        for _, key, *rest in paths
    ]


def _flat_paths(arguments: Arguments) -> Iterator[Path]:
    """Yields the path of each of the `flat_leaves`, which list NNX variables first."""
    nodes = [(plain(keys), x) for keys, x in jax.tree.leaves_with_path(arguments, is_nnx)]
    if objects := [(path, x) for path, x in nodes if is_nnx(x)]:
        for (index, *rest), _, _ in named_leaves(nnx().state([x for _, x in objects], graph=True)):
            yield *objects[index][0], *rest
    yield from (path for path, x in nodes if not is_nnx(x))
