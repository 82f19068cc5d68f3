"""Receives each of jaxckpt's gradients while a user's step is traced, and says how it runs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax

from jaxckpt.accumulation.rows import describe_node
from jaxckpt.errors import ConfigError
from jaxckpt.ir import versions
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.gradient_sites import gradient_site
from jaxckpt.ir.identity import is_same
from jaxckpt.ir.program import Node, Program
from jaxckpt.jitting import tracing
from jaxckpt.jitting.tracing import TracedLoss
from jaxckpt.rewrites.tiling.graph import matmuls_in
from jaxckpt.types import Value

# Takes a loss's arguments to its results and its gradients.
Differentiator = Callable[[list[Value]], tuple[list[Value], list[Value]]]


def has_changed(name: str) -> ConfigError:
    """Returns the error for a function that gave another program when it was traced again."""
    return ConfigError(
        f"{name} ran other operations, or had other constants, when it was traced again. A planned "
        "step is traced more than once, so it must not depend on Python state that it changes, "
        "such as a counter or NumPy's random numbers. Pass those in as arguments."
    )


@dataclasses.dataclass
class GradientHandler:
    """Collects the losses of one trace, and differentiates each.

    Attributes:
        runners: The losses of the first trace, each with what takes its plain gradient's place.
        notes: Why parts of the step run as they are written.
    """

    runners: Sequence[tuple[TracedLoss, Differentiator | None]] = ()
    losses: list[TracedLoss] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        """Returns the loss's results and gradients, from its runner or else from `jax.grad`."""
        if runner := self._runner_for(loss):
            return runner(args)

        def forward(trained: list[Value]) -> tuple[Value, list[Value]]:
            given = dict(zip(loss.trained, trained, strict=True))
            results = run(loss.program, [given.get(i, x) for i, x in enumerate(args)])
            return results[0], results

        grads, results = jax.grad(forward, has_aux=True)([args[i] for i in loss.trained])
        return results, grads

    def _runner_for(self, loss: TracedLoss) -> Differentiator | None:
        """Records a loss and returns its runner, after checking it against the first trace's."""
        self.losses.append(loss)
        if not self.runners:
            return None
        first, runner = self.runners[min(len(self.losses), len(self.runners)) - 1]
        is_expected = first.trained == loss.trained and len(self.losses) <= len(self.runners)
        if not (is_expected and is_same(first.program, loss.program)):
            raise has_changed(loss.name)
        return runner

    def decline(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


class StandInHandler(GradientHandler):
    """Puts stand-ins in the place of each gradient, for a quick trace of the rest of the step."""

    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        program = loss.program
        results = [zeros_of(program.avals[v]) for v in program.outputs]
        # The barrier keeps what the step computes for the loss from counting as dead code.
        return jax.lax.optimization_barrier(((results, [args[i] for i in loss.trained]), args))[0]


def plain_gradients(program: Program) -> Iterator[Node]:
    """Yields the matmuls of each backward pass that was not planned."""
    for node in program.nodes:
        if any(frame.name == tracing.SCOPE for frame in node.frames):
            continue
        if versions.is_transposed(node.name_stack) and matmuls_in([node]):
            yield node
        else:
            for body in node.bodies:
                yield from plain_gradients(body)


def notes_on_plain_gradients(program: Program, *, captures: bool) -> list[str]:
    """Names each gradient that was not planned by its line, and says how to have it planned."""
    sites: dict[str | None, Node] = {}
    for node in plain_gradients(program):
        sites.setdefault(gradient_site(node), node)
    if captures:
        cause = (
            "capture_grads=True cannot reach the call{}. It reaches the grad and value_and_grad of "
            "JAX, NNX and Equinox if they are looked up while the step runs, but not a name from "
            "`from jax import grad`, a gradient function that was made earlier, or jax.vjp. Call "
            "jax.grad inside the step, or use jaxckpt.grad."
        )
    else:
        cause = (
            "a plain grad or value_and_grad takes it{}. Change that name to jaxckpt.grad or "
            "jaxckpt.value_and_grad, or give jaxckpt.jit capture_grads=True. If an optimizer takes "
            "it, give it value_fn=jaxckpt.value_and_grad(loss).value."
        )
    return [
        f"The gradient through {describe_node(node)} is not planned, as "
        + cause.format(f" at {site}" if site else "")
        for site, node in sites.items()
    ]


def is_differentiated_again(program: Program, outer: int = 0) -> bool:
    """Tells whether a planned gradient lies under another derivative than its own.

    A `jit` or a loop between the two hides that while the gradient is traced.
    """
    for node in program.nodes:
        count = outer + versions.derivatives_around(node.name_stack, tracing.SCOPE)
        if any(frame.name == tracing.SCOPE for frame in node.frames):
            if count > 1:
                return True
        elif any(is_differentiated_again(body, count) for body in node.bodies):
            return True
    return False
