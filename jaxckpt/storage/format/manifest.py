"""Writes and reads the manifest of a step, in the format of docs/reference/checkpoint-format.md.

A manifest may be damaged or come from anyone, so every field is checked before it is used.
"""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.format import binary, blocks, checksums
from jaxckpt.storage.format.entries import ARRAYS, BASE, CONTAINERS, KINDS, Entry, Name, Tree
from jaxckpt.types import PyTree

FILE_NAME = "jaxckpt.json"
VERSION = 3  # The newest. A step gets the lowest that can describe it.
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 64

_BLANK = "00000000"  # Stands in for the manifest's own checksum while that is computed.
_HEADER = re.compile(rb'\{"format":"jaxckpt","version":\d{1,9},"crc32c":"([0-9a-f]{8})",')
_HEXADECIMAL = re.compile(r"[0-9a-f]*")
_OPTIONAL = ("weak", "impl", "block", "crc32c")


class Damage(Exception):
    """The error of a step whose files are wrong. Callers add which step it is."""


class NewerFormatError(CheckpointError):
    """A step that only a later release can read. It is not damaged, so it is never moved."""


@dataclasses.dataclass(frozen=True)
class FileRecord:
    """The size and checksums that one file of a step must have."""

    size: int
    crc32c: str
    sha256: str = ""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The description of one step: what it holds, and what its files must be."""

    step: int
    time: float
    metrics: Mapping[str, Any]
    extra: Any
    state: Tree
    gradients: Tree | None
    files: Mapping[str, FileRecord]


def encode(manifest: Manifest) -> bytes:
    """Returns the contents of the manifest file."""
    in_extra = list(binary.paths(manifest.extra))
    document = {
        "format": "jaxckpt",
        "version": 3 if in_extra else _version(manifest),
        "crc32c": _BLANK,
        "step": manifest.step,
        "time": manifest.time,
        "metrics": _encode_metrics(manifest.metrics),
        "extra": manifest.extra,
        **({"extra_bytes": in_extra} if in_extra else {}),
        "state": _encode_tree(manifest.state),
        "gradients": manifest.gradients and _encode_tree(manifest.gradients),
        "files": {name: _encode_file(file) for name, file in manifest.files.items()},
    }
    text = json.dumps(document, separators=(",", ":"), allow_nan=False, default=binary.as_text)
    data = text.encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise CheckpointError(
            f"its manifest would take {len(data)} bytes, and the limit is {MAX_BYTES}. "
            "Put bulky data into arrays of the state, not into `extra` or strings"
        )
    return data.replace(_BLANK.encode(), checksums.of_bytes(data).encode(), 1)


def _version(manifest: Manifest) -> int:
    """Returns the lowest version that can describe the manifest's trees and metrics."""
    trees = (tree for tree in (manifest.state, manifest.gradients) if tree)
    kinds = {entry.kind for tree in trees for entry in tree.entries}
    if "bytes" in kinds or any(isinstance(value, Mapping) for value in manifest.metrics.values()):
        return 3
    return 2 if BASE in kinds else 1


def _encode_metrics(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _encode_metrics(child) for name, child in value.items()}
    return value if isinstance(value, int) or math.isfinite(value) else str(value)


def _encode_file(file: FileRecord) -> dict[str, Any]:
    return {key: value for key, value in vars(file).items() if value != ""}


def _encode_tree(tree: Tree) -> dict[str, Any]:
    nodes = []
    for entry in tree.entries:
        node: dict[str, Any] = {"path": entry.path, "kind": entry.kind}
        if entry.kind in ARRAYS:
            node |= {"dtype": entry.dtype, "shape": entry.shape}
            node |= {f: getattr(entry, f) for f in _OPTIONAL if getattr(entry, f)}
        elif entry.kind == BASE:
            node |= {"dtype": entry.dtype, "shape": entry.shape, "fingerprint": entry.fingerprint}
        elif entry.kind == "literal":
            node["value"] = entry.value
        nodes.append(node)
    ties = [{"path": alias, "stored": name} for alias, name in tree.ties]
    return {"escaped": tree.escaped, "nodes": nodes} | ({"ties": ties} if ties else {})


def decode(data: bytes, source: str) -> Manifest:
    """Reads the manifest of the step `source`. Raises `Damage` or `NewerFormatError`."""
    try:
        document = json.loads(data)
    except RecursionError:
        raise Damage(f"{FILE_NAME} is nested deeper than the limit of {MAX_DEPTH}") from None
    except ValueError as error:
        raise Damage(f"{FILE_NAME} is not valid JSON ({error})") from None

    version = _field(document, "version", int)
    intact = [known for known in range(1, VERSION + 1) if _passes_as(known, data)]
    # A newer number on an otherwise intact manifest is a flipped bit.
    if version > VERSION and not intact:
        raise NewerFormatError(
            f"{source} has format version {version}, and this release of jaxckpt reads up to "
            f"version {VERSION}. Upgrade jaxckpt."
        )
    _require(version in intact, "does not match its own checksum")
    return _decode(document)


