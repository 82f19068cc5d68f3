"""Turning SIGTERM into a request that the training loop answers between two steps."""

import os
import signal
import threading
from types import FrameType

from jaxckpt.errors import ConfigError

EXIT_CODE = 128 + signal.SIGTERM


class SigtermWatch:
    """Notes SIGTERM, from construction until `stop`."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "save_on_sigterm=True needs the Checkpointer to be made on the main thread, "
                "as only that thread can handle signals."
            )
        self.received = False
        self._watching_pid: int | None = os.getpid()
        self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._watching_pid:
            self.received = True
        else:  # In a forked worker, or after `stop`, no loop will answer.
            signal.signal(number, self._previous)
            signal.raise_signal(number)

    def stop(self) -> None:
        self._watching_pid = None
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
