"""TE's JAX collective GEMM example, unchanged, on two groups of two. Run by te_suite.py."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

import rank

# At the example's own --std every result is under its tolerance for FP8, so that any would pass.
FP8 = ("--quantize-recipe=DelayedScaling", "--std=1")


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
def test_jax_collective_gemm(collective, precision, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {
        "JAX_COORDINATOR_BIND_ADDRESS": coordinator,
        "JAX_DEBUG_NANS": "1",  # The example's own check lets a NaN pass.
        "NVTE_JAX_ALL_REDUCE_IN_FP32": "1",
        "NVTE_JAX_NCCL_FILE_PATH": str(tmp_path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    result = subprocess.run(
        [
            *("torchrun", "--no-torch"),
            Path(os.environ["TE_SUITE_SOURCE"], "examples/jax/collective_gemm/test_gemm.py"),
            f"--coordinator-address={coordinator}",
            f"--num-processes={rank.world_size()}",
            *("--process-id={rank}", "--local-device-ids={gpu}"),
            *("--tensor-parallel-size=2", "--enable-data-parallel"),
            *("--seq-len=512", "--hidden-in=512", "--hidden-out=1024"),
            f"--collective-type={collective}",
            *(FP8 if precision == "fp8" else ()),
        ],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0
