"""Translates a folder's path or a bucket's URL into the spec that TensorStore takes."""

import os
from typing import Any

import tensorstore as ts

from jaxckpt.errors import CheckpointError, ConfigError


def spec(location: str) -> dict[str, Any]:
    """Returns the key-value spec of `location`, or raises if TensorStore would misread its path."""
    folder = f"{location.rstrip('/')}/"
    if folder.startswith("gs://"):
        bucket, _, path = folder.removeprefix("gs://").partition("/")
        # Orbax reads the same variable.
        driver = os.environ.get("TENSORSTORE_GCS_BACKEND", "gcs")
        return {"driver": driver, "bucket": bucket, "path": path}
    files = {"driver": "file", "path": folder}
    try:
        understood = ts.KvStore.Spec(files).path
    except (ValueError, RuntimeError):
        understood = None
    if understood != folder:
        raise ConfigError(
            f"TensorStore, which holds the arrays, cannot use the path {location!r}: it takes a "
            "backslash for a slash, and refuses a name that is not UTF-8 or ends in '.__lock'. "
            "Rename the folder."
        )
    return files


def require_access(location: str, name: str) -> None:
    """Raises if `location` is a bucket whose object `name` TensorStore cannot read.

    TensorStore signs in by itself, so it may fail where gcsfs, which handles the other files, does
    not.
    """
    if not location.startswith("gs://"):
        return
    try:
        ts.KvStore.open(spec(location)).result().read(name).result()
    except ValueError as error:
        cause = str(error).partition(" [")[0]
        raise CheckpointError(
            f"TensorStore, which moves the arrays, cannot reach {location}: {cause}. It takes a "
            "user's login, a service account's key or the machine's own account, but not federated "
            "or impersonated credentials. Use one of the three."
        ) from error
