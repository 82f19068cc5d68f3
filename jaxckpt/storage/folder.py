"""Finding the steps in a checkpoint folder and checking their files. Nothing here writes."""

import errno
import json
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage import checksums, manifest, threads
from jaxckpt.storage.manifest import Damage, Manifest

GRADIENTS = "gradients"
# Goes into Orbax's own metadata, so that a step that lost its manifest is still known as ours.
MARK = "jaxckpt"

_STEP_METADATA = "_CHECKPOINT_METADATA"
_STEP = re.compile(r"step_(0|[1-9][0-9]*)")
_ORBAX_STEP = re.compile(r"(?:.*_)?([0-9]+)")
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
        return MARK in json.loads((path / _STEP_METADATA).read_bytes())["custom_metadata"]
    except (KeyError, TypeError):
        return False
    except (OSError, ValueError, RecursionError):
        return all(_WRITTEN_BY_A_SAVE.fullmatch(name) for name in names)


def orbax_steps(root: Path) -> dict[int, Path]:
    """Returns the folders in `root` that are named and laid out like Orbax's own steps."""
    own = {step_path(root, step) for step in own_steps(root)}
    steps = {}
    for path in children(root):
        match = _ORBAX_STEP.fullmatch(path.name)
        if match and path not in own and _is_orbax(path):
            steps[int(match[1])] = path
    return steps


def _is_orbax(path: Path) -> bool:
    if not path.is_dir() or (path / manifest.FILE_NAME).exists():
        return False
    # An item that is a checkpoint by itself is a step, and `path` a run such as "seed_1".
    items = (item for item in orbax_items(path) if not (item / _STEP_METADATA).exists())
    return (path / _STEP_METADATA).exists() or any(items)


def orbax_items(path: Path) -> list[Path]:
    """Returns the folders of the pytrees in one of Orbax's steps."""
    found = list(path.glob("_METADATA")) or sorted(path.glob("*/_METADATA"))
    return [file.parent for file in found]


def set_aside(root: Path, reason: str = "damaged|rewound") -> list[str]:
    """Returns the names of the steps that a writer set aside."""
    names = (path.name for path in children(root))
    return [name for name in names if re.fullmatch(rf"step_\d+\.({reason})(-\d+)?", name)]


def listed_steps(root: Path) -> list[int]:
    """Returns the whole steps. Orbax's own count only until jaxckpt has saved in the folder."""
    return whole_steps(root) if own_steps(root) else sorted(orbax_steps(root))


def find(root: Path, step: int | None) -> tuple[int, Path | None]:
    """Returns `step` or the newest, and with it its folder if Orbax itself wrote it."""
    own = own_steps(root)
    if step in own or (step is None and own):
        return own[-1] if step is None else step, None
    others = orbax_steps(root)
    if step in others or (step is None and others):
        step = max(others) if step is None else step
        return step, others[step]
    raise no_such_step(root, step)


def step_named(root: Path, name: str) -> int | None:
    """Returns the step whose folder in `root` is `name`, if it is a step's."""
    path, match = root / name, _ORBAX_STEP.fullmatch(name)
    if _STEP.fullmatch(name) and _is_ours(path):
        return int(name.removeprefix("step_"))
    return int(match[1]) if match and _is_orbax(path) else None


def verifiable(root: Path, step: int | None) -> list[int]:
    """Returns `step`, or all steps. Raises if the one, or all there are, have no checksums."""
    steps = [own for own in own_steps(root) if step in (None, own)]
    if not steps and (step is not None or orbax_steps(root)):
        raise CheckpointError(
            f"Orbax's step {find(root, step)[0]} in {root} has no checksums, so it cannot be "
            "verified. Restore it and save it again to give it some."
        )
    return steps


def no_such_step(root: Path, step: int | None) -> CheckpointError:
    steps = listed_steps(root)
    if steps:
        return CheckpointError(f"There is no step {step} in {root}. It holds the steps {steps}.")
    return CheckpointError(
        f"There is no checkpoint in {root}. checkpoint_dir must be the folder that holds the step "
        "folders. To start afresh where nothing was saved, use resume()."
    )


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
            _check_size(inside, name, record)
        chosen = list(filter(read, found.files))
        sums = threads.map_all(checksums.of_file, [inside / name for name in chosen])
        for name, checksum in zip(chosen, sums, strict=True):
            if checksum != found.files[name].crc32c:
                raise Damage(f"{name} does not match its checksum")
    except (Damage, OSError) as error:
        if not path.exists():
            raise StepGoneError(f"Step {step} was removed from {root} while being read.") from None
        if isinstance(error, OSError) and error.errno not in _MEANS_DAMAGE:
            raise CheckpointError(f"Cannot read step {step} in {root}: {error}.") from error
        raise damaged(root, step, error) from None
    return found


def _check_size(step_dir: Path, name: str, record: manifest.FileRecord) -> None:
    path = Path(os.path.realpath(step_dir / name))
    if not path.is_relative_to(step_dir):
        raise Damage(f"{name} points outside its folder")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Damage(f"{name} is not a regular file")
    if status.st_size != record.size:
        raise Damage(f"{name} has {status.st_size} bytes, not {record.size}")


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
