"""Makes the processes of a `jax.distributed` job act as one for the length of a call.

They talk through JAX's coordination service. Unlike a collective it involves no device, so a
background thread can use it while the training loop runs.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp

from jaxckpt.errors import CheckpointError, ConfigError, CorruptCheckpointError
from jaxckpt.storage.steps.folder import StepGoneError

T = TypeVar("T")

JOIN_SECONDS = 1200  # How long a process waits for the others to make the same call.
# Once all have joined, each answers or dies, and JAX ends a job that has lost a process.
_WORK_SECONDS = 24 * 3600
# What callers tell apart, so that every process takes the same branch.
_ERRORS = (StepGoneError, CorruptCheckpointError, ConfigError, CheckpointError)

_calls = itertools.count()


class Processes:
    """The processes that take part in a call. This base class is one process by itself.

    With several, all must call each method in the same order. An error on any process is raised on
    all, and what passes between them must be JSON data.
    """

    index = 0
    size = 1

    def gather(self, work: Callable[[], Any], decide: Callable[[list[Any]], T]) -> T:
        """Runs `work` on every process, and `decide` on the first with all their results.

        Returns the result of `decide` on every process.
        """
        return decide([work()])

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first process alone, and returns its result on all."""
        return self.gather(lambda: None, lambda _: work())

    def each(self, work: Callable[[], T]) -> T:
        """Runs `work` on every process, and returns each its own result once all have one."""
        results: list[T] = []
        self.gather(lambda: results.append(work()), lambda _: None)
        return results.pop()


class SeveralProcesses(Processes):
    """The processes of a distributed job. `call` names what they do, and must be equal on all."""

    def __init__(self, call: str) -> None:
        if not jax.distributed.is_initialized():
            raise ConfigError(
                "Checkpoints across several processes need JAX's coordination service. "
                "Call jax.distributed.initialize() at the start of the program."
            )
        self.index, self.size = jax.process_index(), jax.process_count()
        self._client = ocp.multihost.get_jax_distributed_client()
        self._call, self._number, self._rounds = call, next(_calls), itertools.count()
        self._seconds = JOIN_SECONDS
        self.gather(lambda: call, _require_one_call)
        self._seconds = _WORK_SECONDS

    def gather(self, work: Callable[[], Any], decide: Callable[[list[Any]], T]) -> T:
        key = f"jaxckpt/{self._number}/{next(self._rounds)}"
        outcome, cause = self._attempt(work)
        if self.index > 0:
            self._send(f"{key}/from/{self.index}", outcome)
            outcome = self._receive(f"{key}/to/{self.index}", 0)
        else:
            others = range(1, self.size)
            outcomes = [outcome, *(self._receive(f"{key}/from/{i}", i) for i in others)]
            outcome = next((one for one in outcomes if "error" in one), {})
            if not outcome:
                outcome, cause = self._attempt(lambda: decide([one["value"] for one in outcomes]))
            for other in others:
                self._send(f"{key}/to/{other}", outcome)
        if "error" in outcome:
            raise _ERRORS[outcome["kind"]](outcome["error"]) from cause
        return outcome["value"]

    def _attempt(self, work: Callable[[], Any]) -> tuple[dict[str, Any], Exception | None]:
        """Runs `work`, and returns its result or its error as JSON data, and the error itself."""
        try:
            return {"value": work()}, None
        except Exception as error:
            kind = next((at for at, known in enumerate(_ERRORS) if isinstance(error, known)), -1)
            return {"error": f"[process {self.index}] {error}", "kind": kind}, error

    def _send(self, key: str, outcome: dict[str, Any]) -> None:
        try:
            self._client.key_value_set(key, json.dumps(outcome))
        except jax.errors.JaxRuntimeError as error:
            raise self._lost("JAX's coordination service", error) from error

    def _receive(self, key: str, sender: int) -> dict[str, Any]:
        try:
            text = self._client.blocking_key_value_get(key, int(1000 * self._seconds))
            self._client.key_value_delete(key)
        except jax.errors.JaxRuntimeError as error:
            raise self._lost(f"Process {sender}", error) from error
        return json.loads(text)

    def _lost(self, who: str, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{who} did not answer in {self._call} ({str(error).splitlines()[0]}). Every process "
            "must make the same calls of the Checkpointer. If one has died, restart the job."
        )


def assemble(call: str) -> Processes:
    """Returns this program's processes, once all of them have reached `call`."""
    return SeveralProcesses(call) if jax.process_count() > 1 else Processes()


def _require_one_call(calls: list[str]) -> None:
    for index, call in enumerate(calls):
        if call != calls[0]:
            raise ConfigError(
                f"Process 0 called {calls[0]}, and process {index} called {call}. Every process "
                "must make the same calls of the Checkpointer, in the same order."
            )
