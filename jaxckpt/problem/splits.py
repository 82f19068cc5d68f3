"""What the two ways of splitting a batch have in common.

`RowTiles` cuts the whole batch's program, and always gives its result. The microbatches that a
caller of `make_train_step` pins trace the loss anew for each size. Either way, replicas should add
up their own gradients and reduce them once, and a trial trace tells whether they can.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator

import jax

from jaxckpt.errors import JaxckptError
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir.program import Program
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.replicas import Replicas


class BatchSplit(abc.ABC):
    """A way to run one gradient on a part of its batch at a time.

    Attributes:
        unit: The number of rows that every part is a multiple of.
        program: Returns the program for a part of so many rows on all devices. Where replicas
            accumulate apart, it is the program of one replica's share.
        why_order_matters: Why the parts' results cannot be averaged in any order, or "".
    """

    why_order_matters = ""

    def __init__(self, gradient: Gradient, group: int = 1) -> None:
        self.gradient, self.unit = gradient, group * gradient.reduction.shards
        self.program = functools.cache(self._trace)

    @property
    def replicas(self) -> Replicas | None:
        """The replicas that accumulate apart, or None if each part's gradient is reduced."""
        return None if self.why_replicas_cannot_wait else self.gradient.reduction.replicas

    @functools.cached_property
    def why_replicas_cannot_wait(self) -> str:
        """The reason why the mesh's replicas cannot accumulate apart, or "" if there is none."""
        if (replicas := self.gradient.reduction.replicas) is None:
            return ""
        if replicas.are_mapped_in(self.gradient.program):
            return "the loss has a shard_map over them"
        try:
            return self._try_on(replicas)
        except JaxckptError:
            raise
        except Exception as error:
            # JAX raises these if the meshes of two types differ, and for a mapped `ragged_dot`.
            tolerate(error, "The replicas cannot run apart.", (ValueError, NotImplementedError))
            return "the loss ties its arrays to the whole mesh"

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Enters the mesh under which `program` is traced, and under which it can be rewritten."""
        replicas = self.replicas
        with self.gradient.placement.context(), contextlib.ExitStack() as stack:
            if replicas:
                stack.enter_context(jax.sharding.use_abstract_mesh(replicas.own_mesh))
            yield

    def why_result_changes(self, size: int) -> str:
        """Says why parts of `size` rows may not give the whole batch's result, or returns ""."""
        return ""

    @abc.abstractmethod
    def note(self, size: int) -> str:
        """Returns what a plan's report should say about parts of `size` rows, or ""."""

    @abc.abstractmethod
    def _trace(self, rows: int) -> Program:
        """Traces the program for a part of so many rows."""

    @abc.abstractmethod
    def _try_on(self, replicas: Replicas) -> str:
        """Traces the smallest part on each replica apart. Returns why that is unfit, or ""."""
