#!/usr/bin/env python
"""Generate images from VAR (Tian et al. 2024), or repaint a part of yours.

    python scripts/sample_var.py --model runs/NAME
    python scripts/sample_var.py --model runs/NAME --samples 1000 --cfg 0 1.5 3
    python scripts/sample_var.py --model var_d16.pth --inpaint photo.jpg --box 0.25 0.25 0.75 0.75
    accelerate launch --config_file accelerate_configs/4gpu.yaml scripts/sample_var.py \\
        --model var_d16.pth --samples 50000 --top-k 900 --top-p 0.96 --save npz

The last is the paper's setting for FID. Sample i has the i-th of --classes, which repeat, and depends on the seed and i
alone. Writes grid.png, and samples/CLASS/INDEX.png or samples.npz. The same command resumes a killed job.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

import trainkit as tk
from models.var import VAR
from models.var_sampling import Sampling
from models.vqvae import VQVAE
from trainkit import option
from trainkit.tasks.samples import UNFINISHED, add_samples, finish_samples, resume_samples
from trainkit.tasks.var import (
    BATCH,
    check_codes,
    check_sampling,
    generate,
    is_training_checkpoint,
    parse_labels,
    stored_sampling,
    tokens_to_keep,
    var_and_tokenizer,
)

GRID_IMAGES = 100
OUTPUTS = ("samples", "samples.npz", "grid.png", "results.json", UNFINISHED)


@dataclass
class Options(tk.LaunchOptions):
    model: str | None = option(None, "a run of train_var.py, var_d16.pth or ar-ckpt-last.pth", "--init-from")
    vae: str | None = option(None, "by default the model's own tokenizer, or else the official one", "--tokenizer")
    model_class: str | None = tk.class_option("the transformer that --model was trained with, if that is your own")
    tokenizer_class: str | None = tk.class_option("the same for the tokenizer")
    samples: int = option(40, "images to generate; with --inpaint, for each of yours", "--num-samples", low=1)
    classes: list[str] = option([], "names, numbers, or none; by default all, and none with --inpaint", "--labels")
    trained_classes: list[str] = option([], "of an upstream checkpoint of your own data: their count, or their names")
    cfg: list[float] = option(
        [1.5], "guidance, by default the model's own or 1.5; 0 is off. Several get a folder each", low=0
    )
    top_k: int = option(0, "sample from this many likeliest codes; 0 is all", low=0)
    top_p: float = option(
        0.0, "the probability that the sampled codes hold, by default the model's own; 0 is all", low=0, high=1
    )
    more_smooth: bool = option(False, "mix codes instead of choosing one: smoother pictures, worse FID")
    inpaint: str | None = option(None, "an image or a folder of them to keep, outside --box or --mask")
    box: list[float] = option([], "left, top, right and bottom of what to repaint, from 0 to 1", low=0, high=1)
    mask: str | None = option(None, "an image that is white where --inpaint is to be repainted")
    save: list[str] = option(["png"], "beside the grid: png, npz, both, or grid for nothing more")
    batch_size: int | None = option(None, "images at once, over all processes; by default 32 each", low=1, free=True)


class Plan(NamedTuple):
    """Sample i belongs to original i // --samples, and has the class at place i % --samples of the endless `labels`."""

    labels: list[int]  # -1 is "no class"
    names: tuple[str, ...]  # by label, with that of -1 last
    given: Tensor | None  # (originals, l) tokens to keep, and -1 where they are to be drawn
    endings: list[str]  # of each original's file names


def read_options(argv: list[str] | None) -> Options:
    options = tk.parse_options(Options, dict(samples=20), argv=argv)
    options = tk.with_preset(options, stored_sampling(options.model))
    if unknown := set(options.save) - {"png", "npz", "grid"}:
        raise tk.UserError(f"--save {unknown.pop()}: give png, npz or grid")
    if options.box and options.mask:
        raise tk.UserError("give --box or --mask, not both")
    if len(options.box) not in (0, 4):
        raise tk.UserError(f"--box takes LEFT TOP RIGHT BOTTOM, not {len(options.box)} numbers")
    if options.inpaint and not (options.box or options.mask):
        raise tk.UserError("--inpaint needs --box LEFT TOP RIGHT BOTTOM, or --mask IMAGE")
    if (options.box or options.mask) and not options.inpaint:
        raise tk.UserError("--box and --mask need --inpaint IMAGE")
    if options.inpaint and Path(options.inpaint).expanduser().is_dir():
        options = tk.with_preset(options, dict(samples=4))
    return options


def load_models(options: Options) -> tuple[VAR, VQVAE]:
    kind = tk.load_class(options.model_class, VAR)
    tokenizer_kind = tk.load_class(options.tokenizer_class, VQVAE)
    model, vae = var_and_tokenizer(options.model, options.vae, options.smoke, kind, tokenizer_kind)
    if options.model and options.vae:
        check_codes(vae, options.model)
    return model, vae


def choose_classes(options: Options, model: VAR) -> tuple[list[int], tuple[str, ...]]:
    """The labels to generate, and every label's name. Upstream's trainer keeps 1,000 classes, whatever the data has."""
    count = model.config.num_classes
    told = options.trained_classes
    if told and model.config.classes:
        raise tk.UserError("this model knows its classes: leave --trained-classes out")
    is_count = len(told) == 1 and told[0].isdecimal()
    if is_count:
        trained = int(told[0])
        own_names: tuple[str, ...] = ()
    else:
        trained = len(told) or count
        own_names = model.config.classes or tuple(told)
    if not 1 <= trained <= count:
        raise tk.UserError(f"--trained-classes is {trained}, and the model has room for 1 to {count}")
    names = (*own_names, *map(str, range(len(own_names), count)))

    with tk.blame("--classes", tk.UserError):
        labels = parse_labels(options.classes, names)
    if not options.classes:
        labels = [-1] if options.inpaint else labels[:trained]
    drawn = labels[: options.samples]
    if max(drawn) >= trained:
        raise tk.UserError(f"only the first {trained} classes were trained, so class {max(drawn)} would give noise")
    if not told and max(drawn) > 0 and count == 1000 and is_training_checkpoint(options.model):
        raise tk.UserError(
            "upstream's checkpoints have 1,000 classes whatever their data had, and the others give noise: give the "
            "count or the names of yours, as in --trained-classes 1000"
        )
    return labels, (*names, "none")


