"""Stands in for the symmetric memory under PyTorch's async-TP, whose own code runs unchanged.

That code reaches its peers in two ways: it copies from their buffers, and it waits at barriers.
"""

import functools
import math
from typing import Any

import native
import torch
import torch.distributed._functional_collectives as collectives
import torch.distributed._symmetric_memory as symm_mem


class Workspace:
    """What `get_symm_mem_workspace` returns."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._memory = torch.empty(0, dtype=torch.uint8, device="cuda")
        symm_mem.get_symm_mem_workspace = self._of_size
        # The input is never in symmetric memory already, as in code that Inductor has compiled.
        symm_mem.rendezvous = lambda tensor, group: None

    def _of_size(self, group_name: str, min_size: int) -> "Workspace":
        if len(self._memory) < min_size:
            self._memory = self._memory.new_empty(min_size)
        return self

    def barrier(self, channel: int = 0) -> None:
        """PyTorch's is a kernel of one block. Peers at the same pace have reached theirs."""
        torch.cuda._sleep(0)

    def get_buffer(
        self, rank: int, sizes: torch.Size, dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        end = storage_offset + math.prod(sizes)
        buffer = self._memory.view(dtype)[storage_offset:end].view(sizes)
        return buffer if rank == self.rank else buffer.as_subclass(_AtPeer)


def serve_compiled_code() -> None:
    """Lets Inductor fuse all that it can. No copy from a peer lands, so its target is noise."""
    gather = symm_mem._pipelined_multi_all_gather_and_consume
    exchange = symm_mem._pipelined_produce_and_all2all
    view_or_copy: Any = getattr(collectives, "_maybe_view_chunk_cat", None)

    @functools.cache
    def noise(_use: object, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return native.noise(shape, dtype)

    def gather_noise(shards: Any, consumer: Any, wholes: Any, *others: Any, **named: Any) -> None:
        for whole in wholes:
            whole.set_(noise(gather, whole.shape, whole.dtype))
        gather(shards, consumer, wholes, *others, **named)

    def exchange_noise(producer: Any, parts: torch.Tensor, *others: Any, **named: Any) -> None:
        exchange(producer, parts.set_(noise(exchange, parts.shape, parts.dtype)), *others, **named)

    def join(whole: torch.Tensor, ranks: int, dim: int) -> torch.Tensor:
        """For a batch of one PyTorch 2.11 takes a view, of which Inductor fuses no all-gather."""
        if type(whole) is torch.Tensor:  # Nothing is tracing.
            return view_or_copy(whole, ranks, dim)
        return torch.cat(whole.chunk(ranks), dim)

    collectives._maybe_view_chunk_cat = join
    symm_mem.is_symm_mem_enabled_for_group = lambda _group: True
    symm_mem._pipelined_multi_all_gather_and_consume = gather_noise
    symm_mem._pipelined_produce_and_all2all = exchange_noise


class _AtPeer(torch.Tensor):  # type: ignore[misc]
    """A peer's buffer. A copy from it takes the link's time, and writes nothing."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in (torch.Tensor.numel, torch.Tensor.element_size):
                return function(*arguments)
            target = arguments[0]
            if function is not torch.Tensor.copy_ or isinstance(target, cls):
                raise NotImplementedError(f"the link's model has no {function} on a peer's memory")
            native.transfer(target.nbytes)
        native.counts["paced"] += 1
        return target
