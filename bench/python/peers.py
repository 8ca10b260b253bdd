"""A back end of torch.distributed for a rank whose peers are modelled. It stands in for NCCL.

An all-gather, reduce-scatter or all-reduce costs the link's time and nothing else: no SM, no sum
and no memory traffic. Its output is pointed at data that is there already. Any other collective is
that of PyTorch's fake back end.
"""

import functools
from typing import Any

import native
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

# An all-reduce as small as that of FP8's amax is bound by latency. It is a kernel that spins for
# this long at the GPU's top clock.
AMAX_US = 10
_AMAX_MAX_BYTES = 4096

_noise = functools.cache(native.noise)


class _Work(dist.Work):  # type: ignore[misc]
    def __init__(self, done: torch.cuda.Event | None = None) -> None:
        super().__init__()
        self._done = done

    def wait(self, timeout: Any = None) -> bool:
        if self._done is not None:
            self._done.wait()
        return True


class Group(dist.ProcessGroup):  # type: ignore[misc]
    # For the floor: no collective takes any time.
    is_free = False
    # For callers that read an output by another view, which would not see it pointed elsewhere.
    copies_outputs = False

    def __init__(self, store: dist.Store, rank: int, ranks: int, _timeout: Any) -> None:
        super().__init__(rank, ranks)
        fake = FakeProcessGroup._create_internal(rank, ranks)
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, fake)

    def _allgather_base(self, whole: torch.Tensor, part: torch.Tensor, options: Any) -> _Work:
        self._deliver(whole, _noise(tuple(whole.shape), whole.dtype))
        return self._transfer(whole.nbytes - part.nbytes, options)

    def _reduce_scatter_base(self, part: torch.Tensor, whole: torch.Tensor, options: Any) -> _Work:
        self._deliver(part, whole[: len(part)])
        return self._transfer(whole.nbytes - part.nbytes, options)

    # DTensor's collectives come to these two, with one tensor.
    def allgather_into_tensor_coalesced(self, wholes: Any, parts: Any, options: Any) -> _Work:
        return self._allgather_base(wholes[0], parts[0], options)

    def reduce_scatter_tensor_coalesced(self, parts: Any, wholes: Any, options: Any) -> _Work:
        return self._reduce_scatter_base(parts[0], wholes[0], options)

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> _Work:
        """TE's extension calls this from C++, which is why the group is a subclass."""
        size, ranks = tensors[0].nbytes, self.size()
        if size > _AMAX_MAX_BYTES:
            return self._transfer(2 * size * (ranks - 1) // ranks, options)
        native.counts["amax_reductions"] += 1
        if not self.is_free:
            torch.cuda._sleep(_amax_cycles())
        return _Work()

    def _deliver(self, output: torch.Tensor, data: torch.Tensor) -> None:
        (output.copy_ if self.copies_outputs else output.set_)(data)

    def _transfer(self, size: int, options: Any) -> _Work:
        """As with NCCL, an asynchronous collective has a stream of its own."""
        native.counts["collectives"] += 1
        if self.is_free:
            return _Work()
        if not options.asyncOp:
            native.transfer(size, late=True)
            return _Work()
        stream = _side_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with stream:
            native.transfer(size, late=True)
        return _Work(stream.record_event())


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)


@functools.cache
def _amax_cycles() -> int:
    return int(AMAX_US * torch.cuda.get_device_properties().clock_rate / 1e3)


def join(rank: int, ranks: int) -> None:
    """Makes the default process group."""
    dist.init_process_group("modelled", rank=rank, world_size=ranks, store=dist.HashStore())


def leave() -> None:
    torch.cuda.synchronize()
    dist.destroy_process_group()
    _noise.cache_clear()


dist.Backend.register_backend("modelled", Group, devices=["cpu", "cuda"])
