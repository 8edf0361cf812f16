#!/usr/bin/env python
"""Test a machine or a cluster before a long job, with a ViT-to-triplane volume renderer (Chan et al. 2022).

    python scripts/smoke_triplane.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/smoke_triplane.py
    python scripts/smoke_triplane.py --fit-steps 800

It takes a few optimiser steps at full size, prints a table of checks and one of the processes, and exits with 1 if a
check fails. With --fit-steps it then fits a model to posed views, and writes an orbit; the options of a training run
apply to that fit. A --data with a transforms.json goes to fit_triplane.py instead. docs/triplane.md has the results.
"""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator, GradScalerKwargs
from torch import Tensor

import trainkit as tk
from models.triplane.cameras import check_camera, frontal_camera
from models.triplane.model import Triplane
from models.triplane.scene import render_scene, trace_scene
from trainkit import option
from trainkit.tasks.posed import refuse_reading_flags, warn_of_pixel_units
from trainkit.tasks.triplane import health
from trainkit.tasks.triplane.handover import hand_over_to_direct_fit
from trainkit.tasks.triplane.health import avoid_old_mps
from trainkit.tasks.triplane.vit import (
    VitOptions,
    colour_and_depth,
    fit,
    image_loss,
    model_config,
    regularising,
    warn_if_blind,
)

PRECISION_TOLERANCE = 0.02  # mean difference of pixels in [-1, 1]
FIT_ONLY = ("data", "init_from", "grad_accum", "quantization_bits", "powersgd_rank", "stop_after", "rays", "orbit")
CAPTIONS = [["ray-traced"], ["volume-rendered:", "should look alike"], ["the model,", "barely trained"], ["its depth"]]


@dataclass
class Options(VitOptions):
    """VitOptions has those of the model, and of a fit."""

    camera: list[float] = option([], "25 numbers to check with; by default the frontal camera", free=True)
    steps: int = option(3, "optimiser steps to check", low=2, free=True)


SMOKE = dict(image_size=16, patch=2, steps=2)
SMOKE_FIT = SMOKE | dict(rays=32)
FIT = dict(image_size=64, patch=4, batch_size=8, eval_every=200, decoder_lr_mul=10.0)  # sized for a CPU


def read_options() -> tuple[Options, bool]:
    """The options, and whether they ask for a fit."""
    options = tk.parse_options(Options, {})
    fitting = bool(options.max_steps or options.epochs)
    preset = dict(FIT) if fitting else {"batch_size": int(os.environ.get("WORLD_SIZE", "1"))}
    if options.smoke:
        preset |= SMOKE_FIT if fitting else SMOKE
    options = tk.with_preset(options, preset)
    for name in FIT_ONLY:
        if not fitting and getattr(options, name) != getattr(Options, name):
            raise tk.UserError(f"{tk.flag(name)} applies to a fit: add --fit-steps")
    refuse_reading_flags(options)
    if options.sr_module == "conv" and options.image_size % 2:
        raise tk.UserError(f"--sr-module conv needs an even --image-size, not {options.image_size}")
    avoid_old_mps(options)
    return options, fitting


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
    warn_of_pixel_units(camera)
    warn_if_blind(camera, config)
    cameras = camera.to(device).expand(share, -1)
    targets = trace_scene(camera, config, config.image_size).to(device).expand(share, -1, -1, -1)
    stream = tk.generator(options.seed, "tokens", accelerator.process_index)  # other tokens, so other gradients
    tokens = torch.randn(share, config.grid**2, config.width, generator=stream).to(device)

    model = Triplane(config).to(device)
    tk.say(f"model: {sum(p.numel() for p in model.parameters()):,} parameters; {share} images for each process")
    error = precision_error(accelerator, model, tokens, cameras)
    optimizer = torch.optim.Adam(model.parameters(), options.learning_rate, fused=True)
    net, optimizer = accelerator.prepare(model, optimizer)
    checks = {"same_weights_before": health.same_weights(model), "mixed_precision": error < PRECISION_TOLERANCE}
    seconds, losses = [], []
    for step in range(1, options.steps + 1):
        start = health.clock(device)
        with health.own_gradients(model) as own:
            views = net(tokens, cameras, regularise=regularising(options, step))
            loss = image_loss(views, targets, options)
            accelerator.backward(loss)
        paused = health.clock(device)
        checks |= {
            "output_shape": views.image.shape == (share, 3, config.image_size, config.image_size),
            "finite_outputs": all(each.isfinite().all() for each in views if each is not None),
            "finite_gradients": all(gradient.isfinite().all() for gradient in own.values()),
            "every_parameter_has_a_gradient": all(p in own and own[p].any() for p in model.parameters()),
            "gradients_are_the_mean": health.gradients_are_means(accelerator, model, own),
        }
        checks = health.on_every_process(checks)
        resumed = health.clock(device)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(paused - start + health.clock(device) - resumed)
        losses.append(loss.nan_to_num(-1, -1).item())
        if not all(checks.values()):
            break
    checks["same_weights_after"] = health.same_weights(model)

    processes = health.describe_processes(accelerator, seconds[-1])
    bandwidth = health.allreduce_bandwidth(accelerator)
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


def main() -> None:
    # Set-up
    hand_over_to_direct_fit()
    options, fitting = read_options()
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
