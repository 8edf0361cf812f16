"""The continual transformer's attention: softmax, linear (Katharopoulos et al. 2020) or Performer's (FAVOR+).

Train tokens attend causally. A test example is a chunk of j tokens, which sees some of the train tokens and itself.
Axes: b episodes, h heads, p train tokens, m test examples, j a chunk's tokens, e a head's width.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor, nn

from models.meta.common import MetaConfig
from models.precision import full_precision

__all__: list[str] = []

EPSILON = 1e-9  # as upstream: beside stabilised features it is not negligible


class Sight(NamedTuple):
    """What each test token may attend to."""

    train: Tensor | None  # (b, 1, m, 1, p), or None for all
    chunk: Tensor  # (b or 1, 1, 1, j, j)


class RandomFeatures(nn.Module):
    feature_map_calls: Tensor  # the training steps so far

    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        self.feature_map = nn.Module()
        self.register_buffer("feature_map_calls", torch.tensor(0))
        self.feature_map.register_buffer("omega", torch.empty(config.qk_dim, config.favor_dim // 2))
        self.redraw()

    def redraw(self, generator: torch.Generator | None = None) -> None:
        omega = self.feature_map.get_buffer("omega")
        for block in omega.split(len(omega), 1):  # orthogonal directions, with the lengths of Gaussian vectors
            square = torch.randn(len(omega), len(omega), generator=generator)
            block.copy_((torch.linalg.qr(square).Q * square.norm(dim=1))[:, : block.shape[1]])

    def forward(self, z: Tensor) -> Tensor:
        """(b, h, all tokens, e) -> (b, h, all tokens, favor_dim)."""
        z = z * self.config.qk_dim**-0.25
        squares = z.square().sum(-1, keepdim=True)
        offset = squares / 2 + math.log(self.config.favor_dim) / 2
        if self.config.favor_stabilize:
            offset = offset + squares.amax(2, keepdim=True)  # as upstream: over the test tokens too
        projected = z @ self.feature_map.get_buffer("omega")
        return (torch.cat([projected, -projected], -1) - offset).exp()


class Attention(nn.Module):
    def __init__(self, config: MetaConfig) -> None:
        super().__init__()
        self.config = config
        self.is_softmax = config.tf_attn == "vanilla"
        heads = config.tf_heads
        self.widths = [heads * config.qk_dim, heads * config.qk_dim, heads * config.v_dim]
        self.qkv_linear = nn.Linear(config.hidden_dim, sum(self.widths))
        if config.tf_attn == "favor":
            self.attn = RandomFeatures(config)
        self.proj_linear = nn.Linear(heads * config.v_dim, config.hidden_dim)

    def forward(self, x: Tensor, p: int, sight: Sight, test_only: bool) -> tuple[Tensor, Tensor]:
        """(b, p + m j, d) -> the output, and the test tokens' log-weights on the train tokens, (b, h, m, j, p).

        With `test_only` the output has no train tokens.
        """
        parts = self.qkv_linear(x).split(self.widths, -1)
        q, k, v = (rearrange(part, "b t (h e) -> b h t e", h=self.config.tf_heads) for part in parts)
        if self.is_softmax:
            y, log_weights = self.attend(q, k, v, p, sight, test_only)
        else:
            with full_precision(x.device):  # EPSILON is 0 in fp16
                y, log_weights = self.attend(self.kernel(q), self.kernel(k), v.float(), p, sight, test_only)
        return self.proj_linear(rearrange(y, "b h t e -> b t (h e)")), log_weights

    def kernel(self, z: Tensor) -> Tensor:
        """The positive features of a query or key, whose dot products are linear attention's weights."""
        if self.config.tf_attn == "favor":
            return self.attn(z.float())
        return F.elu(z.float()) + 1

    def attend(self, q: Tensor, k: Tensor, v: Tensor, p: int, sight: Sight, test_only: bool) -> tuple[Tensor, Tensor]:
        """Three (b, h, p + m j, e) -> the heads' outputs, and the log-weights that `forward` returns."""
        j = sight.chunk.shape[-1]
        sizes = [p, q.shape[2] - p]
        train_q, test_q = q.split(sizes, 2)
        train_k, test_k = k.split(sizes, 2)
        train_v, test_v = v.split(sizes, 2)
        test_q, test_k, test_v = (each.unflatten(2, (-1, j)) for each in (test_q, test_k, test_v))  # (b, h, m, j, e)

        # A test token attends to the train tokens and to its own chunk.
        train_scores = einsum(test_q, train_k, "b h m j e, b h p e -> b h m j p")
        scores = torch.cat([train_scores, test_q @ test_k.mT], -1).float()  # (b, h, m, j, p + j)
        if self.is_softmax:
            scores = scores * self.config.qk_dim**-0.5
        else:  # dividing linear attention's weights by their sum is a softmax of their logarithms
            scores = (scores + EPSILON).log()
        unseen = torch.finfo(torch.float32).min
        scores[..., p:].masked_fill_(~sight.chunk, unseen)
        if sight.train is not None:
            scores[..., :p].masked_fill_(~sight.train, unseen)
        log_weights = scores.log_softmax(-1)
        on_train, on_chunk = log_weights.exp().split([p, j], -1)
        test_y = einsum(on_train, train_v, "b h m j p, b h p e -> b h m j e") + on_chunk @ test_v
        test_y = test_y.flatten(2, 3)  # (b, h, m j, e)
        if test_only:
            return test_y, log_weights[..., :p]

        # A train token attends to those before it.
        if self.is_softmax:
            train_y = F.scaled_dot_product_attention(train_q, train_k, train_v, is_causal=True)
        else:
            weights = (train_q @ train_k.mT + EPSILON).tril()  # (b, h, p, p)
            train_y = weights / weights.sum(-1, keepdim=True) @ train_v
        return torch.cat([train_y, test_y], 2), log_weights[..., :p]


def attention_loss(log_weights: Tensor, config: MetaConfig) -> Tensor:
    """How little of a test token's attention to the train tokens goes to its own task, as a cross-entropy."""
    by_task = log_weights[:, : config.attn_loss_heads].unflatten(-1, (config.tasks, -1))  # (b, h, m, j, tasks, tokens)
    if config.tf_attn == "vanilla":
        by_task = by_task.logsumexp(-1)
    else:
        by_task = (by_task.exp().sum(-1) + EPSILON).log()
    # The test examples are grouped by task, so each one's own task lies on the diagonal.
    shares = rearrange(by_task.log_softmax(-1), "b h (t q) j u -> b h q j t u", t=config.tasks)
    return -shares.diagonal(dim1=-2, dim2=-1).mean()
