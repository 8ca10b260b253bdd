"""One rank of a case: trains a model with overlap off and on, and compares. See cases.py."""

import contextlib
import io
import os
import sys

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te

import te_overlap
from training import cases, gpt, te_models

LEARNING_RATE = 0.01


def train(model, case):
    """Every loss and gradient of every step, by name, and each step's overlapped operations."""
    results, calls = {}, []
    for step in range(case.steps):
        trained = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
        for parameter in trained.values():
            parameter.grad = torch.zeros_like(parameter)
        calls_before = te_overlap.calls()
        outputs = model.step(torch.Generator().manual_seed(step))
        torch.cuda.synchronize()  # A graph's calls count when they run.
        calls.append(te_overlap.calls() - calls_before)
        with torch.no_grad():
            for name, parameter in trained.items():
                gradient = getattr(parameter, "main_grad", parameter.grad)
                outputs[f"gradient of {name}"] = gradient.clone()
                parameter -= (LEARNING_RATE / model.loss_scale * gradient).to(parameter.dtype)
        results |= {f"step {step}, {name}": value.detach() for name, value in outputs.items()}
    return results, calls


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
    os.environ.update(case.environment)
    # Only a layer that is there before initialize_ub() can waive multicast.
    if hasattr(te.module.base.initialize_ub, "__wrapped__"):
        os.environ.pop("UB_SKIPMC", None)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(case.backend)
    if case.model == "gpt":
        gpt.initialize(case)
    build = gpt.Model if case.model == "gpt" else te_models.MODELS[case.model]

    # As Megatron calls it: with no dtype.
    modes = te.UserBufferQuantizationMode
    te.module.base.initialize_ub(
        shape=[cases.CAPACITY, cases.HIDDEN],
        tp_size=cases.TP,
        quantization_modes=[modes.FP8 if case.recipe else modes.NONE],
        ub_cfgs=case.ub_cfgs,
        bootstrap_backend="gloo",
    )
    with contextlib.redirect_stderr(io.StringIO()) as log:
        try:
            # With overlap first, so that a job which cannot run says so early.
            results, calls = train(build(case, overlap=True), case)
            expected, calls_without = train(build(case, overlap=False), case)
        finally:
            sys.__stderr__.write(log.getvalue())

    errors = relative_errors(results, expected)
    worst = max(errors, key=errors.get)
    differing = sum(error > 0 for error in errors.values())
    agreement = f"{differing} differ, by at most {errors[worst]:.1e}" if differing else "same bits"
    print(f"RESULT {len(errors)} tensors, {agreement}; {sum(calls)} overlapped", flush=True)
    assert errors[worst] <= case.tolerance, f"{worst} is off by {errors[worst]:.2g} of its norm"
    assert calls == [case.calls] * case.steps, f"overlapped {calls}, not {case.calls} a step"
    assert not any(calls_without)

    warnings = [line for line in log.getvalue().splitlines() if line.startswith("te-overlap:")]
    if case.warning and dist.get_rank() % cases.TP == 0:
        assert len(warnings) == 1 and case.warning in warnings[0], warnings
    else:
        assert not warnings, warnings
    # An NCCL barrier can return on one rank before the other has its message.
    dist.barrier(dist.new_group(backend="gloo"))


if __name__ == "__main__":
    run(cases.CASES[sys.argv[1]])
