"""What train_vqvae.py needs beside its loop: the frozen networks of its losses, and its metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import AutoModel, logging

from models.distances import frechet_distance, gaussian_of
from models.image_losses import FirstStage, PerceptualLoss
from models.pixels import psnr, squared_errors, to_pixels
from models.var_recipe import code_usage
from models.vqvae import VQVAE
from trainkit.data.sets import Batch
from trainkit.errors import UserError, blame

RESNET = "timm/resnet18.a1_in1k"
LEAST_RESNET_SIDE = 64  # it is convolutional, and takes any larger size


def _backbone(flag: str, name: str) -> Any:
    logging.set_verbosity_error()  # or it lists the classifier's weights as unused
    with blame(f"{flag} {name}"):
        return AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)


def load_perceptual_loss(name: str, size: int, side: int) -> PerceptualLoss:
    """For images of `side`, which the backbone sees at `size`."""
    backbone = _backbone("--perceptual", name)
    if backbone.main_input_name != "pixel_values":
        raise UserError(f"--perceptual {name} does not read images: try facebook/dinov2-small")
    loss = PerceptualLoss(backbone, size)
    with blame(f"--perceptual {name} at --perceptual-size {size}", ValueError, RuntimeError, AssertionError):
        loss.features(torch.zeros(1, 3, side, side))
    return loss


def load_first_stage(name: str, side: int) -> FirstStage:
    """`name` is a ResNet of timm's on the hub or in a folder, or untrained."""
    from timm.models import ResNet, create_model  # slow to import

    if name == "untrained":
        resnet = create_model("resnet18")
    else:
        resnet = getattr(_backbone("--projected", name), "timm_model", None)
    if not isinstance(resnet, ResNet):
        raise UserError(f"--projected {name} is not one of timm's ResNets: try {RESNET}")
    return FirstStage(resnet, max(LEAST_RESNET_SIDE, side))


@torch.no_grad()
def evaluate(
    accelerator: Accelerator, net: nn.Module, codes: int, batches: Iterable[Batch], **measures: Callable[..., Tensor]
) -> dict[str, float]:
    """PSNR is that of the whole dataset's squared error, on 8-bit pixels.

    `measures` may be `ssim`, and `features` of a reconstruction and its image, for a Fréchet distance.
    """
    columns: dict[str, list[Tensor]] = defaultdict(list)
    counts = torch.zeros(codes, dtype=torch.long)
    for batch in batches:
        reconstruction, quantised = net(batch.images)
        row = {name: measure(to_pixels(reconstruction), batch.images) for name, measure in measures.items()}
        row["errors"] = squared_errors(reconstruction, batch.images)
        tokens, row = accelerator.gather_for_metrics((quantised.tokens, row))
        counts += tokens.cpu().flatten().bincount(minlength=codes)
        for name, values in row.items():
            columns[name].append(values.cpu())
    whole = {name: torch.cat(parts) for name, parts in columns.items()}
    scores = {"psnr": psnr(whole["errors"]), "code_usage": code_usage(counts), "examples": len(whole["errors"])}
    if "ssim" in whole:
        scores["ssim"] = whole["ssim"].double().mean().item()
    if "features" in whole:
        scores["fd"] = frechet_distance(*map(gaussian_of, whole["features"].unbind(1)))
    return scores


@torch.no_grad()
def scale_by_scale(model: VQVAE, images: Tensor) -> Tensor:
    """For each image, its reconstruction from more and more scales, and then itself."""
    sums = model.quantize.partial_sums(model.encode(images).tokens)
    return torch.stack([*map(model.paint, sums), images], 1).flatten(0, 1)
