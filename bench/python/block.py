"""One rank's share of a Llama block under `parallelize_module`, sharded as TorchTitan shards it.

A step is forward and back. With te-overlap preloaded the block has `overlap_linears`.

| way | with te-overlap | without |
|---|---|---|
| `serial 0` | | eager |
| `call 0` | eager | compiled with async-TP |
| `call 1` | compiled | the same, and Inductor also moves collectives beside other kernels |
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import native
import peers
import symmetric_memory
import torch
import torch._inductor.config
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import scaled_dot_product_attention, silu

if native.OURS:
    import te_overlap.torch

    peers.Group.copies_outputs = True
else:
    symmetric_memory.serve_compiled_code()

# All contenders must get the same kernels, so Inductor may not choose them by timing.
torch._inductor.config.triton.autotune_pointwise = False
torch._inductor.config.compile_threads = 1
# A modelled collective's result is the noise that all of them share. PyTorch's allocator still
# reuses all other memory.
torch._inductor.config.allow_buffer_reuse = False


@dataclass
class Request:
    # `hidden`, `ffn`, `heads` and `kv_heads`.
    model: dict[str, int]
    # Those of all sequences together.
    tokens: int
    batch: int
    rank: int
    ranks: int


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """RoPE. `angles` has the cosines and the sines."""
    first, second = heads.chunk(2, -1)
    return heads * angles[0] + torch.cat([-second, first], -1) * angles[1]


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head = hidden // heads
        self.wq, self.wo = (nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(hidden, kv_heads * self.head, bias=False) for _ in range(2))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = self.wq(x), self.wk(x), self.wv(x)
        q, k, v = (it.view(batch, length, -1, self.head) for it in (q, k, v))
        q, k, v = (it.transpose(1, 2) for it in (_rotated(q, angles), _rotated(k, angles), v))
        heads = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(heads.transpose(1, 2).reshape(batch, length, -1))


class _Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int, ffn: int) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(hidden, ffn, bias=False) for _ in range(2))
        self.w2 = nn.Linear(ffn, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(silu(self.w1(x)) * self.w3(x))


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int, ffn: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.attention, self.mlp = _Attention(hidden, heads, kv_heads), _Mlp(hidden, ffn)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.mlp(self.mlp_norm(x))


def _sharded_block(sizes: dict[str, int]) -> nn.Module:
    with torch.device("meta"):
        block = _Block(**sizes).bfloat16()
    columns = "attention.wq", "attention.wk", "attention.wv", "mlp.w1", "mlp.w3"
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel(output_layouts=Shard(1)) for name in ("attention.wo", "mlp.w2")}
    plan |= {name: SequenceParallel() for name in ("attention_norm", "mlp_norm")}
    plan["attention"] = PrepareModuleInput(
        input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)
    )
    plan["mlp"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    parallelize_module(block, DeviceMesh.from_group(dist.group.WORLD, "cuda"), plan)
    for parameter in block.to_empty(device="cuda").parameters():
        local = parameter.detach().to_local()
        local.normal_(std=parameter.shape[1] ** -0.5) if local.dim() == 2 else local.fill_(1)
    return block


class Layer:
    outside_bytes = 0

    def __init__(self, request: Request) -> None:
        self._ranks, hidden = request.ranks, request.model["hidden"]
        peers.join(request.rank, request.ranks)
        torch.manual_seed(0)
        self._block = _sharded_block(request.model)
        length, head = request.tokens // request.batch, hidden // request.model["heads"]
        local = request.batch, length // request.ranks, hidden
        self._input = native.noise(local, torch.bfloat16).requires_grad_()
        self._gradient = torch.randn_like(self._input)
        angles = 7 * torch.rand(length, 1, head, device="cuda")
        self._angles = torch.stack([angles.cos(), angles.sin()]).bfloat16()
        self._compiled = torch.compile(self._block, fullgraph=True, dynamic=False)
        if native.OURS:
            te_overlap.torch.overlap_linears(self._block)
            self._step(self._block)
            # No copy from a peer lands. The last pass has had both of the linears' buffers.
            native.attempt("bench_fill_mirror_buffer", ctypes.c_bool(False))
        else:
            symmetric_memory.Workspace(request.rank, request.ranks)

    def close(self) -> None:
        torch.compiler.reset()
        peers.leave()

    def run(self, way: str, index: int) -> None:
        """A worker may have only one compiled way."""
        if way == "link":
            for _ in range(self._ranks - 1):
                native.transfer(self._input.nbytes)
        elif way == "serial" or (native.OURS and index == 0):
            self._step(self._block)
        else:
            config = torch._inductor.config
            if not (native.OURS or config._micro_pipeline_tp):
                config._micro_pipeline_tp = True
                config.reorder_for_compute_comm_overlap = index == 1
                config.reorder_for_compute_comm_overlap_passes = ["sink_waits", "raise_comms"]
            self._step(self._compiled)

    def _step(self, block: Callable[..., Tensor]) -> None:
        self._input.grad = None
        self._block.zero_grad()
        output = block(self._input, self._angles)
        output.backward(self._gradient)
        self._output = output.detach()

    def check(self, way: str) -> None:
        if way == "link":
            return
        gradients = [it.grad.to_local() for it in self._block.parameters()]
        for result in (self._output, self._input.grad, *gradients):
            if not 1e-3 < result.float().square().mean() < 1e9:
                raise RuntimeError("the results are near zero or huge, which changes their speed")
