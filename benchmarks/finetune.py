"""The time to the best accuracy that transformers' Trainer reaches with a given learning rate and length.

    python -m benchmarks.finetune MODEL FOLDER SIDE LEARNING_RATE EPOCHS [OUR FLAGS]

FOLDER has train/ and val/, each with a folder for each class. Both sides are timed from the launch, with empty caches.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).parents[1] / "scripts" / "finetune_classifier.py"


def with_trainer(name: str, folder: str, side: int, output: str, lr: float = 5e-5, epochs: int = 3) -> None:
    import torch
    import transformers
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    processor = transformers.AutoImageProcessor.from_pretrained(name)
    colours = getattr(processor, "data_config", None) or dict(mean=processor.image_mean, std=processor.image_std)
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(colours["mean"], colours["std"])]
    changes = [v2.RandomResizedCrop(side, scale=(0.5, 1)), v2.RandomHorizontalFlip()]  # as ours
    train = ImageFolder(f"{folder}/train", v2.Compose([*changes, *floats]))
    val = ImageFolder(f"{folder}/val", v2.Compose([v2.Resize(side * 8 // 7), v2.CenterCrop(side), *floats]))
    kind = transformers.AutoModelForImageClassification
    model = kind.from_pretrained(name, num_labels=len(train.classes), ignore_mismatched_sizes=True)

    def collate(examples: list[Any]) -> dict[str, Any]:
        return dict(zip(("pixel_values", "labels"), torch.utils.data.default_collate(examples), strict=True))

    def accuracy(answers: Any) -> dict[str, float]:
        share = (answers.predictions.argmax(1) == answers.label_ids).mean()
        print(f"epoch accuracy {share}", flush=True)
        return {"accuracy": share}

    settings = transformers.TrainingArguments(
        output,
        remove_unused_columns=False,
        eval_strategy="epoch",
        save_strategy="no",
        learning_rate=lr,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=64,
        num_train_epochs=epochs,
        warmup_steps=0.1,
    )
    trainer = transformers.Trainer(model, settings, collate, train, val, compute_metrics=accuracy)
    trainer.train()


def accuracies(words: list[Any], pattern: str, cache: str) -> Iterator[tuple[float, float]]:
    """Each accuracy that a job prints, with the seconds since its launch."""
    from huggingface_hub.constants import HF_HOME

    env = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], env=env, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or ():
            if found := re.search(rf"{pattern} ([\d.]+)", line):
                yield float(found[1]), time.perf_counter() - start


def main(name: str, folder: str, side: str, lr: str, epochs: str, *more: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = name, folder, int(side), f"{scratch}/theirs", float(lr), int(epochs)
        call = f"from benchmarks.finetune import *; with_trainer(*{arguments})"
        theirs = list(accuracies(["-c", call], "epoch accuracy", scratch))
        flags = ["--model", name, "--data", folder, "--image-size", side, "--output-dir", f"{scratch}/ours", *more]
        ours = list(accuracies([SCRIPT, *flags], r"(?:alone: |val_)accuracy", scratch))
    for who, points in {"Trainer": theirs, "ours": ours}.items():
        print(f"{who}: {', '.join(f'{accuracy:.1%} after {seconds:.0f} s' for accuracy, seconds in points)}")
    goal, their_seconds = max(theirs, key=lambda point: point[0])
    reached = [seconds for accuracy, seconds in ours if accuracy >= goal - 0.01]
    verdict = f"after {reached[0] / their_seconds:.2f} of its time" if reached else "never"
    print(f"Trainer's best is {goal:.1%}, and we come within a point of it {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
