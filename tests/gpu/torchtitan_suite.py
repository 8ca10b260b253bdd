"""Train with TorchTitan's own trainer, with one added line and without, and compare the losses.

    python tests/gpu/torchtitan_suite.py [PATTERN]...

It needs a Hopper GPU, torchtitan 0.2.2, torchao and the te-overlap package. All runs start at once,
and ranks share GPUs if there are too few.
"""

import argparse
import fnmatch
import importlib.util
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import te_suite

JOB = Path(__file__).resolve().parent / "torchtitan_job.py"
STEPS, TP, LINEARS_IN_A_BLOCK = 12, 2, 7
# For each step. The loss starts at about 8, and the gradient's norm at about 1.
LOSS_TOLERANCE, NORM_TOLERANCE = 0.005, 0.02
SHOWN_CHARACTERS = 2000

COMMON = (
    f"--training.steps={STEPS}",
    "--training.local_batch_size=2",
    "--training.seq_len=256",
    f"--parallelism.tensor_parallel_degree={TP}",
    "--activation_checkpoint.mode=selective",
    "--activation_checkpoint.selective_ac_option=op",
    "--optimizer.lr=2e-3",
    "--lr_scheduler.warmup_steps=2",
    "--metrics.log_freq=1",
    "--debug.seed=0",
)
ROWWISE = (
    "--model.converters=quantize.linear.float8",
    "--quantize.linear.float8.recipe_name=rowwise",
    "--quantize.linear.float8.filter_fqns=output",
)
COMPILED = "--compile.enable", "--compile.components=model"


class Run(NamedTuple):
    is_fp8: bool
    is_compiled: bool
    line: str = "none"
    has_fsdp: bool = False

    def name(self):
        words = "fp8" if self.is_fp8 else "bf16", "compiled" if self.is_compiled else "eager"
        return "-".join([*words, *["fsdp"] * self.has_fsdp, self.line])

    def reference(self):
        """It has no async-TP either: PyTorch's own scatters wrong rows of a batch in FP8."""
        return self._replace(line="none")

    def layers(self):
        """A second block would be compiled anew."""
        return 1 if self.is_compiled else 2

    def options(self):
        # FSDP keeps the parameters in fp32, and computes in bf16.
        options = [*COMMON, *["--training.dtype=bfloat16"] * (not self.has_fsdp)]
        options += ROWWISE * self.is_fp8 + COMPILED * self.is_compiled
        is_async = self.line == "route_symm_mem"
        return options + ["--parallelism.enable_async_tensor_parallel"] * is_async

    def least_calls_of_a_block(self):
        """In a step. Inductor fuses only the forward reduce-scatters in row-wise FP8."""
        if self.line == "route_symm_mem":
            return 2 if self.is_fp8 else 6
        return 8


CASES = [
    *(Run(is_fp8, False, "overlap_linears") for is_fp8 in (False, True)),
    *(Run(is_fp8, True, "overlap_linears") for is_fp8 in (False, True)),
    *(Run(is_fp8, True, "route_symm_mem") for is_fp8 in (False, True)),
    Run(True, False, "overlap_linears", has_fsdp=True),
]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [it.getsockname()[1] for it in sockets]
    for it in sockets:
        it.close()
    return ports


def start(run, port, gpus, folder):
    folder.mkdir()
    ranks = TP * (2 if run.has_fsdp else 1)
    command = sys.executable, JOB, run.line, str(run.layers()), folder / "result"
    command += *run.options(), f"--job.dump_folder={folder}"
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
        "OMP_NUM_THREADS": "1",
        # The model is too small to gain, and its calls must overlap all the same.
        "TE_OVERLAP_CUTS": "finest",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    processes = []
    for rank in range(ranks):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank % gpus)}
        if gpus < ranks:  # NCCL refuses ranks that it sees share a GPU.
            own |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
        with (folder / "log").open("a") as log:
            streams = {"stdout": log, "stderr": log}
            processes.append(subprocess.Popen(command, env=shared | own, **streams))
    return processes


def wait(runs, seconds):
    """Ends a run's ranks once one has failed, and all when the time has run out."""
    end = time.monotonic() + seconds
    while any(it.poll() is None for processes in runs for it in processes):
        for processes in runs:
            if time.monotonic() > end or any(it.returncode for it in processes):
                for it in processes:
                    it.kill()
        time.sleep(0.2)


def difference(values, wanted):
    """The largest. It is infinite if any value is NaN."""
    gaps = [abs(one - other) for one, other in zip(values, wanted, strict=True)]
    return max(math.inf if math.isnan(gap) else gap for gap in gaps)


def judge(case, result, reference):
    """A summary, and all that is wrong."""
    losses, norms = (difference(result[it], reference[it]) for it in ("losses", "gradient_norms"))
    first, *_, last = result["losses"]
    summary = (
        f"loss {first:.4f} to {last:.4f}; losses within {losses:.4f} and gradient norms within "
        f"{norms:.4f}; {result['calls']} operations"
    )
    layers = case.layers()
    checks = {
        "the model has not learnt": len(result["losses"]) == STEPS and last < 0.9 * first,
        "the losses differ": losses <= LOSS_TOLERANCE,
        "the gradient norms differ": norms <= NORM_TOLERANCE,
        "too few operations": result["calls"] >= STEPS * layers * case.least_calls_of_a_block(),
        "te-overlap ran without the line": reference["calls"] == 0,
    }
    if case.line == "overlap_linears":
        taken = [how for name, how in result["taken"].items() if name.startswith("layers.")]
        checks[f"it left {result['left']}"] = len(taken) == layers * LINEARS_IN_A_BLOCK
        checks["a linear is in another format"] = all(("FP8" in it) == case.is_fp8 for it in taken)
    return summary, [fault for fault, holds in checks.items() if not holds]


def report(case, processes, folder):
    """Prints the case's outcome, and says whether it has passed."""
    results = []
    for run in (case, case.reference()):
        if statuses := [it.returncode for it in processes[run] if it.returncode]:
            log = (folder / run.name() / "log").read_text(errors="replace")
            print(f"FAILED {case.name()}: ranks of {run.name()} ended with {statuses}")
            print(log[-SHOWN_CHARACTERS:])
            return False
        results.append(json.loads((folder / run.name() / "result").read_text()))
    summary, faults = judge(case, *results)
    print(f"{'FAILED' if faults else 'PASSED'} {case.name()}: {'; '.join([*faults, summary])}")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, with any wildcards")
    parser.add_argument("--timeout", type=float, default=600, help="for all, in seconds")
    parser.add_argument("--keep", type=Path, help="a new folder for each run's log and figures")
    args = parser.parse_args()
    cases = [it for it in CASES if any(fnmatch.fnmatch(it.name(), p) for p in args.patterns)]
    if not cases:
        parser.error(f"no case matches. There are: {' '.join(it.name() for it in CASES)}")
    missing = [name for name in ("torchtitan", "torchao") if not importlib.util.find_spec(name)]
    if not (gpus := len(te_suite.gpu_memories())) or missing:
        print(f"SKIPPED: these tests need {' and '.join(missing) if gpus else 'an NVIDIA GPU'}")
        return 77

    runs = list(dict.fromkeys(run for case in cases for run in (case, case.reference())))
    with tempfile.TemporaryDirectory(prefix="torchtitan-suite-") as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        ports = zip(runs, free_ports(len(runs)), strict=True)
        processes = {run: start(run, port, gpus, folder / run.name()) for run, port in ports}
        wait(processes.values(), args.timeout)
        passed = sum(report(case, processes, folder) for case in cases)
    print(f"{passed} of {len(cases)} passed")
    return 0 if passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
