"""From a grid of ViT tokens to an image."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.triplane.cameras import Rig, camera_rays, frontal_camera
from models.triplane.field import Field, FieldDecoder, density_penalty, read_planes
from models.triplane.render import Rendered, draws, render

__all__ = ["Triplane", "TriplaneConfig", "Views"]


@dataclass(frozen=True)
class TriplaneConfig(Rig):
    grid: int = 14  # tokens along a side
    width: int = 384
    depth: int = 2
    heads: int = 16
    dropout: float = 0.1
    patch: int = 16  # plane texels along a token's side
    channels: int = 32  # of a plane, and of the rendered features
    plane_axes: str = "corrected"  # or "eg3d"
    decoder_lr_mul: float = 1.0
    image_size: int = 128
    super_resolution: bool = False  # render at half size, and add a convolutional residual to the enlarged image
    c_scale: float = 0.0  # factor on the camera that conditions the tokens; 0 is no conditioning
    chunk: int = 2048  # rays marched at a time; 0 is all
    reg_type: str = "l1"
    density_reg: float = 0.25
    density_reg_p_dist: float = 0.004
    holds_tokens: bool = False  # a model of one scene keeps its own input


class Views(NamedTuple):
    """Maps are (b, c, y, x), or (b, c, r, 1) for chosen pixels."""

    image: Tensor  # RGB, about [-1, 1]
    image_raw: Tensor  # before super-resolution
    depth: Tensor
    opacity: Tensor
    penalty: Tensor | None = None  # with `regularise`
    features: Tensor | None = None  # with `details`, as are the next two
    planes: Tensor | None = None  # (scenes, 3, c, y, x)
    samples: Rendered | None = None


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), self.dropout, nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(self.norm1(x)), "b t (n h e) -> n b h t e", n=3, h=self.heads)
        x = x + self.dropout(self.proj(rearrange(F.scaled_dot_product_attention(*qkv), "b h t e -> b t (h e)")))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Triplane(nn.Module):
    tokens: Tensor

    def __init__(self, config: TriplaneConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        channels = config.channels
        if config.holds_tokens:
            self.register_buffer("tokens", torch.randn(1, config.grid**2, width))
        self.positions = nn.Parameter(0.02 * torch.randn(config.grid**2, width))
        self.pose = nn.Linear(25, width) if config.c_scale else None
        self.blocks = nn.Sequential(*(Block(width, config.heads, config.dropout) for _ in range(config.depth)))
        self.norm = nn.LayerNorm(width)
        self.to_planes = nn.Linear(width, config.patch**2 * 3 * channels)
        self.decoder = FieldDecoder(channels, colours=channels, lr_mul=config.decoder_lr_mul)
        self.sharpen = None
        if config.super_resolution:
            layers = nn.Conv2d(channels, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 3 * 4, 3, padding=1)
            self.sharpen = nn.Sequential(*layers, nn.PixelShuffle(2))

    def planes(self, tokens: Tensor, cameras: Tensor) -> Tensor:
        """(b, grid x grid, width) -> (b, 3, c, y, x), with the channels last in memory, where a lookup wants them."""
        x = tokens + self.positions
        if self.pose is not None:
            x = x + self.pose(self.config.c_scale * cameras)[:, None]
        sizes = dict(y=self.config.grid, p=self.config.patch, q=self.config.patch, three=3)
        x = self.to_planes(self.norm(self.blocks(x))).float()
        x = rearrange(x, "b (y x) (p q three c) -> b three (y p) (x q) c", **sizes).contiguous()
        return x.permute(0, 1, 4, 2, 3)

    def field(self, planes: Tensor, colours: int) -> Field:
        config = self.config
        return lambda points: self.decoder(read_planes(planes, points, config.box_warp, config.plane_axes), colours)

    def forward(
        self,
        tokens: Tensor,
        cameras: Tensor,
        condition: Tensor | None = None,
        pixels: Tensor | None = None,
        regularise: bool = False,
        details: bool = False,
    ) -> Views:
        """tokens: (b, 196, 384), or one row for a scene that all cameras (b, 25) see.

        condition: the camera that conditions each row of tokens; by default the one that renders it.
        pixels: (b, r), to render only these; not with super-resolution.
        """
        config = self.config
        planes = self.planes(tokens, cameras[: len(tokens)] if condition is None else condition)
        side = config.image_size // 2 if self.sharpen else config.image_size
        origins, directions = (each.reshape(len(tokens), -1, 3) for each in camera_rays(cameras, side, pixels))
        field = self.field(planes, config.channels if self.sharpen or details else 3)
        rays = render(field, config, origins, directions, *draws(config, origins, self.training), config.chunk, details)

        shape = (len(cameras), side, side) if pixels is None else (*pixels.shape, 1)
        features, depth, opacity = (each.reshape(*shape, -1).permute(0, 3, 1, 2) for each in rays[:3])
        image = raw = features[:, :3]
        if self.sharpen:
            image = F.interpolate(raw, scale_factor=2, mode="bilinear") + self.sharpen(features)
        penalty = None
        if regularise:  # here, so that DDP's one forward pass covers it
            settings = config.reg_type, config.density_reg, config.density_reg_p_dist, config.box_warp
            penalty = density_penalty(self.field(planes, 0), planes, *settings)
        return Views(image, raw, depth, opacity, penalty, *((features, planes, rays) if details else ()))

    def example_inputs(self) -> tuple[Tensor, Tensor, None, Tensor | None]:
        """A saved model keeps its view of these, and loading compares it."""
        config = self.config
        tokens = torch.randn(1, config.grid**2, config.width)
        pixels = None if self.sharpen else torch.randint(config.image_size**2, (1, 256))
        return tokens, frontal_camera(config), None, pixels

    def smooth_forward(self, *inputs: Tensor | None) -> Tensor:
        """What is compared. The depth is left out, as that of an empty ray is all rounding."""
        return self(*inputs).image
