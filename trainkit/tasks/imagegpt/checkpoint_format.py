"""ImageGPT in transformers' checkpoint format, which a folder has only if transformers' network is the one saved."""

import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from torch import Tensor

from models.imagegpt import ImageGPT, ImageGPTConfig
from trainkit.errors import UserError, blame, say, say_once
from trainkit.store.files import FORMAT_VERSION, read_json, write_json
from trainkit.store.known_answer import (
    KNOWN_ANSWER,
    TOLERANCE,
    answer,
    difference,
    evaluating,
    example_inputs,
    save_known_answer,
    some_values,
    without_autocast,
    wrong_answer,
)
from trainkit.store.weights import (
    class_name,
    config_class,
    config_of,
    hub_file,
    is_hub_name,
    model_folder,
    optional_hub_file,
    read_tensors,
    rebuild,
    refuse_class,
    save_model,
)
from trainkit.tasks.imagegpt.checks import example_tokens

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
BIASES = (".c_attn.bias", ".c_proj.bias", ".c_fc.bias")
STOCK_FIELDS = {"image_size", "n_clusters", "mlp_pdrop", "bias", "objective", *SIZES, *DROPOUTS}  # of our config
MASKS = (".attn.bias", ".attn.masked_bias")  # constants that older versions of transformers saved with the weights
CLASSIFIER_HEAD = "score.weight"


def _their_name(name: str) -> tuple[str, bool]:
    """transformers' name for one of our parameters, and whether it is stored transposed."""
    parts = name.split(".")
    their_name = ".".join(LINEAR.get(part, part) for part in parts)
    if parts[0] != "lm_head":
        their_name = f"transformer.{their_name}"
    return their_name, len(parts) > 1 and parts[-2] in LINEAR


def _their_weights(model: ImageGPT) -> dict[str, Tensor]:
    weights = {}
    for name, value in model.state_dict().items():
        if name == "palette":
            continue
        their_name, transposed = _their_name(name)
        weights[their_name] = (value.t() if transposed else value).to("cpu", copy=True).contiguous()
        if transposed and not model.config.bias:
            weights[their_name.replace(".weight", ".bias")] = torch.zeros(len(value))
    return weights


def _their_settings(config: ImageGPTConfig) -> dict[str, Any]:
    settings = {theirs: getattr(config, ours) for ours, theirs in (SIZES | DROPOUTS).items()}
    return settings | {"vocab_size": config.n_clusters + 1, "n_positions": config.image_size**2, **FIXED}


def _is_stock(model: ImageGPT, weights: dict[str, Tensor]) -> bool:
    """Whether transformers' network uses all these weights, and gives the model's answer with them."""
    from transformers import ImageGPTConfig as TheirConfig  # slow to import
    from transformers import ImageGPTForCausalImageModeling

    config = model.config
    if class_name(model) != "ImageGPT" or config_of(model).keys() != STOCK_FIELDS:
        return False
    is_causal = config.objective == "causal"
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        theirs: Any = ImageGPTForCausalImageModeling(TheirConfig(**_their_settings(config), is_causal=is_causal))
    shapes = {name: value.shape for name, value in theirs.state_dict().items()}
    if shapes != {name: value.shape for name, value in weights.items()}:
        return False
    theirs.load_state_dict(weights, assign=True)

    inputs = example_inputs(model, example_tokens) or ()
    tokens = inputs[0]
    if is_causal:  # transformers leaves the start token to the caller
        tokens = F.pad(tokens[:, :-1], (1, 0), value=config.n_clusters)
    else:
        for block in theirs.transformer.h:
            block.attn.bias.fill_(True)  # each layer's own causal mask
    with evaluating(theirs), without_autocast(theirs):
        logits = theirs(tokens, use_cache=False).logits
    return difference([some_values(logits)], answer(model, inputs)) <= TOLERANCE


def save_imagegpt(model: ImageGPT, folder: Path) -> None:
    """The paper's network is saved as transformers saves it. An edited one is saved as any other model is."""
    weights = _their_weights(model)
    if not _is_stock(model, weights):
        save_model(model, folder, example_tokens)
        return

    config = model.config
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    settings = _their_settings(config)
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
    save_known_answer(model, folder, example_tokens)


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


