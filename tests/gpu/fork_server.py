"""Imports PyTorch and TE once and forks each case's ranks, which saves most of a case's time.

It must not initialise CUDA, which does not survive a fork. If an import does, the server leaves
and launcher.py starts the ranks cold. It also leaves when its standard input closes.
"""

import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable

import launcher

MODULES = (
    "pytest",
    "torch",
    "torch.distributed.elastic.multiprocessing.errors",
    "transformer_engine.pytorch",
)
CUDA_ERROR_NOT_INITIALIZED = 3


def cuda_is_initialised() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def take_case(client: socket.socket) -> Callable[[], None]:
    """Take the launcher's place and fork the ranks. Returns only in them."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    client.sendall(b"\0")
    _, outputs, _, _ = socket.recv_fds(client, 1, 2)
    for target, output in enumerate(outputs, start=1):
        os.dup2(output, target)
        os.close(output)
    with client.makefile("rb") as lines:
        request = json.loads(lines.readline())
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    outcome = launcher.fork_ranks(request["command"], uses_torch=True, client=client)
    if callable(outcome):
        return outcome
    client.sendall(str(outcome).encode())
    os._exit(0)


def serve(address: str) -> Callable[[], None]:
    """Returns only in a rank, with its work, so that it ends as any Python process does."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(128)
        for module in MODULES:
            importlib.import_module(module)
            if cuda_is_initialised():
                sys.exit(f"te-suite: importing {module} initialises CUDA, so ranks start cold")
        gc.freeze()
        sys.stdout.flush()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            client, _ = listener.accept()
            if os.fork() == 0:
                listener.close()
                return take_case(client)
            client.close()
    sys.exit(0)


if __name__ == "__main__":
    serve(sys.argv[1])()
