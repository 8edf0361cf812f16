"""Pipelines that give each image its likeliest classes."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from models.meta import MetaConfig
from models.resnet import ResNet
from models.speedrun import SpeedNet
from models.timm_classifier import TimmClassifier
from trainkit.data.images import as_item
from trainkit.errors import UserError
from trainkit.pipelines.common import Pictures, Source, as_list, in_batches, like
from trainkit.run.records import read_record
from trainkit.store.weights import config_class, load_model, read_config, rebuild
from trainkit.tasks.classification import build_classifier, gives_several, open_pretrained
from trainkit.tasks.meta import examples_in, few_shot_logits, learner_class, learner_framing, teach


def _best(chances: Tensor, classes: Sequence[str], top_k: int) -> list[list[dict[str, Any]]]:
    scores, labels = chances.topk(min(top_k, len(classes)))
    return [
        [{"label": classes[label], "score": score} for label, score in zip(*row, strict=True)]
        for row in zip(labels.tolist(), scores.tolist(), strict=True)
    ]


class ClassifierPipeline:
    """A model of train_cifar.py."""

    def __init__(self, source: Source) -> None:
        kinds = [source.model_class] if source.model_class else [ResNet, SpeedNet, TimmClassifier]
        self.model: Any = load_model(source.folder, *kinds).to(source.device)
        self.classes = self.model.config.classes
        self.framing = source.framing(self.model.config.image_size)
        self.device = source.device

    def __call__(self, images: Pictures, top_k: int = 5) -> Any:
        """For each image, its `top_k` classes as {"label": ..., "score": ...}, the likeliest first."""
        logits = in_batches(self.model, images, self.framing, self.device)
        return like(images, _best(logits.softmax(1), self.classes, top_k))

    def features(self, images: Pictures) -> Tensor:
        """(images, width): what the last layer reads."""
        head = self.model.get_submodule(getattr(self.model, "head_names", ["fc."])[0].rstrip("."))

        def input_of_head(pixels: Tensor) -> Tensor:
            inputs: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
                self.model(pixels)
            return inputs[0].flatten(1)

        return like(images, in_batches(input_of_head, images, self.framing, self.device))


class FineTunedPipeline:
    """A model of finetune_classifier.py, or any image classifier of transformers or timm."""

    def __init__(self, source: Source) -> None:
        if source.model_class:
            raise UserError(f"{source.folder} is one of transformers' networks, so it takes no model_class")
        pretrained = open_pretrained(str(source.folder))
        self.model = build_classifier(pretrained).to(source.device)
        self.classes = pretrained.classes
        self.framing = source.framing(**pretrained.framing)
        self.device = source.device

    def __call__(self, images: Pictures, top_k: int = 5) -> Any:
        """As ClassifierPipeline's. If an image may have several labels, each score is that label's own probability."""
        logits = in_batches(self.model, images, self.framing, self.device)
        chances = logits.sigmoid() if gives_several(self.model) else logits.softmax(1)
        return like(images, _best(chances, self.classes, top_k))

    def features(self, images: Pictures) -> Tensor:
        """(images, width): what the last layer reads."""
        return like(images, in_batches(self.model.features, images, self.framing, self.device))


class FewShotPipeline:
    """A learner of train_meta.py."""

    def __init__(self, source: Source) -> None:
        kind = learner_class(read_config(source.folder), source.model_class)
        self.model: Any = rebuild(source.folder, kind, config_class(kind, MetaConfig)).to(source.device)
        self.record = read_record(source.folder)
        self.device = source.device

    def __call__(self, images: Pictures, support: str | os.PathLike | Mapping[str, Pictures], top_k: int = 5) -> Any:
        """As ClassifierPipeline's. `support` is a folder with a folder for each class, or each class's images."""
        framing = learner_framing(self.model.config, self.record)
        if isinstance(support, Mapping):
            examples = {name: [as_item(each, framing.white) for each in as_list(own)] for name, own in support.items()}
        elif isinstance(support, str | os.PathLike):
            examples = examples_in(os.fspath(support))
        else:
            raise UserError("support should be a folder of class folders, or a dict from each class to its images")
        taught = teach(self.model, self.model.config, examples, framing)
        logits = in_batches(partial(few_shot_logits, taught), images, framing, self.device)
        return like(images, _best(logits.softmax(1), taught.classes, top_k))
