#!/usr/bin/env python
"""Train a ResNet-18 (He et al. 2016) on CIFAR-10, CIFAR-100 or your own images.

    python scripts/train_cifar.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/train_cifar.py
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/train_cifar.py --data my_photos --stem cifar
    accelerate launch --config_file accelerate_configs/1gpu.yaml scripts/train_cifar.py --recipe fast --tta
    python scripts/train_cifar.py --model convnext_atto --schedule cosine
    python scripts/train_cifar.py --eval-only --init-from runs/NAME --predict new_photos

--recipe fast is the speedrun of Jordan 2024 instead: a smaller network, Muon and eight epochs. The same command resumes
a stopped run. --smoke passes 80% on handwritten digits in seconds; docs/cifar.md has the results for CIFAR.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

import trainkit as tk
from models import speedrun
from models.muon import Muon
from models.resnet import ResNet, ResNetConfig
from models.speedrun import SpeedNet, SpeedNetConfig
from models.timm_classifier import TimmClassifier, TimmClassifierConfig
from trainkit import common, option
from trainkit.tasks.classification import (
    channel_statistics,
    images_to_score,
    plot_confusion,
    read_part,
    save_timm_classifier,
    shifted_views,
    write_predictions,
)

# The recipe of CGX's CIFAR example: the learning rate is multiplied by 0.2 after 60, 120 and 160 of 200 epochs.
DECAY = 0.2
DECAY_POINTS = (0.3, 0.6, 0.8)


@dataclass
class Options(tk.TrainOptions):
    recipe: Literal["original", "fast", "faster"] = option("original", "the last two are the speedrun's network")
    model: str | None = option(None, "one of timm's architectures to train in place of ours, such as convnext_atto")
    model_class: str | None = tk.class_option("a network of your own, in place of that of --recipe or --model")
    image_size: int = common("image_size", 32)
    base_lr: float = option(0.1, "peak learning rate, for the whole batch", "--lr", above=0)
    schedule: Literal["step", "cosine", "linear", "constant"] = option(
        "step", "how the learning rate falls over the run"
    )
    momentum: float = option(0.9, "SGD momentum", low=0, high=1)
    wd: float = option(1e-4, "weight decay, on all that SGD trains", "--weight-decay", low=0)
    label_smoothing: float = option(0.0, "share of each label that is spread over all classes", low=0, high=1)
    stem: Literal["imagenet", "cifar", "whitening"] = option("imagenet", "cifar is 3x3 and keeps the resolution")
    norm: Literal["batch", "group"] = option("batch", "group makes training independent of the micro-batches")
    width: int = option(64, "channels of the first stage", low=4, high=1024)
    crop_padding: int = option(4, "pixels that an image may shift by in training", low=0, high=1024)
    flip: bool = option(True, "mirror half of the training images")
    tta: bool = option(False, "average shifted and mirrored views in the last evaluation", free=True)
    val_batch_size: int = option(256, "images per evaluation batch, over all processes", low=1, free=True)
    eval_only: bool = option(False, "train nothing: score the model of --init-from or --output-dir", free=True)
    predict: str | None = option(None, "with --eval-only, classify this folder's images into a CSV", free=True)


SMOKE = dict(data="digits", image_size=8, stem="cifar", width=8, batch_size=64, epochs=4, base_lr=0.05)
SMOKE |= dict(crop_padding=0, flip=False)
# airbench94 with Muon. The learning rate is Muon's, and those of the biases and the head follow in proportion.
FAST = dict(stem="whitening", batch_size=2000, epochs=8, crop_padding=2, label_smoothing=0.2)
FAST |= dict(base_lr=speedrun.MUON_RATE, schedule="linear", momentum=0.85, wd=2e-6)
FASTER = FAST | dict(batch_size=1000, epochs=7, base_lr=0.19)
RECIPES: dict[str, dict] = {
    "original": {},
    "fast": FAST | dict(under_smoke=dict(stem="whitening", image_size=16, base_lr=FAST["base_lr"])),
    "faster": FASTER | dict(under_smoke=dict(stem="whitening", image_size=16, base_lr=FASTER["base_lr"])),
}


def read_options(argv: list[str] | None) -> Options:
    options = tk.parse_options(Options, SMOKE, argv=argv, recipes=RECIPES)
    ours = [tk.flag(name) for name in ("stem", "norm", "width") if tk.was_typed(options, name)]
    is_speedrun = options.recipe != "original"
    if is_speedrun:
        ours.append("--recipe")
    if options.model and ours:
        raise tk.UserError(f"{ours[0]} belongs to our own networks, and not to --model {options.model}: leave it out")
    if is_speedrun and options.image_size < max(speedrun.MIN_SIDE, options.crop_padding + 1):
        raise tk.UserError(f"this recipe needs an --image-size above {speedrun.MIN_SIDE - 1} and --crop-padding")
    if is_speedrun != (options.stem == "whitening"):
        raise tk.UserError(f"--stem {options.stem} does not belong to --recipe {options.recipe}: leave it out")
    return options


def build_timm_model(kind: type[TimmClassifier], config: TimmClassifierConfig) -> TimmClassifier:
    side = config.image_size
    with tk.blame(f"--model {config.name} at --image-size {side}", ValueError, TypeError, RuntimeError, AssertionError):
        model = kind(config)
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, side, side, dtype=torch.uint8))  # too small an image fails here
    return model.train()


def build_model(options: Options, data: tk.ImageData) -> Any:
    mean, std = channel_statistics(data.train)
    if options.model:
        kind = tk.load_class(options.model_class, TimmClassifier)
        config = tk.config_class(kind, TimmClassifierConfig)(options.model, data.classes, options.image_size, mean, std)
        return build_timm_model(kind, config)
    settings: dict[str, Any] = dict(
        classes=data.classes,
        image_size=options.image_size,
        mean=mean,
        std=std,
        norm=options.norm,
        width=options.width,
    )
    if options.recipe == "original":
        kind = tk.load_class(options.model_class, ResNet)
        return kind(tk.config_class(kind, ResNetConfig)(stem=options.stem, **settings))
    kind = tk.load_class(options.model_class, SpeedNet)
    model = kind(tk.config_class(kind, SpeedNetConfig)(**settings))
    count = math.ceil(5000 * (32 / options.image_size) ** 2)  # as many pixels as 5,000 CIFAR images
    model.whiten(data.train.sample(count))
    return model


def build_optimizer(accelerator: Accelerator, options: Options, model: Any) -> torch.optim.Optimizer:
    if options.recipe != "original":
        groups = speedrun.parameter_groups(model, options.batch_size, options.momentum, options.wd)
        return Muon(groups, options.base_lr)
    # Fused SGD leaves its momentum uninitialised if fp16's loss scaler skips the first step.
    fused = True if accelerator.scaler is None else None  # False would turn the next fastest kind off too
    return torch.optim.SGD(model.parameters(), options.base_lr, options.momentum, weight_decay=options.wd, fused=fused)


def learning_rate(options: Options, progress: float) -> float:
    """`progress` is the share of the run's steps that have been taken."""
    if progress >= 1:
        return 0.0
    if options.schedule == "step":
        return options.base_lr * DECAY ** sum(progress >= point for point in DECAY_POINTS)
    if options.schedule == "cosine":
        return options.base_lr * (1 + math.cos(math.pi * progress)) / 2
    if options.schedule == "linear":
        return options.base_lr * (1 - progress)
    return options.base_lr


