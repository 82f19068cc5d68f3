import json
import tomllib

import jax
import pytest

from jaxckpt import (
    CheckpointConfig,
    CheckpointStrategy,
    ConfigError,
    Custom,
    GcAccumulationMode,
    Mean,
    MemoryBased,
    MemoryConfig,
    MemorySettings,
    SqrtStrategy,
    Sum,
    Uniform,
    WeightedMean,
)

DOTS = jax.checkpoint_policies.dots_saveable


@pytest.mark.parametrize(
    ("base", "value"),
    [
        (MemoryConfig, MemoryConfig("2GiB", use_memory_pool=False, checkpoint_interval=3)),
        (MemoryConfig, MemoryConfig("auto")),
        (MemorySettings, MemorySettings(4, True, False, 2, max_memory_bytes=1000)),
        (CheckpointConfig, CheckpointConfig("runs/é a", keep_best=2, best_mode="max")),
        (CheckpointStrategy, Uniform(3, nested=True, policy=DOTS)),
        (CheckpointStrategy, SqrtStrategy()),
        (CheckpointStrategy, MemoryBased("1.5 GB")),
        (CheckpointStrategy, Custom([0, "dec*"], policy=DOTS)),
        (CheckpointStrategy, Custom({0: DOTS, "3": None, -1: "nothing_saveable"})),
        (GcAccumulationMode, Sum()),
        (GcAccumulationMode, Mean()),
        (GcAccumulationMode, WeightedMean()),
        (GcAccumulationMode, WeightedMean([1, 2.5])),
    ],
)
def test_settings_come_back_from_json_and_toml(base, value):
    plain = value.to_dict()
    toml = "\n".join(f"{key} = {json.dumps(item)}" for key, item in plain.items())
    for stored in (json.loads(json.dumps(plain)), tomllib.loads(toml)):
        assert stored == plain
        for cls in (base, type(value)):
            assert cls.from_dict(stored) == value
            assert cls.from_dict(stored).to_dict() == plain


def test_missing_keys_take_their_defaults():
    assert MemoryConfig.from_dict({"max_memory_bytes": "2e9"}) == MemoryConfig(2_000_000_000)
    assert Uniform.from_dict({"every": 2}) == Uniform(2)


@pytest.mark.parametrize(
    ("cls", "data", "message"),
    [
        (MemoryConfig, {"max_memory": 1}, "Did you mean 'max_memory_bytes'"),
        (MemoryConfig, {"Compress-State": True}, "Did you mean 'compress_state'"),
        (MemoryConfig, {3: 1}, "no setting 3. It has: max_memory_bytes"),
        (MemoryConfig, {"compress_state": "false"}, "compress_state must be True or False"),
        (MemoryConfig, None, "takes a dict"),
        (CheckpointConfig, {"async_save": "false"}, "async_save must be True or False"),
        (CheckpointConfig, {"max_checkpoint": 2}, "Did you mean 'max_checkpoints'"),
        (MemorySettings, {"max_batch_size": 2}, "needs the setting 'use_gradient_checkpointing'"),
        (CheckpointStrategy, {"every": 2}, "needs the setting 'kind': uniform, sqrt"),
        (CheckpointStrategy, {"kind": "unifrom"}, "Did you mean 'uniform'"),
        (CheckpointStrategy, {"kind": ["uniform"]}, "has no kind"),
        (CheckpointStrategy, {"kind": "sqrt", "nested": "false"}, "nested must be True or False"),
        (CheckpointStrategy, {"kind": "custom"}, "needs the setting 'layers'"),
        (CheckpointStrategy, {"kind": "custom", "layers": [[1, 2, 3]]}, "layers must be"),
        (Uniform, {"kind": "sqrt"}, "Uniform has no kind 'sqrt'"),
        (GcAccumulationMode, {"kind": "sum", "weights": [1]}, "Sum has no setting 'weights'"),
    ],
)
def test_a_bad_dict_is_refused_by_name(cls, data, message):
    with pytest.raises(ConfigError, match=message):
        cls.from_dict(data)


def test_a_policy_without_a_name_is_not_dropped():
    strategy = Uniform(policy=jax.checkpoint_policies.save_only_these_names("q"))
    with pytest.raises(ConfigError, match="cannot hold a policy on q"):
        strategy.to_dict()
