"""The library's report, and what only Python can tell it: the calls that never reach it."""

import atexit
import ctypes
import functools
from ctypes import c_bool, c_char_p, c_size_t, c_void_p

from . import _library

# A layer's name, or the shape of a weight that has none.
Layer = str | tuple[int, int]

_Take = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t)
# The library bounds its own entries, but not the names that callers come up with.
_MAX_HANDLES = 4096


class Ledger:
    """Counts the calls of a PyTorch job that do not overlap, in one copy of the library."""

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        """The default is the copy that TE's classes bind to."""
        import torch

        function = functools.partial(_library.function, library=library)
        self._named = function("private_layer_named", c_void_p, c_char_p)
        self._of_weight = function("private_layer_of_weight", c_void_p, c_size_t, c_size_t)
        self._find = function("private_fall_back", c_void_p, c_void_p, c_char_p)
        self._count = function("private_count_fall_back", None, c_void_p, c_void_p)
        self._note = function("private_note_fall_back", None, c_void_p)
        self._has_cuda, self._native = torch.cuda.is_initialized, torch._C
        # Has the job say at its end if nothing has overlapped.
        self.expect_calls = functools.cache(function("private_expect_calls", None))
        # The library's handle of a layer, which lasts as long as the process.
        self.layer = functools.lru_cache(_MAX_HANDLES)(self._layer)
        self._fall_back = functools.lru_cache(_MAX_HANDLES)(self._new_fall_back)

    def _layer(self, layer: Layer) -> int:
        is_named = isinstance(layer, str)
        return int(self._named(_bytes(layer)) if is_named else self._of_weight(*layer))

    def _new_fall_back(self, layer: Layer, reason: str) -> int:
        return int(self._find(self.layer(layer), _bytes(reason)))

    def count(self, layer: Layer, reason: str) -> None:
        """One call, or one in each replay of the graph that is being captured."""
        stream = self._native._cuda_getCurrentRawStream(-1) if self._has_cuda() else 0
        self._count(self._fall_back(layer, reason), stream)

    def note(self, layer: Layer, reason: str) -> None:
        """For calls that will run no Python of ours, such as compiled ones."""
        self._note(self._fall_back(layer, reason))


def _bytes(text: object) -> bytes:
    return str(text).encode(errors="replace")


def _report_of(library: ctypes.CDLL, as_json: bool, others: bytes = b"[]") -> bytes:
    ask = _library.function("private_report", c_bool, c_bool, c_char_p, _Take, library=library)
    texts: list[bytes] = []
    if not ask(as_json, others, _Take(lambda *text: texts.append(ctypes.string_at(*text)))):
        raise RuntimeError(f"te-overlap: {texts[0].decode()}")
    return texts[0]


def _reports_of(libraries: list[ctypes.CDLL]) -> bytes:
    return b"[%b]" % b",".join(_report_of(library, as_json=True) for library in libraries)


def report(as_json: bool) -> str:
    first, *others = _library.copies() or [_library.without_te()]
    return _report_of(first, as_json, _reports_of(others)).decode()


@functools.cache
def summarize_at_exit() -> None:
    """The library says nothing in a process that has had no use for it, or in a forked child."""
    atexit.register(_end_job)


def _end_job() -> None:
    # TE may have another version of te-overlap built in.
    if copies := [it for it in _library.copies() if hasattr(it, "nvte_overlap_private_end_job")]:
        first, *others = copies
        _library.function("private_end_job", None, c_char_p, library=first)(_reports_of(others))
        for other in others:
            _library.function("private_skip_ending", None, library=other)()
