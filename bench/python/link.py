"""What is preloaded into the worker: for_pytorch.cpp, and perhaps te-overlap."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_process = ctypes.CDLL(None)
OURS = hasattr(_process, "nvte_overlap_version")
_CUDA_MEMCPY_DEFAULT = 4


def call(name: str, returns: Any, *arguments: Any) -> Any:
    function = getattr(_process, name)
    function.restype = returns
    return function(*arguments)


def attempt(name: str, *arguments: Any) -> None:
    if cause := call(name, ctypes.c_char_p, *arguments):
        raise RuntimeError(cause.decode())


def describe(library: str) -> dict[str, Any]:
    """The reply to `start`."""
    version = call("nvte_overlap_version", ctypes.c_char_p).decode() if OURS else None
    return {"card": torch.cuda.get_device_name(), "library": library, "version": version}


def model(words: str) -> float:
    pcie_gbps = ctypes.c_double()
    attempt("bench_model_link", words.encode(), ctypes.byref(pcie_gbps))
    return pcie_gbps.value


def transfer(size: int, stream: torch.cuda.Stream) -> None:
    """Queues a copy of `size` bytes over the link."""
    attempt("bench_collective", ctypes.c_size_t(size), ctypes.c_void_p(stream.cuda_stream))


def time(work: Callable[[], object], count: int, idle_us: int) -> dict[str, Any]:
    """Runs `work` once and then times it `count` times, on the stream of stopwatch.h."""
    errors = []

    def queue(stream: int) -> bool:
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                work()
        except Exception as error:
            errors.append(error)
        return not errors

    gpu_us, cpu_us = (ctypes.c_double * count)(), (ctypes.c_double * count)()
    callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(queue)
    sizes = ctypes.c_size_t(count), ctypes.c_size_t(idle_us)
    try:
        attempt("bench_time", callback, *sizes, gpu_us, cpu_us)
    except RuntimeError as error:
        raise (errors[0] if errors else error) from None
    return {"gpu_us": list(gpu_us), "cpu_us": list(cpu_us)}


def calls_of_ours() -> int:
    return int(call("nvte_overlap_calls", ctypes.c_uint64)) if OURS else 0


def fill_our_buffer(values: torch.Tensor) -> None:
    """Puts `values` at the start of the buffer of te-overlap's latest call."""
    size = ctypes.c_size_t()
    start = call("nvte_overlap_mirror_buffer", ctypes.c_void_p, ctypes.byref(size))
    if size.value < values.nbytes:
        raise RuntimeError("te-overlap's latest buffer is not that of this call")
    torch.cuda.synchronize()
    addresses = ctypes.c_void_p(start), ctypes.c_void_p(values.data_ptr())
    size = ctypes.c_size_t(values.nbytes)
    if status := call("cudaMemcpy", ctypes.c_int, *addresses, size, _CUDA_MEMCPY_DEFAULT):
        raise RuntimeError(f"filling te-overlap's buffer: CUDA error {status}")
    torch.cuda.synchronize()
