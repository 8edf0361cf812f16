#!/usr/bin/env python
"""Semantic segmentation: the template, edited to label each pixel, with a Dataset of its own.

    python examples/segmentation.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml examples/segmentation.py --data my_scenes --classes 21

--data holds images/NAME.jpg or .png, and masks/NAME.png with a class number in each pixel, or 255 to ignore it.
It shows an ordinary Dataset with random transforms, batch norm, dropout, and a mean over pixels with tk.mean_count.
"""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import trainkit as tk

IGNORED = 255


@dataclass
class Options(tk.RunOptions):  # which has none of the flags that read --data
    data: str = tk.option("", "a folder with images/ and masks/")
    image_size: int = tk.common("image_size", 64)
    batch_size: int = tk.common("batch_size", 32)
    epochs: float = tk.common("epochs", 20.0)
    classes: int = tk.option(2, "how many class numbers the masks use", low=2, high=IGNORED)
    lr: float = tk.option(1e-2, "peak learning rate, which a cosine takes to 0", above=0)
    width: int = tk.option(32, "channels of each layer", low=1)


SMOKE = dict(image_size=16, epochs=4, width=8, workers=0)


class Masked(Dataset):
    def __init__(self, pairs: list[tuple[Path, Path]], transform: v2.Transform, classes: int) -> None:
        self.pairs = pairs
        self.transform = transform
        self.classes = classes

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image_file, mask_file = self.pairs[index]
        with tk.blame(f"cannot read {image_file} and {mask_file}"):
            image = tv_tensors.Image(Image.open(image_file).convert("RGB"))
            mask = tv_tensors.Mask(np.array(Image.open(mask_file)), dtype=torch.long)
        if mask.shape != image.shape[1:] or ((mask >= self.classes) & (mask != IGNORED)).any():
            raise tk.UserError(f"{mask_file} needs its image's size, one channel, and numbers below --classes or 255")
        return self.transform({"image": image, "mask": mask})


def write_digits(folder: Path) -> Path:
    """For --smoke: ink is class 1, paper is class 0, and faint pixels are ignored."""
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for index, digit in enumerate(load_digits().images[:300].astype(np.uint8)):
        mask = np.select([digit > 8, digit > 0], [1, IGNORED]).astype(np.uint8)
        Image.fromarray(15 * digit).save(folder / "images" / f"{index}.png")
        Image.fromarray(mask).save(folder / "masks" / f"{index}.png")
    return folder


def build_model(width: int, classes: int) -> nn.Module:
    """Dilated convolutions: (batch, 3, side, side) -> (batch, classes, side, side) logits."""
    model = nn.Sequential()
    for inputs, dilation in [(3, 1), (width, 2), (width, 4), (width, 8)]:
        convolution = nn.Conv2d(inputs, width, 3, padding=dilation, dilation=dilation, bias=False)
        model.extend([convolution, nn.BatchNorm2d(width), nn.ReLU()])
    return model.extend([nn.Dropout2d(0.1), nn.Conv2d(width, classes, 1)])


@torch.no_grad()
def evaluate(run: tk.Run, net: nn.Module, batches: Iterable[dict[str, Tensor]], classes: int) -> dict[str, float]:
    net.eval()
    rows: list[Tensor] = []
    for batch in batches:
        predicted = net(batch["image"] / 127.5 - 1).argmax(1)
        if not rows:
            maps = [
                (each * 200 // (classes - 1)).clamp(max=255).byte()[:4, None] for each in (batch["mask"], predicted)
            ]
            triples = torch.stack(torch.broadcast_tensors(batch["image"][:4], *maps), 1).flatten(0, 1)
            tk.log_picture(run, "masks", triples, columns=6, labels=["image", "mask", "prediction"] * len(maps[0]))
        numbers = torch.arange(classes, device=predicted.device)
        said = (predicted[..., None] == numbers) & (batch["mask"][..., None] != IGNORED)
        true = batch["mask"][..., None] == numbers
        counts = torch.stack([(said & true).sum((1, 2)), (said | true).sum((1, 2))], 1)
        rows.append(run.accelerator.gather_for_metrics(counts))  # one row for each image
    net.train()
    intersections, unions = torch.cat(rows).sum(0)
    return {"mean_iou": (intersections / unions).nanmean().item(), "examples": sum(map(len, rows))}


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, SMOKE, argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)

    # Data: a tenth is held out
    scratch = tempfile.TemporaryDirectory()
    root = Path(options.data).expanduser()
    if options.smoke and not options.data:
        root = write_digits(Path(scratch.name))
    pairs = [(file, root / "masks" / f"{file.stem}.png") for file in sorted(root.glob("images/[!.]*"))]
    if len(pairs) < 2:
        raise tk.UserError("give --data a folder with at least two files in images/, and their masks in masks/")
    fingerprint = tk.files_fingerprint([file for pair in pairs for file in pair])
    options = tk.find_run(accelerator, options, data=fingerprint)
    kept_indices, held_indices = tk.hold_out(torch.zeros(len(pairs), dtype=torch.long))
    kept = [pairs[index] for index in kept_indices]
    held = [pairs[index] for index in held_indices]
    size = (options.image_size, options.image_size)
    train = Masked(kept, v2.Compose([v2.RandomResizedCrop(size, (0.5, 1)), v2.RandomHorizontalFlip()]), options.classes)
    val = Masked(held, v2.Resize(size), options.classes)
    val_loader = tk.eval_loader(accelerator, val, options.batch_size // options.grad_accum, options.workers)

    # Model and optimiser
    model = build_model(options.width, options.classes)
    tk.init_model(accelerator, options, model)
    optimizer = torch.optim.AdamW(model.parameters())

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, train, fingerprint, flip=True)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # Training
    for step, micro_batches in tk.train_batches(run, train):
        lr = options.lr * (1 + math.cos(math.pi * (step - 1) / run.total_steps)) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr

        pixels = tk.mean_count(run, [(batch["mask"] != IGNORED).sum() for batch in micro_batches])
        for batch in micro_batches:
            with accelerator.accumulate(net):
                logits = net(batch["image"] / 127.5 - 1)
                loss = F.cross_entropy(logits, batch["mask"], ignore_index=IGNORED, reduction="sum") / pixels
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):
            scores = evaluate(run, net, batches, options.classes)
            tk.log_and_keep_best(run, scores, "mean_iou", higher_is_better=True)
        tk.end_step(run, lr=lr)

    tk.finish_run(run)


if __name__ == "__main__":
    main()
