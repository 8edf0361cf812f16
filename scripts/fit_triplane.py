#!/usr/bin/env python
"""Fit three planes directly to posed views of one scene: from pose_photos.py, COLMAP, NeRF, instant-ngp or nerfstudio.

    python scripts/fit_triplane.py --smoke
    python scripts/fit_triplane.py --data lego --fit-steps 1000
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/fit_triplane.py --data my_capture \\
        --fit-steps 10000 --image-size 800 --resolution 512 --samples 512 --batch-size 16384

It prints where it takes the scene to be, and scores held-out views. render_triplane.py renders the result at any
size, and makes a mesh. The same command resumes a stopped run, and docs/captures.md has the results.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

import trainkit as tk
from models.pixels import to_pixels
from models.triplane.direct import Planes, PlanesConfig
from trainkit import common, option
from trainkit.tasks.triplane import (
    GUIDED_SHARE,
    NOT_FOR_VIEWS,
    GuidedRays,
    Rays,
    View,
    avoid_old_mps,
    check_rays_meet_box,
    depth_pixels,
    draw_orbit,
    draw_views,
    find_stage,
    judge_fit,
    rays_of,
    read_capture,
    save_fit,
    scene_of,
    score_depths,
    score_views,
    sparse_depths,
    view_reading,
)

DECODER_RATE = 0.2  # as a share of the planes'
SKY_RATE = 0.2
SEARCH_EVERY = 16  # steps between searches for empty space
CLEARING = 1e-3  # weight of the penalty on haze


@dataclass
class Options(tk.TrainOptions):
    omitted = NOT_FOR_VIEWS
    data: str = option("scene", "a folder with a transforms.json, a COLMAP model or a dataset.json", "--data_path")
    model_class: str | None = tk.class_option("a network of your own, in place of Planes")
    image_size: int = option(256, "larger views are shrunk until their longer side is this", low=1, high=8192)
    batch_size: int = option(4096, "rays per optimiser step, over all processes", "--rays", low=1)
    max_steps: int | None = common("max_steps", 1000, "--fit-steps")
    eval_every: int | None = common("eval_every", 1000)
    scene: Literal["object", "place"] | None = option(None, "a place has a background; by default the images tell")
    centre: list[float] = option([], "the scene's, as X Y Z; by default where the cameras look", "--center")
    box_size: float | None = option(None, "the side of the cube that is fitted; by default from the cameras", above=0)
    up: list[float] = option([], "which way is up, as X Y Z; by default from the cameras")
    resolution: int = option(128, "texels along a plane's side", low=4, high=1024)
    samples: int = option(128, "along a ray's crossing of the box", low=8, high=4096)
    learning_rate: float = option(
        0.04, "Adam's peak learning rate for the planes, which a cosine takes to 0", "--lr", above=0
    )
    smoothness: float = option(1e-3, "weight of a penalty on the planes' fine detail", low=0)
    exact: bool = option(False, "skip nothing: compute the density and the colour of every sample")
    warmup_steps: int = option(64, "steps of few samples and no skipping, in which the rough shape is found", low=0)
    val_batch_size: int = option(8192, "rays per evaluation batch, over all processes", low=1, free=True)
    # Unless they are set, these two are on wherever the capture has them.
    masks: bool | None = option(None, "leave the pixels that are black in a view's mask out of the loss and the scores")
    sparse_points: bool | None = option(None, "use a COLMAP model's points for the box and for a depth loss")
    depth_weight: float = option(0.02, "weight of that depth loss", above=0)
    # For cameras that were written wrongly.
    camera_axes: Literal["opengl", "opencv"] | None = option(None, "the poses' axes; by default those of the format")
    world_to_camera: bool = option(False, "the poses are world-to-camera matrices, which are to be inverted")
    field_of_view: float | None = option(
        None, "degrees across the width, in place of the focal lengths", low=1, high=179
    )
    skip_views: list[str] = option([], "images to leave out, by name")
    trust_cameras: bool = option(False, "fit cameras that look wrong, as they are", free=True)


SMOKE = dict(image_size=16, batch_size=512, max_steps=60, resolution=32, samples=32, warmup_steps=30)


def read_options(argv: list[str] | None) -> Options:
    options = tk.parse_options(Options, SMOKE, argv=argv)
    for name in ("centre", "up"):
        if len(getattr(options, name)) not in (0, 3):
            raise tk.UserError(f"{tk.flag(name)} takes three numbers: X Y Z")
    if options.up and not any(options.up):
        raise tk.UserError("--up 0 0 0 is no direction")
    return options


@torch.no_grad()
def render(accelerator: Accelerator, net: nn.Module, batches: Iterable[Rays], views: list[View], skip: bool) -> list:
    """For each view, (3, 3, height, width) uint8 on the CPU: its photo, its render and its depth."""
    rows = []
    for rays in batches:
        shaded = net(rays.origins, rays.directions, rays.jitter, skip)
        rows.append([each.cpu() for each in accelerator.gather_for_metrics(shaded[:3])])
    colour, depth, opacity = map(torch.cat, zip(*rows, strict=True))
    pixels = torch.stack([to_pixels(2 * colour - 1), depth_pixels(depth, opacity)])
    parts = pixels.split([view.lens.width * view.lens.height for view in views], 1)
    triples = [[view.image, *part.view(2, *view.image.shape)] for view, part in zip(views, parts, strict=True)]
    return [torch.stack(triple).permute(0, 3, 1, 2) for triple in triples]


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = read_options(argv)
    avoid_old_mps(options)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)

    # The views, the model and the rays
    capture = read_capture(options, options.image_size, view_reading(asdict(options)))
    options = tk.find_run(accelerator, options, data=capture.identity)
    train_depths, val_depths = sparse_depths(capture.fitted, capture.held)
    if train_depths is None and tk.was_typed(options, "depth_weight"):
        raise tk.UserError("--depth-weight needs sparse points: give --sparse-points, or leave it out")
    points = train_depths.points if train_depths else None
    kind = tk.load_class(options.model_class, Planes)
    config_kind = tk.config_class(kind, PlanesConfig)
    # Weights mean something only on the stage where they were fitted.
    if resumed := tk.resumed_config(options, config_kind):
        model = kind(resumed)
    elif options.init_from:
        model = tk.load_model(options.init_from, kind)
        tk.say("note: --init-from brings its own box, --resolution and --samples")
    else:
        stage = find_stage(capture.fitted, options.centre, options.up, options.box_size, options.scene, points)
        model = kind(config_kind(**asdict(stage), resolution=options.resolution, samples=options.samples))
    pixels = rays_of(capture.fitted, model.config, accelerator.device, masked=True)
    depth_rays = train_depths.on(model.config, accelerator.device) if train_depths else None
    train = GuidedRays(pixels, depth_rays)
    val = rays_of(capture.held, model.config, accelerator.device)
    if not (resumed or options.trust_cameras):
        check_rays_meet_box(pixels)
    val_loader = tk.eval_loader(accelerator, val, options.val_batch_size)

    # Optimiser
    groups = [
        {"params": [*model.density_planes.parameters(), *model.colour_planes.parameters()], "scale": 1.0},
        {"params": list(model.decoder.parameters()), "scale": DECODER_RATE},
        {"params": [model.sky], "scale": SKY_RATE},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, train, capture.identity)
    run.unit = "rays"
    run.save_model = partial(save_fit, capture.fitted, val_depths)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # Training
    for step, micro_batches in tk.train_batches(run, train):
        cosine = (1 + math.cos(math.pi * (step - 1) / run.total_steps)) / 2
        lr = options.learning_rate * min(step / 10, cosine)
        for group in optimizer.param_groups:
            group["lr"] = group["scale"] * lr

        # The warm-up finds the rough shape with few samples. After it, empty space is skipped.
        since_warm_up = step - 1 - options.warmup_steps
        skip = since_warm_up >= 0 and not options.exact
        samples = model.config.samples
        if since_warm_up < 0:
            samples = max(8, samples // 4)
        if skip and micro_batches and since_warm_up % SEARCH_EVERY == 0:
            model.find_empty_space()

        for rays, guides in micro_batches:
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                shaded = net(rays.origins, rays.directions, rays.jitter, skip, samples)
                loss = F.mse_loss(shaded.colour, rays.colours / 255)
                penalty = options.smoothness * shaded.roughness + CLEARING * shaded.haze
                if guides:
                    depth_losses = model.depth_losses(**guides._asdict(), skip=skip, samples=samples)
                    depth_loss = depth_losses.sum() / (GUIDED_SHARE * len(rays.colours))
                    penalty = penalty + options.depth_weight * depth_loss
                    tk.record(run, depth_loss=depth_loss)
                accelerator.backward(loss + penalty)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):
            rendered = render(accelerator, net, batches, capture.held, skip)
            scores = score_views(rendered, [view.mask for view in capture.held])
            scores |= score_depths(model, val_depths, skip)
            tk.log_and_keep_best(run, scores, "psnr", higher_is_better=True)
            draw_views(rendered, run.folder / "pictures" / "render.png")
        tk.end_step(run, lr=lr)  # logs, saves and stops, each when it is due

    # What the fit could not explain, and an orbit
    skip = not options.exact
    verdict = tk.on_main(
        accelerator, judge_fit, model, pixels, capture.fitted, skip, run.total_steps, options.trust_cameras
    )
    if accelerator.is_main_process:
        draw_orbit(scene_of(model), min(96, options.image_size), run.folder / "pictures" / "orbit.gif")
    tk.finish_run(run, missing_frames=capture.missing, **verdict)


if __name__ == "__main__":
    main()
