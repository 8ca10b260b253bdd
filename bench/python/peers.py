"""Stands in for a rank's peers: in torch.distributed, and in TE's overlap objects."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest import mock

import link
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformer_engine.pytorch.module.base import get_ub

# The values of `Ring` in stock_peers.h.
_GATHER, _AGGREGATED_GATHER, _SCATTER = range(3)
_SCATTERING = ("proj_fprop", "fc2_fprop", "qkv_wgrad", "fc1_wgrad")
_GATHERING = [
    *(f"{name}_dgrad" for name in ("qkv", "proj", "fc1", "fc2")),
    *("qkv_fprop", "fc1_fprop"),
]


def start() -> dict[str, Any]:
    # The link's batches of copies cannot go on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    return link.describe(te.__file__)


def paced_copies_of_stock() -> int:
    return int(link.call("bench_paced_copies", ctypes.c_size_t))


@cache
def _noise(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """What peers would send. A GEMM on zeros draws less power and runs faster than a real one."""
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    if dtype != torch.uint8:
        return values.to(dtype)
    # Scaled as FP8 tensors are. These bytes are finite in E4M3 and in E5M2.
    return (64 * values).clamp(-256, 256).to(torch.float8_e4m3fn).view(torch.uint8)


@dataclass
class _Pending:
    """An asynchronous collective."""

    done: torch.cuda.Event

    def wait(self) -> None:
        self.done.wait()


class Group:
    """A tensor-parallel group of which only one rank runs.

    Its all-gather and reduce-scatter cost the link's time and nothing else: no SM, no sum and no
    memory traffic. Their outputs are pointed at data that is there already.
    """

    def __init__(self, rank: int, ranks: int, *, paced: bool) -> None:
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        self.process_group = dist.group.WORLD
        self.collectives = 0
        self._ranks, self._paced = ranks, paced
        self._side_stream = torch.cuda.Stream(priority=-1)
        self._scratch: list[torch.Tensor] = []
        dist.all_gather_into_tensor = self._all_gather
        dist.reduce_scatter_tensor = self._reduce_scatter

    def close(self) -> None:
        torch.cuda.synchronize()
        te.destroy_ub()
        dist.destroy_process_group()
        self._scratch.clear()
        _noise.cache_clear()

    def initialize_ub(self, shape: list[int], options: dict[str, Any], *, fp8: bool) -> None:
        """Constructs TE's objects with `options` as their `ub_cfgs`, and gives them peers."""
        if not link.OURS:
            link.call("bench_make_up", None, ctypes.c_size_t(self._ranks))
        modes = te.UserBufferQuantizationMode
        # TE would make a group of its own for the bootstrap, with real peers.
        with mock.patch.object(dist, "new_group", return_value=self.process_group):
            te.initialize_ub(
                shape,
                self._ranks,
                quantization_modes=[modes.FP8 if fp8 else modes.NONE],
                dtype=torch.bfloat16,
                ub_cfgs=options,
            )
        # TE's all-gather kernel writes to the peers, perhaps in FP8, and its sums read from them.
        for names in (_GATHERING, _SCATTERING):
            if not link.OURS:
                self._scratch.append(_noise(tuple(shape), torch.bfloat16).repeat(self._ranks, 1))
            for name in names:
                buffer = get_ub(name, fp8).get_buffer()
                buffer.copy_(_noise(tuple(buffer.shape), buffer.dtype))
                if not link.OURS:
                    gather = _AGGREGATED_GATHER if options[name]["aggregate"] else _GATHER
                    link.attempt(
                        "bench_adopt",
                        ctypes.c_void_p(buffer.data_ptr()),
                        ctypes.c_size_t(shape[0] * shape[1] * buffer.element_size()),
                        _SCATTER if name in _SCATTERING else gather,
                        ctypes.c_void_p(self._scratch[-1].data_ptr()),
                    )
        torch.cuda.synchronize()

    def _all_gather(
        self, whole: torch.Tensor, part: torch.Tensor, group: Any, async_op: bool = False
    ) -> _Pending | None:
        whole.set_(_noise(tuple(whole.shape), whole.dtype))
        return self._transfer(part, async_op=async_op)

    def _reduce_scatter(
        self, part: torch.Tensor, whole: torch.Tensor, group: Any, async_op: bool = False
    ) -> _Pending | None:
        part.set_(whole[: len(part)])
        return self._transfer(part, async_op=async_op)

    def _transfer(self, part: torch.Tensor, *, async_op: bool) -> _Pending | None:
        """As with NCCL, an asynchronous collective has a stream of its own."""
        self.collectives += 1
        if not self._paced:
            return None
        stream = torch.cuda.current_stream()
        if async_op:
            self._side_stream.wait_stream(stream)
            stream = self._side_stream
        link.transfer((self._ranks - 1) * part.nbytes, stream)
        return _Pending(stream.record_event()) if async_op else None
