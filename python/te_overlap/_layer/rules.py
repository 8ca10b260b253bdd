"""Decides which of a module's overlaps a call may use. The rest take TE's ordinary path.

A decision rests only on what all ranks of a group share: the module's settings, the buffers' sizes,
the recipe, what needs a gradient, and the count of tokens. So they decide alike without a message.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

BLOCK = 128
# Added to a module's `ub_name` while its dgrad is reduce-scattered on its `_wgrad` buffer.
BORROWED = "_borrowed"

LINEAR_FLAGS = (
    "ub_overlap_ag_fprop",
    "ub_overlap_rs_fprop",
    "ub_overlap_ag_dgrad",
    "ub_overlap_rs_dgrad",
    "ub_bulk_dgrad",
    "ub_bulk_wgrad",
)
MLP_FLAGS = (
    "ub_overlap_ag",
    "ub_overlap_rs",
    "ub_overlap_rs_dgrad",
    "ub_bulk_dgrad",
    "ub_bulk_wgrad",
)
_BULK_FLAGS = frozenset({"ub_bulk_dgrad", "ub_bulk_wgrad"})
# These leave a gathered tensor in a buffer, or need the wgrad GEMM to run at once.
_FLAGS_TIED_TO_WGRAD = _BULK_FLAGS | {"ub_overlap_ag_dgrad", "ub_overlap_ag"}
_DGRAD_SCATTER_FLAGS = frozenset({"ub_bulk_wgrad", "ub_overlap_rs_dgrad"})
_BACKWARD_FLAGS = _BULK_FLAGS | {"ub_overlap_ag_dgrad", "ub_overlap_rs_dgrad"}

_DELAYED_WGRAD = "a delayed wgrad would read a buffer that later layers have overwritten"
_GATHERED_NORM = "LayerNormMLP would lose the gradient of its gathered norm output"
OTHER_GROUP = "the buffers join runs of consecutive ranks, and so would mix other groups' data"


class Format(Enum):
    """What the GEMMs' operands are in."""

    PLAIN = "unquantized GEMMs"
    FP8 = "FP8"
    BLOCK_FP8 = "block-scaled FP8"
    MXFP8 = "MXFP8"


class Operation(Enum):
    GATHER = auto()
    SCATTER = auto()
    # That of the output, which travels in FP8 if its buffer holds that.
    FPROP_SCATTER = auto()
    BULK_GATHER = auto()
    BULK_SCATTER = auto()
    # Formats with blocks gather the output's gradient a second time, column-wise, for the wgrad.
    SECOND_GATHER = auto()


# The buffers that each flag uses. `{}` stands for the module's `ub_name`.
_USES = {
    "ub_overlap_ag_fprop": {"{}_fprop": Operation.GATHER},
    "ub_overlap_rs_fprop": {"{}_fprop": Operation.FPROP_SCATTER},
    "ub_overlap_ag_dgrad": {"{}_dgrad": Operation.GATHER, "{}_wgrad": Operation.SECOND_GATHER},
    "ub_overlap_rs_dgrad": {"{}_dgrad": Operation.SCATTER},
    "ub_bulk_dgrad": {"{}_dgrad": Operation.BULK_GATHER},
    "ub_bulk_wgrad": {"{}_wgrad": Operation.BULK_SCATTER},
    "ub_overlap_ag": {
        "fc1_fprop": Operation.GATHER,
        "fc2_dgrad": Operation.GATHER,
        "fc2_wgrad": Operation.SECOND_GATHER,
    },
    "ub_overlap_rs": {"fc2_fprop": Operation.FPROP_SCATTER},
}
_SCATTERS = (Operation.SCATTER, Operation.FPROP_SCATTER, Operation.BULK_SCATTER)
# What a rank's share of the tokens must be a multiple of.
_ROW_MULTIPLE = {Format.PLAIN: 1, Format.FP8: 8, Format.BLOCK_FP8: BLOCK, Format.MXFP8: BLOCK}


class BufferFacts(NamedTuple):
    ranks: int
    width: int
    size_in_bytes: int
    holds_fp8: bool
    is_ring: bool


