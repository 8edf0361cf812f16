#!/usr/bin/env python
"""Generate images from an ImageGPT (Chen et al. 2020), or let it complete yours from their top rows.

    python scripts/sample_imagegpt.py --model runs/NAME
    python scripts/sample_imagegpt.py --model openai/imagegpt-small --complete my_photos --samples 6
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/sample_imagegpt.py --model runs/NAME

Writes each image to samples/, and grid.png. With --complete, a row of the grid is your image in the model's palette,
the part that the model saw, and the completions. An image depends on the seed and its index alone.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from PIL.Image import Resampling
from torch import Tensor
from tqdm import tqdm

import trainkit as tk
from models.imagegpt import ImageGPT
from trainkit import option
from trainkit.tasks.imagegpt import check_can_sample, check_sampling, generate, model_to_use, rows_to_show
from trainkit.tasks.samples import UNFINISHED, add_samples, finish_samples, resume_samples

GRID_ROWS = 16


@dataclass
class Options(tk.LaunchOptions):
    model: str | None = option(None, "a run, a transformers folder or a hub id", "--init-from")
    model_class: str | None = tk.class_option("the network that it was trained with, if that is your own")
    samples: int = option(8, "images to generate; with --complete, for each of yours", "--num-samples", low=1)
    complete: str | None = option(None, "an image file, or a folder of them, to complete")
    keep: float = option(0.5, "with --complete, the share of rows that the model is shown", low=0, high=1)
    temperature: float = option(1.0, "below 1 favours likely colours", low=1e-6)
    top_k: int = option(0, "sample from this many likeliest colours; 0 is all", low=0)
    batch_size: int = option(64, "images generated at once, over all processes", low=1, free=True)


def read_originals(options: Options, model: ImageGPT) -> tuple[Tensor, list[str]]:
    """The tokens of the images to complete, and an ending for each one's file names. Without any, one blank image."""
    side = model.config.image_size
    device = model.palette.device
    if not options.complete:
        return torch.zeros(1, side * side, dtype=torch.long, device=device), [""]
    record = tk.read_record(options.model)
    files = tk.load_unlabelled(options.complete, side, Resampling.BILINEAR, record.white_level, bands=record.bands)
    images = files.take(torch.arange(len(files)), torch.zeros(len(files), 2)).images
    endings = [f"-{Path(str(files.items[row])).stem[:50]}" for row in files.rows]
    return model.tokenise(images.to(device)), endings


def beside_originals(originals: Tensor, rows_shown: int, completions: Tensor) -> Tensor:
    """For each image: itself, the part that the model saw, and its completions."""
    seen = originals.clone()
    seen[:, :, rows_shown:] = 128
    completions = completions.unflatten(0, (len(originals), -1))
    return torch.cat([originals[:, None], seen[:, None], completions], 1).flatten(0, 1)


def main(argv: list[str] | None = None) -> None:
    # Set-up, and the model
    options = tk.parse_options(Options, dict(samples=16), argv=argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    kind = tk.load_class(options.model_class, ImageGPT)
    model = model_to_use(options.model, options.smoke, kind).to(accelerator.device)
    if options.model:
        check_can_sample(model, options.model)
    with accelerator.autocast():
        check_sampling(model)  # an edit can break the key-value cache
    link = tk.link_to_model(accelerator, options, options.model)
    side = model.config.image_size
    each = options.samples

    # What to complete
    originals, endings = read_originals(options, model)
    with tk.blame("--keep", tk.UserError):
        rows_shown = rows_to_show(options.keep, side) if options.complete else 0
    prefixes = originals[:, : rows_shown * side]
    inputs = tk.digest(tk.model_fingerprint(model), prefixes.tolist(), endings)
    folder = tk.claim_output(accelerator, options, ("samples", "grid.png", "results.json", UNFINISHED), inputs)

    # Sampling
    count = len(originals) * each
    columns = each if options.complete else 8
    drawn = resume_samples(accelerator, folder, count, side, kept=GRID_ROWS * columns)
    loader = accelerator.prepare(tk.index_loader(accelerator, count, options.batch_size, first=drawn.done))
    for indices in tqdm(loader, unit="batch", leave=False, disable=not accelerator.is_main_process or None):
        with accelerator.autocast():
            images = generate(
                model, prefixes[indices // each], indices, options.seed, options.temperature, options.top_k
            )
        indices, images = accelerator.gather_for_metrics((indices, images))
        paths = [folder / "samples" / f"{index:06}{endings[index // each]}.png" for index in indices.tolist()]
        add_samples(drawn, images, paths)

    # The grid
    grid = finish_samples(drawn, GRID_ROWS * columns)
    if options.complete:
        grid = beside_originals(model.paint(originals[:GRID_ROWS]).cpu(), rows_shown, grid)
        columns += 2
    tk.save_grid(grid, folder / "grid.png", columns)
    tk.finish_job(accelerator, options, folder, {"examples": count}, link=link, model=inputs)


if __name__ == "__main__":
    main()
