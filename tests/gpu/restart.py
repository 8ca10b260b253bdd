"""TE's layers under nvidia-resiliency-ext, set up as Megatron's --inprocess-restart does.

    UB_SKIPMC=1 te-overlap run -- torchrun --nproc-per-node 2 restart.py

In each of the first starts one rank raises while its peers wait for it in a reduce-scatter. All
must start again in the same processes, and be exact. The ranks may share a GPU.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from nvidia_resiliency_ext import inprocess

TOKENS, HIDDEN = 512, 256
FAILURES = 2
SECOND = timedelta(seconds=1)
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def raise_as_inside_a_layer():
    """The traceback keeps this frame, and so the object that the peers are waiting on."""
    held = te.module.base.get_ub("proj_fprop", False)
    raise RuntimeError(f"planted while holding a {type(held).__name__}")


def train(store, exact_steps, call_wrapper: inprocess.CallWrapper = None):
    start = call_wrapper.iteration
    store = dist.PrefixStore(str(start), store)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS)
    te.module.base.initialize_ub([TOKENS, HIDDEN], RANKS, bootstrap_backend="gloo")
    layer = te.Linear(
        HIDDEN,
        HIDDEN,
        bias=False,
        params_dtype=torch.bfloat16,
        parallel_mode="row",
        sequence_parallel=True,
        tp_group=dist.group.WORLD,
        tp_size=RANKS,
        ub_overlap_rs=True,
        ub_name="proj",
    )
    torch.nn.init.ones_(layer.weight)
    for step in range(1, 4):
        if step == 3 and start < FAILURES and start % RANKS == RANK:
            raise_as_inside_a_layer()
        value = 4 * start + step
        shard = torch.full((TOKENS, HIDDEN // RANKS), value, dtype=torch.bfloat16, device="cuda")
        with torch.no_grad():
            result = layer(shard).cpu()
        # Megatron too raises on a NaN.
        if result.isnan().any():
            raise RuntimeError("the result is NaN")
        exact_steps.append(bool((result == value * HIDDEN).all()))
        dist.barrier()
    return start


def main():
    # The wrapper would take the variable for the number of a GPU, and ranks may share one.
    torch.cuda.set_device(int(os.environ.pop("LOCAL_RANK")) % torch.cuda.device_count())
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(host, port + 1, RANKS, is_master=RANK == 0)
    wrapper = inprocess.Wrapper(
        store_kwargs={"port": port + 2},
        initialize=inprocess.initialize.RetryController(max_iterations=FAILURES + 1),
        abort=inprocess.Compose(
            inprocess.abort.AbortTransformerEngine(), inprocess.abort.AbortTorchDistributed()
        ),
        health_check=inprocess.health_check.CudaHealthCheck(timeout=10 * SECOND),
        monitor_thread_interval=SECOND / 10,
        last_call_wait=SECOND / 10,
    )
    exact_steps = []
    restarts = wrapper(train)(store, exact_steps)
    assert (restarts, exact_steps) == (FAILURES, [True] * (2 * FAILURES + 3)), exact_steps
    print(f"rank {RANK}: exact before and after {restarts} restarts")


if __name__ == "__main__":
    main()
