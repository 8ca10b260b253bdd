"""Buffers that grow with the calls, on a GPU."""

import contextlib
import ctypes

import pytest
import torch
import torch.distributed as dist
from numbers_for_tests import DEVICE, GATHER, RANK, RANKS, SCATTER, needs_gpu

pytestmark = needs_gpu
MIB, WIDTH = 1 << 20, 1024


def ones(*shape):
    return torch.ones(shape, device=DEVICE, dtype=torch.bfloat16)


def free_bytes():
    """Of the GPU, once no rank is allocating."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    dist.barrier()
    free, _ = torch.cuda.mem_get_info()
    dist.barrier()
    return free


@contextlib.contextmanager
def receive_posted_on_rank_0():
    """A stream of rank 0's waits until rank 1's work within has run, as a receive would."""
    if RANK == 0:
        word, stream = torch.zeros(1, dtype=torch.int32).pin_memory(), torch.cuda.Stream()
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        wait.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint
        assert wait(stream.cuda_stream, word.data_ptr(), 1, 0) == 0
        sent = dist.irecv(word, 1)  # Gloo's own thread writes it.
    yield
    if RANK == 1:
        torch.cuda.current_stream().synchronize()
        dist.send(torch.ones(1, dtype=torch.int32), 0)
    if RANK == 0:
        sent.wait()
    torch.cuda.synchronize()


def test_growth_waits_for_no_other_stream(own_group):
    small, large, b = ones(8, WIDTH), ones(8192, WIDTH), ones(WIDTH, WIDTH)
    # Another group loads the kernels.
    for function in (GATHER, SCATTER):
        function(large, b)
        function(small, b, own_group)
    with receive_posted_on_rank_0():
        results = [function(large, b, own_group) for function in (GATHER, SCATTER)]
    assert results[0].eq(WIDTH).all() and results[1].eq(RANKS * WIDTH).all()


@pytest.mark.parametrize("width", [1096, 77])
def test_an_all_gather_that_needs_a_new_kernel_holds_up_no_peer(own_group, width):
    a, b = ones(1024, WIDTH).half(), ones(WIDTH, width).half()
    GATHER(a.bfloat16(), ones(WIDTH, WIDTH), own_group)
    with receive_posted_on_rank_0():
        result = GATHER(a, b, own_group)
    assert result.eq(WIDTH).all()


def test_graphs_of_rising_length_take_little_more_than_the_longest(own_group):
    b, rows_per_mib = ones(WIDTH, 16), MIB // (2 * WIDTH * RANKS)
    GATHER(ones(128 * rows_per_mib, WIDTH), b)
    GATHER(ones(1, WIDTH), b, own_group)
    before = free_bytes()
    for mib in range(4, 129, 4):
        a = ones(mib * rows_per_mib, WIDTH)
        GATHER(a, b, own_group)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            GATHER(a, b, own_group)
    del a
    ranks_on_gpu = -(-RANKS // torch.cuda.device_count())
    assert (before - free_bytes()) / ranks_on_gpu < 192 * MIB


def test_growth_takes_back_what_pytorch_only_caches(own_group):
    a, b = ones(256 * MIB // (2 * WIDTH), WIDTH), ones(WIDTH, 16)
    wanted = GATHER(a, b)
    GATHER(a[:8], b, own_group)
    ranks_on_gpu = -(-RANKS // torch.cuda.device_count())
    torch.empty((free_bytes() - 128 * MIB) // ranks_on_gpu, dtype=torch.uint8, device=DEVICE)
    dist.barrier()
    # The result must not come from the cached block, which could then not be given back.
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(GATHER(a, b, own_group), wanted)
