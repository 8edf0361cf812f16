#!/usr/bin/env python
"""Draw a fitted triplane scene as an upright orbit, and export it as a coloured mesh.

    python scripts/render_triplane.py --model runs/NAME --image-size 400
    python scripts/render_triplane.py --model runs/NAME --mesh glb

It takes a fit of fit_triplane.py or of smoke_triplane.py. It writes orbit.gif, with colour beside depth, and with
--mesh mesh.ply or mesh.glb, in the coordinates of the cameras that were fitted.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from accelerate import Accelerator
from tqdm import tqdm

import trainkit as tk
from models.triplane.direct import Planes, PlanesConfig
from models.triplane.model import Triplane
from trainkit import option
from trainkit.tasks.triplane.showing import orbit_pixels, save_gif, save_mesh, scene_of


@dataclass
class Options(tk.LaunchOptions):
    model: str | None = option(None, "a run, or its model or best folder", "--init-from")
    image_size: int = option(192, "side of a frame in pixels", "--size", low=1, high=2048)
    frames: int = option(36, "in the orbit", low=1, high=1000)
    orbit: Literal["sway", "turn"] | None = option(None, "by default as far around as the cameras went")
    mesh: str | None = option(None, "also write a mesh: ply, or glb", alone="ply")
    mesh_resolution: int = option(192, "cells along the box's side", low=4, high=512)


SMOKE = dict(image_size=32, frames=8, mesh_resolution=32)


def load(options: Options) -> Planes | Triplane:
    if options.model:
        return tk.load_model(options.model, Planes, Triplane)  # type: ignore[return-value]
    if not options.smoke:
        raise tk.UserError("give --model: a run of fit_triplane.py, or a fit of smoke_triplane.py")
    tk.say("note: --smoke without --model uses an untrained model")
    return Planes(PlanesConfig(resolution=16, samples=16))


@torch.no_grad()
def main() -> None:
    # Set-up, and the model
    options = tk.parse_options(Options, SMOKE)
    if options.mesh not in (None, "ply", "glb"):
        raise tk.UserError(f"--mesh takes ply or glb, not {options.mesh}; --output-dir says where it goes")
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    model = load(options).to(accelerator.device)
    scene = scene_of(model, None if options.orbit is None else options.orbit == "turn")
    mesh = [f"mesh.{options.mesh}"] if options.mesh else []
    fingerprint = tk.model_fingerprint(model)
    folder = tk.claim_output(accelerator, options, ("orbit.gif", "results.json", *mesh), fingerprint)

    # The orbit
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

    # The mesh
    results = {"frames": options.frames}
    for name in mesh:
        path = Path(folder, name)
        results |= tk.on_main(accelerator, save_mesh, scene, options.mesh_resolution, accelerator.device, path)
    tk.finish_job(accelerator, options, folder, results, model=fingerprint)


if __name__ == "__main__":
    main()
