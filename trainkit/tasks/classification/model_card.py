"""The README.md of a fine-tuned classifier, which the hub shows as its page."""

import re
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from models.classifier import Classifier
from trainkit.data.images import FULL_RANGE
from trainkit.run.state import Run
from trainkit.tasks.imagegpt.checkpoint_format import BERT

FIGURES = {
    "accuracy": "Accuracy",
    "top5_accuracy": "Top-5 accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "mean_average_precision": "Mean average precision",
}
NOT_CAUSAL = "\nimport trainkit.tasks.imagegpt_classifier  # of accelerate-vision, for an ImageGPT that is not causal\n"
PAGE = """---
{header}
---

# An image classifier for {data}

It is {base}, fine-tuned with accelerate-vision for {steps:,} steps. It reads images of {side} pixels.
The base model's licence, and that of the data, apply to it.

```python
import numpy as np
from PIL import Image, ImageOps
from transformers import pipeline
{imports}

def read(path):
    \"\"\"As in training: 16 bits are scaled to 8, and anything transparent is laid over white.\"\"\"
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / ({white} / 255)).round().clip(0, 255).astype("uint8"))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


classify = pipeline("image-classification", "PATH_OR_ID_OF_THIS_MODEL")
print(classify(read("photo.jpg")))
```

## Metrics

On {examples:,} images of {data} that it was not trained on.{remarks}

| Metric | Value | 95% interval |
|---|--:|--:|
{figures}

## Classes

{classes}
"""


def write_card(run: Run, model: Classifier, folder: Path) -> None:
    """With the run's latest scores. Local paths are left out, as the page may be published."""
    config = model.network.config
    scores = run.progress.scores
    data = _printable(Path(vars(run.options)["data"]).expanduser().resolve().name)
    origin = getattr(config, "hub_origin", None)
    shown = {name: title for name, title in FIGURES.items() if name in scores}
    results = [
        EvalResult("image-classification", "imagefolder", data, name, scores[name], metric_name=title)
        for name, title in shown.items()
    ]
    header = ModelCardData(
        model_name=f"{data}-classifier",
        library_name="transformers",
        pipeline_tag="image-classification",
        base_model=origin,
        eval_results=results,
    )
    remarks = ""
    if "copies" in scores:
        remarks += f" Another {scores['copies']:,} are left out, as they or their copies or groups were trained on."
    if "mean_average_precision" in scores:
        remarks += " An image counts as correct only if all its labels are."
    page = PAGE.format(
        header=header.to_yaml(),
        data=_as_text(data),
        base=_as_text(origin) if origin else f"a local {config.model_type} model",
        steps=run.progress.step,
        side=model.preprocessing.side,
        examples=scores["examples"],
        white=run.record.white_level or FULL_RANGE,
        remarks=remarks,
        imports=NOT_CAUSAL if config.model_type == BERT["model_type"] else "",
        figures="\n".join(
            f"| {title} | {scores[name]:.1%} | {_bounds(scores, name)} |" for name, title in shown.items()
        ),
        classes="\n".join(f"- {_as_text(name)}" for name in config.id2label.values()),
    )
    (folder / "README.md").write_text(page, encoding="utf-8")


def _bounds(scores: dict, name: str) -> str:
    return " to ".join(f"{bound:.1%}" for bound in scores.get(f"{name}_interval", ()))


def _printable(text: str) -> str:
    return " ".join(text.encode(errors="backslashreplace").decode().split())


def _as_text(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*_{}\[\]()<>#+!|~&$:]|^[-=]|(?<=\d)\.(?= |$)", r"\\\g<0>", _printable(text))
