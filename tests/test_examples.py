import os
import pathlib
import re
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parent.parent


@pytest.fixture
def example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, output):
    return [float(x) for x in re.findall(pattern, output)]


@pytest.mark.slow
def test_linen(example):
    plain, lean = numbers(r"([\d.]+) MiB", example("remat_linen"))
    assert lean < plain / 2


@pytest.mark.slow
def test_nnx(example):
    output = example("remat_nnx")
    losses = numbers(r"loss ([\d.]+)", output)
    assert "Recomputed" in output and losses[-1] < losses[0]


@pytest.mark.slow
def test_from_multisteps(example):
    rows = re.findall(r"\[(.*)\]", example("from_multisteps"))
    baseline, ours, weighted, full = (np.array(row.split(), float) for row in rows)
    np.testing.assert_allclose([ours, weighted], [baseline, full], atol=1e-6)
    assert not np.allclose(baseline, full, atol=1e-3)


def test_from_checkpoint_manager(example):
    output = example("from_checkpoint_manager")
    assert "from step 20, and kept steps [40, 50]" in output and "[50. 50. 50.]" in output


@pytest.fixture(scope="module")
def distilgpt2():
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(
            "distilbert/distilgpt2",
            allow_patterns=["config.json", "tokenizer.json", "model.safetensors"],
        )
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.slow
def test_a_killed_fine_tune_goes_on_exactly_and_lowers_the_held_out_loss(distilgpt2, tmp_path):
    options = ["--steps", "4", "--every", "2", "--length", "64", "--batch-size", "2"]
    command = [sys.executable, ROOT / "examples/finetune.py", "--model", distilgpt2, *options]
    command += ["--budget", "1GiB", "--checkpoint-dir"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    with subprocess.Popen([*command, tmp_path / "a"], env=env, stdout=subprocess.DEVNULL) as victim:
        while not (tmp_path / "a/step_2").exists():
            assert victim.poll() is None
            time.sleep(0.02)
        victim.kill()
    output, unbroken = (
        subprocess.check_output([*command, tmp_path / name], env=env, text=True) for name in "ab"
    )
    before, after = numbers(r"perplexity ([\d.]+)", output)
    # A wrong weight or layout anywhere gives thousands.
    assert after < before < 200 and "Resumed from step 2." in output
    assert output.partition("sha256")[2] == unbroken.partition("sha256")[2] != ""


@pytest.mark.slow
def test_padded_documents_have_the_loss_that_they_have_alone(distilgpt2, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import finetune

    model, tokenizer = finetune.gpt2.load(distilgpt2)
    documents = ["One short line.", "A longer one,\n\nin two paragraphs of several words each."]
    batch = finetune.batch_of(finetune.padded_rows("\n\n\n".join(documents), tokenizer, 32))
    alone = [finetune.batch_of(np.array([tokenizer.encode(text).ids])) for text in documents]
    counts = [row["mask"].size for row in alone]
    assert batch["mask"].sum(axis=1).tolist() == counts
    expected = np.average([finetune.loss_fn(model, row) for row in alone], weights=counts)
    np.testing.assert_allclose(finetune.loss_fn(model, batch), expected, rtol=1e-4)


@pytest.mark.cuda
def test_a_fine_tune_for_an_absent_card_prints_its_plan(example, distilgpt2, tmp_path):
    options = ["--target", "h100", "--budget", "3GiB", "--checkpoint-dir", tmp_path / "run"]
    output = example("finetune", "--model", distilgpt2, *options)
    assert "NVIDIA H100" in output and "bfloat16" in output and "Nothing was trained" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("text", "message"), [(" \r\n", "is empty"), ("Hello.", "too short")])
def test_a_text_that_cannot_be_trained_on_is_refused(example, distilgpt2, tmp_path, text, message):
    (tmp_path / "text").write_text(text, "utf-16")
    with pytest.raises(SystemExit, match=message):
        example("finetune", "--model", distilgpt2, "--text", tmp_path / "text")


@pytest.mark.slow
def test_long_context(example):
    output = example("long_context", "--length", 4096, "--budget", "32MiB")
    plain, planned, _ = (x.split() for x in re.findall(r"step, loss ([\d. ]+)", output))
    np.testing.assert_allclose(np.array(planned, float), np.array(plain, float), atol=2e-3)
    peak, plain_peak = numbers(r"peak: +([\d.]+) MiB", output)
    assert peak <= 32 < plain_peak / 10 and "attention in blocks" in output
