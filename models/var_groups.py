"""The groups in which VAR samples the tokens of a scale, so that a token sees those of its neighbours that came before.

The paper has one group, and samples a scale's tokens independently. Four groups go by the parity of row and column.
Axes: b batch, l the tokens of all scales, n some of them, z a code's width.
"""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.quantiser import Quantiser

__all__ = ["Groups"]

TURNS = ((0, 2), (3, 1))  # by parity: one diagonal, and then the other
WINDOW = 3  # tokens a side


def turn_of(scale: int, row: int, column: int, groups: int) -> int:
    """The pass in which a token is sampled, counted over all scales."""
    if scale == 0:
        return 0
    return groups * scale + TURNS[row % 2][column % 2] % groups


class Groups(nn.Module):
    """It has no weights. The first scale has no input, and so is always one group."""

    turns: Tensor  # (l,): the pass in which each position is sampled
    order: Tensor  # (l,): the positions, by their turns
    around: Tensor  # (l, 9): the positions in each one's window, and l for those outside the map
    earlier: Tensor  # (l, 9): the same, and l for those that are not sampled yet

    def __init__(self, patch_nums: Sequence[int], count: int) -> None:
        super().__init__()
        if count not in (1, 4):
            raise ValueError(f"a scale has 1 or 4 groups, not {count}")
        self.count = count
        # With groups, an input is a window of the coarser scales' sum, and a window of the neighbours' codes.
        self.codes_per_input = 1 if count == 1 else 2 * WINDOW**2

        places = [(scale, y, x) for scale, side in enumerate(patch_nums) for y in range(side) for x in range(side)]
        turns = [turn_of(scale, y, x, count) for scale, y, x in places]
        order = sorted(range(len(places)), key=turns.__getitem__)
        self.lengths = []  # for each scale, the sizes of its groups
        for scale in range(len(patch_nums)):
            sizes = [turns.count(count * scale + group) for group in range(count)]
            self.lengths.append([size for size in sizes if size])

        position_of = {place: position for position, place in enumerate(places)}
        outside = len(places)  # the position of a row of zeros, which `forward` appends
        offsets = list(product(range(-(WINDOW // 2), WINDOW // 2 + 1), repeat=2))
        around = []
        earlier = []
        for (scale, y, x), turn in zip(places, turns, strict=True):
            window = [position_of.get((scale, y + dy, x + dx), outside) for dy, dx in offsets]
            around.append(window)
            earlier.append([other if other < outside and turns[other] < turn else outside for other in window])

        for name, values in dict(turns=turns, order=order, around=around, earlier=earlier).items():
            self.register_buffer(name, torch.tensor(values, device="cpu"), persistent=False)  # also in a meta model

    def forward(self, coarse: Tensor, codes: Tensor, positions: Tensor | slice) -> Tensor:
        """The transformer's input at `positions`: (b, n, z) for one group, and else (b, n, 18 z).

        coarse: (b, l, z), what the coarser scales add up to. codes: (b, l, z), of which only earlier groups are read.
        """
        if self.count == 1:
            return coarse[:, positions]
        windows = F.pad(coarse, (0, 0, 0, 1))[:, self.around[positions]]  # (b, n, 9, z)
        neighbours = F.pad(codes, (0, 0, 0, 1))[:, self.earlier[positions]]  # (b, n, 9, z)
        return torch.cat([windows, neighbours], 2).flatten(2)

    def teacher_input(self, quantiser: Quantiser, tokens: Tensor) -> Tensor:
        """(b, l) true tokens -> the input at every position after the first scale."""
        first = quantiser.lengths[0]
        coarse = F.pad(quantiser.teacher_input(tokens), (0, 0, first, 0))
        return self(coarse, quantiser.embedding(tokens), slice(first, None))