class Layer(NamedTuple):
    """A module in one call, all but the count of tokens."""

    name: str
    flags: frozenset[str]
    ranks: int
    width: int
    """Of the activations that are gathered or scattered."""
    inner_width: int
    """The weight's other dimension on this rank."""
    element_size: int
    """Of unquantized activations."""
    format: Format
    is_delayed_scaling: bool = False
    """Only that recipe makes a product in FP8, as a buffer with `fp8_buf` needs."""
    refusal: str = ""
    """Why the recipe cannot be overlapped at all, and the remedy."""
    can_borrow: bool = True
    """Whether TE finds its buffers by `name`, so that another name can lead to others."""
    is_frozen: bool = False
    skips_dgrad: bool = False
    delays_wgrad: bool = False
    returns_gathered_norm: bool = False


Changes = tuple[tuple[str, bool | str], ...]


class Rule(NamedTuple):
    """What to do with a layer. It holds only constants, so that torch.compile can keep it."""

    name: str
    capacity: int
    """The most tokens that overlap, or 0 if none do."""
    multiple: int
    """What the tokens must be a multiple of."""
    overlapped: Changes
    """The attributes that the module has during a call whose tokens fit."""
    ordinary: Changes
    """Those during any other call."""
    warnings: tuple[str, ...]
    borrows: bool = False


def hazard(
    flags: frozenset[str],
    is_frozen: bool,
    skips_dgrad: bool = False,
    delays_wgrad: bool = False,
    returns_gathered_norm: bool = False,
) -> str | None:
    """What TE would get wrong with these flags as they are. `decide` mends each of these."""
    if is_frozen and "ub_bulk_wgrad" in flags:
        return "with a frozen weight, TE would leave the dgrad unreduced"
    if delays_wgrad and not is_frozen and flags & _FLAGS_TIED_TO_WGRAD:
        return _DELAYED_WGRAD
    if returns_gathered_norm and flags & _DGRAD_SCATTER_FLAGS:
        return _GATHERED_NORM
    if skips_dgrad and not is_frozen and flags & {"ub_bulk_dgrad", "ub_overlap_ag_dgrad"}:
        return "with an input that needs no gradient, TE would skip the all-gather for the wgrad"
    return None


def decide(layer: Layer, buffers: Mapping[str, BufferFacts]) -> Rule:
    """`buffers` are those of the layer's quantization mode, by name."""
    ordinary = tuple((flag, False) for flag in sorted(layer.flags))
    if refusal := layer.refusal or _refusal(layer, buffers):
        return Rule(layer.name, 0, 1, ordinary, ordinary, (refusal,))

    flags, warnings = set(layer.flags), []
    if layer.delays_wgrad and not layer.is_frozen and flags & _FLAGS_TIED_TO_WGRAD:
        flags -= _FLAGS_TIED_TO_WGRAD
        warnings.append(
            f"{_DELAYED_WGRAD}. Turn delay_wgrad_compute off to overlap these all-gathers"
        )
    if layer.returns_gathered_norm and flags & _DGRAD_SCATTER_FLAGS:
        flags -= _DGRAD_SCATTER_FLAGS
        warnings.append(
            f"{_GATHERED_NORM}. Turn return_layernorm_output_gathered off to overlap its dgrad's "
            "reduce-scatter"
        )
    if layer.skips_dgrad:
        flags -= _BACKWARD_FLAGS  # TE would skip their collectives along with that GEMM.

    # With no wgrad GEMM to run beside, TE would leave the dgrad unreduced. The reduce-scatter moves
    # to the dgrad GEMM instead. It keeps its buffer, since in FP8 the dgrad's own holds bytes.
    wants_wgrad_buffer = layer.is_frozen and "ub_bulk_wgrad" in flags
    if layer.is_frozen:
        flags -= _BULK_FLAGS
    dgrad, wgrad = f"{layer.name}_dgrad", f"{layer.name}_wgrad"
    if "ub_overlap_rs_dgrad" in flags and not _serves(buffers.get(dgrad), Operation.SCATTER, layer):
        wants_wgrad_buffer = True
    borrows = (
        wants_wgrad_buffer
        and layer.can_borrow
        and _serves(buffers.get(wgrad), Operation.SCATTER, layer)
    )
    if borrows:
        flags.add("ub_overlap_rs_dgrad")
        buffers = {**buffers, dgrad: buffers[wgrad]}

    capacities = []
    for flag in sorted(flags):
        uses = _uses(flag, layer)
        if unfit := [name for name in uses if not _serves(buffers.get(name), uses[name], layer)]:
            flags.remove(flag)
            warnings.append(
                f"{flag} does not go with how initialize_ub() made {unfit[0]}. Make the module's "
                "options and ub_cfgs (--tp-comm-overlap-cfg) agree"
            )
        else:
            capacities += [_capacity(buffers[name], uses[name], layer) for name in uses]

    changes: Changes = tuple((flag, flag in flags) for flag in sorted(flags ^ layer.flags))
    if borrows:
        changes += (("ub_name", layer.name + BORROWED),)
    multiple = layer.ranks * _ROW_MULTIPLE[layer.format]
    capacity = min(capacities, default=0)
    return Rule(layer.name, capacity, multiple, changes, ordinary, tuple(warnings), borrows)


