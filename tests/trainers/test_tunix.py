"""`attach` on Tunix's trainers, against the same ones without it. See `make test-trainers`."""

import contextlib
import pathlib
import re
import runpy

import jax
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from tunix.models.qwen3 import model as qwen
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

import jaxckpt
from jaxckpt import ConfigError
from tests.zoo import assert_close

ROOT = pathlib.Path(__file__).parents[2]
ROWS, LENGTH, VOCABULARY = 16, 64, 2048
LOGITS = ROWS * LENGTH * VOCABULARY * 4
BUDGET = LOGITS // 2


def tokens(seed, rows=ROWS, length=LENGTH):
    """Returns rows of several lengths, padded with zeros."""
    random = np.random.default_rng(seed)
    lengths = random.integers(length // 2, length, size=(rows, 1))
    return random.integers(1, 50, size=(rows, length)) * (np.arange(length) < lengths)


def model(seed=0, lora=False):
    sizes = {"embed_dim": 16, "hidden_dim": 32, "num_heads": 2, "head_dim": 8, "num_kv_heads": 2}
    config = qwen.ModelConfig(1, VOCABULARY, rope_theta=10_000, norm_eps=1e-5, **sizes)
    net = qwen.Qwen3(config, rngs=nnx.Rngs(seed))
    if not lora:
        return net
    adapters = qwix.LoraProvider(module_path=".*(q|v|o)_proj", rank=2, alpha=4.0, dropout=0.1)
    net = qwix.apply_lora_to_model(net, adapters, rngs=nnx.Rngs(1), **net.get_model_input())
    net.set_attributes(qwix_rngs=nnx.Rngs(2))  # For the adapters' dropout.
    return net


def inputs(tokens):
    mask = tokens != 0
    return {
        "input_tokens": tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def fine_tuner(lora=False, **settings):
    config = peft_trainer.TrainingConfig(eval_every_n_steps=2, **settings)
    trainer = peft_trainer.PeftTrainer(model(lora=lora), optax.sgd(0.5, momentum=0.9), config)
    return trainer.with_gen_model_input_fn(inputs)


def assert_same(ours, theirs, *names):
    for name, mode in (("loss", "train"), ("grad_norm", "train"), *names):
        logs = [x.metrics_logger.get_metric_history("", name, mode) for x in (ours, theirs)]
        assert_close(*logs, 1e-4)
        assert np.all(logs[1])
    assert_close(*(nnx.state(x.model, nnx.Param) for x in (ours, theirs)))
    assert_close(*(nnx.state(x.optimizer, nnx.optimizer.OptVariable) for x in (ours, theirs)), 1e-4)


@pytest.mark.parametrize(
    "settings, cached",
    [({}, True), ({"lora": True, "gradient_accumulation_steps": 2}, False)],
    ids=["full", "lora"],
)
def test_fine_tuning_is_as_before(settings, cached):
    ours, theirs = fine_tuner(**settings), fine_tuner(**settings)
    handle = jaxckpt.attach(ours, memory=BUDGET)
    for trainer in (ours, theirs):
        trainer.train(list(map(tokens, range(4))), [tokens(9)], cache_nnx_graph=cached)
    assert_same(ours, theirs, ("loss", "eval"))
    for plan in (handle.plan, handle.eval_plan):
        assert plan.peak_bytes <= BUDGET < plan.plain_peak_bytes


def test_attaching_again_a_new_loss_and_detaching_on_a_mesh():
    def loss(net, input_tokens, input_mask, positions, attention_mask):
        logits, _ = net(input_tokens, positions, None, attention_mask)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, input_tokens)
        return losses.mean(where=input_mask)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 1)), ("fsdp", "tp"))
    with contextlib.ExitStack() as stack:
        with pytest.warns(DeprecationWarning):  # Tunix finds no other kind of mesh context.
            stack.enter_context(mesh)
        ours, theirs = fine_tuner(), fine_tuner()
        jaxckpt.attach(ours, memory="10KiB")
        with pytest.raises(ConfigError, match="skip_jit"):
            ours.train([tokens(0)], skip_jit=True)
        handle = jaxckpt.attach(ours, memory=BUDGET, donate_argnames=("model", "optimizer"))
        ours.jit_train_and_eval_step()
        for trainer in (ours, theirs):
            trainer.is_managed_externally = True
            trainer.with_loss_fn(loss).train([tokens(0), tokens(1)])
        plan, (args, _) = handle.plan, handle._train.compiled.args_info
        handle.detach()
        for trainer in (ours, theirs):
            trainer.train([tokens(2, rows=4)])
    assert_same(ours, theirs)
    assert plan.peak_bytes <= BUDGET and handle.plan is plan
    assert all(x.donated for x in jax.tree.leaves(args[:2]))


def test_dpo_is_as_before_and_its_reference_model_is_planned_too(monkeypatch):
    def pair(seed):
        parts = {
            name: tokens(3 * seed + i, ROWS // 2, length)
            for i, (name, length) in enumerate({"prompt": 8, "chosen": 56, "rejected": 56}.items())
        }
        masks = {f"{name}_mask": x != 0 for name, x in parts.items()}
        return {f"{name}_ids": x for name, x in parts.items()} | masks

    def trainer():
        config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=2)
        return dpo_trainer.DPOTrainer(model(), model(1), optax.sgd(0.05, momentum=0.9), config)

    def compute_logps(net, input_ids, *args, **kwargs):
        is_traced.append(isinstance(input_ids, jax.core.Tracer))
        return original(net, input_ids, *args, **kwargs)

    ours, theirs, is_traced, original = trainer(), trainer(), [], dpo_trainer.compute_logps
    theirs.train([pair(0), pair(1), pair(2)], [pair(3)])
    monkeypatch.setattr(dpo_trainer, "compute_logps", compute_logps)
    handle = jaxckpt.attach(ours, memory=BUDGET)
    ours.train([pair(0), pair(1), pair(2)], [pair(3)])
    assert_same(ours, theirs, ("loss", "eval"), ("rewards/margin", "train"))
    assert all(is_traced) and handle.plan.peak_bytes <= BUDGET < handle.plan.plain_peak_bytes


def test_the_example(capsys):
    plan = runpy.run_path(str(ROOT / "examples/tunix_finetune.py"))["budget"].plan
    losses = [float(x) for x in re.findall(r"loss: ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] and plan.peak_bytes < plan.plain_peak_bytes / 4
