"""Trains a tensor-parallel MLP in plain PyTorch with te-overlap, and the same in one process.

    torchrun --standalone --nproc-per-node 2 train_torch_mlp.py

It needs no Transformer Engine. Without a GPU it runs on the CPU. It fails unless the two models
have the same losses and weights, up to rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist

# The optimizer would import this after set-up. Its default arguments would then keep the process
# group alive, and a Gloo thread that outlives the interpreter can abort the exit.
import torch.distributed.nn
from torch.nn.functional import gelu, mse_loss

import te_overlap
from te_overlap.torch import all_gather_matmul, matmul_reduce_scatter

# How far the two models may differ, as a fraction of the loss and of a weight's whole change.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4}


def parallel_mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """Each rank has some of the tokens, some rows of `up`, and the same columns of `down`."""
    return matmul_reduce_scatter(gelu(all_gather_matmul(x, up.T)), down.T)


def whole_mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return gelu(x @ up.T) @ down.T


def own_part(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def start(on_cpu: bool) -> torch.device:
    gpus = 0 if on_cpu else torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus > 0:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    # A model this small would not gain by overlap, and so would get none.
    os.environ.setdefault("TE_OVERLAP_CUTS", "finest")
    device, tolerance = start(args.cpu), TOLERANCES[args.dtype]
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens, hidden, ffn = 64 * ranks, 64, 128 * ranks

    torch.manual_seed(0)  # All ranks draw the same weights and data.
    up = torch.randn(ffn, hidden, device=device) / hidden**0.5
    down = torch.randn(hidden, ffn, device=device) / ffn**0.5
    whole = [torch.nn.Parameter(weight.clone()) for weight in (up, down)]
    initial = [own_part(up, 0), own_part(down, 1)]
    parts = [torch.nn.Parameter(weight.clone()) for weight in initial]
    optimizer = torch.optim.SGD(whole + parts, lr=2.0)
    model = torch.compile(parallel_mlp, fullgraph=True) if args.compile else parallel_mlp

    for step in range(args.steps):
        x = torch.randn(tokens, hidden, device=device)
        target = x.roll(1, dims=1)
        dtype = getattr(torch, args.dtype)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = mse_loss(model(own_part(x, 0), *parts).float(), own_part(target, 0)) / ranks
            whole_loss = mse_loss(whole_mlp(x, *whole).float(), target)
        optimizer.zero_grad()
        (loss + whole_loss).backward()
        optimizer.step()

        loss = loss.detach()
        dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step:2}: loss {loss:.4f}, and in one process {whole_loss:.4f}")
        torch.testing.assert_close(loss, whole_loss, rtol=tolerance, atol=0)

    for dim, name in enumerate(("up", "down")):
        wanted = own_part(whole[dim], dim)
        error = (parts[dim] - wanted).norm() / (wanted - initial[dim]).norm()
        if not error <= tolerance:
            raise SystemExit(f"rank {rank}: the change of `{name}` is off by {error:.1%}")
    dist.barrier()
    if rank == 0:
        print(f"It matches one process, after {te_overlap.calls()} calls on {device.type}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
