"""Tiny runs that each release left half done, and models that it finished, kept in stored_runs/COMMIT.tar.xz.

    python tests/stored_runs.py COMMIT

writes that file with the code of that commit. Add the commit to RELEASES first. The tests need only the files.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

ARCHIVES = Path(__file__).with_suffix("")
RELEASES = ("20dfd14", "d69fd4e", "2e21e6b", "cf1ab9e")
LENGTH = "--max-steps 4 --eval-every 2 --report-to none"
TINY_TF = "hidden_dim=8|tf_layers=1|tf_heads=2|tf_ff_dim=8|qk_dim=4|v_dim=4|attn_loss_heads=1"
TINY_GPT = "--data digits --image-size 8 --n-clusters 4 --n-layers 1 --hidden-size 8 --warmup-steps 2"
TINY_VAE = (
    "--data digits --image-size 8 --stride 2 --vocab-size 16 --ch 4 --z-channels 4 --res-blocks 1 --batch-size 16"
)
TINY_SPEEDRUN = "--data photos --image-size 16 --width 4 --batch-size 32"
TINY_OBJECTS = "--image-size 16 --grid 2 --width 24 --depth 1 --patch 2 --channels 4 --rays 16 --samples 4"
# Without --smoke, so that each has its default folder. The first word is the script.
COMMANDS = {
    "cifar": "train_cifar.py --data photos --image-size 8 --width 4 --batch-size 32",
    "imagegpt": "pretrain_imagegpt.py --data digits --image-size 8 --n-clusters 4 --n-layers 1 --hidden-size 8 --flip "
    "--warmup-steps 2 --samples 1",
    "vqvae": "train_vqvae.py --data digits --image-size 8 --stride 2 --vocab-size 16 --ch 4",
    "var": "train_var.py --data digits --vae tokenizer --depth 1 --bs 16 --token-cache tokens --hflip --samples 1",
    "meta": f"train_meta.py -mc tf -dc sine -o {TINY_TF}|tasks=2|train_shots=1|test_shots=1|eval_iters=1|batch_size=2",
    "vit": "smoke_triplane.py --image-size 8 --patch 1 --rays 8 --steps 2",
    "template": "template.py --data photos --image-size 8 --width 4 --batch-size 32",
    "finetune": "finetune_classifier.py --data photos --model backbone --ema 0.5",
    "planes": "fit_triplane.py --image-size 8 --rays 64 --resolution 8 --samples 8",
    # Data that a later release reads in another way.
    "wrapped": "pretrain_imagegpt.py --data wrapped --image-size 8 --n-clusters 4 --n-layers 1 --hidden-size 8 "
    "--warmup-steps 2 --samples 0",
    "copies": "template.py --data copies --image-size 8 --width 4 --batch-size 32",
    "lens": "fit_triplane.py --data lens --image-size 8 --rays 64 --resolution 8 --samples 8",
    # Recipes, some of which are defaults that follow from the other options.
    "cifar-fast": f"train_cifar.py {TINY_SPEEDRUN} --recipe fast",
    "cifar-faster": f"train_cifar.py {TINY_SPEEDRUN} --recipe faster",
    "imagegpt-adamw": f"pretrain_imagegpt.py {TINY_GPT} --lr 1e-3 --samples 1",
    "imagegpt-bert": f"pretrain_imagegpt.py {TINY_GPT} --objective bert",
    "imagegpt-tuned": "pretrain_imagegpt.py --data digits --init-from pretrained --samples 0",
    "vqvae-pixels": f"train_vqvae.py {TINY_VAE} --recipe pixels",
    "vqvae-sharp": f"train_vqvae.py {TINY_VAE} --recipe sharp --perceptual=",
    "vqvae-small": f"train_vqvae.py {TINY_VAE} --projected untrained",
    "vqvae-small-gpu": f"train_vqvae.py {TINY_VAE} --recipe small-gpu --projected untrained",
    "var-small": "train_var.py --data digits --vae light_tokenizer --depth 1 --samples 1",
    "var-small-gpu": "train_var.py --data digits --vae light_tokenizer --recipe small-gpu --depth 1 --bs 16 "
    "--samples 0",
    "finetune-gentle": "finetune_classifier.py --data photos --model backbone --recipe gentle",
    "finetune-frozen": "finetune_classifier.py --data photos --model backbone --freeze",
    "objects": f"train_triplane.py {TINY_OBJECTS}",
    "objects-gpu": f"train_triplane.py {TINY_OBJECTS} --recipe gpu --encoder= --fine-samples 4 "
    "--batch-size 8 --workers 0",
    "fork": "template.py --fork parent --lr 0.01",
}
TRAINERS = list(COMMANDS)[:9]
RECIPES = list(COMMANDS)[12:]
CASES = {
    "20dfd14": [*TRAINERS[:6], "wrapped"],
    "d69fd4e": [*TRAINERS, "copies", "lens"],
    "2e21e6b": TRAINERS,
    "cf1ab9e": [*(case for case in TRAINERS if case != "vqvae"), *RECIPES],  # that command now needs a download
}
TINY_VIT = {"grid": (14, 2), "width": (384, 16)}  # no flag sets these, and at full size a run takes 57 MB
INPUTS = ("photos", "backbone", "tokenizer", "light_tokenizer", "pretrained", "wrapped", "copies", "lens")
# The inputs that are the finished models of earlier cases.
MODELS = {"vqvae": "tokenizer", "vqvae-pixels": "tokenizer", "vqvae-small": "light_tokenizer", "imagegpt": "pretrained"}


def words_of(case):
    return f"{COMMANDS[case]} {LENGTH}".split()


def some_weights(run):
    """A few of each tensor."""
    weights = load_file(run / "model" / "model.safetensors")
    return torch.cat([each.flatten()[:: each.numel() // 4 + 1].float() for _, each in sorted(weights.items())]).tolist()


def unpack(commit, names, folder):
    """Each case is a folder that its command ran in, with its inputs, runs/ and the unbroken run's expected.json.

    From cf1ab9e on it also has that run's model, as finished/.
    """
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz") as tar:
        tar.extractall(folder, [each for each in tar if each.name.partition("/")[0] in names], filter="data")
    return folder / names[0]


def write_inputs(root):
    from backbones import saved
    from PIL import Image
    from sklearn.datasets import load_digits

    from models.triplane.cameras import RIGS
    from trainkit.tasks.triplane import scene_views

    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:100], digits.target, strict=False)):
        for name in (
            f"photos/{label}/{index}",
            f"wrapped/all/{label}/{index}",
            *(f"copies/{label}/{index}{copy}" for copy in ("", " copy")),
        ):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((15 * image).astype("uint8")).save(root / f"{name}.png")
    listed = sorted(str(file.relative_to(root / "copies")) for file in root.glob("copies/*/1?.png"))
    (root / "copies" / "test.txt").write_text("\n".join(listed))
    saved("vit", root / "backbone")

    views = scene_views(RIGS["shapenet"], 8, all_around=True)
    frames = []
    (root / "lens").mkdir()
    for index in range(12):
        Image.fromarray(views.images[index].permute(1, 2, 0).numpy()).save(root / "lens" / f"{index}.png")
        pose = views.cameras[index, :16].view(4, 4) * torch.tensor([1, -1, -1, 1])
        frames.append({"file_path": f"{index}.png", "transform_matrix": pose.tolist()})
    lens = {"fl_x": 8 * views.cameras[0, 16].item(), "distortion_params": [-0.2, 0, 0, 0, 0, 0]}
    (root / "lens" / "transforms.json").write_text(json.dumps(lens | {"frames": frames}))


def write_archive(commit, root):
    source = subprocess.run(["git", "-C", ARCHIVES.parents[1], "archive", commit], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(source.stdout)) as tar:
        tar.extractall(code := root / "code", filter="data")
    model = code / "models" / "triplane" / "model.py"
    for name, (full, tiny) in TINY_VIT.items():
        model.write_text(model.read_text().replace(f"{name}: int = {full}", f"{name}: int = {tiny}"))
    env = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(root / "cache")}

    def run(cwd, script, *flags):
        subprocess.run([sys.executable, code / "scripts" / script, *map(str, flags)], cwd=cwd, env=env, check=True)

    write_inputs(root)
    for case in sorted(CASES[commit], key=lambda case: case not in MODELS):
        home = root / "cases" / case
        home.mkdir(parents=True)
        for name in set(INPUTS) & set(words_of(case)):
            shutil.copytree(root / name, home / name)
        steps = 2
        if case == "fork":
            shutil.copytree(root / "photos", home / "photos")
            run(home, *words_of("template"), "--stop-after", 1, "--output-dir", "parent")
            steps = 1
        run(home, *words_of(case), "--stop-after", steps)

        whole = root / f"whole-{case}"
        run(home, *words_of(case), "--output-dir", whole)
        expected = {"weights": some_weights(whole), "results": json.loads((whole / "results.json").read_text())}
        (home / "expected.json").write_text(json.dumps(expected))
        shutil.copytree(whole / "model", home / "finished")
        if case in MODELS:
            shutil.copytree(whole / "model", root / MODELS[case])
        for pictures in home.glob("runs/*/pictures"):
            shutil.rmtree(pictures)

    # The scripts that its docs tell people to copy.
    shutil.copytree(code / "examples", root / "cases" / "scripts")
    for name in ("template.py", "train_cifar.py"):
        shutil.copy(code / "scripts" / name, root / "cases" / "scripts")

    ARCHIVES.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz", "w:xz") as tar:
        for home in sorted((root / "cases").iterdir()):
            tar.add(home, home.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_archive(sys.argv[1], Path(scratch))
