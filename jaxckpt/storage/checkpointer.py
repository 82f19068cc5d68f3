"""Defines the `Checkpointer`, through which a training loop saves and restores its state."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxckpt import checks
from jaxckpt.callers import warn
from jaxckpt.errors import CheckpointError, ConfigError, CorruptCheckpointError
from jaxckpt.storage.arrays import locations
from jaxckpt.storage.bases import Base
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.format import binary, manifest, metadata
from jaxckpt.storage.format.entries import BASE
from jaxckpt.storage.format.metrics import flatten
from jaxckpt.storage.format.names import GRADIENTS
from jaxckpt.storage.patterns import NamePatterns
from jaxckpt.storage.processes import Processes, assemble
from jaxckpt.storage.restore import reader, restoring
from jaxckpt.storage.save import saving, sigterm, snapshot
from jaxckpt.storage.save.background import BackgroundSave
from jaxckpt.storage.steps import finding, folder
from jaxckpt.storage.steps.writer import Writer
from jaxckpt.storage.stores.base import LOCK
from jaxckpt.storage.stores.opening import open_store
from jaxckpt.types import PyTree

Fill = Callable[[reader.Step, Processes], restoring.Filled]

# A writer elsewhere may rotate away the step being read, and then there is a newer one.
_READ_ATTEMPTS = 20


@dataclasses.dataclass(frozen=True)
class Restored:
    """The contents of a restored step.

    Attributes:
        state: A new tree like the target, or plain dicts, lists and tuples if there was none.
        step: The step's number.
        gradients: Plain containers of NumPy arrays. None if none were saved, or if only a part of
            the state was asked for.
        metrics: The saved metrics, as Python numbers, nested as they were given.
        extra: The saved JSON data and bytes.
        missing: The paths of the target's leaves that kept their values under `allow_missing`.
        unused: The paths of the saved leaves that were not read.
    """

    state: PyTree
    step: int
    gradients: PyTree = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    extra: Any = None
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class Checkpointer:
    """Saves and restores any pytree, so that no crash, full disk or flipped bit spoils a run.

    A folder has one writer at a time, from its first `save` or `rewind` until `close`, and any
    number of readers. If a background save fails, the next call of any method raises its error.
    Use a Checkpointer from one thread. Under `jax.distributed`, every process makes the same calls.

    Args:
        config: Where the steps go, how often, and which are kept.
        base: Weights that you can load again, under the keys that the state has them, such as
            `{"model": model}` before a fine-tune. An array that still has its value from here is
            not saved. Restoring takes it from the target, and checks that it is the same.

    Examples:
        with Checkpointer(CheckpointConfig("runs/a", checkpoint_frequency=100)) as ckpt:
            restored = ckpt.resume(initial_state())
            state = restored.state
            for i in range(restored.step, 10_000):
                state = train_step(state, batch_at(i))
                ckpt.maybe_save(i + 1, state)
    """

    def __init__(self, config: CheckpointConfig, *, base: PyTree = None) -> None:
        if not isinstance(config, CheckpointConfig):
            raise ConfigError(
                f"config must be a CheckpointConfig, such as CheckpointConfig('runs/a'), "
                f"not {config!r}."
            )
        self._config = config
        self._root = open_store(str(config.checkpoint_dir))
        locations.spec(self._root.location)
        if self._root.exists(manifest.FILE_NAME):
            above = self._root.location.rpartition("/")[0]
            raise ConfigError(
                f"checkpoint_dir is the folder of one step. Give {above}, which holds the steps, "
                "and choose among them with restore(step=...)."
            )
        self._base = None if base is None else Base(base)
        self._writer: Writer | None = None
        self._running: BackgroundSave | None = None
        self._current_step: int | None = None  # The one last saved or resumed from.
        self._writing_pid: int | None = None  # Of a job's processes, only one has a `_writer`.
        self._closed = False
        self._sigterm = sigterm.SigtermWatch() if config.save_on_sigterm else None

    @property
    def config(self) -> CheckpointConfig:
        """The settings that this Checkpointer was made with."""
        return self._config

    def save(
        self,
        step: int,
        state: PyTree,
        *,
        gradients: PyTree = None,
        metrics: Mapping[str, Any] | None = None,
        extra: Any = None,
    ) -> None:
        """Saves the values that the arguments have now.

        The step is durable when this returns, or with `async_save`, when `wait` does. A save first
        waits for the one before, so there is never more than one copy of the state.

        Args:
            step: Must be later than every step in the folder; see `rewind`.
            state: Any pytree of arrays, random keys, numbers, strings and bytes. It may hold NNX
                objects. Classes, static fields and functions are not saved.
            gradients: Another pytree. Required and saved only with `save_gradients=True`.
            metrics: Real scalars by name, in dicts that may be nested. `keep_best` ranks by one.
            extra: Up to 16 MiB of JSON data and bytes, such as the state of a data iterator. Tuples
                come back as lists.
        """
        self._save(_step_number(step), state, gradients, metrics, extra)
        if self._sigterm is not None and self._sigterm.poll():
            self.close()

    def maybe_save(
        self,
        step: int,
        state: PyTree,
        *,
        gradients: PyTree = None,
        metrics: Mapping[str, Any] | None = None,
        extra: Any = None,
    ) -> bool:
        """Saves if `step` is a multiple of `checkpoint_frequency`, and says whether it did.

        Otherwise it touches neither disk nor device, given `step` as a Python int. The step that
        was just saved or resumed from is not saved again.
        """
        step = _step_number(step)
        self._check_open()
        # Several processes would see a save end at different steps, and so raise at different ones.
        if self._running is not None and self._running.done() and jax.process_count() == 1:
            self.wait()
        stopping = self._sigterm is not None and self._sigterm.poll()
        if stopping:
            self.wait()
        due = stopping or step % self._config.checkpoint_frequency == 0
        due = due and step != self._current_step
        if due:
            self._save(step, state, gradients, metrics, extra)
        if stopping:
            self.close()
        return due

    def restore(
        self,
        target: PyTree = None,
        step: int | None = None,
        *,
        cast: bool = False,
        partial: bool = False,
        allow_missing: str | Sequence[str] = (),
        donate: bool = False,
    ) -> Restored:
        """Returns exactly what was saved at `step`, or at the newest step, or raises.

        Args:
            target: A tree of arrays or `jax.ShapeDtypeStruct`s, which gives the result its classes
                and shardings. It is not modified. Top-level parts that it lacks are not read:
                `{"model": model}` reads the weights alone.
            step: Which step.
            cast: Convert arrays to the target's dtypes, where a difference would be an error.
                Values are rounded. One that is out of range is still an error.
            partial: Let the target lack saved leaves at any depth.
            allow_missing: Parts of the target that keep their values where the step has no leaf of
                that name and shape. "head" matches that key at any depth, so also in `opt_state`.
                A pattern may have several keys, as in "model/head", and `*` for any text.
            donate: Delete the target's JAX arrays, once the step is verified, to make room.

        Raises:
            CorruptCheckpointError: The step is damaged. `resume` would take the one before.
            CheckpointError: There is no such step, or the target does not match it.
        """
        for name, value in {"cast": cast, "partial": partial, "donate": donate}.items():
            if checks.flag(name, value) and target is None:
                raise ConfigError(f"{name}=True needs a target to restore into.")
        new = NamePatterns("allow_missing", allow_missing)
        if allow_missing and target is None:
            raise ConfigError("allow_missing needs a target to restore into.")
        step = None if step is None else _step_number(step)
        processes = self._assemble(
            f"restore({'' if target is None else 'target, '}{step=}, {donate=})"
        )
        fill: Fill = restoring.as_saved
        if target is not None:
            may_omit: restoring.MayOmit = "anything" if partial else "parts"
            fill = restoring.RestoreTarget(
                target, may_omit=may_omit, allow_missing=new, cast=cast, donate=donate
            ).fill
            del target  # So that its arrays can be freed, unless the caller holds them too.
        return self._read(processes, functools.partial(reader.open_step, self._root, step), fill)

    def resume(
        self,
        state: PyTree,
        *,
        cast: bool = False,
        allow_missing: str | Sequence[str] = (),
        donate: bool = False,
    ) -> Restored:
        """Restores the newest sound step into `state`, or gives step 0 and `state` in a new folder.

        Damaged steps are passed over with a warning. If no sound one is left it raises
        `CorruptCheckpointError`, and never starts afresh. Steps of Orbax and Flax are read too, and
        anything else that looks like a checkpoint is a `CheckpointError`. `state` must have a
        place for all that was saved. `cast`, `allow_missing` and `donate` are as in `restore`.
        """
        checks.flag("cast", cast)
        checks.flag("donate", donate)
        new = NamePatterns("allow_missing", allow_missing)
        processes = self._assemble(f"resume({donate=})")
        if (notes := processes.first(lambda: finding.why_new(self._root))) is not None:
            for note in notes:
                warn(note)
            return Restored(state, 0)
        fill = restoring.RestoreTarget(
            state, may_omit="nothing", allow_missing=new, cast=cast, donate=donate
        ).fill
        del state  # So that its arrays can be freed, unless the caller holds them too.
        restored = self._read(
            processes, functools.partial(reader.open_newest_sound, self._root), fill
        )
        self._current_step = restored.step
        return restored

    def steps(self) -> list[int]:
        """Returns the steps whose files are all there, oldest first. `verify` reads them too."""
        self.wait()
        return finding.listed_steps(self._root)

    def verify(self, step: int | None = None) -> list[int]:
        """Compares every byte of every step, or of one, with its checksums. Returns those steps.

        Raises:
            CorruptCheckpointError: Naming each damaged step.
        """
        step = None if step is None else _step_number(step)
        self.wait()
        results = folder.verify(self._root, finding.verifiable(self._root, step))
        damage = [str(error) for error in results.values() if error is not None]
        if damage:
            self._distrust()
            raise CorruptCheckpointError("\n".join(damage))
        return list(results)

    def rewind(self, step: int) -> list[int]:
        """Takes the steps after `step` out of the run, so that they can be saved anew.

        Nothing is deleted: their folders are renamed `step_<N>.rewound`. Returns those steps.
        """
        step = _step_number(step, minimum=-1)
        self._check_open()
        later = self._assemble(f"rewind({step})").first(lambda: self._open_writer().rewind(step))
        if self._current_step in later:
            self._current_step = None
        return later

    def wait(self) -> None:
        """Returns when the last save is durable, or raises its error."""
        if self._is_forked():
            self._running = None
        if self._running is None:
            return
        failure = self._running.wait()
        self._running = None
        if failure is not None:
            self._current_step = None
            raise CheckpointError(failure)

    def close(self) -> None:
        """Waits for the last save, and leaves the folder to the next writer."""
        if self._closed:
            return
        try:
            self.wait()
        finally:
            # If the wait was interrupted, the save is still running and needs the lock.
            if self._running is None:
                self._closed = True
                if self._writer is not None:
                    self._writer.close()
                if self._sigterm is not None:
                    self._sigterm.stop()
        if self._sigterm is not None and self._sigterm.received and not self._is_forked():
            raise SystemExit(sigterm.EXIT_CODE)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None and self._sigterm is not None:
            self._sigterm.received = False  # Exiting would hide the exception on its way out.
        self.close()

    def _save(self, step: int, state: PyTree, gradients: PyTree, metrics: Any, extra: Any) -> None:
        config = self._config
        if config.save_gradients and gradients is None:
            raise ConfigError(
                "save_gradients=True, but no gradients were given. Pass gradients=..., which "
                "make_train_step(return_gradients=True) supplies, or set save_gradients=False."
            )
        self._check_open()
        processes = self._assemble(f"save({step})")
        save = processes.each(lambda: self._capture(step, state, gradients, metrics, extra))
        names = [name for name, _ in flatten(save.metrics)]
        if config.keep_best and config.best_metric not in names:
            warn(
                f"keep_best ranks by {config.best_metric!r}, which is not among the metrics given, "
                f"{names}. A step without it is never kept as a best one.",
            )
        if self._base and not any(entry.kind == BASE for entry in save.trees[saving.STATE].entries):
            warn(
                "No array of the state is as it was in base, so all of it is saved. base must have "
                "the state's own keys and dtypes, such as base={'model': model}.",
            )
        if processes.size > 1:
            processes.gather(
                lambda: json.dumps(save.extra, sort_keys=True, default=binary.as_text),
                metadata.require_one_extra,
            )
        processes.first(lambda: self._open_writer().make_room(step))
        self._writing_pid = os.getpid()
        if config.async_save:
            self._running = BackgroundSave(functools.partial(save.run, processes, self._writer))
        else:
            save.run(processes, self._writer)
        self._current_step = step

    def _capture(
        self, step: int, state: PyTree, gradients: PyTree, metrics: Any, extra: Any
    ) -> saving.Save:
        """Copies to host memory all that the step will hold, so that training can go on."""
        config = self._config
        metrics, extra = metadata.copy_metrics(metrics), metadata.copy_extra(extra)
        take = functools.partial(snapshot.take, copy=config.async_save)
        with_optimizer = config.save_optimizer_state
        trees = {saving.STATE: take(state, with_optimizer=with_optimizer, base=self._base)}
        if config.save_gradients:
            trees[GRADIENTS] = take(gradients)
        return saving.Save(config, self._root, step, trees, metrics, extra)

    def _read(
        self, processes: Processes, choose: Callable[[Processes], reader.Step], fill: Fill
    ) -> Restored:
        """Opens the step that `choose` picks and restores it, again if it vanishes meanwhile."""
        for _ in range(_READ_ATTEMPTS):
            try:
                opened = choose(processes)
                state, gradients, missing, unused = fill(opened, processes)
            except folder.StepGoneError:
                continue
            except CorruptCheckpointError:
                self._distrust()
                raise
            metrics = dict(opened.metrics)
            return Restored(state, opened.step, gradients, metrics, opened.extra, missing, unused)
        raise CheckpointError(
            f"The writer of {self._root} removes steps faster than they can be read. "
            "Give it a larger max_checkpoints."
        )

    def _assemble(self, call: str) -> Processes:
        """Waits for the running save, and then for all processes to reach the same `call`."""
        self.wait()
        return assemble(f"{call} for {self._root}")

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError("This Checkpointer is closed. Make a new one to save again.")
        if self._is_forked():
            raise CheckpointError(
                f"This process was forked from the one that writes to {self._root}. Save there."
            )

    def _is_forked(self) -> bool:
        """Returns whether this is the copy in a forked child, which has no lock and no save."""
        return self._writing_pid not in (None, os.getpid())

    def _open_writer(self) -> Writer:
        """Returns the folder's writer, and takes the folder's lock on the first call."""
        if self._writer is None:
            writer = Writer(self._root, self._config)
            try:
                locations.require_access(self._root.location, LOCK)
            except BaseException:
                writer.close()
                raise
            self._writer, self._writing_pid = writer, os.getpid()
        return self._writer

    def _distrust(self) -> None:
        """Makes the next rotation check every step again, after damage was found in one."""
        if self._writer is not None:
            self._writer.distrust_all()


def _step_number(step: Any, minimum: int = 0) -> int:
    """Converts a step's number, which may be a scalar array, to a checked Python int."""
    if isinstance(step, jax.core.Tracer):
        raise ConfigError("step is a traced value. Call the Checkpointer outside of jax.jit.")
    if isinstance(step, jax.Array | np.ndarray) and step.ndim == 0:
        step = step.item()
    return checks.whole_number("step", step, minimum=minimum)
