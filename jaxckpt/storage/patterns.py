"""Chooses arrays by name, for the options `allow_missing=` and `ignore=`."""

import re
from collections.abc import Sequence

from jaxckpt.errors import ConfigError


class NamePatterns:
    """Patterns that each match a run of whole keys, anywhere in a name.

    "head" matches "model/head/kernel" and "opt_state.mu.head.bias", and not "lm_head.weight".
    Dots and slashes both part keys, and `*` stands for any text. `option` is blamed in an error.
    """

    def __init__(self, option: str, patterns: str | Sequence[str]) -> None:
        listed = [patterns] if isinstance(patterns, str) else patterns
        is_list = isinstance(listed, list | tuple | set | frozenset)
        if not is_list or not all(isinstance(one, str) and one.strip("./") for one in listed):
            raise ConfigError(
                f"{option} must be a name or a list of names, such as 'head' or ['lora_*'], or "
                f"'*' for all, not {patterns!r}."
            )
        self._patterns = [
            re.compile(".*".join(map(re.escape, _dotted(one.strip("./")).split("*"))))
            for one in listed
        ]

    def match(self, name: str) -> bool:
        """Returns whether any of the patterns matches `name`."""
        return any(pattern.search(_dotted(name)) for pattern in self._patterns)


def _dotted(name: str) -> str:
    return f".{name.replace('/', '.')}."
