"""The handle that `attach` returns, with what the attachments to all libraries share.

A trainer's methods are overridden on the one instance, so its class and modules stay as they are.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxckpt.devices.shardings import is_on_host
from jaxckpt.jitting.jit import jit
from jaxckpt.jitting.jitted import Jitted
from jaxckpt.report.train_plan import TrainPlan

# The options that suit a step with no gradient. The others describe the training step.
_SHARED = ("memory", "target", "mesh", "precision", "compiler_options")
# The attribute in which a trainer keeps its attachment.
_ATTACHED = "_jaxckpt_attachment"


class Attachment(abc.ABC):
    """A memory budget on one trainer."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        jit(**options)  # This refuses bad options now, and not in the middle of training.
        self._trainer, self._options = trainer, options
        self._train: Jitted | None = None
        self._eval: Jitted | None = None
        if earlier := vars(trainer).get(_ATTACHED):
            earlier.detach()
        self._undo = contextlib.ExitStack()
        self._undo.callback(self._forget_steps)
        self._undo.enter_context(overriding(trainer, **self._overrides(), **{_ATTACHED: self}))
        self._forget_steps()

    @property
    def plan(self) -> TrainPlan | None:
        """The plan of the latest training step, or None before the first."""
        return self._train.plan if self._train else None

    @property
    def eval_plan(self) -> TrainPlan | None:
        """The plan of the latest evaluation step, or None before the first."""
        return self._eval.plan if self._eval else None

    def detach(self) -> None:
        """Gives the trainer its own steps back. A second call does nothing."""
        self._undo.close()

    @abc.abstractmethod
    def _overrides(self) -> dict[str, Callable[..., Any]]:
        """Returns the methods that take the place of the trainer's own, by name."""

    @abc.abstractmethod
    def _forget_steps(self) -> None:
        """Makes the trainer build its steps anew."""

    def _jit_training(self, step: Callable[..., Any], **defaults: Any) -> Jitted:
        """Plans a training step. The user's options win over the library's `defaults`."""
        if "donate_argnames" in self._options:
            del defaults["donate_argnums"]
        return jit(_holding(step), **{"capture_grads": True, **defaults, **self._options})

    def _jit_forward(self, step: Callable[..., Any], **options: Any) -> Jitted:
        """Plans a step that has no gradient."""
        shared = {name: x for name, x in self._options.items() if name in _SHARED}
        return jit(_holding(step), **options, **shared)

    def _held(self, arrays: Iterable[Any], beside: Any) -> list[jax.Array]:
        """Returns those of `arrays` that take room on the devices of a step, by a weight of it."""
        mesh = self._options.get("mesh")
        devices = beside.sharding.device_set if mesh is None else set(mesh.devices.flat)
        arrays = (x for x in arrays if isinstance(x, jax.Array) and not is_on_host(x))
        return [x for x in arrays if x.sharding.device_set == devices and not x.is_deleted()]


@contextlib.contextmanager
def overriding(owner: object, **attributes: Any) -> Iterator[None]:
    """Sets attributes of one instance for a while, past the tracking in Keras's `__setattr__`."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def _holding(step: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a step take `held=`: arrays that it does not read, but that its budget has to count.

    The optimizer's state stays on the device during evaluation, for example.
    """

    @functools.wraps(step, updated=())
    def holding(*args: Any, held: object = None, **kwargs: Any) -> Any:
        return step(*args, **kwargs)

    return holding
