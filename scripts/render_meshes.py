#!/usr/bin/env python
"""Render a folder of meshes into posed views for train_triplane.py, with no GPU, display or Blender.

    python scripts/render_meshes.py --smoke
    python scripts/render_meshes.py --data my_meshes --output-dir runs/objects

Each .obj, .glb, .ply or .stl file becomes a folder with RGBA views, depth maps and a transforms.json, under the same
subfolders, so train/ and test/ stay apart. The same command resumes. It needs embreex, from the extra `capture`.
"""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import trainkit as tk
from trainkit import option
from trainkit.tasks.triplane import (
    begin_rendering,
    find_meshes,
    is_rendered,
    read_solid,
    rendering_workers,
    too_many,
    write_views,
)


@dataclass
class Options(tk.LaunchOptions):
    omitted = ("seed", "cpu", "mixed_precision", "tf32")
    data: str | None = option(None, "a folder of .obj, .glb, .ply or .stl files, or one such file")
    views: int = option(24, "of each mesh", low=4, high=1000)
    image_size: int = option(64, "side of a view in pixels", low=8, high=2048)
    up: Literal["x", "y", "z"] | None = option(None, "the meshes' upward axis; by default y for .obj and .glb, else z")
    where: list[str] = option([], "render the files with COLUMN=VALUE or COLUMN!=VALUE; repeatable", words="repeated")
    max_bad_share: float = option(0.05, "stop if a greater share of the meshes is bad", low=0, high=1, free=True)
    timeout_minutes: float = tk.common("timeout_minutes", 1440.0)  # the processes meet only at the end


SMOKE = dict(views=6, image_size=16)


@dataclass
class Rendering(Dataset):
    """Taking an item renders that file, and gives the reason if it is bad."""

    options: Options
    folders: dict[Path, Path]

    def __getitem__(self, file: Path) -> str:
        folder = self.folders[file]
        if is_rendered(file, folder):
            return ""
        try:
            solid = read_solid(file, self.options.up)
        except tk.UserError as error:
            (folder / "transforms.json").unlink(missing_ok=True)
            return str(error)
        with tk.blame(f"cannot write {folder}", OSError):
            write_views(solid, self.options.views, self.options.image_size, folder, file.name)
        return ""


def write_boxes(folder: Path) -> None:
    """The meshes of --smoke."""
    import trimesh  # slow to import

    for number, (extents, colour) in enumerate(np.random.default_rng(0).uniform(0.2, 1, (12, 2, 3))):
        box = trimesh.creation.box(extents)
        box.visual.vertex_colors = colour
        box.export(folder / f"box{number}.ply")


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, SMOKE, argv=argv)
    if not (options.data or options.smoke):
        raise tk.UserError("give --data: a folder of .obj, .glb, .ply or .stl files")
    workers = rendering_workers()
    options.cpu = True
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)

    # This process's share of the meshes
    with tempfile.TemporaryDirectory() as scratch:
        scratch = tk.on_main(accelerator, str, scratch)
        if not options.data and accelerator.is_main_process:
            write_boxes(Path(scratch))
        data = Path(options.data or scratch).expanduser()
        names = tk.on_main(accelerator, find_meshes, data, options.where)
        folder = tk.claim_output(accelerator, options, ("results.json",))
        tk.on_main(accelerator, begin_rendering, folder, names.values())
        own = list(names)[accelerator.process_index :: accelerator.num_processes]
        rendering = Rendering(options, {file: folder / names[file] for file in own})
        loader = DataLoader(rendering, None, sampler=own, num_workers=workers)
        reasons = list(tqdm(loader, unit="mesh", leave=False, disable=not accelerator.is_main_process or None))
        accelerator.wait_for_everyone()

    # The bad ones
    root = data if data.is_dir() else data.parent
    faults = [(os.path.relpath(file, root), reason) for file, reason in zip(own, reasons, strict=True) if reason]
    broken = dict(sorted(gather_object(faults)))
    for name, reason in broken.items():
        tk.say(f"warning: {name} is left out, as {reason}")
    if problem := too_many(broken, len(names), options.max_bad_share, "meshes cannot be rendered"):
        raise tk.UserError(problem)
    tk.finish_job(accelerator, options, folder, {"objects": len(names) - len(broken), "broken": list(broken)})


if __name__ == "__main__":
    main()
