"""Lets planning do without a rewrite that fails, and lets tests see that it failed.

JAX refuses programs with errors of many types, some of them private, so a trial of a rewrite must
catch them all. That would hide this package's own faults too. With `JAXCKPT_STRICT=1` they raise.
"""

import contextlib
import logging
import os
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

logger = logging.getLogger("jaxckpt.planner")
T = TypeVar("T")


def tolerate(error: Exception, outcome: str, expected: tuple[type[Exception], ...] = ()) -> None:
    """Logs a caught error with the `outcome` that it has for the plan.

    In strict mode it raises the error again, unless that is `expected` or not this package's fault.
    """
    # On an explicit mesh JAX refuses some reshapes, with an error that has no public name.
    is_expected = isinstance(error, expected) or type(error).__name__ == "ShardingTypeError"
    # Nor is it this package's fault if the user's own code raised, as a derivative's rule may.
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    is_expected |= frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "jaxckpt")
    if os.environ.get("JAXCKPT_STRICT") == "1" and not is_expected:
        raise error
    logger.debug(outcome, exc_info=error)


def first_that_works(attempts: Sequence[Callable[[], T]]) -> T:
    """Returns the result of the first attempt that does not raise, or raises the first's error."""
    try:
        return attempts[0]()
    except Exception:
        for attempt in attempts[1:]:
            with contextlib.suppress(Exception):
                return attempt()
        raise
