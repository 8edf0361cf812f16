#!/usr/bin/env python
"""Teach a trained VAR's decoder to finish the model's own samples, which it has never seen.

    python scripts/tune_decoder.py --smoke
    python scripts/tune_decoder.py --model runs/var --output-dir runs/tuned

The encoder, the codebook and the transformer stay as they are. On real images the decoder keeps its pixel loss. Of
samples it need only keep the coarse colours. A frozen ResNet's features of both are drawn towards the mean and the
covariance that real images have.

Give the finished run to sample_var.py. The same command resumes a stopped run, and docs/scoring.md has the results.
"""

import math
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from einops import rearrange
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import trainkit as tk
from models.image_losses import Stages, pixel_loss
from models.moments import MomentLoss, second_moments
from models.muon import MuonAdamW, convolution_groups, held_then_linear
from models.pixels import psnr, squared_errors, to_pixels
from models.var import VAR
from models.var_sampling import Sampling
from models.vqvae import VQVAE
from trainkit import common, option
from trainkit.tasks.var import (
    RESNET,
    SOURCE,
    check_sampling,
    keep_source,
    load_stages,
    sampled_latents,
    var_and_tokenizer,
    with_data_of_model,
)

WARM_UP_STEPS = 50
COARSE_SIDE = 8  # of the colours that a sample must keep
SAMPLED_SHARE = 0.75  # of a batch
REAL_IMAGES = 2000  # whose moments are the target
PATCH_SIDE = 4
BORDER = 6  # pixels
RIDGES = 0.002, 0.002, 0.05, 0.05, 0.05  # for each of the `features`
SAMPLES_SHOWN = 40
# Each example's own random numbers, beside those that shift and mirror it.
IS_SAMPLED = tk.Noise.DROP_LABEL
WHICH_SAMPLE = tk.Noise.CACHED_CROP


@dataclass
class Options(tk.TrainOptions):
    omitted = ("image_size",)
    init_from: str | None = option(None, "a run of train_var.py; its data is the default", "--model")
    model_class: str | None = tk.class_option("the transformer that --model was trained with, if that is your own")
    tokenizer_class: str | None = tk.class_option("the same for the tokenizer")
    batch_size: int = common("batch_size", 16)
    max_steps: int | None = common("max_steps", 1400)
    eval_every: int | None = common("eval_every", 1400)
    learning_rate: float = option(1e-3, "peak learning rate, which falls over the second half", "--lr", above=0)
    resnet: str = option(RESNET, "the timm ResNet whose features are matched, or untrained")
    moment_weight: float = option(0.3, "weight of the loss on each map of features", above=0)
    ema: float = option(0.98, "decay of the running mean of the decoder, which is what is saved", low=0, high=0.99999)
    pool: int = option(2000, "samples that are generated before the first step", low=1)
    cfg: float = option(3.0, "their guidance, which the tuned model keeps as its default", low=0)
    top_p: float = option(0.9, "the same for the probability that the sampled codes hold; 0 is all", low=0, high=1)


SMOKE = dict(data="digits", resnet="untrained", max_steps=12, pool=40)


