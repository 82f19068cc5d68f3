"""Decides which steps to keep when old ones are rotated out."""

import math
from collections.abc import Mapping

from jaxckpt.storage.config import CheckpointConfig


def steps_to_keep(metrics: Mapping[int, Mapping[str, float]], config: CheckpointConfig) -> set[int]:
    """Returns the newest and the best among the steps of `metrics`. The earlier step wins a tie."""
    steps = sorted(metrics)
    if config.max_checkpoints == 0:
        return set(steps)
    sign = 1 if config.best_mode == "min" else -1
    scores = {step: sign * metrics[step].get(config.best_metric, math.nan) for step in steps}
    ranked = sorted((score, step) for step, score in scores.items() if not math.isnan(score))
    return {*steps[-config.max_checkpoints :], *(step for _, step in ranked[: config.keep_best])}
