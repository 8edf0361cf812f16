#!/usr/bin/env python
"""Test a machine or a cluster before a long job, with a ViT-to-triplane volume renderer (Chan et al. 2022).

    python scripts/smoke_triplane.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/smoke_triplane.py
    python scripts/smoke_triplane.py --fit-steps 800

It takes a few optimiser steps at full size, prints a table of checks and one of the processes, and exits with 1 if a
check fails. With --fit-steps it then fits a model to posed views, and writes an orbit; the options of a training run
apply to that fit. fit_triplane.py takes other formats of views, and is faster. docs/triplane.md has the results.
"""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator, GradScalerKwargs
from torch import Tensor, nn

import trainkit as tk
from models.triplane.cameras import RIGS, check_camera, frontal_camera
from models.triplane.model import Triplane, TriplaneConfig, Views
from models.triplane.scene import render_scene, trace_scene
from trainkit import common, option
from trainkit.tasks.triplane import (
    NOT_FOR_VIEWS,
    allreduce_bandwidth,
    avoid_old_mps,
    check_intrinsics,
    check_not_blind,
    clock,
    colour_and_depth,
    describe_processes,
    draw_orbit,
    draw_views,
    gradients_are_means,
    on_every_process,
    own_gradients,
    read_views,
    same_weights,
    scene_of,
    scene_views,
    score_views,
    training_list,
)

PRECISION_TOLERANCE = 0.02  # mean difference of pixels in [-1, 1]
FIT_ONLY = ("data", "init_from", "grad_accum", "quantization_bits", "powersgd_rank", "stop_after", "rays", "orbit")
CAPTIONS = [["ray-traced"], ["volume-rendered:", "should look alike"], ["the model,", "barely trained"], ["its depth"]]


Regulariser = Literal["l1", "l1-alt", "monotonic-detach", "monotonic-fixed", "total-variation"]


@dataclass
class Options(tk.TrainOptions):
    omitted = (*NOT_FOR_VIEWS, "max_bad_share")
    cfg: Literal["ffhq", "afhq", "shapenet"] = option("ffhq", "the cameras, ray range and samples per ray")
    model_class: str | None = tk.class_option("a network of your own, in place of Triplane")
    image_size: int = common("image_size", 128)
    patch: int = option(16, "plane texels along each of the 14 tokens of a side", low=1, high=64)
    sr_module: Literal["none", "conv"] = option("none", "conv renders at half size, and enlarges with convolutions")
    plane_axes: Literal["corrected", "eg3d"] = option("corrected", "eg3d is the original's, with no y-z plane")
    density_reg: float = option(0.25, "weight of the density regulariser; 0 is off", low=0)
    density_reg_every: int = option(4, "apply it on one step in this many, that many times as strong", low=1)
    density_reg_p_dist: float = option(0.004, "distance between the points that l1 compares", above=0)
    reg_type: Regulariser = option("l1", "the density regulariser")
    decoder_lr_mul: float = option(1.0, "factor on the field decoder's learning rate", above=0)
    c_scale: float = option(1.0, "factor on the camera that conditions the tokens; 0 is off", low=0)
    chunk: int = option(2048, "rays marched at a time; 0 is all", low=0, free=True)
    learning_rate: float = option(1e-3, "Adam's learning rate; in a fit it falls by a cosine", "--lr", above=0)
    max_steps: int | None = common("max_steps", None, "--fit-steps")
    epochs: float = common("epochs", None)
    data: str = option("scene", "what to fit: scene, or a folder or zip with a dataset.json", "--data_path")
    rays: int = option(256, "pixels fitted in each view of a batch; all with --sr-module conv", low=1)
    orbit: Literal["sway", "turn"] | None = option(None, "by default turn for shapenet, else sway", free=True)
    camera: list[float] = option([], "25 numbers to check with; by default the frontal camera", free=True)
    steps: int = option(3, "optimiser steps to check", low=2, free=True)


SMOKE = dict(image_size=16, patch=2, steps=2, rays=32)
FIT = dict(image_size=64, patch=4, batch_size=8, eval_every=200, decoder_lr_mul=10.0)  # sized for a CPU


def read_options(argv: list[str] | None) -> tuple[Options, bool]:
    """The options, and whether they ask for a fit."""
    command = tk.read_command(Options, argv)
    if "max_steps" in command.given:  # as it is with --epochs too
        command.preset = FIT
    else:
        command.preset = dict(batch_size=int(os.environ.get("WORLD_SIZE", "1")))  # an image for each process
    options = tk.settle_options(Options, command, SMOKE)

    fitting = bool(options.max_steps or options.epochs)
    if training_list(options.data) and not Path(options.data, "dataset.json").expanduser().exists():
        raise tk.UserError(f"{options.data} has a transforms.json: run fit_triplane.py, with the same flags")
    for name in FIT_ONLY:
        if not fitting and tk.was_typed(options, name) and getattr(options, name) != getattr(Options, name):
            raise tk.UserError(f"{tk.flag(name)} applies to a fit: add --fit-steps")
    if options.sr_module == "conv" and options.image_size % 2:
        raise tk.UserError(f"--sr-module conv needs an even --image-size, not {options.image_size}")
    avoid_old_mps(options)
    return options, fitting


