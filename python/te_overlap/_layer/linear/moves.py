"""Lets backward passes work for each other, where that is safe. The library decides if it pays.

fc2 may hold its wgrad back for proj's pass, and proj for qkv's. fc1 may gather qkv's input. Layers
pair up in the forward pass, so it does not matter in which order a pipeline runs their backward.

No result depends on the partner's pass ever running:

- A held wgrad has an autograd node of its own, `_Release`, which leads to the weight. So hooks on
  the weight, such as DDP's, wait for that node and its stream. It runs the wgrad if no pass has.
- Data that waits in a buffer has a `tenant` there, which any other user of the buffer moves out.
"""

import collections
import weakref
from ctypes import addressof
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _current_graph_task_id, _will_engine_execute_node
from torch._C._autograd import _get_sequence_nr, _top_saved_tensors_default_hooks

from . import native
from .native import Kind

_HELPS = {"fc2": "proj", "proj": "qkv", "fc1": "qkv"}
_HELPERS = {name: [it for it in _HELPS if _HELPS[it] == name] for name in _HELPS.values()}

# How many passes have run here, and how many of each move they have made.
counts: collections.Counter[str] = collections.Counter()


# For each name, the latest forward call that a linear of that name has yet to pair up with: the
# number of the autograd node before its own, and the call itself if the library has run it.
_unpaired: dict[str, tuple[int, Any]] = {}


class _HeldWgrad(NamedTuple):
    call: Any
    x: Tensor | None
    x_version: int
    other_tensors: list[Any]
    """The first is the wgrad's target."""
    graph_task: int


