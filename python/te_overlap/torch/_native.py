"""The functions and types of matmul.h and the library's private ones, for ctypes."""

import ctypes
import functools
import math
import struct
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p

import torch

from te_overlap import _library, _monitoring

DEVICES = {"cuda": 0, "cpu": 1}
TYPES = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.float8_e4m3fn: 4,
    torch.float8_e5m2: 5,
}
_ROW_MAJOR, _COLUMN_MAJOR = 0, 1
ROW_SCALES, FAST_ACCUMULATION = 1, 2
_SUCCESS, _INVALID = 0, 1

AllGather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
ReleaseCache = ctypes.CFUNCTYPE(None)


class Matrix(ctypes.Structure):
    """One that is all zeros stands for none."""

    _fields_ = (
        ("data", c_void_p),
        ("rows", c_int64),
        ("cols", c_int64),
        ("type", c_int),
        ("layout", c_int),
        ("scale", c_void_p),
    )


class Description(ctypes.Structure):
    """`Description` in rust/c/src/for_python.rs."""

    _fields_ = (("collective", c_int), ("flags", c_uint), ("matrices", Matrix * 5))


# Packs the address of each matrix of a description, and after each that of its scale. Last
# comes the handle of the call's layer, or 0.
addresses = struct.Struct("11P").pack


def rows(tensor: torch.Tensor | None) -> Matrix:
    """The rows of a tensor that has no gaps, in their order in memory."""
    if tensor is None:
        return Matrix()
    *leading, width = tensor.shape
    return Matrix(None, math.prod(leading), width, TYPES[tensor.dtype], _ROW_MAJOR)


def weight(tensor: torch.Tensor) -> Matrix:
    """`tensor` must be contiguous, or the transpose of one that is."""
    matrix = rows(tensor)
    if tensor.T.is_contiguous():
        matrix.layout = _COLUMN_MAJOR
    return matrix


@functools.cache
def library() -> ctypes.CDLL:
    """Its functions release the GIL, since some wait for other ranks."""
    loaded = _library.without_te()
    _monitoring.summarize_at_exit()
    signatures: dict[str, list[type]] = {
        "group_create": [POINTER(c_void_p), c_int, c_int, c_int, AllGather, c_void_p],
        "group_destroy": [c_void_p],
        "private_matmul": [c_void_p, POINTER(Description), c_char_p, c_char_p, c_void_p],
        "private_group_for_linears": [POINTER(c_void_p), c_int, c_int, c_int, AllGather, c_void_p],
        "private_linear": [c_void_p, c_void_p, c_char_p, c_void_p],
        "private_break_even": [c_void_p, c_void_p, POINTER(c_size_t)],
        "private_group_refused": [c_void_p, c_uint64, c_char_p],
        "private_group_configure": [c_void_p, c_uint64, ReleaseCache],
    }
    for name, parameters in signatures.items():
        getattr(loaded, f"nvte_overlap_{name}").argtypes = parameters
    loaded.nvte_overlap_last_error.restype = c_char_p
    loaded.nvte_overlap_group_destroy.restype = None
    return loaded


@functools.cache
def ledger() -> _monitoring.Ledger:
    return _monitoring.Ledger(library())


def error_of(status: int) -> Exception | None:
    """The exception for a status that this thread has just been given."""
    if status == _SUCCESS:
        return None
    text = library().nvte_overlap_last_error().decode(errors="replace")
    return ValueError(text) if status == _INVALID else RuntimeError(text)
