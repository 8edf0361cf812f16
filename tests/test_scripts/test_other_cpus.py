"""A run's views are the same data on another CPU, where computed numbers have other last bits."""

import json
import shutil
import sys

import numpy as np
import pytest
from captures import local_rays, poses, trace, write
from launching import command, flags_that_resume, launch, refusal, results
from safetensors.torch import load_file
from stored_runs import some_weights, words_of

import trainkit as tk
from models.meta import LEARNERS
from models.resnet import ResNet
from models.triplane.direct import Planes
from models.triplane.photo import PhotoToPlanes
from trainkit.tasks.imagegpt import load_imagegpt
from trainkit.tasks.var import load_var, load_vqvae

LENS = dict(w=16, h=16, fl_x=24, fl_y=24, cx=8, cy=8)
OTHER_KERNELS = {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "default"}
IDENTITIES = """
import sys
import trainkit as tk
from accelerate import Accelerator
from trainkit.tasks.triplane import load_objects, read_capture
from trainkit.tasks.triplane.views import ViewReading

inverted = ViewReading(world_to_camera=True)
for objects, one, reading in [("spheres", "scene", ViewReading()), (sys.argv[1], sys.argv[1] + "/10", inverted)]:
    print(load_objects(Accelerator(cpu=True), tk.DataOptions(data=objects), reading, 16).identity)
    print(read_capture(tk.DataOptions(data=one), 16, reading).identity)
"""


def write_views(folder, count, stored_as=lambda pose: pose):
    local = local_rays(**LENS)
    frames = [(f"{i}.png", f"{i}.png", stored_as(pose), trace(pose, local), {}) for i, pose in enumerate(poses(count))]
    return write(folder, LENS, frames)


@pytest.mark.long
def test_identities_and_held_out_objects_do_not_depend_on_the_kernels(tmp_path):
    for count in range(10, 14):
        write_views(tmp_path / "objects" / str(count), count, np.linalg.inv)
    ours, theirs = (
        command(
            sys.executable, "-c", IDENTITIES, tmp_path / "objects", env=env | {"XDG_CACHE_HOME": str(tmp_path / name)}
        )
        for name, env in {"ours": {}, "theirs": OTHER_KERNELS}.items()
    )
    assert ours == theirs


def test_a_fit_resumes_with_other_last_bits_and_not_with_a_moved_camera(tmp_path):
    words = [
        "fit_triplane.py",
        "--smoke",
        "--max-steps",
        3,
        "--data",
        tmp_path / "views",
        "--output-dir",
        tmp_path / "run",
    ]
    write_views(tmp_path / "views", 10)
    launch(*words, "--stop-after", 1)
    write_views(tmp_path / "views", 10, lambda pose: pose * (1 + 1e-5))
    assert "have changed" in refusal(*words)
    write_views(tmp_path / "views", 10, lambda pose: np.nextafter(pose, 9))
    assert "resuming from step 1" in launch(*words)


@pytest.mark.parametrize("is_built_in", [True, False], ids=["built in", "a folder called scene, now gone"])
def test_an_old_fit_of_the_built_in_scene_is_known_whatever_it_hashed_to(stored, is_built_in):
    home = stored("2e21e6b", "planes")
    (run,) = (home / "runs").iterdir()
    then = results(run, "run.json") | {"data_identity": "0123456789abcdef"}
    then["model_config"]["distance"] *= 1 if is_built_in else 1.01
    (run / "run.json").write_text(json.dumps(then))
    words = [*words_of("planes"), "--output-dir", run]
    if is_built_in:
        assert "resuming from step 2" in launch(*words, cwd=home)
    else:
        assert "have changed" in refusal(*words, cwd=home)


def test_an_old_fit_is_found_when_its_views_have_moved(stored):
    home = stored("d69fd4e", "lens")
    content = results(home / "lens", "transforms.json")
    del content["distortion_params"]  # which that release did not read
    (home / "lens" / "transforms.json").write_text(json.dumps(content))
    shutil.move(home / "lens", home / "moved")
    script, *flags = [*words_of("lens"), "--data", "moved"]
    assert "resuming from step 2" in launch(script, *flags_that_resume(script, flags, home), cwd=home)
    (run,) = (home / "runs").iterdir()
    assert some_weights(run) == pytest.approx(results(home, "expected.json")["weights"], abs=2e-4)


TRAIN_EACH = """
import runpy, sys
for number, command in enumerate(sys.argv[2:]):
    script, *flags = command.split()
    main = runpy.run_path(f"scripts/{script}")["main"]
    main(["--smoke", "--max-steps", "3", "--report-to", "none", *flags, "--output-dir", f"{sys.argv[1]}/{number}"])
"""
LOADERS = {
    "train_cifar.py": lambda run: tk.load_model(run, ResNet),
    "pretrain_imagegpt.py --samples 0": load_imagegpt,
    "train_var.py --samples 0": lambda run: (load_var(run), load_vqvae(run)),
    "train_meta.py -mc oml": lambda run: tk.load_model(run, LEARNERS["OML"]),
    "train_meta.py -mc anml": lambda run: tk.load_model(run, LEARNERS["ANML"]),
    "train_meta.py -mc alpaca": lambda run: tk.load_model(run, LEARNERS["ALPaCA"]),
    "fit_triplane.py": lambda run: tk.load_model(run, Planes),
    "train_triplane.py": lambda run: tk.load_model(run, PhotoToPlanes),
}


@pytest.mark.long
def test_a_model_that_other_kernels_saved_gives_its_known_answer(tmp_path):
    command(sys.executable, "-c", TRAIN_EACH, tmp_path, *LOADERS, env=OTHER_KERNELS)
    for number, load in enumerate(LOADERS.values()):
        assert load(str(tmp_path / str(number)))
        # Nor has a tolerance grown so far that the check is empty.
        assert load_file(tmp_path / f"{number}/model/known_answer.safetensors")["tolerance"] < 5e-3
