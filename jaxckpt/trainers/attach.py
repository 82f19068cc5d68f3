"""`attach`: a memory budget for a trainer whose step belongs to another library."""

from typing import Any

from jaxckpt.config import MemoryConfig
from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import derives
from jaxckpt.trainers.attachment import Attachment
from jaxckpt.trainers.keras import KerasAttachment
from jaxckpt.trainers.tunix import TunixAttachment


def attach(
    trainer: Any, /, *, memory: MemoryConfig | int | float | str | None, **options: Any
) -> Attachment:
    """Makes a Keras model's `fit`, or a Tunix trainer's `train`, run within a memory budget.

    Training and evaluation give the same results as before, up to rounding. Each is planned on its
    first batch of a new shape, which raises `BudgetError` if nothing fits. Only this one object is
    changed, and a second `attach` replaces the first.

    Args:
        trainer: A Keras 3 model on the JAX backend, compiled or not, or a Tunix `PeftTrainer`,
            such as a `DPOTrainer`.
        memory: As for `jit`. It covers the weights, the optimizer's state and the batch.
        **options: The other arguments of `jit`, for the training step. Evaluation shares `mesh`,
            `precision` and `compiler_options`.

    Returns:
        A handle with `plan` and `eval_plan`, the `TrainPlan`s of the latest steps, and `detach()`.
    """
    options["memory"] = memory
    if derives(type(trainer), "keras", "Model"):
        return KerasAttachment(trainer, options)
    if derives(type(trainer), "tunix.sft.peft_trainer", "PeftTrainer"):
        return TunixAttachment(trainer, options)
    kind = type(trainer)
    raise ConfigError(
        f"attach takes a Keras 3 model or a Tunix PeftTrainer, not a {kind.__module__}."
        f"{kind.__qualname__}. For any other trainer, put its step under "
        "jaxckpt.jit(step, memory=..., capture_grads=True)."
    )
