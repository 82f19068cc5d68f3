"""The examples in the docstrings and in the manual run as written."""

import doctest
import importlib
import pathlib
import re

import pytest

import jaxckpt

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = sorted(p for p in (ROOT / "jaxckpt").rglob("*.py") if ">>>" in p.read_text("utf-8"))


def blocks_of(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL)


def run_page(name, edit=lambda block: block):
    """Runs a page's examples in turn. One that is marked `py` is a fragment, and is left out."""
    names = {"__name__": "manual"}
    for block in blocks_of(name, "python"):
        exec(edit(block), names)
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_docstrings(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    results = doctest.testmod(module)
    assert results.attempted > 0 and results.failed == 0


def test_readme():
    first, resumed = run_page("README.md"), run_page("README.md")
    plan = first["train_step"].plan
    assert plan.peak_bytes < plan.plain_peak_bytes / 2
    assert labels_in(*blocks_of("README.md", "text")) <= labels_in(str(plan))
    assert (first["restored"].step, resumed["restored"].step) == (0, 100)


def labels_in(report):
    return set(re.findall(r"^(The step.*|[A-Z][a-z ]+:)", report, re.MULTILINE))


@pytest.mark.slow
def test_tutorial():
    names = run_page("docs/tutorial.md", lambda block: block.replace("step, 40)", "step, 2)"))
    plan = names["train_step"].plan
    assert names["report"].at_peak[0].shape[-2:] == (4096, 4096)
    assert plan.peak_bytes < names["report"].peak_bytes / 50
    assert labels_in(blocks_of("docs/tutorial.md", "text")[-1]) <= labels_in(str(plan))
    assert names["state"]["optimizer"].step[...] == 2 and names["loss"] < 6


def test_strategies():
    names = run_page("docs/strategies.md")
    assert names["jaxckpt"].explain(names["model"], names["x"], strategy="memory:4MiB").segments


@pytest.mark.slow
def test_budgets():
    names = run_page("docs/budgets.md")
    assert names["smallest"].peak_bytes < names["tuned"].peak_bytes <= 300 * 2**10
    assert names["again"].plan_for(names["w"], names["x"]).to_json() == names["tuned"].to_json()


@pytest.mark.slow
def test_train_step():
    names = run_page("docs/train-step.md")
    assert names["state"].step == 1 and names["recommended"].plan.peak_bytes <= 3 * 2**20


@pytest.mark.slow
def test_jit():
    names = run_page("docs/jit.md")
    assert names["plan"].peak_bytes <= 3 * 2**20 and names["optimizer"].step[...] == 1
    assert names["step"].plan.peak_bytes <= 300 * 2**10


@pytest.mark.slow
def test_long_context_and_large_models():
    assert len(run_page("docs/long-context.md")["step"].plan.tiled) == 2
    assert run_page("docs/large-models.md")["step"].plan.peak_bytes <= 2.5 * 2**20


def test_profile():
    assert run_page("docs/profile.md")["report"].at_peak[0].source.function == "loss"


@pytest.mark.slow
def test_sharding():
    names = run_page("docs/sharding.md")
    assert "tokens" in str(names["plan"]) and names["plan"].peak_bytes <= 4 * 2**20


def test_rows():
    assert "two passes" in run_page("docs/rows.md")["step"].plan.notes[0]


def test_accumulation():
    names = run_page("docs/accumulation.md")
    assert names["state"].gradient_step == 2
    assert names["loss"].weight == names["batch"]["mask"].sum()


def test_moving():
    assert run_page("docs/moving.md")["strategy"].every == 2
    assert run_page("docs/reference/orbax.md")["state"]["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", jaxckpt.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(jaxckpt, name).__doc__
    assert f"::: jaxckpt.{name}\n" in (ROOT / "docs/reference/api.md").read_text("utf-8")


def test_precision():
    names = run_page("docs/precision.md")
    assert names["step"].plan.settings.use_mixed_precision
    assert names["opt_state"].inner_state[0].mu.codes.dtype == "int8"


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    """`make docs` checks those of the manual itself."""
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
