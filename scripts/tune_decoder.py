#!/usr/bin/env python
"""Teach a trained VAR's decoder to finish the model's own samples, which it has never seen.

    python scripts/tune_decoder.py --smoke
    python scripts/tune_decoder.py --model runs/var --output-dir runs/tuned

The encoder, the codebook and the transformer stay as they are. On real images the decoder keeps its pixel loss. Of
samples it need only keep the coarse colours. A discriminator on a frozen ResNet (Sauer et al. 2021) judges both.
Give the finished run to sample_var.py. The same command resumes a stopped run, and docs/scoring.md has the results.
"""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import trainkit as tk
from models.image_losses import StageDiscriminator, fooling_loss, hinge_loss, pixel_loss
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
    max_steps: int | None = common("max_steps", 1500)
    eval_every: int | None = common("eval_every", 1500)
    learning_rate: float = option(
        1e-3, "the decoder's peak learning rate, which falls over the second half", "--lr", above=0
    )
    discriminator_lr: float = option(2e-3, "the discriminator's learning rate", above=0)
    projected: str = option(RESNET, "the timm ResNet whose features the discriminator reads, or untrained")
    projected_weight: float = option(0.5, "weight of the adversarial loss", above=0)
    ema: float = option(0.98, "decay of the running mean of the decoder, which is what is saved", low=0, high=0.99999)
    pool: int = option(3000, "samples that are generated before the first step", low=1)
    cfg: float = option(1.0, "their guidance, which the tuned model keeps as its default", low=0)
    top_p: float = option(0.0, "the same for the probability that the sampled codes hold; 0 is all", low=0, high=1)


SMOKE = dict(data="digits", projected="untrained", max_steps=12, pool=40)


def shifted(images: Tensor, noise: Tensor) -> Tensor:
    """At random, and half of them mirrored, so that the discriminator cannot reward a pattern at a fixed place."""
    return tk.crop_and_flip(images, noise, padding=max(1, images.shape[-1] // 16), flip=True, speedrun=True)


def keeping_loss(images: Tensor, targets: Tensor, before: Tensor, is_sampled: Tensor) -> Tensor:
    """Real images keep their pixels. Samples keep the coarse colours that they had `before` any tuning."""
    of_real = pixel_loss(images.where(~is_sampled, targets), targets)
    coarse_errors = F.adaptive_avg_pool2d(images - before, COARSE_SIDE)
    of_samples = (coarse_errors.abs() * is_sampled).mean()
    return 2 * (of_real + of_samples)  # each is a mean over half of the batch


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
    stages = load_stages(options.projected, vae.config.image_size)
    sources = {"init_from": tk.model_fingerprint(model, vae), "projected": tk.model_fingerprint(stages)}
    nn.ModuleList([model, vae, stages]).to(device)
    data = tk.load_splits(accelerator, options, vae.config.image_size)
    val_loader = tk.eval_loader(accelerator, data.val, 4 * options.batch_size // options.grad_accum, options.workers)

    # The decoder, its running mean, the discriminator, and their optimisers
    decoder = deepcopy(vae.decoder).requires_grad_()
    if device.type == "cpu":  # a GPU's group norm would convert it back in every layer
        decoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    average = deepcopy(decoder).requires_grad_(False)
    discriminator = StageDiscriminator(stages.channels)
    optimizer = torch.optim.Adam(decoder.parameters(), betas=(0.5, 0.95), eps=1e-6, fused=True)
    its_optimizer = torch.optim.Adam(
        discriminator.parameters(), options.discriminator_lr, betas=(0.5, 0.9), eps=1e-6, fused=True
    )

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, decoder, data.train, data, sources=sources)
    settings = Sampling(cfg=options.cfg, top_p=options.top_p)
    keep_source(run, model, vae, settings)
    run.model_to_save = average
    net, optimizer, val_loader = accelerator.prepare(decoder, optimizer, val_loader)
    judge, its_optimizer = accelerator.prepare(discriminator, its_optimizer)
    accelerator.register_for_checkpointing(average)
    tk.resume(run, net, judge)

    # The model's own samples, as the decoder gets them
    with accelerator.autocast():
        check_sampling(model, vae.quantize)  # an edit can break the key-value cache
    pool = vae.post_quant_conv(sampled_latents(accelerator, model, vae, options.pool, settings, options.seed))

    # Training
    for step, micro_batches in tk.train_batches(run, data.train):
        lr = options.learning_rate * min(1, step / WARM_UP_STEPS, 2 * (1 - (step - 1) / run.total_steps))
        for group in optimizer.param_groups:
            group["lr"] = lr

        for batch in micro_batches:
            targets = batch.images / 127.5 - 1
            is_sampled = batch.noise[:, IS_SAMPLED, None, None, None] < 0.5
            with torch.no_grad(), accelerator.autocast():
                sampled = pool[(batch.noise[:, WHICH_SAMPLE] * len(pool)).long()]
                latents = sampled.where(is_sampled, vae.post_quant_conv(vae.encode(batch.images).f_hat))
                before = vae.decoder(latents)
                real = stages(shifted(targets, batch.noise))

            with accelerator.accumulate(net, judge):  # the optimisers act on the last micro-batch only
                images = net(latents)
                with accelerator.autocast():
                    fake = stages(shifted(images, batch.noise))
                keeping = keeping_loss(images, targets, before, is_sampled)
                loss = keeping + options.projected_weight * fooling_loss(discriminator, fake)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()

                # They need a gradient, or torch 2.9's group norm crashes on a CPU.
                both = [
                    torch.cat([one, other.detach()]).requires_grad_() for one, other in zip(real, fake, strict=True)
                ]
                hinge = hinge_loss(*judge(both).chunk(2))
                accelerator.backward(hinge)
                its_optimizer.step()
                its_optimizer.zero_grad()
            if accelerator.sync_gradients:
                get_ema_multi_avg_fn(options.ema)(list(average.parameters()), list(decoder.parameters()), step)
            tk.record(run, loss=loss, keeping_loss=keeping, discriminator_loss=hinge)

        if batches := tk.evaluation_batches(run, val_loader):
            tk.log_evaluation(run, evaluate(accelerator, vae, average, batches))
            with torch.no_grad():
                tk.log_picture(run, "samples", to_pixels(average(pool[:SAMPLES_SHOWN])), columns=10)
        tk.end_step(run, lr=lr, epoch=step / run.steps_per_epoch)  # logs, saves and stops, each when it is due

    tk.finish_run(run)


if __name__ == "__main__":
    main()
