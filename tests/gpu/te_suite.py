"""Run Transformer Engine's own overlap tests, unchanged, and the training example on te-overlap.

    te-overlap run -- python tests/gpu/te_suite.py --te-source /path/to/TransformerEngine

Each case has four ranks. They share one GPU unless there are four. A case passes only if te-overlap
queued operations on every rank.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import te_overlap

HERE = Path(__file__).resolve().parent
RANKS = 4
MIB_PER_RANK = 2600
TE_TESTS = {
    "overlap": "tests/pytorch/distributed/test_comm_gemm_overlap.py",
    "fusible": "tests/pytorch/distributed/test_fusible_ops_with_userbuffers.py",
}
SMOKE = (
    "test_split_all_gather_overlaps[False-none-False]"
    " or (test_layers_with_overlap_fp8 and TransformerLayer-BULK and delayed and False)"
    " or test_example[bf16-auto] or test_example[bf16-off]"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--te-source", type=Path, required=True, help="a checkout of TE, for its test files")
    add("--suites", nargs="+", choices=["example", "fusible", "overlap", "jax"])
    add("--smoke", action="store_true", help="two of TE's cases, and the example in bf16")
    add("-k", dest="keywords", help="select cases, as pytest's -k does")
    add("--jobs", type=int, help="cases at once (default: as many as cores and GPU memory allow)")
    add("--deadline", type=float, default=3600, help="seconds for the whole run")
    add("--case-timeout", type=float, default=150, help="seconds for one case")
    add("--max-failures", type=int, default=0, help="start no more cases after this many failed")
    add("--cold", action="store_true", help="let every rank import PyTorch and TE itself")
    add("--results", type=Path, default=Path(os.devnull), help="a file for results and failures")
    add("--resume", type=Path, help="leave out the cases that passed in this earlier results file")
    parser.set_defaults(suites=["overlap", "fusible", "example"])
    args = parser.parse_args()
    args.te_source = args.te_source.resolve()
    args.files = [
        args.te_source / TE_TESTS[suite] if suite in TE_TESTS else HERE / f"{suite}_cases.py"
        for suite in args.suites
    ]
    for path in [*args.files, *filter(None, [args.resume])]:
        if not path.is_file():
            parser.error(f"{path} does not exist")
    return args


def gpu_memories() -> list[int]:
    """The MiB of each GPU that CUDA will show."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    return [int(line) for line in subprocess.check_output(command, text=True).split()]


def install_commands(folder: Path) -> None:
    """Write the commands that TE's tests find first on PATH."""
    report = folder / "gpu-report"
    report.write_bytes(subprocess.check_output(["nvidia-smi", "-q"]))
    scripts = {
        "torchrun": f'exec {shlex.join([sys.executable, str(HERE / "launcher.py")])} "$@"',
        # Every rank asks for this report, which holds up the driver for all the others.
        "nvidia-smi": f'[ "$*" != -q ] || exec cat {shlex.quote(str(report))}\n'
        f'exec {shlex.quote(str(shutil.which("nvidia-smi")))} "$@"',
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


@contextlib.contextmanager
def warm_server(address: Path) -> Iterator[None]:
    """Keep a process that has imported PyTorch and TE, for the launcher to fork ranks from."""
    command = [sys.executable, HERE / "fork_server.py", address]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as server:
        os.environ["TE_SUITE_SERVER"] = str(address)
        try:
            yield
        finally:
            server.kill()


def main() -> int:
    args = parse_arguments()
    if not (memories := gpu_memories()):
        print("SKIPPED: these tests need an NVIDIA GPU")
        return 77
    if not te_overlap.active():
        print("te-overlap is not preloaded: every case fails unless it is built into TE")
    shared = len(memories) < RANKS
    room = memories[0] // (MIB_PER_RANK * (RANKS if shared else 1))
    jobs = args.jobs or max(1, min(room, len(os.sched_getaffinity(0)) // 2))
    keywords = SMOKE if args.smoke else args.keywords
    if args.smoke or args.suites == ["jax"]:
        jobs = min(jobs, 4)
    print(f"{RANKS} ranks {'sharing one GPU' if shared else 'on a GPU each'}, {jobs} cases at once")

    with tempfile.TemporaryDirectory(prefix="te-suite-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        install_commands(folder)
        os.environ.update(
            PATH=os.pathsep.join([name, os.environ["PATH"]]),
            PYTHONPATH=os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            OMP_NUM_THREADS="1",
            # TE's layer tests set these two, but they are read at import, before a warm fork.
            PYTORCH_JIT="0",
            NVTE_TORCH_COMPILE="0",
            TE_SUITE_RANKS=str(RANKS),
            TE_SUITE_SHARED_GPU=str(int(shared)),
            TE_SUITE_SOURCE=str(args.te_source),
            TE_SUITE_END=str(time.time() + args.deadline),
            TE_SUITE_CASE_TIMEOUT=str(args.case_timeout),
        )
        if not args.cold and args.suites != ["jax"]:
            stack.enter_context(warm_server(folder / "server"))
        return subprocess.call(
            [
                *(sys.executable, "-m", "pytest", "-c", os.devnull, "-qq", "--tb=line"),
                *("-p", "xdist.plugin", "-p", "suite_plugin", "-p", "no:cacheprovider"),
                *(f"-n{jobs}", "--maxschedchunk=1", "--disable-warnings", "--no-summary"),
                f"--rootdir={os.path.commonpath([HERE, args.te_source])}",
                f"--basetemp={folder / 'cases'}",
                f"--maxfail={args.max_failures}",
                f"--results={args.results}",
                f"--resume={args.resume or os.devnull}",
                *(["-k", keywords] if keywords else []),
                *args.files,
            ]
        )


if __name__ == "__main__":
    sys.exit(main())
