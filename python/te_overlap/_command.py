"""The `te-overlap` program that the wheel carries."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

_PROGRAM = Path(__file__).parent / "bin" / "te-overlap"


def _program() -> str:
    if not _PROGRAM.is_file():
        raise RuntimeError(f"{_PROGRAM} is missing. Install te-overlap with pip.")
    return str(_PROGRAM)


def checked_library(named: str | os.PathLike[str] | None) -> str | None:
    """A library that fits the TE this process would import. None if te-overlap is inside it."""
    spec = importlib.util.find_spec("transformer_engine")
    if spec is None or spec.origin is None:
        raise RuntimeError(
            f"Transformer Engine is not installed for {sys.executable}. "
            "Install it first: pip install 'transformer-engine[pytorch]'"
        )
    command = [_program(), "run", "--print-library", "--te", os.path.dirname(spec.origin)]
    if named is not None:
        command.append(f"--library={os.fspath(named)}")
    answer = subprocess.run(command, capture_output=True, check=False)
    if answer.returncode != 0:
        raise RuntimeError(os.fsdecode(answer.stderr).strip())
    return os.fsdecode(answer.stdout).removesuffix("\n") or None


def main() -> None:
    """Become the program."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(_program(), ["te-overlap", *sys.argv[1:]])
