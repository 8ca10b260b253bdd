"""Questions to the dynamic linker about the global scope, where TE's extensions find their core.

The scope only grows at its end and the first definition of a name wins, so a look-up made now gives
the definition that an extension has bound to, or will bind to.
"""

import ctypes
import os


class _SymbolInfo(ctypes.Structure):
    """Dl_info of <dlfcn.h>."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


_process = ctypes.CDLL(None)
_dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", _process))
_dlerror = ctypes.CFUNCTYPE(ctypes.c_char_p)(("dlerror", _process))
_dladdr = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(_SymbolInfo))(
    ("dladdr", _process)
)


def load_globally(path: str) -> None:
    """Add a library to the global scope, leaving its calls into TE to be bound at first use."""
    # ctypes.CDLL always adds RTLD_NOW, which fails while TE is not loaded.
    if not _dlopen(os.fsencode(path), os.RTLD_GLOBAL | os.RTLD_LAZY):
        raise RuntimeError(f"cannot load te-overlap's library: {os.fsdecode(_dlerror())}")


def address_of(symbol: str) -> int | None:
    """The address of the first definition of `symbol`."""
    try:
        return ctypes.cast(_process[symbol], ctypes.c_void_p).value
    except AttributeError:
        return None


def file_defining(symbol: str) -> str | None:
    """The file that holds the first definition of `symbol`."""
    address, info = address_of(symbol), _SymbolInfo()
    if address is None or not _dladdr(address, ctypes.byref(info)):
        return None
    return os.fsdecode(info.file)
