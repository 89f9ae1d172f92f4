"""The manual's examples for PyTorch. The page lies beside the folder that the tests run in."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "pytorch.md"
EXAMPLES = re.findall(r"```python\n(import torch\n.*?)```", PAGE.read_text(), re.DOTALL)
assert EXAMPLES


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_example_runs(number):
    exec(EXAMPLES[number], {})  # noqa: S102