@torch.no_grad()
def classify(
    accelerator: Accelerator, net: nn.Module, batches: Iterable[tk.Batch], tta: bool, flip: bool
) -> list[Tensor]:
    """Every image's position, label, predicted class, confidence and loss, in order, on the CPU of every process."""
    net.eval()
    rows = []
    for batch in batches:
        views = [(1.0, batch.images)]  # each with its weight
        if tta:
            views = shifted_views(batch.images, flip)
        logits = torch.stack([weight * net(images) for weight, images in views]).sum(0)
        confidences, predictions = logits.softmax(1).max(1)
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        # One row per image, so that the repeats which fill the last batch can be dropped.
        rows.append(accelerator.gather_for_metrics((batch.indices, batch.labels, predictions, confidences, losses)))
    net.train()
    return [torch.cat(column).cpu() for column in zip(*rows, strict=True)]


def score(images: tk.ImageSet, positions: Tensor, correct: Tensor, losses: Tensor) -> dict[str, Any]:
    return tk.accuracy_scores(correct, positions, images) | {"loss": losses.double().mean().item()}


def train(accelerator: Accelerator, options: Options) -> None:
    if options.norm == "batch" and options.batch_size == accelerator.num_processes * options.grad_accum:
        raise tk.UserError("batch norm needs two images per micro-batch: raise --batch-size, or use --norm group")
    options = tk.find_run(accelerator, options)

    # Data
    data = tk.load_splits(accelerator, options, options.image_size, labelled=True)
    val_loader = tk.eval_loader(accelerator, data.val, options.val_batch_size, options.workers)

    # Model and optimiser
    model = build_model(options, data)
    sources = {}
    if options.init_from and tk.needs_first_weights(accelerator, options):
        source = tk.load_model(options.init_from, type(model))
        sources["init_from"] = tk.model_fingerprint(source)
        head = getattr(model, "head_names", ("fc.",))
        if source.config.classes == data.classes:
            tk.copy_weights(source, model)
        else:
            tk.copy_weights(source, model, fresh=head)
    if not options.model or accelerator.device.type != "cpu":  # TimmClassifier.forward has the reason
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = build_optimizer(accelerator, options, model)

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, data.train, data, flip=options.flip, sources=sources)
    if options.model:
        run.save_model = save_timm_classifier
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # Training
    fast = options.recipe != "original"
    for step, micro_batches in tk.train_batches(run, data.train):
        progress = (step - 1) / run.total_steps
        for group in optimizer.param_groups:  # the fast recipe's groups have their own learning rates and lengths
            group["lr"] = group.get("scale", 1) * learning_rate(options, progress / group.get("until", 1))
        if fast:
            model.stem_frozen = progress >= speedrun.STEM_SHARE

        for batch in micro_batches:
            images = tk.crop_and_flip(batch.images, batch.noise, options.crop_padding, options.flip, speedrun=fast)
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                logits = net(images)
                loss = F.cross_entropy(logits, batch.labels, label_smoothing=options.label_smoothing)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss, accuracy=(logits.argmax(1) == batch.labels).float().mean())

        if batches := tk.evaluation_batches(run, val_loader):
            last = step == run.total_steps
            tta = options.tta and last
            positions, labels, predictions, _, losses = classify(accelerator, net, batches, tta, options.flip)
            scores = score(data.val, positions, predictions == labels, losses)
            tk.log_and_keep_best(run, scores, "accuracy", higher_is_better=True)
            if last:
                plot_confusion(labels, predictions, data.classes, run.folder / "pictures" / "confusion.png")
        # Logs, saves and stops, each when it is due.
        tk.end_step(run, lr=learning_rate(options, progress), epoch=step / run.steps_per_epoch)

    tk.finish_run(run)