def model_config(options: Options) -> TriplaneConfig:
    shared = {name: value for name, value in asdict(options).items() if name in TriplaneConfig.__annotations__}
    config_kind = tk.config_class(tk.load_class(options.model_class, Triplane), TriplaneConfig)
    return config_kind(**asdict(RIGS[options.cfg]), **shared, super_resolution=options.sr_module == "conv")


def regularising(options: Options, step: int) -> bool:
    return options.density_reg > 0 and (step - 1) % options.density_reg_every == 0


def image_loss(views: Views, targets: Tensor, options: Options) -> Tensor:
    """targets: uint8. The raw image is trained too, so that the geometry has to explain the picture."""
    targets = targets / 127.5 - 1
    loss = F.mse_loss(views.image, targets)
    if options.sr_module == "conv":
        loss = loss + F.mse_loss(views.image_raw, F.avg_pool2d(targets, 2))
    if views.penalty is not None:
        loss = loss + options.density_reg_every * views.penalty
    return loss


@torch.no_grad()
def precision_error(accelerator: Accelerator, model: Triplane, tokens: Tensor, cameras: Tensor) -> float:
    """How far a small render in the launch's 16 bits, or else in bf16, is from fp32. Call it before `prepare`."""
    dtype = torch.float16 if accelerator.mixed_precision == "fp16" else torch.bfloat16
    config = model.config
    model.config = replace(config, image_size=min(32, config.image_size))
    model.eval()
    with torch.autocast(accelerator.device.type, dtype):
        rounded = model(tokens, cameras).image
    error = (rounded - model(tokens, cameras).image).abs().mean().item()
    model.config = config
    model.train()
    return error


def check(accelerator: Accelerator, options: Options) -> tuple[dict[str, Any], Tensor]:
    """The results, and a picture. A failed check ends the steps, as DDP may hang or raise on the next."""
    config = model_config(options)
    device = accelerator.device
    share = options.batch_size // accelerator.num_processes
    camera = torch.tensor([options.camera]) if options.camera else frontal_camera(config)
    with tk.blame("--camera"):
        check_camera(camera[0])
    check_intrinsics(camera)
    check_not_blind(camera, config)
    cameras = camera.to(device).expand(share, -1)
    targets = trace_scene(camera, config, config.image_size).to(device).expand(share, -1, -1, -1)
    stream = tk.generator(options.seed, "tokens", accelerator.process_index)  # other tokens, so other gradients
    tokens = torch.randn(share, config.grid**2, config.width, generator=stream).to(device)

    model = tk.load_class(options.model_class, Triplane)(config).to(device)
    tk.say(f"model: {sum(p.numel() for p in model.parameters()):,} parameters; {share} images for each process")
    error = precision_error(accelerator, model, tokens, cameras)
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate, fused=True)
    net, optimizer = accelerator.prepare(model, optimizer)
    checks = {"same_weights_before": same_weights(model), "mixed_precision": error < PRECISION_TOLERANCE}
    seconds = []
    losses = []
    for step in range(1, options.steps + 1):
        start = clock(device)
        with own_gradients(model) as own:
            views = net(tokens, cameras, regularise=regularising(options, step))
            loss = image_loss(views, targets, options)
            accelerator.backward(loss)
        paused = clock(device)
        checks |= {
            "output_shape": views.image.shape == (share, 3, config.image_size, config.image_size),
            "finite_outputs": all(each.isfinite().all() for each in views if each is not None),
            "finite_gradients": all(gradient.isfinite().all() for gradient in own.values()),
            "every_parameter_has_a_gradient": all(p in own and own[p].any() for p in model.parameters()),
            "gradients_are_the_mean": gradients_are_means(accelerator, model, own),
        }
        checks = on_every_process(checks)
        resumed = clock(device)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(paused - start + clock(device) - resumed)
        losses.append(loss.nan_to_num(-1, -1).item())
        if not all(checks.values()):
            break
    checks["same_weights_after"] = same_weights(model)

    processes = describe_processes(accelerator, seconds[-1])
    bandwidth = allreduce_bandwidth(accelerator)
    tk.say_table([{"check": name, "result": "ok" if passed else "FAILED"} for name, passed in checks.items()])
    tk.say_table(processes)
    results = {"image_shape": list(views.image.shape), "checks": checks, "processes": processes, "losses": losses}
    counts = {"steps": len(losses), "examples": options.batch_size, "allreduce_gb_per_second": bandwidth}
    pictures = [targets[:1], render_scene(cameras[:1], config, config.image_size)]
    if checks["output_shape"]:  # an image of another shape cannot stand beside them
        pictures.append(colour_and_depth(views, config)[0])
    return results | counts, torch.cat(pictures)


