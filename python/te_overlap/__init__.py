"""Run Transformer Engine's comm+GEMM overlap on te-overlap, without rebuilding TE.

Call `enable()` before the first import of `transformer_engine`, or start the program with
`te-overlap run -- COMMAND`.
"""

import os
from typing import Literal

from te_overlap import _activation, _library, _monitoring

__all__ = ["active", "calls", "enable", "report"]


def enable(library: str | os.PathLike[str] | None = None) -> None:
    """Make Transformer Engine use te-overlap in this process. Does nothing if it already does.

    `library` is the libte_overlap.so to load. The default is `TE_OVERLAP_LIBRARY` if that is set,
    and otherwise the one in this package that fits the installed TE.

    Raises RuntimeError if TE is already loaded with its own overlap module, or if no library fits.
    """
    _activation.enable(library)


def active() -> bool:
    """Whether TE's overlap classes bind to te-overlap in this process, and it fits that TE.

    The dynamic linker gives the answer, however te-overlap was loaded. Before TE is imported, it
    says what TE will bind to. In a process with neither, it says whether `te_overlap.torch` has a
    group set up.
    """
    if _library.file_with_classes() is None:
        return bool(_library.plain_groups)
    return _library.bound_file() is not None and _library.mismatch() is None


def calls() -> int:
    """How many overlapped operations te-overlap has queued in this process.

    One that is captured in a CUDA graph counts each time that a replay runs it.
    """
    return _library.calls()


def report(format: Literal["text", "json"] = "text") -> str:
    """Each layer's calls that have overlapped and those that have not, and the waits for each peer.

    It reads only this process's memory. So one rank may call it alone and at any time, also after a
    failure or once the process groups have been destroyed.
    """
    if (word := str(format).lower()) not in ("text", "json"):
        raise ValueError(f'te-overlap: format must be "text" or "json", not {format!r}')
    return _monitoring.report(as_json=word == "json")
