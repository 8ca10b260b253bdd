"""One rank of a case: its place on the GPU, its script, and its count of te-overlap's calls."""

import ctypes
import faulthandler
import functools
import os
import runpy
import signal
import sys
from pathlib import Path

import te_overlap

CU_CTX_SCHED_BLOCKING_SYNC = 4


def world_size() -> int:
    return int(os.environ["TE_SUITE_RANKS"])


def recorded_calls(case: Path) -> list[int]:
    """How many operations each rank of a finished case ran on te-overlap."""
    files = [case / f"calls-{rank}" for rank in range(world_size())]
    return [int(file.read_text()) if file.exists() else 0 for file in files]


def show_one_gpu_per_rank() -> None:
    """Make `torch.cuda.device_count()` give the number of ranks to TE's test files only."""
    import torch

    truth = torch.cuda.device_count
    test_files = os.environ["TE_SUITE_SOURCE"] + "/tests/"

    @functools.wraps(truth)
    def device_count() -> int:
        caller = sys._getframe(1).f_code.co_filename
        return world_size() if caller.startswith(test_files) else truth()

    torch.cuda.device_count = device_count


def meet_in(case: Path) -> None:
    """Make the ranks meet at a file of their own, so that cases can run side by side."""
    import torch.distributed as dist

    initialise = dist.init_process_group
    meeting = {
        "init_method": f"file://{case}/rendezvous",
        "rank": int(os.environ["RANK"]),
        "world_size": world_size(),
    }
    dist.init_process_group = lambda *args, **kwargs: initialise(*args, **(kwargs | meeting))


def sleep_while_waiting() -> None:
    """Keep a rank that waits for the GPU from spinning on a core that another case needs."""
    driver = ctypes.CDLL("libcuda.so.1")
    if driver.cuInit(0) == 0:  # Otherwise the script reports it.
        gpu = int(os.environ["LOCAL_RANK"])
        driver.cuDevicePrimaryCtxSetFlags_v2(gpu, CU_CTX_SCHED_BLOCKING_SYNC)


def environment(rank: int) -> dict[str, str]:
    """What torchrun would set, and what NCCL needs to accept ranks that share a GPU."""
    settings = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size()),
        "LOCAL_WORLD_SIZE": str(world_size()),
        "TORCHELASTIC_RUN_ID": "te-suite",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
    }
    if os.environ["TE_SUITE_SHARED_GPU"] == "1":
        settings |= {
            "LOCAL_RANK": "0",
            "NCCL_HOSTID": f"te-suite-rank-{rank}",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NVLS_ENABLE": "0",
            "UB_SKIPMC": "1",
        }
    return settings


def run(rank: int, command: list[str], uses_torch: bool) -> None:
    """Run a Python script in this process as `rank`."""
    os.environ.update(environment(rank))
    case = Path(os.environ["TE_SUITE_CASE"])
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    if uses_torch:
        show_one_gpu_per_rank()
        meet_in(case)
        sleep_while_waiting()
    sys.argv = [argument.format(rank=rank, gpu=os.environ["LOCAL_RANK"]) for argument in command]
    sys.path.insert(0, os.path.dirname(command[0]))
    try:
        runpy.run_path(command[0], run_name="__main__")
    finally:
        (case / f"calls-{rank}").write_text(str(te_overlap.calls() if te_overlap.active() else 0))
