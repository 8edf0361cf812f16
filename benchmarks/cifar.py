"""A ResNet-18 step at batch 256, from uint8 images to updated weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torchvision import transforms

from benchmarks.harness import DEVICE, PRECISIONS, Comparison, autocast
from models.resnet import ResNet, ResNetConfig
from trainkit import ImageSet, crop_and_flip
from trainkit.data.images import Framing
from trainkit.run.batches import global_batch

BATCH, IMAGES = 256, 4096
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4)


def comparisons() -> Iterator[Comparison]:
    pixels, labels = torch.randint(256, (IMAGES, 32, 32, 3), dtype=torch.uint8), torch.randint(10, (IMAGES,))
    config = ResNetConfig(tuple("0123456789"))

    plain = torchvision.models.resnet18(num_classes=10).to(DEVICE)
    plain_optimizer = SGD(plain.parameters())
    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(config.mean, config.std)])

    def per_image(precision: str) -> None:
        indices = torch.randperm(IMAGES)[:BATCH]
        batch = torch.stack([transform(Image.fromarray(pixels[index].numpy())) for index in indices]).to(DEVICE)
        with autocast(precision):
            logits = plain(batch).float()
        targets = labels[indices].to(DEVICE)
        loss = F.cross_entropy(logits, targets)
        loss.item(), (logits.argmax(1) == targets).float().mean().item()
        loss.backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()

    model = ResNet(config).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = SGD(model.parameters(), fused=True)
    images = ImageSet(pixels.numpy(), np.arange(IMAGES), labels.to(DEVICE), Framing(32), pixels.to(DEVICE))

    def ours(precision: str) -> None:
        batch = images.take(*global_batch(0, 1, IMAGES, BATCH))
        with autocast(precision):
            logits = model(crop_and_flip(batch.images, batch.noise, 4, True)).float()
        F.cross_entropy(logits, batch.labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        (logits.argmax(1) == batch.labels).float().mean()

    for precision in PRECISIONS:
        name = "reimplementation: torchvision's, with per-image transforms"
        sides = partial(per_image, precision), partial(ours, precision)
        yield Comparison("ResNet-18 step", name, *sides, precision, rounds=5)
