"""VAR's transformer (Tian et al. 2024, arXiv 2404.02905), under the official parameter names.

It predicts all tokens of a scale at once, from the class and the coarser scales; or in groups, as var_groups.py says.
Axes: b batch, l tokens, c width, h heads, e a head's width, z a code's width, v codes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.precision import full_precision
from models.quantiser import SCALES
from models.sampling import KVCache
from models.var_groups import Groups

__all__ = ["VAR", "VARConfig"]


@dataclass(frozen=True)
class VARConfig:
    """The defaults are d16's. The published sizes have 64 x depth channels and as many heads as blocks."""

    num_classes: int = 1000
    classes: tuple[str, ...] = ()  # their names, which the official files lack
    depth: int = 16
    embed_dim: int = 1024
    num_heads: int = 16
    mlp_ratio: float = 4.0
    norm_eps: float = 1e-6
    shared_aln: bool = False  # one modulation layer for all blocks
    attn_l2_norm: bool = True
    drop_path_rate: float = 0.0  # of the last block; it rises from 0 in the first
    patch_nums: tuple[int, ...] = SCALES["256"]
    vocab_size: int = 4096
    z_channels: int = 32
    groups: int = 1  # in which a scale's tokens are sampled: the paper's 1, or 4


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Adaptive layer norm (AdaLN): norm(x) (1 + scale) + shift, where the class decides the scale and the shift."""
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


def modulation(width: int, vectors: int) -> nn.Module:
    """The layer that makes AdaLN's gates, scales and shifts from the class embedding."""
    return nn.Sequential(nn.SiLU(), nn.Linear(width, vectors * width))


class Attention(nn.Module):
    zero_k_bias: Tensor  # a bias on the keys would have no effect, so only queries and values learn one

    def __init__(self, config: VARConfig) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.normalised = config.attn_l2_norm
        width = config.embed_dim
        if self.normalised:  # the logarithm of each head's inverse temperature
            self.scale_mul_1H11 = nn.Parameter(torch.full((1, self.heads, 1, 1), math.log(4)))
        self.q_bias = nn.Parameter(torch.zeros(width))
        self.v_bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("zero_k_bias", torch.zeros(width))
        self.mat_qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None, cache: KVCache | None, start: int) -> Tensor:
        """x: (b, l, c), from position `start`. The cache holds the positions before that."""
        bias = torch.cat([self.q_bias, self.zero_k_bias, self.v_bias])
        qkv = F.linear(x, self.mat_qkv.weight, bias)  # (b, l, 3 c)
        q, k, v = rearrange(qkv, "b l (three h e) -> three b h l e", three=3, h=self.heads).unbind()

        if self.normalised:  # the scores are cosines, times a learned factor of at most 100
            sharpness = self.scale_mul_1H11.clamp(max=math.log(100)).exp()
            q = (F.normalize(q, dim=-1) * sharpness).to(v.dtype)
            k = F.normalize(k, dim=-1).to(v.dtype)
            scale = 1.0
        else:
            scale = 0.25 / q.shape[-1] ** 0.5  # a quarter of the usual, as in the official code
        if cache is not None:
            k, v = cache.update(k, v, start)  # (b, h, the tokens so far, e)

        y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return self.proj(rearrange(y, "b h l e -> b l (h e)"))


class Block(nn.Module):
    """DiT's block: the class gates each branch, and scales and shifts its input."""

    def __init__(self, config: VARConfig, drop_path: float) -> None:
        super().__init__()
        self.config = config
        self.drop_path = drop_path
        width = config.embed_dim
        inner = round(config.mlp_ratio * config.embed_dim)
        self.attn = Attention(config)
        self.ffn = nn.Sequential()
        self.ffn.fc1 = nn.Linear(width, inner)
        self.ffn.gelu = nn.GELU("tanh")
        self.ffn.fc2 = nn.Linear(inner, width)
        if config.shared_aln:
            self.ada_gss = nn.Parameter(torch.randn(1, 1, 6, width) / width**0.5)
        else:
            self.ada_lin = modulation(width, 6)

    def dropped(self, gate: Tensor) -> Tensor:
        """Stochastic depth. Zeroing a sample's (1, c) gate skips its branch."""
        if not self.training or not self.drop_path:
            return gate
        return gate * F.dropout(gate.new_ones(len(gate), 1, 1), self.drop_path)

    def forward(self, x: Tensor, condition: Tensor, mask: Tensor | None, cache: KVCache | None, start: int) -> Tensor:
        """x: (b, l, c). condition: (b, 1, c), or with shared AdaLN the shared layer's output, (b, 1, 6 c)."""
        if self.config.shared_aln:
            vectors = condition + self.ada_gss.flatten(2)  # each block adds its own offsets
        else:
            vectors = self.ada_lin(condition)
        attn_gate, ffn_gate, attn_scale, ffn_scale, attn_shift, ffn_shift = vectors.chunk(6, -1)  # each (b, 1, c)
        attn_gate = self.dropped(attn_gate)
        ffn_gate = self.dropped(ffn_gate)

        eps = self.config.norm_eps
        x = x + attn_gate * self.attn(modulated_norm(x, attn_scale, attn_shift, eps), mask, cache, start)
        return x + ffn_gate * self.ffn(modulated_norm(x, ffn_scale, ffn_shift, eps))


