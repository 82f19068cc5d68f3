"""Traces any Python call to a program over arrays, and turns the program's results back.

A call's arguments may hold Python values and mutable NNX objects, which `jax.make_jaxpr` cannot
take. The former stay concrete, and changes to the latter become extra results.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import errors as flax_errors

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.ir.program import Program, is_float, trace
from jaxckpt.models.marks import marking
from jaxckpt.models.trial import Declined, Watch
from jaxckpt.types import PyTree, Value


@dataclasses.dataclass(frozen=True)
class Call:
    """A traced call.

    Attributes:
        program: The call as a function of `arrays`.
        arrays: The arrays among the call's arguments.
        finish: Takes the program's results, updates the NNX arguments and returns the call's
            result.
        changes_state: Whether the call changes any NNX variable.
    """

    program: Program
    arrays: list[Any]
    finish: Callable[[Sequence[Any]], Any]
    changes_state: bool


class _SplitTree:
    """A pytree that is split into its arrays and all else, such as flags and Python numbers."""

    def __init__(self, tree: PyTree) -> None:
        leaves, self._treedef = jax.tree.flatten(tree)
        self._positions = [i for i, leaf in enumerate(leaves) if _is_traced(leaf)]
        self.arrays = [leaves[i] for i in self._positions]
        self._others = [None if _is_traced(leaf) else leaf for leaf in leaves]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        given = dict(zip(self._positions, arrays, strict=True))
        leaves = [given.get(i, x) for i, x in enumerate(self._others)]
        return jax.tree.unflatten(self._treedef, leaves)


def trace_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    trial: bool = False,
    variables: bool = False,
) -> Call:
    """Traces `fn(*args, **kwargs)` on copies of the NNX objects among its arguments.

    Only the result's `finish` changes the originals, and only the variables that the call changed.

    Args:
        trial: Whether to raise `Declined` if the call fails, returns an NNX object, or does more
            than compute arrays and change variables, such as set an attribute.
        variables: Whether a trial may return NNX variables.
    """
    treedef: Any
    leaves, treedef = jax.tree.flatten((tuple(args), kwargs), is_leaf=is_nnx)
    objects = [leaf for leaf in leaves if is_nnx(leaf)]
    # One graph for all arguments, so that whatever they share stays shared.
    graphdef, state = nnx().split(objects, graph=True) if objects else (None, None)
    inputs = _SplitTree((state, [None if is_nnx(leaf) else leaf for leaf in leaves]))
    traced: list[tuple[_SplitTree, bool]] = []  # The results, and whether any variable changed.

    def flat(*arrays: Value) -> list[Any]:
        inner_state, others = inputs.rebuild(arrays)
        before = {path: jax.tree.leaves(value) for path, value in _variables(inner_state)}
        copies = nnx().merge(graphdef, inner_state) if objects else []
        remaining = iter(copies)
        given = treedef.unflatten(
            next(remaining) if is_nnx(leaf) else other
            for leaf, other in zip(leaves, others, strict=True)
        )
        with marking(given):
            result = _tried(fn, given, copies, variables) if trial else fn(*given[0], **given[1])
        after = _variables(nnx().state(copies, graph=True) if objects else None)
        changed = [(path, value) for path, value in after if _differs(value, before.get(path))]
        outputs = _SplitTree((result, nnx().from_flat_state(changed) if changed else {}))
        traced.append((outputs, bool(changed)))
        return outputs.arrays

    def finish(results: Sequence[Any]) -> Any:
        result, changed = traced[-1][0].rebuild(results)
        for index, part in changed.items():
            nnx().update(objects[index], part)
        return result

    try:
        program = trace(flat, *inputs.arrays)
    except (flax_errors.TraceContextError, flax_errors.JaxTransformError) as error:
        raise ConfigError(
            "The function changes the state of a module that it closes over, such as a dropout "
            "stream or batch statistics. Pass the module as an argument, or apply remat to the "
            "module itself."
        ) from error
    return Call(program, inputs.arrays, finish, changes_state=traced[-1][1])


def _variables(state: PyTree) -> Any:
    return () if state is None else nnx().to_flat_state(state)


def _tried(fn: Callable[..., Any], given: PyTree, objects: list[object], variables: bool) -> PyTree:
    """Calls `fn` on the `given` args and kwargs, or undoes its changes and raises `Declined`."""
    kinds = ("Pytree",) if variables else ()
    watch = Watch(given, objects)
    try:
        result = fn(*given[0], **given[1])
        plain = jax.Array | np.ndarray | np.generic | int | float | str
        if watch.saw_changes() or not all(
            isinstance(x, plain) for x in jax.tree.leaves(result, lambda x: is_nnx(x, *kinds))
        ):
            raise Declined("it does not only compute arrays")
    except Exception as error:  # The caller then runs it plainly, and its own errors recur there.
        watch.undo()
        raise Declined(str(error)) from error
    return result


def _is_traced(leaf: Value) -> bool:
    """Returns whether to trace a leaf. NumPy integers stay concrete, as they are often shapes."""
    if isinstance(leaf, np.ndarray):
        return is_float(leaf)
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _differs(value: Any, before: list[Any] | None) -> bool:
    """Returns whether a variable is new, or holds other arrays than the leaves `before`."""
    after = jax.tree.leaves(value)
    return before is None or list(map(id, before)) != list(map(id, after))
