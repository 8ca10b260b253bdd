"""The library's entries to rust/linear. rust/bridge/src/linear.rs says what each word holds."""

import ctypes
import json
from ctypes import addressof
from enum import IntEnum
from typing import Any

from torch._C import _cuda_cudaCachingAllocator_raw_alloc as _allocate
from torch._C import _cuda_cudaCachingAllocator_raw_delete as _free
from torch._C import _cuda_getCurrentRawStream as current_stream

from ... import _library

__all__ = ["Call", "Kind", "current_stream", "describe", "run"]

_text, _address = ctypes.c_char_p, ctypes.c_void_p
_describe = _library.function("private_describe_linear", _text, _text, _address, ctypes.c_size_t)
_run = _library.function("private_run_linear", _text, _address, may_block=True)


def _words(name: str, fields: list[str], *more: tuple[str, Any]) -> Any:
    members = [(field, ctypes.c_size_t) for field in fields] + list(more)
    return type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})


_call, _pass, _sizes = json.loads(_library.function("private_linear_fields", _text)())
Call = _words("Call", _call)
_Pass = _words("Pass", _pass)
_Description = _words("Description", _sizes, ("rest", ctypes.c_size_t * 32))


class Kind(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    WGRAD = 2
    COPY_GATHERED = 3


def _check(refusal: bytes | None) -> None:
    if refusal:
        raise RuntimeError(refusal.decode(errors="replace"))


def describe(**linear: Any) -> Any:
    """A checked `Linear` of rust/linear. Its attributes are the `Sizes`."""
    made = _Description()
    _check(_describe(json.dumps(linear).encode(), addressof(made), ctypes.sizeof(made)))
    return made


def run(kind: Kind, call: Any, scratch_size: int, stream: int, *others: int) -> bool:
    """Queues a pass on the current device. Returns whether it has helped an earlier layer.

    `others` are the words `later`, `earlier`, `is_gathered` and `fc1`.
    """
    # PyTorch's allocator orders this memory's next use after the stream's work, as for a tensor.
    scratch = _allocate(scratch_size, stream)
    try:
        queued = _Pass(kind, addressof(call), scratch, stream, *others)
        _check(_run(addressof(queued)))
    finally:
        _free(scratch)
    return bool(queued.has_helped)
