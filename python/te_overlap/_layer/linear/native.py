"""The library's entries to rust/linear. rust/bridge/src/linear.rs says what each word holds."""

import ctypes
import json
from enum import IntEnum
from typing import Any

import torch

from ... import _library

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
    _check(_describe(json.dumps(linear).encode(), ctypes.addressof(made), ctypes.sizeof(made)))
    return made


def current_stream(device: torch.device) -> int:
    return 0 if device.index is None else int(torch._C._cuda_getCurrentRawStream(device.index))


def allocate(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def run(kind: Kind, call: Any, scratch_size: int, device: torch.device, **more: int) -> bool:
    """Queues a pass on the current stream. Returns whether it has helped an earlier layer."""
    scratch = allocate(scratch_size, device)
    queued = _Pass(
        kind=kind,
        call=ctypes.addressof(call),
        scratch=scratch.data_ptr(),
        stream=current_stream(device),
        **more,
    )
    _check(_run(ctypes.addressof(queued)))
    return bool(queued.has_helped)
