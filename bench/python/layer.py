"""One rank's share of a Llama layer in TE's PyTorch modules, run as Megatron runs it."""

import gc
import time
from dataclasses import dataclass
from typing import Any

import link
import peers
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding
from transformer_engine.pytorch.quantization import FP8GlobalStateManager


@dataclass
class Request:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    tokens: int
    rank: int
    ranks: int
    fp8: bool
    # Whether the collectives of torch.distributed take the link's time, or none.
    paced: bool
    # `ub_cfgs` for `initialize_ub`, or None for no overlap.
    overlap: dict[str, Any] | None


class Layer:
    def __init__(self, request: Request) -> None:
        torch.manual_seed(0)
        # Handing over to autograd's thread can double a step's CPU time in a virtual machine.
        torch.autograd.set_multithreading_enabled(False)
        self.fp8, self.recipe = request.fp8, DelayedScaling()
        self.group = peers.Group(request.rank, request.ranks, paced=request.paced)
        if request.overlap is not None:
            shape = [request.tokens, request.hidden]
            self.group.initialize_ub(shape, request.overlap, fp8=request.fp8)
        self.module = te.TransformerLayer(
            request.hidden,
            request.ffn,
            request.heads,
            num_gqa_groups=request.kv_heads,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            params_dtype=torch.bfloat16,
            fuse_qkv_params=True,
            fuse_wgrad_accumulation=True,
            tp_group=self.group.process_group,
            tp_size=request.ranks,
            set_parallel_mode=True,
            sequence_parallel=True,
            ub_tp_comm_overlap=request.overlap is not None,
        )
        for weight in self.module.parameters():
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        self.rotary = RotaryPositionEmbedding(request.hidden // request.heads)(request.tokens)
        local = (request.tokens // request.ranks, 1, request.hidden)
        self.input = torch.randn(local, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        self.gradient = torch.randn_like(self.input)

        # These load the kernels, and let the FP8 scales and the cached FP8 weights settle.
        for _ in range(3):
            self.step(is_first_microbatch=True)
        results = (self.step(is_first_microbatch=False), self.input.grad)
        if not all(result.isfinite().all() and result.any() for result in results):
            raise RuntimeError(
                "the layer's results are zero or not finite, which changes its speed"
            )

    def close(self) -> None:
        del self.module
        FP8GlobalStateManager.reset()
        # TE's objects must all go before the next are made, and autograd's graphs refer to them.
        gc.collect()
        self.group.close()

    def step(self, *, is_first_microbatch: bool) -> torch.Tensor:
        """One micro-batch, forward and backward."""
        self.input.grad = None
        with te.autocast(
            self.fp8, recipe=self.recipe, amax_reduction_group=self.group.process_group
        ):
            output = self.module(
                self.input, rotary_pos_emb=self.rotary, is_first_microbatch=is_first_microbatch
            )
        output.backward(self.gradient)
        return output.detach()

    def time(self, warm: int, count: int) -> dict[str, Any]:
        """One sample: the mean of `count` steps. Where the GPU waits for the CPU, that counts."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        calls, copies = link.calls_of_ours(), peers.paced_copies_of_stock()
        collectives = self.group.collectives
        # Only the first step finds the GPU's queue empty, and so is never held up by it.
        before = time.perf_counter()
        self.step(is_first_microbatch=False)
        cpu_seconds = time.perf_counter() - before
        for index in range(1, warm + count):
            if index == warm:
                start.record()
            self.step(is_first_microbatch=False)
        stop.record()
        stop.synchronize()
        return {
            "gpu_us": [1e3 * start.elapsed_time(stop) / count],
            "cpu_us": [1e6 * cpu_seconds],
            "counted": link.calls_of_ours() - calls,
            "paced": peers.paced_copies_of_stock() - copies,
            "collectives": self.group.collectives - collectives,
        }
