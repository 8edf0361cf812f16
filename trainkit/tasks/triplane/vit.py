"""The ViT-to-triplane model of smoke_triplane.py: its options, its loss, and its fit to the views of one scene."""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from models.pixels import to_pixels
from models.triplane.cameras import RIGS, frontal_camera, share_in_box
from models.triplane.model import Triplane, TriplaneConfig, Views
from trainkit.data.batches import eval_loader, run_length
from trainkit.errors import say
from trainkit.launch.options import TrainOptions, common, option
from trainkit.run.checkpoints import resume
from trainkit.run.compression import compress_gradients
from trainkit.run.folder import finish_run, keep_best, start_run
from trainkit.run.loop import end_step, evaluation_due, stoppable, train_batches
from trainkit.run.metrics import log_evaluation, record
from trainkit.run.naming import needs_first_weights
from trainkit.store.files import digest
from trainkit.store.weights import copy_weights, load_model
from trainkit.tasks.posed import read_views, scene_views
from trainkit.tasks.triplane.showing import draw_orbit, draw_views, scene_of, score_views

Regulariser = Literal["l1", "l1-alt", "monotonic-detach", "monotonic-fixed", "total-variation"]


@dataclass
class VitOptions(TrainOptions):
    cfg: Literal["ffhq", "afhq", "shapenet"] = option("ffhq", "the cameras, ray range and samples per ray")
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


def model_config(options: VitOptions) -> TriplaneConfig:
    shared = {name: value for name, value in asdict(options).items() if name in TriplaneConfig.__annotations__}
    return TriplaneConfig(**asdict(RIGS[options.cfg]), **shared, super_resolution=options.sr_module == "conv")


def warn_if_blind(cameras: Tensor, config: TriplaneConfig) -> None:
    if (share := 1 - share_in_box(cameras, config)) > 0.5:
        span = f"{config.ray_start} to {config.ray_end}"
        say(f"warning: {share:.0%} of the rays miss the box or end before it, at distances {span}: try another --cfg")


def regularising(options: VitOptions, step: int) -> bool:
    return options.density_reg > 0 and (step - 1) % options.density_reg_every == 0


def image_loss(views: Views, targets: Tensor, options: VitOptions) -> Tensor:
    """targets: uint8. The raw image is trained too, so that the geometry has to explain the picture."""
    targets = targets / 127.5 - 1
    loss = F.mse_loss(views.image, targets)
    if options.sr_module == "conv":
        loss = loss + F.mse_loss(views.image_raw, F.avg_pool2d(targets, 2))
    if views.penalty is not None:
        loss = loss + options.density_reg_every * views.penalty
    return loss


def colour_and_depth(views: Views, config: TriplaneConfig) -> Tensor:
    """(b, 2, 3, side, side) uint8. Near is bright, and empty is black."""
    nearness = views.opacity * (config.ray_end - views.depth) / (config.ray_end - config.ray_start)
    depth = F.interpolate(2 * nearness - 1, config.image_size).expand_as(views.image)
    return to_pixels(torch.stack([views.image, depth], 1).detach().nan_to_num())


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


def fit(accelerator: Accelerator, options: VitOptions, **results: Any) -> None:
    """`results` join those of the run."""
    # Dropout would only blur a single scene.
    config = replace(model_config(options), holds_tokens=True, dropout=0.0)
    device = accelerator.device
    if options.data == "scene":
        if os.path.exists("scene/dataset.json"):
            say("note: this fits the built-in scene; write --data ./scene for the folder of that name")
        posed = scene_views(config, config.image_size, all_around=options.cfg == "shapenet")
    else:
        posed = read_views(options.data, config.image_size, options.max_device_gib, options.white_level)
    warn_if_blind(posed.cameras, config)
    train, val = posed.split(device)
    say(f"data: {options.data}, {len(train)} views to fit and {len(val)} held out")
    total_steps, steps_per_epoch = run_length(options, len(train))

    model = Triplane(config).to(device)
    if options.init_from and needs_first_weights(accelerator, options):
        copy_weights(load_model(options.init_from, Triplane), model)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    identity = "scene" if options.data == "scene" else digest(posed.cameras.tolist(), posed.images.sum().item())
    run = start_run(accelerator, options, model, total_steps, steps_per_epoch, identity)
    val_loader = eval_loader(accelerator, val, options.batch_size)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    compress_gradients(run, net)
    resume(run, net)
    # One camera conditions every view. Given each view's own, the planes could show each a different scene.
    scene = {"tokens": model.tokens, "condition": frontal_camera(config).to(device)}

    for step, micro_batches in train_batches(run, train):
        cosine = (1 + math.cos(math.pi * (step - 1) / total_steps)) / 2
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
            record(run, loss=loss)

        if evaluation_due(run):
            rendered = render_views(accelerator, net, config, scene, stoppable(run, val_loader))
            log_evaluation(run, score_views(rendered))
            draw_views(rendered, run.folder / "pictures" / "render.png")
            keep_best(run, "psnr", higher_is_better=True)
        end_step(run, lr=lr)  # logs, saves and stops, each when it is due

    if accelerator.is_main_process:
        full_turn = None if options.orbit is None else options.orbit == "turn"
        draw_orbit(scene_of(model, full_turn), config.image_size, run.folder / "pictures" / "orbit.gif")
    finish_run(run, **results)