@torch.no_grad()
def read_originals(options: Options, vae: VQVAE, device: torch.device) -> tuple[Tensor | None, list[str]]:
    """See Plan."""
    if not options.inpaint:
        return None, [""]
    mask = None
    if options.mask:
        masks = tk.load_unlabelled(options.mask, 1).items
        if len(masks) > 1:
            raise tk.UserError(f"--mask {options.mask} holds {len(masks)} images: give one file")
        mask = masks[0]
    kept = tokens_to_keep(vae, options.box, mask).to(device)
    record = tk.read_record(options.model)
    files = tk.load_unlabelled(options.inpaint, vae.config.image_size, white=record.white_level, bands=record.bands)
    batches = (files.take(some, torch.zeros(len(some), 2)) for some in torch.arange(len(files)).split(16))
    tokens = torch.cat([vae.encode(batch.images.to(device)).tokens for batch in batches])
    endings = [f"-{Path(str(files.items[row])).stem[:50]}" for row in files.rows]
    if not Path(options.inpaint).expanduser().is_dir():
        endings = [""]
    return tokens.where(kept, -1), endings


def draw(
    accelerator: Accelerator, options: Options, model: VAR, vae: VQVAE, plan: Plan, cfg: float, folder: Path
) -> None:
    """Fill one folder with samples, from where an earlier launch left off."""
    each = options.samples
    count = each * len(plan.endings)
    cycle = torch.tensor(plan.labels, device=accelerator.device)
    settings = Sampling(cfg=cfg, top_k=options.top_k, top_p=options.top_p, more_smooth=options.more_smooth)

    def class_of(index: int) -> str:
        return plan.names[plan.labels[index % each % len(plan.labels)]]

    def path_of(index: int) -> Path:
        return folder / "samples" / tk.folder_name(class_of(index)) / f"{index:06}{plan.endings[index // each]}.png"

    batch_size = options.batch_size or BATCH * accelerator.num_processes
    npz = folder / "samples.npz" if "npz" in options.save else None
    drawn = resume_samples(accelerator, folder, count, vae.config.image_size, kept=count if npz else GRID_IMAGES)
    loader = accelerator.prepare(tk.index_loader(accelerator, count, batch_size, first=drawn.done))
    for indices in tqdm(loader, unit="batch", leave=False, disable=not accelerator.is_main_process or None):
        labels = cycle[indices % each % len(cycle)]
        given = None if plan.given is None else plan.given[indices // each]
        with accelerator.autocast():
            images = generate(model, vae, labels, indices, options.seed, settings, given)
        indices, images = accelerator.gather_for_metrics((indices, images))
        add_samples(drawn, images, list(map(path_of, indices.tolist())) if "png" in options.save else [])

    shown = finish_samples(drawn, GRID_IMAGES, npz)
    captions = [[class_of(index) + plan.endings[index // each].replace("-", ": ", 1)] for index in range(len(shown))]
    columns = len(cycle) if 4 <= len(cycle) <= 16 else 10  # a class in each, if they fit
    tk.plot_captioned(shown, captions, folder / "grid.png", columns)


def main(argv: list[str] | None = None) -> None:
    # Set-up, and the models
    options = read_options(argv)
    accelerator = Accelerator(**tk.accelerator_settings(options))
    tk.start_job(accelerator, options)
    model, vae = load_models(options)
    model.to(accelerator.device)
    vae.to(accelerator.device)
    with accelerator.autocast():
        check_sampling(model, vae.quantize)  # an edit can break the key-value cache
    plan = Plan(*choose_classes(options, model), *read_originals(options, vae, accelerator.device))
    given_tokens = None if plan.given is None else plan.given.tolist()
    inputs = tk.digest(tk.model_fingerprint(model, vae), given_tokens, plan.endings)
    results = {"examples": options.samples * len(plan.endings)}
    link = tk.link_to_model(accelerator, options, options.model, save=None)

    # Sampling
    if len(options.cfg) == 1:
        folder = tk.claim_output(accelerator, options, OUTPUTS, inputs)
        draw(accelerator, options, model, vae, plan, options.cfg[0], folder)
    else:
        scales = {f"cfg-{guidance:g}": guidance for guidance in options.cfg}
        folder = tk.claim_output(accelerator, options, (*scales, "results.json"), inputs)
        for name, guidance in scales.items():
            done = folder / name / "results.json"
            if not tk.on_main(accelerator, done.exists):
                draw(accelerator, options, model, vae, plan, guidance, folder / name)
                settings = asdict(options) | {"cfg": guidance, "fingerprints": {"model": inputs}}
                if link:
                    settings["link"] = link | {"settings": link["settings"] | {"cfg": [guidance]}}
                tk.on_main(accelerator, tk.write_json, done, results | {"settings": settings})
            tk.say(f"guidance {guidance:g}: {folder / name}")
    tk.finish_job(accelerator, options, folder, results, link=link, model=inputs)


if __name__ == "__main__":
    main()
