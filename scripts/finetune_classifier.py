#!/usr/bin/env python
"""Fine-tune a pretrained model on your own photos: a linear head first, and then all of it (Kumar et al. 2022).

    python scripts/finetune_classifier.py --smoke
    python scripts/finetune_classifier.py --model facebook/dinov2-small --data my_photos --image-size 112
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/finetune_classifier.py \\
        --model google/vit-base-patch16-224 --data my_photos
    python scripts/finetune_classifier.py --model runs/NAME --predict new_photos

The run's model/ folder loads in transformers' pipeline, and the same command resumes a stopped run. docs/finetune.md
has the results.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import trainkit as tk
from models.classifier import Classifier
from trainkit import common, option
from trainkit.tasks.classification import (
    WINDOW_NOISE,
    add_pixel_head,
    backbone_fingerprint,
    build_classifier,
    class_weights,
    feature_sets,
    filling_a_batch,
    fit_head,
    gives_several,
    images_to_score,
    keep_base,
    label_matrix,
    label_names,
    locate_pretrained,
    open_pretrained,
    own_base,
    predict,
    pretraining_loss,
    random_windows,
    resized_crops,
    score,
    some_of_each,
    starting_model,
)
from trainkit.tasks.imagegpt import check_palette

# Shares of a typical weight: Adam moves a weight by about the learning rate, and one model's are 15 times another's.
HEAD_RATE = 5e-3
BACKBONE_RATE = 2.5e-4
BATCH_NORM_RATE = 1.5e-3  # for a backbone with batch norm, which gains little at the other
WARM_UP = 0.1  # of the run
GROUPS = ("head", "backbone")  # of parameters
AUGMENTATIONS = ("crop_scale", "flip", "rand_augment", "mixup")


class FastRecipe(NamedTuple):
    epochs: int
    frozen_share: float  # of the backbone's layers
    backbone_rate: float  # as BACKBONE_RATE


def fast_recipe(model: Classifier) -> FastRecipe:
    if model.batch_norms:
        return FastRecipe(epochs=6, frozen_share=0.25, backbone_rate=1e-2)
    return FastRecipe(epochs=2, frozen_share=0.5, backbone_rate=1e-3)


@dataclass
class Options(tk.TrainOptions):
    init_from: str | None = option(None, "a hub id, a transformers folder, or an ImageGPT's run", "--model")
    recipe: Literal["gentle", "fast"] = option("fast", "fast freezes the first layers; --freeze implies gentle")
    batch_size: int = common("batch_size", 16)
    epochs: float = option(
        6.0, "by default 6, or 2 under the fast recipe for a backbone without batch norm", above=0, free=True
    )
    learning_rate: float | None = option(
        None, "the head's peak learning rate; by default from its weights", "--lr", above=0
    )
    backbone_lr: float | None = option(None, "the backbone's peak learning rate; by default from its weights", above=0)
    weight_decay: float = option(0.01, "AdamW's", "--wd", low=0)
    freeze: bool = option(False, "train the head alone, on features that are computed once", "--freeze-backbone")
    crop_scale: float = option(0.5, "a random crop shows at least this share of the image", above=0, high=1)
    flip: bool = option(True, "mirror half of the training images")
    rand_augment: int = option(0, "the strength of RandAugment; 9 is usual, and 0 is off", low=0, high=30)
    mixup: float = option(0.0, "mixup's alpha; 0.2 is usual, and 0 is off", low=0)
    label_smoothing: float = option(0.1, "share of each label that is spread over all classes", low=0, high=1)
    ema: float = option(0.0, "score and save a running mean of the weights, with this decay", low=0, high=0.99999)
    balance: bool = option(False, "weigh the loss so that every class counts the same")
    pretraining_loss: float = option(0.0, "for an ImageGPT, the weight of its own objective; the paper has 1", low=0)
    keep_palette: bool = option(False, "use an ImageGPT's palette even if it suits --data badly", free=True)
    val_batch_size: int = option(64, "images per evaluation batch, over all processes", low=1, free=True)
    eval_only: bool = option(False, "train nothing: score the model of --model or --output-dir", free=True)
    predict: str | None = option(None, "train nothing: classify this folder's images into a CSV", free=True)


SMOKE = dict(data="digits", recipe="gentle", batch_size=64, epochs=2, crop_scale=0.9, flip=False)


def read_options(argv: list[str] | None) -> Options:
    options = tk.parse_options(Options, SMOKE, argv=argv)
    if options.freeze:
        options = tk.with_preset(options, dict(recipe="gentle"))
    return options


def check_options(accelerator: Accelerator, options: Options) -> None:
    for name in (*AUGMENTATIONS, "backbone_lr", "pretraining_loss"):
        if options.freeze and tk.was_typed(options, name) and getattr(options, name):
            raise tk.UserError(f"--freeze sees each image once, as it is, so {tk.flag(name)} cannot act: drop one")
    if options.freeze and options.recipe == "fast":
        raise tk.UserError("--freeze trains the head alone, so --recipe fast cannot act: drop one")
    shares = accelerator.num_processes * options.grad_accum
    if options.mixup and options.batch_size % (2 * shares):
        raise tk.UserError(f"--mixup blends pairs of images: use a --batch-size that is a multiple of {2 * shares}")


def typical_size(parameters: list[nn.Parameter]) -> float:
    sizes = [weight.detach().square().mean().sqrt() for weight in parameters if weight.ndim > 1]
    return torch.stack(sizes).median().item()


def peak_rates(options: Options, model: Classifier) -> list[float]:
    """The learning rates of GROUPS."""
    has_batch_norm = any("running_mean" in name for name in model.state_dict())
    if options.recipe == "fast":
        share = fast_recipe(model).backbone_rate
    elif has_batch_norm:
        share = BATCH_NORM_RATE
    else:
        share = BACKBONE_RATE
    head = options.learning_rate or HEAD_RATE * typical_size(model.head_parameters())
    backbone = options.backbone_lr or share * typical_size(model.backbone_parameters())
    return [head, backbone]


def build_optimizer(options: Options, model: Classifier) -> torch.optim.Optimizer:
    groups = [{"name": "head", "params": model.head_parameters()}]
    if options.freeze:
        nn.ParameterList(model.backbone_parameters()).requires_grad_(False)
    else:
        groups.append({"name": "backbone", "params": model.backbone_parameters()})
    # Some biases have no true gradient, and with the usual epsilon Adam would blow their rounding noise up.
    return torch.optim.AdamW(groups, weight_decay=options.weight_decay, eps=1e-6, fused=True)


def start_from_head(
    run: tk.Run, options: Options, model: Classifier, data: tk.ImageData, matrix: Tensor | None, is_trained: bool
) -> None:
    """Fit a new head by logistic regression on the frozen features, and score it. The learning rates follow from it."""
    accelerator = run.accelerator
    images = data.train if options.freeze else some_of_each(data.train)
    train, val = feature_sets(accelerator, options, model, data, images)
    if not is_trained:
        fit_head(accelerator, model, some_of_each(train), options.balance, matrix)
    loader = accelerator.prepare(tk.eval_loader(accelerator, val, options.val_batch_size))
    scores = score(accelerator, model, loader, data.val, matrix)
    del scores["classes"]
    run.progress.scores = scores
    run.state["head_accuracy"] = scores["accuracy"]
    run.state["head_accuracy_interval"] = scores["accuracy_interval"]
    run.state["rates"] = tk.on_main(accelerator, peak_rates, options, model)
    low, high = scores["accuracy_interval"]
    tk.say(f"the head alone: accuracy {scores['accuracy']:.4g} (95%: {low:.3g} to {high:.3g})")


def losses_of(logits: Tensor, targets: Tensor, smoothing: float, several: bool) -> Tensor:
    """One for each image."""
    if several:
        smoothed = (1 - smoothing) * targets + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


@torch.random.fork_rng([])
def augment(options: Options, images: Tensor, targets: Tensor, side: int, step: int, first: int) -> list[Tensor]:
    """Each image's change follows from the step and from its place in the whole batch, of which `first` is its own."""
    noise = torch.rand(options.batch_size, WINDOW_NOISE, generator=tk.generator(options.seed, "crops", step))
    windows = random_windows(noise[first : first + len(images)], images.shape[-1], options.crop_scale, options.flip)
    images = resized_crops(images, windows, side)
    if options.rand_augment:
        from torchvision.transforms import v2  # slow to import

        for row in range(len(images)):  # torchvision draws each image's operations from the global stream
            torch.default_generator.manual_seed(tk.derive_seed(options.seed, "augment", step, first + row))
            images[row] = v2.RandAugment(magnitude=options.rand_augment)(images[row])
    if options.mixup:
        torch.default_generator.manual_seed(tk.derive_seed(options.seed, "mixup", step))
        images, targets = mixup_pairs(images, targets, options.mixup)
    return [images, targets]


