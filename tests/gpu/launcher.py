"""Stands in for torchrun under te_suite.py: starts a case's ranks, and ends them if one fails.

The ranks are forked from the warm server if there is one, and otherwise from this process. In
their arguments, {rank} and {gpu} stand for each rank's number and its GPU's.
"""

import argparse
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import rank

GRACE_SECONDS = 3
DEADLINE_MESSAGE = "te-suite: the deadline came before the end of this case"


def fork_ranks(
    command: list[str], uses_torch: bool, client: socket.socket | None = None
) -> Callable[[], None] | int:
    """In each new rank, return the work to do. In this process, return the case's exit status."""
    ranks = {}
    for number in range(rank.world_size()):
        if (pid := os.fork()) == 0:
            if client:
                client.close()
            return lambda number=number: rank.run(number, command, uses_torch)
        ranks[pid] = number
    return supervise(ranks, client)


def supervise(ranks: dict[int, int], client: socket.socket | None) -> int:
    """Wait for the ranks, until a deadline, a failure, or the client's leaving."""
    deadline = float(os.environ["TE_SUITE_END"])
    end = min(deadline, time.time() + float(os.environ["TE_SUITE_CASE_TIMEOUT"]))
    failures = []
    while ranks and time.time() < end:
        if select.select([client] if client else [], [], [], 0.05)[0]:
            break
        for pid in list(ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            number = ranks.pop(pid)
            if code := os.waitstatus_to_exitcode(status):
                failures.append(f"rank {number} exited with status {code}")
                end = min(end, time.time() + GRACE_SECONDS)
    if ranks and not failures and end == deadline:
        print(DEADLINE_MESSAGE, file=sys.stderr, flush=True)
    elif ranks and not failures:
        for pid in ranks:
            os.kill(pid, signal.SIGUSR1)  # It prints where it is.
            time.sleep(0.1)
        failures.append(f"time ran out for ranks {sorted(ranks.values())}")
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
    for pid in ranks:
        os.waitpid(pid, 0)
    if failures:
        print(f"te-suite: {'; '.join(failures)}", file=sys.stderr, flush=True)
    return 1 if failures or ranks else 0


def ask_server(command: list[str]) -> int | None:
    """The exit status of the case, or None if no warm server takes it."""
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
        server.settimeout(max(1, float(os.environ["TE_SUITE_END"]) - time.time()) + 30)
        try:
            server.connect(os.environ["TE_SUITE_SERVER"])
            if not answers.read(1):
                return None
        except (KeyError, FileNotFoundError, ConnectionError):
            return None
        request = {"command": command, "environment": dict(os.environ), "folder": os.getcwd()}
        socket.send_fds(server, [b"\0"], [1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        return int(answers.read(1) or 1)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="torchrun")
    parser.add_argument("--nproc_per_node", type=int, choices=[rank.world_size()])
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if time.time() > float(os.environ["TE_SUITE_END"]):
        sys.exit(DEADLINE_MESSAGE)
    outcome = None if args.no_torch else ask_server(args.command)
    if outcome is None:
        outcome = fork_ranks(args.command, uses_torch=not args.no_torch)
    sys.exit(outcome() if callable(outcome) else outcome)


if __name__ == "__main__":
    main()
