"""Defines `CheckpointConfig`: where checkpoints go, how often, and which are kept."""

import dataclasses
import os
import re
from pathlib import Path

from jaxckpt import checks
from jaxckpt.dicts import Settings
from jaxckpt.errors import ConfigError
from jaxckpt.storage.stores import links

# One slash is enough, as `Path("gs://bucket")` has already become "gs:/bucket".
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/")
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]+[a-z0-9]")


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Settings):
    """Settings of a `Checkpointer`.

    Attributes:
        checkpoint_dir: A local or mounted folder, or "gs://bucket/folder". A path is made absolute,
            with `~` expanded, here and now, and created at the first save.
        max_checkpoints: How many of the newest steps to keep. 0 keeps all.
        checkpoint_frequency: `maybe_save` saves the steps that are multiples of this.
        save_optimizer_state: False leaves out whatever lies under a field or key `opt_state`.
            Restoring then keeps the target's, and warns.
        save_gradients: True saves the `gradients` given to `save`, and requires them.
        compress: Compress the arrays, losslessly.
        async_save: True blocks only to copy the state to host memory, and writes in the background.
        keep_best: Also keep this many steps with the best `best_metric`. NaN is never best.
        best_metric: The name, among the `metrics` given to `save`, that ranks the steps. That of a
            nested metric has slashes, as in "eval/loss".
        best_mode: Whether the best is the "min" or the "max".
        save_on_sigterm: After SIGTERM, the next `maybe_save` saves, waits and exits.
    """

    checkpoint_dir: str | os.PathLike[str] = "checkpoints"
    max_checkpoints: int = 5
    checkpoint_frequency: int = 1000
    save_optimizer_state: bool = True
    save_gradients: bool = False
    compress: bool = True
    async_save: bool = True
    keep_best: int = 0
    best_metric: str = "loss"
    best_mode: str = "min"
    save_on_sigterm: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoint_dir", _location(self.checkpoint_dir))
        for name, minimum in ("max_checkpoints", 0), ("checkpoint_frequency", 1), ("keep_best", 0):
            number = checks.whole_number(name, getattr(self, name), minimum=minimum)
            object.__setattr__(self, name, number)
        for field in dataclasses.fields(self):
            if field.type is bool:
                checks.flag(field.name, getattr(self, field.name))
        if not isinstance(self.best_metric, str) or not self.best_metric:
            raise ConfigError(f"best_metric must be a metric's name, not {self.best_metric!r}.")
        checks.one_of("best_mode", self.best_mode, ("min", "max"))


def _location(given: object) -> str:
    """Checks a `checkpoint_dir`, and returns it as an absolute path or a gs:// URL."""
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ConfigError(f"checkpoint_dir must be the path of a folder, not {given!r}.")
    if text.startswith("gs://"):
        return _bucket_folder(text)
    if _URL.match(text):
        raise ConfigError(
            f"checkpoint_dir is a URL, {text!r}, and the only kind supported is a string that "
            "starts with gs://. For any other, save to a folder and copy finished steps from there."
        )
    try:
        return str(links.resolve(Path(text).expanduser()))
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"checkpoint_dir {text!r} cannot be resolved ({error}). Give an absolute path."
        ) from error


def _bucket_folder(url: str) -> str:
    """Checks a gs:// URL, and returns it without a trailing slash."""
    bucket, *parts = url.removeprefix("gs://").rstrip("/").split("/")
    # The clients would read these as a query, a pattern or another folder, each in its own way.
    odd = {"", ".", ".."}.intersection(parts) or re.search(r"[?#*\[\]\\]|gs:/", "/".join(parts))
    if odd or not _BUCKET.fullmatch(bucket) or not url.isprintable():
        raise ConfigError(
            f"checkpoint_dir {url!r} is not a usable URL. Write it like 'gs://my-bucket/runs/a', "
            "with no empty, '.' or '..' part, and none of the characters ?#*[]\\."
        )
    return url.rstrip("/")
