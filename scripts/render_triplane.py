#!/usr/bin/env python
"""Render a fitted triplane scene, or the object in one photo, as an upright orbit, and export it as a mesh.

    python scripts/render_triplane.py --model runs/NAME --image-size 400
    python scripts/render_triplane.py --model runs/NAME --mesh glb
    python scripts/render_triplane.py --model runs/NAME --photo mug.png --mesh glb

It takes a fit of fit_triplane.py or of smoke_triplane.py. It writes orbit.gif, with colour beside depth, and with
--mesh mesh.ply or mesh.glb, whose vertices are in the coordinates of the cameras that were fitted. A model of
train_triplane.py takes a --photo with transparency or on a plain background, or a folder of them.
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

import trainkit as tk
from models.pixels import to_pixels
from models.triplane.direct import Planes, PlanesConfig
from models.triplane.model import Triplane
from models.triplane.photo import PhotoToPlanes
from trainkit import option
from trainkit.tasks.triplane import (
    PHOTO_FACES,
    PHOTO_RESOLUTION,
    SavedCameras,
    Scene,
    density_surface,
    field_colours,
    framed_photo,
    fused_surface,
    measure_mesh,
    orbit_cameras,
    orbit_pixels,
    read_cameras,
    save_gif,
    scene_of,
    scene_of_photo,
    shoot,
    shot_colours,
    simplified,
    with_photos,
    write_mesh,
)

FUSED = dict(surface="fused", faces=30_000, texture_size=2048)  # the defaults that come with a fused surface
OF_A_PHOTO = dict(image_size=128, mesh_resolution=PHOTO_RESOLUTION, faces=PHOTO_FACES, texture_size=512)
PHOTO_OPTIONS = ("azimuth", "elevation", "field_of_view", "keep_framing")
MESH_OPTIONS = ("surface", "faces", "texture_size", "data")


@dataclass
class Options(tk.LaunchOptions):
    omitted = ("seed",)
    model: str | None = option(None, "a run, or its model or best folder", "--init-from")
    model_class: str | None = tk.class_option("the network that it was trained with, if that is your own")
    image_size: int = option(192, "side of a frame in pixels", "--size", low=1, high=2048)
    frames: int = option(36, "in the orbit", low=1, high=1000)
    orbit: Literal["sway", "turn"] | None = option(None, "by default as far around as the cameras went")
    mesh: str | None = option(None, "also write a mesh: ply, or glb", alone="ply")
    mesh_resolution: int = option(192, "cells along the box's side", low=4, high=512)
    surface: Literal["fused", "density"] | None = option(
        None, "fuse rendered depth maps, or take a level of the density; by default fused after a depth loss"
    )
    faces: int | None = option(
        None, f"simplify the mesh to this many; by default {FUSED['faces']} if it is fused", low=4
    )
    texture_size: int | None = option(
        None, f"side of a .glb's texture; by default {FUSED['texture_size']} if it is fused", low=64, high=8192
    )
    data: str | None = option(None, "the fit's views, if they have moved; their photos colour a fused mesh")
    photo: str | None = option(None, "for a model of train_triplane.py: an image of one object, or a folder of them")
    azimuth: float | None = option(None, "degrees from the front, anticlockwise from above; by default unknown")
    elevation: float | None = option(
        None, "degrees by which its camera looks down; by default as in training", low=-89, high=89
    )
    field_of_view: float | None = option(
        None, "degrees across it, once it is framed; by default as in training", low=1, high=80
    )
    keep_framing: bool = option(False, "do not centre and scale the object as the training views were")


SMOKE = dict(image_size=32, frames=8, mesh_resolution=32)


def read_options(argv: list[str] | None) -> Options:
    command = tk.read_command(Options, argv)
    if command.given.get("photo"):
        command.preset = OF_A_PHOTO
    options = tk.settle_options(Options, command, SMOKE)

    if options.mesh not in (None, "ply", "glb"):
        raise tk.UserError(f"--mesh takes ply or glb, not {options.mesh}; --output-dir says where it goes")
    for name in MESH_OPTIONS:
        if tk.was_typed(options, name) and not options.mesh:
            raise tk.UserError(f"{tk.flag(name)} needs --mesh")
    for name in PHOTO_OPTIONS:
        if tk.was_typed(options, name) and not options.photo:
            raise tk.UserError(f"{tk.flag(name)} needs --photo")
    if tk.was_typed(options, "texture_size") and options.mesh != "glb":
        raise tk.UserError("--texture-size needs --mesh glb, as a .ply has its colours on the vertices")
    return options


def load(options: Options) -> Any:
    if options.model and options.model_class:
        return tk.load_model(options.model, tk.load_class(options.model_class))
    if options.model:
        return tk.load_model(options.model, Planes, Triplane, PhotoToPlanes)
    if not options.smoke:
        raise tk.UserError("give --model: a run of fit_triplane.py or train_triplane.py, or a fit of smoke_triplane.py")
    tk.say("note: --smoke without --model uses an untrained model")
    kind = tk.load_class(options.model_class, Planes)
    return kind(tk.config_class(kind, PlanesConfig)(resolution=16, samples=16))


def make_mesh(options: Options, scene: Scene, saved: SavedCameras | None, device: torch.device, path: Path) -> dict:
    """Returns its metrics."""
    if options.surface == "fused":
        if saved:
            shots = shoot(scene, saved.cameras, device)
            tk.say(f"surface: fused from {len(shots)} depth maps, from the training cameras")
        else:
            shots = shoot(scene, orbit_cameras(scene.stage), device)
            tk.say(f"surface: fused from {len(shots)} depth maps, from an orbit")
        if saved and options.model:
            shots = with_photos(shots, scene.stage, options.model, options.data)
        mesh = fused_surface(shots, options.mesh_resolution)
        paint = partial(shot_colours, shots, options.mesh_resolution)
    else:
        tk.say("surface: a level of the density" + ("" if options.photo else "; --surface fused is often cleaner"))
        mesh = density_surface(scene, options.mesh_resolution, device)
        paint = partial(field_colours, scene)
    mesh = simplified(mesh, options.faces)
    write_mesh(mesh, paint, scene.stage, device, path, options.texture_size)
    return measure_mesh(mesh, saved.held_points if saved else None, scene.stage.distance)


def read_photos(options: Options, model: PhotoToPlanes) -> tuple[dict[str, Tensor], list[str]]:
    """The framed photos by the folder that each one's output goes to, and why any others are refused."""
    if not options.photo:
        raise tk.UserError("this model makes its scene from a photo: give --photo IMAGE")
    path = Path(options.photo).expanduser()
    images = tk.load_unlabelled(options.photo, 1)
    files = [Path(str(images.items[row])) for row in images.rows]
    fill = None if options.keep_framing else model.config.fill
    photos = {}
    refusals = []
    for file in files:
        name = tk.folder_name(os.path.relpath(file, path)) if path.is_dir() else ""  # a single photo gets no folder
        try:
            photos[name] = framed_photo(file, model.config.image_size, fill)
        except tk.UserError as error:
            refusals.append(str(error))
    if not photos:
        raise tk.UserError(refusals[0])
    return photos, refusals


