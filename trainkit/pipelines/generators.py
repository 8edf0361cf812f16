"""Pipelines that give images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from models.imagegpt import ImageGPT
from models.var import VAR
from models.var_sampling import Sampling
from models.vqvae import VQVAE
from trainkit.data.images import as_item
from trainkit.errors import UserError, blame
from trainkit.pipelines.common import BATCH, SEED, Picture, Pictures, Source, as_images, check_count, in_batches, like
from trainkit.tasks import imagegpt, var

Classes = Sequence[str | int] | str | int


class VQVAEPipeline:
    """A tokenizer of train_vqvae.py."""

    def __init__(self, source: Source) -> None:
        self.model = var.load_vqvae(str(source.folder), kind=source.model_class or VQVAE).to(source.device)
        self.framing = source.framing(self.model.config.image_size)
        self.device = source.device

    def __call__(self, images: Pictures) -> Any:
        """Each image's reconstruction, at the model's size."""

        def reconstruct(pixels: Tensor) -> Tensor:
            return self.model.paint(self.model.encode(pixels).f_hat)

        return like(images, as_images(in_batches(reconstruct, images, self.framing, self.device)))

    def tokens(self, images: Pictures) -> Tensor:
        """(images, the tokens of all scales)."""
        return like(images, in_batches(lambda x: self.model.encode(x).tokens, images, self.framing, self.device))


class VARPipeline:
    """A model of train_var.py or of tune_decoder.py. Keyword arguments replace its `sampling`: cfg, top_k, top_p."""

    def __init__(self, source: Source) -> None:
        kinds = source.model_class or VAR, source.tokenizer_class or VQVAE
        model, tokenizer = var.var_and_tokenizer(str(source.folder), None, False, *kinds)
        self.model = model.to(source.device)
        self.tokenizer = tokenizer.to(source.device)
        var.check_sampling(model, tokenizer.quantize)
        stored = var.stored_sampling(str(source.folder))
        self.sampling = Sampling(**stored | {"cfg": stored.get("cfg", [Sampling.cfg])[0]})
        self.classes = model.config.classes or tuple(map(str, range(model.config.num_classes)))
        self.framing = source.framing(tokenizer.config.image_size)
        self.device = source.device

    def __call__(self, count: int = 1, classes: Classes = (), seed: int = SEED, **sampling: Any) -> list[Image.Image]:
        """Image i has the i-th of `classes`, which repeat. They are names or numbers, and by default all."""
        check_count(count)
        return self._generate(self._labels(classes, count), seed, sampling)

    def inpaint(
        self,
        images: Pictures,
        box: Sequence[float] = (),
        mask: Picture | None = None,
        classes: Classes = "none",
        seed: int = SEED,
        **sampling: Any,
    ) -> Any:
        """Repaint the `box` of left, top, right and bottom from 0 to 1, or else where the `mask` is white."""
        is_a_box = len(box) == 4 and all(0 <= edge <= 1 for edge in box)
        if not (is_a_box if mask is None else not box):
            raise UserError("give either a box of left, top, right and bottom from 0 to 1, or a mask")
        kept = var.tokens_to_keep(self.tokenizer, box, None if mask is None else as_item(mask))
        tokens = in_batches(lambda pixels: self.tokenizer.encode(pixels).tokens, images, self.framing, self.device)
        given = tokens.where(kept, -1).to(self.device)
        return like(images, self._generate(self._labels(classes, len(given)), seed, sampling, given))

    def _labels(self, classes: Classes, count: int) -> Tensor:
        cycle = var.parse_labels([classes] if isinstance(classes, str | int) else classes, self.classes)
        return torch.tensor(cycle)[torch.arange(count) % len(cycle)].to(self.device)

    def _generate(self, labels: Tensor, seed: int, changes: dict, given: Tensor | None = None) -> list[Image.Image]:
        with blame("the sampling settings", TypeError):
            settings = replace(self.sampling, **changes)
        images = []
        for indices in torch.arange(len(labels)).split(var.BATCH):
            own = None if given is None else given[indices]
            images += as_images(var.generate(self.model, self.tokenizer, labels[indices], indices, seed, settings, own))
        return images


class ImageGPTPipeline:
    """A model of pretrain_imagegpt.py, or one of transformers' ImageGPTs."""

    def __init__(self, source: Source) -> None:
        self.model = imagegpt.load_imagegpt(source.folder, source.model_class or ImageGPT).to(source.device)
        if self.model.config.objective == "causal":
            imagegpt.check_sampling(self.model)
        self.framing = source.framing(self.model.config.image_size, resample=Image.Resampling.BILINEAR)
        self.device = source.device

    def __call__(self, count: int = 1, seed: int = SEED, temperature: float = 1.0, top_k: int = 0) -> list[Image.Image]:
        """A `temperature` below 1 favours likely colours, and a `top_k` above 0 keeps that many."""
        check_count(count)
        return self._generate(torch.zeros(count, 0, dtype=torch.long), seed, temperature, top_k)

    def complete(
        self, images: Pictures, keep: float = 0.5, seed: int = SEED, temperature: float = 1.0, top_k: int = 0
    ) -> Any:
        """Each image, generated anew below the share `keep` of its rows."""
        side = self.model.config.image_size
        tokens = in_batches(self.model.tokenise, images, self.framing, self.device)
        prefixes = tokens[:, : side * imagegpt.rows_to_show(keep, side)]
        return like(images, self._generate(prefixes, seed, temperature, top_k))

    def features(self, images: Pictures) -> Tensor:
        """(images, layers + 1, width), as probe_imagegpt.py reads them."""
        model = self.model
        return like(images, in_batches(lambda x: model.features(model.tokenise(x)), images, self.framing, self.device))

    def _generate(self, prefixes: Tensor, seed: int, temperature: float, top_k: int) -> list[Image.Image]:
        imagegpt.check_can_sample(self.model, "this model")
        if not temperature > 0:
            raise UserError(f"temperature should be above 0, and is {temperature}")
        images = []
        for indices in torch.arange(len(prefixes)).split(BATCH):
            own = prefixes[indices].to(self.device)
            images += as_images(imagegpt.generate(self.model, own, indices, seed, temperature, top_k))
        return images
