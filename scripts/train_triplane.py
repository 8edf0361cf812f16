#!/usr/bin/env python
"""Train a ViT to turn one photo into a triplane that renders the object from any side, as in LN3Diff (Lan et al. 2024).

    python scripts/train_triplane.py --smoke
    python scripts/train_triplane.py --data runs/objects --output-dir runs/model
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/train_triplane.py --data objects --recipe gpu

--data has a folder of posed views for each object, such as render_meshes.py writes. It is scored on unseen objects,
beside a baseline that shows the most similar training object. render_triplane.py --photo then makes an orbit and a
mesh from a photo. The same command resumes a stopped run, and docs/objects.md has the results.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import Tensor, nn

import trainkit as tk
from models.muon import MuonAdamW, held_then_linear
from models.pixels import psnr, ssim, to_pixels
from models.triplane.photo import PhotoConfig, PhotoToPlanes
from trainkit import common, option
from trainkit.tasks.triplane import (
    NOT_FOR_VIEWS,
    ObjectBatch,
    Objects,
    ScoredObjects,
    TrainingObjects,
    avoid_old_mps,
    load_objects,
    retrieval_errors,
    typical_view,
    view_reading,
)

MUON_SCALE = 4  # of the learning rate
WARM_UP = 0.02  # of the run
OBJECTS_SHOWN = 6
FOR_OBJECTS = ("workers", "where", "train_split", "eval_split", "unseen_data")  # common options that apply here


@dataclass
class Options(tk.TrainOptions):
    omitted = ("max_device_gib", *(name for name in NOT_FOR_VIEWS if name not in FOR_OBJECTS))
    recipe: Literal["small", "gpu"] = option("small", "small takes ten minutes on a CPU; gpu has the original's sizes")
    data: str = option("spheres", "a folder with a folder of posed views for each object, or spheres", "--data_path")
    model_class: str | None = tk.class_option("a network of your own, in place of PhotoToPlanes")
    image_size: int = option(64, "side in pixels that the views are brought to", low=16, high=1024)
    batch_size: int = option(8, "objects per optimiser step, over all processes", low=1)
    max_steps: int | None = common("max_steps", 3000)
    eval_every: int | None = common("eval_every", 3000)
    log_every: int = common("log_every", 250)
    workers: int = common("workers", 0)
    rays: int = option(192, "rendered of each object in a step", low=1)
    learning_rate: float = option(3e-3, "AdamW's peak learning rate; Muon has four times that", "--lr", above=0)
    weight_decay: float = option(0.05, "on the matrices that Muon trains", "--wd", low=0)
    mask_weight: float = option(0.5, "of the opacity's squared error, where the views have masks", low=0)
    depth_weight: float = option(0.1, "of the depth's error, where they have depth maps", low=0)
    scored_views: int = option(4, "of each unseen object, beside its photo", low=1, high=64)
    # The model
    encoder: str | None = option(None, "a frozen ViT such as facebook/dinov2-small; by default a small one is trained")
    grid: int = option(8, "tokens along a side", low=1, high=64)
    width: int = option(96, "of a token; a multiple of 24", low=24, high=4096)
    depth: int = option(2, "the ViT's blocks", low=1, high=64)
    patch: int = option(4, "plane texels along a token's side", low=1, high=64)
    channels: int = option(16, "of a plane", low=1, high=256)
    samples: int = option(24, "evenly spaced on a ray", low=4, high=1024)
    fine_samples: int = option(0, "further ones, where those found something", low=0, high=1024)
    # For cameras that were written wrongly, as in fit_triplane.py.
    camera_axes: Literal["opengl", "opencv"] | None = option(None, "the poses' axes; by default those of the format")
    world_to_camera: bool = option(False, "the poses are world-to-camera matrices, which are to be inverted")
    field_of_view: float | None = option(None, "degrees across a view, in place of its focal length", low=1, high=179)
    trust_cameras: bool = option(False, "use cameras that look wrong, as they are")


SMOKE = dict(
    data="spheres", image_size=16, max_steps=60, grid=2, width=24, depth=1, rays=64, samples=12, scored_views=2
)
GPU = dict(image_size=128, encoder="facebook/dinov2-small", grid=14, width=384, patch=16, channels=32)
GPU |= dict(samples=64, fine_samples=64, rays=2048, batch_size=32, learning_rate=1e-3)
GPU |= dict(max_steps=100_000, eval_every=5000, workers=8, under_smoke=dict(encoder=None, batch_size=8, workers=0))
RECIPES: dict[str, dict] = {"small": {}, "gpu": GPU}


def build_model(options: Options, objects: Objects) -> PhotoToPlanes:
    if options.width % 24:
        raise tk.UserError(f"--width {options.width} should be a multiple of 24, which is a head's width")
    backbone = None
    normalisation = {}
    if options.encoder:
        from transformers import AutoImageProcessor, AutoModel  # slow to import

        with tk.blame(f"--encoder {options.encoder}"):
            backbone = AutoModel.from_pretrained(options.encoder, trust_remote_code=False, dtype=torch.float32)
            processor = AutoImageProcessor.from_pretrained(options.encoder, trust_remote_code=False)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        normalisation = dict(backbone_mean=tuple(mean), backbone_std=tuple(std))
        if not isinstance(getattr(backbone.config, "patch_size", None), int):
            raise tk.UserError(f"--encoder {options.encoder} is not a ViT: try facebook/dinov2-small")
    kind = tk.load_class(options.model_class, PhotoToPlanes)
    config = tk.config_class(kind, PhotoConfig)(
        image_size=options.image_size,
        grid=options.grid,
        width=options.width,
        depth=options.depth,
        heads=options.width // 24,
        patch=options.patch,
        channels=options.channels,
        n_coarse=options.samples,
        n_fine=options.fine_samples,
        backbone=backbone.config.to_json_string() if backbone else "",
        **normalisation,
        **typical_view(objects.train),  # type: ignore[arg-type]
    )
    model = kind(config)
    if backbone:
        model.backbone.load_state_dict(backbone.state_dict())
        with tk.blame(f"--encoder {options.encoder} at --grid {options.grid}", ValueError, RuntimeError):
            model.field(torch.zeros(1, 4, 16, 16), torch.ones(1, 3, 4), torch.ones(1))  # it may be tied to one size
    return model


def build_optimizer(options: Options, model: PhotoToPlanes) -> torch.optim.Optimizer:
    plain: dict[str, Any] = {"params": [], "scale": 1}
    inner: dict[str, Any] = {
        "params": [],
        "scale": MUON_SCALE,
        "orthogonal": True,
        "weight_decay": options.weight_decay,
    }
    for name, weight in model.named_parameters():
        is_inner = weight.ndim > 1 and name.startswith(("vit.blocks", "vit.to_planes", "to_tokens", "local.2"))
        if weight.requires_grad:
            group = inner if is_inner else plain
            group["params"].append(weight)
    return MuonAdamW([plain, inner], betas=(0.9, 0.95))


def over_backdrop(batch: ObjectBatch, colours: Tensor, opacities: Tensor) -> Tensor:
    return colours + (1 - opacities[..., None]) * batch.backdrops


def losses_of(batch: ObjectBatch, colours: Tensor, depths: Tensor, opacities: Tensor) -> dict[str, Tensor]:
    """Means over all rays. One whose view has no mask, or no depth, adds nothing to that loss."""
    errors = {
        "colour_loss": (over_backdrop(batch, colours, opacities) - batch.colours).square().mean(2),
        "mask_loss": (opacities - batch.alphas).square() * (batch.alphas >= 0),
        "depth_loss": (depths - batch.depths).abs() * (batch.depths > 0) * opacities.detach(),
    }
    return {name: (batch.weights * each).mean() for name, each in errors.items()}


@torch.no_grad()
def evaluate(accelerator: Accelerator, net: nn.Module, batches: Iterable[ObjectBatch]) -> tuple[Tensor, Tensor, Tensor]:
    """Each object's squared error and SSIM, and for the first ones (objects, 1 + 2 x views, 3, side, side) pictures."""
    net.eval()
    rows = []
    shown: list[Tensor] = []
    for batch in batches:
        colours, _, opacities = net(*batch[:5])
        known = batch.weights[..., None] > 0  # (objects, rays, 1)
        ours = to_pixels(2 * over_backdrop(batch, colours, opacities).where(known, batch.colours) - 1)
        true = to_pixels(2 * batch.colours - 1)
        errors = ((ours.float() - true) / 255).square().sum((1, 2)) / (3 * known.sum((1, 2))).clamp(min=1)

        # The rays are whole views, so they become (objects, views, 3, side, side) images.
        side = batch.photos.shape[-1]
        ours, true = (each.view(len(each), -1, side, side, 3).permute(0, 1, 4, 2, 3) for each in (ours, true))
        similarities = ssim(ours.flatten(0, 1), true.flatten(0, 1)).view(len(ours), -1).mean(1)
        pairs = torch.stack([ours, true], 2).flatten(1, 2)
        pictures = torch.cat([to_pixels(2 * batch.photos[:, None, :3] - 1), pairs], 1).contiguous()
        errors, similarities, pictures = accelerator.gather_for_metrics((errors, similarities, pictures))
        rows.append((errors.cpu(), similarities.cpu()))
        shown += pictures[: OBJECTS_SHOWN - len(shown)].cpu().unbind()
    net.train()
    errors, similarities = map(torch.cat, zip(*rows, strict=True))
    return errors, similarities, torch.stack(shown)


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, SMOKE, argv=argv, recipes=RECIPES)
    avoid_old_mps(options)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)

    # Data, and the baseline
    objects = load_objects(accelerator, options, view_reading(asdict(options)), options.image_size)
    options = tk.find_run(accelerator, options, data=objects.identity)
    train = TrainingObjects(objects.train, options.rays, repeats=math.ceil(options.batch_size / len(objects.train)))
    test = ScoredObjects(objects.test, options.scored_views)
    val_loader = tk.eval_loader(accelerator, test, options.batch_size // options.grad_accum, options.workers)

    # Model and optimiser
    kind = tk.load_class(options.model_class, PhotoToPlanes)
    resumed = tk.resumed_config(options, tk.config_class(kind, PhotoConfig))
    if resumed and not options.fork:
        model = kind(resumed)  # the checkpoint has the weights, also those of --encoder
    else:
        model = build_model(options, objects)
    tk.init_model(accelerator, options, model)
    optimizer = build_optimizer(options, model)

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, train, objects)
    run.unit = "objects"
    retrieval_psnr = psnr(tk.on_main(accelerator, retrieval_errors, objects.train, test))
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # Training
    for step, micro_batches in tk.train_batches(run, train):
        lr = options.learning_rate * held_then_linear(step, run.total_steps, round(WARM_UP * run.total_steps))
        for group in optimizer.param_groups:
            group["lr"] = group["scale"] * lr

        for batch in micro_batches:
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                losses = losses_of(batch, *net(*batch[:5]))
                loss = losses["colour_loss"] + options.mask_weight * losses["mask_loss"]
                loss = loss + options.depth_weight * losses["depth_loss"]
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss, **losses)

        if batches := tk.evaluation_batches(run, val_loader):
            errors, similarities, pictures = evaluate(accelerator, net, batches)
            scores = {"psnr": psnr(errors), "retrieval_psnr": retrieval_psnr, "ssim": similarities.mean().item()}
            tk.log_and_keep_best(run, scores | {"examples": len(errors)}, "psnr", higher_is_better=True)
            labels = ["photo", *["predicted", "true"] * options.scored_views]
            tk.log_picture(run, "views", pictures.flatten(0, 1), len(labels), labels * len(pictures))
        tk.end_step(run, lr=lr)  # logs, saves and stops, each when it is due

    tk.finish_run(run)


if __name__ == "__main__":
    main()
