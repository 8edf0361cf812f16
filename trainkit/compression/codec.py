"""Max-min quantisation of blocks of values to 1 to 8 bits, packed into bytes.

The method is that of CGX (Markov, Ramezanikebrya and Alistarh, 2022). A message is each block's (unit, lo) as two
float32, then the codes as a little-endian bit stream, padded to a multiple of 8 bytes. Code k stands for lo + k * unit.
"""

import torch
from torch import Tensor

CPU_TILE = 2**17  # values handled at a time on a CPU, so that the passes over them stay in its cache


def message_bytes(blocks: int, block_size: int, bits: int) -> int:
    return -(-blocks * (8 + block_size * bits // 8) // 8) * 8


def encode(blocks: Tensor, bits: int, generator: torch.Generator | None = None) -> Tensor:
    """(..., blocks, block size) float32 -> (..., bytes) messages. With a generator, rounding is stochastic.

    A block that holds inf or NaN keeps a non-finite range, so that it decodes as non-finite and a loss scaler sees it.
    """
    *messages, count, size = blocks.shape
    message = blocks.new_zeros(*messages, message_bytes(count, size, bits), dtype=torch.uint8)
    levels = 2**bits - 1
    for values, ranges, packed in _tiles(blocks, message, bits):
        lo = values.amin(-1, keepdim=True)
        unit = (values.amax(-1, keepdim=True) - lo) / levels
        shift = 0.5 if generator is None else torch.rand(values.shape, generator=generator, device=values.device)
        # In a constant block this is 0 / 0, which like any NaN becomes code 0. The cast to integers is the floor.
        codes = (values - lo).div_(unit).add_(shift).nan_to_num_(0, 0, 0).clamp_(0, levels)
        if bits == 1 and generator is None:
            # With only the extremes to send, error feedback diverges. Send each side's mean instead.
            ones = codes.floor_().sum(-1, keepdim=True)
            above = values - lo
            high = (above * codes).sum(-1, keepdim=True) / ones.clamp(min=1)
            low = (above * (1 - codes)).sum(-1, keepdim=True) / (size - ones)
            lo = lo + low
            unit = high - low
        ranges.copy_(torch.cat([unit, lo], -1))
        # A CPU converts float to int32 and on to uint8 several times faster than directly.
        packed.copy_(pack(codes.int().to(torch.uint8), bits))
    return message


def decode(message: Tensor, bits: int, out: Tensor) -> Tensor:
    """Fill `out`, (..., blocks, block size) float32, from (..., bytes) messages."""
    for values, ranges, packed in _tiles(out, message, bits):
        values.copy_(unpack(packed, bits)).mul_(ranges[..., :1]).add_(ranges[..., 1:])
    return out


def _tiles(blocks: Tensor, message: Tensor, bits: int) -> list[tuple[Tensor, ...]]:
    """Runs of blocks, each with views of its ranges and its codes in the message. A GPU takes all in one."""
    count, size = blocks.shape[-2:]
    ranges = message[..., : 8 * count].view(torch.float32).unflatten(-1, (count, 2))
    packed = message[..., 8 * count : count * (8 + size * bits // 8)].unflatten(-1, (count, -1))
    rows = count
    if blocks.device.type == "cpu":
        rows = max(1, CPU_TILE * count // blocks.numel())
    return list(zip(*(each.split(rows, -2) for each in (blocks, ranges, packed)), strict=True))


def _lanes(width: int, period: int) -> int:
    """A 64-bit mask with the low `width` bits set in every `period`."""
    return sum((2**width - 1) << start for start in range(0, 64, period))


def pack(codes: Tensor, bits: int) -> Tensor:
    """(rows, 8n) uint8 codes -> (rows, n * bits) bytes."""
    if bits == 8:
        return codes
    # Eight codes are one 64-bit word. Close the gaps within pairs, then fours, then all eight.
    words = codes.view(torch.int64)
    for group in (1, 2, 4):
        mask = _lanes(group * bits, 16 * group)
        words = (words & mask) | (words >> group * (8 - bits)) & (mask << group * bits)
    if bits in _WHOLE:
        return words.to(_WHOLE[bits]).view(torch.uint8)
    return words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """(rows, n * bits) bytes -> (rows, 8n) uint8 codes."""
    if bits == 8:
        return packed
    if bits in _WHOLE:
        words = packed.view(_WHOLE[bits]).long()  # the masks below drop the sign's extension
    else:
        padded = torch.nn.functional.pad(packed.unflatten(-1, (-1, bits)), (0, 8 - bits))
        words = padded.flatten(-2).view(torch.int64)
    for group in (4, 2, 1):
        mask = _lanes(group * bits, 16 * group)
        words = (words & mask) | (words & (mask << group * bits)) << group * (8 - bits)
    return words.view(torch.uint8)


_WHOLE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # widths at which eight codes fill an integer type
