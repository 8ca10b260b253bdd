"""The library's group for each process group, made at its first call and ending with it."""

import contextlib
import ctypes
import functools
import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from te_overlap import _library
from te_overlap._job import TimeoutFollower, is_end_of_recomputation
from te_overlap.torch import _native, _plain
from te_overlap.torch._operands import OPERATIONS

# Marks an exception whose call has been counted as refused.
_COUNTED = "_te_overlap_counted"
_RELEASE_CACHE = _native.ReleaseCache(torch.cuda.empty_cache)


class CallKind(NamedTuple):
    """`CallKind` in rust/c/src/break_even.rs. All ranks must give the same."""

    operation: str
    width: int
    element_bytes: int
    share: int
    operand_bytes: int


class Group:
    """Owns an `NVTEOverlapGroup`. It must not keep its process group alive."""

    def __init__(
        self, process_group: dist.ProcessGroup, device: torch.device, for_linears: bool
    ) -> None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "te-overlap: a group cannot be set up while a CUDA graph is being captured. Make "
                "the same call once before the capture"
            )
        if _library.plain_groups:
            # A failed call's traceback may hold a destroyed group, which must not go in mid-step.
            gc.collect()
        self._gpu = device.index if device.type == "cuda" else None
        self._handle = ctypes.c_void_p()
        self._bootstrap = _Bootstrap(weakref.ref(process_group), device)
        self._callback = _native.AllGather(self._bootstrap.all_gather)
        library = _native.library()
        create = library.nvte_overlap_group_create
        if for_linears:
            create = library.nvte_overlap_private_group_for_linears
        with contextlib.nullcontext() if self._gpu is None else torch.cuda.device(device):
            # Later the library asks for this when it runs out of memory.
            torch.cuda.empty_cache()
            status = create(
                self._handle,
                process_group.rank(),
                process_group.size(),
                _native.DEVICES[device.type],
                self._callback,
                None,
            )
        self._check(status)
        # At exit the library itself waits for queued work.
        weakref.finalize(self, _destroy, self._handle).atexit = False
        configure = functools.partial(library.nvte_overlap_private_group_configure, self._handle)
        configure(0, _RELEASE_CACHE)
        self._timeout = TimeoutFollower(process_group, lambda ms: configure(ms, _RELEASE_CACHE))
        self._matmul = library.nvte_overlap_private_matmul
        self._linear = library.nvte_overlap_private_linear
        self._has_plain_way = _plain.serves(process_group, device.type)
        self._break_even_rows: dict[CallKind, int] = {}
        # Whether this rank has left out a call since the library last compared the ranks' counts.
        self._has_skipped = False
        _library.plain_groups.add(self)

    def is_small(self, kind: CallKind, rows: int) -> bool:
        """Whether a call on all ranks' `rows` is to take the process group's collective.

        None does after a refusal: that collective would pass for the call that peers are still in.
        """
        if not self._has_plain_way or self._has_skipped:
            return False
        if (least := self._break_even_rows.get(kind)) is None:
            words = (ctypes.c_size_t * len(kind))(OPERATIONS.index(kind.operation), *kind[1:])
            ask, answer = _native.library().nvte_overlap_private_break_even, ctypes.c_size_t()
            self._check(ask(self._handle, words, answer))
            least = self._break_even_rows[kind] = answer.value
        return rows < least

    def queue(
        self, description: _native.Description, addresses: bytes, note: bytes, is_empty: bool
    ) -> None:
        """Queues `nvte_overlap_private_matmul`, which counts an empty call as skipped."""
        self._on_current_stream(self._matmul, description, addresses, note)
        self._has_skipped = is_empty

    def queue_pass(self, words: object, note: bytes) -> None:
        """Queues `nvte_overlap_private_linear`."""
        self._on_current_stream(self._linear, words, note)

    def _on_current_stream(self, run: Callable[..., int], *arguments: object) -> None:
        self._timeout.follow()
        if self._gpu is None:
            status = run(self._handle, *arguments, None)
        else:
            # As `torch.cuda.device` and `current_stream`, in a tenth of their time.
            before = torch._C._cuda_exchangeDevice(self._gpu)
            try:
                stream = torch._C._cuda_getCurrentRawStream(self._gpu)
                status = run(self._handle, *arguments, stream)
            finally:
                torch._C._cuda_maybeExchangeDevice(before)
        self._has_skipped = status != 0
        if status != 0:
            self._check(status, is_counted=True)

    def count_refusals(self, calls: int, reason: str) -> None:
        text, self._has_skipped = reason.encode(errors="replace"), True
        _native.library().nvte_overlap_private_group_refused(self._handle, calls, text)

    def _check(self, status: int, *, is_counted: bool = False) -> None:
        if error := _native.error_of(status):
            cause, self._bootstrap.error = self._bootstrap.error, None
            setattr(cause or error, _COUNTED, is_counted)
            raise cause or error


