"""Reads English text, and cuts it into padded batches of bytes."""

import io
import json
import pathlib
import re
from pydoc_data.topics import topics

import numpy as np


class TextError(Exception):
    """A text that cannot be trained on."""


def read_text(path: pathlib.Path | None) -> str:
    """The text of a file, however its editor saved it. With no path, Python's own help topics."""
    if path is None:
        return "\n\n".join(topics[name] for name in sorted(topics))
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise TextError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        # json's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if "\0" not in text:
            return text
    except UnicodeDecodeError:
        pass
    raise TextError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")


class Documents:
    """The paragraphs of a text, as bytes. One that is longer than `length` is cut into several."""

    def __init__(self, text: str, length: int, at_least: int = 2) -> None:
        paragraphs = (" ".join(part.split()).encode() for part in re.split(r"\n\s*\n", text))
        framed = [b"\n" + paragraph + b"\n" for paragraph in paragraphs if paragraph]
        pieces = [p[i : i + length + 1] for p in framed for i in range(0, len(p) - 1, length)]
        if len(pieces) < at_least:
            raise TextError(
                f"The text is too short: it makes {len(pieces)} documents of up to {length} bytes, "
                f"and training needs {at_least}. Give a longer one."
            )
        self.lengths = np.array([len(piece) - 1 for piece in pieces])
        padded = b"".join(piece.ljust(length + 1, b"\0") for piece in pieces)
        self.rows = np.frombuffer(padded, np.uint8).reshape(len(pieces), length + 1)

    def batch(self, step: int, size: int) -> dict[str, np.ndarray]:
        """It depends on `step` alone, so a resumed run sees the data of an unbroken one."""
        return self.take(np.random.default_rng(step).integers(len(self.rows), size=size))

    def take(self, chosen: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.rows[chosen].astype(np.int32)
        mask = np.arange(rows.shape[1] - 1) < self.lengths[chosen, None]
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:], "mask": mask}
