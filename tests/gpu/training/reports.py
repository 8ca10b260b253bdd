"""What `te_overlap.report()` must say of a case. See cases.py."""

import collections
import json
import os

import torch.distributed as dist

import te_overlap
from training import cases


def now():
    return json.loads(te_overlap.report("json"))


def counts():
    """By the layer, and the operation or `cases.LEFT`."""
    found = collections.Counter()
    for layer in now()["layers"]:
        for it in layer["overlapped"] + layer["not_overlapped"]:
            found[layer["name"], it.get("operation", cases.LEFT)] += it["calls"]
    return found


def check(case, report, steps):
    """`report` is from the end of the run with overlap, and `steps` has each step's `counts`."""
    for step in steps:
        assert sum(n for (_, what), n in step.items() if what != cases.LEFT) == case.calls, step
        assert case.layers is None or step == case.layers, step
    if os.environ.get("TE_OVERLAP_CHECK") == "1":
        assert report["checked"] >= case.calls * case.steps, report
    if case.warning:
        assert any(layer["not_overlapped"] for layer in report["layers"]), report
    if case.late_layer:
        (group,) = report["groups"]
        assert [it["rank"] for it in group["ranks"] if it["is_slow"]] == [1], group
    if case.late_layer and dist.get_rank() == 0:
        waits = [
            (w["seconds"], it["name"], w["rank"]) for it in report["layers"] for w in it["waits"]
        ]
        assert max(waits)[1:] == (case.late_layer, 1), waits
