"""One call that loads any of our models, with its preprocessing and sampling settings. See docs/using-a-model.md."""

import io
import os
import re
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars
from torch import nn

from trainkit.errors import UserError
from trainkit.launch.classes import load_class
from trainkit.pipelines.common import Source
from trainkit.store.kinds import kind_of
from trainkit.store.weights import is_hub_name, model_folder, read_config

__all__ = ["model_folder", "pipeline"]

# The module of this package and the class for each kind of model. Only the one that is needed is imported.
PIPELINES = {
    "classifier": ("classifiers", "ClassifierPipeline"),
    "fine-tuned": ("classifiers", "FineTunedPipeline"),
    "learner": ("classifiers", "FewShotPipeline"),
    "imagegpt": ("generators", "ImageGPTPipeline"),
    "var": ("generators", "VARPipeline"),
    "vqvae": ("generators", "VQVAEPipeline"),
    "photo": ("meshes", "PhotoPipeline"),
    "scene": ("meshes", "ScenePipeline"),
}
ModelClass = type[nn.Module] | str | None


def pipeline(
    model: str | os.PathLike,
    *,
    device: str | torch.device | None = None,
    model_class: ModelClass = None,
    tokenizer_class: ModelClass = None,
) -> Any:
    """Return a callable that uses a saved model. Its `model` is the plain module, in eval mode.

    Args:
        model: a run, a model folder or a hub id.
        device: by default a GPU if there is one.
        model_class: the class of an edited model, or "FILE.py:Name". Without it, such a model is refused.
        tokenizer_class: the same for a VAR's tokenizer.
    """
    name = os.fspath(model)
    with redirect_stdout(io.StringIO()), disable_progress_bars(), torch.random.fork_rng([]):
        folder = model_folder(name)
        kind = kind_of(folder)
        if kind == "unknown":
            raise UserError(
                f"{name} holds a {read_config(folder).get('architecture')} of your own, for which there is no "
                "pipeline: build it, and fill it with tk.load_weights"
            )
        if tokenizer_class and kind != "var":
            raise UserError(f"{name} is no VAR, so it takes no tokenizer_class")
        has_weights = any(folder.glob("*.safetensors")) or not is_hub_name(name, 2)  # others' may be in a .bin
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        classes = (load_class(each) if isinstance(each, str) else each for each in (model_class, tokenizer_class))
        source = Source(folder if has_weights else Path(name), torch.device(device), *classes)
        module, class_name = PIPELINES[kind]
        try:
            return getattr(import_module(f"trainkit.pipelines.{module}"), class_name)(source)
        except UserError as error:
            raise UserError(_with_keywords(str(error))) from None


def _with_keywords(message: str) -> str:
    """The scripts' flags that name a class are keyword arguments here."""
    return re.sub(r"--(model|tokenizer)-class '?([^'\n]+)'?", r'\1_class="\2"', message)
