"""The variables that the Python package reads, and its lines on stderr."""

import os
import sys

# Where launchers put a process's rank, or else its host's. rust/cli/src/run.rs has the same list.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "NODE_RANK")
# rust/userbuffers/src/variables.rs has the same rule for reading a value, and the same words.
_ON, _OFF = ("on", "1", "true", "yes", "y"), ("off", "0", "false", "no", "n", "none")


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip().strip("\"'").strip().lower()


def switch(variable: str) -> bool | None:
    """An on-or-off variable, or None if it is unset or empty."""
    value = _value(variable)
    if value and value not in _ON + _OFF:
        raise RuntimeError(f"te-overlap: {variable} must be 1 or 0, not {os.environ[variable]!r}")
    return value in _ON if value else None


def max_tokens() -> int:
    """TE_OVERLAP_MAX_TOKENS, or 0 if it is unset or empty."""
    value = _value("TE_OVERLAP_MAX_TOKENS") or "0"
    if not (value.isascii() and value.isdigit() and len(value) < 10):
        raise RuntimeError(
            f"te-overlap: TE_OVERLAP_MAX_TOKENS must be a whole number below 10^9, not {value!r}"
        )
    return int(value)


def is_first_rank() -> bool:
    """According to the launcher. A process that it gave no rank counts as the first."""
    return next(filter(None, map(_value, _RANK_VARIABLES)), "0") == "0"


def say(message: str) -> None:
    if _value("TE_OVERLAP_LOG") not in (*_OFF, "error"):
        # In one write, since ranks share the stream.
        print(f"te-overlap: {message}\n", end="", file=sys.stderr, flush=True)
