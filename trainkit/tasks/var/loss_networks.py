"""Loading the frozen networks of the tokenizer's losses."""

from typing import Any

import torch

from models.image_losses import FirstStage, PerceptualLoss, Stages
from trainkit.errors import UserError, blame

RESNET = "timm/resnet18.a1_in1k"
LEAST_RESNET_SIDE = 64  # it is convolutional, and takes any larger size


def _backbone(flag: str, name: str) -> Any:
    import transformers  # slow to import

    transformers.logging.set_verbosity_error()  # or it lists the classifier's weights as unused
    with blame(f"{flag} {name}"):
        return transformers.AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)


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
    return FirstStage(_resnet("--projected", name), max(LEAST_RESNET_SIDE, side))


def load_stages(name: str, side: int) -> Stages:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # an untrained one must be the same in a resumed run
        return Stages(_resnet("--resnet", name), max(LEAST_RESNET_SIDE, side))


def _resnet(flag: str, name: str) -> Any:
    """`name` is a ResNet of timm's on the hub or in a folder, or untrained."""
    from timm.models import ResNet, create_model  # slow to import

    if name == "untrained":
        resnet = create_model("resnet18")
    else:
        resnet = getattr(_backbone(flag, name), "timm_model", None)
    if not isinstance(resnet, ResNet):
        raise UserError(f"{flag} {name} is not one of timm's ResNets: try {RESNET}")
    return resnet
