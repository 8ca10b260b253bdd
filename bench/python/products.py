"""Single calls from PyTorch: the functions of `te_overlap.torch`, and async-TP's fused ops.

The fused ops go to te-overlap if that is preloaded.
"""

import ctypes
import math
import os
from collections.abc import Callable
from typing import Any

import native
import peers
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from symmetric_memory import Workspace

if native.OURS:
    import te_overlap.torch

    te_overlap.torch.route_symm_mem()

# The model has no multicast, which PyTorch takes for some all-gathers of few rows.
os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
_ONE_KERNEL = "TORCH_SYMM_MEM_ENABLE_NATIVE_ASYNC_TP"
_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
# The deviation of `native.noise` in FP8.
_FP8_DEVIATION = 64
# A run with changing lengths is this many calls. They shrink to about half the row's tokens.
_LENGTHS = 8

Collective = Callable[[torch.Tensor], torch.Tensor]


def _all_gather(part: torch.Tensor) -> torch.Tensor:
    whole = part.new_empty(len(part) * dist.get_world_size(), part.shape[1])
    dist.all_gather_into_tensor(whole, part)
    return whole


def _reduce_scatter(whole: torch.Tensor) -> torch.Tensor:
    part = whole.new_empty(len(whole) // dist.get_world_size(), whole.shape[1])
    dist.reduce_scatter_tensor(part, whole)
    return part


def _all_reduce(whole: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(whole)
    return whole


class _Communicate(torch.autograd.Function):  # type: ignore[misc]
    """One collective, with another as its backward pass, as in Megatron's `mappings.py`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: Collective, backward: Collective) -> Any:
        ctx.collective = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.collective(gradient), None, None


class Product:
    """One rank's operands, from the words of a `shape` request, and the ways to multiply them."""

    outside_bytes = 0

    def __init__(self, words: list[str]) -> None:
        self._suite, self._op, ranks, dtype, *sizes, layout, self._work = words
        tokens, m, k = map(int, sizes)
        self._ranks, self._fp8 = int(ranks), dtype == "fp8"
        self._dtype = torch.bfloat16 if self._fp8 else _TYPES[dtype]
        self._a = native.noise((tokens, k), _TYPES[dtype])
        self._b = native.noise((m, k), _TYPES[dtype]).T
        if layout != "TN" and not self._fp8:
            self._b = self._b.contiguous()
        self._scale = torch.full((), 1 / _FP8_DEVIATION, device="cuda")
        self._gradient = native.noise((tokens, m), self._dtype)
        self._b.requires_grad_(self._work == "backward")
        step = math.ceil(tokens / (2 * _LENGTHS * self._ranks)) * self._ranks
        lengths = range(tokens, 0, -step)[: _LENGTHS if self._work == "changing-lengths" else 1]
        # For each length, with the longest last: all rows of `a`, and this rank's operand.
        self._inputs = [
            (self._rows(length), self._rows(length // self._ranks if self._op == "AG" else length))
            for length in reversed(lengths)
        ]
        self._result: Any = None

    def _rows(self, count: int) -> torch.Tensor:
        return self._a[:count].requires_grad_(self._work == "backward")

    def open(self, rank: int) -> int:
        """Makes the group and the first call. Returns how many kinds of `call` there are."""
        peers.join(rank, self._ranks)
        self._group = dist.group.WORLD.group_name
        Workspace(rank, self._ranks)
        self.run("call", 0)
        # No copy from a peer lands. So this fills whatever would get their rows: te-overlap's
        # buffer, and the blocks that the allocator will give to each call.
        self._result = None
        if native.OURS:
            native.attempt(
                "bench_fill_mirror_buffer", ctypes.c_bool(self._fp8 and self._op == "AG")
            )
        for segment in torch.cuda.memory_snapshot():
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    native.fill(block["address"], block["size"], self._a.dtype)
        return 1 + self._has_one_kernel()

    def close(self) -> None:
        peers.leave()

    def _has_one_kernel(self) -> bool:
        """Whether PyTorch offers its kernel that waits for its input."""
        if native.OURS or self._op != "AG" or self._a.dtype != torch.bfloat16:
            return False
        os.environ[_ONE_KERNEL] = "1"
        offers = symm_mem._should_use_fused_all_gather_matmul_native
        return bool(offers(self._inputs[0][1], [self._b], 0, self._group))

    def run(self, way: str, index: int) -> None:
        for whole, a in self._inputs:
            self._result = (
                None  # First, so that every call gets the same blocks from the allocator.
            )
            if way == "link":
                self._transfer(len(whole))
                continue
            if way == "gemm":
                a, result = whole, self._multiply(whole)
            elif way == "serial":
                result = self._serial(a)
            else:
                result = self._function(a) if self._suite == "torch" else self._fused(a, index)
            if self._work == "backward":
                a.grad = self._b.grad = None
                result.backward(self._gradient[: len(result)])
            self._result = result

    def check(self, way: str) -> None:
        """Every slot of an all-gather's result must look like a product of noise."""
        if way == "call" and self._op == "AG" and self._work in ("forward", "returns-a"):
            last_rows = self._result.unflatten(0, (self._ranks, -1))[:, -1].float()
            sizes = last_rows.square().mean(1) / len(self._b)
            if not ((sizes > 1e-3) & (sizes < 1e3)).all():
                raise RuntimeError(f"the peers' rows are not noise: mean squares of {sizes}")

    def _transfer(self, tokens: int) -> None:
        travels = self._a if self._op == "AG" else self._gradient
        # An all-reduce is two collectives, and the backward pass of the others is a second.
        collectives = 2 if self._op == "AR" or self._work == "backward" else 1
        for _ in range(collectives * (self._ranks - 1)):
            native.transfer(travels[: tokens // self._ranks].nbytes)

    def _multiply(self, a: torch.Tensor) -> torch.Tensor:
        if self._fp8:
            return torch._scaled_mm(a, self._b, self._scale, self._scale, out_dtype=self._dtype)
        return a @ self._b

    def _serial(self, a: torch.Tensor) -> Any:
        def communicate(tensor: torch.Tensor, forward: Collective, backward: Collective) -> Any:
            if self._work == "backward":
                return _Communicate.apply(tensor, forward, backward)
            return forward(tensor)

        if self._op == "AG":
            return self._multiply(communicate(a, _all_gather, _reduce_scatter))
        if self._op == "RS":
            return communicate(self._multiply(a), _reduce_scatter, _all_gather)
        return communicate(self._multiply(a), _all_reduce, lambda gradient: gradient)

    def _function(self, a: torch.Tensor) -> torch.Tensor:
        function = {
            "AG": te_overlap.torch.all_gather_matmul,
            "RS": te_overlap.torch.matmul_reduce_scatter,
            "AR": te_overlap.torch.matmul_all_reduce,
        }[self._op]
        scale = self._scale if self._fp8 else None
        return function(a, self._b, a_scale=scale, b_scale=scale)

    def _fused(self, a: torch.Tensor, index: int) -> Any:
        os.environ.pop(_ONE_KERNEL, None)
        if index == 1:
            os.environ[_ONE_KERNEL] = "1"
        ops, b, scale, group = torch.ops.symm_mem, self._b, self._scale, self._group
        if self._op == "RS" and self._fp8:
            place = 0, 0, group, list(self._gradient.shape)
            return ops.fused_scaled_matmul_reduce_scatter(
                a, b, scale, scale, "sum", *place, out_dtype=self._dtype
            )
        if self._op == "RS":
            return ops.fused_matmul_reduce_scatter(a, b, "sum", 0, group)
        if self._fp8:
            options = [None], [None], [self._dtype], [False]
            return ops.fused_all_gather_scaled_matmul(a, [b], scale, [scale], 0, group, *options)[
                1
            ][0]
        returns_a = self._work == "returns-a"
        return ops.fused_all_gather_matmul(a, [b], 0, group, return_A=returns_a)[1][0]
