"""What is preloaded into the worker: bench/cpp/for_pytorch.cpp, and perhaps te-overlap."""

import collections
import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_double, c_size_t, c_void_p
from typing import Any

import torch

_process = ctypes.CDLL(None)
OURS = hasattr(_process, "nvte_overlap_version")
# What the peers' stand-ins have done so far. `Reply` in bench/src/workers/team.rs has the keys.
counts: collections.Counter[str] = collections.Counter()


def call(name: str, returns: Any, *arguments: Any) -> Any:
    function = getattr(_process, name)
    function.restype = returns
    return function(*arguments)


def attempt(name: str, *arguments: Any) -> None:
    """Calls a function that returns the cause of its failure."""
    if cause := call(name, ctypes.c_char_p, *arguments):
        raise RuntimeError(cause.decode())


def about() -> dict[str, Any]:
    version = call("nvte_overlap_version", ctypes.c_char_p).decode() if OURS else None
    return {"card": torch.cuda.get_device_name(), "library": "this Python", "version": version}


def overlapped_calls() -> int:
    return int(call("nvte_overlap_calls", ctypes.c_uint64)) if OURS else 0


def start() -> dict[str, Any]:
    """Makes the stopwatch's stream the current one, and returns the reply to `start`."""
    reply, stream = about(), c_void_p()
    attempt("bench_start", ctypes.byref(stream))
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream.value))
    return reply


def model_link(words: str) -> float:
    pcie_gbps = c_double()
    attempt("bench_model_link", words.encode(), ctypes.byref(pcie_gbps))
    return pcie_gbps.value


def transfer(size: int, *, late: bool = False) -> None:
    """Queues a copy of `size` bytes over the link. A `late` one also waits for the peers' skew."""
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    attempt("bench_transfer", c_size_t(size), c_bool(late), stream)
    counts["copies"] += 1
    counts["sent_bytes"] += size


def fill(address: int, size: int, dtype: torch.dtype) -> None:
    """Writes random bf16 or FP8 values. A GEMM on zeros draws less power, and so runs faster."""
    attempt("bench_fill", c_void_p(address), c_size_t(size), c_bool(dtype.itemsize == 1))


def noise(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, device="cuda", dtype=dtype)
    if dtype == torch.float16:
        return tensor.normal_()
    fill(tensor.data_ptr(), tensor.nbytes, dtype)
    return tensor


def all_counts() -> collections.Counter[str]:
    paced = call("bench_paced_copies", c_size_t)
    return counts + collections.Counter(counted=overlapped_calls(), paced=paced)


def time(work: Callable[[], object], *, sustained: bool, numbers: list[int]) -> dict[str, Any]:
    """Takes samples of `work`. `numbers` are those of a `rested` or `sustained` request."""
    errors: list[Exception] = []
    samples: list[tuple[float, float]] = []

    def queue() -> bool:
        try:
            work()
        except Exception as error:
            errors.append(error)
        return not errors

    take = ctypes.CFUNCTYPE(None, c_double, c_double)(lambda *sample: samples.append(sample))
    callback = ctypes.CFUNCTYPE(c_bool)(queue)
    try:
        attempt("bench_time", callback, c_bool(sustained), *map(c_size_t, numbers), take)
    except RuntimeError as error:
        raise (errors[0] if errors else error) from None
    return {"gpu_us": [gpu for gpu, _ in samples], "cpu_us": [cpu for _, cpu in samples]}
