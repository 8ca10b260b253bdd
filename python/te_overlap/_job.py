"""What the layer and `te_overlap.torch` both need to know of a PyTorch job."""

import datetime
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_MILLISECOND = datetime.timedelta(milliseconds=1)


class TimeoutFollower:
    """Reads a process group's timeout, which may change at any time. It keeps no group alive."""

    def __init__(self, group: Any, apply: Callable[[int], object]) -> None:
        """`apply` gets each new timeout, in milliseconds."""
        self._apply, self._known = apply, None
        self._options: Any = SimpleNamespace(_timeout=None)
        # Some back ends, such as MPI's, have no options. The library's default then stands.
        with suppress(AttributeError, IndexError, RuntimeError):
            gpu_first = sorted(group._device_types, key=lambda device: device.type != "cuda")
            backend = group._get_backend(gpu_first[0])
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            self._options = getattr(backend, "wrapped_pg", backend).options or self._options

    def follow(self) -> None:
        if (timeout := self._options._timeout) != self._known:
            self._apply(timeout // _MILLISECOND)
            self._known = timeout


def is_end_of_recomputation(error: BaseException) -> bool:
    """Activation checkpointing raises this once it has all that it needs. No call is lost by it."""
    return type(error).__name__ == "_StopRecomputationError"


def default_to_restart_mode() -> None:
    """Under nvidia-resiliency-ext's in-process restart, ranks must outlive a peer's failure.

    Its wrapper, which Megatron's --inprocess-restart uses too, runs this thread beside the job.
    """
    monitor = "nvidia_resiliency_ext.inprocess.monitor_thread"
    is_wrapped = any(type(thread).__module__ == monitor for thread in threading.enumerate())
    if is_wrapped and not os.environ.get("TE_OVERLAP_ON_FAILURE", "").strip():
        os.environ["TE_OVERLAP_ON_FAILURE"] = "restart"
