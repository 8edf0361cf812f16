"""What `make smoke` runs: every script with --smoke, each using what an earlier one trained, then a table."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).parents[1] / "scripts"


class Job(NamedTuple):
    name: str  # the script, and after a + the recipe
    figure: str  # the key of its results to show
    needs: tuple = ()  # the flag by which it takes an earlier job's folder, and that job

    @property
    def script(self):
        return self.name.partition("+")[0]

    @property
    def trains(self):
        return self.script.startswith(("train_", "pretrain_", "finetune_", "fit_", "template"))


TASKS = [
    [Job("train_cifar", "accuracy"), Job("train_cifar+fast", "accuracy")],
    [
        Job("pretrain_imagegpt", "loss"),
        Job("sample_imagegpt", "examples", ("--model", "pretrain_imagegpt")),
        Job("probe_imagegpt", "accuracy", ("--model", "pretrain_imagegpt")),
    ],
    [
        Job("train_vqvae", "psnr"),
        Job("train_var", "vL_mean", ("--vae", "train_vqvae")),
        Job("sample_var", "examples", ("--model", "train_var")),
        Job("score_samples", "fd", ("--samples", "sample_var")),
    ],
    [Job("train_meta", "acc/test"), Job("meta_train_score", "acc/train", ("--output-dir", "train_meta"))],
    [
        Job("smoke_triplane", "checks"),
        Job("pose_photos", "placed"),
        Job("fit_triplane", "psnr", ("--data", "pose_photos")),
        Job("render_triplane", "frames", ("--model", "fit_triplane")),
    ],
    [Job("finetune_classifier", "accuracy"), Job("cross_validate", "accuracy")],
    [Job("template", "accuracy")],
]


def fresh_folder(name):
    Path("runs").mkdir(exist_ok=True)
    return Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime(f"{name}-%Y%m%d-%H%M%S-"), dir="runs")).name)


def smoke_flags(job, root):
    """The output folder comes last."""
    folders = dict([job.needs] if job.needs else [])
    folders.setdefault("--output-dir", job.name)
    recipe = job.name.partition("+")[2]
    paths = (word for flag, name in folders.items() for word in (flag, str(root / name)))
    return ["--smoke", *(["--recipe", recipe] if recipe else []), *paths]


def main():
    root, rows = fresh_folder("smoke"), []
    for job in chain(*TASKS):
        flags, start = smoke_flags(job, root), time.monotonic()
        print(f"\n$ python scripts/{job.script}.py {' '.join(flags)}", flush=True)
        if subprocess.run([sys.executable, SCRIPTS / f"{job.script}.py", *flags]).returncode:
            sys.exit(f"{job.script}.py failed")
        folder = Path(flags[-1])
        name = "meta_train_scores.json" if job.script == "meta_train_score" else "results.json"
        value = json.loads((folder / name).read_text())[job.figure]
        shown = f"{sum(value.values())} of {len(value)}" if job.figure == "checks" else f"{value:.4g}"
        pictures = next(chain(folder.glob("*.png"), folder.glob("*.gif")), folder / "pictures")
        rows.append(f"{job.name:<21}{f'{job.figure} {shown}':<19}{time.monotonic() - start:>4.0f} s  {pictures}")
    compared = [root / "train_cifar", root / "train_cifar+fast", "--output-dir", root / "compare_runs"]
    print(f"\n$ python scripts/compare_runs.py {' '.join(map(str, compared))}", flush=True)
    subprocess.run([sys.executable, SCRIPTS / "compare_runs.py", *compared], check=True)
    print(f"\n{'script':<21}{'result':<19}{'time':>6}  pictures", *rows, sep="\n")


if __name__ == "__main__":
    main()
