#!/usr/bin/env python
"""SimCLR (Chen et al. 2020): the template, edited to learn features by telling an image's two views from all others.

    python examples/simclr.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml examples/simclr.py --data my_photos

It shows a loss that compares examples across processes, with tk.gather_with_gradients, and torchvision's random
transforms in a Dataset. The labels serve only to score the features, by each image's nearest training image.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2

import trainkit as tk

MEMORY = 5000  # training images among which neighbours are looked for


@dataclass
class Options(tk.TrainOptions):
    image_size: int = tk.common("image_size", 32)
    epochs: float = tk.common("epochs", 10.0)
    lr: float = tk.option(3e-3, "peak learning rate, which a cosine takes to 0", above=0)
    width: int = tk.option(32, "channels of the first layer", low=1)
    temperature: float = tk.option(0.2, "of the softmax over cosine similarities", above=0)
    crop_scale: float = tk.option(0.3, "a view shows at least this share of the image", above=0, high=1)


SMOKE = dict(data="digits", image_size=8, batch_size=64, epochs=1, width=16, crop_scale=0.7, workers=0)


class TwoViews(Dataset):
    def __init__(self, images: tk.ImageSet, side: int, crop_scale: float) -> None:
        self.images = images.on_cpu()
        crop = v2.RandomResizedCrop(side, scale=(crop_scale, 1))
        self.transform = v2.Compose([crop, v2.ColorJitter(0.4, 0.4, 0.4), v2.RandomGrayscale(0.2)])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        image, _ = self.images[index]
        return torch.stack([self.transform(image), self.transform(image)])


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for inputs, outputs, stride in [(3, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2)]:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            self.body.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
        self.projector = nn.Sequential(nn.Linear(16 * width, 8 * width), nn.ReLU(), nn.Linear(8 * width, 64))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, 3, side, side) uint8 -> the projections and the features, both of length 1."""
        features = F.adaptive_avg_pool2d(self.body(images / 127.5 - 1), 2).flatten(1)
        return F.normalize(self.projector(features)), F.normalize(features)


def contrastive_loss(run: tk.Run, projections: Tensor, temperature: float) -> Tensor:
    """Rows 2i and 2i + 1 are the views of one image. Each looks for the other among the views of all processes."""
    everyones = tk.gather_with_gradients(run, projections)
    own = run.accelerator.process_index * len(projections) + torch.arange(len(projections), device=projections.device)
    logits = (projections @ everyones.T / temperature).scatter(1, own[:, None], -math.inf)
    return F.cross_entropy(logits, own ^ 1)


@torch.no_grad()
def embed(accelerator: Accelerator, net: nn.Module, batches: Iterable[tk.Batch]) -> list[Tensor]:
    """The features, the labels and the images' positions."""
    net.eval()
    rows = [accelerator.gather_for_metrics((net(batch.images)[1], batch.labels, batch.indices)) for batch in batches]
    net.train()
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, SMOKE, argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    options = tk.set_up_training(accelerator, options)

    # Data
    data = tk.load_splits(accelerator, options, options.image_size, labelled=True)
    views = TwoViews(data.train, options.image_size, options.crop_scale)
    memory = data.train.subset(torch.arange(0, len(data.train), math.ceil(len(data.train) / MEMORY)))
    memory, val = (tk.drop_unreadable(accelerator, options, each) for each in (memory, data.val))
    loaders = [tk.eval_loader(accelerator, each, options.batch_size, options.workers) for each in (memory, val)]

    # Model and optimiser
    model = Encoder(options.width)
    tk.init_model(accelerator, options, model)
    optimizer = torch.optim.AdamW(model.parameters())

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, views, data)
    net, optimizer, memory_loader, val_loader = accelerator.prepare(model, optimizer, *loaders)
    tk.resume(run, net)

    # Training
    for step, micro_batches in tk.train_batches(run, views):
        lr = options.lr * (1 + math.cos(math.pi * (step - 1) / run.total_steps)) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr

        for pairs in micro_batches:
            with accelerator.accumulate(net):
                projections, _ = net(pairs.flatten(0, 1))
                loss = contrastive_loss(run, projections, options.temperature)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):
            known, known_labels, _ = embed(accelerator, net, tk.stoppable(run, memory_loader))
            features, labels, positions = embed(accelerator, net, batches)
            nearest = (features @ known.T).argmax(1)
            scores = tk.accuracy_scores(known_labels[nearest] == labels, positions, val)
            tk.log_and_keep_best(run, scores, "accuracy", higher_is_better=True)
            shown = range(0, len(labels), math.ceil(len(labels) / 16))
            pairs = [image for row in shown for image in (val[row][0], memory[int(nearest[row])][0])]
            tk.log_picture(run, "neighbours", torch.stack(pairs), labels=["image", "its nearest"] * len(shown))
        tk.end_step(run, lr=lr)

    tk.finish_run(run)


if __name__ == "__main__":
    main()
