"""Tiny pretrained models of each kind, built from configs."""

import transformers as hf

from models.imagegpt import ImageGPT, ImageGPTConfig
from trainkit.tasks.imagegpt.checkpoint_format import save_imagegpt

TINY = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2)
CROPPED = dict(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
SQUARE = {"height": 32, "width": 32}


def timm_model(architecture, **arguments):
    settings = dict(input_size=[3, 32, 32], crop_pct=0.8, interpolation="bicubic", mean=[0.4] * 3, std=[0.3] * 3)
    config = hf.TimmWrapperConfig(architecture=architecture, pretrained_cfg=settings, model_args=arguments or None)
    return hf.TimmWrapperForImageClassification(config), None


# A backbone without a head and with an unused token, a fixed size, batch norm, BGR, two heads, and timm's kinds.
MODELS = {
    "dinov2": lambda: (
        hf.Dinov2Model(hf.Dinov2Config(image_size=32, patch_size=8, **TINY)),
        hf.BitImageProcessor(**CROPPED),
    ),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **TINY)),
        hf.ViTImageProcessor(size=SQUARE),
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])),
        hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
    ),
    "bgr": lambda: (
        hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **TINY)),
        hf.MobileViTImageProcessor(**CROPPED),
    ),
    "distilled": lambda: (
        hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(image_size=32, patch_size=8, **TINY)),
        hf.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size=SQUARE),
    ),
    "timm-resnet": lambda: timm_model("test_resnet"),
    "timm-vit": lambda: timm_model("test_vit", img_size=32, depth=1),
}


def saved(kind, folder):
    if kind == "imagegpt":
        save_imagegpt(ImageGPT(ImageGPTConfig(8, 8, 32, 1, 2)), folder)
        return folder
    network, processor = MODELS[kind]()
    network.save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return folder
