"""VAR's transformer (Tian et al. 2024, arXiv 2404.02905), under the official parameter names.

It predicts all tokens of a scale at once, from the class and the coarser scales; or in groups, as var_groups.py says.
Axes: b batch, l tokens, c width, h heads, e a head's width, z a code's width, v codes.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.precision import full_precision
from models.quantiser import SCALES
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
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


def modulation(width: int, vectors: int) -> nn.Module:
    return nn.Sequential(nn.SiLU(), nn.Linear(width, vectors * width))


class Attention(nn.Module):
    zero_k_bias: Tensor

    def __init__(self, config: VARConfig) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.normalised = config.attn_l2_norm
        width = config.embed_dim
        if self.normalised:
            self.scale_mul_1H11 = nn.Parameter(torch.full((1, self.heads, 1, 1), math.log(4)))
        self.q_bias = nn.Parameter(torch.zeros(width))
        self.v_bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("zero_k_bias", torch.zeros(width))
        self.mat_qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None, cache: Tensor | None, start: int) -> Tensor:
        """x: (b, l, c), from position `start`. cache: (2, b, h, all tokens, e), filled up to `start`."""
        qkv = F.linear(x, self.mat_qkv.weight, torch.cat([self.q_bias, self.zero_k_bias, self.v_bias]))
        q, k, v = rearrange(qkv, "b l (n h e) -> n b h l e", n=3, h=self.heads).unbind()
        if self.normalised:
            sharpness = self.scale_mul_1H11.clamp(max=math.log(100)).exp()
            q = (F.normalize(q, dim=-1) * sharpness).to(v.dtype)
            k = F.normalize(k, dim=-1).to(v.dtype)
        if cache is not None:
            end = start + x.shape[1]
            cache[0, :, :, start:end] = k
            cache[1, :, :, start:end] = v
            k, v = cache[:, :, :, :end].unbind()
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=1.0 if self.normalised else 0.25 / q.shape[-1] ** 0.5)
        return self.proj(rearrange(y, "b h l e -> b l (h e)"))


class Block(nn.Module):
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

    def forward(self, x: Tensor, condition: Tensor, mask: Tensor | None, cache: Tensor | None, start: int) -> Tensor:
        """condition: (b, 1, c), or with shared AdaLN the shared layer's output, (b, 1, 6 c)."""
        vectors = condition + self.ada_gss.flatten(2) if self.config.shared_aln else self.ada_lin(condition)
        gate1, gate2, scale1, scale2, shift1, shift2 = vectors.chunk(6, -1)
        if self.training and self.drop_path:  # dropping a sample's gate drops its branch
            gate1, gate2 = (gate * F.dropout(gate.new_ones(len(x), 1, 1), self.drop_path) for gate in (gate1, gate2))
        x = x + gate1 * self.attn(modulated_norm(x, scale1, shift1, self.config.norm_eps), mask, cache, start)
        return x + gate2 * self.ffn(modulated_norm(x, scale2, shift2, self.config.norm_eps))


