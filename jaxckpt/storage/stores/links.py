"""Recognizes symbolic links that lead nowhere, as to a volume that is not mounted.

Such a link must not pass for an empty folder, or the run would start afresh.
"""

import os
from pathlib import Path

from jaxckpt.errors import CheckpointError


class BrokenLinkError(CheckpointError):
    """The error of a link whose target is out of reach. That is neither damage nor a new run."""


def broken(path: Path) -> Path | None:
    """Returns the link that leads nowhere, if `path` or a folder above it is one."""
    nearest = next((part for part in (path, *path.parents) if os.path.lexists(part)), None)
    if nearest is not None and os.path.islink(nearest):
        try:
            nearest.stat()
        except FileNotFoundError:
            return nearest
        except OSError:  # Whoever opens it is told why not.
            pass
    return None


def require_unbroken(path: Path) -> None:
    """Raises a `BrokenLinkError` if `path` or a folder above it is a link that leads nowhere."""
    if (link := broken(path)) is not None:
        raise BrokenLinkError(
            f"{link} is a link to {os.readlink(link)}, which is not there. Mount or fetch that. "
            "If it is meant to be new, create it, and if it is gone for good, remove the link."
        )


def resolve(path: Path) -> Path:
    """Follows the links in `path` up to a broken one, which stays, to be reported on use."""
    resolved = path.resolve()
    link = broken(path.absolute())
    return (
        resolved
        if link is None
        else link.parent.resolve() / path.absolute().relative_to(link.parent)
    )
