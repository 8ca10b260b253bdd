"""One rank of a case: trains a model with overlap off and on, and compares. See cases.py."""

import collections
import contextlib
import io
import os
import sys

import torch
import torch.distributed as dist
import transformer_engine
import transformer_engine.pytorch as te

import te_overlap
from training import blocks, cases, gpt, reports, te_models
from training.te_models import replica

# A long run goes round so many steps' data, which it then learns.
EPOCH = 4


def path_counts():
    """Of the layer that is installed, which is the library's own copy."""
    moves = sys.modules.get("_te_overlap._layer.linear.moves")
    return collections.Counter(moves.counts) if moves else None


def train(model, case):
    """Every loss and gradient by name, and each step's operations, paths and report.

    Between its first epoch and its last step, a long run gives only its losses.
    """
    results, calls, paths, reported = {}, [], [], []
    for step in range(case.steps):
        trained = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        for parameter in trained.values():
            parameter.grad = (
                None if hasattr(parameter, "main_grad") else torch.zeros_like(parameter)
            )
        calls_before, paths_before = te_overlap.calls(), path_counts()
        counts_before = reports.counts()
        outputs = model.step(torch.Generator().manual_seed(step % EPOCH + EPOCH * replica(case)))
        torch.cuda.synchronize()  # A graph's calls count when they run.
        calls.append(te_overlap.calls() - calls_before)
        reported.append(reports.counts() - counts_before)
        if paths_before is not None:
            paths.append(path_counts() - paths_before)
        with torch.no_grad():
            for name, parameter in trained.items():
                gradient = getattr(parameter, "main_grad", parameter.grad)
                outputs[f"gradient of {name}"] = getattr(
                    gradient, "_local_tensor", gradient
                ).clone()
                change = case.learning_rate / model.loss_scale * gradient
                parameter -= change.to(parameter.dtype)
        if EPOCH <= step < case.steps - 1:
            outputs = {name: value for name, value in outputs.items() if name.startswith("loss")}
        results |= {f"step {step}, {name}": value.detach() for name, value in outputs.items()}
    return results, calls, paths, reported


def relative_errors(results, expected):
    assert results.keys() == expected.keys()
    names = list(expected)
    norms = torch.stack([expected[name].double().norm() for name in names]).tolist()
    gaps = torch.stack([(results[n].double() - expected[n].double()).norm() for n in names])
    errors = {}
    for name, gap, norm in zip(names, gaps.tolist(), norms, strict=True):
        assert 0 < norm < float("inf"), f"without overlap, {name} has norm {norm}"
        errors[name] = gap / norm if gap == gap else float("inf")
    return errors


def run(case):
    makes_moves = case.change in ("wrap_in_ddp", "wrap_in_bf16_ddp") or case.model in blocks.MODELS
    if makes_moves and case.hidden == cases.HIDDEN:
        os.environ.update(cases.SLOW)
    # Only a layer that is there before initialize_ub() can waive multicast.
    if hasattr(te.module.base.initialize_ub, "__wrapped__"):
        os.environ.pop("UB_SKIPMC", None)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(case.backend)
    if case.model == "gpt":
        gpt.initialize(case)
    build = gpt.Model if case.model == "gpt" else (te_models.MODELS | blocks.MODELS)[case.model]

    # As Megatron calls it: with no dtype.
    modes = te.UserBufferQuantizationMode
    te.module.base.initialize_ub(
        shape=[case.capacity, case.hidden],
        tp_size=cases.TP,
        quantization_modes=[modes.FP8 if case.recipe else modes.NONE],
        ub_cfgs=case.ub_cfgs,
        bootstrap_backend="gloo",
    )
    with contextlib.redirect_stderr(io.StringIO()) as log:
        try:
            # With overlap first, so that a job which cannot run says so early.
            results, calls, paths, reported = train(build(case, overlap=True), case)
            report = reports.now()
            expected, calls_without, _, _ = train(build(case, overlap=False), case)
        finally:
            sys.__stderr__.write(log.getvalue())

    errors = relative_errors(results, expected)
    worst = max(errors, key=errors.get)
    differing = sum(error > 0 for error in errors.values())
    agreement = f"{differing} differ, by at most {errors[worst]:.1e}" if differing else "same bits"
    if case.steps > EPOCH:
        first, last = (results[f"step {it}, loss 0"].item() for it in (0, case.steps - EPOCH))
        agreement += f"; the loss falls from {first:.3f} to {last:.3f}"
        assert last < first - 1, agreement
    counts = f"{sum(calls)} overlapped; {dict(sum(paths, collections.Counter()))}"
    print(f"RESULT {len(errors)} tensors, {agreement}; {counts}", flush=True)
    assert errors[worst] <= case.tolerance, f"{worst} is off by {errors[worst]:.2g} of its norm"
    assert not any(calls_without)
    if not (case.second_replicas_tokens and replica(case)):
        check_counts(case, calls, paths, log.getvalue())
        reports.check(case, report, reported)
    # An NCCL barrier can return on one rank before the other has its message.
    dist.barrier(dist.new_group(backend="gloo"))


def check_counts(case, calls, paths, log):
    assert calls == [case.calls] * case.steps, f"overlapped {calls}, not {case.calls} a step"
    for counts in paths:
        assert {name: counts[name] for name in case.paths} == case.paths, dict(counts)
    assert paths or transformer_engine.__version__ != "2.21.0", "the library's linears are missing"

    warnings = [line for line in log.splitlines() if line.startswith("te-overlap:")]
    if case.warning and dist.get_rank() % cases.TP == 0:
        assert len(warnings) == 1 and case.warning in warnings[0], warnings
    else:
        assert not warnings, warnings


if __name__ == "__main__":
    run(cases.CASES[sys.argv[1]])
