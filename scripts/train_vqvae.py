#!/usr/bin/env python
"""Train the multi-scale VQVAE whose tokens VAR (Tian et al. 2024) learns to predict.

    python scripts/train_vqvae.py --smoke
    python scripts/train_vqvae.py --data cifar10
    python scripts/train_vqvae.py --data cifar10 --eval-only --init-from runs/NAME --features inception
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/train_vqvae.py --data my_photos \\
        --init-from vae_ch160v4096z32.pth --pn 256 --learning-rate 2e-5 --recipe sharp

The default recipe, small, gives the best samples in a few minutes on a CPU. --recipe pixels trains the official
architecture on pixel error, and --recipe sharp adds a perceptual and an adversarial loss. Give the finished run to
train_var.py as --vae. The same command resumes a stopped run, and docs/tokenizer.md has the results.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

import trainkit as tk
from models.codebook import count_uses, revive_codes, track_usage
from models.image_losses import (
    Discriminator,
    FirstStage,
    PerceptualLoss,
    adaptive_weight,
    feature_discriminator,
    fooling_loss,
    hinge_loss,
    pixel_loss,
)
from models.muon import MuonAdamW, convolution_groups
from models.pixels import psnr, squared_errors
from models.quantiser import Quantiser, VQVAEConfig
from models.var_recipe import code_usage
from models.vqvae import VQVAE
from trainkit import common, option
from trainkit.tasks.var import (
    LEAST_RESNET_SIDE,
    RESNET,
    load_first_stage,
    load_perceptual_loss,
    load_vqvae,
    parse_scales,
    scale_by_scale,
    score_tokenizer,
)

LEVELS = {2: (1, 2), 4: (1, 2, 4), 8: (1, 2, 2, 4), 16: (1, 1, 2, 2, 4), 32: (1, 1, 2, 2, 4, 4)}  # 16 is the official
SIZES = ("light", "stride", "ch", "vocab_size", "z_channels", "image_size")  # options that --init-from brings


@dataclass
class Options(tk.TrainOptions):
    recipe: Literal["pixels", "sharp", "small", "small-gpu"] = option(
        "small", "--init-from and --adversarial imply pixels"
    )
    batch_size: int = common("batch_size", 16)
    max_steps: int | None = common("max_steps", 3000)
    eval_every: int | None = common("eval_every", 3000)
    epochs: float = common("epochs", 10.0)
    init_from: str | None = option(None, "a run or a .pth file to fine-tune; it brings its own sizes")
    model_class: str | None = tk.class_option("a tokenizer of your own, in place of VQVAE")
    pn: str | None = option(None, "scales, as 1_2_3_4, or 256; by default from --image-size", "--patch-nums")
    light: bool = option(True, "an encoder and a decoder without norms or attention, which learn sooner")
    stride: Literal[2, 4, 8, 16, 32] = option(
        4, "pixels per token of the last scale; by default 4 at 32 pixels, and officially 16", "--patch-size"
    )
    ch: int = option(16, "channels at full resolution; officially 160", "--width", low=4, high=1024)
    res_blocks: int = option(1, "residual blocks in each level; officially 2", low=1, high=16)
    vocab_size: int = option(256, "codes; officially 4096", low=2, high=2**20)
    z_channels: int = option(8, "a code's width; officially 32", low=1, high=1024)
    learning_rate: float = option(
        2e-3, "peak learning rate: a linear rise over a twentieth of the run, then a cosine", "--lr", above=0
    )
    optimizer: Literal["adam", "muon"] = option("muon", "muon trains the inner convolutions, at five times --lr")
    vq_weight: float = option(0.25, "weight of the VQ loss, beside the pixels' L1 + L2", low=0)
    latent_noise: float = option(0.5, "the most noise on the decoder's input in training, relative to it", low=0)
    perceptual: str | None = option(None, "a backbone for a perceptual loss, such as facebook/dinov2-small")
    perceptual_weight: float = option(0.5, "weight of that loss", low=0)
    perceptual_size: int = option(224, "side at which the backbone sees the images", low=1, high=2048)
    adversarial: float = option(0.0, "the adversarial loss's gradient, as a share of the image loss's", low=0)
    projected: str | None = option(RESNET, "instead, a discriminator on the features of this timm ResNet, or untrained")
    projected_weight: float = option(0.2, "weight of its adversarial loss", above=0)
    adversarial_start: float = option(0.5, "share of the run before the discriminator joins in", low=0, high=0.99)
    discriminator_lr: float = option(2e-3, "its peak learning rate, on the same schedule", above=0)
    revive_every: int = option(25, "steps between revivals of dead codes; 0 is never", low=0)
    hflip: bool = option(False, "mirror half of the training images")
    eval_only: bool = option(False, "train nothing: score the tokenizer of --init-from or --output-dir", free=True)
    features: str | None = option(None, "with --eval-only, a network for fd, as in score_samples.py", free=True)
    feature_size: int | None = option(None, "side at which it sees the images", low=1, high=2048, free=True)
    inception_weights: str | None = option(None, "a file for --features inception", free=True)


SMOKE = dict(data="digits", image_size=8, stride=2, vocab_size=64, z_channels=8, epochs=2, learning_rate=4e-3)
SMOKE |= dict(recipe="pixels", eval_every=None)
# The defaults above are the small recipe. The others are changes to it.
SMALL_GPU = dict(ch=64, res_blocks=2, vocab_size=1024, z_channels=16, learning_rate=1e-3, discriminator_lr=1e-3)
SMALL_GPU |= dict(hflip=True, batch_size=128, max_steps=30_000, eval_every=5000)
PIXELS = dict(light=False, stride=8, vocab_size=512, z_channels=16, latent_noise=0.0, optimizer="adam")
PIXELS |= dict(projected=None, projected_weight=0.05, adversarial_start=0.25, discriminator_lr=5e-4)
PIXELS |= dict(batch_size=32, epochs=10.0, eval_every=None)
SHARP = PIXELS | dict(perceptual=RESNET, perceptual_weight=1.0, adversarial=0.2, optimizer="muon")
SMALL_SMOKE = dict(projected="untrained", projected_weight=0.05, latent_noise=1.0)  # --smoke downloads nothing
RECIPES: dict[str, dict] = {
    "small": dict(under_smoke=SMALL_SMOKE),
    "small-gpu": SMALL_GPU | dict(under_smoke=SMALL_SMOKE),
    "pixels": PIXELS,
    "sharp": SHARP | dict(under_smoke=dict(perceptual=None)),
}


def small_stride(side: int) -> int:
    """That which keeps the last scale near 8 tokens a side."""
    for stride, least_side in {16: 128, 8: 64, 4: 16}.items():
        if side >= least_side and side % stride == 0:
            return stride
    return 2


def read_options(argv: list[str] | None) -> Options:
    options = tk.parse_options(Options, SMOKE, argv=argv, recipes=RECIPES)
    if (options.init_from or options.adversarial) and not (tk.was_typed(options, "recipe") or options.smoke):
        options = tk.with_preset(options, PIXELS | dict(recipe="pixels"))
    if options.recipe in ("small", "small-gpu") and not (options.pn or options.smoke):
        options = tk.with_preset(options, dict(stride=small_stride(options.image_size or 32)))

    if (options.feature_size or options.inception_weights) and not options.features:
        raise tk.UserError("--feature-size and --inception-weights go with --features")
    if options.features and not options.eval_only:
        raise tk.UserError("--features scores a finished tokenizer: add --eval-only")
    if options.adversarial and options.projected:
        raise tk.UserError("--adversarial and --projected each bring a discriminator: give one. --projected '' is none")
    if options.eval_only:  # a launch config's bf16, or TF32, would move the metrics
        options = tk.with_preset(options, dict(mixed_precision="no", tf32=False))
    return options


def first_model(options: Options) -> tuple[Options, VQVAE]:
    """The options with the sizes of any --init-from, and the model that training starts from."""
    if not options.init_from:
        return options, build_model(options)
    scales = parse_scales(options.pn) if options.pn else None
    kind = tk.load_class(options.model_class, VQVAE)
    if resumed := tk.resumed_config(options, tk.config_class(kind, VQVAEConfig)):
        source = kind(resumed)  # the checkpoint has the weights
    else:
        with torch.random.fork_rng([]):  # loading leaves the discriminator's first weights as they would be
            source = load_vqvae(options.init_from, scales, retraining=True, kind=kind)
    sizes = {name: getattr(source.config, name) for name in SIZES}
    sizes["res_blocks"] = source.config.num_res_blocks
    options = tk.with_preset(options, sizes)
    for name, theirs in sizes.items():
        if getattr(options, name) != theirs:
            raise tk.UserError(f"--init-from with these scales has {name} {theirs}, not {getattr(options, name)}")
    return options, source.train()


def default_scales(finest: int, light: bool) -> tuple[int, ...]:
    """The official scales, which end at 16, stretched to end at `finest`. A light tokenizer's double at each step."""
    if light:
        return tuple(finest >> halvings for halvings in reversed(range(finest.bit_length())))
    sides = {max(1, round(finest * side / 16)) for side in parse_scales("256")}
    return tuple(sorted(sides | {1}))


