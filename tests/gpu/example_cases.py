"""The training example with two groups of two ranks. te_suite.py runs this file."""

import os
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "python/examples/train_layernorm_mlp.py"


@pytest.mark.parametrize("sharing", ["auto", "off"])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_example(precision, sharing, record_property):
    """With sharing off, te-overlap has to choose its NCCL back end by itself."""
    result = subprocess.run(
        ["torchrun", EXAMPLE, "--tp-size=2", *(["--fp8"] if precision == "fp8" else [])],
        env=os.environ | {"TE_OVERLAP_SHARING": sharing, "TE_OVERLAP_LOG": "info"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0
    log = [line for line in result.stderr.splitlines() if line.startswith("te-overlap:")]
    assert log, "te-overlap did not report its back end"
    assert any("using NCCL" in line for line in log) == (sharing == "off"), "the wrong back end"
    steps = [line for line in result.stdout.splitlines() if line.startswith("step")]
    record_property("note", "\n".join([log[-1], *steps]))
