#!/usr/bin/env python
"""The smallest script that keeps all five promises. Copy it, and change the places marked EDIT.

    python scripts/template.py --smoke
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/template.py --data my_photos
    python -m trainkit.check scripts/template.py --smoke

The last command tells you whether your copy still keeps them. --smoke passes 80% on handwritten digits in seconds.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

import trainkit as tk


@dataclass
class Options(tk.TrainOptions):  # EDIT: each field is a flag
    image_size: int = tk.common("image_size", 32)  # an option that every script has, with this one's default
    epochs: float = tk.common("epochs", 10.0)
    lr: float = tk.option(3e-3, "peak learning rate, which a cosine takes to 0", above=0)
    width: int = tk.option(32, "channels of the first layer", low=1)
    shift: int = tk.option(2, "pixels that an image may shift by in training", low=0)


SMOKE = dict(data="digits", image_size=8, batch_size=64, epochs=4, width=16, shift=0)


class Net(nn.Module):  # EDIT: your model
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, width, 3, padding=1), nn.GroupNorm(1, width), nn.GELU()),
            *(nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.GroupNorm(1, 2 * width), nn.GELU()),
            *(nn.Conv2d(2 * width, 4 * width, 3, stride=2, padding=1), nn.GroupNorm(1, 4 * width), nn.GELU()),
        )
        self.head = nn.Linear(4 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, side, side) uint8 -> (batch, classes) logits."""
        return self.head(self.body(images / 127.5 - 1).mean((2, 3)))

    def example_inputs(self) -> tuple[Tensor]:  # EDIT: any arguments that `forward` takes
        """A saved model keeps its answer to these, so that it never loads into a network that you have edited."""
        return (torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8),)


@torch.no_grad()
def evaluate(accelerator: Accelerator, net: nn.Module, batches: Iterable[tk.Batch]) -> list[Tensor]:
    net.eval()
    rows = []
    for batch in batches:
        correct = net(batch.images).argmax(1) == batch.labels  # EDIT: your metric, one row for each example
        rows.append(accelerator.gather_for_metrics((correct, batch.indices)))  # drops the last batch's repeats
    net.train()
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def main(argv: list[str] | None = None) -> None:
    # Set-up
    options = tk.parse_options(Options, SMOKE, argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options, sharding=True))  # allows an FSDP config
    options = tk.set_up_training(accelerator, options)

    # Data
    data = tk.load_splits(accelerator, options, options.image_size, labelled=True)
    val_loader = tk.eval_loader(accelerator, data.val, options.batch_size // options.grad_accum, options.workers)

    # Model and optimiser
    model = Net(options.width, len(data.classes))
    tk.init_model(accelerator, options, model, blocks=model.children())  # EDIT: the modules that FSDP wraps
    optimizer = torch.optim.AdamW(model.parameters())  # EDIT: your optimiser

    # The run folder, and any checkpoint in it
    run = tk.claim_run(accelerator, options, model, data.train, data)
    net, optimizer, val_loader = accelerator.prepare(model, optimizer, val_loader)
    tk.resume(run, net)  # EDIT: first give any other state to accelerator.register_for_checkpointing

    # Training
    for step, micro_batches in tk.train_batches(run, data.train):  # steps count from 1
        lr = options.lr * (1 + math.cos(math.pi * (step - 1) / run.total_steps)) / 2  # EDIT: any function of the step
        for group in optimizer.param_groups:
            group["lr"] = lr

        for batch in micro_batches:
            # EDIT: your augmentation and your loss. Any random numbers may be drawn here.
            images = tk.crop_and_flip(batch.images, batch.noise, options.shift, flip=False)
            with accelerator.accumulate(net):  # the optimiser acts on the last micro-batch only
                loss = F.cross_entropy(net(images), batch.labels)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            tk.record(run, loss=loss)

        if batches := tk.evaluation_batches(run, val_loader):  # None unless an evaluation is due
            correct, positions = evaluate(accelerator, net, batches)
            scores = tk.accuracy_scores(correct, positions, data.val)  # EDIT: any dict of numbers
            tk.log_and_keep_best(run, scores, "accuracy", higher_is_better=True)
        tk.end_step(run, lr=lr)  # logs, saves and stops, each when it is due

    tk.finish_run(run)


if __name__ == "__main__":
    main()