def build_model(options: Options) -> VQVAE:
    finest = max(1, (options.image_size or 32) // options.stride)
    scales = parse_scales(options.pn) if options.pn else default_scales(finest, options.light)
    kind = tk.load_class(options.model_class, VQVAE)
    config = tk.config_class(kind, VQVAEConfig)(
        vocab_size=options.vocab_size,
        z_channels=options.z_channels,
        ch=options.ch,
        ch_mult=LEVELS[options.stride],
        num_res_blocks=options.res_blocks,
        patch_nums=scales,
        share_quant_resi=min(4, len(scales)),
        light=options.light,
    )
    if options.image_size not in (None, config.image_size):
        raise tk.UserError(
            f"--image-size {options.image_size} is not --stride {options.stride} times the last scale, {scales[-1]}"
        )
    return kind(config)


def build_optimizer(options: Options, model: VQVAE) -> torch.optim.Optimizer:
    # Some biases have no true gradient, and with the usual epsilon Adam would blow their rounding noise up.
    if options.optimizer == "adam":
        return torch.optim.Adam(model.parameters(), betas=(0.9, 0.95), eps=1e-6, fused=True)
    return MuonAdamW(convolution_groups(model), betas=(0.9, 0.95), eps=1e-6)


def build_perceptual_loss(options: Options, name: str, side: int) -> PerceptualLoss:
    size = options.perceptual_size
    if options.recipe == "sharp" and name == RESNET and not tk.was_typed(options, "perceptual_size"):
        size = max(LEAST_RESNET_SIDE, side)
    return load_perceptual_loss(name, size, side)


class Adversary(NamedTuple):
    view: nn.Module  # frozen: it turns images into what the discriminator reads
    discriminator: nn.Module
    net: nn.Module  # the same, prepared
    optimizer: torch.optim.Optimizer


def build_adversary(run: tk.Run, config: VQVAEConfig, first_stage: FirstStage | None) -> Adversary:
    width = min(64, 2 * config.ch)
    discriminator: nn.Module
    if first_stage:
        discriminator = feature_discriminator(first_stage.channels, width)
    else:
        discriminator = Discriminator(config.image_size, width)
        run.state["adaptive_weight"] = torch.zeros((), device=run.accelerator.device)
    optimizer = torch.optim.Adam(discriminator.parameters(), betas=(0.5, 0.9), eps=1e-6, fused=True)
    return Adversary(first_stage or nn.Identity(), discriminator, *run.accelerator.prepare(discriminator, optimizer))


def last_layer_gradients(accelerator: Accelerator, model: VQVAE, *losses: Tensor) -> Tensor:
    """This process's own, and under fp16 scaled alike."""
    weight = model.decoder.get_parameter("conv_out.weight")
    if accelerator.scaler:
        losses = tuple(map(accelerator.scaler.scale, losses))
    return torch.stack([torch.autograd.grad(loss, weight, retain_graph=True)[0] for loss in losses])


def train_discriminator(run: tk.Run, adversary: Adversary, real: Tensor, fake: Tensor, lr: float) -> None:
    """One micro-batch, inside `accumulate`. `real` and `fake` have passed the adversary's view."""
    for group in adversary.optimizer.param_groups:
        group["lr"] = lr
    both = torch.cat([real, fake.detach()])
    both.requires_grad_()  # or torch 2.9's group norm crashes on a CPU, with channels last
    verdicts = adversary.net(both)
    hinge = hinge_loss(*verdicts.chunk(2))
    run.accelerator.backward(hinge)
    adversary.optimizer.step()
    adversary.optimizer.zero_grad()
    tk.record(run, discriminator_loss=hinge)


def image_loss(
    run: tk.Run, options: Options, perceptual: PerceptualLoss | None, images: Tensor, targets: Tensor, vq_loss: Tensor
) -> Tensor:
    """All that the tokenizer minimises, but for the adversarial loss."""
    of_pixels = pixel_loss(images, targets)
    loss = of_pixels + options.vq_weight * vq_loss
    if perceptual:
        with run.accelerator.autocast():
            distance = perceptual(images, targets)
        loss = loss + options.perceptual_weight * distance
        tk.record(run, perceptual_loss=distance)
    tk.record(run, loss=loss, pixel_loss=of_pixels, vq_loss=vq_loss)
    return loss


def tend_codebook(run: tk.Run, options: Options, quantiser: Quantiser, hits: Tensor, residuals: Tensor) -> None:
    """From the whole batch, so that every process holds the same codebook."""
    step = run.progress.step
    track_usage(quantiser, run.accelerator.reduce(hits, "sum"))
    # A new codebook is placed on the data at step 1. A trained one first needs time to show what it uses.
    placing = step == 1 and not options.init_from
    if options.revive_every and (placing or step % options.revive_every == 0):
        revive_codes(quantiser, run.accelerator.gather(residuals), tk.generator(options.seed, "revive", step))


@torch.no_grad()
def evaluate(accelerator: Accelerator, net: nn.Module, codes: int, batches: Iterable[tk.Batch]) -> dict[str, float]:
    """PSNR is that of the whole dataset's squared error, on 8-bit pixels."""
    rows = []
    counts = torch.zeros(codes, dtype=torch.long)
    for batch in batches:
        reconstruction, quantised = net(batch.images)
        errors = squared_errors(reconstruction, batch.images)
        tokens, errors = accelerator.gather_for_metrics((quantised.tokens, errors))
        counts += tokens.cpu().flatten().bincount(minlength=codes)
        rows.append(errors.cpu())
    return {"psnr": psnr(torch.cat(rows)), "code_usage": code_usage(counts), "examples": sum(map(len, rows))}


def train(accelerator: Accelerator, options: Options) -> None:
    options = tk.find_run(accelerator, options)

    # Models and optimiser
    options, model = first_model(options)
    if accelerator.device.type == "cpu":  # a GPU's group norm would convert it back in every layer
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    config = model.config
    optimizer = build_optimizer(options, model)
    perceptual = None
    sources = {}
    if options.perceptual:
        perceptual = build_perceptual_loss(options, options.perceptual, config.image_size).to(accelerator.device)
        sources["perceptual"] = tk.model_fingerprint(perceptual)
    first_stage = None
    if options.projected:
        first_stage = load_first_stage(options.projected, config.image_size).to(accelerator.device)
        sources["projected"] = tk.model_fingerprint(first_stage)

    # Data
    data = tk.load_splits(accelerator, options, config.image_size)
    val_loader = tk.eval_loader(accelerator, data.val, options.batch_size // options.grad_accum, options.workers)

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, data.train, data, flip=options.hflip, sources=sources)
    if options.adversarial:  # its weight takes two more backward passes through the same graph
        tk.allow_repeated_backward(accelerator)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    nets = [net]
    adversary = None
    if options.adversarial or first_stage:
        adversary = build_adversary(run, config, first_stage)
        nets.append(adversary.net)
    tk.resume(run, *nets)

    # Training
    for step, micro_batches in tk.train_batches(run, data.train):
        progress = (step - 0.5) / run.total_steps
        cosine = (1 + math.cos(math.pi * progress)) / 2
        factor = min(progress / 0.05, cosine)
        lr = options.learning_rate * factor
        for group in optimizer.param_groups:
            group["lr"] = group.get("scale", 1) * lr
        opponent = adversary if progress >= options.adversarial_start else None

        hits = []
        residuals = []
        gradients = []
        for batch in micro_batches:
            images = tk.crop_and_flip(batch.images, batch.noise, padding=0, flip=options.hflip)
            targets = images / 127.5 - 1
            with accelerator.accumulate(*nets):  # the optimisers act on the last micro-batch only
                reconstruction, quantised = net(images, options.latent_noise)
                loss = image_loss(run, options, perceptual, reconstruction, targets, quantised.loss)
                if opponent:
                    with accelerator.autocast():
                        real = opponent.view(targets)
                        fake = opponent.view(reconstruction)
                    fooling = fooling_loss(opponent.discriminator, fake)
                    weight = options.projected_weight
                    if options.adversarial:
                        gradients.append(last_layer_gradients(accelerator, model, loss, fooling))
                        weight = options.adversarial * run.state["adaptive_weight"]
                        tk.record(run, adaptive_weight=run.state["adaptive_weight"])
                    loss = loss + weight * fooling
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                if opponent:
                    train_discriminator(run, opponent, real, fake, options.discriminator_lr * factor)
            hits.append(count_uses(model.quantize, quantised.tokens))
            residuals.append(quantised.residuals)

        if gradients:  # those of the whole batch are known only now, so the next step uses them
            run.state["adaptive_weight"] = adaptive_weight(accelerator.reduce(sum(gradients), "sum"))
        if hits:
            tend_codebook(run, options, model.quantize, torch.stack(hits).sum(0), torch.cat(residuals))

        if batches := tk.evaluation_batches(run, val_loader):
            scores = evaluate(accelerator, net, config.vocab_size, batches)
            if adversary or perceptual:  # those losses trade PSNR for detail, so the best PSNR is the most blurred
                tk.log_evaluation(run, scores)
            else:
                tk.log_and_keep_best(run, scores, "psnr", higher_is_better=True)
            if accelerator.is_main_process:
                pictures = scale_by_scale(model, data.val.sample(8).to(accelerator.device))
                tk.log_picture(run, "scales", pictures, columns=len(config.patch_nums) + 1)
        tk.end_step(run, lr=lr, epoch=step / run.steps_per_epoch)  # logs, saves and stops, each when it is due

    tk.finish_run(run)


def main(argv: list[str] | None = None) -> None:
    options = read_options(argv)
    accelerator = Accelerator(**tk.accelerator_settings(options, training=not options.eval_only))
    tk.start_job(accelerator, options)
    if options.eval_only:
        score_tokenizer(accelerator, options, tk.load_class(options.model_class, VQVAE))
    else:
        train(accelerator, options)


if __name__ == "__main__":
    main()
