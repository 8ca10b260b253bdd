"""The pytest side of te_suite.py: proof that te-overlap ran, a check for NaN, and a line a case."""

import os
import subprocess
import time
from pathlib import Path

import pytest

import launcher
import rank

PASSED = "PASSED "
FUSED_MESSAGE = "the fused GEMM runs as"  # Under TE_OVERLAP_LOG=info.
FAILURES_SHOWN = 2
SHOWN_CHARACTERS = 1200
KEPT_CHARACTERS = 12000


def pytest_addoption(parser):
    parser.addoption("--results", type=Path)
    parser.addoption("--resume", type=Path)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config))
    elif any("/tests/pytorch/" in argument for argument in config.args):
        rank.show_one_gpu_per_rank()


def short_name(node):
    return node.partition("::")[2] or node


def pytest_collection_modifyitems(config, items):
    """Leave out what passed before, and start with TE's last cases, which are the longest."""
    lines = config.getoption("resume").read_text().splitlines()
    done = {line.removeprefix(PASSED).split("  (")[0] for line in lines if line.startswith(PASSED)}
    items[:] = [item for item in reversed(items) if short_name(item.nodeid) not in done]


@pytest.fixture(autouse=True)
def launches(tmp_path, monkeypatch):
    """The case's finished commands, as TE's tests report only the end of their output."""
    monkeypatch.setenv("TE_SUITE_CASE", str(tmp_path))
    # A case that fails does not put this back itself.
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    finished, run = [], subprocess.run

    def run_and_record(*args, **kwargs):
        finished.append(run(*args, **kwargs))
        return finished[-1]

    monkeypatch.setattr(subprocess, "run", run_and_record)
    return finished


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a case that passed without te-overlap, or on a NaN."""
    try:
        yield
    finally:
        finished = item.funcargs["launches"]
        output = "".join(f"{run.stdout or ''}{run.stderr or ''}" for run in finished)
        item.user_properties.append(("output", output))
    calls = rank.recorded_calls(Path(os.environ["TE_SUITE_CASE"]))
    item.user_properties.append(("calls", calls))
    if not all(calls):
        pytest.fail(f"te-overlap did not run on every rank; operations by rank: {calls}")
    # TE's scripts pass a NaN, and then name no error that is within its tolerance.
    for line in output.splitlines():
        if "NUMERICAL CHECK PASSED" in line and "error =" not in line:
            pytest.fail(f"a result is NaN: {line}")


def shortened(text, limit):
    """Both ends of a long text: the first error is near the start, and the verdict at the end."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"


def indented(text):
    return "".join(f"    {line}\n" for line in text.splitlines() if line.strip())


class Reporter:
    """Prints each result as it comes, and keeps it in the results file."""

    def __init__(self, config):
        self.path = config.getoption("results")
        self.start = time.monotonic()
        self.counts = {"passed": 0, "failed": 0, "unfinished": 0, "skipped": 0}

    def write(self, line, kept="", shown=""):
        print(f"{time.monotonic() - self.start:4.0f} s {line}\n{shown}", end="", flush=True)
        with self.path.open("a") as file:
            file.write(f"{line}\n{kept}")

    def failure(self, report, output=""):
        if launcher.DEADLINE_MESSAGE in output:
            self.counts["unfinished"] += 1
            return
        self.counts["failed"] += 1
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash and output else report.longreprtext
        text = output + reason.partition("\n")[0] if output else reason
        shown = text[-SHOWN_CHARACTERS:] if self.counts["failed"] <= FAILURES_SHOWN else ""
        kept = shortened(text, KEPT_CHARACTERS)
        self.write(f"FAILED {short_name(report.nodeid)}", indented(kept), indented(shown))

    def pytest_collectreport(self, report):
        if report.failed:
            self.failure(report)

    def pytest_runtest_logreport(self, report):
        properties = dict(report.user_properties)
        if report.failed:
            self.failure(report, properties.get("output", ""))
        elif report.skipped:
            self.counts["skipped"] += 1
        elif report.when == "call":
            self.counts["passed"] += 1
            calls = "/".join(map(str, properties["calls"]))
            fused = ", fused" * (FUSED_MESSAGE in properties["output"])
            details = f"{report.duration:.0f} s, {calls} ops{fused}"
            line = f"{PASSED}{short_name(report.nodeid)}  ({details})"
            self.write(line, kept=indented(properties.get("note", "")))

    def pytest_report_teststatus(self, report):
        return report.outcome if report.when == "call" else "", "", ""

    def pytest_sessionfinish(self):
        self.write(", ".join(f"{count} {outcome}" for outcome, count in self.counts.items()))
