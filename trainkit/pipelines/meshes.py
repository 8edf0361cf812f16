"""Pipelines that give a trimesh.Trimesh, with colours on its vertices."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from models.triplane.direct import Planes
from models.triplane.model import Triplane
from models.triplane.photo import PhotoToPlanes
from trainkit.data.images import as_item
from trainkit.pipelines.common import Pictures, Source, as_list, like
from trainkit.store.weights import load_model
from trainkit.tasks.triplane.mesh_files import coloured_mesh
from trainkit.tasks.triplane.meshes import PHOTO_FACES, PHOTO_RESOLUTION, density_surface, field_colours, simplified
from trainkit.tasks.triplane.object_views import framed_photo
from trainkit.tasks.triplane.rendering import Scene, scene_of, scene_of_photo


def _mesh(scene: Scene, resolution: int, faces: int | None, device: torch.device) -> Any:
    surface = simplified(density_surface(scene, resolution, device), faces)
    return coloured_mesh(surface, partial(field_colours, scene), scene.stage, device)


class PhotoPipeline:
    """A model of train_triplane.py."""

    def __init__(self, source: Source) -> None:
        self.model: Any = load_model(source.folder, source.model_class or PhotoToPlanes).to(source.device)
        self.device = source.device

    @torch.no_grad()
    def __call__(
        self,
        photos: Pictures,
        azimuth: float | None = None,
        elevation: float | None = None,
        field_of_view: float | None = None,
        keep_framing: bool = False,
        resolution: int = PHOTO_RESOLUTION,
        faces: int | None = PHOTO_FACES,
    ) -> Any:
        """The mesh of each photo's object. The arguments are the options of render_triplane.py."""
        config = self.model.config
        meshes = []
        for picture in as_list(photos):
            file = picture if isinstance(picture, Image.Image) else Path(str(as_item(picture)))
            photo = framed_photo(file, config.image_size, None if keep_framing else config.fill)
            scene = scene_of_photo(self.model, photo.to(self.device), azimuth, elevation, field_of_view)
            meshes.append(_mesh(scene, resolution, faces, self.device))
        return like(photos, meshes)


class ScenePipeline:
    """A fit of fit_triplane.py or of smoke_triplane.py."""

    def __init__(self, source: Source) -> None:
        kinds = [source.model_class] if source.model_class else [Planes, Triplane]
        self.model: Any = load_model(source.folder, *kinds).to(source.device)
        self.device = source.device

    @torch.no_grad()
    def __call__(self, *, resolution: int = 192, faces: int | None = None) -> Any:
        """The mesh of render_triplane.py --surface density."""
        return _mesh(scene_of(self.model), resolution, faces, self.device)
