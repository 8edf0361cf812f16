#!/usr/bin/env python
"""Measure what each layer of an ImageGPT has learnt, with the linear probe of Chen et al. 2020.

    python scripts/probe_imagegpt.py --model runs/NAME
    python scripts/probe_imagegpt.py --model runs/NAME --untrained
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/probe_imagegpt.py --model openai/imagegpt-small

A logistic regression is fitted to each layer's mean features on nine tenths of the training images. The other tenth
chooses the layer, and `accuracy` is that layer's on the test images. Layer 0 is the embeddings. Expect a middle layer
to win; docs/imagegpt.md has the results.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import gather_object
from PIL.Image import Resampling
from torch import Tensor
from tqdm import tqdm

import trainkit as tk
from models.imagegpt import ImageGPT
from models.logistic import fit_logistic
from trainkit import option
from trainkit.tasks.imagegpt import check_palette, model_to_use


@dataclass
class Options(tk.DataOptions):
    omitted = ("image_size", "unseen_data")
    model: str | None = option(None, "a run, a transformers folder or a hub id", "--init-from")
    model_class: str | None = tk.class_option("the network that it was trained with, if that is your own")
    keep_palette: bool = option(False, "use the model's palette even if it suits --data badly", free=True)
    untrained: bool = option(False, "probe fresh weights of the same shape and palette, as a baseline")
    train_images: int | None = option(None, "use only this many training images", low=2)
    l2: float = option(1.0, "the weight of the regression's penalty, against the summed loss", above=0)
    iterations: int = option(500, "the most L-BFGS iterations for a layer", low=1)
    batch_size: int = option(128, "images per forward pass, over all processes", low=1, free=True)


@torch.no_grad()
def extract(
    accelerator: Accelerator, options: Options, model: ImageGPT, images: tk.ImageSet, layers: list[int]
) -> tuple[Tensor, Tensor]:
    """Every image's features at `layers`, (images, layers, width), and its label, on the CPU."""
    loader = accelerator.prepare(tk.eval_loader(accelerator, images, options.batch_size, options.workers))
    rows = []
    for batch in tqdm(loader, "features", leave=False, disable=not accelerator.is_main_process or None):
        with accelerator.autocast():
            features = model.features(model.tokenise(batch.images))
        rows.append(accelerator.gather_for_metrics(features)[:, layers].cpu())
    return torch.cat(rows), images.labels.cpu()


def main(argv: list[str] | None = None) -> None:
    # Set-up, and the model
    options = tk.parse_options(Options, dict(data="digits"), argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    kind = tk.load_class(options.model_class, ImageGPT)
    model = model_to_use(options.model, options.smoke, kind)
    link = tk.link_to_model(accelerator, options, options.model)
    if options.untrained:
        model = kind(model.config, model.palette).eval()
    model.to(accelerator.device)
    side = model.config.image_size

    # Data
    record = tk.read_record(options.model)
    options = tk.with_preset(options, {"white_level": record.white_level, "bands": record.bands})
    data = tk.load_splits(accelerator, options, side, labelled=True, resample=Resampling.BILINEAR)
    if options.model and not options.keep_palette:
        way = "train on this data first, with pretrain_imagegpt.py --init-from and --refit-palette"
        tk.on_main(accelerator, check_palette, model.palette, data.train, way)
    test_images = tk.drop_unreadable(accelerator, options, data.val)
    train_images = data.train
    if options.train_images:
        order = torch.randperm(len(data.train), generator=tk.generator(options.seed, "probe"))
        train_images = data.train.subset(order[: options.train_images])
    train_images = tk.drop_unreadable(accelerator, options, train_images)
    groups = None if train_images.groups is None else train_images.groups[train_images.rows]
    fitted, held = tk.hold_out(train_images.labels.cpu(), groups)
    if not len(held) or len(train_images.labels.unique()) < 2:
        raise tk.UserError("the probe needs two classes, and two training images of one class: give it more")
    fingerprints = {"model": tk.model_fingerprint(model), "data": data.fingerprint}
    folder = tk.claim_output(accelerator, options, ("probe.png", "results.json"), tk.digest(fingerprints))

    # Each process keeps and fits its own share of the layers, which divides both the memory and the time.
    layers = list(range(accelerator.process_index, model.config.n_layers + 1, accelerator.num_processes))
    train, train_labels = extract(accelerator, options, model, train_images, layers)
    test, test_labels = extract(accelerator, options, model, test_images, layers)
    limits: dict = dict(iterations=options.iterations, tolerance=1e-6)
    scores = []
    for place, layer in enumerate(layers):
        features = train[:, place].to(accelerator.device)
        deviation, mean = torch.std_mean(features[fitted], 0, correction=0)
        deviation = deviation.where(deviation > 1e-7, 1)
        inputs = (features[fitted] - mean) / deviation
        targets = train_labels[fitted].to(accelerator.device)
        weight, bias = fit_logistic(inputs, targets, len(data.classes), options.l2, **limits)
        of_held, of_test = (
            F.linear((each.to(accelerator.device) - mean) / deviation, weight, bias).argmax(1).cpu()
            for each in (features[held], test[:, place])
        )
        held_out = (of_held == train_labels[held]).double().mean().item()
        correct = (of_test == test_labels).numpy()
        scores.append((layer, held_out, correct))

    # Results
    _, held_outs, answers = zip(*sorted(gather_object(scores)), strict=True)
    tests = [float(correct.mean()) for correct in answers]
    best = held_outs.index(max(held_outs))
    tk.plot_lines({"held out": held_outs, "test": tests}, "layer", "accuracy", folder / "probe.png")
    results = tk.accuracy_scores(torch.tensor(answers[best]), torch.arange(len(test)), test_images)
    results |= {"best_layer": best, "held_out_by_layer": held_outs, "test_by_layer": tests}
    results |= (train_images.bad | test_images.bad).counts()
    tk.finish_job(accelerator, options, folder, results, link=link, **fingerprints)


if __name__ == "__main__":
    main()
