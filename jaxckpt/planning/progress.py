"""Shows what the planner is doing: as a spinner on a terminal, and in the log."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

logger = logging.getLogger("jaxckpt.planner")
Progress = Callable[[str], None]


@contextlib.contextmanager
def reporting() -> Iterator[Progress]:
    """Yields a function that takes each message on the planner's progress."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield logger.info
        return
    with console.status("Tracing the loss") as status:

        def report(message: str) -> None:
            logger.info(message)
            status.update(Text(message))

        yield report
