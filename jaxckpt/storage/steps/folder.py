"""Lists jaxckpt's steps in a checkpoint folder and checks their files. Nothing here writes."""

import errno
import json
import re
from collections.abc import Callable

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage.format import checksums, manifest
from jaxckpt.storage.format.manifest import Damage, Manifest
from jaxckpt.storage.format.names import (
    COMMITTED,
    DATA,
    DEFAULT_ITEM,
    GRADIENTS,
    INDEX,
    MARK,
    PART,
    STEP_METADATA,
    TREE_METADATA,
)
from jaxckpt.storage.stores.base import Store
from jaxckpt.storage.stores.links import BrokenLinkError

_STEP = re.compile(r"step_(0|[1-9][0-9]*)")
_WRITTEN_BY_A_SAVE = (STEP_METADATA, TREE_METADATA, COMMITTED, INDEX, DATA, DEFAULT_ITEM, GRADIENTS)
# Any other error, such as a missing permission, says nothing about the step itself.
_MEANS_DAMAGE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EIO)


class StepGoneError(CheckpointError):
    """The error of a step that a writer removed while it was being read."""


def step_name(step: int) -> str:
    """Returns the name of a step's folder."""
    return f"step_{step}"


def children(root: Store, folder: str = "") -> list[str]:
    """Returns what is in `root`, which need not exist yet, or in a folder in it."""
    try:
        return root.children(folder)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or (folder and error.errno == errno.ENOTDIR):
            return []
        raise CheckpointError(
            f"Cannot list {root.full(folder)}: {error.strerror or error}. checkpoint_dir must be "
            "a readable folder."
        ) from error


def own_steps(root: Store, first: int = 0) -> list[int]:
    """Returns the steps from `first` on that jaxckpt saved, whole or damaged, oldest first."""
    names = children(root)
    while True:
        named = [int(match[1]) for match in map(_STEP.fullmatch, names) if match]
        steps = [step for step in sorted(named) if step >= first and _is_ours(root, step)]
        # If a writer removed one meanwhile, it has committed another that the listing lacks.
        names = children(root)
        if set(map(step_name, named)).issubset(names):
            return steps


def _is_ours(root: Store, step: int) -> bool:
    """Returns whether jaxckpt wrote the step's folder, even if its manifest has been lost."""
    try:
        names = root.children(step_name(step))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, BrokenLinkError):
        return True  # Reading it reports the error; leaving it out could start a run afresh.
    if manifest.FILE_NAME in names:
        return True
    if not root.renames and not root.files(step_name(step)):
        return False  # The folders that a hierarchical namespace keeps of a removed step.
    try:
        metadata = root.read(f"{step_name(step)}/{STEP_METADATA}", manifest.MAX_BYTES)
        return MARK in json.loads(metadata)["custom_metadata"]
    except (KeyError, TypeError):
        return False
    except (OSError, ValueError, RecursionError, Damage, BrokenLinkError):
        return _has_our_layout(root, step_name(step), names)


def _has_our_layout(root: Store, folder: str, names: list[str]) -> bool:
    """Returns whether a folder's `names` are only those that a save of jaxckpt's writes."""
    if not all(name in _WRITTEN_BY_A_SAVE or name.startswith(PART) for name in names):
        return False
    # A `CheckpointManager` writes that item too, but no tree beside it.
    is_tree = INDEX in names or TREE_METADATA in names
    return is_tree or DEFAULT_ITEM not in names or not root.files(f"{folder}/{DEFAULT_ITEM}")


def own_step_named(root: Store, name: str) -> int | None:
    """Returns the number of the step in the folder `name`, or None unless jaxckpt saved it."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match and _is_ours(root, int(match[1])) else None


def set_aside(root: Store, reason: str = "damaged|rewound") -> list[str]:
    """Returns the names of the steps that a writer set aside, for a `reason` that is a regex."""
    return [name for name in children(root) if re.fullmatch(rf"step_\d+\.({reason})(-\d+)?", name)]


def every_file(name: str) -> bool:
    """Chooses every file, for `check` to compare with its checksum."""
    return True


def no_file(name: str) -> bool:
    """Chooses no file, so that `check` compares only sizes."""
    return False


def metadata_files(name: str) -> bool:
    """Chooses all but the files of array data, which Orbax keeps in folders named "d"."""
    return DATA not in name.split("/")[:-1]


def check(root: Store, step: int, read: Callable[[str], bool] = every_file) -> Manifest:
    """Returns a step's manifest, once its files are found to agree with it.

    Every file's size is compared, and the checksums of those that `read` chooses.

    Raises:
        CorruptCheckpointError: The step is damaged.
        CheckpointError: It cannot be judged, being unreadable, gone or of a newer format.
    """
    folder = step_name(step)
    try:
        data = root.read(f"{folder}/{manifest.FILE_NAME}", manifest.MAX_BYTES)
        found = manifest.decode(data, root.full(folder))
        if found.step != step:
            raise Damage(f"it holds step {found.step}, so the folder was renamed")
        names = list(found.files)
        for name, (size, _) in zip(names, root.stat(folder, names), strict=True):
            if size != found.files[name].size:
                raise Damage(f"{name} has {size} bytes, not {found.files[name].size}")
        names = list(filter(read, names))
        for name, checksum in zip(names, root.checksums(folder, names), strict=True):
            if checksum != found.files[name].crc32c:
                raise Damage(f"{name} does not match its checksum")
            if digest := found.files[name].sha256:
                data = root.read(f"{folder}/{name}", manifest.MAX_BYTES)
                if checksums.digest(data) != digest:
                    raise Damage(f"{name} is that of another save")
    except (Damage, OSError) as error:
        if folder not in children(root):
            raise StepGoneError(f"Step {step} was removed from {root} while being read.") from None
        if isinstance(error, OSError) and error.errno not in _MEANS_DAMAGE:
            raise CheckpointError(f"Cannot read step {step} in {root}: {error}.") from error
        raise damaged(root, step, error) from None
    return found


def damaged(root: Store, step: int, cause: object) -> CorruptCheckpointError:
    """Returns the error that says that `step` is damaged, and gives `cause` as the reason."""
    if isinstance(cause, FileNotFoundError):
        cause = f"{cause.filename} is missing"
    return CorruptCheckpointError(f"Step {step} in {root} is damaged: {cause}.")


def whole_steps(root: Store) -> list[int]:
    """Returns the steps whose files are all there, at full size. No array data is read."""
    whole = []
    for step in own_steps(root):
        try:
            check(root, step, no_file)
        except (CorruptCheckpointError, StepGoneError, BrokenLinkError):
            continue
        except manifest.NewerFormatError:
            pass
        whole.append(step)
    return whole


def verify(root: Store, steps: list[int]) -> dict[int, CorruptCheckpointError | None]:
    """Checks every byte of `steps`, and returns each one's damage, or None if it is sound."""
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