def _passes_as(version: int, data: bytes) -> bool:
    """Returns whether the manifest would match its own checksum if it had this `version`."""
    header = _HEADER.match(data)
    if header is None:
        return False
    blank = f'{{"format":"jaxckpt","version":{version},"crc32c":"{_BLANK}",'.encode()
    return checksums.of_bytes(blank + data[header.end() :]) == header[1].decode()


def _decode(document: dict[str, Any]) -> Manifest:
    extra, gradients = document.get("extra"), document.get("gradients")
    metrics = _field(document, "metrics", dict)
    for nested in (extra, metrics):
        _require(not _too_deep(nested), f"is nested deeper than the limit of {MAX_DEPTH}")
    for path in _field({"extra_bytes": []} | document, "extra_bytes", list):
        try:
            extra = binary.decode_at(extra, path)
        except (LookupError, TypeError, ValueError, RecursionError):
            raise Damage(f"{FILE_NAME} has a bad 'extra_bytes'") from None
    files = {}
    for name, file in _field(document, "files", dict).items():
        plain = name.isprintable() and "\\" not in name
        inside = plain and not {"", ".", ".."}.intersection(name.split("/"))
        _require(inside, f"points outside its folder, to {name!r}")
        size, crc32c = _field(file, "size", int), _field(file, "crc32c", str)
        files[name] = FileRecord(size, crc32c, _field({"sha256": ""} | file, "sha256", str))
    return Manifest(
        step=_field(document, "step", int),
        time=_field(document, "time", int, float),
        metrics=_decode_metrics(metrics),
        extra=extra,
        state=_decode_tree(document.get("state")),
        gradients=None if gradients is None else _decode_tree(gradients),
        files=files,
    )


def _decode_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    decoded: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, dict):
            decoded[name] = _decode_metrics(value)
        elif isinstance(value, int | float):
            decoded[name] = value
        else:
            _require(value in ("nan", "inf", "-inf"), f"has a bad metric {name!r}")
            decoded[name] = float(value)
    return decoded


def _decode_tree(tree: PyTree) -> Tree:
    entries = tuple(map(_decode_entry, _field(tree, "nodes", list)))
    _require(bool(entries) and not entries[0].path, "has a tree without a root")
    names: set[Name] = set()
    parents = set()
    for entry in entries:
        placed = not entry.path or entry.path[:-1] in parents
        _require(placed and entry.name not in names, f"has a misplaced node {entry.path}")
        names.add(entry.name)
        if entry.kind in CONTAINERS:
            parents.add(entry.path)
    ties = tuple(map(_decode_tie, _field({"ties": []} | tree, "ties", list)))
    return Tree(entries, _field(tree, "escaped", bool), ties)


def _decode_tie(tie: PyTree) -> tuple[Name, Name]:
    alias, name = (tuple(_field(tie, field, list)) for field in ("path", "stored"))
    is_text = all(type(key) is str for key in (*alias, *name))
    _require(is_text and 0 < len(alias) <= MAX_DEPTH, "has a bad tie")
    return alias, name


def _decode_entry(node: PyTree) -> Entry:
    path, kind = tuple(_field(node, "path", list)), _field(node, "kind", str)
    _require(len(path) <= MAX_DEPTH, f"is nested deeper than the limit of {MAX_DEPTH}")
    _require(all(type(key) in (str, int) for key in path), "has a bad 'path'")
    _require(kind in KINDS, f"has an unknown kind of node, {kind!r}")
    if kind == "literal":
        return Entry(path, kind, value=_field(node, "value", str, int))
    if kind not in (*ARRAYS, BASE):
        return Entry(path, kind)
    node = {"weak": False, "impl": "", "block": [], "crc32c": ""} | node
    shape, block = tuple(_field(node, "shape", list)), tuple(_field(node, "block", list))
    _require(len(shape) <= MAX_DEPTH and _all_at_least(shape, 0), "has a bad 'shape'")
    if kind == BASE:
        fingerprint = _field(node, "fingerprint", str)
        return Entry(path, kind, _field(node, "dtype", str), shape, fingerprint=fingerprint)
    _require(len(block) in (0, len(shape)) and _all_at_least(block, 1), "has a bad 'block'")
    crc32c = _field(node, "crc32c", str)
    lengths = (0, 8 * blocks.count(shape, block) if block else 8)
    _require(len(crc32c) in lengths and bool(_HEXADECIMAL.fullmatch(crc32c)), "has a bad 'crc32c'")
    dtype, impl = _field(node, "dtype", str), _field(node, "impl", str)
    return Entry(path, kind, dtype, shape, _field(node, "weak", bool), impl, block, crc32c)


def _all_at_least(sizes: tuple[Any, ...], minimum: int) -> bool:
    return all(type(size) is int and minimum <= size < 2**63 for size in sizes)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    return bool(level)


def _field(document: Any, name: str, *types: type) -> Any:
    """Returns a JSON object's field `name`, or raises `Damage` unless it has one of `types`."""
    value = document.get(name) if isinstance(document, dict) else None
    if type(value) not in types:
        raise Damage(f"{FILE_NAME} has a missing or bad {name!r}")
    return value


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Damage(f"{FILE_NAME} {otherwise}")
