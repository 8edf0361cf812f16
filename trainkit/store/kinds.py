"""What kind of model a folder holds. An edited class has another name, so this goes by the keys of its config."""

from pathlib import Path
from typing import Literal

from trainkit.store.weights import read_config

Kind = Literal["classifier", "fine-tuned", "imagegpt", "var", "vqvae", "learner", "photo", "scene", "unknown"]
TELLING_KEYS: dict[Kind, set[str]] = {
    "imagegpt": {"n_clusters", "objective"},
    "var": {"patch_nums", "embed_dim"},
    "vqvae": {"patch_nums", "ch_mult"},
    "learner": {"train_shots", "input_type"},
    "photo": {"fill", "n_coarse"},
    "classifier": {"classes", "image_size"},
}


def kind_of(folder: Path) -> Kind:
    settings = read_config(folder) if (folder / "config.json").exists() else {}
    is_imagegpt = str(settings.get("model_type")).startswith("imagegpt")
    if is_imagegpt and "ForImageClassification" not in "".join(settings.get("architectures") or ()):
        return "imagegpt"
    if "model_type" in settings or "pretrained_cfg" in settings:  # transformers' format, or timm's
        return "fine-tuned"
    if settings.keys() & {"density_channels", "plane_axes"}:
        return "scene"
    return next((kind for kind, keys in TELLING_KEYS.items() if keys <= settings.keys()), "unknown")