def load_imagegpt(name: str | Path, kind: type[ImageGPT] = ImageGPT, **dropouts: Any) -> ImageGPT:
    """From a run, a transformers folder or a hub id. On the CPU, in eval mode, and with no dropout unless given.

    `kind` is the class to build. It must be the network that was saved.
    """
    repository = str(name) if is_hub_name(str(name), 2) else None
    if repository:
        for files in (["config.json"], WEIGHT_FILES):
            folder = hub_file(repository, *files).parent
        optional_hub_file(repository, KNOWN_ANSWER)
    else:
        folder = model_folder(name)
    settings = read_json(folder / "config.json")
    if "architecture" in settings and "n_clusters" in settings:  # an edited network
        no_dropout: dict[str, Any] = {key: 0.0 for key in settings if key.endswith("_pdrop")}
        return rebuild(folder, kind, config_class(kind, ImageGPTConfig), **no_dropout | dropouts)

    objective = _objective_of(name, settings)
    if repository:
        hub_file(repository, "preprocessor_config.json")
    if not (folder / "preprocessor_config.json").exists():
        raise UserError(f"{folder} has no preprocessor_config.json with the palette: save the image processor there")
    weights = _read_weights(folder, repository)
    with blame(f"cannot load {name}", KeyError, TypeError, ValueError, RuntimeError):
        side = math.isqrt(settings["n_positions"])
        colours = settings["vocab_size"] - 1  # the last token starts an image
        palette = torch.tensor(read_json(folder / "preprocessor_config.json")["clusters"])
        if palette.shape != (colours, 3):
            raise ValueError(f"its palette has the shape {tuple(palette.shape)}, and its model needs ({colours}, 3)")
        shape = {ours: settings[theirs] for ours, theirs in SIZES.items()}
        has_bias = any(value.any() for key, value in weights.items() if key.endswith(BIASES))
        config = config_class(kind, ImageGPTConfig)(
            image_size=side, n_clusters=colours, bias=has_bias, objective=objective, **shape, **dropouts
        )
        model = kind(config, palette)
    if "lm_head.weight" not in weights:
        say_once(f"note: {name} has no head that predicts pixels, as a classifier has none, so that starts afresh")
        weights["lm_head.weight"] = model.lm_head.weight

    fault = _fill(model, weights)
    if not fault and CLASSIFIER_HEAD not in weights:  # a classifier's answer is to a picture
        fault = wrong_answer(model, folder, list(weights.values()))
    if fault:
        refuse_class(folder, "ImageGPT", f"cannot load {name} into this {kind.__name__}: {fault}")
    return model.eval()


def _objective_of(name: str | Path, settings: dict[str, Any]) -> str:
    """That of a config in transformers' format, which must be of the paper's block."""
    is_bert = settings.get("model_type") == BERT["model_type"]
    if not is_bert and settings.get("model_type") != "imagegpt":
        raise UserError(f"{name} is not an ImageGPT: give a run of pretrain_imagegpt.py, or openai/imagegpt-small")
    for key, value in (FIXED | BERT if is_bert else FIXED).items():
        if settings.get(key, value) != value:
            raise UserError(f"{name} has {key} {settings[key]}, and the paper's model has {value}")
    return "bert" if is_bert else "causal"


def _fill(model: ImageGPT, weights: dict[str, Tensor]) -> str | None:
    """Load weights that have transformers' names. Returns what is amiss, unless each has its place."""
    unused = {key: value for key, value in weights.items() if not key.endswith((*MASKS, CLASSIFIER_HEAD))}
    state = model.state_dict()
    for ours, like in state.items():
        their_name, transposed = _their_name(ours)
        if their_name in unused:
            value = unused.pop(their_name)
            state[ours] = value.t() if transposed else value
        elif ours in dict(model.named_parameters()):  # this format has no buffers
            return f"it has no {their_name}"
        if state[ours].shape != like.shape:
            return f"its {their_name} has another shape"

    for key, value in unused.items():
        if not key.endswith(BIASES) or value.any():  # a model without biases is saved with zeros
            return f"this network has no place for its {key}"
    model.load_state_dict(state)
    return None


def model_to_use(name: str | None, smoke: bool, kind: type[ImageGPT] = ImageGPT) -> ImageGPT:
    """The model that `--model` names. `--smoke` alone gets a tiny untrained one."""
    if name:
        return load_imagegpt(name, kind)
    if not smoke:
        raise UserError("give --model: a run of pretrain_imagegpt.py, a transformers folder, or openai/imagegpt-small")
    say("note: --smoke without --model uses an untrained model")
    config = config_class(kind, ImageGPTConfig)(image_size=8, n_clusters=8, hidden_size=32, n_layers=2, n_heads=2)
    return kind(config).eval()
