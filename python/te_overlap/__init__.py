"""Run Transformer Engine's comm+GEMM overlap on te-overlap, without rebuilding TE.

Call `enable()` before the first import of `transformer_engine`, or start the program with
`te-overlap run -- COMMAND`.
"""

import ctypes
import os

from te_overlap import _command, _linker

__all__ = ["active", "calls", "enable"]

# One out-of-line member of each overlap class, with the same name in every supported TE.
_CLASS_SYMBOLS = (
    "_ZN18transformer_engine15CommOverlapCoreD2Ev",
    "_ZN18transformer_engine15CommOverlapBaseD2Ev",
    "_ZN18transformer_engine18CommOverlapP2PBaseD2Ev",
)
_OUR_SYMBOL = "nvte_overlap_version"
_TE_SYMBOL = "nvte_create_tensor"


def enable(library: str | os.PathLike[str] | None = None) -> None:
    """Make Transformer Engine use te-overlap in this process. Does nothing if it already does.

    `library` is the libte_overlap.so to load. The default is `TE_OVERLAP_LIBRARY` if that is set,
    and otherwise the one in this package that fits the installed TE.

    Raises RuntimeError if TE is already loaded with its own overlap module, or if no library fits.
    """
    if not _bound():
        if taken_by := _linker.file_defining(_CLASS_SYMBOLS[0]):
            raise RuntimeError(
                f"te_overlap.enable() came too late: {taken_by} is already loaded. Call it before "
                "anything imports transformer_engine, or start the program with "
                "`te-overlap run -- COMMAND`."
            )
        path = _command.checked_library(library)
        if path is None:
            return  # TE was built with te-overlap inside.
        _linker.load_globally(path)
        if not _bound():
            raise RuntimeError(f"{path} does not define TE's overlap classes")
    if reason := _mismatch():
        raise RuntimeError(reason)


def active() -> bool:
    """Whether TE's overlap classes bind to te-overlap in this process, and it fits that TE.

    The dynamic linker gives the answer, however te-overlap was loaded. Before TE is imported, it
    says what TE will bind to.
    """
    return _bound() and _mismatch() is None


def calls() -> int:
    """How many overlapped operations te-overlap has queued in this process."""
    address = _linker.address_of("nvte_overlap_calls")
    return int(ctypes.CFUNCTYPE(ctypes.c_uint64)(address)()) if address else 0


def _bound() -> bool:
    ours = _linker.file_defining(_OUR_SYMBOL)
    return ours is not None and all(_linker.file_defining(s) == ours for s in _CLASS_SYMBOLS)


def _mismatch() -> str | None:
    address = _linker.address_of("nvte_overlap_mismatch")
    if address is None or _linker.address_of(_TE_SYMBOL) is None:
        return None
    reason = ctypes.CFUNCTYPE(ctypes.c_char_p)(address)()
    return reason.decode() if reason else None
