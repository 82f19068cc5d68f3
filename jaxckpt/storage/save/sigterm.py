"""Turns SIGTERM into a request that the training loop answers between two steps."""

import itertools
import os
import signal
import threading
from types import FrameType

import jax
from jax.experimental import multihost_utils

from jaxckpt.errors import ConfigError

EXIT_CODE = 128 + signal.SIGTERM

_polls = itertools.count()


class SigtermWatch:
    """A record of whether SIGTERM has arrived, kept from construction until `stop`.

    With several processes JAX has its own handler, and tells all of them at the same `poll`.
    """

    def __init__(self) -> None:
        self.received = False
        self._watching_pid: int | None = None
        if _is_one_of_several():
            if not getattr(jax.config, "jax_enable_preemption_service", True):
                raise ConfigError(
                    "With several processes, save_on_sigterm=True needs JAX's preemption service. "
                    "Leave jax_enable_preemption_service on."
                )
            return
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "save_on_sigterm=True needs the Checkpointer to be made on the main thread, "
                "as only that thread can handle signals."
            )
        self._watching_pid = os.getpid()
        self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def poll(self) -> bool:
        """Returns whether to stop now. Every process must call it equally often."""
        if not self.received and _is_one_of_several():
            # Not the step's number: JAX needs one that rises by one from call to call.
            self.received = multihost_utils.reached_preemption_sync_point(next(_polls))
        return self.received

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._watching_pid:
            self.received = True
        else:  # In a forked worker, or after `stop`, no loop will answer.
            signal.signal(number, self._previous)
            signal.raise_signal(number)

    def stop(self) -> None:
        """Gives SIGTERM back to the handler that had it before."""
        self._watching_pid = None
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)


def _is_one_of_several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1
