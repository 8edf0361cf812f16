"""The README.md of a model folder, which the hub shows as its page. It holds no local path."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, ModelCardData
from torch import nn

from trainkit.launch.environment import script_name
from trainkit.launch.options import DATASET_NAMES, flag, training_options
from trainkit.run.state import Run
from trainkit.store.files import as_line, read_json
from trainkit.store.kinds import Kind, kind_of
from trainkit.store.weights import OUR_KEY, class_name, is_hub_name, read_config

CARD = "README.md"
MODEL = "PATH_OR_ID_OF_THIS_MODEL"
PRIVATE = ("data", "where", "label_map", "skip_views")  # options that may name files or people
OF_FILES = (
    "init_from",
    "vae",
    "encoder",
    "fork",
    "label_table",
    "train_split",
    "eval_split",
    "perceptual",
    "projected",
)


class Task(NamedTuple):
    title: str
    tag: str  # the hub's name for the task
    usage: str  # Python, in which `use` is the pipeline
    limits: str


CLASSIFIER = Task(
    "An image classifier",
    "image-classification",
    'print(use("photo.jpg"))',
    "It gives every image one of its classes, also an image that is unlike its training data.",
)
TASKS: dict[Kind, Task] = {
    "classifier": CLASSIFIER,
    "fine-tuned": CLASSIFIER,
    "imagegpt": Task(
        "An ImageGPT",
        "unconditional-image-generation",
        'use(count=1, seed=0)[0].save("sample.png")',
        "Its images have only the colours of its palette, and can be copies of training images.",
    ),
    "var": Task(
        "A VAR image generator",
        "unconditional-image-generation",
        'use(count=1, classes=[0], seed=0)[0].save("sample.png")',
        "Its samples can be copies of training images.",
    ),
    "vqvae": Task(
        "A multi-scale image tokenizer",
        "image-to-image",
        'use("photo.jpg").save("reconstruction.png")',
        "A reconstruction may invent fine detail, and is of the centre of the image at the model's own size.",
    ),
    "learner": Task(
        "A few-shot learner",
        "image-classification",
        'print(use("photo.jpg", support="few_examples"))  # which has a folder of examples for each class',
        "Its scores are of episodes of the size that it was trained on, and of images like its training data.",
    ),
    "photo": Task(
        "A model that makes a mesh from one photo",
        "image-to-3d",
        'use("object.png").export("mesh.ply")  # the photo needs transparency or a plain background',
        "It knows only the kinds of object that it was trained on, and guesses the sides that it cannot see.",
    ),
    "scene": Task(
        "A triplane of one scene",
        "image-to-3d",
        'use().export("mesh.ply")',
        "It holds only this scene, and is right only where the training views saw it.",
    ),
    "unknown": Task("A model", "", "", "Its scores hold only for data like its training data."),
}
IN_TIMM = f"""It also loads in timm 1.0.29 or later, which gives random weights unless `pretrained=True`.
For a hub id, write `hf-hub:`.

