"""One photo to a triplane: an image encoder, the ViT, and a field that the renderer shows from any side.

The object's box is [-1, 1], with z up. A photo's camera aims at the origin, and sees just the box's width there.
The photo's features are spread along its rays through a coarse volume, and each token gets the part of it that
lies behind its own patch of each plane. A point also gets the features of its pixel, as in pixelNeRF (Yu et al. 2021).
Axes: b batch, r rays, n points, c channels.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.image_losses import IMAGENET_MEAN, IMAGENET_STD
from models.precision import full_precision
from models.triplane.cameras import Rig
from models.triplane.field import Field, read_planes
from models.triplane.model import Triplane, TriplaneConfig
from models.triplane.render import Rendered, draws, render

__all__ = ["PhotoConfig", "PhotoToPlanes"]

REACH = 1.1  # how far a ray is followed to either side of the centre
EVALUATION_RAYS = {True: 512, False: 2**15}  # at a time: on a CPU as few as its caches hold
DENSITY_GAIN = 20.0  # so that one sample can stop a ray
LOCAL = 8  # channels of the photo's features, beside its colours and opacity


@dataclass(frozen=True)
class PhotoConfig:
    image_size: int = 64
    grid: int = 8  # the next six are the ViT's: see TriplaneConfig
    width: int = 96
    depth: int = 2
    heads: int = 4
    patch: int = 4
    channels: int = 16
    hidden: int = 48  # of the field's decoder
    n_coarse: int = 24  # samples on a ray
    n_fine: int = 0
    backbone: str = ""  # a frozen transformer's config, as JSON. Its tokens are added to ours
    backbone_mean: tuple[float, ...] = IMAGENET_MEAN  # by which its own processor normalises an image
    backbone_std: tuple[float, ...] = IMAGENET_STD
    # The typical training view, for a photo whose camera is unknown.
    distance: float = 4.0
    elevation: float = 0.3  # in radians
    fill: float = 0.7  # the share of its side that the object's longer side takes


def at_pixels(maps: Tensor, poses: Tensor, points: Tensor) -> Tensor:
    """(b, c, y, x) maps of the photos, read where the (b, n, 3) points project to -> (b, c, n)."""
    with full_precision(points.device):
        local = points @ poses[..., :3]
    distances = poses[..., 3].norm(dim=1)[:, None, None]
    places = local[..., :2] / (1 + local[..., 2:] / distances).clamp(min=0.1)
    return F.grid_sample(maps, places[:, None], align_corners=False)[:, :, 0]


def averaged(maps: Tensor, side: int) -> Tensor:
    """(b, c, y, x) square maps -> (b, c, side, side), as by adaptive pooling."""
    length = maps.shape[-1]
    if length % side == 0:
        return F.adaptive_avg_pool2d(maps, side)
    # Apple's MPS cannot pool to such a size, so these are the same windows as a matrix.
    rows = torch.arange(side, device=maps.device)[:, None]
    columns = torch.arange(length, device=maps.device)
    in_window = (columns >= rows * length // side) & (columns * side < (rows + 1) * length)
    weights = in_window / in_window.sum(1, keepdim=True)
    with full_precision(maps.device):
        return weights @ maps.float() @ weights.T


def _along_points(layer: Any, x: Tensor) -> Tensor:
    """A linear layer on (b, c, n), which spares transposing what the lookups give."""
    return torch.baddbmm(layer.bias[:, None], layer.weight.expand(len(x), -1, -1), x)


class PhotoToPlanes(nn.Module):
    cells: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, config: PhotoConfig) -> None:
        super().__init__()
        self.config = config
        self.rig = Rig(config.n_coarse, config.n_fine, ray_start=-REACH, ray_end=REACH)
        self.local = nn.Sequential(
            *(nn.Conv2d(4, 3 * LOCAL, 4, stride=2, padding=1), nn.GELU()),
            *(nn.Conv2d(3 * LOCAL, 3 * LOCAL, 3, padding=2, dilation=2), nn.GELU()),
            nn.Conv2d(3 * LOCAL, LOCAL, 1),
        )
        cells = 2 * config.grid
        ticks = REACH * ((2 * torch.arange(cells) + 1) / cells - 1)
        self.register_buffer("cells", torch.cartesian_prod(ticks, ticks, ticks), persistent=False)
        self.to_tokens = nn.Linear(3 * 4 * cells * (LOCAL + 4), config.width)
        self.backbone: Any = None
        if config.backbone:
            from transformers import AutoConfig, AutoModel  # slow to import

            self.backbone = AutoModel.from_config(AutoConfig.for_model(**json.loads(config.backbone)))
            self.backbone.requires_grad_(False)
            self.register_buffer("mean", torch.tensor(config.backbone_mean).view(3, 1, 1), persistent=False)
            self.register_buffer("std", torch.tensor(config.backbone_std).view(3, 1, 1), persistent=False)
            self.from_backbone = nn.Linear(self.backbone.config.hidden_size, config.width)
        self.camera = nn.Linear(13, config.width)
        sizes = {name: getattr(config, name) for name in ("grid", "width", "depth", "heads", "patch", "channels")}
        self.vit = Triplane(TriplaneConfig(**sizes, dropout=0.0))
        del self.vit.decoder  # ours also reads the photo
        self.decoder = nn.ModuleList(
            [nn.Linear(config.channels + LOCAL + 4, config.hidden), nn.Linear(config.hidden, 4)]
        )
        with torch.no_grad():  # it starts as a thin, even fog, and each token knows its place
            self.vit.positions.normal_(std=0.5)
            for weight in (*self.vit.to_planes.parameters(), *self.decoder[1].parameters()):
                weight.mul_(0.1)

    def tokens(self, photos: Tensor, maps: Tensor, poses: Tensor) -> Tensor:
        grid = self.config.grid
        volume = at_pixels(averaged(maps, 2 * grid), poses, self.cells.expand(len(maps), -1, -1))
        volume = volume.unflatten(2, [2 * grid] * 3)
        # Rows, columns and depth of each plane, in the order of PLANE_AXES.
        stacks = [rearrange(volume, f"b c x y z -> b c {axes}") for axes in ("y x z", "z y x", "x z y")]
        columns = rearrange(stacks, "three b c (y p) (x q) d -> b (y x) (three c p q d)", p=2, q=2)
        tokens = self.to_tokens(columns)
        if self.backbone is None:
            return tokens
        pixels = F.interpolate(photos[:, :3], grid * self.backbone.config.patch_size, mode="bilinear")
        with torch.no_grad():
            states = self.backbone.eval()(pixel_values=(pixels - self.mean) / self.std).last_hidden_state
        return tokens + self.from_backbone(states[:, -grid * grid :])  # without any class or register tokens

    def field(self, photos: Tensor, poses: Tensor, is_aligned: Tensor) -> Field:
        """photos: (b, 4, side, side) in [0, 1], as RGB over white and opacity. poses: (b, 3, 4), camera-to-world.

        is_aligned: (b,), whether x and y are the object's own axes. If not, they are turned to face the camera.
        """
        inputs = torch.cat([2 - 2 * photos[:, :3], 2 * photos[:, 3:]], 1)  # 0 where there is nothing
        local = F.interpolate(self.local(inputs).float(), photos.shape[-1], mode="bilinear")
        maps = torch.cat([local, inputs], 1)
        cameras = torch.cat([F.normalize(poses, dim=1).flatten(1), is_aligned[:, None]], 1)
        planes = self.vit.planes(self.tokens(photos, maps, poses) + self.camera(cameras)[:, None], cameras)

        def look_up(points: Tensor) -> tuple[Tensor, Tensor]:
            x = torch.cat(
                [read_planes(planes, points, 2 * REACH, "corrected").sum(1), at_pixels(maps, poses, points)], 1
            )
            first, last = self.decoder
            outputs = _along_points(last, _along_points(first, x).relu_()).float()
            return DENSITY_GAIN * outputs[:, 0], outputs[:, 1:].sigmoid().mT

        return look_up

    def cast(self, field: Field, origins: Tensor, directions: Tensor) -> Rendered:
        """Two (b, r, 3) -> colours in [0, 1] over black, the depths from `origins`, and the opacities."""
        to_centre = -(origins * directions).sum(2)
        middles = origins + to_centre[..., None] * directions
        chunk = 0 if self.training else EVALUATION_RAYS[origins.is_cpu]
        seen = render(field, self.rig, middles, directions, *draws(self.rig, origins, self.training), chunk)
        return Rendered(seen.features / 2 + 0.5, seen.depth + to_centre, seen.opacity)

    def forward(
        self, photos: Tensor, poses: Tensor, is_aligned: Tensor, origins: Tensor, directions: Tensor
    ) -> tuple[Tensor, ...]:
        """As `cast`, of each photo's field."""
        return tuple(self.cast(self.field(photos, poses, is_aligned), origins, directions)[:3])

    def example_inputs(self) -> tuple[Tensor, ...]:
        """A photo and rays through its object. A saved model keeps their colours, and loading compares them."""
        config = self.config
        photo = torch.rand(1, 4, config.image_size, config.image_size)
        pose = torch.tensor([[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -config.distance]]]).float()
        directions = F.normalize(torch.randn(1, 64, 3), dim=2)
        origins = -config.distance * directions + torch.rand(1, 64, 3) - 0.5
        return photo, pose, torch.ones(1), origins, directions

    def smooth_forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """What is compared. The depth is left out, as that of an empty ray is all rounding."""
        colours, _, opacities = self(*inputs)
        return colours, opacities
