"""The worker's requests for PyTorch's fused ops, which go to te-overlap if that is preloaded.

shape SUITE OP RANKS DTYPE TOKENS M K LAYOUT   as in worker.cpp
open RANK RETURN_A                             makes the group, and the first call
use 0|1                                        PyTorch's pipeline, or its one kernel
time gemm|link|call COUNT IDLE_US              takes samples
close
"""

import os
from typing import Any

import link
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from symmetric_memory import Workspace
from torch.testing._internal.distributed.fake_pg import FakeStore

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
_NATIVE = "TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP"


def _noise(rows: int, cols: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16).to(dtype)


class Row:
    """One rank's operands, and the fused op on them."""

    def __init__(self, words: list[str]) -> None:
        _, op, ranks, dtype, tokens, m, k, layout = words
        self.gathers, self.ranks, self.fp8 = op == "AG", int(ranks), dtype == "fp8"
        self.whole_a = _noise(int(tokens), int(k), _TYPES[dtype])
        self.a = self.whole_a.chunk(self.ranks)[0] if self.gathers else self.whole_a
        self.b = _noise(int(m), int(k), _TYPES[dtype]).T
        if layout != "TN" and not self.fp8:
            self.b = self.b.contiguous()
        self.scale = torch.ones((), device="cuda")
        self.dtype = torch.bfloat16 if self.fp8 else _TYPES[dtype]
        self.product = self.whole_a.new_empty((int(tokens), int(m)), dtype=self.dtype)
        self.return_a = False
        self.result: torch.Tensor | None = None

    def open(self, rank: int, *, return_a: bool) -> None:
        dist.init_process_group("fake", rank=rank, world_size=self.ranks, store=FakeStore())
        self.group, self.return_a = dist.group.WORLD.group_name, return_a
        Workspace(rank, self.ranks)
        link.time(self.call, 0, 0)

    def prime(self) -> None:
        """No copy of the model lands, and a GEMM on zeros is faster than a real one. So this fills
        what the peers' rows would: the block that the allocator gives to each call, and our buffer.
        """
        self.result = None
        gathered, _ = self._gather(return_a=True)
        gathered.copy_(self.whole_a)
        if link.OURS:
            link.fill_our_buffer(self.whole_a)

    def check_priming(self) -> None:
        """Every slot of an all-gather's latest result must look like a product of noise."""
        if self.gathers and self.result is not None:
            last_rows = self.result.unflatten(0, (self.ranks, -1))[:, -1].float()
            sizes = last_rows.square().mean(1) / self.a.shape[1]
            if not ((sizes > 0.25) & (sizes < 4)).all():
                raise RuntimeError(f"the peers' rows are not noise: mean squares of {sizes}")

    def has_native(self) -> bool:
        if link.OURS or not self.gathers or self.a.dtype != torch.bfloat16:
            return False
        os.environ[_NATIVE] = "1"
        takes = symm_mem._should_use_fused_all_gather_matmul_native(self.a, [self.b], 0, self.group)
        del os.environ[_NATIVE]
        return bool(takes)

    def _gather(self, *, return_a: bool) -> Any:
        ops, a, b, scale = torch.ops.symm_mem, self.a, self.b, self.scale
        if not self.fp8:
            return ops.fused_all_gather_matmul(a, [b], 0, self.group, return_A=return_a)
        options = [None], [None], [self.dtype], [False]
        return ops.fused_all_gather_scaled_matmul(a, [b], scale, [scale], 0, self.group, *options)

    def _scatter(self) -> torch.Tensor:
        ops, a, b, scale = torch.ops.symm_mem, self.a, self.b, self.scale
        if not self.fp8:
            return ops.fused_matmul_reduce_scatter(a, b, "sum", 0, self.group)
        place = 0, 0, self.group, list(self.product.shape)
        return ops.fused_scaled_matmul_reduce_scatter(
            a, b, scale, scale, "sum", *place, out_dtype=self.dtype
        )

    def call(self) -> None:
        self.result = None  # First, so that every call gets the same blocks from the allocator.
        if self.gathers:
            _, (self.result,) = self._gather(return_a=self.return_a)
        else:
            self.result = self._scatter()

    def gemm(self) -> None:
        if self.fp8:
            operands = self.whole_a, self.b, self.scale, self.scale
            torch._scaled_mm(*operands, out_dtype=self.dtype, out=self.product)
        else:
            torch.mm(self.whole_a, self.b, out=self.product)

    def transfers(self) -> None:
        travels = self.whole_a if self.gathers else self.product
        for _ in range(self.ranks - 1):
            link.transfer(travels.nbytes // self.ranks, torch.cuda.current_stream())


class Worker:
    row: Row

    def serve(self, verb: str, words: list[str]) -> dict[str, Any]:
        if verb == "start":
            return self._start()
        if verb == "shape":
            self.row = Row(words)
        elif verb == "open":
            self.row.open(int(words[0]), return_a=words[1] == "1")
            return {"candidates": 1 + self.row.has_native()}
        elif verb == "use":
            self._use(native=words[0] == "1")
        elif verb == "time":
            return self._time(words[0], int(words[1]), int(words[2]))
        elif verb == "close":
            torch.cuda.synchronize()
            del self.row
            dist.destroy_process_group()
            torch.cuda.empty_cache()
        else:
            raise ValueError(f"unknown request: {verb}")
        return {}

    def _start(self) -> dict[str, Any]:
        # The model has no multicast, which PyTorch takes for some all-gathers of few rows.
        os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
        self._use(native=False)
        if link.OURS:
            import te_overlap.torch

            te_overlap.torch.route_symm_mem()
        return link.describe(torch.__file__)

    def _use(self, *, native: bool) -> None:
        os.environ.pop(_NATIVE, None)
        if native:
            os.environ[_NATIVE] = "1"

    def _time(self, subject: str, count: int, idle_us: int) -> dict[str, Any]:
        row = self.row
        if subject == "call" and row.gathers:
            link.time(row.prime, 0, 0)
        counted, paced = link.calls_of_ours(), Workspace.copies
        work = {"gemm": row.gemm, "link": row.transfers, "call": row.call}[subject]
        samples = link.time(work, count, idle_us)
        if subject != "call":
            return samples
        row.check_priming()
        counts = {"counted": link.calls_of_ours() - counted, "paced": Workspace.copies - paced}
        return samples | counts | {"issued": count + 1}


WORKER = Worker()
