"""A TimmClassifier in timm's own format, which a folder has only if timm's network gives the same logits."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainkit.store.files import read_json, write_json
from trainkit.store.known_answer import TOLERANCE, answer, difference, example_inputs
from trainkit.store.weights import OUR_KEY, save_model

PREFIX = "network."


def save_timm_classifier(model: Any, folder: Path) -> None:
    """`timm.create_model("local-dir:FOLDER", pretrained=True)` loads it, and so does `tk.load_model`."""
    save_model(model, folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name.removeprefix(PREFIX): value for name, value in stored.items()}
    config = model.config
    theirs = model.network.pretrained_cfg
    model_args = {"img_size": config.image_size} if theirs.get("fixed_input_size") else {}
    if not (all(name.startswith(PREFIX) for name in stored) and _is_stock(model, weights, model_args)):
        return

    preprocessing = {
        "input_size": [3, config.image_size, config.image_size],
        "mean": config.mean,
        "std": config.std,
        "interpolation": "lanczos",
        "crop_pct": 1.0,
        "crop_mode": "center",
    }
    of_network = {key: theirs[key] for key in ("fixed_input_size", "first_conv", "classifier") if key in theirs}
    settings = {
        "architecture": config.name,
        "num_classes": len(config.classes),
        "label_names": config.classes,
        "model_args": model_args,
        "pretrained_cfg": preprocessing | of_network | {"num_classes": len(config.classes)},
        OUR_KEY: read_json(folder / "config.json") | {"weights_prefix": PREFIX},
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", settings)


def _is_stock(model: Any, weights: dict[str, torch.Tensor], model_args: dict[str, Any]) -> bool:
    import timm  # slow to import

    config = model.config
    with torch.random.fork_rng([]):
        theirs = timm.create_model(config.name, num_classes=len(config.classes), **model_args)
    if {name: each.shape for name, each in theirs.state_dict().items()} != {
        name: each.shape for name, each in weights.items()
    }:
        return False
    theirs.load_state_dict(weights)
    inputs = example_inputs(model) or ()
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (config.mean, config.std))
    return difference(answer(theirs, [(inputs[0] / 255 - mean) / std]), answer(model, inputs)) <= TOLERANCE
