#!/usr/bin/env python
"""Pretrain ImageGPT (Chen et al. 2020) to predict each pixel of an image from those before it.

    python scripts/pretrain_imagegpt.py --smoke
    python scripts/pretrain_imagegpt.py --config laptop
    python scripts/pretrain_imagegpt.py --config laptop --objective bert
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/pretrain_imagegpt.py --config s
    accelerate launch --config_file accelerate_configs/4gpu_fsdp.yaml scripts/pretrain_imagegpt.py --config l \\
        --activation-checkpointing
    python scripts/pretrain_imagegpt.py --init-from openai/imagegpt-small --data my_photos --learning-rate 1e-4

The loss starts at ln(colours) nats per token. The run's model/ folder is a transformers checkpoint, and the same
command resumes a stopped run. docs/imagegpt.md has the results.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL.Image import Resampling
from torch import Tensor, nn

import trainkit as tk
from models.imagegpt import MASKED_SHARE, ImageGPT, ImageGPTConfig
from models.muon import MuonAdamW, held_then_linear
from trainkit import common, option
from trainkit.tasks.imagegpt import (
    check_palette,
    check_sampling,
    fit_palette,
    load_imagegpt,
    read_palette,
    replace_palette,
    save_imagegpt,
)

SHAPE = ("image_size", "n_clusters", "hidden_size", "n_layers", "n_heads", "objective")
DROPOUTS = ("embed_pdrop", "attn_pdrop", "resid_pdrop", "mlp_pdrop")
MUON_RATE = 0.02
MUON_ADAMW_RATE = 0.01  # of the embeddings, norms and head at width 64. It falls as the root of the width
FINE_TUNING = 0.1  # of those two rates, for weights that are trained already


@dataclass
class Options(tk.TrainOptions):
    config: str | None = option(None, "laptop (the defaults), xs, s, m, l, or a YAML file of options", free=True)
    init_from: str | None = option(None, "a run, a transformers folder or a hub id; it brings its shape and palette")
    model_class: str | None = tk.class_option("a network of your own, in place of ImageGPT")
    image_size: int = common("image_size", 16, "--n-pixels")
    batch_size: int = common("batch_size", 32)
    epochs: float = common("epochs", 1.0)
    max_steps: int | None = common("max_steps", None, "--total-steps")
    objective: Literal["causal", "bert"] = option("causal", "bert predicts hidden pixels from all the others")
    n_clusters: int = option(32, "colours in the palette", low=2, high=2**15 - 1)
    clusters: str | None = option(None, "a (colours, 3) .npy palette; by default k-means fits one", first=True)
    clusters_range: Literal["unit", "signed", "bytes"] | None = option(None, "its values: [0, 1], [-1, 1] or [0, 255]")
    refit_palette: bool = option(False, "fit a palette to --data, in place of that of --init-from")
    keep_palette: bool = option(False, "use that of --init-from or --clusters even if it suits --data badly", free=True)
    hidden_size: int = option(64, "the model's width", low=1, high=2**14)
    n_layers: int = option(4, "transformer blocks", low=1, high=1000)
    n_heads: int = option(2, "attention heads; must divide the width", low=1)
    embed_pdrop: float = option(0.0, "dropout on the embeddings", low=0, high=1)
    attn_pdrop: float = option(0.0, "dropout on the attention weights; on a CPU this rules out fusing", low=0, high=1)
    resid_pdrop: float = option(0.0, "dropout on the attention's output", low=0, high=1)
    mlp_pdrop: float = option(0.0, "dropout on the MLP's output", low=0, high=1)
    optimizer: Literal["adamw", "muon"] = option("muon", "xs, a file of options or a typed --lr imply adamw")
    learning_rate: float = option(
        5e-3, "AdamW's peak learning rate; by default 0.005 alone, and beside Muon 0.01 at width 64", "--lr", above=0
    )
    muon_lr: float = option(MUON_RATE, "Muon's peak learning rate; --init-from has a tenth of it", above=0)
    warmup_steps: int = option(100, "steps in which the learning rate rises; by default 0 with Muon, else 100", low=0)
    weight_decay: float = option(0.0, "on the linear layers' weights", low=0)
    betas: list[float] = option([0.9, 0.95], "AdamW's two betas", low=0, high=0.999999)
    flip: bool = option(False, "mirror half of the training images")
    activation_checkpointing: bool = option(False, "recompute each block in backward, to save memory", free=True)
    samples: int = option(16, "images to generate at each evaluation", low=0, high=1024, free=True)
    device: str | None = option(None, "cpu means --cpu; accelerate launch --gpu_ids chooses GPUs", free=True)


SMOKE = dict(data="digits", image_size=8, n_clusters=8, hidden_size=32, n_layers=2, n_heads=2)
SMOKE |= dict(batch_size=32, epochs=2, warmup_steps=10, optimizer="adamw")


def read_options(argv: list[str] | None) -> Options:
    options = tk.parse_options(Options, SMOKE, argv=argv, configs="imagegpt")
    # The original's files and command lines mean their learning rate for all the weights.
    if is_file(options.config) or tk.was_typed(options, "learning_rate"):
        options = tk.with_preset(options, dict(optimizer="adamw"))
    if options.device not in (None, "cpu"):
        raise tk.UserError(f"--device {options.device}: choose GPUs with accelerate launch --gpu_ids {options.device}")
    if options.device == "cpu":
        options.cpu = True
    if len(options.betas) != 2:
        raise tk.UserError(f"--betas takes two numbers, not {len(options.betas)}")
    if options.refit_palette and (options.keep_palette or not options.init_from):
        raise tk.UserError("--refit-palette replaces the palette of --init-from: give that, and not --keep-palette")
    return options


def is_file(config: str | None) -> bool:
    return Path(config or "").expanduser().is_file()


def model_classes(options: Options) -> tuple[type[ImageGPT], type[ImageGPTConfig]]:
    """The network and its config: those that this script imports, unless --model-class names another."""
    kind = tk.load_class(options.model_class, ImageGPT)
    return kind, tk.config_class(kind, ImageGPTConfig)


def with_shape_of_source(options: Options, init_from: str) -> Options:
    """The shape follows from --init-from, and a flag or a named --config must agree with it."""
    kind, config_kind = model_classes(options)
    source = tk.resumed_config(options, config_kind) or load_imagegpt(init_from, kind).config
    shape = {name: getattr(source, name) for name in SHAPE}
    has_named_shape = options.config and not is_file(options.config) and not options.smoke
    if has_named_shape:
        options = tk.with_preset(options, dict(objective=source.objective))
    else:
        options = tk.with_preset(options, shape)

    for name, theirs in shape.items():
        ours = getattr(options, name)
        if ours != theirs:
            raise tk.UserError(f"--init-from has {name} {theirs}, and this run asks for {ours}: leave that out")
    if options.clusters:
        raise tk.UserError("--init-from brings the palette that its weights were trained with: drop --clusters")
    return options


def complete_options(options: Options) -> Options:
    """Add the defaults that follow from the model's shape."""
    scale = 1.0
    if options.init_from:
        options = with_shape_of_source(options, options.init_from)
        if not tk.was_typed(options, "muon_lr"):
            scale = FINE_TUNING
    options = tk.with_preset(options, dict(muon_lr=scale * MUON_RATE))
    if options.hidden_size % options.n_heads:
        raise tk.UserError(f"--n-heads {options.n_heads} does not divide --hidden-size {options.hidden_size}")

    if options.optimizer == "muon":  # a named --config has AdamW's learning rate and warm-up
        rate = MUON_ADAMW_RATE * (64 / options.hidden_size) ** 0.5 * scale
        options = tk.with_preset(options, dict(learning_rate=rate, warmup_steps=0))
    elif tk.was_typed(options, "muon_lr", this_launch=True):
        raise tk.UserError("--muon-lr needs --optimizer muon")

    if options.objective == "bert":
        options = tk.with_preset(options, dict(samples=0))
        if options.samples:
            raise tk.UserError("a model with --objective bert cannot sample images: leave --samples out")
    return options


