"""Defines the one form in which all fused kernels are handed attention, and a kernel's interface.

A `Problem` is what is known while planning. `Operands` and a `BatchMask` are the arrays of a batch.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.masks.bands import Band
from jaxckpt.types import Value

Shape = tuple[int, ...]
# A CUDA grid has at most this many blocks along the axis that the kernels give to the batch.
MAX_BATCH = 2**16 - 1


class BiasType(NamedTuple):
    """A bias's dtype, and whether it varies along the batch, the heads and the queries."""

    dtype: np.dtype
    varies: tuple[bool, bool, bool]


class Problem(NamedTuple):
    """The shapes and options of attention on one device, as far as they are known while planning.

    Attributes:
        heads: The number of heads of the keys. Each serves `groups` heads of the queries.
        depth: The size of a query and of a key.
        width: The size of a value.
        cap: The soft cap, or 0.
        band: The part of the mask that is the same in every batch.
        padding: Empty if no key is hidden from all queries, "right" if only the last ones are, and
            otherwise "any".
        pairs: Empty unless the rest of the mask depends on query and key together. It is "ranges"
            if each query may be expected to see one run of consecutive keys, and otherwise "any".
        calls: How many such problems make up one pass, if the keys are taken a part at a time.
    """

    dtype: np.dtype
    batch: int
    queries: int
    keys: int
    heads: int
    groups: int
    depth: int
    width: int
    scale: float
    cap: float = 0.0
    band: Band = Band()
    padding: Literal["", "right", "any"] = ""
    pairs: Literal["", "ranges", "any"] = ""
    bias: BiasType | None = None
    calls: int = 1

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape, Shape]:
        """Returns the shapes of the queries, the keys, the values and the result."""
        rows = self.batch, self.queries, self.heads * self.groups
        keys = self.batch, self.keys, self.heads
        return (*rows, self.depth), (*keys, self.depth), (*keys, self.width), (*rows, self.width)

    @property
    def bias_shape(self) -> Shape:
        assert self.bias is not None
        sizes = self.batch, self.heads * self.groups, self.queries, self.keys
        return tuple(np.where([*self.bias.varies, True], sizes, 1).tolist())

    @property
    def query_bytes(self) -> int:
        return int(np.prod(self.shapes[0])) * self.dtype.itemsize

    def matmul_flops(self, band: Band) -> float:
        """Returns the FLOPs of one of attention's matmuls, over the pairs in a band."""
        pairs = self.calls * band.pairs(self.queries, self.keys)
        return float(self.batch * self.heads * self.groups * pairs * (self.depth + self.width))


class BatchMask(NamedTuple):
    """The part of the mask that comes with a batch, and that applies on top of the band.

    A field that hides nothing is None.

    Attributes:
        keys: `[batch, keys]`, False for padding.
        start: `[batch, queries]`, the first key of each query's run. `end` is one past its last.
        dense: `[batch or 1, queries, keys]`, for a kernel that takes no runs.
        blind: `[batch, queries]`, True for the queries that see no key. Their results are never
            used and their cotangents are zero, but a kernel must not make a NaN of them.
        stripe: `[1]`, the stripe of the queries that a device has. Only `Striped` reads it.
    """

    keys: Value = None
    start: Value = None
    end: Value = None
    dense: Value = None
    blind: Value = None
    stripe: Value = None


class Operands(NamedTuple):
    """A kernel's differentiable arrays, in their problem's `shapes` and `bias_shape`."""

    q: Value
    k: Value
    v: Value
    bias: Value = None


# A kernel's result, and its softmax's statistics as arrays of `[batch, heads, n]`.
KernelOutput = tuple[Value, Sequence[Value]]


@dataclasses.dataclass(frozen=True)
class FusedKernel(abc.ABC):
    """A vendor's attention kernel on one kind of device.

    Attributes:
        name: What the plan's report calls it.
        takes_any_padding: Whether padding may lie between tokens, and not only at the ends.
        unfit_pairs: A clause for the report on the masks of query and key that it cannot take.
    """

    name: ClassVar[str]
    takes_any_padding: ClassVar[bool] = True
    unfit_pairs: ClassVar[str] = "some query's keys are not consecutive"
    device: Any

    @abc.abstractmethod
    def refusal(self, problem: Problem) -> str:
        """Returns why the kernel cannot take a problem, as words to follow its name, or ""."""

    def missing(self, attached: bool) -> str:
        """Returns a sentence on what this machine lacks for the kernel, with the remedy, or "".

        `attached` is False when planning for a device that this machine does not have.
        """
        return ""

    def for_trial(self, problem: Problem) -> Self:
        """Returns a kernel that runs a short problem in the way that this one runs `problem`."""
        return self

    def is_dense(self, problem: Problem) -> bool:
        """Returns whether the kernel needs the mask with an entry for each query and key."""
        return False

    def square_bytes(self, problem: Problem) -> int:
        """Returns the bytes of the kernel's arrays that have an entry for each query and key."""
        return 0

    @abc.abstractmethod
    def variants(self, problem: Problem, seen: BatchMask) -> list[tuple[Value, Problem]]:
        """Lists the problems that the kernel may run in place of `problem`, the fastest first.

        Each comes with the condition under which it is right for the mask `seen`, which is True or
        a traced scalar. The problems in the list must depend on `problem` alone.
        """

    @abc.abstractmethod
    def forward(self, problem: Problem, x: Operands, seen: BatchMask) -> KernelOutput:
        """Returns the result, and the softmax's statistics as arrays of `[batch, heads, n]`."""

    @abc.abstractmethod
    def backward(
        self, problem: Problem, x: Operands, seen: BatchMask, output: KernelOutput, cotangent: Value
    ) -> Operands:
        """Returns the gradients of the operands `x`, given the `output` of `forward`."""

    def log_sums(self, problem: Problem, seen: BatchMask, stats: Sequence[Value]) -> Value:
        """Reads each query's log-sum-exp from its statistics, as `[batch, queries, heads]`."""
        return stats[0].swapaxes(1, 2)

    @abc.abstractmethod
    def costs(self, problem: Problem) -> tuple[KernelCost, KernelCost]:
        """Estimates the costs of the forward and of the backward pass."""
