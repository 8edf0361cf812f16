"""What `make smoke` runs: every script with --smoke, then a table.

Tasks run side by side and share the cores. Within one, a script uses what an earlier one trained.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).parents[1] / "scripts"
AT_ONCE = min(os.cpu_count() or 1, 4)  # so that a laptop's memory holds them
FAILED = "FAILED"
HAS_COLMAP = bool(find_spec("pycolmap"))  # some platforms lack these two
HAS_EMBREE = bool(find_spec("embreex"))


class Job(NamedTuple):
    name: str  # the script, and after a + the recipe, or photo
    figure: str  # the key of its results to show
    needs: tuple = ()  # the flag by which it takes an earlier job's folder, and that job

    @property
    def script(self):
        return self.name.partition("+")[0]

    @property
    def trains(self):
        return self.script.startswith(("train_", "pretrain_", "finetune_", "fit_", "tune_", "template"))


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
        Job("tune_decoder", "psnr", ("--model", "train_var")),
        Job("sample_var", "examples", ("--model", "tune_decoder")),
        Job("score_samples", "fd", ("--samples", "sample_var")),
    ],
    [Job("train_meta", "acc/test"), Job("meta_train_score", "acc/train", ("--output-dir", "train_meta"))],
    [
        Job("smoke_triplane", "checks"),
        *([Job("pose_photos", "placed")] if HAS_COLMAP else []),
        Job("fit_triplane", "psnr", ("--data", "pose_photos") if HAS_COLMAP else ()),
        Job("render_triplane", "frames", ("--model", "fit_triplane")),
    ],
    [Job("finetune_classifier", "accuracy"), Job("cross_validate", "accuracy")],
    [
        *([Job("render_meshes", "objects")] if HAS_EMBREE else []),
        Job("train_triplane", "psnr", ("--data", "render_meshes") if HAS_EMBREE else ()),
        *([Job("render_triplane+photo", "frames", ("--model", "train_triplane"))] if HAS_EMBREE else []),
    ],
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
    extra = ["--recipe", recipe] if recipe else []
    if recipe == "photo":
        extra = ["--photo", str(root / "render_meshes/box0_ply/images/000.png"), "--mesh"]
    paths = (word for flag, name in folders.items() for word in (flag, str(root / name)))
    return ["--smoke", *extra, *paths]


def run(script, *flags):
    """Its output is printed whole when it ends, so that two scripts do not mix their lines."""
    words = [sys.executable, SCRIPTS / f"{script}.py", *flags]
    env = {"OMP_WAIT_POLICY": "PASSIVE"} | os.environ  # or idle threads would spin on the other scripts' cores
    done = subprocess.run(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"\n$ python scripts/{script}.py {' '.join(map(str, flags))}\n{done.stdout}", end="", flush=True)
    return done.returncode == 0


def run_task(jobs, root):
    """Its rows of the table. It ends at a script that fails."""
    rows = []
    for job in jobs:
        flags, start = smoke_flags(job, root), time.monotonic()
        if not run(job.script, *flags):
            return [*rows, f"{job.name:<23}{FAILED}"]
        folder = Path(flags[-1])
        name = "meta_train_scores.json" if job.script == "meta_train_score" else "results.json"
        value = json.loads((folder / name).read_text())[job.figure]
        shown = f"{sum(value.values())} of {len(value)}" if job.figure == "checks" else f"{value:.4g}"
        pictures = next(chain(folder.glob("*.png"), folder.glob("*.gif")), folder / "pictures")
        rows.append(f"{job.name:<23}{f'{job.figure} {shown}':<19}{time.monotonic() - start:>4.0f} s  {pictures}")
    return rows


def main():
    root = fresh_folder("smoke")
    print(f"Running {len(TASKS)} tasks, {AT_ONCE} at a time, in {root}", flush=True)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        rows = list(chain.from_iterable(pool.map(partial(run_task, root=root), TASKS)))
    recipes = root / "train_cifar", root / "train_cifar+fast"
    compared = run("compare_runs", *recipes, "--output-dir", root / "compare_runs")
    print(f"\n{'script':<23}{'result':<19}{'time':>6}  pictures", *rows, sep="\n")
    if not compared or any(row.endswith(FAILED) for row in rows):
        sys.exit("error: a script failed, and its output is above")


if __name__ == "__main__":
    main()
