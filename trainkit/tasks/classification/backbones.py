"""Pretrained image models of transformers and timm: from the hub or a folder, and back into one."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor

from models.classifier import Classifier, Preprocessing
from trainkit.data.images import Centring
from trainkit.errors import UserError, blame, say
from trainkit.run.checkpoints import drafting
from trainkit.run.state import Run
from trainkit.store.files import publish, read_json
from trainkit.store.known_answer import KNOWN_ANSWER, save_known_answer, wrong_answer
from trainkit.store.weights import hub_file, is_hub_name, model_folder, optional_hub_file, read_tensors
from trainkit.tasks.classification.model_card import write_classifier_card
from trainkit.tasks.classification.preprocessing import measure, resized

BASE = "base_config"  # in a run folder: the model's settings and preprocessing, without weights
SIZE_FAULTS = (ValueError, RuntimeError, AssertionError)  # how networks refuse an image size


@dataclass
class Pretrained:
    """A model before its weights are read."""

    name: str
    config: Any
    processor: Any
    preprocessing: Preprocessing
    weights: str | None  # where they are; None leaves them random

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.config.id2label[index] for index in range(self.config.num_labels))

    def has_head_for(self, classes: Sequence[str], several: bool) -> bool:
        """Whether it was trained on these very classes, in any order."""
        has_several = self.config.problem_type == "multi_label_classification"
        return bool(self.weights) and sorted(self.classes) == sorted(classes) and has_several == several

    @property
    def framing(self) -> dict[str, Any]:
        """For `load_data` and `load_unlabelled`."""
        settings = self.preprocessing
        framing = dict(side=settings.square, resample=Resampling(settings.resample), stretch=settings.stretch)
        return framing | {"centring": Centring(settings.side, settings.to_even, *settings.padding)}


def open_pretrained(name: str, side: int | None = None) -> Pretrained:
    """From a hub id, a folder or a run. `side` replaces the size of its own preprocessing."""
    import transformers  # slow to import

    import_module("trainkit.tasks.imagegpt_classifier")  # which adds a kind of model to transformers'
    transformers.logging.set_verbosity_error()  # `_load` says what matters in its reports
    transformers.logging.disable_progress_bar()
    if is_hub_name(name, 2):
        hub_file(name, "config.json")
        where = str(model_folder(name)) if optional_hub_file(name, KNOWN_ANSWER) else name  # ours, which is checked
    else:
        where = str(model_folder(name))
        settings = read_json(Path(where, "config.json"))
        if "format_version" in settings and (own_class := settings.get("architecture")):
            raise UserError(
                f"{name} holds a {own_class} that is not one of transformers' networks, and this script loads only "
                "those. probe_imagegpt.py --model-class scores the features of an edited ImageGPT"
            )
    with blame(f"{name} is not a model that transformers can read", Exception):
        config = transformers.AutoConfig.from_pretrained(where, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise UserError(
            f"{name} is a {config.model_type} model, for which transformers has no image classifier: "
            "give one such as facebook/dinov2-small"
        )
    if config.model_type == "timm_wrapper" and config.model_args:
        config.model_args.pop("num_classes", None)  # timm saves it there too, and transformers would pass it twice
    with blame(f"cannot use the preprocessing of {name}", Exception):
        processor = transformers.AutoImageProcessor.from_pretrained(where, trust_remote_code=False)
        preprocessing = measure(processor)
        if side not in (None, preprocessing.side):
            if preprocessing.palette:
                raise ValueError(f"an ImageGPT reads only its own {preprocessing.side} pixels: leave the size out")
            processor = resized(processor, config, side)
            preprocessing = measure(processor)
    if is_hub_name(name, 2):
        config.hub_origin = name
    return Pretrained(name, config, processor, preprocessing, where)


def locate_pretrained(name: str) -> Path:
    """For `start_evaluation`."""
    return Path(name) if is_hub_name(name, 2) and not name.startswith("runs/") else model_folder(name)


def starting_model(name: str | None, side: int | None, smoke: bool) -> Pretrained:
    """The model that `--model` names. `--smoke` alone gets a tiny untrained ViT."""
    import transformers  # slow to import

    if name:
        source = open_pretrained(name, side)
        if not is_hub_name(name, 2):
            vars(source.config).pop("hub_origin", None)  # which names this model's own parent
        return source
    if not smoke:
        raise UserError("give --model: a hub id such as facebook/dinov2-small, a folder, or an ImageGPT's run")
    say("note: an untrained network replaces a pretrained one, so the metrics mean little")
    transformers.logging.disable_progress_bar()
    side = side or 8
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.ViTConfig(image_size=side, patch_size=max(1, side // 2), initializer_range=0.2, **sizes)
    processor = transformers.ViTImageProcessor(size={"height": side, "width": side})
    return Pretrained("an untrained ViT", config, processor, measure(processor), weights=None)


def own_base(run: Path) -> Pretrained:
    """What a run began with. Its checkpoint has the weights."""
    base = open_pretrained(str(run / BASE))
    base.weights = None
    return base


def build_classifier(source: Pretrained, classes: Sequence[str] | None = None, several: bool = False) -> Classifier:
    """With `classes` its head is for those, and is new unless it was. With `several`, an image may have several."""
    if source.weights and Path(source.weights, KNOWN_ANSWER).exists():
        _check_saved_classifier(source.weights)
    config = source.config
    order = (
        [source.classes.index(name) for name in classes] if classes and source.has_head_for(classes, several) else []
    )
    if classes:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
        config.problem_type = "multi_label_classification" if several else "single_label_classification"
        vars(config).pop("label_names", None)  # timm's copy of the old ones
        vars(config).pop("trained_on", None)  # which no longer holds
    with blame(f"cannot load {source.name}", Exception):
        network, absent = _load(source)
    side = source.preprocessing.side
    model = None
    with suppress(*SIZE_FAULTS):
        model = Classifier(network, source.preprocessing)
    if model is None:
        with blame(f"{source.name} cannot classify images of {side} pixels", TypeError, *SIZE_FAULTS):
            model = Classifier(_rebuilt_for(network, side), source.preprocessing)

    new = tuple(f"{name.removeprefix('network.')}." for name in model.head_names) if classes else ()
    if absent := sorted(name for name in absent if not name.startswith(new)):
        # A classifier may add a norm before its head, which starts as no change.
        state = network.state_dict()
        if not classes or any(
            name not in state or state[name].ndim > 1 or "norm" not in name.lower() for name in absent
        ):
            raise UserError(f"{source.name} lacks {len(absent)} weights, such as {absent[0]}: give a whole model")
    for parameter in model.head_parameters() if order else ():
        parameter.data = parameter.data[order]
    return model


def _check_saved_classifier(folder: str) -> None:
    """Stop unless transformers' network is the one that saved a fine-tuned model. It is loaded just as it was saved."""
    saved = open_pretrained(folder)
    if "ForImageClassification" not in "".join(saved.config.architectures or ()):
        return  # a pretrained ImageGPT, which has this format only if it is transformers' network
    with torch.random.fork_rng([]), blame(f"cannot load {folder}", Exception):
        network, _ = _load(saved)
        model = Classifier(network, saved.preprocessing)
    stored = read_tensors(Path(folder, "model.safetensors"))
    if fault := wrong_answer(model, Path(folder), list(stored.values())):
        raise UserError(
            f"cannot load {folder} into transformers' {type(network).__name__}: {fault}.\nIt was trained with an "
            "edited network. Build that, and load model.safetensors into it."
        )


