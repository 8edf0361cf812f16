"""The test loss of a model that only counts which colour follows which, under the palette of an ImageGPT run.

python -m benchmarks.count_model --model runs/NAME --data cifar10
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL.Image import Resampling
from torch import Tensor

import trainkit as tk
from trainkit.tasks.imagegpt.checkpoint_format import model_to_use


@dataclass
class Options(tk.DataOptions):
    model: str | None = tk.option(None, "the run whose palette and image size to use")


def main() -> None:
    options = tk.parse_options(Options, dict(data="digits"))
    model = model_to_use(options.model, options.smoke)
    data = tk.load_splits(Accelerator(cpu=True), options, model.config.image_size, resample=Resampling.BILINEAR)
    colours = model.config.n_clusters

    def pairs(images: tk.ImageSet) -> Tensor:
        """How often each colour, or the start of an image, is followed by each colour."""
        counts = torch.zeros((colours + 1) * colours, dtype=torch.float64)
        for indices in torch.arange(len(images)).split(1024):
            tokens = model.tokenise(images.take(indices, torch.zeros(len(indices), 2)).images)
            before = F.pad(tokens[:, :-1], (1, 0), value=colours)
            counts += (before * colours + tokens).flatten().bincount(minlength=len(counts))
        return counts.view(-1, colours)

    train, test = pairs(data.train) + 1, pairs(data.val)  # the 1 leaves no pair impossible
    print(f"{-(test * (train / train.sum(1, keepdim=True)).log()).sum() / test.sum():.4f} nats per token")


if __name__ == "__main__":
    main()
