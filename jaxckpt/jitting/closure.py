"""Lets a loss be traced on the very arguments that it was given.

`jax.grad` leaves alone what it does not differentiate. Flattening such an argument for a trace
would sort its dicts, trace its NumPy arrays and lose what the loss writes into it. So the trace
closes over the arguments. Only those with NNX objects are passed, as NNX lets no inner trace change
an outer one's variables.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxckpt.frameworks import is_nnx
from jaxckpt.jitting.arguments import Arguments, by_key, replaced
from jaxckpt.models.marks import marking
from jaxckpt.models.paths import leaves_of
from jaxckpt.types import Value


class LossClosure:
    """Calls `fn` when it is called with `passed`. `arrays` are the JAX arrays in the others."""

    def __init__(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        self.func, given = fn, by_key(arguments)
        self._held = {k: x for k, x in given.items() if not any(map(is_nnx, leaves_of(x, is_nnx)))}
        self.passed = replaced(arguments, dict.fromkeys(self._held))
        leaves = leaves_of(replaced(arguments, dict.fromkeys(given.keys() - self._held.keys())))
        self.arrays = [x for x in leaves if isinstance(x, jax.Array)]
        self._written: list[tuple[Any, Any]] = []
        self._before = [
            (x, dict(x) if isinstance(x, dict) else list(x))
            for x in _containers(self._held.values())
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Value]]:
        """Returns the result, and the traced arrays that `fn` put into its arguments."""
        args, kwargs = replaced((args, kwargs), self._held)
        with marking((args, kwargs)):
            result = self.func(*args, **kwargs)
        before = set(map(id, self.arrays))
        self._written = [
            (container, key)
            for container in _containers(self._held.values())
            for key in (container if isinstance(container, dict) else range(len(container)))
            if isinstance(container[key], jax.core.Tracer) and id(container[key]) not in before
        ]
        return result, [container[key] for container, key in self._written]

    def finish(self, results: tuple[Any, list[Value]]) -> Any:
        """Puts the values of those arrays in their tracers' places, and returns the result."""
        for (container, key), x in zip(self._written, results[1], strict=True):
            container[key] = jax.lax.stop_gradient(x)
        return results[0]

    def undo(self) -> None:
        """Takes back what a trace did to the arguments, so that `fn` can run unplanned."""
        for container, before in self._before:
            if _identities(container) != _identities(before):  # Some dicts refuse any change.
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(before)


def _containers(roots: Iterable[object]) -> list[Any]:
    """Lists the dicts and lists under `roots`, with each dataclass's dict of fields."""
    found: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            node = getattr(node, "__dict__", None)
        if isinstance(node, dict | list | tuple) and id(node) not in found:
            found[id(node)] = node
            waiting += node.values() if isinstance(node, dict) else node
    return [x for x in found.values() if not isinstance(x, tuple)]


def _identities(container: Any) -> list[int]:
    parts = (*container, *container.values()) if isinstance(container, dict) else container
    return list(map(id, parts))
