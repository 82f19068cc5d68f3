"""Tells other programs' checkpoints from notes and logs, by their names and first bytes."""

import codecs
import enum
import errno
import math
import re
from typing import NamedTuple

from jaxckpt.storage.format.manifest import FILE_NAME, Damage
from jaxckpt.storage.format.names import (
    AGGREGATE,
    COMMITTED,
    DEFAULT_ITEM,
    INDEX,
    PART,
    SHARDING,
    STEP_METADATA,
    TREE_METADATA,
    ZARR_2,
    ZARR_3,
)
from jaxckpt.storage.stores.base import Store
from jaxckpt.storage.stores.links import BrokenLinkError

# A minus sign after a letter or digit, as in "model-10", only parts the number from the prefix.
_NUMBERED = re.compile(
    r"(.*?)((?:(?<![^\W_])-)?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)(\.msgpack|\.flax|\.ckpt)?"
)
_OF_A_STEP = re.compile(r"ckpt|che?c?kpo?i?n?t|step|epoch|iter|snapshot", re.IGNORECASE)
_OF_WEIGHTS = re.compile(
    rf"{_OF_A_STEP.pattern}|model|weight|param|state|best|last|latest|final", re.IGNORECASE
)
# Extensions that only weights have, and those that any arrays or archives may have.
_ONLY_WEIGHTS = re.compile(r".*\.(safetensors|msgpack|flax|ckpt|eqx|pth?|keras|data-\d+-of-\d+)")
_ANY_ARRAYS = re.compile(r".*\.(np[yz]|pkl|pickle|joblib|h5|hdf5|bin|tar|zip|gz|zst)")
_LOGS = re.compile(
    r"loss|metric|log|hist|stats|config|hyper|hparam|\.(txt|json|csv)", re.IGNORECASE
)
_UNFINISHED = re.compile(r".*\.orbax-checkpoint-tmp.*|(checkpoint|ckpt)[-_]?tmp")
# A map whose first key is a string, or one of Flax's arrays by itself.
_MSGPACK = re.compile(
    rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93", re.DOTALL
)
_SHORT_STRING = 0xA0  # Plus its length, msgpack's first byte of a string of up to 31 bytes.
_HEAD_BYTES = 64
# The errors of a path that exists and is out of reach.
_SHUT = (errno.EACCES, errno.EPERM, errno.ELOOP)
# How many entries of a folder are looked into. It may be a data set.
_MOST_ITEMS, _MOST_ARRAYS = 64, 4


class Kind(enum.StrEnum):
    """The sort of thing that a file or folder in a checkpoint folder is taken for."""

    ORBAX = "Orbax"
    FLAX = "Flax"
    UNREADABLE = "unreadable"  # It looks like a checkpoint, in a form that cannot be read.
    BLANK = "blank"  # Its contents say nothing. It counts only if it is named like the steps.
    NEARBY = "nearby"  # No checkpoint of this run, but worth a warning if the run has none.


class Recognized(NamedTuple):
    """What a file or folder was recognized as, with a description for messages."""

    kind: Kind
    what: str = ""


def numbered(name: str) -> tuple[str, float] | None:
    """Returns the prefix and the number in a name such as "ckpt10" or "checkpoint_1.5"."""
    match = _NUMBERED.fullmatch(name)
    if match is None or not math.isfinite(float(match[2])):
        return None
    return match[1], int(match[2]) if match[2].isdecimal() else float(match[2])