def features(accelerator: Accelerator, stages: Stages, images: Tensor, noise: Tensor) -> list[Tensor]:
    """The pixels of small patches and of the four borders, and the maps of the ResNet's three stages.

    The patches show a grid or a hatching, and the borders a stripe, which the ResNet hardly sees. It gets the images
    shifted and mirrored at random, so that it rewards no pattern at a fixed place.
    """
    side = images.shape[-1]
    patches = F.pixel_unshuffle(images, math.gcd(side, PATCH_SIDE))
    tops = torch.stack([images.rot90(turns, (2, 3))[:, :, :BORDER] for turns in range(4)])
    borders = rearrange(tops, "turn b c y x -> b (turn c y) 1 x")
    shifted = tk.crop_and_flip(images, noise, padding=max(1, side // 16), flip=True, speedrun=True)
    with accelerator.autocast():
        return [patches, borders, *stages(shifted)]


@torch.no_grad()
def real_moments(accelerator: Accelerator, stages: Stages, train: tk.ImageSet, seed: int) -> list[Tensor]:
    """Of each map of features, on the CPU."""
    images = train.sample(REAL_IMAGES)
    stream = tk.generator(seed, "moments")
    parts = []
    for chunk in images.split(16):
        noise = torch.rand(len(chunk), len(tk.Noise), generator=stream).to(accelerator.device)
        maps = features(accelerator, stages, chunk.to(accelerator.device) / 127.5 - 1, noise)
        parts.append([second_moments(each) * len(chunk) / len(images) for each in maps])
    return [torch.stack(of_map).sum(0).cpu() for of_map in zip(*parts, strict=True)]


def coarse(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, math.ceil(images.shape[-1] / COARSE_SIDE), ceil_mode=True)


def keeping_loss(images: Tensor, targets: Tensor, colours: Tensor, is_sampled: Tensor) -> Tensor:
    """Real images keep their pixels. Samples keep the coarse `colours` that they had before any tuning."""
    of_real = pixel_loss(images.where(~is_sampled, targets), targets)
    # At first they differ only by rounding, whose sign a plain L1 loss would follow.
    of_samples = F.smooth_l1_loss(coarse(images).where(is_sampled, colours), colours, beta=0.01)
    return of_real / (1 - SAMPLED_SHARE) + of_samples / SAMPLED_SHARE


@torch.no_grad()
def evaluate(accelerator: Accelerator, vae: VQVAE, decoder: nn.Module, batches: Iterable[tk.Batch]) -> dict[str, float]:
    """The PSNR of reconstructions, which falls a little. score_samples.py shows what the samples gain."""
    rows = []
    for batch in batches:
        with accelerator.autocast():
            images = decoder(vae.post_quant_conv(vae.encode(batch.images).f_hat))
        rows.append(accelerator.gather_for_metrics(squared_errors(images, batch.images)).cpu())
    return {"psnr": psnr(torch.cat(rows)), "examples": sum(map(len, rows))}


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = with_data_of_model(tk.parse_options(Options, SMOKE, argv=argv))
    accelerator = Accelerator(**tk.accelerator_settings(options))
    options = tk.set_up_training(accelerator, options)
    device = accelerator.device

    # The frozen models, and the data
    resumed = tk.resumed_run(options)
    source = str(resumed / SOURCE) if resumed else options.init_from
    kinds = tk.load_class(options.model_class, VAR), tk.load_class(options.tokenizer_class, VQVAE)
    model, vae = var_and_tokenizer(source, None, options.smoke, *kinds)
    stages = load_stages(options.resnet, vae.config.image_size)
    sources = {"init_from": tk.model_fingerprint(model, vae), "resnet": tk.model_fingerprint(stages)}
    nn.ModuleList([model, vae, stages]).to(device)
    data = tk.load_splits(accelerator, options, vae.config.image_size)
    val_loader = tk.eval_loader(accelerator, data.val, 4 * options.batch_size // options.grad_accum, options.workers)

    # The decoder, its running mean, its optimiser, and a loss for each map of features
    decoder = deepcopy(vae.decoder).requires_grad_()
    if device.type == "cpu":  # a GPU's group norm would convert it back in every layer
        decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    average = deepcopy(decoder).requires_grad_(False)
    # Some biases have no true gradient, and with a smaller epsilon Adam would blow their rounding noise up.
    optimizer = MuonAdamW(convolution_groups(decoder), betas=(0.5, 0.95), eps=1e-4)
    real = tk.on_main(accelerator, real_moments, accelerator, stages, data.train, options.seed)
    criteria = [MomentLoss(each, ridge).to(device) for each, ridge in zip(real, RIDGES, strict=True)]

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, decoder, data.train, data, sources=sources)
    settings = Sampling(cfg=options.cfg, top_p=options.top_p)
    keep_source(run, model, vae, settings)
    run.model_to_save = average
    net, optimizer, val_loader = accelerator.prepare(decoder, optimizer, val_loader)
    accelerator.register_for_checkpointing(average, *criteria)
    tk.resume(run, net)

    # The model's own samples as the decoder gets them, and their colours
    with torch.no_grad(), accelerator.autocast():
        check_sampling(model, vae.quantize)  # an edit can break the key-value cache
        pool = vae.post_quant_conv(sampled_latents(accelerator, model, vae, options.pool, settings, options.seed))
        colours = torch.cat([coarse(vae.decoder(part).float()) for part in pool.split(16)])

    # Training
    for step, micro_batches in tk.train_batches(run, data.train):
        lr = options.learning_rate * held_then_linear(step, run.total_steps, WARM_UP_STEPS, held=0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)

        step_gaps = []
        for batch in micro_batches:
            is_sampled = batch.noise[:, IS_SAMPLED, None, None, None] < SAMPLED_SHARE
            chosen = (batch.noise[:, WHICH_SAMPLE] * len(pool)).long()
            with torch.no_grad(), accelerator.autocast():
                latents = pool[chosen].where(is_sampled, vae.post_quant_conv(vae.encode(batch.images).f_hat))

            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                images = net(latents)
                keeping = keeping_loss(images, batch.images / 127.5 - 1, colours[chosen], is_sampled)
                maps = features(accelerator, stages, images, batch.noise)
                gaps = [criterion.gap_of(each) for criterion, each in zip(criteria, maps, strict=True)]
                of_maps = [criterion(gap) for criterion, gap in zip(criteria, gaps, strict=True)]
                matching = torch.stack(of_maps).sum()
                loss = keeping + options.moment_weight * matching
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            step_gaps.append([gap.detach() for gap in gaps])
            tk.record(run, loss=loss, keeping_loss=keeping, moment_loss=matching)

        if step_gaps:  # those of the whole batch are known only now, so the next step uses them
            for criterion, *own_gaps in zip(criteria, *step_gaps, strict=True):
                criterion.track(accelerator.reduce(torch.stack(own_gaps).mean(0), "mean"))
            get_ema_multi_avg_fn(options.ema)(list(average.parameters()), list(decoder.parameters()), step)

        if batches := tk.evaluation_batches(run, val_loader):
            tk.log_evaluation(run, evaluate(accelerator, vae, average, batches))
            with accelerator.autocast():
                shown = average(pool[:SAMPLES_SHOWN])
            tk.log_picture(run, "samples", to_pixels(shown), columns=10)
        tk.end_step(run, lr=lr, epoch=step / run.steps_per_epoch)  # logs, saves and stops, each when it is due

    tk.finish_run(run)


if __name__ == "__main__":
    main()