def _load(source: Pretrained) -> tuple[Any, list[str]]:
    """The network, and the names of the weights that the source did not supply."""
    import transformers  # slow to import

    kind = transformers.AutoModelForImageClassification
    if source.weights is None:
        return kind.from_config(source.config, dtype=torch.float32), []
    settings = dict(dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True)
    network, report = kind.from_pretrained(source.weights, config=source.config, trust_remote_code=False, **settings)
    absent = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    return network, [name for name in absent if not name.endswith("num_batches_tracked")]


def _rebuilt_for(network: Any, side: int) -> Any:
    """A network that is tied to one image size, as a ViT is, with its position embeddings laid over another."""
    config = network.config
    if config.model_type == "timm_wrapper":
        config.model_args = {**(config.model_args or {}), "img_size": side}
    else:
        getattr(config, "vision_config", config).image_size = side
    rebuilt = type(network)(config)
    state = network.state_dict()
    for name, wanted in rebuilt.state_dict().items():
        if state[name].shape != wanted.shape:
            if "pos" not in name or "relative" in name:
                raise ValueError(f"its {name} is made for its own size: leave the size out")
            state[name] = _resample_positions(state[name], wanted.shape)
    rebuilt.load_state_dict(state)
    return rebuilt


def _resample_positions(embeddings: Tensor, shape: torch.Size) -> Tensor:
    """The tokens are a square grid, after a few such as the class token."""
    from timm.layers import resample_abs_pos_embed  # slow to import

    count, width = embeddings.shape[-2:]
    extra = count - math.isqrt(count) ** 2
    grid = math.isqrt(shape[-2] - extra)
    return resample_abs_pos_embed(embeddings.view(1, count, width), [grid, grid], num_prefix_tokens=extra).view(shape)


def keep_base(run: Run, source: Pretrained) -> None:
    """Keep in the run folder all that a resume needs, and have its models saved as transformers saves them."""
    config: Any = run.model.get_submodule("network").config

    def save(model: Any, folder: Path) -> None:
        model.network.save_pretrained(folder)
        source.processor.save_pretrained(folder)
        write_classifier_card(run, model, folder)
        save_known_answer(model, folder)

    run.save_model = save
    if run.accelerator.is_main_process and not (run.folder / BASE).exists():
        with drafting(run, BASE) as draft:
            config.save_pretrained(draft)
            source.processor.save_pretrained(draft)
            publish(draft, run.folder / BASE)