def recognize(root: Store, name: str) -> Recognized | None:
    """Returns what `name` is, or None if it is nothing like a checkpoint."""
    if _UNFINISHED.fullmatch(name):
        return Recognized(Kind.NEARBY, "a save that never finished")
    try:
        try:
            inside = root.children(name)
        except (FileNotFoundError, NotADirectoryError):
            return _recognize_file(root, name)
        return _recognize_folder(root, name, inside)
    except (FileNotFoundError, Damage):  # Gone meanwhile, or a pipe.
        return None
    except (BrokenLinkError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _SHUT:
            raise
        what = f"out of reach ({str(error).rstrip('.')})"
        if _is_step_name(name) or _OF_WEIGHTS.search(name):
            return Recognized(Kind.UNREADABLE, what)
        return Recognized(Kind.NEARBY, what) if numbered(name) else None


def entries(root: Store, name: str) -> list[str]:
    """Returns what is in `name`, or nothing if it is a file."""
    try:
        return root.children(name)
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_tree(root: Store, name: str, inside: list[str]) -> bool:
    """Returns whether the folder `name`, which lists `inside`, is one pytree of Orbax's.

    The tree need not have its metadata.
    """
    if any(x in (TREE_METADATA, INDEX, SHARDING) or x.startswith(PART) for x in inside):
        return True
    if has_aggregate(root, name, inside):
        return True
    if {".zgroup", ZARR_3}.intersection(inside):  # A data set in Zarr's own layout.
        return False
    arrays = [x for x in inside if x[0] not in "._" and x != COMMITTED][:_MOST_ARRAYS]
    return any({ZARR_2, ZARR_3}.intersection(_peek(root, f"{name}/{x}")) for x in arrays)


def has_aggregate(root: Store, name: str, inside: list[str]) -> bool:
    """Returns whether a tree has the msgpack file in which old releases of Orbax describe it."""
    path = f"{name}/{AGGREGATE}"
    try:
        return AGGREGATE in inside and bool(_MSGPACK.match(root.head(path, _HEAD_BYTES)))
    except (FileNotFoundError, Damage):  # It is a folder.
        return False


def _recognize_file(root: Store, name: str) -> Recognized | None:
    if not numbered(name) and "." in name:
        if _is_weights(name):
            return Recognized(Kind.UNREADABLE, "a file of weights")
        return Recognized(Kind.FLAX, "a msgpack file") if _has_keys(_head(root, name)) else None
    head = root.head(name, _HEAD_BYTES)
    if _MSGPACK.match(head):
        return Recognized(Kind.FLAX, "a msgpack file")
    if _is_weights(name):
        return Recognized(Kind.UNREADABLE, "a file of weights")
    if not numbered(name) or _is_text(head):
        return None
    return _blank(name, "a file in no known format" if head else "an empty file")


def _recognize_folder(root: Store, name: str, inside: list[str]) -> Recognized | None:
    if not inside:
        return _blank(name, "an empty folder") if numbered(name) and root.renames else None
    if FILE_NAME in inside:
        return Recognized(Kind.UNREADABLE, "a step of jaxckpt's that was renamed from step_<N>")
    if STEP_METADATA in inside or is_tree(root, name, inside):
        return _orbax(root, inside)
    nearby = None
    for item in inside[:_MOST_ITEMS]:
        below = _peek(root, f"{name}/{item}")
        is_whole = FILE_NAME in below or STEP_METADATA in below
        if _is_step_name(item) and (is_whole or _is_checkpoint(root, f"{name}/{item}", below)):
            return Recognized(Kind.NEARBY, f"a folder of steps, such as {item}")
        if FILE_NAME not in below and is_tree(root, f"{name}/{item}", below):
            # An item that is a checkpoint by itself may be in a step, or in a run like "seed_1".
            if not is_whole or _is_step_name(name):
                return _orbax(root, below if COMMITTED in below else inside)
            nearby = item
        elif is_whole or _is_weights(item) or _is_left_of_a_step(root, name, item):
            nearby = item
    if nearby is None:
        return None
    kind = Kind.UNREADABLE if _is_step_name(name) or _OF_WEIGHTS.search(name) else Kind.NEARBY
    return Recognized(kind, f"a folder that holds {nearby}")


def _is_checkpoint(root: Store, name: str, inside: list[str]) -> bool:
    """Returns whether `name` is a msgpack file, or a folder that is or holds a tree of Orbax's."""
    if inside:
        items = (f"{name}/{item}" for item in inside[:_MOST_ARRAYS])
        return is_tree(root, name, inside) or any(is_tree(root, x, _peek(root, x)) for x in items)
    return bool(_MSGPACK.match(_head(root, name)))


def _is_left_of_a_step(root: Store, name: str, item: str) -> bool:
    """Returns whether `item` is what Orbax puts in each step, or data that nothing explains."""
    if not _is_step_name(name):
        return False
    if item in (DEFAULT_ITEM, COMMITTED):
        return root.renames  # A bucket may keep the folders of a step that was removed.
    head = _head(root, f"{name}/{item}")
    is_unexplained = "." not in item and not _LOGS.search(item)
    return _has_keys(head) or (is_unexplained and bool(head) and not _is_text(head))


def _head(root: Store, name: str) -> bytes:
    """Returns the first bytes of `name`, or none unless it is a file that can be read."""
    try:
        return root.head(name, _HEAD_BYTES)
    except (FileNotFoundError, Damage, BrokenLinkError):
        return b""
    except OSError as error:
        if error.errno not in _SHUT:
            raise
        return b""


def _has_keys(head: bytes) -> bool:
    """Returns whether `head` is a msgpack map with a legible first key, as raw data rarely is."""
    match = _MSGPACK.match(head)
    if match is None or match[1] is None:
        return False
    key = head[match.end() :][: match[0][-1] - _SHORT_STRING]
    return bool(key) and key.isascii() and key.decode().isprintable()


def _orbax(root: Store, inside: list[str]) -> Recognized:
    """Classifies a folder of Orbax's. In a bucket, only its commit file shows that it is whole."""
    if root.renames or COMMITTED in inside:
        return Recognized(Kind.ORBAX, "a checkpoint of Orbax's")
    return Recognized(Kind.NEARBY, f"a checkpoint of Orbax's without {COMMITTED}")


def _blank(name: str, what: str) -> Recognized:
    """Classifies a numbered name with no telling contents, by whether it suggests weights."""
    is_telling = _OF_WEIGHTS.search(name) and not _LOGS.search(name)
    return Recognized(Kind.UNREADABLE if is_telling else Kind.BLANK, what)


def _peek(root: Store, name: str) -> list[str]:
    """Returns the names in the folder `name`, or none if it is a file or out of reach."""
    try:
        return entries(root, name)
    except BrokenLinkError:
        return []
    except OSError as error:
        if error.errno not in _SHUT:
            raise
        return []


def _is_text(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)  # It may end within a character.
    except UnicodeDecodeError:
        return False
    return bool(head) and b"\0" not in head


def _is_step_name(name: str) -> bool:
    """Returns whether `name` is a bare number, or a number after a word such as "step"."""
    found = numbered(name)
    return found is not None and (not found[0] or bool(_OF_A_STEP.search(found[0])))


def _is_weights(name: str) -> bool:
    """Returns whether a file's name suggests weights, and not logs or other arrays."""
    if _ONLY_WEIGHTS.fullmatch(name):
        return True
    telling = _OF_WEIGHTS.search(name) or name.partition(".")[0].isdecimal()
    return bool(_ANY_ARRAYS.fullmatch(name) and telling and not _LOGS.search(name))
