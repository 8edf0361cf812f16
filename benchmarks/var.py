"""VAR-d16 at 256 pixels with random weights: what the token cache and the key-value cache save."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import DEVICE, PRECISIONS, Comparison, autocast
from models.quantiser import VQVAEConfig
from models.var import VAR, VARConfig
from models.var_recipe import image_metrics, objective, parameter_groups, token_losses
from models.var_sampling import Sampling, sample
from models.vqvae import VQVAE
from trainkit.tasks.var.token_cache import TokenSet


def comparisons() -> Iterator[Comparison]:
    batch, precision = 16 if DEVICE.type == "cuda" else 1, PRECISIONS[-1]
    vae, model = VQVAE(VQVAEConfig()).to(DEVICE).requires_grad_(False), VAR(VARConfig()).to(DEVICE)
    model.initialise()
    optimizer = torch.optim.AdamW(parameter_groups(model), 1e-4, fused=True)
    images = torch.randint(256, (batch, 3, 256, 256), dtype=torch.uint8, device=DEVICE)
    labels, fixed = torch.arange(batch, device=DEVICE), vae.encode(images).tokens

    def transformer(tokens: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        with autocast(precision):
            logits = model(labels, inputs)
        losses = token_losses(logits, tokens)[0]
        objective(losses, model.lengths, len(model.lengths) - 1, 1.0).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
        return logits, losses

    def step(tokens: Tensor) -> None:
        logits, losses = transformer(tokens, vae.quantize.teacher_input(tokens))
        image_metrics(losses, logits.argmax(-1) == tokens, model.lengths)

    with tempfile.TemporaryDirectory() as folder:
        np.save(shard := Path(folder, "shard.npy"), fixed[:, None].cpu().numpy().astype(np.uint16))
        cache = TokenSet([shard], batch, labels.cpu())

        def cached() -> None:
            step(cache.take(torch.arange(batch), torch.rand(batch, 8)).tokens.to(DEVICE))

        def encoding() -> None:
            step(vae.encode(images).tokens)

        work = f"VAR-d16 step from the token cache, batch {batch}"
        yield Comparison(work, "ablation: encoding in every step", encoding, cached, precision, 2, profiled=False)

    def draw(cached: bool) -> None:
        with autocast(precision):
            sample(model, vae.quantize, labels, [torch.Generator()] * batch, Sampling(cached=cached))

    work = f"VAR-d16 guided tokens, batch {batch}"
    sides = partial(draw, False), partial(draw, True)
    yield Comparison(work, "ablation: no key-value cache", *sides, precision, rounds=2, profiled=False)
