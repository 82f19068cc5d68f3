import os
import pathlib
import re
import signal
import subprocess
import sys
import time

import pytest

from examples.corpus import Documents, TextError, read_text

ROOT = pathlib.Path(__file__).parent.parent
TEXT = "First line,\nstill the first. Déjà vu.\n\nA second paragraph.\n"


def start(folder, *options):
    command = [sys.executable, ROOT / "examples/demo.py", "--checkpoint-dir", folder, *options]
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
def test_a_killed_demo_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    options = ("--steps", "40", "--every", "8")
    unbroken = finish(start(tmp_path / "unbroken", *options))
    victim = start(tmp_path / "killed", *options)
    while not (tmp_path / "killed/step_16").exists():
        assert victim.poll() is None, victim.communicate()[0]
        time.sleep(0.05)
    victim.kill()
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    resumed = finish(start(tmp_path / "killed", *options))

    assert 16 <= int(re.search(r"Resumed from step (\d+)", resumed)[1]) < 40
    assert re.search(r"sha256 \w+", resumed)[0] == re.search(r"sha256 \w+", unbroken)[0]
    plain, planned = (
        float(re.search(rf"{s}\s+([\d.]+) MiB", unbroken)[1]) for s in ("needs", "Planned peak:")
    )
    assert planned <= plain / 4 + 0.1
    losses = [float(x) for x in re.findall(r"step +\d+ +loss ([\d.]+)", unbroken)]
    assert losses[-1] < losses[0] / 1.5
    assert sorted(p.name for p in (tmp_path / "killed").glob("step_*")) == [
        "step_24",
        "step_32",
        "step_40",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "text") == TEXT


def test_documents_are_padded_and_masked():
    batch = Documents(TEXT, 24).take([0, 1, 2])
    assert batch["mask"].sum(1).tolist() == [24, 16, 20]
    assert bytes(batch["targets"][2][batch["mask"][2]].tolist()) == b"A second paragraph.\n"


def test_unusable_text_is_refused(tmp_path):
    with pytest.raises(TextError, match="too short"):
        Documents(" \n", 8)
    with pytest.raises(TextError, match="cannot be read"):
        read_text(tmp_path / "missing")
    (tmp_path / "latin").write_text(TEXT, "latin-1")
    with pytest.raises(TextError, match="Save it as UTF-8"):
        read_text(tmp_path / "latin")
