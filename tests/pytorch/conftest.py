"""Every rank runs all of these tests, in one order: see `run`. They take a GPU if there is one."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after set-up, it keeps Gloo's threads running into the exit.
from numbers_for_tests import DEVICE, RANK, RANKS

import te_overlap

TIMEOUT = datetime.timedelta(seconds=120)


def pytest_sessionstart():
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    os.environ.setdefault("TE_OVERLAP_CUTS", "finest")  # The planner would not cut these products.
    os.environ["TE_OVERLAP_ON_FAILURE"] = "nan"  # Tests outlive the failures that they cause.
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
        if torch.cuda.device_count() < RANKS:  # NCCL refuses ranks that it sees share a GPU.
            os.environ |= {"NCCL_HOSTID": f"rank-{RANK}", "NCCL_IB_DISABLE": "1"}
    dist.init_process_group("gloo", timeout=TIMEOUT)


def pytest_sessionfinish(exitstatus):
    if exitstatus == pytest.ExitCode.OK:
        dist.barrier()
        dist.destroy_process_group()


@pytest.fixture
def own_group():
    """A process group that the test may ruin."""
    group = dist.new_group(timeout=TIMEOUT)
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.fixture
def costed_group(monkeypatch):
    """A process group on which the cost model decides, as it does outside these tests."""
    monkeypatch.setenv("TE_OVERLAP_CUTS", "auto")
    group = dist.new_group(timeout=TIMEOUT, backend="nccl" if DEVICE.type == "cuda" else "gloo")
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.fixture
def calls():
    """A function that says how many operations te-overlap has queued in this test."""
    before = te_overlap.calls()
    return lambda: te_overlap.calls() - before
