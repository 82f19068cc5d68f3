import doctest
import pathlib
import re

import pytest

from jaxckpt.accumulation import accumulator, loss, microbatch, modes, transform


@pytest.mark.parametrize("module", [accumulator, loss, microbatch, modes, transform])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted > 0 and results.failed == 0


def test_the_manual_runs():
    manual = pathlib.Path(__file__).parents[2] / "docs" / "accumulation.md"
    names = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", manual.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert names["state"].gradient_step == 2
    assert names["loss"].weight == names["batch"]["mask"].sum()
