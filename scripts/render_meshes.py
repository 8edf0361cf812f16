#!/usr/bin/env python
"""Render a folder of meshes into posed views for train_triplane.py, with no GPU, display or Blender.

    python scripts/render_meshes.py --smoke
    python scripts/render_meshes.py --data my_meshes --output-dir runs/objects

Each .obj, .glb, .ply or .stl file becomes a folder with RGBA views, depth maps and a transforms.json, under the same
subfolders, so train/ and test/ stay apart. The same command resumes. It needs embreex, from the extra `capture`.
"""

import json
import tempfile
import zlib
from contextlib import suppress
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
from trainkit.tasks.triplane import find_meshes, read_solid, rendering_workers, write_views


@dataclass
class Options(tk.LaunchOptions):
    omitted = ("seed", "cpu", "mixed_precision", "tf32")
    data: str | None = option(None, "a folder of .obj, .glb, .ply or .stl files, or one such file")
    views: int = option(24, "of each mesh", low=4, high=1000)
    image_size: int = option(64, "side of a view in pixels", low=8, high=2048)
    up: Literal["x", "y", "z"] | None = option(None, "the meshes' upward axis; by default y for .obj and .glb, else z")
    timeout_minutes: float = tk.common("timeout_minutes", 1440.0)  # the processes meet only at the end


SMOKE = dict(views=6, image_size=16)


@dataclass
class Rendering(Dataset):
    """Taking an item renders that file, and gives the reason if it is broken."""

    options: Options
    root: Path
    output: Path

    def __getitem__(self, file: Path) -> dict[str, str]:
        name = file.relative_to(self.root)
        folder = self.output / name.with_name(name.name.replace(".", "_"))
        try:
            with tk.blame("it cannot be read", OSError):
                source = f"{name.name} {zlib.crc32(file.read_bytes()):08x}"
            with suppress(OSError, ValueError, KeyError):
                if json.loads((folder / "transforms.json").read_bytes())["source"] == source:
                    return {}
            solid = read_solid(file, self.options.up)
        except tk.UserError as error:
            (folder / "transforms.json").unlink(missing_ok=True)
            return {str(name): str(error)}
        with tk.blame(f"cannot write {folder}", OSError):
            write_views(solid, self.options.views, self.options.image_size, folder, source)
        return {}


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
        if not options.data:
            write_boxes(Path(scratch))
        root, files = find_meshes(Path(options.data or scratch).expanduser())
        folder = tk.claim_output(accelerator, options, ("results.json",))
        own = files[accelerator.process_index :: accelerator.num_processes]
        loader = DataLoader(Rendering(options, root, folder), None, sampler=own, num_workers=workers)
        faults = list(tqdm(loader, unit="mesh", leave=False, disable=not accelerator.is_main_process or None))

    broken = {name: reason for fault in gather_object(faults) for name, reason in fault.items()}
    for name, reason in sorted(broken.items()):
        tk.say(f"warning: {name} is left out, as {reason}")
    if len(broken) == len(files):
        raise tk.UserError(f"none of the {len(files)} meshes of {root} could be rendered")
    tk.finish_job(accelerator, options, folder, {"objects": len(files) - len(broken), "broken": sorted(broken)})


if __name__ == "__main__":
    main()
