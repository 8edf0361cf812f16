"""ImageGPT at 1,024 tokens beside transformers', with the same weights. A CPU gets a small model, a GPU gets S."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import ImageGPTForCausalImageModeling
from transformers.utils.logging import disable_progress_bar

from benchmarks.harness import DEVICE, PRECISIONS, Comparison, autocast
from models.imagegpt import ImageGPT, ImageGPTConfig
from trainkit.tasks.imagegpt.checkpoint_format import save_imagegpt


def comparisons() -> Iterator[Comparison]:
    config = ImageGPTConfig() if DEVICE.type == "cuda" else ImageGPTConfig(hidden_size=128, n_layers=4, n_heads=4)
    batch, size = 8, f"{config.n_layers}x{config.hidden_size}"
    ours = ImageGPT(config)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        save_imagegpt(ours, Path(folder))
        theirs = ImageGPTForCausalImageModeling.from_pretrained(folder).to(DEVICE)
    ours.to(DEVICE)
    tokens = torch.randint(512, (batch, 1024), device=DEVICE)
    inputs = F.pad(tokens[:, :-1], (1, 0), value=512)

    def stepper(model: nn.Module, logits: Callable[[], Tensor], precision: str) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

        def step() -> None:
            with autocast(precision):
                loss = F.cross_entropy(logits().flatten(0, 1).float(), tokens.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    for precision in PRECISIONS:
        baseline = stepper(theirs, lambda: theirs(inputs, use_cache=False).logits, precision)
        step = stepper(ours, partial(ours, tokens), precision)
        yield Comparison(f"ImageGPT {size} step", "original: transformers", baseline, step, precision, rounds=3)

    generate = partial(theirs.eval().generate, inputs[:, :1], max_length=1025, do_sample=True, top_k=0)
    sample = partial(ours.sample, torch.rand(batch, 1024, device=DEVICE))
    name = "original: transformers' generate"
    yield Comparison(f"ImageGPT {size} sampling", name, generate, sample, rounds=3, profiled=False)