def build_model(accelerator: Accelerator, options: Options, images: tk.ImageSet) -> ImageGPT:
    shape = {name: getattr(options, name) for name in SHAPE}
    dropouts = {name: getattr(options, name) for name in DROPOUTS}
    kind, config_kind = model_classes(options)
    if resumed := tk.resumed_config(options, config_kind):
        return kind(resumed)  # the checkpoint has the weights and the palette

    if options.init_from:
        model = load_imagegpt(options.init_from, kind, **dropouts).train()
        if options.refit_palette:
            replace_palette(model, tk.on_main(accelerator, fit_palette, images, options.n_clusters, True))
        elif not options.keep_palette:
            tk.on_main(accelerator, check_palette, model.palette, images, "add --refit-palette")
        return model

    if tk.resumed_run(options):
        palette = None  # the checkpoint has it
    elif options.clusters:
        palette = read_palette(options.clusters, options.clusters_range, options.n_clusters)
        if not options.keep_palette:
            tk.on_main(accelerator, check_palette, palette, images, "leave --clusters out")
    else:
        palette = tk.on_main(accelerator, fit_palette, images, options.n_clusters)
    return kind(config_kind(**shape, **dropouts), palette)


def build_optimizer(options: Options, model: ImageGPT) -> torch.optim.Optimizer:
    linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    decayed: dict[str, Any] = {
        "params": [p for p in model.parameters() if p in linear],
        "weight_decay": options.weight_decay,
    }
    undecayed = {"params": [p for p in model.parameters() if p not in linear], "weight_decay": 0.0}
    betas = options.betas[0], options.betas[1]
    if options.optimizer == "adamw":
        return torch.optim.AdamW([decayed, undecayed], betas=betas, fused=True)
    head = decayed | {"params": [model.lm_head.weight]}
    matrices = decayed | {"params": [p for p in model.h.parameters() if p in linear], "orthogonal": True}
    return MuonAdamW([head, undecayed, matrices], betas)


