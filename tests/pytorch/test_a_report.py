"""`te_overlap.report()`. These come first, as its text shows only so many layers."""

import json
import os
import re
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models_for_tests import Mlp, mlp, step, tokens
from numbers_for_tests import (
    DEVICE,
    GATHER,
    RANK,
    RANKS,
    REDUCE,
    SCATTER,
    Problem,
    expect_report,
    needs_gpu,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import te_overlap
from te_overlap.torch import _small, overlap_linears

AG, RS = "all-gather + GEMM", "GEMM + reduce-scatter"
# What a step of `mlp` overlaps. w3 shares the collectives of w1.
OF_MLP = {"w1": (AG, "bulk all-gather", "bulk reduce-scatter"), "w2": (RS, AG)}


def counts():
    """By the layer, and the operation or the reason."""
    found = Counter()
    for layer in json.loads(te_overlap.report("json"))["layers"]:
        for it in layer["overlapped"] + layer["not_overlapped"]:
            key = layer["name"], it.get("operation") or it["reason"]
            found[key] += it["calls"]
            found[(*key, "uncounted")] += it.get("has_uncounted_calls", 0)
    return found


@pytest.fixture
def small_group(request):
    """A group whose calls are too small, while those of the default group overlap."""
    Problem(GATHER).check()
    return request.getfixturevalue("costed_group")


@pytest.fixture
def news():
    """A function that gives the counts of this test."""
    torch.compiler.reset()
    before = counts()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "te-overlap")
        yield lambda: dict(counts() - before)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_blocks_count_together_and_share_their_compiled_code(is_compiled, news, calls):
    model = nn.ModuleDict({"blocks": nn.Sequential(mlp(), mlp(), mlp())})
    overlap_linears(model)
    for block in model.blocks if is_compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for block in model.blocks:
            step(block, tokens(2, 4))
    assert news() == {(f"blocks.*.{name}", it): 3 for name in OF_MLP for it in OF_MLP[name]}
    assert calls() == 15


def test_a_call_that_is_handed_back_is_counted_with_its_reason(news):
    model = nn.ModuleDict({"wide": mlp(Mlp().double()), "unsharded": nn.Linear(2, 2)})
    overlap_linears(model)
    for _ in range(2):
        step(model.wide, tokens(2, 4, dtype=torch.float64))
    found, reason = news(), "the input is not bf16, fp16 or fp32"
    assert found.pop(("the input of wide.w1", reason)) == 2
    assert found == {(f"wide.{name}", reason): 2 for name in ("w1", "w2", "w3")}
    assert re.search(f"wide.w2\n +2  NOT overlapped: {reason}", te_overlap.report())


def test_calls_that_pass_no_counter_are_marked(news):
    class Odd(nn.Linear):
        def forward(self, x):
            return x

    model = nn.ModuleDict({"traced": mlp(Mlp().double()), "odd": Odd(2, 2)})
    overlap_linears(model)
    step(torch.compile(model.traced, backend="eager"), tokens(2, 4, dtype=torch.float64))
    assert ("traced.w2", "the input is not bf16, fp16 or fp32", "uncounted") in news()
    assert "odd\n      some  NOT overlapped: Odd has a forward of its own" in te_overlap.report()


def test_a_watched_linears_collectives_do_not_pass_for_overlap(news):
    model = nn.ModuleDict({"watched": mlp()})
    overlap_linears(model)
    model.watched.w1.register_forward_hook(lambda *_: None)
    step(model.watched, tokens(2, 4))
    found = {what[:20]: calls for (name, what), calls in news().items() if name == "watched.w1"}
    assert found == {"a hook must see what": 1, "the collective ran b": 3}


def test_the_functions_go_by_their_weight_whether_small_or_not(small_group, news):
    for function in (GATHER, SCATTER, REDUCE):
        problem = Problem(function, k=24, m=40)
        problem.run(problem.a(), problem.b())
        problem.run(problem.a(), problem.b(), small_group)
    wanted = {AG: 1, RS: 1, "GEMM + all-reduce": 1, _small.REASON: 3}
    assert news() == {("weight 24 x 40", what): calls for what, calls in wanted.items()}


def test_a_linears_small_passes_are_counted(small_group, news):
    linear, mesh = (
        nn.Linear(32, 32, device=DEVICE),
        DeviceMesh.from_group(small_group, DEVICE.type),
    )
    parallelize_module(linear, mesh, ColwiseParallel(input_layouts=Shard(1)))
    overlap_linears(nn.ModuleDict({"small": linear}))
    step(linear, tokens(1, 2))
    assert news() == {("small", _small.REASON): 2}


def test_one_rank_can_ask_after_a_failure(own_group, news):
    Problem(GATHER, k=8, m=8).check(own_group)
    problem = Problem(GATHER, (8 * RANKS * (1 + (RANK == 0)),), k=16, m=8)
    expect_report("different call", lambda: problem.run(problem.a(), problem.b(), own_group))
    if RANK == 1:
        assert news()["weight 8 x 8", AG] == 1


@needs_gpu
def test_a_graph_counts_in_each_replay_whether_it_overlaps_or_not(small_group, news):
    problem, graph = Problem(REDUCE, k=56, m=40), torch.cuda.CUDAGraph()
    a, b = problem.a(), problem.b()
    for group in (None, small_group):
        REDUCE(a, b, group)
    with torch.cuda.graph(graph):
        REDUCE(a, b), REDUCE(a, b, small_group)
    for _ in range(5):
        graph.replay()
    torch.cuda.synchronize()
    del graph  # NCCL waits for it before it destroys its communicator.
    assert news() == {("weight 56 x 40", it): 6 for it in ("GEMM + all-reduce", _small.REASON)}


def test_a_job_names_its_slow_rank_at_the_end(tmp_path):
    if RANK == 0:
        script = sys.executable, Path(__file__).with_name("job_with_a_slow_rank.py"), tmp_path
        variables = os.environ | {"TE_OVERLAP_REPORT": "", "TE_OVERLAP_LOG": ""}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        ranks = [subprocess.Popen(script, env=variables | {"RANK": it}, **pipes) for it in "01"]
        (report, summary), (_, of_slow_rank) = (it.communicate(timeout=100) for it in ranks)
        assert [it.returncode for it in ranks] == [0, 0], summary + of_slow_rank
        report = json.loads(report.splitlines()[-1])
        (group,), waits = report["groups"], {it["name"]: it["waits"] for it in report["layers"]}
        assert [it["is_slow"] for it in group["ranks"]] == [False, True]
        assert waits["down"][0]["rank"] == 1
        assert waits["down"][0]["seconds"] > sum(it["seconds"] for it in waits["up"])
        lines = [line for line in summary.splitlines() if line.startswith("te-overlap:")]
        assert len(lines) == 2 and lines[0].startswith("te-overlap: 20 calls overlapped on rank 0")
        assert lines[1].startswith("te-overlap: rank 1 was slow (RANK=1, host ")
        assert "te-overlap" not in of_slow_rank
    dist.barrier()
