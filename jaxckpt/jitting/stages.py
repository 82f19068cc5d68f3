"""The results of `trace`, `lower` and `compile` on a function under `jaxckpt.jit`.

Each is JAX's own stage of the planned step, so it can be printed and measured in the usual ways.
Planning has compiled the step already, and going on to the next stage only hands that out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxckpt.errors import ConfigError


class Stages(NamedTuple):
    """One planned step at each stage. `call` takes the arguments that are not static."""

    traced: jax.stages.Traced
    lower: Callable[[], jax.stages.Lowered]
    compiled: jax.stages.Compiled
    call: Callable[..., Any]


class _Forwarding:
    """Reads from JAX's stage whatever the subclass has not set, its base's private slots too."""

    def __init__(self, stage: Any, stages: Stages) -> None:
        self._stage, self._stages = stage, stages

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stage"), name)


class PlannedTraced(_Forwarding, jax.stages.Traced):
    """The trace of a planned step."""

    def lower(self, **options: Any) -> "PlannedLowered":
        _refuse(options, "Name the hardware with target= in jaxckpt.jit")
        return PlannedLowered(self._stages.lower(), self._stages)


class PlannedLowered(_Forwarding, jax.stages.Lowered):
    """The StableHLO of a planned step."""

    def compile(self, compiler_options: Any = None, **options: Any) -> "PlannedCompiled":
        options |= {"compiler_options": compiler_options}
        _refuse(options, "Give jaxckpt.jit itself compiler_options= or target=")
        return PlannedCompiled(self._stages.compiled, self._stages)


class PlannedCompiled(_Forwarding, jax.stages.Compiled):
    """The executable of a planned step. It takes NNX and Equinox modules too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stages.call(*args, **kwargs)


def _refuse(options: dict[str, Any], remedy: str) -> None:
    if name := next((name for name, value in options.items() if value), None):
        raise ConfigError(
            f"{name}= would compile another step than the one whose memory was checked. {remedy}."
        )