_UNWANTED: list[ctypes.c_void_p] = []


def _destroy(handle: ctypes.c_void_p) -> None:
    """Destroying waits for the GPU, which would spoil a capture, and garbage is collected at any
    time. So during one it is left until the next group goes."""
    _UNWANTED.append(handle)
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        while _UNWANTED:
            _native.library().nvte_overlap_group_destroy(_UNWANTED.pop())


@dataclass
class _Bootstrap:
    process_group: Callable[[], dist.ProcessGroup]
    device: torch.device
    # An exception cannot pass through the library, so it waits here.
    error: BaseException | None = None

    def all_gather(self, _user: None, mine: int, everyones: int, size: int) -> int:
        try:
            group = self.process_group()
            where = "cpu" if "cpu:" in dist.get_backend_config(group) else self.device
            # Gloo's threads could not write to an inference tensor.
            with torch.inference_mode(False):
                sent = _bytes_at(mine, size).to(where, copy=True)
                received = sent.new_empty(group.size() * size)
                dist.all_gather_into_tensor(received, sent, group)
                _bytes_at(everyones, len(received)).copy_(received)
        except BaseException as error:
            self.error = error
            return 1
        return 0


def _bytes_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


@dataclass
class _Groups:
    """Those of one process group."""

    # By the device, and by whether it is for the passes of linears.
    by_use: dict[tuple[torch.device, bool], Group] = field(default_factory=dict)
    # How many calls this rank has refused before they reached the library, and why it did the last.
    refusals: int = 0
    reason: str = ""


_GROUPS: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Groups]" = weakref.WeakKeyDictionary()


def named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def has_its_name(process_group: dist.ProcessGroup) -> bool:
    """The ops find a group by its name. A new `init_process_group` gives out the old ones again."""
    try:
        return named(process_group.group_name) is process_group
    except RuntimeError:
        return False


def of(process_group: dist.ProcessGroup, device: torch.device, for_linears: bool = False) -> Group:
    """All ranks must make their first call for a device together."""
    groups = _GROUPS.get(process_group) or _GROUPS.setdefault(process_group, _Groups())
    group = groups.by_use.get((device, for_linears))
    if group is None:
        group = Group(process_group, device, for_linears)
        if groups.refusals:
            group.count_refusals(groups.refusals, groups.reason)
        groups.by_use[device, for_linears] = group
        _free_when_destroyed(process_group)
    return group


def _free_when_destroyed(process_group: dist.ProcessGroup) -> None:
    """Freeing waits for the whole GPU, so it must not be left to the garbage collector: in the
    middle of a step it can deadlock with a pipeline's posted receive. `destroy_process_group` has
    no hook, but it drops the group's store, even while a model or mesh still refers to the group.
    """
    store = dist.distributed_c10d._get_process_group_store(process_group)
    weakref.finalize(store, _forget, weakref.ref(process_group)).atexit = False


def _forget(reference: Callable[[], dist.ProcessGroup | None]) -> None:
    if (process_group := reference()) is not None:
        _GROUPS.pop(process_group, None)


def count_skipped(process_group: dist.ProcessGroup, reason: str) -> None:
    """A rank that alone has left out a call is one behind. Its next must not pass for the call that
    its peers are in, so ranks that differ in this count get a report."""
    groups = _GROUPS.setdefault(process_group, _Groups())
    groups.refusals, groups.reason = groups.refusals + 1, reason
    for group in groups.by_use.values():
        group.count_refusals(1, reason)


def _count_refusal(process_group: dist.ProcessGroup, error: BaseException) -> None:
    if not getattr(error, _COUNTED, False):
        setattr(error, _COUNTED, True)
        count_skipped(process_group, f"{type(error).__name__}: {error}")


class Guard:
    """Surrounds all of a call. Any exception counts as a refusal, also a lack of memory, and only
    once however many guards it passes."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = process_group

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not is_end_of_recomputation(error):
            _count_refusal(self._process_group, error)


def refusal(process_group: dist.ProcessGroup, fault: str) -> ValueError:
    """Counts a refusal, which in compiled code no guard would, and returns the error to raise."""
    if torch.compiler.is_dynamo_compiling():
        # With `fullgraph` this is the error that the user sees.
        _count_if_tracing_ends(process_group.group_name)
        torch._dynamo.graph_break(msg=f"te-overlap: {fault}")
    error: ValueError = torch._disable_dynamo(_counted_error)(process_group, fault)
    return error


def _count_if_tracing_ends(name: str) -> None:
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    if tracer.one_graph:
        count_skipped(named(name), "torch.compile was given bad input")


# As `torch.compiler.assume_constant_result`, which would import Dynamo: it runs during the trace.
_count_if_tracing_ends._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _counted_error(process_group: dist.ProcessGroup, fault: str) -> ValueError:
    error = ValueError(f"te-overlap: {fault}")
    _count_refusal(process_group, error)
    return error