def learning_rate(options: Options, step: int, total_steps: int) -> float:
    """AdamW's. Steps count from 1, and none of them has a learning rate of 0."""
    if options.optimizer == "muon":
        return options.learning_rate * held_then_linear(step, total_steps, options.warmup_steps)
    if step <= options.warmup_steps:
        return options.learning_rate * step / options.warmup_steps
    progress = (step - 1 - options.warmup_steps) / (total_steps - options.warmup_steps)
    return options.learning_rate * (1 + math.cos(math.pi * progress)) / 2


def image_losses(run: tk.Run, net: nn.Module, config: ImageGPTConfig, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's summed loss in nats, and the number of pixels that it is over: all, or those that BERT hides."""
    inputs = tokens
    scored = torch.ones_like(tokens, dtype=torch.bool)
    if config.objective == "bert":
        scored = tk.example_noise(run, tokens.shape, uniform=True) < MASKED_SHARE
        inputs = tokens.masked_fill(scored, config.n_clusters)
    losses = F.cross_entropy(net(inputs).flatten(0, 1), tokens.flatten(), reduction="none")
    return (losses.view_as(tokens) * scored).sum(1), scored.sum(1)


@torch.no_grad()
def evaluate(run: tk.Run, net: nn.Module, model: ImageGPT, batches: Iterable[tk.Batch]) -> dict:
    net.eval()
    rows = []
    for batch in batches:
        row = image_losses(run, net, model.config, model.tokenise(batch.images))
        rows.append(run.accelerator.gather_for_metrics(row))
    net.train()
    losses, counts = (torch.cat(column).cpu().double() for column in zip(*rows, strict=True))
    return {"loss": (losses.sum() / counts.sum().clamp(min=1)).item(), "examples": len(losses)}


def draw_samples(accelerator: Accelerator, options: Options, model: ImageGPT) -> Tensor:
    """Each process generates its share."""
    share = math.ceil(options.samples / accelerator.num_processes)
    first = share * accelerator.process_index
    noise = tk.sample_noise(options.seed, range(first, first + share), options.image_size**2)
    with accelerator.autocast():
        check_sampling(model)  # an edit can break the key-value cache
        tokens = model.sample(noise.to(accelerator.device))
    return model.paint(accelerator.gather(tokens)[: options.samples])


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = read_options(argv)
    accelerator = Accelerator(**tk.accelerator_settings(options, sharding=True))
    options = tk.set_up_training(accelerator, options)
    options = complete_options(options)

    # Data
    side = options.image_size
    data = tk.load_splits(accelerator, options, side, resample=Resampling.BILINEAR)  # as transformers resizes
    val_loader = tk.eval_loader(accelerator, data.val, options.batch_size // options.grad_accum, options.workers)

    # Model and optimiser
    with tk.building(accelerator):
        model = build_model(accelerator, options, data.train)
    tk.shard(accelerator, model, blocks=model.h)
    model.recompute = options.activation_checkpointing
    optimizer = build_optimizer(options, model)

    # The run folder, and any checkpoint in it
    sources = {}
    if options.clusters and tk.needs_first_weights(accelerator, options):
        sources["clusters"] = tk.digest(model.palette.tolist())
    run = tk.claim_run(accelerator, options, model, data.train, data, flip=options.flip, sources=sources)
    run.save_model = save_imagegpt
    tk.check_warm_up("--warmup-steps", options.warmup_steps, run.total_steps)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # A dataset that is held on the device is quantised once; only now is the palette sure to be the run's.
    stored = None
    if data.train.pixels is not None:
        parts = data.train.pixels.permute(0, 3, 1, 2).split(1024)
        stored = torch.cat([model.tokenise(part).short() for part in parts])

    # Training. Each hidden pixel weighs the same, so the divisor is their expected number, and not a micro-batch's own.
    scored_pixels: float = side**2
    if options.objective == "bert":
        scored_pixels *= MASKED_SHARE
    for step, micro_batches in tk.train_batches(run, data.train):
        lr = learning_rate(options, step, run.total_steps)
        for group in optimizer.param_groups:
            group["lr"] = lr
            if group.get("orthogonal"):  # Muon's group follows the same schedule from its own peak
                group["lr"] = lr * options.muon_lr / options.learning_rate

        for batch in micro_batches:
            if stored is None:
                tokens = model.tokenise(batch.images)  # (batch, pixels)
            else:
                tokens = stored[batch.indices].long()
            if options.flip:
                coin = batch.noise[:, tk.Noise.ACROSS, None]  # no crop needs it, and stored runs were flipped by it
                mirrored = tokens.view(-1, side, side).flip(2).flatten(1)
                tokens = torch.where(coin < 0.5, mirrored, tokens)
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                losses, _ = image_losses(run, net, model.config, tokens)
                loss = losses.mean() / scored_pixels
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):
            scores = evaluate(run, net, model, batches)
            tk.log_and_keep_best(run, scores, "loss", higher_is_better=False)
            if options.samples:
                tk.log_picture(run, "samples", draw_samples(accelerator, options, model))
        tk.end_step(run, lr=lr, epoch=step / run.steps_per_epoch)  # logs, saves and stops, each when it is due

    tk.finish_run(run, uniform_loss=math.log(options.n_clusters))


if __name__ == "__main__":
    main()