```python
import timm
from PIL import Image

model = timm.create_model("local-dir:{MODEL}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
print(model(transform(Image.open("photo.jpg").convert("RGB"))[None]))
```
"""


def write_card(run: Run, model: nn.Module, folder: Path, more: str = "", **metadata: Any) -> None:
    """With the run's latest scores. `more` follows the snippet, and `metadata` joins the header."""
    settings = read_config(folder) if (folder / "config.json").exists() else {}
    kind = kind_of(folder)
    if kind == "learner" and (settings["input_type"], settings.get("output_type")) != ("image", "class"):
        kind = "unknown"  # it does regression, for which there is no pipeline
    task = TASKS[kind]
    if kind == "imagegpt" and "bert" in (settings.get("objective"), str(settings.get("model_type"))[-4:]):
        task = task._replace(tag="image-feature-extraction", usage='print(use.features("photo.jpg").shape)')
    if settings and OUR_KEY in read_json(folder / "config.json"):
        more += IN_TIMM

    data = _data_name(run)
    scores = run.progress.scores
    metrics = {name: value for name, value in scores.items() if isinstance(value, float)}
    header = ModelCardData(
        model_name=f"{data}-{script_name()}",
        pipeline_tag=task.tag or None,
        tags=["accelerate-vision"],
        eval_results=[EvalResult(task.tag or "other", "imagefolder", data, *each) for each in metrics.items()] or None,
        **metadata,
    )
    lines = ["---", header.to_yaml(), "---", "", f"# {task.title}, trained on {as_text(data)}", ""]
    lines += [f"It was trained for {run.progress.step:,} steps by {as_text(script_name())}.py, with accelerate-vision."]
    lines += ["", "```python", _snippet(task, model), "```", "", more]
    lines += ["## Metrics", "", *_metrics(scores, metrics), ""]
    lines += ["## Limits", "", f"{task.limits} The licences of the data and of any base model apply to it.", ""]
    lines += ["## Options", "", "| Option | Value |", "|---|---|"]
    lines += [f"| {as_text(name)} | {as_text(value)} |" for name, value in _options(training_options(run.options))]
    classes = settings.get("classes") or settings.get("label_names") or settings.get("id2label", {}).values()
    if classes:
        lines += ["", "## Classes", "", *(f"- {as_text(name)}" for name in classes)]
    (folder / CARD).write_text("\n".join([*lines, ""]), encoding="utf-8")


def _data_name(run: Run) -> str:
    data = str(getattr(run.options, "data", None) or "its own data")
    if data in DATASET_NAMES or is_hub_name(data, 2):
        return data
    return as_line(Path(data).expanduser().resolve().name)


def _snippet(task: Task, model: nn.Module) -> str:
    if not task.usage:
        return (
            "from safetensors.torch import load_file\nfrom trainkit.pipelines import model_folder\n\n"
            f'weights = load_file(model_folder("{MODEL}") / "model.safetensors")\n'
            f"print(list(weights))  # the state dict of a {class_name(model)}"
        )
    own_class = ""
    if hasattr(model, "config") and not type(model).__module__.startswith("models."):
        file = Path(getattr(inspect.getmodule(type(model)), "__file__", "YOUR_FILE.py")).name
        own_class = f", model_class={f'{file}:{class_name(model)}'!r}"
    return f'from trainkit.pipelines import pipeline\n\nuse = pipeline("{MODEL}"{own_class})\n{task.usage}'


def _metrics(scores: Mapping[str, Any], metrics: dict[str, float]) -> list[str]:
    if not metrics:
        return ["It has not been scored."]
    remark = "On held-out data."
    if "examples" in scores:
        remark = f"On {scores['examples']:,} held-out examples."
    if "copies" in scores:
        remark += f" Another {scores['copies']:,} are left out, as they or their copies or groups were trained on."
    if "mean_average_precision" in scores:
        remark += " An image counts as correct only if all its labels are."
    rows = []
    for name, value in metrics.items():
        form = ".1%" if "accuracy" in name else ".4g"
        bounds = " to ".join(format(bound, form) for bound in scores.get(f"{name}_interval", ()))
        rows.append(f"| {as_text(name)} | {value:{form}} | {bounds} |")
    return [remark, "", "| Metric | Value | 95% interval |", "|---|--:|--:|", *rows]


def _options(values: Mapping[str, Any], spell: Any = flag) -> Iterator[tuple[str, str]]:
    """Those with one value. A meta-learner's config is a dict of further ones."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _options(value, str)
        elif isinstance(value, int | float) or (isinstance(value, str) and value and name not in PRIVATE):
            is_public = isinstance(value, str) and is_hub_name(value, 2) and not value.startswith("runs/")
            is_path = isinstance(value, str) and (name in OF_FILES or os.sep in value or os.path.exists(value))
            yield spell(name), "a local file" if is_path and not is_public else str(value)


def as_text(text: str) -> str:
    """So that Markdown shows it as it is."""
    return re.sub(r"[\\`*_{}\[\]()<>#+!|~&$:]|^[-=]|(?<=\d)\.(?= |$)", r"\\\g<0>", as_line(text))