def evaluate_saved(accelerator: Accelerator, options: Options) -> None:
    saved, folder, options, request = tk.start_evaluation(accelerator, options, options.predict or options.data)
    kinds = [tk.load_class(options.model_class)] if options.model_class else [ResNet, SpeedNet, TimmClassifier]
    model: Any = tk.load_model(saved, *kinds)
    classes = model.config.classes
    side = model.config.image_size
    fingerprints = {"model": tk.model_fingerprint(model)}
    link = tk.link_to_model(accelerator, options, saved)
    if options.predict:
        reading: dict[str, Any] = dict(white=options.white_level, bands=options.bands, where=options.where)
        images = replace(tk.load_unlabelled(options.predict, side, **reading), skips_unreadable=True)
    else:
        data = tk.load_data(accelerator, request, side, training=False, labels_if_any=True)
        images = tk.drop_unreadable(accelerator, options, images_to_score(data, classes))
        fingerprints["data"] = data.fingerprint
    loader = tk.eval_loader(accelerator, images, options.val_batch_size, options.workers)
    net, loader = accelerator.prepare(model, loader)

    positions, labels, predictions, confidences, losses = classify(accelerator, net, loader, options.tta, options.flip)
    if options.predict:
        images = read_part(images, positions, options.max_bad_share)
        is_read = positions >= 0
        write_predictions(folder / "predictions.csv", images, classes, predictions[is_read], confidences[is_read])
        results: dict[str, Any] = {"examples": len(images)}
    else:
        plot_confusion(labels, predictions, classes, folder / "confusion.png")
        results = score(images, positions, predictions == labels, losses)
    tk.finish_job(accelerator, options, folder, results | images.bad.counts(), link=link, **fingerprints)


def main(argv: list[str] | None = None) -> None:
    options = read_options(argv)
    training = not (options.eval_only or options.predict)
    accelerator = Accelerator(**tk.accelerator_settings(options, training=training))
    tk.start_job(accelerator, options)
    if training:
        train(accelerator, options)
    else:
        evaluate_saved(accelerator, options)


if __name__ == "__main__":
    main()
