#!/usr/bin/env python
"""Find the cameras of photos or a video of one scene, on a CPU, with COLMAP (Schonberger and Frahm 2016).

    python scripts/pose_photos.py --smoke
    python scripts/pose_photos.py --data my_photos --output-dir runs/posed
    python scripts/pose_photos.py --data walk_around.mp4 --frames 60 --output-dir runs/posed

It writes the images, nerfstudio's transforms.json, COLMAP's model and its sparse points, which fit_triplane.py and
other tools read, and cameras.png. Walk around something that stands still and has texture, with a photo every 10 to
20 degrees. It needs the extra `capture`.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from accelerate import Accelerator

import trainkit as tk
from trainkit import option
from trainkit.tasks.triplane import (
    OUTPUTS,
    Photo,
    draw_cameras,
    find_inputs,
    in_colmap,
    inputs_fingerprint,
    is_video,
    posed_images,
    publish_outputs,
    read_photos,
    read_video,
    require_colmap,
    traced_photos,
    write_photos,
    write_transforms,
)

FEWEST_PHOTOS = 4
FEWEST_FEATURES = 100  # in a typical photo; COLMAP wants as many matches to begin with
EXHAUSTIVE_UP_TO = 40  # photos; the number of pairs grows with its square
HOW_TO_SHOOT = "walk around a still, textured scene in even light, and take a sharp photo every 10 to 20 degrees"


@dataclass
class Options(tk.LaunchOptions):
    omitted = ("cpu", "mixed_precision", "tf32", "timeout_minutes")
    data: str | None = option(None, "a folder of photos, or a video")
    masks: str | None = option(None, "a folder of masks, named as the photos; by default masks/ among them")
    frames: int = option(40, "how many to take from a video", low=FEWEST_PHOTOS, high=2000)
    image_size: int = option(1280, "larger photos are shrunk until their longer side is this", low=64, high=8192)
    features: int = option(8192, "about the most that are matched in each photo", low=FEWEST_FEATURES, high=32768)
    camera_model: Literal["SIMPLE_RADIAL", "OPENCV", "OPENCV_FISHEYE"] = option("SIMPLE_RADIAL", "COLMAP's lens model")
    matching: Literal["exhaustive", "sequential"] | None = option(
        None, f"all pairs, or neighbours by name; by default all pairs of up to {EXHAUSTIVE_UP_TO} photos"
    )


SMOKE = dict(frames=8, image_size=256, features=500)


def photos_of(options: Options, files: list[Path]) -> Iterator[Photo]:
    if not options.data:
        return traced_photos(options.frames, options.image_size)
    root = Path(options.data).expanduser()
    masks = Path(options.masks).expanduser() if options.masks else None
    if is_video(files):
        if masks:
            raise tk.UserError("--masks are matched to photos by name, and a video has none: leave it out")
        return read_video(files[0], options.frames)
    if tk.was_typed(options, "frames"):
        raise tk.UserError("--frames is for a video, and all the photos of a folder are used: leave it out")
    return read_photos(files, root, masks or (root / "masks" if (root / "masks").is_dir() else None))


def reconstruct(options: Options, work: Path, cameras: list[list[str]], in_order: bool) -> dict[str, Any]:
    """Write COLMAP's largest model of the images in `work`, and return its points. A list of names shares a camera."""
    count = sum(map(len, cameras))
    seed = options.seed % 2**31

    tk.say(f"finding features in {count} photos; different cameras or orientations: {len(cameras)}")
    features = in_colmap("COLMAP failed", "find_features", work, cameras, options.camera_model, options.features)
    if features < FEWEST_FEATURES:
        raise tk.UserError(f"the photos have too little texture, with {features:.0f} features each: {HOW_TO_SHOOT}")

    matching = options.matching or ("sequential" if in_order or count > EXHAUSTIVE_UP_TO else "exhaustive")
    tk.say(f"matching about {features:,.0f} features a photo: --matching {matching}")
    in_colmap("COLMAP failed", "match", work, matching, seed)

    tk.say("placing the cameras")
    model = in_colmap("COLMAP failed", "place_cameras", work, FEWEST_PHOTOS, seed)
    if model is None:
        raise tk.UserError(f"the photos do not overlap enough, or were all taken from one spot: {HOW_TO_SHOOT}")
    return model


def pose(options: Options, files: list[Path], folder: Path) -> dict[str, Any]:
    """Writes into `folder` only once all has gone well."""
    with tempfile.TemporaryDirectory(prefix=".posing-", dir=folder) as scratch:
        work = Path(scratch)
        originals, cameras = write_photos(photos_of(options, files), options.image_size, work)
        if len(originals) < FEWEST_PHOTOS:
            raise tk.UserError(f"{len(originals)} photos are too few, and 15 or more do well: {HOW_TO_SHOOT}")
        if options.masks and not (work / "masks").exists():
            raise tk.UserError(f"--masks {options.masks} has none for these photos: name the mask of a.jpg a.png")
        model = reconstruct(options, work, cameras, in_order=is_video(files))
        images = posed_images(work / "colmap" / "sparse" / "0")
        write_transforms(images, originals, work)
        placed = {image.name for image in images}
        if 2 * len(placed) < len(originals):
            raise tk.UserError(
                f"only {len(placed)} of {len(originals)} photos could be placed. Try --matching exhaustive, or shoot "
                f"again: {HOW_TO_SHOOT}"
            )
        draw_cameras(images, model["points"], model["colours"], work / "cameras.png")
        publish_outputs(work, folder)

    unplaced = [original for name, original in originals.items() if name not in placed]
    tk.say(f"placed {len(placed)} of {len(originals)} photos; {folder / 'cameras.png'} shows where")
    if unplaced:
        tk.say(f"warning: these share too little with the rest, and are left out: {', '.join(unplaced)}")
    return {
        "photos": len(originals),
        "placed": len(placed),
        "unplaced": unplaced,
        "points": len(model["points"]),
        "reprojection_error": model["error"],  # in pixels
    }


def main(argv: list[str] | None = None) -> None:
    options = tk.parse_options(Options, SMOKE, argv=argv)
    if not (options.data or options.smoke):
        raise tk.UserError("give --data: a folder of photos, or a video")
    require_colmap()
    options.cpu = True
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)

    options = tk.with_preset(options, {"output_dir": str(tk.output_folder(accelerator, options))})
    files = find_inputs(Path(options.data).expanduser(), Path(str(options.output_dir))) if options.data else []
    fingerprint = inputs_fingerprint(files, options.data, options.masks)
    folder = tk.claim_output(accelerator, options, (*OUTPUTS, "results.json"), fingerprint)
    if tk.on_main(accelerator, (folder / "results.json").exists):
        # COLMAP's threads make each run differ a little, and a fit that has begun needs the same cameras.
        tk.say(f"{folder} already holds the cameras of these photos")
        return
    results = tk.on_main(accelerator, pose, options, files, folder)
    names: dict[str, Any] = {name: Path(path).name for name in ("data", "masks") if (path := getattr(options, name))}
    options = replace(options, **names)  # people share this folder, so it holds no paths
    tk.finish_job(accelerator, options, folder, results, data=fingerprint)


if __name__ == "__main__":
    main()
