"""ImageGPT in transformers' checkpoint format."""

import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from models.imagegpt import ImageGPT, ImageGPTConfig
from trainkit.errors import UserError, blame, say, say_once
from trainkit.store.files import FORMAT_VERSION, read_json, write_json
from trainkit.store.weights import hub_file, is_hub_name, model_folder, read_tensors

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Our linear layers, and transformers' names for them. It stores their weights as (in, out).
LINEAR = {"qkv": "attn.c_attn", "merge": "attn.c_proj", "widen": "mlp.c_fc", "narrow": "mlp.c_proj"}
SIZES = {"hidden_size": "n_embd", "n_layers": "n_layer", "n_heads": "n_head"}
DROPOUTS = {"embed_pdrop": "embd_pdrop", "attn_pdrop": "attn_pdrop", "resid_pdrop": "resid_pdrop"}
# The paper's block. These are transformers' defaults too, and a model that departs from them is refused.
FIXED = {
    "model_type": "imagegpt",
    "activation_function": "quick_gelu",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": False,
}
# What differs with the BERT objective. transformers' causal classes would only warn of another model_type, but they
# do not know this activation, and so refuse the model.
BERT = {
    "model_type": "imagegpt_bert",
    "activation_function": "quick_gelu, in a model that is not causal: import trainkit.tasks.imagegpt_classifier",
}


def _their_name(name: str) -> tuple[str, bool]:
    """transformers' name for one of our parameters, and whether it is stored transposed."""
    parts = name.split(".")
    their_name = ".".join(LINEAR.get(part, part) for part in parts)
    return their_name if parts[0] == "lm_head" else f"transformer.{their_name}", parts[-2] in LINEAR


def save_imagegpt(model: ImageGPT, folder: Path) -> None:
    """Write a folder that transformers' `ImageGPTForCausalImageModeling` loads, if the model is causal."""
    config = model.config
    weights = {}
    for name, value in model.named_parameters():
        their_name, transposed = _their_name(name)
        weights[their_name] = (value.t() if transposed else value).detach().cpu().contiguous()
        if transposed and not config.bias:
            weights[their_name.replace(".weight", ".bias")] = torch.zeros(len(value))
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    settings = {theirs: getattr(config, ours) for ours, theirs in (SIZES | DROPOUTS).items()}
    settings |= {"vocab_size": config.n_clusters + 1, "n_positions": config.image_size**2, **FIXED}
    settings |= {"architectures": ["ImageGPTForCausalImageModeling"], "format_version": FORMAT_VERSION}
    if config.objective == "bert":
        settings |= BERT | {"architectures": None}
    write_json(folder / "config.json", settings)
    processor = {
        "image_processor_type": "ImageGPTImageProcessor",
        "size": {"height": config.image_size, "width": config.image_size},
        "clusters": model.palette.tolist(),
    }
    write_json(folder / "preprocessor_config.json", processor)


def _read_weights(folder: Path, repository: str | None) -> dict[str, Tensor]:
    """From one file or its shards, under the names that the whole model has."""
    paths = [folder / file for file in WEIGHT_FILES]
    files = [next(filter(Path.exists, paths), paths[0])]
    if files[0].suffix == ".json":
        with blame(f"{files[0]} does not list shards", KeyError, AttributeError, TypeError):
            shards = sorted({Path(shard).name for shard in read_json(files[0])["weight_map"].values()})
        files = [hub_file(repository, shard) if repository else folder / shard for shard in shards]
    weights = {key: value for file in files for key, value in read_tensors(file).items()}
    return weights if "transformer.wte.weight" in weights else {f"transformer.{key}": weights[key] for key in weights}


def load_imagegpt(name: str | Path, **dropouts: Any) -> ImageGPT:
    """From a run, a transformers folder or a hub id. On the CPU, in eval mode, and with no dropout unless given."""
    if is_hub_name(str(name), 2):
        for files in (["config.json"], ["preprocessor_config.json"], WEIGHT_FILES):
            folder = hub_file(str(name), *files).parent
    else:
        folder = model_folder(name)
    settings = read_json(folder / "config.json")
    objective = "bert" if settings.get("model_type") == BERT["model_type"] else "causal"
    if objective == "causal" and settings.get("model_type") != "imagegpt":
        raise UserError(f"{name} is not an ImageGPT: give a run of pretrain_imagegpt.py, or openai/imagegpt-small")
    for key, value in (FIXED | BERT if objective == "bert" else FIXED).items():
        if settings.get(key, value) != value:
            raise UserError(f"{name} has {key} {settings[key]}, and the paper's model has {value}")
    if not (folder / "preprocessor_config.json").exists():
        raise UserError(f"{folder} has no preprocessor_config.json with the palette: save the image processor there")
    weights = _read_weights(folder, repository=str(name) if is_hub_name(str(name), 2) else None)

    with blame(f"cannot load {name}", KeyError, TypeError, ValueError, RuntimeError):
        side = math.isqrt(settings["n_positions"])
        colours = settings["vocab_size"] - 1  # the last token starts an image
        palette = torch.tensor(read_json(folder / "preprocessor_config.json")["clusters"])
        if palette.shape != (colours, 3):
            raise ValueError(f"its palette has the shape {tuple(palette.shape)}, and its model needs ({colours}, 3)")
        biases = [value for key, value in weights.items() if key.endswith((".c_attn.bias", ".c_proj.bias", "fc.bias"))]
        shape: dict[str, Any] = {ours: settings[theirs] for ours, theirs in SIZES.items()}
        has_bias = any(bias.any() for bias in biases)
        config = ImageGPTConfig(side, colours, **shape, **dropouts, bias=has_bias, objective=objective)
        model = ImageGPT(config, palette)
        state = {"palette": palette}
        if "lm_head.weight" not in weights:
            say_once(f"note: {name} has no head that predicts pixels, as a classifier has none, so that starts afresh")
            weights["lm_head.weight"] = model.lm_head.weight
        for ours, _ in model.named_parameters():
            their_name, transposed = _their_name(ours)
            state[ours] = weights[their_name].t() if transposed else weights[their_name]
        model.load_state_dict(state)
    return model.eval()


def model_to_use(name: str | None, smoke: bool) -> ImageGPT:
    """The model that `--model` names. `--smoke` alone gets a tiny untrained one."""
    if name:
        return load_imagegpt(name)
    if not smoke:
        raise UserError("give --model: a run of pretrain_imagegpt.py, a transformers folder, or openai/imagegpt-small")
    say("note: --smoke without --model uses an untrained model")
    return ImageGPT(ImageGPTConfig(image_size=8, n_clusters=8, hidden_size=32, n_layers=2, n_heads=2)).eval()