def allocate(size: int, beside: Tensor) -> Tensor:
    """At least `size` bytes on the device of a tensor, whose elements have two bytes or more."""
    return beside.new_empty(-(-size // beside.itemsize))


class Member:
    """A linear's part in the moves. A subclass sets `linear` and `stream`."""

    linear: Any
    stream: int

    # Weak references: to its node, to its `_Release` node, and to the layers on either side.
    node: Any = None
    release: Any = None
    earlier: Any = None
    later: Any = None
    saved: Tensor | None = None
    """The block with its input, until its backward pass, if another layer may read it there."""
    held: _HeldWgrad | None = None
    gathered_in: int | None = None
    """The backward call in which a later layer has gathered its input."""
    unreleased: Tensor | None = None
    """The gradient that its `_Release` will give the weight."""

    def enter(self, node: Any, saved: Tensor | None) -> None:
        """Comes once `node` has saved the block `saved` for the backward pass."""
        self.node = weakref.ref(node)
        # A hook may offload a saved tensor, or drop it until it is recomputed.
        if self.linear.is_column and _top_saved_tensors_default_hooks(False) is None:
            self.saved = saved

    def run_backward(self, call: Any, fc1: Any, x: Tensor | None, others: list[Any]) -> None:
        """Queues the backward pass. `x` and `others` are the tensors that its wgrad uses.

        `fc1` is the call of any layer whose SwiGLU was its input.
        """
        task, linear, words = _current_graph_task_id(), self.linear, [0, 0, 0, 0]
        scratch_size = linear.description.backward
        if fc1 is not None:
            words[3] = addressof(fc1)
            scratch_size += linear.description.with_swiglu
        if self.gathered_in == task:
            words[2] = 1
            counts["early gather"] += 1
        linear.gather_buffer.shape.vacate()
        self.saved = self.held = None
        if (later := self.later and self.later()) and later.held and later.held.graph_task == task:
            taken = later._take_held()
            words[0] = addressof(taken.call)
            counts["wgrad for a later layer"] += 1
        if earlier := self.earlier and self._earlier_to_help():
            offered = native.Call(*earlier.linear.backward_words)
            words[1] = addressof(offered)
            if not self.release:
                earlier.linear.gather_buffer.shape.vacate()
                offered.saved = earlier.saved.data_ptr()
        counts["backward"] += 1
        if not native.run(Kind.BACKWARD, call, scratch_size, self.stream, *words):
            return
        if self.release:
            # An alias keeps the memory, even if its owner points the tensor elsewhere.
            alias, version = (None, 0) if x is None else (x.detach(), x._version)
            self.held = _HeldWgrad(call, alias, version, others, task)
            earlier.later = linear.gather_buffer.shape.tenant = weakref.ref(self)
        else:
            earlier.gathered_in, earlier.linear.gather_buffer.shape.tenant = task, self.earlier

    def hand_over(self, dweight: Tensor | None) -> Tensor | None:
        """What its own node returns for the weight. Any `_Release` returns `dweight` instead.

        A hook may run on another stream, which waits only for the nodes that give it a gradient.
        """
        if not self.release:
            return dweight
        self.unreleased = dweight
        return None

    def _earlier_to_help(self) -> Any:
        """The paired layer, if its pass will run in this backward call and on this stream."""
        earlier = self.earlier()
        if earlier is None or earlier.stream != self.stream or not _will_run(earlier.node):
            return None
        return (
            earlier
            if (_will_run(self.release) if self.release else earlier.saved is not None)
            else None
        )

    def leave_buffer(self) -> None:
        self.gathered_in = None
        if self.held and not self.held.call.gathered_copy:
            copy = allocate(self.linear.description.gathered, self.held.other_tensors[0])
            self.held.call.gathered_copy = copy.data_ptr()
            self.held.other_tensors.append(copy)
            native.run(
                Kind.COPY_GATHERED, self.held.call, 0, native.current_stream(self.linear.device)
            )
            counts["copy out of a buffer"] += 1

    def run_held_wgrad(self) -> None:
        taken = self._take_held()
        native.run(Kind.WGRAD, taken.call, self.linear.description.backward, self.stream)
        counts["wgrad by itself"] += 1

    def _take_held(self) -> _HeldWgrad:
        held, self.held = self.held, None
        assert held
        if held.x is not None:
            if held.x._version != held.x_version:
                raise RuntimeError("te-overlap: a linear's input was changed before its wgrad")
            held.call.x = held.x.data_ptr()
        return held


def _will_run(reference: Any) -> bool:
    return bool(reference and (node := reference()) and _will_engine_execute_node(node))


def applier(function: Any) -> Any:
    """`function.apply`, without the Python that prepares for torch.func's transforms."""
    return super(torch.autograd.Function, function).apply


class _Release(torch.autograd.Function):  # type: ignore[misc]
    """Lets a weight's gradient count as ready. Its result goes into the linear's node."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, member: Member | None) -> Tensor:
        ctx.member = member
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=weight.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        if not (member := ctx.member):
            return None, None
        if member.held:
            member.run_held_wgrad()
        # Autograd would copy a gradient that has another owner.
        dweight, member.unreleased = member.unreleased, None
        return dweight, None


_release = applier(_Release)


class _Tie(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, _token: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.view_as(x)

    @staticmethod
    def backward(_ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, None]:
        return dx, None


def tie(x: Tensor, token: Tensor) -> Tensor:
    """`x`, for a call that the library does not run, with the token of `pair`."""
    return _Tie.apply(x, token)


def pair(name: str, member: Member | None, weight: Tensor, may_hold: bool) -> Tensor | None:
    """Enters a forward call that needs gradients. Any token must become an input of its node.

    `member` is None for a call that the library does not run, such as one with too many tokens. It
    still gets a `_Release`: data-parallel ranks must see their weights' hooks in one order, or
    their reductions would not match.
    """
    (number, earlier), token = _unpaired.pop(name, (None, None)), None
    if may_hold and number is not None:
        token = _release(weight, member)
        # Of the nodes that are ready, autograd runs the one with the highest number.
        node = token.grad_fn
        node._set_sequence_nr(number)
        if member:
            member.earlier, member.release = earlier, weakref.ref(node)
    elif member and name == "fc1" and member.linear.is_column:
        member.earlier = earlier
    if name in _HELPERS:
        if not _get_sequence_nr():  # A thread's first node would have no number before it.
            torch.zeros(1, requires_grad=True).neg()
        place = _get_sequence_nr() - 1, member and weakref.ref(member)
        _unpaired.update(dict.fromkeys(_HELPERS[name], place))
    return token
