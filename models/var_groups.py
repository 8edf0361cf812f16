"""The groups in which VAR samples the tokens of a scale, so that a token sees those of its neighbours that came before.

The paper has one group, and samples a scale's tokens independently. Four groups go by the parity of row and column.
Axes: b batch, l the tokens of all scales, n some of them, z a code's width.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.quantiser import Quantiser

__all__ = ["Groups"]

TURNS = ((0, 2), (3, 1))  # by parity: one diagonal, and then the other
WINDOW = 3  # tokens a side


def turn_of(row: int, column: int, groups: int) -> int:
    return TURNS[row % 2][column % 2] % groups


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
        self.codes_per_input = 1 if count == 1 else 2 * WINDOW**2
        places = [(scale, y, x) for scale, side in enumerate(patch_nums) for y in range(side) for x in range(side)]
        turns = [count * scale + turn_of(y, x, count) if scale else 0 for scale, y, x in places]
        self.lengths = [  # of each scale's groups
            [turns.count(turn) for turn in range(count * scale, count * (scale + 1)) if turn in turns]
            for scale in range(len(patch_nums))
        ]

        numbers = {place: number for number, place in enumerate(places)}
        outside = len(places)
        reach = range(-(WINDOW // 2), WINDOW // 2 + 1)
        around = [[numbers.get((k, y + dy, x + dx), outside) for dy in reach for dx in reach] for k, y, x in places]
        earlier = [
            [other if other < outside and turns[other] < turn else outside for other in window]
            for turn, window in zip(turns, around, strict=True)
        ]
        order = sorted(range(len(places)), key=turns.__getitem__)
        for name, values in dict(turns=turns, order=order, around=around, earlier=earlier).items():
            self.register_buffer(name, torch.tensor(values, device="cpu"), persistent=False)  # also in a meta model

    def forward(self, coarse: Tensor, codes: Tensor, positions: Tensor | slice) -> Tensor:
        """The transformer's input at `positions`: (b, n, z) for one group, and else (b, n, 18 z).

        coarse: (b, l, z), what the coarser scales add up to. codes: (b, l, z), of which only earlier groups are read.
        """
        if self.count == 1:
            return coarse[:, positions]
        windows = F.pad(coarse, (0, 0, 0, 1))[:, self.around[positions]]
        neighbours = F.pad(codes, (0, 0, 0, 1))[:, self.earlier[positions]]
        return torch.cat([windows, neighbours], 2).flatten(2)

    def teacher_input(self, quantiser: Quantiser, tokens: Tensor) -> Tensor:
        """(b, l) true tokens -> the input at every position after the first scale."""
        first = quantiser.lengths[0]
        coarse = F.pad(quantiser.teacher_input(tokens), (0, 0, first, 0))
        return self(coarse, quantiser.embedding(tokens), slice(first, None))
