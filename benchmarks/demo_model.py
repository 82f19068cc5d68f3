"""The demo's model, data and optimizer. The examples are scripts, not a package."""

import importlib
import pathlib
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))
demo = importlib.import_module("demo")
documents = demo.Documents(demo.read_text(None), demo.CONFIG.length)
