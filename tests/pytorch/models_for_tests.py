"""Small models under `parallelize_module`, and their comparison with PyTorch's own run."""

import functools

import torch
from numbers_for_tests import DEVICE, ON_GPU, RANK, RANKS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import scaled_dot_product_attention, silu

from te_overlap.torch import overlap_linears

HIDDEN, HEAD = 32, 8
LINEARS_IN_A_BLOCK = 7
# The collectives of a block's forward and backward passes. A column-parallel backward pass has two.
CALLS_WITH_SEQUENCE_PARALLELISM, CALLS_WITHOUT = (4, 6), (2, 4)
SHARDED = {"input_layouts": Shard(1)}
REPLICATED = {"output_layouts": Replicate()}
# Arguments for `mlp`, after the first.
PLANS = {
    "parent gathers": (),
    "own gather": (SHARDED, None, False),
    "no gather": (None, REPLICATED, False),
}


@functools.cache
def meshes():
    """From four ranks up, FSDP has two of them."""
    names, copies = ("dp", "tp"), 2 if RANKS % 4 == 0 else 1
    backends = dict.fromkeys(names, "nccl") if ON_GPU else None
    shape = copies, RANKS // copies
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=names, backend_override=backends)


@functools.cache
def mesh():
    return meshes()["tp"]


class Attention(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.wk, self.wv = (nn.Linear(HIDDEN, RANKS * HEAD, bias) for _ in range(2))
        self.wq = nn.Linear(HIDDEN, 2 * RANKS * HEAD, bias)
        self.wo = nn.Linear(2 * RANKS * HEAD, HIDDEN, bias)

    def forward(self, x):
        batch, length, _ = x.shape
        k, q, v = self.wk(x), self.wq(x), self.wv(x)
        q, k, v = (it.view(batch, length, -1, HEAD).transpose(1, 2) for it in (q, k, v))
        heads = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(heads.transpose(1, 2).reshape(batch, length, -1))


class Mlp(nn.Module):
    def __init__(self, bias=False, width=24 * RANKS):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(HIDDEN, width, bias) for _ in range(2))
        self.w2 = nn.Linear(width, HIDDEN, bias)

    def forward(self, x):
        return self.w2(silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    """Llama's."""

    def __init__(self, bias):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.attention, self.mlp = Attention(bias), Mlp(bias)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def gather(**options):
    return PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate(), **options)


def block(sequence_parallel=True, bias=False):
    columns = "attention.wq", "attention.wk", "attention.wv", "mlp.w1", "mlp.w3"
    output = Shard(1) if sequence_parallel else Replicate()
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel(output_layouts=output) for name in ("attention.wo", "mlp.w2")}
    if sequence_parallel:
        plan |= {name: SequenceParallel() for name in ("attention_norm", "mlp_norm")}
        plan |= {name: gather() for name in ("attention", "mlp")}
    return parallelize_module(Block(bias).to(DEVICE), mesh(), plan)


def mlp(module=None, column=None, row=None, parent=None):
    """With sequence parallelism, unless the styles' options say otherwise."""
    module = (module or Mlp()).to(DEVICE)
    plan = {name: ColwiseParallel(**column or {}) for name in ("w1", "w3")}
    plan["w2"] = RowwiseParallel(**{"output_layouts": Shard(1)} | (row or {}))
    if parent is not False:
        parallelize_module(module, mesh(), parent or gather())
    return parallelize_module(module, mesh(), plan)


def twins(make):
    """Two models with the same parameters."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    return models


def served_twins(make, taken=3):
    model, reference = twins(make)
    report = overlap_linears(model)
    assert len(report.taken) == taken, report
    return model, reference


def tokens(*leading, is_sharded=True, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1 + RANK * is_sharded)
    return torch.randn(*leading, HIDDEN, generator=generator).to(DEVICE, dtype)


def assert_alike(result, wanted, tolerance=1e-4):
    assert (result is None) == (wanted is None)
    assert isinstance(result, DTensor) == isinstance(wanted, DTensor)
    if isinstance(wanted, DTensor):
        assert (result.placements, result.shape) == (wanted.placements, wanted.shape)
        result, wanted = result.to_local(), wanted.to_local()
    if wanted is not None:
        bound = tolerance * max(1.0, wanted.abs().max().item())
        torch.testing.assert_close(result + 0, wanted + 0, rtol=0, atol=bound)


def step(model, x):
    """The output, and the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = model(x)
    (y.to_local() if isinstance(y, DTensor) else y).float().sin().sum().backward()
    return [y, x.grad, *(it.grad for it in model.parameters())]


def assert_same_step(model, reference, x, tolerance=1e-4):
    for result, wanted in zip(step(model, x), step(reference, x), strict=True):
        assert_alike(result, wanted, tolerance)
