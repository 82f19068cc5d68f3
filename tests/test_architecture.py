"""The shape that docs/architecture.md describes."""

import ast
import graphlib
import pathlib
import re

import pytest

PACKAGE = pathlib.Path(__file__).parents[1] / "jaxckpt"
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}
PIPELINE = (
    "ir devices models buffers numerics rewrites cost recompute accumulation problem transforms "
    "report planning jitting trainers"
)
MAY_IMPORT = {name: PIPELINE.split()[:i] for i, name in enumerate(PIPELINE.split())}
MAY_IMPORT["training"] = MAY_IMPORT["jitting"]  # Neither way in uses the other.
MAY_IMPORT["profiling"] = list(MAY_IMPORT)
MAY_IMPORT |= {"devices": [], "models": ["ir"], "storage": [], "cli": [*MAY_IMPORT, "storage"]}


def imports_of(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxckpt"):
            home = node.module.removeprefix("jaxckpt").removeprefix(".")
            for alias in node.names:
                inner = f"{home}.{alias.name}".removeprefix(".")
                yield inner if inner in SOURCES else home


def test_imports_point_one_way():
    graph = {module: set(imports_of(module)) for module in SOURCES if not module.startswith("__")}
    wrong = [
        (module, other)
        for module, others in graph.items()
        for other in others
        if (folder := other.split(".")[0]) in MAY_IMPORT
        and folder not in (home := module.split(".")[0], *MAY_IMPORT.get(home, ()))
    ]
    assert wrong == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\.eqn\b|\.params\[|\.params\.get",
        r"\b(node|inner|n)\.name(\.startswith| (==|!=|in|not in) )",
        r"remat2|dot_general|__version_info__|__closure__|\.primitive\b",
    ],
)
def test_only_the_ir_knows_how_jax_spells_things(pattern):
    outside = (module for module in SOURCES if not module.startswith("ir."))
    assert [module for module in outside if re.search(pattern, SOURCES[module])] == []


def test_each_module_has_a_docstring():
    assert [name for name, text in SOURCES.items() if not ast.get_docstring(ast.parse(text))] == []


def test_no_two_classes_share_a_name():
    trees = map(ast.parse, SOURCES.values())
    names = [x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef)]
    assert [x for x in set(names) if names.count(x) > 1 and not x.startswith("_")] == []


def test_no_docstring_needs_its_functions_name():
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = (x for text in SOURCES.values() for x in ast.walk(ast.parse(text)))
    texts = filter(None, (ast.get_docstring(x) for x in nodes if isinstance(x, kinds)))
    assert [x for x in texts if re.match(r"(Those|That|The same|Its?|They|These)\b", x)] == []
