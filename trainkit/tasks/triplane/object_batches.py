"""Batches of objects: a photo of each, with rays of its views. And the retrieval baseline."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import default_collate

from trainkit.seeds import generator
from trainkit.tasks.triplane.object_views import as_photo, view_rays

VIEWS_A_STEP = 6  # that an object's rays are taken from
BACKGROUND_CHANCE = 0.12  # of a ray far from the object, as a share of that of one near it
UNALIGNED_SHARE = 0.25  # of the training photos, which stand for those whose azimuth is unknown
QUERIES_AT_ONCE = 256


class ObjectBatch(NamedTuple):
    """The first five are the model's arguments. Axes: b objects, r rays. Colours are in [0, 1]."""

    photos: Tensor
    poses: Tensor
    is_aligned: Tensor
    origins: Tensor  # (b, r, 3)
    directions: Tensor
    colours: Tensor  # (b, r, 3), over the backdrop
    backdrops: Tensor
    alphas: Tensor  # (b, r), and -1 where the data has none
    depths: Tensor  # (b, r), and 0 where it has none
    weights: Tensor  # (b, r): they undo the uneven sampling, and are 0 for a pixel that is not known


def _field(records: np.ndarray, name: str) -> Tensor:
    return torch.from_numpy(records[name].astype(np.float32))


def _example(records: np.ndarray, views: Tensor, pixels: Tensor, weights: Tensor) -> ObjectBatch:
    """The first of `records` is the photo. A ray is a pixel of one of the `views`."""
    poses = _field(records, "pose")
    layers = _field(records, "pixels") / 255
    backdrops = _field(records, "backdrop") / 255
    chosen = layers.flatten(1, 2)[views, pixels]
    return ObjectBatch(
        photos=as_photo(layers[0, ..., :3], layers[0, ..., 3], backdrops[0]),
        poses=poses[0],
        is_aligned=torch.tensor(1.0),
        origins=poses[views, :, 3],
        directions=view_rays(poses[views], pixels, layers.shape[1]),
        colours=chosen[:, :3],
        backdrops=backdrops[views],
        alphas=chosen[:, 3].where(_field(records, "has_alpha")[views] > 0, -1),
        depths=_field(records, "depth").flatten(1)[views, pixels],
        weights=weights * (chosen[:, 4] == 1),
    )


def _transformed(example: ObjectBatch, matrix: Tensor) -> ObjectBatch:
    rays = {name: getattr(example, name) @ matrix.T for name in ("origins", "directions")}
    return example._replace(poses=matrix @ example.poses, **rays)


def _augmented(example: ObjectBatch, stream: torch.Generator) -> ObjectBatch:
    """Half are mirrored, and the colour channels are shuffled, so that few objects are not known by heart."""
    channels = torch.randperm(3, generator=stream)
    photo = torch.cat([example.photos[channels], example.photos[3:]])
    colours = {name: getattr(example, name)[:, channels] for name in ("colours", "backdrops")}
    example = example._replace(photos=photo, **colours)
    mirroring, turning = torch.rand(2, generator=stream)
    if mirroring < 0.5:
        example = _transformed(example, torch.tensor([-1.0, 1.0, 1.0]).diag())
        example = example._replace(photos=photo.flip(2), poses=example.poses * torch.tensor([-1, 1, 1, 1]))
    if turning < UNALIGNED_SHARE:  # so that the camera stands in front, towards -y
        angle = -math.pi / 2 - math.atan2(example.poses[1, 3], example.poses[0, 3])
        cos, sin = math.cos(angle), math.sin(angle)
        example = _transformed(example, torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]))
        example = example._replace(is_aligned=torch.tensor(0.0))
    return example


@dataclass(frozen=True)
class TrainingObjects:
    """Each object is listed `repeats` times, so that a few fill a batch."""

    paths: list[Path]
    rays: int
    repeats: int = 1
    streamed = True

    def __len__(self) -> int:
        return len(self.paths) * self.repeats

    def take(self, indices: Tensor, noise: Tensor) -> ObjectBatch:
        examples = []
        for index, row in zip(indices.tolist(), noise.tolist(), strict=True):
            stream = generator("rays", repr(row))
            records = np.load(self.paths[index % len(self.paths)], mmap_mode="r")
            records = records[torch.randperm(len(records), generator=stream)[:VIEWS_A_STEP].numpy()]
            side = records["depth"].shape[1]
            # Most pixels are far from the object, and teach little.
            blocks = F.adaptive_max_pool2d(torch.from_numpy(records["pixels"][..., 3] / np.float32(255)), 16)
            is_near = F.interpolate(F.max_pool2d(blocks, 3, 1, 1)[None], side).flatten() > 0
            chances = torch.where(is_near, 1, BACKGROUND_CHANCE)
            drawn = torch.multinomial(chances, self.rays, replacement=True, generator=stream)
            example = _example(records, drawn // side**2, drawn % side**2, chances.mean() / chances[drawn])
            examples.append(_augmented(example, stream))
        return default_collate(examples)


@dataclass(frozen=True)
class ScoredObjects:
    """Every pixel of `views` other views of each object. They are the same in every run."""

    paths: list[Path]
    views: int
    streamed = True

    def __len__(self) -> int:
        return len(self.paths)

    def records(self, index: int) -> np.ndarray:
        """The photo's, and then those that are scored, which repeat if the object has too few."""
        records = np.load(self.paths[index], mmap_mode="r")
        given, *others = torch.randperm(len(records), generator=generator("scored views", index)).tolist()
        return records[[given, *(others * self.views)[: self.views]]]

    def take(self, indices: Tensor, noise: Tensor) -> ObjectBatch:
        examples = []
        for records in map(self.records, indices.tolist()):
            area = records["depth"][0].size
            rays = torch.arange(area, area * len(records))
            examples.append(_example(records, rays // area, rays % area, torch.ones(len(rays))))
        return default_collate(examples)


def _nearest_cameras(records: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """For each of the (n, 3, 4) poses, the view whose camera is turned most alike."""
    return np.einsum("nij,vij->nv", poses[..., :3], records["pose"][..., :3]).argmax(1)


def retrieve(train: list[Path], scored: ScoredObjects) -> list[Path]:
    """For each scored object, the training object whose photo from the nearest camera is most like its own."""
    found = []
    for first in range(0, len(scored), QUERIES_AT_ONCE):
        queries = np.stack([scored.records(index)[0] for index in range(len(scored))[first : first + QUERIES_AT_ONCE]])
        photos = _field(queries, "pixels")[..., :3]
        least = np.full(len(queries), np.inf)
        best = np.zeros(len(queries), int)
        for number, path in enumerate(train):
            records = np.load(path, mmap_mode="r")
            theirs = torch.from_numpy(records["pixels"][_nearest_cameras(records, queries["pose"])])[..., :3]
            errors = (photos - theirs).square_().sum((1, 2, 3)).numpy()
            best[errors < least] = number
            least = np.minimum(least, errors)
        found += [train[number] for number in best]
    return found


def retrieval_errors(train: list[Path], scored: ScoredObjects) -> Tensor:
    """Each scored object's mean squared error, if the retrieved object's nearest views are shown for its own."""
    errors = []
    for index, path in enumerate(retrieve(train, scored)):
        wanted = scored.records(index)[1:]
        records = np.load(path, mmap_mode="r")
        ours, theirs = (_field(each, "pixels") for each in (wanted, records[_nearest_cameras(records, wanted["pose"])]))
        errors.append(((ours - theirs)[ours[..., 4] == 255][:, :3] / 255).square().mean())
    return torch.stack(errors)
