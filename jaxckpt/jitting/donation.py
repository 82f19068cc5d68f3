"""Makes donated arguments in the host's memory pair up with the results that go there.

JAX gives each result the first free donated buffer of its shape and type. It looks at the kind of
memory only if every argument and result has a sharding. A new weight could thus be handed its old
moment's buffer on the host, which aborts the process. So the results are put in an order in which
that rule finds the right pairs.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax

from jaxckpt.types import Aval, PyTree, Value


def donation_order(traced: jax.stages.Traced) -> tuple[int, ...]:
    """Lists the positions of a step's results, in the order of the arguments that they can take."""

    def kind(aval: Aval) -> object:
        return aval.shape, aval.dtype, aval.memory_space

    waiting = collections.defaultdict(list)
    for i, aval in enumerate(traced.jaxpr.out_avals):
        waiting[kind(aval)].append(i)
    arguments = jax.tree.leaves(traced.args_info)
    # Closed-over constants may come first among the jaxpr's inputs.
    avals = traced.jaxpr.in_avals[len(traced.jaxpr.in_avals) - len(arguments) :]
    donated = (kind(aval) for x, aval in zip(arguments, avals, strict=True) if x.donated)
    paired = [waiting[x].pop(0) for x in donated if waiting[x]]
    return (*paired, *sorted(i for rest in waiting.values() for i in rest))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Reordered:
    """A jitted function's `results`, whose leaves JAX sees in `order`."""

    results: PyTree
    order: tuple[int, ...]

    def tree_flatten(self) -> tuple[list[Value], Any]:
        leaves, form = jax.tree.flatten(self.results)
        return [leaves[i] for i in self.order], (form, self.order)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Sequence[Value]) -> Self:
        form, order = static
        placed = dict(zip(order, leaves, strict=True))
        return cls(jax.tree.unflatten(form, [placed[i] for i in sorted(order)]), order)


class Unwrapping:
    """Calls a jitted function, and takes its results out of `Reordered`.

    `tree_unflatten` cannot do that itself, since JAX's fast dispatch flattens its result again.
    """

    def __init__(self, jitted: Any) -> None:
        self._jitted, self.trace = jitted, jitted.trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._jitted(*args, **kwargs)
        return results.results if isinstance(results, Reordered) else results
