"""A rank with real peers and real NCCL. It needs nothing compiled, so the wheel can carry it.

The variables RANK, WORLD_SIZE and LOCAL_RANK place it, as under torchrun, and the ranks meet at the
file that TE_OVERLAP_BENCH_STORE names. Its samples are those of bench/cpp/stopwatch.h, but all
ranks must make the same steps, so none may decide by its own clock.
"""

import collections
import ctypes
import functools
import math
import os
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import native
import torch
import torch.distributed as dist

_WAIT_VALUE_GEQ = 0
# So many steps show how many a sustained turn needs.
_TRIAL_STEPS = 2

# Importing TE or Megatron may touch the current GPU.
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def start() -> dict[str, Any]:
    """Joins the peers, and returns the reply to `start`."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())
    store = dist.FileStore(os.environ["TE_OVERLAP_BENCH_STORE"], ranks)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    _maximum(0)  # NCCL connects in its first collective.
    return native.about() | {"lacks_peer_access": not _has_peer_access(rank, ranks)}


def _has_peer_access(rank: int, ranks: int) -> bool:
    """Asks CUDA's runtime as stock TE does, about the GPUs that have the peers' numbers."""
    ask = getattr(ctypes.CDLL(None), "cudaDeviceCanAccessPeer", None)
    if ask is None:  # The runtime is linked statically, so TE must find out for itself.
        return True
    gpus, answer = torch.cuda.device_count(), ctypes.c_int()
    # A number that no GPU has would leave an error behind, for the next launch to find.
    peers = (peer % gpus for peer in range(ranks) if peer != rank)
    return any(ask(ctypes.byref(answer), rank % gpus, it) == 0 and answer.value for it in peers)


def all_counts() -> collections.Counter[str]:
    return collections.Counter(counted=native.overlapped_calls())


def mark() -> torch.cuda.Event:
    """An event at this point of the current stream."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def microseconds_between(first: torch.cuda.Event, second: torch.cuda.Event) -> float:
    second.synchronize()
    return float(1e3 * first.elapsed_time(second))


def time(work: Callable[[], object], *, sustained: bool, numbers: list[int]) -> dict[str, Any]:
    """Takes samples of `work`. `numbers` are those of a `rested` or `sustained` request."""
    samples = (_sustained if sustained else rested)(work, *numbers)
    return {"gpu_us": [gpu for gpu, _ in samples], "cpu_us": [cpu for _, cpu in samples]}


def rested(work: Callable[[], object], count: int, idle_us: int) -> list[tuple[float, float]]:
    """Runs `work` once untimed, and then `count` times behind a gate, which the CPU opens.

    An all-reduce behind the gate holds each rank until all have opened theirs.
    """
    work()
    torch.cuda.synchronize()
    gate, token, samples = _gate(), torch.zeros(1, device="cuda"), []
    for _ in range(count):
        end_of_rest = perf_counter() + idle_us / 1e6
        _hold_stream(gate)
        dist.all_reduce(token)
        first, cpu_us, last = mark(), _queue(work), mark()
        while perf_counter() < end_of_rest:
            pass  # Sleeping is too coarse, and would slow the core down for the next call.
        gate.add_(1)
        samples.append((microseconds_between(first, last), cpu_us))
    return samples


def _sustained(work: Callable[[], object], *spans_us: int) -> list[tuple[float, float]]:
    """One sample: the mean step of the second span, after the first has warmed the GPU up.

    A rank that is late in one step is early in the next, so the slowest rank of each single step
    would add up to more than any rank has taken.
    """
    trial = _repeat(work, 1 + _TRIAL_STEPS)
    step_us = _maximum(microseconds_between(trial[0][0], trial[-1][0]) / _TRIAL_STEPS)
    warm, timed = (math.ceil(span_us / step_us) for span_us in spans_us)
    ends, cpu_us = zip(*_repeat(work, warm + timed), strict=True)
    gpu_us = microseconds_between(ends[warm - 1], ends[-1]) / timed
    return [(gpu_us, statistics.median(cpu_us[warm:]))]


def _repeat(work: Callable[[], object], count: int) -> list[tuple[torch.cuda.Event, float]]:
    """Each step's end and CPU time. The CPU stays one step ahead of the GPU and no more."""
    steps: list[tuple[torch.cuda.Event, float]] = []
    for _ in range(count):
        cpu_us = _queue(work)
        steps.append((mark(), cpu_us))
        if len(steps) > 1:
            steps[-2][0].synchronize()
    return steps


def _queue(work: Callable[[], object]) -> float:
    """The CPU's time to queue `work`, in microseconds."""
    before = perf_counter()
    work()
    return 1e6 * (perf_counter() - before)


def _maximum(value: float) -> float:
    """The greatest of the ranks' values."""
    values = torch.tensor([value], dtype=torch.float32, device="cuda")
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


@functools.cache
def _gate() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, pin_memory=True)


def _hold_stream(gate: torch.Tensor) -> None:
    """The current stream waits until the CPU has added one to `gate`."""
    stream, word = map(ctypes.c_void_p, (torch.cuda.current_stream().cuda_stream, gate.data_ptr()))
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    if status := wait(stream, word, int(gate) + 1, _WAIT_VALUE_GEQ):
        raise RuntimeError(f"holding the stream: CUDA driver error {status}")