class VAR(nn.Module):
    lvl_1L: Tensor  # (1, l): each position's scale
    attn_bias_for_masking: Tensor  # (1, 1, l, l): a position sees its own group and the earlier ones

    def __init__(self, config: VARConfig) -> None:
        super().__init__()
        self.config = config
        width = config.embed_dim
        self.recompute = False  # activation checkpointing: keep each block's input only
        self.lengths = [side * side for side in config.patch_nums]
        levels = torch.tensor([scale for scale, length in enumerate(self.lengths) for _ in range(length)])
        self.pos_start = nn.Parameter(torch.randn(1, self.lengths[0], width) / (3 * width) ** 0.5)
        self.pos_1LC = nn.Parameter(torch.randn(1, len(levels), width) / (3 * width) ** 0.5)
        self.register_buffer("lvl_1L", levels[None])
        self.groups = Groups(config.patch_nums, config.groups)
        turns = self.groups.turns
        self.register_buffer("attn_bias_for_masking", torch.where(turns[:, None] >= turns, 0, -math.inf)[None, None])
        self.word_embed = nn.Linear(self.groups.codes_per_input * config.z_channels, width)
        self.class_emb = nn.Embedding(config.num_classes + 1, width)  # the last row is "no class"
        self.lvl_embed = nn.Embedding(len(self.lengths), width)
        self.shared_ada_lin = modulation(width, 6) if config.shared_aln else nn.Identity()
        rates = [config.drop_path_rate * index / max(1, config.depth - 1) for index in range(config.depth)]
        self.blocks = nn.ModuleList(Block(config, rate) for rate in rates)
        self.head_nm = nn.ModuleDict({"ada_lin": modulation(width, 2)})
        self.head = nn.Linear(width, config.vocab_size)

    @torch.no_grad()
    def initialise(self, ini: float = -1, hd: float = 0.02, aln: float = 0.5, alng: float = 1e-5) -> None:
        """Weights of deviation `ini`, then factors for the head, the modulation and its gates. Call it once."""
        width = self.config.embed_dim
        for name, parameter in self.named_parameters():
            if name.endswith(".weight"):
                parameter.normal_(std=ini if ini >= 0 else (3 * width) ** -0.5).clamp_(-2, 2)
            elif name.endswith(".bias"):
                parameter.zero_()
            if name == "head.weight" and hd >= 0:
                parameter.mul_(hd)
            elif name == "head_nm.ada_lin.1.weight":
                parameter.mul_(aln)
            elif name.endswith(("attn.proj.weight", "ffn.fc2.weight")):
                parameter.div_(math.sqrt(2 * self.config.depth))
            elif name.endswith((".ada_lin.1.weight", ".ada_gss")):
                parameter.view(6, -1)[:2] *= alng
                parameter.view(6, -1)[2:] *= aln

    def forward(self, labels: Tensor, inputs: Tensor, caches: Tensor | None = None, start: int = 0) -> Tensor:
        """(b,) labels and l positions of `groups.teacher_input` -> float32 logits of the first scale and those.

        The input may end after any scale. With `caches`, (depth, 2, b, h, all tokens, e), it is one group: the one at
        `start` in `groups.order`, which for the first is empty.
        """
        condition = self.class_emb(labels)[:, None]
        with full_precision(inputs.device):
            x = self.word_embed(inputs.float())  # even if empty, so that DDP sees a gradient for it
        if start == 0:
            x = torch.cat([condition + self.pos_start, x], 1)
        end = start + x.shape[1]
        positions = slice(end) if caches is None else self.groups.order[start:end]
        x = x + (self.lvl_embed(self.lvl_1L[:, positions]) + self.pos_1LC[:, positions])
        mask = self.attn_bias_for_masking[:, :, :end, :end] if caches is None else None
        shared = self.shared_ada_lin(condition)
        for index, block in enumerate(self.blocks):
            arguments = x, shared, mask, None if caches is None else caches[index], start
            if self.recompute and self.training:
                x = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x = block(*arguments)
        scale, shift = self.head_nm["ada_lin"](condition).chunk(2, -1)
        return self.head(modulated_norm(x, scale, shift, self.config.norm_eps)).float()


def infer_config(state: dict[str, Any]) -> VARConfig:
    """The settings that a bare state dict implies."""
    rows, width = state["class_emb.weight"].shape
    sharpness = state.get("blocks.0.attn.scale_mul_1H11")
    return VARConfig(
        num_classes=rows - 1,
        depth=sum(name.endswith(".attn.q_bias") for name in state),
        embed_dim=width,
        num_heads=width // 64 if sharpness is None else sharpness.shape[1],
        mlp_ratio=len(state["blocks.0.ffn.fc1.weight"]) / width,
        shared_aln="blocks.0.ada_gss" in state,
        attn_l2_norm=sharpness is not None,
        patch_nums=tuple(math.isqrt(count) for count in state["lvl_1L"][0].bincount().tolist()),
        vocab_size=len(state["head.weight"]),
        z_channels=state["word_embed.weight"].shape[1],
    )
