"""Finding the steps in a checkpoint folder and checking their files. Nothing here writes."""

import errno
import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage import checksums, manifest
from jaxckpt.storage.manifest import Damage, Manifest

GRADIENTS = "gradients"
# Goes into Orbax's own metadata, so that a step that lost its manifest is still known as ours.
MARK = "jaxckpt"

_STEP = re.compile(r"step_(0|[1-9][0-9]*)")
_WRITTEN_BY_A_SAVE = re.compile(
    r"_CHECKPOINT_METADATA|_METADATA|_sharding|array_metadatas|commit_success\.txt|d|gradients"
    r"|manifest\.ocdbt|ocdbt\.process_\w+"
)
# Any other error, such as a missing permission, says nothing about the step itself.
_MEANS_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EIO)


class StepGoneError(CheckpointError):
    """A writer removed the step while it was being read."""


def step_path(root: Path, step: int) -> Path:
    return root / f"step_{step}"


def children(root: Path) -> list[Path]:
    """Returns what is in `root`, which need not exist yet."""
    try:
        return sorted(root.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(
            f"Cannot list {root}: {error.strerror}. checkpoint_dir must be a readable folder."
        ) from error


def own_steps(root: Path) -> list[int]:
    """Returns the steps that jaxckpt saved in `root`, whole or damaged, oldest first."""
    while True:
        named = {int(m[1]): path for path in children(root) if (m := _STEP.fullmatch(path.name))}
        steps = sorted(step for step, path in named.items() if _is_ours(path))
        # If a writer removed one meanwhile, it has committed another that the listing lacks.
        if all(map(os.path.lexists, named.values())):
            return steps


def _is_ours(path: Path) -> bool:
    try:
        names = os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # Reading it reports the error; leaving it out could start a run afresh.
    if manifest.FILE_NAME in names:
        return True
    try:
        return MARK in json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
    except (KeyError, TypeError):
        return False
    except (OSError, ValueError, RecursionError):
        return all(_WRITTEN_BY_A_SAVE.fullmatch(name) for name in names)


def set_aside_as_damaged(root: Path) -> list[Path]:
    """Returns the folders of steps that a writer found damaged."""
    return [p for p in children(root) if re.fullmatch(r"step_\d+\.damaged(-\d+)?", p.name)]


def every_file(name: str) -> bool:
    return True


def no_file(name: str) -> bool:
    return False


def metadata_files(name: str) -> bool:
    """Chooses all but the files of array data, which Orbax keeps in folders named "d"."""
    return "d" not in name.split("/")[:-1]


def check(root: Path, step: int, read: Callable[[str], bool] = every_file) -> Manifest:
    """Returns a step's manifest, once its files are found to agree with it.

    Every file's size is compared, and the checksums of those that `read` chooses.

    Raises:
        CorruptCheckpointError: The step is damaged.
        CheckpointError: It cannot be judged, being unreadable, gone or of a newer format.
    """
    path = step_path(root, step)
    try:
        found = manifest.read(path)
        if found.step != step:
            raise Damage(f"it holds step {found.step}, so the folder was renamed")
        inside = path.resolve()
        for name, record in found.files.items():
            _check_file(inside, name, record, read(name))
    except (Damage, OSError) as error:
        if not path.exists():
            raise StepGoneError(f"Step {step} was removed from {root} while being read.") from None
        if isinstance(error, OSError) and error.errno not in _MEANS_DAMAGE:
            raise CheckpointError(f"Cannot read step {step} in {root}: {error}.") from error
        raise damaged(root, step, error) from None
    return found


def _check_file(step_dir: Path, name: str, record: manifest.FileRecord, read: bool) -> None:
    path = Path(os.path.realpath(step_dir / name))
    if not path.is_relative_to(step_dir):
        raise Damage(f"{name} points outside its folder")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Damage(f"{name} is not a regular file")
    if status.st_size != record.size:
        raise Damage(f"{name} has {status.st_size} bytes, not {record.size}")
    if read and checksums.of_file(path) != record.crc32c:
        raise Damage(f"{name} does not match its checksum")


def damaged(root: Path, step: int, cause: object) -> CorruptCheckpointError:
    if isinstance(cause, FileNotFoundError):
        cause = f"{cause.filename} is missing"
    return CorruptCheckpointError(f"Step {step} in {root} is damaged: {cause}.")


def whole_steps(root: Path) -> list[int]:
    """Returns the steps whose files are all there, at full size. No array data is read."""
    whole = []
    for step in own_steps(root):
        try:
            check(root, step, no_file)
        except (CorruptCheckpointError, StepGoneError):
            continue
        except manifest.NewerFormatError:
            pass
        whole.append(step)
    return whole


def verify(root: Path, steps: list[int]) -> dict[int, CorruptCheckpointError | None]:
    """Reads every byte of `steps`, and returns each one's damage, or None if it is sound."""
    results: dict[int, CorruptCheckpointError | None] = {}
    for step in steps:
        try:
            check(root, step)
            results[step] = None
        except CorruptCheckpointError as error:
            results[step] = error
        except StepGoneError:
            continue
    return results
