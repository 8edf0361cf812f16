"""How well a finished tokenizer reconstructs images, for `train_vqvae.py --eval-only`."""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from models.distances import frechet_distance, gaussian_of
from models.pixels import psnr, squared_errors, ssim, to_pixels
from models.var_recipe import code_usage
from models.vqvae import VQVAE
from trainkit.data.sets import drop_unreadable, unseen_images
from trainkit.errors import UserError
from trainkit.launch.options import was_typed
from trainkit.run.batches import eval_loader
from trainkit.run.links import link_to_model
from trainkit.run.results import finish_job
from trainkit.store.pictures import save_grid
from trainkit.store.weights import model_fingerprint
from trainkit.tasks.samples.scoring import feature_network
from trainkit.tasks.var.loading import load_vqvae, locate_tokenizer, parse_scales


@torch.no_grad()
def scale_by_scale(model: VQVAE, images: Tensor) -> Tensor:
    """For each image, its reconstruction from more and more scales, and then itself."""
    sums = model.quantize.partial_sums(model.encode(images).tokens)
    return torch.stack([*map(model.paint, sums), images], 1).flatten(0, 1)


@torch.no_grad()
def score_tokenizer(accelerator: Accelerator, options: Any, kind: type[VQVAE] = VQVAE) -> None:
    """The whole job, with that script's options. `--features` adds a Fréchet distance."""
    from trainkit.data.evaluation import start_evaluation  # pandas is slow to import
    from trainkit.data.loading import load_data

    outputs = ("results.json", "scales.png")
    saved, folder, options, request = start_evaluation(accelerator, options, options.data, outputs, locate_tokenizer)
    model = load_vqvae(str(saved), parse_scales(options.pn) if options.pn else None, kind=kind)
    link = link_to_model(accelerator, options, saved)
    config = model.config
    if options.image_size not in (None, config.image_size) and was_typed(options, "image_size"):
        raise UserError(f"with these scales the tokenizer reads {config.image_size} pixels: leave --image-size out")
    data = load_data(accelerator, request, config.image_size, training=False)
    fingerprints = {"model": model_fingerprint(model), "data": data.fingerprint}
    images = drop_unreadable(accelerator, options, unseen_images(data))
    results: dict[str, Any] = {"examples": len(images), "image_size": config.image_size}
    if options.features:
        if len(images) < 2:
            raise UserError("--features needs at least two images to score")
        settings = options.features, options.feature_size, options.inception_weights
        extractor, description = feature_network(*settings, accelerator.device)
        results |= description

    net, loader = accelerator.prepare(model, eval_loader(accelerator, images, options.batch_size, options.workers))
    rows = []
    counts = torch.zeros(config.vocab_size, dtype=torch.long)
    for batch in loader:
        reconstruction, quantised = net(batch.images)
        pair = to_pixels(reconstruction), batch.images
        row = [squared_errors(reconstruction, batch.images), ssim(*pair)]
        row += map(extractor.function, pair) if options.features else ()
        tokens, *row = (each.cpu() for each in accelerator.gather_for_metrics((quantised.tokens, *row)))
        counts += tokens.flatten().bincount(minlength=len(counts))
        rows.append(row)
    errors, similarities, *features = map(torch.cat, zip(*rows, strict=True))
    scores = {"psnr": psnr(errors), "ssim": similarities.double().mean().item(), "code_usage": code_usage(counts)}
    if features:
        scores["fd"] = frechet_distance(*map(gaussian_of, features))

    pictures = scale_by_scale(model, images.sample(8).to(accelerator.device))
    save_grid(pictures, folder / "scales.png", columns=len(config.patch_nums) + 1)
    finish_job(accelerator, options, folder, scores | results | images.bad.counts(), link=link, **fingerprints)