def mixup_pairs(images: Tensor, targets: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Blend examples 0 and 1, 2 and 3, and so on, with one weight for the whole batch (Zhang et al. 2018).

    torchvision's MixUp blends each example with the one before, so its result depends on how the batch is cut.
    """
    concentration = torch.tensor([alpha])
    weight = torch.distributions.Beta(concentration, concentration).sample().item()
    partners = torch.arange(len(images), device=images.device) ^ 1  # 1, 0, 3, 2, ...
    images = images.float()
    mixed_images = weight * images + (1 - weight) * images[partners]
    mixed_targets = weight * targets + (1 - weight) * targets[partners]
    return mixed_images, mixed_targets


def train(accelerator: Accelerator, options: Options) -> None:
    check_options(accelerator, options)
    options = tk.find_run(accelerator, options)

    # Data
    resumed = tk.resumed_run(options)
    if resumed:
        source = own_base(resumed)
    else:
        source = starting_model(options.init_from, options.image_size, options.smoke)
    data = tk.load_splits(accelerator, options, labelled=True, several_labels=True, **source.framing)
    if source.preprocessing.palette and not (resumed or options.keep_palette):
        way = "train on this data first, with pretrain_imagegpt.py --init-from and --refit-palette"
        tk.on_main(accelerator, check_palette, torch.tensor(source.preprocessing.palette), data.train, way)
    labels = label_names(data)  # empty unless an image may have several, each of which then gets a logit
    several = bool(labels)
    matrix = None
    if several:
        matrix = label_matrix(data, labels).to(accelerator.device)
    if several and options.balance:
        raise tk.UserError("--balance weighs classes, and these images have several labels each: leave it out")
    weights = None
    if options.balance:
        weights = class_weights(data).to(accelerator.device)

    # Model and optimiser. The model stays in eval mode, but for batch norm under the fast recipe.
    has_head = source.has_head_for(labels or data.classes, several)
    metric = "mean_average_precision" if several else "accuracy"
    model = build_classifier(source, labels or data.classes, several)
    sources = {"init_from": backbone_fingerprint(model)} if source.weights else {}
    model.freeze_unused()
    if options.pretraining_loss:
        add_pixel_head(model, source.weights)
    adapting = nn.ModuleList()  # the layers that are in training mode during a step
    if options.recipe == "fast":
        recipe = fast_recipe(model)
        options = tk.with_preset(options, dict(epochs=recipe.epochs))
        model.freeze_first(recipe.frozen_share)
        adapting.extend(model.batch_norms)
        if model.batch_norms:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    total_steps, steps_per_epoch = tk.run_length(options, max(len(data.train), options.batch_size))
    if options.recipe == "fast":
        options = tk.with_preset(options, dict(eval_every=math.ceil(total_steps / 2)))
    model.to(accelerator.device)
    scored = deepcopy(model) if options.ema else model
    optimizer = build_optimizer(options, model)

    # The run folder, and any checkpoint in it
    run = tk.start_run(
        accelerator, options, model, total_steps, steps_per_epoch, data, flip=options.flip, sources=sources
    )
    keep_base(run, source)
    run.model_to_save = scored
    net, optimizer = accelerator.prepare(model, optimizer)
    if options.ema:
        accelerator.register_for_checkpointing(scored)
    tk.resume(run, net)

    # The head alone. With --freeze, features take the place of the images from here on.
    train_set: Any = data.train
    val_set: Any = data.val
    if options.freeze:
        train_set, val_set = feature_sets(accelerator, options, model, data, data.train)
    if run.progress.step == 0:
        start_from_head(run, options, model, data, matrix, has_head)
        scored.load_state_dict(model.state_dict())
        tk.keep_best(run, metric, higher_is_better=True)
    peaks = dict(zip(GROUPS, run.state["rates"], strict=False))
    train_set = filling_a_batch(train_set, options.batch_size)
    val_loader = accelerator.prepare(tk.eval_loader(accelerator, val_set, options.val_batch_size, options.workers))

    # Training
    for step, micro_batches in tk.train_batches(run, train_set):
        progress = (step - 0.5) / total_steps
        factor = min(progress / WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = factor * peaks[group["name"]]

        adapting.train()
        for number, batch in zip(micro_batches.numbers, micro_batches, strict=True):
            inputs = batch.images
            targets = (batch.labels[:, None] == torch.arange(len(data.classes), device=inputs.device)).float()
            if matrix is not None:
                targets = targets @ matrix
            if not options.freeze:
                side = source.preprocessing.side
                inputs, targets = augment(options, inputs, targets, side, step, first=number * len(inputs))
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                losses = losses_of(net(inputs), targets, options.label_smoothing, several)
                # Not cross_entropy's own weights, which would turn a common image's smoothing into a rare label.
                if weights is not None:
                    losses = losses * (targets @ weights)
                loss = losses.mean()
                if options.pretraining_loss:
                    loss = loss + options.pretraining_loss * pretraining_loss(run, model, inputs)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if options.ema and accelerator.sync_gradients:
                decay = min(options.ema, (1 + step) / (10 + step))  # or a short run would save much of its start
                get_ema_multi_avg_fn(decay)(list(scored.parameters()), list(model.parameters()), step)
            tk.record(run, loss=loss)

        adapting.eval()
        if batches := tk.evaluation_batches(run, val_loader):
            for ours, theirs in zip(scored.buffers(), model.buffers(), strict=True):
                ours.copy_(theirs)  # the running mean of the weights takes batch norm's latest statistics
            pictures = run.folder / "pictures" if step == total_steps else None
            scores = score(accelerator, scored, batches, data.val, matrix, pictures)
            run.state["classes"] = scores.pop("classes")
            tk.log_and_keep_best(run, scores, metric, higher_is_better=True)
        lr = optimizer.param_groups[-1]["lr"]  # the backbone's, unless that is frozen
        tk.end_step(run, lr=lr, epoch=step / steps_per_epoch)  # logs, saves and stops, each when it is due

    tk.finish_run(run, **{name: value for name, value in run.state.items() if name != "rates"})


def evaluate_saved(accelerator: Accelerator, options: Options) -> None:
    outputs = ("results.json", "confusion.png", "mistakes.png", "mistakes.csv")
    subject = options.predict or options.data
    saved, folder, options, request = tk.start_evaluation(accelerator, options, subject, outputs, locate_pretrained)
    source = open_pretrained(str(saved), options.image_size)
    model = build_classifier(source).to(accelerator.device)
    fingerprints = {"model": tk.model_fingerprint(model)}
    link = tk.link_to_model(accelerator, options, saved)
    matrix = None
    if options.predict:
        reading: dict[str, Any] = dict(white=options.white_level, bands=options.bands, where=options.where)
        images = replace(tk.load_unlabelled(options.predict, **source.framing, **reading), skips_unreadable=True)
    else:
        data = tk.load_data(accelerator, request, training=False, labels_if_any=True, **source.framing)
        if gives_several(model):
            matrix = label_matrix(data, source.classes)
            images = tk.unseen_images(data)
        else:
            images = images_to_score(data, source.classes)
        fingerprints["data"] = data.fingerprint
        images = tk.drop_unreadable(accelerator, options, images)
    loader = accelerator.prepare(tk.eval_loader(accelerator, images, options.val_batch_size, options.workers))

    results: dict[str, Any]
    if options.predict:
        images = predict(accelerator, model, loader, images, folder / "predictions.csv", options.max_bad_share)
        results = {"examples": len(images)}
    else:
        results = score(accelerator, model, loader, images, matrix, folder)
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
