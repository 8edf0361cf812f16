#!/usr/bin/env python
"""Flow matching (Lipman et al. 2023): the template, edited to learn the velocity that carries noise to images.

    python examples/flow_matching.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml examples/flow_matching.py --data my_photos

It shows random numbers. Training draws them from torch as usual. Evaluation draws them with tk.example_noise, so that
its loss is the same on any number of processes and at every step. Some samples go to pictures/, and
those of the final model to samples.npy, which score_samples.py takes.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

import trainkit as tk

SAMPLES_SHOWN = 32
SAMPLING_STEPS = 20


@dataclass
class Options(tk.TrainOptions):
    image_size: int = tk.common("image_size", 32)
    batch_size: int = tk.common("batch_size", 64)
    epochs: float = tk.common("epochs", 10.0)
    lr: float = tk.option(3e-3, "peak learning rate, which a cosine takes to 0", above=0)
    width: int = tk.option(32, "channels at full resolution; a multiple of 4", low=4)
    samples: int = tk.option(256, "images to generate at the end", low=1, free=True)


SMOKE = dict(data="digits", image_size=8, epochs=6, width=16, samples=32)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.time = nn.Linear(16, width)
        self.second = nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return x + self.second(self.first(x) + self.time(time)[:, :, None, None])


class Velocity(nn.Module):
    """A U-Net of two levels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.fine = Block(width)
        self.down = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)
        self.coarse = Block(2 * width)
        self.up = nn.Conv2d(2 * width, width, 1)
        self.last = Block(width)
        self.head = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, points: Tensor, times: Tensor) -> Tensor:
        """(batch, 3, side, side) and (batch,) in [0, 1] -> (batch, 3, side, side)."""
        time = torch.cos(math.pi * times[:, None] * torch.arange(16, device=times.device))
        fine = self.fine(self.stem(points), time)
        coarse = self.coarse(self.down(fine), time)
        return self.head(self.last(fine + F.interpolate(self.up(coarse), fine.shape[2:]), time))


def flow_losses(net: nn.Module, images: Tensor, noise: Tensor, times: Tensor) -> Tensor:
    """Each image's squared error, at a point of the straight line from its noise (time 0) to itself (time 1)."""
    images = images / 127.5 - 1
    points = noise.lerp(images, times[:, None, None, None])
    return (net(points, times) - (images - noise)).square().mean((1, 2, 3))


@torch.no_grad()
def evaluate(run: tk.Run, net: nn.Module, batches: Iterable[tk.Batch]) -> dict[str, float]:
    net.eval()
    rows = []
    for batch in batches:
        noise = tk.example_noise(run, batch.images.shape)
        times = tk.example_noise(run, [len(noise)], uniform=True)
        rows.append(run.accelerator.gather_for_metrics(flow_losses(net, batch.images, noise, times)))
    net.train()
    losses = torch.cat(rows)
    return {"loss": losses.mean().item(), "examples": len(losses)}


@torch.no_grad()
def sample(net: nn.Module, count: int, side: int, device: torch.device) -> Tensor:
    """By Euler's method, as uint8."""
    points = torch.randn(count, 3, side, side, device=device)
    for step in range(SAMPLING_STEPS):
        times = torch.full((count,), step / SAMPLING_STEPS, device=device)
        points = points + net(points, times) / SAMPLING_STEPS
    return (127.5 * (points + 1)).round().clamp(0, 255).byte()


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, SMOKE, argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    options = tk.set_up_training(accelerator, options)

    # Data
    data = tk.load_splits(accelerator, options, options.image_size)
    val_loader = tk.eval_loader(accelerator, data.val, options.batch_size // options.grad_accum, options.workers)

    # Model and optimiser
    model = Velocity(options.width)
    tk.init_model(accelerator, options, model)
    optimizer = torch.optim.AdamW(model.parameters())

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, data.train, data)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)

    # Training
    for step, micro_batches in tk.train_batches(run, data.train):
        lr = options.lr * (1 + math.cos(math.pi * (step - 1) / run.total_steps)) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr

        for batch in micro_batches:
            noise = torch.randn_like(batch.images, dtype=torch.float32)
            times = torch.rand(len(noise), device=noise.device)
            with accelerator.accumulate(net):
                loss = flow_losses(net, batch.images, noise, times).mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):
            scores = evaluate(run, net, batches)
            tk.log_and_keep_best(run, scores, "loss", higher_is_better=False)
            tk.log_picture(run, "samples", sample(net, SAMPLES_SHOWN, options.image_size, accelerator.device))
        tk.end_step(run, lr=lr)

    # Samples of the final model
    if accelerator.is_main_process:
        torch.manual_seed(options.eval_seed)
        counts = [len(part) for part in torch.arange(options.samples).split(options.batch_size)]
        images = torch.cat([sample(model, count, options.image_size, accelerator.device).cpu() for count in counts])
        np.save(run.folder / "samples.npy", images.permute(0, 2, 3, 1).contiguous())
    tk.finish_run(run)


if __name__ == "__main__":
    main()