def too_many(rule: Rule, subject: str, tokens: str) -> str:
    return (
        f"{subject} was given {tokens} tokens, and the buffers hold {rule.capacity}. Set "
        "TE_OVERLAP_MAX_TOKENS to the most that a micro-batch has"
    )


def uneven(rule: Rule, subject: str, tokens: str) -> str:
    return (
        f"{subject} was given {tokens} tokens, which this format cannot cut among the ranks. Pad "
        f"each micro-batch to a multiple of {rule.multiple} tokens"
    )


def _refusal(layer: Layer, buffers: Mapping[str, BufferFacts]) -> str | None:
    """Why no call of this layer can be overlapped, and the remedy."""
    if not buffers:
        mode = "NONE" if layer.format is Format.PLAIN else "FP8"
        return (
            f"initialize_ub() made no buffers for {layer.format.value}. Add "
            f"UserBufferQuantizationMode.{mode} to its quantization_modes"
        )
    buffer = next(iter(buffers.values()))
    if (layer.ranks, layer.width) != (buffer.ranks, buffer.width):
        return (
            f"a layer of width {layer.width} on {layer.ranks} ranks met buffers of width "
            f"{buffer.width} on {buffer.ranks}. Only layers that match initialize_ub() overlap"
        )
    has_blocks = layer.format in (Format.BLOCK_FP8, Format.MXFP8)
    if has_blocks and (layer.width % BLOCK or layer.inner_width % BLOCK):
        return (
            f"{layer.format.value} cannot be cut with a weight of {layer.inner_width} x "
            f"{layer.width} on each rank. Make both multiples of {BLOCK}"
        )
    return None


def _uses(flag: str, layer: Layer) -> dict[str, Operation]:
    has_blocks = layer.format in (Format.BLOCK_FP8, Format.MXFP8)
    return {
        name.format(layer.name): operation
        for name, operation in _USES[flag].items()
        if has_blocks or operation is not Operation.SECOND_GATHER
    }


def _moves_fp8(buffer: BufferFacts, operation: Operation, layer: Layer) -> bool:
    if operation is Operation.FPROP_SCATTER:
        return buffer.holds_fp8 and layer.is_delayed_scaling
    return layer.format is not Format.PLAIN and operation not in _SCATTERS


def _serves(buffer: BufferFacts | None, operation: Operation, layer: Layer) -> bool:
    if buffer is None or buffer.holds_fp8 != _moves_fp8(buffer, operation, layer):
        return False
    takes_either_class = operation in (Operation.SCATTER, Operation.FPROP_SCATTER)
    return takes_either_class or buffer.is_ring == (operation is Operation.GATHER)


def _capacity(buffer: BufferFacts, operation: Operation, layer: Layer) -> int:
    element_size = 1 if _moves_fp8(buffer, operation, layer) else layer.element_size
    return buffer.size_in_bytes // (layer.width * element_size)
