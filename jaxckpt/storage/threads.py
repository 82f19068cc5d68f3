"""Spreads work that releases the GIL over a few threads, also while Python exits."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8


def map_all(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns `work(item)` for each item, or raises the error of the earliest one that failed.

    The calling thread works too, so this finishes even if no thread can be started. Python's own
    pools refuse work at exit, when a background save may still be running.
    """
    queue = collections.deque(enumerate(items))
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}

    def serve() -> None:
        with contextlib.suppress(IndexError):  # The queue is empty.
            while not errors:
                number, item = queue.popleft()
                try:
                    results[number] = work(item)
                except Exception as error:
                    errors[number] = error

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):
            for _ in range(min(len(queue), os.cpu_count() or 1, _MOST_THREADS) - 1):
                helper = threading.Thread(target=serve, name="jaxckpt-helper")
                helper.start()
                helpers.append(helper)
        serve()
    finally:
        queue.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in sorted(results)]
