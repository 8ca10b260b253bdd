"""Shrinks a result to a few thousand numbers, which bench/src/measure/check.rs compares.

A matrix is cut into blocks, and each block's elements, with random signs, are added into a few
sums. So every element counts, and two blocks' sums are about as far apart as the blocks are.
"""

import math

import torch

_BLOCKS_A_SIDE = 8
_SUMS_A_BLOCK = 64


def sketch(tensor: torch.Tensor) -> list[list[float | None]]:
    """Each block's sums, row by row, with None where one is not finite. A vector is one block."""
    blocks = [tensor]
    if tensor.dim() > 1:
        bands = tensor.chunk(_BLOCKS_A_SIDE)
        blocks = [block for band in bands for block in band.chunk(_BLOCKS_A_SIDE, -1)]
    generator, sums = torch.Generator(tensor.device).manual_seed(0), []
    for block in blocks:
        padded = torch.nn.functional.pad(block.flatten(), (0, -block.numel() % _SUMS_A_BLOCK))
        values = padded.float().view(-1, _SUMS_A_BLOCK)
        is_negated = torch.rand(values.shape, generator=generator, device=values.device) < 0.5
        sums.append(torch.where(is_negated, -values, values).sum(0))
    return [[it if math.isfinite(it) else None for it in row] for row in torch.stack(sums).tolist()]
