"""What each release stored, and the scripts that the last one told people to copy, under today's code."""

import json
import shutil
from itertools import product

import pytest
from launching import assert_same_weights, edited, flags_that_resume, launch, results
from stored_runs import CASES, RELEASES, TINY_VIT, some_weights, words_of

import trainkit as tk
from models.resnet import ResNet
from models.speedrun import SpeedNet
from models.triplane.direct import Planes
from models.triplane.model import Triplane
from models.triplane.photo import PhotoToPlanes
from trainkit.old_runs.runs import evidence_of
from trainkit.tasks.classification import build_classifier, open_pretrained
from trainkit.tasks.imagegpt import load_imagegpt
from trainkit.tasks.meta import read_weights
from trainkit.tasks.var import load_var, load_vqvae

LOADERS = {
    "train_cifar.py": lambda path: tk.load_model(path, ResNet, SpeedNet),
    "pretrain_imagegpt.py": load_imagegpt,
    "train_vqvae.py": load_vqvae,
    "train_var.py": lambda path: (load_var(path), load_vqvae(path)),
    "train_meta.py": read_weights,
    "smoke_triplane.py": lambda path: tk.load_model(path, Triplane),
    "template.py": read_weights,
    "finetune_classifier.py": lambda path: build_classifier(open_pretrained(path)),
    "train_triplane.py": lambda path: tk.load_model(path, PhotoToPlanes),
    "fit_triplane.py": lambda path: tk.load_model(path, Planes),
}


def run_in(home):
    (run,) = (home / "runs").iterdir()
    return run


@pytest.mark.long
@pytest.mark.parametrize(("commit", "case"), [(commit, case) for commit in RELEASES for case in CASES[commit]])
def test_a_half_done_run_ends_as_its_release_would_have(stored, commit, case):
    """Each trainer is resumed by what its own command prints, and for one release by its folder alone."""
    home = stored(commit, case)
    script, *flags = words_of(case)
    assert LOADERS[script](str(run_in(home) / "best"))
    tokens = {path: path.stat().st_mtime_ns for path in home.glob("tokens/*/*/*.npy")}
    program = script
    if case == "vit":
        sizes = "".join(f" {name}={tiny}," for name, (_, tiny) in TINY_VIT.items())
        program = edited(script, home / script, ("**shared,", f"**shared,{sizes}"))
    flags = ["--output-dir", run_in(home)] if commit == "d69fd4e" else flags_that_resume(program, flags, home)
    output = launch(program, *flags, cwd=home)

    assert "resuming from step 2" in output
    warnings = [line for line in output.splitlines() if "warning" in line]
    assert warnings == [] and ("keeps that" in output or case != "lens")
    expected = json.loads((home / "expected.json").read_text())
    has_other_crops = script == "finetune_classifier.py" and case != "finetune-frozen"  # as the changelog says
    assert some_weights(run_in(home)) == pytest.approx(expected["weights"], abs=0.02 if has_other_crops else 2e-4)
    assert results(run_in(home))["examples"] == expected["results"]["examples"]
    assert LOADERS[script](str(run_in(home)))
    assert list(run_in(home).glob("*/training/*.safetensors")) == []  # an index of the images, which gets published
    assert {path.resolve(): path.stat().st_mtime_ns for path in home.glob("tokens/*/*/*.npy")} == tokens


@pytest.mark.parametrize("case", CASES[RELEASES[-1]])
def test_a_finished_model_opens_away_from_its_run(stored, case):
    home = stored(RELEASES[-1], case)
    assert LOADERS[words_of(case)[0]](str(home / "finished"))
    assert tk.read_record(home / "finished").data_fingerprint == results(run_in(home), "run.json")["data_fingerprint"]


@pytest.mark.parametrize(("commit", "case"), [*((commit, "cifar") for commit in RELEASES), ("d69fd4e", "finetune")])
def test_an_old_model_is_not_scored_on_its_training_images(stored, commit, case):
    home = stored(commit, case)
    best = run_in(home) / "best"
    launch(words_of(case)[0], "--eval-only", "--init-from", best, "--output-dir", "out", cwd=home)
    then = results(best, "score.json")
    assert [results(home / "out")[name] for name in ("examples", "accuracy")] == [then["examples"], then["accuracy"]]


def test_an_old_run_is_known_by_its_pixels_when_it_is_compared(stored):
    one, other = (evidence_of(run_in(stored("d69fd4e", case))) for case in ("cifar", "template"))
    assert one["data_fingerprint"] == other["data_fingerprint"] is not None
    assert evidence_of(run_in(stored("d69fd4e", "copies")))["data_fingerprint"] != one["data_fingerprint"]
    shutil.rmtree(stored("d69fd4e", "cifar"))
    assert evidence_of(run_in(stored("20dfd14", "cifar")))["data_fingerprint"] is None  # it has only names and sizes


COPIED = ["template.py", "flow_matching.py", "simclr.py", "segmentation.py"]


@pytest.mark.long
@pytest.mark.parametrize(("commit", "name"), [*product(RELEASES[-2:], COPIED), (RELEASES[-1], "train_cifar.py")])
def test_a_copy_of_a_released_script_trains_as_todays_does(stored, tmp_path, commit, name):
    flags = ["--smoke", "--max-steps", 3, "--output-dir"]
    launch(name if name.startswith("t") else f"../examples/{name}", *flags, tmp_path / "new")
    copy = stored(commit, "scripts") / name
    launch(copy, *flags, tmp_path / "old", "--stop-after", 1)
    launch(copy, "--output-dir", tmp_path / "old")
    assert_same_weights(tmp_path / "new", tmp_path / "old")


def test_an_old_mark_still_says_whose_the_output_is(tmp_path):
    (tmp_path / "grid.png").touch()
    (tmp_path / ".sample_var-output").write_text("0123:4567 grid.png\n")
    with pytest.raises(tk.UserError, match="from another command"):
        tk.claim_folder(tmp_path, ["grid.png"], "0123")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["sample_var.py"])
        assert tk.claim_folder(tmp_path, ["grid.png"], "0123", "4567") == tmp_path
    assert (tmp_path / "grid.png").exists()


def test_an_old_run_keeps_its_seed_for_evaluation(stored):
    run = run_in(stored("cf1ab9e", "template"))
    description = json.loads((run / "run.json").read_text())
    description["options"]["seed"] = description["request"]["values"]["seed"] = 7
    (run / "run.json").write_text(json.dumps(description))
    launch("template.py", "--output-dir", run, "--data", run.parents[1] / "photos")
    assert json.loads((run / "run.json").read_text())["options"]["eval_seed"] == 7