def write_scene(
    accelerator: Accelerator, options: Options, scene: Scene, saved: SavedCameras | None, folder: Path
) -> dict:
    """The orbit, and any mesh, whose metrics it returns."""
    side = options.image_size
    loader = accelerator.prepare(tk.index_loader(accelerator, options.frames, accelerator.num_processes))
    rows = []
    for frame in tqdm(loader, unit="frame", leave=False, disable=not accelerator.is_main_process or None):
        with accelerator.autocast():
            picture = scene.picture(int(frame), options.frames, side)
        row = [each[None].float().contiguous() for each in picture[:3]]
        rows.append([each.cpu() for each in accelerator.gather_for_metrics(row)])
    colour, depth, opacity = map(torch.cat, zip(*rows, strict=True))
    tk.on_main(accelerator, save_gif, orbit_pixels(colour, depth, opacity, side), folder / "orbit.gif")
    if not options.mesh:
        return {}
    return tk.on_main(
        accelerator, make_mesh, options, scene, saved, accelerator.device, folder / f"mesh.{options.mesh}"
    )


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    # Set-up, and the model
    options = read_options(argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    model = load(options).to(accelerator.device)
    saved = read_cameras(options.model)
    is_fused = options.surface == "fused"
    if options.surface is None:
        is_fused = bool(saved and saved.had_depth_loss)
    if options.data and not (saved and is_fused):
        raise tk.UserError("--data colours a surface that is fused from a fit's saved cameras, and this one is not")
    if is_fused:
        options = tk.with_preset(options, FUSED)
    fingerprint = tk.model_fingerprint(model)
    outputs = ["orbit.gif"]
    if options.mesh:
        outputs.append(f"mesh.{options.mesh}")
    results: dict[str, Any] = {"frames": options.frames}

    # A fitted scene
    if not hasattr(model, "cast"):  # it is no PhotoToPlanes, nor a copy of one
        if options.photo:
            raise tk.UserError("--photo needs a model of train_triplane.py, and this is a fit of one scene")
        scene = scene_of(model, None if options.orbit is None else options.orbit == "turn")
        folder = tk.claim_output(accelerator, options, (*outputs, "results.json"), fingerprint)
        results |= write_scene(accelerator, options, scene, saved, folder)
        tk.finish_job(accelerator, options, folder, results, model=fingerprint)
        return

    # Or one from each photo
    photos, refusals = read_photos(options, model)
    inputs = tk.digest(fingerprint, [photo.sum().item() for photo in photos.values()])
    names = [*outputs, "photo.png"] if "" in photos else list(photos)
    folder = tk.claim_output(accelerator, options, (*names, "results.json"), inputs)
    for name, photo in photos.items():
        tk.save_image(to_pixels(2 * photo[:3] - 1), folder / name / "photo.png")
        camera = options.azimuth, options.elevation, options.field_of_view
        scene = scene_of_photo(model, photo.to(accelerator.device), *camera, full_turn=options.orbit != "sway")
        metrics = write_scene(accelerator, options, scene, None, folder / name)
        results |= {name: metrics} if name else metrics
    for refusal in refusals:
        tk.say(f"refused: {refusal}")
    results |= {"examples": len(photos), "refused": len(refusals)}
    tk.finish_job(accelerator, options, folder, results, model=fingerprint)


if __name__ == "__main__":
    main()
