"""Measure the CPU time that the Python layer adds to each kind of overlapped call.

    te-overlap run -- torchrun --nproc_per_node=2 tests/gpu/layer_overhead.py

The layer's real wrappers run on a real module, tensors and buffer, with TE's functions under them
replaced by ones that return at once. The time of those alone is subtracted.
"""

import itertools
import os
import statistics
import timeit
from types import SimpleNamespace

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.module import base

# The library's copy of the layer, which the import of TE has installed.
from _te_overlap._layer import block_fp8, buffers, modules  # isort: skip

TOKENS, HIDDEN = 1024, 512
CALLS, REPEATS = 1000, 21


def returns_at_once(*_, **__):
    return None


class Idle:
    """In the place of TE's buffer class."""

    copy_into_buffer = get_buffer = returns_at_once


def calls_through(forward, fill, preprocess, buffer, lengths, is_fp8):
    """What TE's modules call of the layer, for each kind of overlapped operation."""
    ranks = dist.get_world_size()
    flags = dict.fromkeys(("ub_overlap_ag", "ub_bulk_dgrad", "ub_bulk_wgrad"), True)
    parallel = {"tp_group": dist.group.WORLD, "tp_size": ranks, "sequence_parallel": True}
    column = te.LayerNormLinear(
        HIDDEN, HIDDEN, parallel_mode="column", ub_name="fc1", **flags, **parallel
    )
    row = te.Linear(
        HIDDEN * ranks, HIDDEN, parallel_mode="row", ub_name="fc2", ub_overlap_rs=True, **parallel
    )
    context = SimpleNamespace(
        ub_bulk_wgrad=True, ub_name="fc1", fp8=is_fp8, activation_dtype=torch.bfloat16, **parallel
    )

    def tensors(rows):
        options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
        return itertools.cycle([torch.empty(count, 1, HIDDEN, **options) for count in rows])

    shards, wholes = tensors(length // ranks for length in lengths), tensors(lengths)
    shapes = itertools.cycle([[length, 1, HIDDEN] for length in lengths])

    def gather(shard):
        fill(buffer, shard, None, None)
        buffer.copy_into_buffer(shard, local_chunk=True)
        buffer.get_buffer(shape=next(shapes))

    def all_gather_and_gemm():
        forward[te.LayerNormLinear](column, shard := next(shards))
        gather(shard)

    def bulk_reduce_scatter():
        preprocess(context, next(wholes), False, None)
        shape = next(shapes)
        for _ in range(3):
            buffer.get_buffer(local_chunk=False, shape=shape)

    return {
        "all-gather + GEMM": all_gather_and_gemm,
        "GEMM + reduce-scatter": lambda: forward[te.Linear](row, next(wholes)),
        "bulk all-gather": lambda: gather(next(shards)),
        "bulk reduce-scatter": bulk_reduce_scatter,
    }


def added_microseconds(call, bare_call):
    """The two take turns, so that a busy moment of the machine falls on both."""
    turns = (
        timeit.timeit(call, number=CALLS) - timeit.timeit(bare_call, number=CALLS)
        for _ in range(REPEATS)
    )
    return statistics.median(turns) / CALLS * 1e6


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    modes = list(te.UserBufferQuantizationMode)
    te.initialize_ub([TOKENS, HIDDEN], dist.get_world_size(), quantization_modes=modes)

    classes = (te.Linear, te.LayerNormLinear)
    for module_class in classes:
        module_class.forward = returns_at_once
        modules._wrap_forward(module_class)
    buffers.rebind("fill_userbuffers_buffer_for_all_gather", returns_at_once)
    block_fp8.install()
    buffer = object.__new__(buffers._with_capacity(Idle))
    layer = (
        {module_class: module_class.forward for module_class in classes},
        base.fill_userbuffers_buffer_for_all_gather,
        modules._wrap_start_of_backward(returns_at_once),
        buffer,
    )
    bare = (dict.fromkeys(classes, returns_at_once), returns_at_once, returns_at_once, Idle())

    for is_fp8, lengths in itertools.product((False, True), ([TOKENS], [512, TOKENS])):
        with_layer, without = (calls_through(*parts, lengths, is_fp8) for parts in (layer, bare))
        with te.autocast(enabled=is_fp8, recipe=Float8CurrentScaling()):
            added = {}
            for kind in with_layer:
                # A ring has a tensor for each slot, and those change shape too.
                is_ring = kind == "all-gather + GEMM"
                ring_or_bulk = ("fc1_fprop", False) if is_ring else ("fc1_wgrad", is_fp8)
                buffer.shape = base.get_ub(*ring_or_bulk).shape
                added[kind] = added_microseconds(with_layer[kind], without[kind])
        if dist.get_rank() == 0:
            case = f"{'FP8' if is_fp8 else 'bf16'}, {'new' if lengths[1:] else 'same'} length"
            print(f"{case}: " + ", ".join(f"{kind} {us:.2f} us" for kind, us in added.items()))
    dist.barrier()


if __name__ == "__main__":
    main()
