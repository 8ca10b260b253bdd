"""One of two ranks on the CPU, of which rank 1 is late for `down`. It prints the report last."""

import gc
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after set-up, it keeps Gloo's threads running into the exit.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import te_overlap
from te_overlap.torch import overlap_linears

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", rank=rank, world_size=2, store=dist.FileStore(f"{sys.argv[1]}/id"))
model = nn.ModuleDict({"up": nn.Linear(32, 64), "down": nn.Linear(64, 32)})
plan = {
    "up": ColwiseParallel(input_layouts=Shard(0)),
    "down": RowwiseParallel(output_layouts=Shard(0)),
}
overlap_linears(parallelize_module(model, init_device_mesh("cpu", (2,)), plan))
for _ in range(10):
    hidden = model.up(torch.ones(4, 32))
    time.sleep(0.15 * rank)
    model.down(hidden)
dist.barrier()
del model, hidden
dist.destroy_process_group()
gc.collect()
print(te_overlap.report("json"))
