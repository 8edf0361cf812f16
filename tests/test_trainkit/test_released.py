"""What the releases wrote, and scripts copied from them, under today's code."""

import shutil

import pytest
from backbones import saved
from launching import ROOT, assert_same_weights, launch, results
from released import RELEASES, using

# Without --smoke, which would choose a fresh folder. {runs} holds finished runs of the release.
COMMANDS = {
    "train_cifar.py": "--data {digits} --image-size 8 --width 4 --batch-size 32",
    "pretrain_imagegpt.py": "--data digits --image-size 8 --n-clusters 4 --n-layers 1 --flip --warmup-steps 2",
    "train_vqvae.py": "--data digits --image-size 8 --stride 2 --vocab-size 16 --ch 4",
    "train_var.py": "--data {digits} --vae {runs}/train_vqvae.py --depth 1 --bs 16 --cache-crops 2 --hflip --samples 1",
    "train_meta.py": "-mc pn -dc digits -o tasks=2|train_shots=1|test_shots=1|hidden_dim=8|eval_iters=1|batch_size=2",
    "smoke_triplane.py": "--image-size 8 --patch 1 --rays 8 --steps 2",
    "template.py": "--data {digits} --image-size 8 --width 4 --batch-size 32",
    "finetune_classifier.py": "--data {digits} --model {backbone} --ema 0.5",
    "fit_triplane.py": "--image-size 8 --rays 64 --resolution 8 --samples 8",
}
FIRST, SECOND = RELEASES
TRAINERS = [(FIRST, script) for script in list(COMMANDS)[:6]] + [(SECOND, script) for script in COMMANDS]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {commit: tmp_path_factory.mktemp("released-runs") for commit in RELEASES}


@pytest.fixture(scope="module")
def finished(releases, runs, digit_folders, tmp_path_factory):
    """Gives a script's flags, once the release has run them to the end, in runs[commit] / SCRIPT."""
    backbone = saved("vit", tmp_path_factory.mktemp("backbone"))

    def flags_of(commit, script):
        if script == "train_var.py":
            flags_of(commit, "train_vqvae.py")
        words = COMMANDS[script].format(runs=runs[commit], digits=digit_folders, backbone=backbone)
        flags = [*words.split(), "--max-steps", 4]
        if not (folder := runs[commit] / script).exists():
            launch(releases[commit] / "scripts" / script, *flags, "--log-dir", folder, prelude=using(releases[commit]))
        return flags

    return flags_of


