"""Names the arguments and results of a step under `nnx.jit` as the user knows them.

NNX hands JAX the variables of each object as a numbered list, so JAX's own names say nothing.
"""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import jax

from jaxckpt.buffers.memory import Buffer, StepMemory
from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.jitting.request import Request
from jaxckpt.types import PyTree, Value


def with_argument_names(
    memory: StepMemory, request: Request, traced: jax.stages.Traced
) -> StepMemory:
    """Returns the buffers with NNX's paths, where the call's leaves match the trace's."""
    if not request.is_nnx:
        return memory
    args, kwargs = request.chosen("static").blanked(request.arguments)
    parameters = inspect.signature(request.fn).parameters.values()
    known = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    names = [*known, *(f"args[{i}]" for i in range(len(args)))]
    seen: set[int] = set()
    named = (*zip(names, args, strict=False), *sorted(kwargs.items()))
    leaves = [leaf for name, tree in named for leaf in _leaves(name, tree, seen)]
    shapes = [x.shape for x in jax.tree.leaves(traced.args_info)]
    is_matched = [getattr(x, "shape", ()) for _, x in leaves] == shapes
    # NNX returns the arguments, the keyword arguments and the result, or the result and updates.
    form: Any = traced.out_tree
    starts = {"result[0]": "result", "result[1]": "new state"}
    if len(form.children()) == 3:
        starts = {f"result[0][{i}]": f"new {name}" for i, name in enumerate(names[: len(args)])}
        starts |= {f"result[1][{name!r}]": f"new {name}" for name in kwargs}
        starts["result[2]"] = "result"

    def name_of(buffer: Buffer) -> str:
        if buffer.position >= 0:
            return leaves[buffer.position][0] if is_matched else buffer.name
        for old, new in starts.items():
            if buffer.name.startswith(old):
                return buffer.name.replace(old, new, 1) if new == "result" else new
        return buffer.name

    buffers = (dataclasses.replace(x, name=name_of(x)) for x in memory.buffers)
    return dataclasses.replace(memory, buffers=tuple(buffers))


def _leaves(name: str, tree: PyTree, seen: set[int]) -> Iterator[tuple[str, Value]]:
    """Yields an argument's leaves with their paths. A shared variable comes only once."""
    for keys, node in jax.tree_util.tree_flatten_with_path(tree, is_nnx)[0]:
        outer = name + jax.tree_util.keystr(keys)
        inner: Any = [((), node)]
        if is_nnx(node, "Pytree"):
            inner = nnx().to_flat_state(nnx().state(node, graph=True))
        for path, variable in inner:
            if is_nnx(variable) and id(variable) in seen:
                continue
            seen.add(id(variable))
            whole = outer + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in path)
            yield from ((whole, leaf) for leaf in jax.tree.leaves(variable))
