"""`TE_OVERLAP_CHECK` reports no right result, and changes none. Other suites plant wrong ones."""

import ctypes
import datetime
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models_for_tests import HIDDEN, REPLICATED, SHARDED, step, tokens, twins
from numbers_for_tests import DEVICE, E4M3, E5M2, ON_GPU, RANK, each_function, needs_gpu, scale
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import te_overlap
from te_overlap.torch import overlap_linears

# On a GPU the sizes are those at which the fused GEMM and cuBLASLt round differently.
ROWS, K, M = (1024, 8192, 512) if ON_GPU else (32, 256, 32)


def checked_calls():
    return json.loads(te_overlap.report("json"))["checked"]


@pytest.fixture(scope="module")
def groups():
    """A process group whose every call is checked, and another."""
    if not ON_GPU:
        stand_in = Path(os.environ["TE_OVERLAP_LIBRARY"]).with_name("libte_overlap_host_nccl.so")
        if torch.version.cuda or not stand_in.exists():
            pytest.skip("on the CPU it needs the stand-in for NCCL, and a PyTorch with no NCCL")
        ctypes.CDLL(str(stand_in), ctypes.RTLD_GLOBAL)
    made = [dist.new_group(timeout=datetime.timedelta(minutes=2)) for _ in range(2)]
    yield made
    dist.barrier()
    for group in made:
        dist.destroy_process_group(group)


@pytest.fixture
def with_and_without(groups, monkeypatch):
    """A function that runs `work` on both groups. The bits must be equal, and all calls checked."""

    def run(work):
        monkeypatch.setenv("TE_OVERLAP_GEMM", "fused")
        results = []
        for group, period in zip(groups, (1, 0), strict=True):
            monkeypatch.setenv("TE_OVERLAP_CHECK", str(period))
            calls, checked = te_overlap.calls(), checked_calls()
            results.append([it.detach().cpu() for it in work(group)])
            calls, checked = te_overlap.calls() - calls, checked_calls() - checked
            assert calls > 0 and checked == period * calls
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
        return results[0]

    return run


def operands(kind):
    generator = torch.Generator().manual_seed(RANK)
    a, b = (torch.randn(rows, K, generator=generator) for rows in (ROWS, M))
    if kind in ("of one sign", "cancelling"):
        a, b = a.abs(), b.abs()
    if kind == "cancelling":
        a[:, K // 2 :], b[:, K // 2 :] = -a[:, : K // 2].flip(1), b[:, : K // 2].flip(1)
    if kind == "with outliers":
        a[:, [3, K - 5]] *= 100
        b[:, [3, K - 5]] *= 50
    if kind == "with NaN":
        a[1, 2], b[3, 4] = float("nan"), float("inf")
    return a.to(DEVICE), b.to(DEVICE)


KINDS = "normal", "of one sign", "cancelling", "with outliers", "with NaN"


@each_function
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_wide_types(function, dtype, with_and_without):
    def work(group):
        for kind in KINDS:
            a, b = (it.to(dtype) for it in operands(kind))
            yield function(a, b.T, group)
        yield function(a, b.T, group, bias=torch.ones_like(b[:, 0]))

    with_and_without(work)


@each_function
def test_a_loss_scale_from_subnormal_results_to_overflow(function, with_and_without):
    a, b = operands("normal")
    # In the fourth, some results lie on either side of fp16's largest.
    scales = 1e-7, 1e-4, 1.0, 2e4 / K**0.5, 1e4

    def work(group):
        return [function((a * it).half(), b.half().T, group) for it in scales]

    finite = [it.isfinite().float().mean().item() for it in with_and_without(work)]
    assert finite[0] == 1 and 0 < finite[-1] < 0.5


@each_function
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("fast", [False, True])
def test_fp8(function, by_row, fast, with_and_without):
    def work(group):
        for kind in KINDS:
            a, b = operands(kind)
            a_scale, b_scale = scale(1e-9), scale(3)
            if by_row:
                a_scale, b_scale = a[:, :1].abs() + 0.1, b[:, 0].abs().view(1, M) + 0.1
            a, b = a.to(E5M2 if kind == "with outliers" else E4M3), b.to(E4M3)
            yield function(a, b.T, group, a_scale=a_scale, b_scale=b_scale, use_fast_accum=fast)

    with_and_without(work)


@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.filterwarnings("ignore:te-overlap")
def test_linears(sequence_parallel, has_hook, with_and_without):
    def work(group):
        def make():
            model = nn.Sequential(*(nn.Linear(HIDDEN, HIDDEN, device=DEVICE) for _ in range(2)))
            column = ColwiseParallel(**SHARDED if sequence_parallel else {})
            row = RowwiseParallel(
                **{"output_layouts": Shard(1)} if sequence_parallel else REPLICATED
            )
            # DTensor takes meshes of the same ranks and names for one.
            mesh = DeviceMesh.from_group(group, DEVICE.type, mesh_dim_names=(group.group_name,))
            return parallelize_module(model, mesh, {"0": column, "1": row})

        model, _ = twins(make)
        assert len(overlap_linears(model).taken) == 2
        if has_hook and RANK == 0:
            model[0].register_forward_pre_hook(lambda *_: None)
            model[1].register_forward_hook(lambda *_: None, prepend=True)
        results = step(model, tokens(2, 4, is_sharded=sequence_parallel))
        return [getattr(it, "_local_tensor", it) + 0 for it in results]

    with_and_without(work)


@needs_gpu
@each_function
def test_a_captured_call_is_checked_in_each_replay(function, with_and_without):
    a, b = (it.bfloat16() for it in operands("normal"))

    def work(group):
        rows, graph = a.clone(), torch.cuda.CUDAGraph()
        function(rows, b.T, group)
        with torch.cuda.graph(graph):
            result = function(rows, b.T, group)
        for _ in range(2):
            rows *= 2
            graph.replay()
        return [result]

    with_and_without(work)
