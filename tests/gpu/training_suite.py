"""Train small Megatron and TE models with overlap on and off, and compare losses and gradients.

    te-overlap run -- python tests/gpu/training_suite.py

It needs a Hopper GPU, TE with its extension, and megatron-core. training/cases.py has the cases.
Their ranks share one GPU unless there are four. It also runs with the library merely preloaded.
Under TE_OVERLAP_PYTHON_LAYER=0 it runs the cases that would go wrong, and each must be stopped.
"""

import argparse
import fnmatch
import gc
import importlib.metadata
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import fork_server
import launcher
import te_suite
from training import cases

JOB = Path(__file__).resolve().parent / "training/job.py"
SHOWN_CHARACTERS = 600
LAYER_IS_OFF = os.environ.get("TE_OVERLAP_PYTHON_LAYER") == "0"
PACKAGES = ("transformer-engine", "megatron-core", "torch")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="names of cases, which may have wildcards")
    add("--ranks", type=int, default=len(os.sched_getaffinity(0)), help="processes at once")
    add("--deadline", type=float, default=1800, help="seconds for the whole run")
    add("--case-timeout", type=float, default=300, help="seconds for one case")
    add("--results", type=Path, default=Path(os.devnull), help="a file for results and failures")
    args = parser.parse_args()
    args.names = []
    for pattern in args.patterns:
        if not (matches := fnmatch.filter(cases.CASES, pattern)):
            parser.error(f"no case matches {pattern!r}. There are: {' '.join(cases.CASES)}")
        args.names += [name for name in matches if name not in args.names]
    if LAYER_IS_OFF:
        args.names = [name for name in args.names if cases.CASES[name].hazard]
    return args


def import_once():
    """The ranks are forked from this process, which saves each of them half a minute."""
    # An import that asked for the GPU would initialise CUDA, and that does not survive a fork.
    # So the imports see what they would on a machine with none.
    with (
        mock.patch("torch._C._cuda_getDeviceCount", return_value=0),
        mock.patch("torch._C._cuda_init", side_effect=RuntimeError("no GPU during the imports")),
    ):
        importlib.import_module("training.job")
    if fork_server.cuda_is_initialised():
        sys.exit("an import has initialised CUDA, so no rank can be forked")
    gc.freeze()


def ranks_of(name):
    case = cases.CASES[name]
    return cases.TP * case.stages * case.replicas


def start(name, folder):
    """Fork the process that looks after a case's ranks. All their output goes to one file."""
    folder.mkdir()
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(
            cases.CASES[name].environment,
            TE_SUITE_CASE=str(folder),
            TE_SUITE_RANKS=str(ranks_of(name)),
        )
        outcome = launcher.fork_ranks([str(JOB), name], uses_torch=True)
        if callable(outcome):
            outcome()
        sys.stdout.flush()
        # Not Python's own exit, which would remove the folder that all cases share.
        os._exit(0 if callable(outcome) else outcome)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stderr.flush()
        os._exit(1)


def report(name, passed, seconds, log, results):
    summaries = [line for line in log.splitlines() if line.startswith("RESULT ")]
    summary = max(summaries, key=len, default="").removeprefix("RESULT ")
    line = f"{'PASSED' if passed else 'FAILED'} {name}  ({seconds:.0f} s) {summary}\n"
    print(line, "" if passed else f"{log[-SHOWN_CHARACTERS:]}\n", sep="", end="", flush=True)
    with results.open("a") as file:
        file.write(line if passed else line + log)


def run_all(args, folder, end):
    """The names of the cases that passed."""
    waiting, running, passed = list(args.names), {}, []
    while running or (waiting and time.time() < end):
        busy = sum(ranks_of(name) for name, _ in running.values())
        has_room = waiting and (not running or busy + ranks_of(waiting[0]) <= args.ranks)
        if has_room and time.time() < end:
            name = waiting.pop(0)
            running[start(name, folder / name)] = (name, time.time())
            continue
        pid, status = os.wait()
        if pid not in running:
            continue
        name, began = running.pop(pid)
        log = (folder / name / "log").read_text(errors="replace")
        words = cases.CASES[name].hazard if LAYER_IS_OFF else cases.CASES[name].report
        has_passed = status != 0 and words in log if words else status == 0
        report(name, has_passed, time.time() - began, log, args.results)
        passed += [name] * has_passed
    if waiting:
        print(f"the deadline came before these: {' '.join(waiting)}")
    return passed


def main():
    args = parse_arguments()
    if not (gpus := te_suite.gpu_memories()):
        print("SKIPPED: these tests need an NVIDIA GPU")
        return 77
    began = time.time()
    os.environ.update(
        CUDA_DEVICE_MAX_CONNECTIONS="1",
        OMP_NUM_THREADS="1",
        UB_TIMEOUT="40",
        # Megatron's and TE's fused activations would take longer to compile than to run.
        PYTORCH_JIT="0",
        TORCHDYNAMO_DISABLE="1",
        TE_SUITE_SHARED_GPU=str(int(len(gpus) < te_suite.RANKS)),
        TE_SUITE_SOURCE=str(JOB.parent),
        TE_SUITE_CASE_TIMEOUT=str(args.case_timeout),
        TE_SUITE_END=str(began + args.deadline),
    )
    import_once()
    versions = [f"{name} {importlib.metadata.version(name)}" for name in PACKAGES]
    print(f"{', '.join(versions)}; imported in {time.time() - began:.0f} s")
    with tempfile.TemporaryDirectory(prefix="training-suite-") as folder:
        passed = run_all(args, Path(folder), began + args.deadline)
    print(f"{len(passed)} of {len(args.names)} passed, in {time.time() - began:.0f} s")
    return 0 if len(passed) == len(args.names) else 1


if __name__ == "__main__":
    sys.exit(main())
