"""Trains a model under `parallelize_module` with `overlap_linears`, and the same model without it.

    torchrun --standalone --nproc-per-node 2 train_parallelized.py

It needs no Transformer Engine. Without a GPU for each rank it runs on the CPU. It fails unless the
two have the same losses, up to rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist

# The optimizer would import this after set-up. Its default arguments would then keep the process
# group alive, and a Gloo thread that outlives the interpreter can abort the exit.
import torch.distributed.nn
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.functional import mse_loss, silu

import te_overlap.torch

HIDDEN, STEPS = 64, 10


class Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(HIDDEN, width), nn.Linear(HIDDEN, width)
        self.down = nn.Linear(width, HIDDEN)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(silu(self.gate(x)) * self.up(x))


def parallel_model(mesh: DeviceMesh) -> nn.Module:
    """Its input and output are sharded along the sequence."""
    torch.manual_seed(0)
    model = nn.Sequential(Mlp(128 * mesh.size())).to(mesh.device_type)
    plan = {
        "0": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "0.gate": ColwiseParallel(),
        "0.up": ColwiseParallel(),
        "0.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh, plan)


def train(model: nn.Module, device: str) -> torch.Tensor:
    """The loss of this rank's tokens in each step."""
    torch.manual_seed(dist.get_rank())
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=2e-3), []
    # Like a block's input it needs a gradient, whose GEMMs hide the backward all-gather.
    x = torch.randn(2, 32, HIDDEN, device=device, requires_grad=True)
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16):
            loss = mse_loss(model(x).float(), x.detach().roll(1, dims=-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    args = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        parser.error("start it with torchrun, on two ranks or more")
    # A model this small would not gain by overlap, and so would get none.
    os.environ.setdefault("TE_OVERLAP_CUTS", "finest")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    model = parallel_model(mesh)
    report = te_overlap.torch.overlap_linears(model)
    losses = train(torch.compile(model, fullgraph=True) if args.compile else model, device)
    wanted = train(parallel_model(mesh), device)

    torch.testing.assert_close(losses, wanted, rtol=1e-2, atol=0)
    dist.barrier()
    if dist.get_rank() == 0:
        print(report)
        print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}, as without te-overlap.")
        print(f"That took {te_overlap.calls()} calls on {device}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