@pytest.mark.parametrize(("commit", "script"), TRAINERS)
def test_a_half_done_run_resumes_in_its_default_folder(releases, finished, runs, tmp_path, commit, script):
    """Under the old script and the new."""
    flags = finished(commit, script)
    old = releases[commit]
    (tmp_path / "old").mkdir()
    launch(old / "scripts" / script, *flags, "--stop-after", 2, prelude=using(old), cwd=tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    for name, tree in {"old": old, "new": ROOT}.items():
        output = launch(tree / "scripts" / script, *flags, cwd=tmp_path / name)
        assert "resuming from step 2" in output
        assert [line for line in output.splitlines() if "warning" in line and "has changed since" not in line] == []
        (folder,) = (tmp_path / name / "runs").iterdir()
        assert_same_weights(runs[commit] / script, folder, tolerance=1e-5)


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize(
    ("script", "trainer", "flags", "examples"),
    [
        ("sample_imagegpt.py", "pretrain_imagegpt.py", "--samples 2 --model", 2),
        ("probe_imagegpt.py", "pretrain_imagegpt.py", "--data digits --iterations 3 --model", 179),
        ("sample_var.py", "train_var.py", "--samples 2 --model", 2),
        ("meta_train_score.py", "train_meta.py", "--episodes 2 -l", 2),
    ],
)
def test_a_copied_companion_script_reads_an_old_run(
    releases, finished, runs, tmp_path, commit, script, trainer, flags, examples
):
    finished(commit, trainer)
    run = shutil.copytree(runs[commit] / trainer, tmp_path / "run")
    output = launch(releases[commit] / "scripts" / script, *flags.split(), run, cwd=tmp_path)
    written = tmp_path / output.split("written to ")[1].strip()
    assert results(written.parent, written.name)["examples"] == examples


@pytest.mark.parametrize("commit", RELEASES)
def test_a_copied_script_resumes_on_moved_data_and_scores_no_training_image(releases, digit_folders, tmp_path, commit):
    script = releases[commit] / "scripts" / "train_cifar.py"
    data = shutil.copytree(digit_folders, tmp_path / "data")
    flags = [*COMMANDS["train_cifar.py"].split()[2:], "--max-steps", 2]
    launch(script, *flags, "--data", data, "--stop-after", 1, cwd=tmp_path)
    data = data.rename(tmp_path / "moved")
    assert "resuming from step 1" in launch(script, *flags, "--data", data, cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    for file in data.glob("*/*"):
        file.rename(file.with_name(f"copy-{999 - int(file.stem)}.png"))
    launch(script, "--eval-only", "--init-from", run, "--data", data, "--output-dir", tmp_path / "out")
    assert results(tmp_path / "out")["examples"] == results(run)["examples"] == 30


def test_an_old_average_of_the_weights_is_not_scored_on_its_training_images(finished, runs, digit_folders, tmp_path):
    finished(SECOND, "finetune_classifier.py")
    run = runs[SECOND] / "finetune_classifier.py"
    launch("finetune_classifier.py", "--eval-only", "--model", run, "--data", digit_folders, "--output-dir", tmp_path)
    assert (results(tmp_path)["examples"], results(tmp_path)["accuracy"]) == (30, results(run)["accuracy"])


@pytest.mark.parametrize("commit", RELEASES)
def test_an_old_token_cache_follows_its_data(releases, finished, runs, digit_folders, tmp_path, commit):
    finished(commit, "train_vqvae.py")
    old = releases[commit]
    data = shutil.copytree(digit_folders, tmp_path / "data")
    flags = ["--vae", runs[commit] / "train_vqvae.py", "--depth", 1, "--bs", 16, "--stop-after", 1]
    flags += ["--token-cache", "tokens"]
    launch(old / "scripts" / "train_var.py", *flags, "--data", data, prelude=using(old), cwd=tmp_path)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tokens/*/*/*")}
    launch("train_var.py", *flags, "--data", data, cwd=tmp_path)
    assert "from step 2" in launch("train_var.py", *flags, "--data", data.rename(tmp_path / "moved"), cwd=tmp_path)
    assert {path.resolve(): path.stat().st_mtime_ns for path in tmp_path.glob("tokens/*/*/*")} == times


def test_an_old_run_keeps_the_reading_that_it_began_with_and_says_so(format_1, digit_folders, tmp_path):
    shutil.copytree(digit_folders, tmp_path / "data" / "wrapper")  # one class then, and ten now
    words = ["--smoke", "--data", tmp_path / "data", "--max-steps", 4, "--samples", 0, "--output-dir"]
    old = format_1 / "scripts" / "pretrain_imagegpt.py"
    launch(old, *words, tmp_path / "whole", prelude=using(format_1))
    launch(old, *words, tmp_path / "run", "--stop-after", 2, prelude=using(format_1))
    assert "keeps that reading" in launch("pretrain_imagegpt.py", *words, tmp_path / "run", "--stop-after", 1)
    launch("pretrain_imagegpt.py", *words, tmp_path / "run")
    assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert results(tmp_path / "run")["loss"] == results(tmp_path / "whole")["loss"]


def test_an_old_run_keeps_its_split_and_classes_on_data_with_copies_and_a_list(releases, digit_folders, tmp_path):
    data = shutil.copytree(digit_folders, tmp_path / "data")
    for file in list(data.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    (data / "test.txt").write_text("\n".join(str(file.relative_to(data)) for file in data.glob("*/1?.png")))
    words = ["--smoke", "--data", data, "--max-steps", 4, "--output-dir"]
    old = releases[SECOND] / "scripts" / "template.py"
    launch(old, *words, tmp_path / "whole", prelude=using(releases[SECOND]))
    launch(old, *words, tmp_path / "run", "--stop-after", 2, prelude=using(releases[SECOND]))
    launch("template.py", *words, tmp_path / "run")
    assert_same_weights(tmp_path / "whole", tmp_path / "run")
    assert results(tmp_path / "run")["accuracy"] == results(tmp_path / "whole")["accuracy"]
