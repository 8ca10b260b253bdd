"""The sketches by which `te-overlap bench --real --whole-layers` compares contenders' results."""

import runpy
from pathlib import Path

import pytest
import torch

sketch = runpy.run_path(str(Path(__file__).parents[2] / "bench/python/sketch.py"))["sketch"]


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("shape", "block"), [((48, 1, 200), 63), ((100,), 0)])
def test_the_last_element_reaches_its_own_block_alone(shape, block):
    tensor = noise(shape, 0)
    before = sketch(tensor)
    tensor.view(-1)[-1] = torch.nan
    after = sketch(tensor)
    assert None in after.pop(block)
    assert after == before[:block]


@pytest.mark.parametrize("error", [lambda it: noise(it.shape, 1), lambda it: it.roll(1, 0) - it])
def test_sketches_are_as_far_apart_as_their_matrices(error):
    right = noise((256, 512), 0)
    wrong = right + error(right)
    apart = torch.tensor(sketch(wrong)) - torch.tensor(sketch(right))
    assert apart.norm() / (wrong - right).norm() == pytest.approx(1, abs=0.05)
