"""Runs the numerical cases of `AsyncTPTest`, from PyTorch's own tests, on te-overlap.

    python tests/gpu/async_tp_suite.py PATH/TO/test/distributed/test_symmetric_memory.py

The file is not changed. Each rank calls `route_symm_mem()`, and then runs the cases as PyTorch's
harness would. A case counts as served if te-overlap has queued an operation in it on every rank.
Ranks share GPUs if there are too few.
"""

import argparse
import datetime
import importlib.util
import multiprocessing
import os
import queue
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path
from typing import NamedTuple

# Their subject is not the result: two look for PyTorch's own kernels in a profile, and the third
# calls no fused op.
NOT_NUMERICAL = ("matmul_native", "test_multimem_", "test_optimal_layout")


class Outcome(NamedTuple):
    case: str
    verdict: str
    calls: int
    cause: str = ""


def share_gpus(rank, ranks):
    """Lets PyTorch's tests, NCCL and symmetric memory take ranks that have no GPU of their own."""
    import torch

    os.environ |= {
        "NCCL_HOSTID": f"async-tp-rank-{rank}",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
    }
    truth = torch.cuda.device_count

    def device_count():
        is_harness = "/torch/testing/" in sys._getframe(1).f_code.co_filename
        return ranks if is_harness else truth()

    torch.cuda.device_count = device_count
    torch.cuda.can_device_access_peer = lambda device, peer: True


def load_class(file):
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.AsyncTPTest


def run_case(test_class, name):
    import torch

    import te_overlap

    before, verdict, cause = te_overlap.calls(), "passed", ""
    try:
        if getattr(test_class, "__unittest_skip__", False):
            raise unittest.SkipTest(test_class.__unittest_skip_why__)
        test_class._run_test_given_id(name)
        torch.cuda.synchronize()
    except (unittest.SkipTest, SystemExit) as skip:  # PyTorch's decorators skip by exiting.
        verdict, cause = "skipped", repr(skip)
    except Exception:
        verdict, cause = "FAILED", traceback.format_exc()
    return Outcome(name, verdict, te_overlap.calls() - before, cause)


def run_rank(rank, ranks, file, meeting, outcomes):
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    import torch
    import torch.distributed as dist

    import te_overlap.torch

    gpus = torch.cuda.device_count()
    if gpus == 0:
        sys.exit("PyTorch's cases need a GPU")
    device = torch.device("cuda", rank % gpus)
    if gpus < ranks:
        share_gpus(rank, ranks)
    torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("nccl", f"file://{meeting}", timeout, ranks, rank)
    te_overlap.torch.route_symm_mem()
    test_class = load_class(file)
    test_class.rank, test_class.world_size, test_class.device = rank, ranks, device
    for name in unittest.defaultTestLoader.getTestCaseNames(test_class):
        if not any(words in name for words in NOT_NUMERICAL):
            outcomes.put(run_case(test_class, name))
    outcomes.put(None)
    dist.barrier()
    dist.destroy_process_group()


def collect(processes, outcomes, seconds):
    """Each case's outcomes on the ranks, and whether all ranks came to their end."""
    deadline, by_case, running = time.monotonic() + seconds, {}, len(processes)
    while running and time.monotonic() < deadline:
        try:
            outcome = outcomes.get(timeout=0.5)
        except queue.Empty:
            if any(process.exitcode for process in processes):
                break
            continue
        if outcome is None:
            running -= 1
        else:
            by_case.setdefault(outcome.case, []).append(outcome)
    return by_case, running == 0


def report(by_case, ranks):
    """Prints a line for each case, and says whether all have passed and any was served."""
    passed = served = 0
    for case, outcomes in by_case.items():
        others = [outcome for outcome in outcomes if outcome.verdict != "passed"]
        if others or len(outcomes) < ranks:
            print(f"{others[0].verdict if others else 'UNFINISHED':10} {case}")
            print(others[0].cause if others else "")
            continue
        is_served = all(outcome.calls > 0 for outcome in outcomes)
        passed, served = passed + 1, served + is_served
        print(f"{'passed':10} {case}, on {'te-overlap' if is_served else 'PyTorch'}")
    print(f"{passed} of {len(by_case)} cases passed on {ranks} ranks; te-overlap served {served}.")
    return passed == len(by_case) and served > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="PyTorch's test_symmetric_memory.py")
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8), default=2)
    parser.add_argument("--timeout", type=float, default=300, help="for the whole run, in seconds")
    args = parser.parse_args()
    if not args.file.is_file():
        parser.error(f"there is no file {args.file}")
    has_te = importlib.util.find_spec("transformer_engine") is not None
    print(f"Transformer Engine is {'installed, and not used' if has_te else 'not installed'}.")

    context = multiprocessing.get_context("spawn")
    outcomes = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = args.ranks, args.file, Path(folder) / "meeting", outcomes
        ranks = [context.Process(target=run_rank, args=(it, *shared)) for it in range(args.ranks)]
        for process in ranks:
            process.start()
        by_case, finished = collect(ranks, outcomes, args.timeout)
        for process in ranks:
            process.join(timeout=5 if finished else 0)
            process.kill()
    all_passed = report(by_case, args.ranks)
    if not finished:
        sys.exit("A rank has died, or the time has run out.")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