class VAR(nn.Module):
    lvl_1L: Tensor  # (1, l): each position's scale
    attn_bias_for_masking: Tensor  # (1, 1, l, l): a position sees its own group and the earlier ones

    def __init__(self, config: VARConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # activation checkpointing: keep each block's input only
        self.lengths = [side * side for side in config.patch_nums]  # the tokens of each scale
        width = config.embed_dim

        # Positions, and what each may attend to
        levels = torch.tensor([scale for scale, length in enumerate(self.lengths) for _ in range(length)])
        self.pos_start = nn.Parameter(torch.randn(1, self.lengths[0], width) / (3 * width) ** 0.5)
        self.pos_1LC = nn.Parameter(torch.randn(1, len(levels), width) / (3 * width) ** 0.5)
        self.register_buffer("lvl_1L", levels[None])
        self.groups = Groups(config.patch_nums, config.groups)
        is_visible = self.groups.turns[:, None] >= self.groups.turns  # (queries, keys)
        self.register_buffer("attn_bias_for_masking", torch.where(is_visible, 0, -math.inf)[None, None])

        # Embeddings
        self.word_embed = nn.Linear(self.groups.codes_per_input * config.z_channels, width)
        self.class_emb = nn.Embedding(config.num_classes + 1, width)  # the last row is "no class"
        self.lvl_embed = nn.Embedding(len(self.lengths), width)

        # The blocks and the head
        self.shared_ada_lin = modulation(width, 6) if config.shared_aln else nn.Identity()
        drop_paths = [config.drop_path_rate * index / max(1, config.depth - 1) for index in range(config.depth)]
        self.blocks = nn.ModuleList(Block(config, rate) for rate in drop_paths)
        self.head_nm = nn.ModuleDict({"ada_lin": modulation(width, 2)})
        self.head = nn.Linear(width, config.vocab_size)

    @torch.no_grad()
    def initialise(self, ini: float = -1, hd: float = 0.02, aln: float = 0.5, alng: float = 1e-5) -> None:
        """The official initialisation, under the names of its flags. Call it once.

        Args:
            ini: the weights' standard deviation; below 0 it is 1 / sqrt(3 c).
            hd: a factor on the head; below 0 there is none.
            aln: a factor on AdaLN's scales and shifts.
            alng: a factor on its gates, so that each block starts near the identity.
        """
        std = ini if ini >= 0 else (3 * self.config.embed_dim) ** -0.5
        for name, parameter in self.named_parameters():
            if name.endswith(".weight"):
                parameter.normal_(std=std).clamp_(-2, 2)
            elif name.endswith(".bias"):
                parameter.zero_()

            if name == "head.weight" and hd >= 0:
                parameter.mul_(hd)
            elif name == "head_nm.ada_lin.1.weight":
                parameter.mul_(aln)
            elif name.endswith(("attn.proj.weight", "ffn.fc2.weight")):  # GPT-2's rule for residual branches
                parameter.div_(math.sqrt(2 * self.config.depth))
            elif name.endswith((".ada_lin.1.weight", ".ada_gss")):
                gates, scales_and_shifts = parameter.view(6, -1).split([2, 4])
                gates *= alng
                scales_and_shifts *= aln

    def forward(
        self, labels: Tensor, inputs: Tensor, caches: Sequence[KVCache] | None = None, start: int = 0
    ) -> Tensor:
        """Return (b, l, v) logits in float32: those of the first scale, which needs no input, and those of `inputs`.

        Args:
            labels: (b,) classes.
            inputs: from `groups.teacher_input`. It may end after any scale.
            caches: in sampling, one for each block. `inputs` is then one group, which for the first scale is empty.
            start: that group's place in `groups.order`.
        """
        condition = self.class_emb(labels)[:, None]  # (b, 1, c)
        with full_precision(inputs.device):
            x = self.word_embed(inputs.float())  # even if empty, so that DDP sees a gradient for it
        if start == 0:  # the class is the first scale's input
            x = torch.cat([condition + self.pos_start, x], 1)  # (b, l, c)

        end = start + x.shape[1]
        positions: slice | Tensor = slice(end)
        mask: Tensor | None = self.attn_bias_for_masking[:, :, :end, :end]
        if caches:  # they hold just what this group may see
            positions = self.groups.order[start:end]
            mask = None
        x = x + (self.lvl_embed(self.lvl_1L[:, positions]) + self.pos_1LC[:, positions])

        shared = self.shared_ada_lin(condition)
        for index, block in enumerate(self.blocks):
            cache = caches[index] if caches else None
            if self.recompute and self.training:
                x = checkpoint(block, x, shared, mask, cache, start, use_reentrant=False)
            else:
                x = block(x, shared, mask, cache, start)

        scale, shift = self.head_nm["ada_lin"](condition).chunk(2, -1)
        return self.head(modulated_norm(x, scale, shift, self.config.norm_eps)).float()


def infer_config(state: dict[str, Any]) -> VARConfig:
    """The settings that a bare state dict implies."""
    rows, width = state["class_emb.weight"].shape
    sharpness = state.get("blocks.0.attn.scale_mul_1H11")  # (1, h, 1, 1), if the attention is normalised
    scale_lengths = state["lvl_1L"][0].bincount().tolist()
    return VARConfig(
        num_classes=rows - 1,
        depth=sum(name.endswith(".attn.q_bias") for name in state),
        embed_dim=width,
        num_heads=width // 64 if sharpness is None else sharpness.shape[1],
        mlp_ratio=len(state["blocks.0.ffn.fc1.weight"]) / width,
        shared_aln="blocks.0.ada_gss" in state,
        attn_l2_norm=sharpness is not None,
        patch_nums=tuple(map(math.isqrt, scale_lengths)),
        vocab_size=len(state["head.weight"]),
        z_channels=state["word_embed.weight"].shape[1],
    )