def stop_if_failed(checks: dict[str, bool]) -> None:
    if failed := [name for name, passed in checks.items() if not passed]:
        raise tk.UserError(f"failed checks: {', '.join(failed)}")


@torch.no_grad()
def render_views(
    accelerator: Accelerator, net: nn.Module, config: TriplaneConfig, scene: dict[str, Tensor], batches: Iterable[Any]
) -> list[Tensor]:
    """For each view, (3, 3, side, side) uint8 on the CPU: its photo, its render and its depth."""
    net.eval()
    rendered: list[Tensor] = []
    for images, cameras in batches:
        triples = torch.cat([images[:, None], colour_and_depth(net(cameras=cameras, **scene), config)], 1)
        rendered += accelerator.gather_for_metrics(triples.contiguous()).cpu().unbind()
    net.train()
    return rendered


def fit(accelerator: Accelerator, options: Options, **results: Any) -> None:
    """`results` join those of the run."""
    # Dropout would only blur a single scene.
    config = replace(model_config(options), holds_tokens=True, dropout=0.0)
    device = accelerator.device
    if options.data == "scene":
        if os.path.exists("scene/dataset.json"):
            tk.say("note: this fits the built-in scene; write --data ./scene for the folder of that name")
        posed = scene_views(config, config.image_size, all_around=options.cfg == "shapenet")
    else:
        posed = read_views(options.data, config.image_size, options.max_device_gib, options.white_level)
    check_not_blind(posed.cameras, config)
    train, val = posed.split(device)
    tk.say(f"data: {options.data}, {len(train)} views to fit and {len(val)} held out")
    identity = "scene"
    if options.data != "scene":
        identity = tk.digest(posed.cameras.tolist(), posed.images.sum().item())
    options = tk.find_run(accelerator, options, data=identity)

    model = tk.load_class(options.model_class, Triplane)(config).to(device)
    if options.init_from and tk.needs_first_weights(accelerator, options):
        tk.copy_weights(tk.load_model(options.init_from, type(model)), model)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    run = tk.claim_run(accelerator, options, model, train, identity)
    val_loader = tk.eval_loader(accelerator, val, options.batch_size)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)
    # One camera conditions every view. Given each view's own, the planes could show each a different scene.
    scene = {"tokens": model.tokens, "condition": frontal_camera(config).to(device)}

    for step, micro_batches in tk.train_batches(run, train):
        cosine = (1 + math.cos(math.pi * (step - 1) / run.total_steps)) / 2
        lr = options.learning_rate * min(step / 10, cosine)
        for group in optimizer.param_groups:
            group["lr"] = lr
        for images, cameras in micro_batches:
            pixels = None
            if options.sr_module == "none":
                pixels = torch.randint(config.image_size**2, (len(images), options.rays), device=device)
                images = images.flatten(2).take_along_dim(pixels[:, None], 2)[..., None]
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                views = net(cameras=cameras, pixels=pixels, regularise=regularising(options, step), **scene)
                loss = image_loss(views, images, options)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):
            rendered = render_views(accelerator, net, config, scene, batches)
            scores = score_views(rendered)
            draw_views(rendered, run.folder / "pictures" / "render.png")
            tk.log_and_keep_best(run, scores, "psnr", higher_is_better=True)
        tk.end_step(run, lr=lr)  # logs, saves and stops, each when it is due

    if accelerator.is_main_process:
        full_turn = None if options.orbit is None else options.orbit == "turn"
        draw_orbit(scene_of(model, full_turn), config.image_size, run.folder / "pictures" / "orbit.gif")
    tk.finish_run(run, **results)


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options, fitting = read_options(argv)
    # The usual first loss scale is meant to overflow, which here would look like a fault.
    accelerator = Accelerator(**tk.accelerator_settings(options, GradScalerKwargs(init_scale=2.0**10)))
    tk.start_job(accelerator, options)

    # A fit, once the machine has passed
    if fitting:
        results, _ = check(accelerator, replace(options, batch_size=accelerator.num_processes))
        stop_if_failed(results["checks"])
        accelerator.free_memory()  # forget the checked model, so that checkpoints leave it out
        fit(accelerator, options, image_shape=results["image_shape"], checks=results["checks"])
        return

    # The checks alone
    folder = tk.claim_output(accelerator, options, ("results.json", "render.png"))
    results, picture = check(accelerator, options)
    tk.plot_captioned(picture, CAPTIONS[: len(picture)], folder / "render.png")
    tk.finish_job(accelerator, options, folder, results)
    stop_if_failed(results["checks"])


if __name__ == "__main__":
    main()
