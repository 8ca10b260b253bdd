"""The functions of te_overlap.h, and which file TE's overlap classes bind to."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _linker

# One out-of-line member of each overlap class, with the same name in every supported TE.
_CLASS_SYMBOLS = (
    "_ZN18transformer_engine15CommOverlapCoreD2Ev",
    "_ZN18transformer_engine15CommOverlapBaseD2Ev",
    "_ZN18transformer_engine18CommOverlapP2PBaseD2Ev",
)
_TE_SYMBOL = "nvte_create_tensor"
_OUR_SYMBOL = "nvte_overlap_version"
# The copies that `without_te` has loaded, which are not in the global scope.
_private: list[ctypes.CDLL] = []
# The groups that `te_overlap.torch` is serving.
plain_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()


def function(
    name: str,
    result: Any,
    *parameters: Any,
    may_block: bool = False,
    library: ctypes.CDLL | None = None,
) -> Callable[..., Any]:
    """`nvte_overlap_<name>` of `library`, or else in the global scope, with these ctypes.

    It keeps the GIL unless it may block.
    """
    function_type = ctypes.CFUNCTYPE if may_block else ctypes.PYFUNCTYPE
    return function_type(result, *parameters)(
        (f"nvte_overlap_{name}", library or ctypes.CDLL(None))
    )


def file_with_classes() -> str | None:
    """The file whose overlap classes are in force, be they TE's or ours."""
    return _linker.file_defining(_CLASS_SYMBOLS[0])


def bound_file() -> str | None:
    """The file that holds te-overlap, if all of TE's overlap classes bind to it."""
    ours = _linker.file_defining(_OUR_SYMBOL)
    return ours if all(_linker.file_defining(name) == ours for name in _CLASS_SYMBOLS) else None


def is_inside_te() -> bool:
    """Whether te-overlap is built into the TE that is loaded."""
    ours = bound_file()
    return ours is not None and ours == _linker.file_defining(_TE_SYMBOL)


def version() -> str:
    return str(function("version", ctypes.c_char_p)().decode())


def mismatch() -> str | None:
    """Why the bound library does not fit the TE in the process."""
    if _linker.address_of(_TE_SYMBOL) is None:
        return None
    reason = function("mismatch", ctypes.c_char_p)()
    return reason.decode() if reason else None


def without_te() -> ctypes.CDLL:
    """A library with the functions of matmul.h: the one in the process, or else a new copy.

    A new copy is loaded with RTLD_LOCAL, or it would replace the classes of a TE imported later.
    """
    if _linker.address_of(_OUR_SYMBOL) is not None:
        return ctypes.CDLL(None)
    # These functions are the same in the libraries for all layouts of TE.
    packaged = max((Path(__file__).parent / "lib").glob("*/libte_overlap.so"), default=None)
    named = os.environ.get("TE_OVERLAP_LIBRARY")
    path = os.path.abspath(named) if named else packaged
    if path is None:
        raise RuntimeError("te-overlap's library is missing. Install te-overlap with pip.")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(f"cannot load te-overlap's library: {error}") from None
    if not hasattr(library, _OUR_SYMBOL):
        raise RuntimeError(f"{path} is not te-overlap's library")
    _private.append(library)
    return library


def copies() -> list[ctypes.CDLL]:
    """Each copy of the library in the process, once. Any in the global scope comes first."""
    # The library carries a copy of this file too, which has loaded none.
    loaded = list(getattr(sys.modules.get("te_overlap._library"), "_private", ()))
    if _linker.address_of(_OUR_SYMBOL) is not None:
        loaded.insert(0, ctypes.CDLL(None))
    return list({ctypes.cast(it[_OUR_SYMBOL], ctypes.c_void_p).value: it for it in loaded}.values())


def calls() -> int:
    """The operations that all copies of the library in the process have queued."""
    return sum(function("calls", ctypes.c_uint64, library=it)() for it in copies())
