"""Runs a program's nodes in the current trace, with hooks through which a rewrite changes them."""

from collections.abc import Callable, Iterable, Sequence

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxckpt.ir.program import Node, Program
from jaxckpt.types import Value

Apply = Callable[[Node, list[Value]], Sequence[Value]]


class Values(dict[int, Value]):
    """A program's values by number. Its constants can be looked up without being put in."""

    def __init__(self, program: Program, given: Iterable[tuple[int, Value]] = ()) -> None:
        super().__init__(given)
        self._constants = program.given

    def __missing__(self, v: int) -> Value:
        return self._constants[v]


def evaluate(
    program: Program,
    values: dict[int, Value],
    start: int = 0,
    stop: int | None = None,
    *,
    apply: Apply = Node.apply,
    block: Callable[[int], int | None] = lambda position: None,
    forget: bool = False,
) -> None:
    """Runs a range of nodes in the current trace, and puts their results into `values`.

    Args:
        apply: Runs one node on its operands.
        block: Is asked at each position. It may run the nodes from there on in its own way, and
            then returns the position after them.
        forget: Whether to drop each value after its last use, which outside `jit` frees its memory.
    """
    position, stop = start, len(program.nodes) if stop is None else stop
    while position < stop:
        end = block(position)
        if end is None:
            end = position + 1
            run_node(program.nodes[position], values, apply)
        for node in program.nodes[position:end] if forget else ():
            for v in node.inputs:
                if program.last_use[v] < end:
                    values.pop(v, None)
        position = end


def run(program: Program, args: Sequence[Value]) -> list[jax.Array]:
    """Runs a whole program on `args`, and returns its outputs as arrays."""
    values = Values(program, zip(program.inputs, args, strict=True))
    evaluate(program, values)
    return [jax.numpy.asarray(values[v]) for v in program.outputs]


def run_node(node: Node, values: dict[int, Value], apply: Apply = Node.apply) -> None:
    """Runs one node on its operands in `values`, and adds its results there."""
    values.update(zip(node.outputs, apply(node, [values[v] for v in node.inputs]), strict=True))


def naming(names: dict[int, str], apply: Apply = Node.apply) -> Apply:
    """Returns a version of `apply` that puts a `checkpoint_name` on each value in `names`."""

    def named(node: Node, args: list[Value]) -> list[Value]:
        results = zip(node.outputs, apply(node, args), strict=True)
        return [checkpoint_name(x, names[v]) if v in names else x for v, x in results]

    return named
