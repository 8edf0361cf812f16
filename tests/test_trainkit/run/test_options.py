"""Settling a job's options, resuming by a folder alone, and --help."""

import re
import runpy
import shlex
import shutil
from dataclasses import asdict, dataclass, fields

import pytest
from launching import ROOT, assert_same_weights, edited, launch, results

import trainkit as tk

SCRIPTS = [file.name for file in sorted(ROOT.glob("scripts/*.py")) if file.name != "compare_runs.py"]


def script_of(name):
    return runpy.run_path(str(ROOT / "scripts" / name))


def options_of(monkeypatch, script, *words):
    monkeypatch.setattr("sys.argv", [script, *map(str, words)])
    return script_of(script)["read_options"](None)


@dataclass
class WithRecipes(tk.RunOptions):
    recipe: str = tk.option("plain", "")


def test_each_layer_wins_over_those_before_it(tmp_path):
    (tmp_path / "file.yaml").write_text("seed: 3\n")
    recipes = {"plain": {}, "other": {"seed": 1}}
    argv = []
    seeds = [tk.parse_options(WithRecipes, {}, argv=argv, recipes=recipes).seed]
    for more in (["--recipe", "other"], ["--smoke"], ["--config", tmp_path / "file.yaml"], ["--seed", 4]):
        argv = [*more, *argv]
        seeds.append(tk.parse_options(WithRecipes, {"seed": 2}, argv=argv, recipes=recipes).seed)
    assert seeds == [42, 1, 2, 3, 4]


def test_epochs_replace_the_steps_of_an_earlier_layer_only():
    assert tk.parse_options(tk.TrainOptions, {"max_steps": 9}, argv=["--smoke", "--epochs", "2"]).max_steps is None
    assert tk.parse_options(tk.TrainOptions, {"epochs": 2}, argv=["--smoke", "--max-steps", "9"]).max_steps == 9
    assert (
        tk.with_preset(tk.parse_options(tk.TrainOptions, {}, argv=["--epochs", 2]), {"max_steps": 9}).max_steps is None
    )


def test_a_dependent_default_acts_on_a_new_run_alone(monkeypatch, stopped):
    monkeypatch.setattr("sys.argv", ["pretrain_imagegpt.py"])
    kind = script_of("pretrain_imagegpt.py")["Options"]
    preset = dict(n_layers=7, n_clusters=9)
    new = tk.with_preset(tk.parse_options(kind, {}, argv=["--n-clusters", 4]), preset)
    resumed = tk.with_preset(tk.parse_options(kind, {}, argv=["--output-dir", stopped]), preset)
    assert [(each.n_layers, each.n_clusters) for each in (new, resumed)] == [(7, 4), (4, 4)]
    assert [tk.was_typed(resumed, "n_clusters", this_launch=now) for now in (False, True)] == [True, False]


@pytest.mark.parametrize("script", ["finetune_classifier.py", "pretrain_imagegpt.py", "train_vqvae.py", "train_var.py"])
def test_a_script_declares_the_defaults_that_it_has(monkeypatch, script):
    used = asdict(options_of(monkeypatch, script, "--data", "cifar10")) | {"output_dir": None}
    assert used == asdict(script_of(script)["Options"]())


def test_no_script_defaults_to_cifar10_where_its_original_would_not(monkeypatch):
    assert options_of(monkeypatch, "train_cifar.py", "--dataset-dir", "data/cifar100").data == "cifar100"
    with pytest.raises(tk.UserError, match="needs --data"):
        options_of(monkeypatch, "train_var.py")


@pytest.mark.parametrize("name", ["xs", "s", "m", "l"])
def test_smoke_shrinks_a_named_preset(monkeypatch, name):
    options = options_of(monkeypatch, "pretrain_imagegpt.py", "--smoke", "--config", name)
    assert (options.n_layers, options.hidden_size, options.max_steps, options.epochs) == (2, 32, None, 2)


def test_a_file_beats_smoke_and_a_flag_beats_the_file(monkeypatch, tmp_path):
    (file := tmp_path / "mine.yaml").write_text("n_layers: 3\nn_heads: 4\n")
    options = options_of(monkeypatch, "pretrain_imagegpt.py", "--smoke", "--config", file, "--n-heads", 1)
    assert (options.n_layers, options.n_heads, options.hidden_size) == (3, 1, 32)


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "train_cifar.py --lr 0.03 --recipe fast --data photos",
        "finetune_classifier.py --recipe fast",
        "pretrain_imagegpt.py --config mine.yaml --optimizer muon",
        "train_vqvae.py --recipe small",
        "train_var.py --optimizer muon --fp16 0 --token-cache tokens",
        "train_meta.py -mc mine.yaml -o tasks=2",
    ],
)
def test_a_folder_alone_resumes_its_run_from_any_directory(digit_folders, tmp_path, command):
    script, *flags = [*command.split(), "--smoke", "--max-steps", 3]
    shutil.copytree(digit_folders, tmp_path / "photos")
    (tmp_path / "mine.yaml").write_text("include: tf\n" if "meta" in script else "n_layers: 1\n")
    launch(script, *flags, "--output-dir", "whole", cwd=tmp_path)
    launch(script, *flags, "--output-dir", "run", "--stop-after", 1, cwd=tmp_path)
    (tmp_path / "mine.yaml").unlink()
    assert "resuming from step 1 of 3" in launch(script, "--output-dir", tmp_path / "run")
    assert_same_weights(tmp_path / "whole", tmp_path / "run")
    if "eval_only" in results(tmp_path / "run", "run.json")["options"]:
        launch(script, "--eval-only", "--init-from", tmp_path / "run", "--output-dir", tmp_path / "out")
        metric = "psnr" if "vqvae" in script else "loss"
        assert results(tmp_path / "out")[metric] == pytest.approx(results(tmp_path / "run")[metric], rel=1e-4)


@pytest.mark.parametrize("script", ["template.py", "../examples/segmentation.py"])
def test_a_run_in_its_default_folder_keeps_its_length(tmp_path, script):
    data = runpy.run_path(str(ROOT / "examples" / "segmentation.py"))["write_digits"](tmp_path)
    words = [script, "--data", data if "examples" in script else "digits", "--image-size", 8, "--width", 2]
    total = re.search(r"step 1 of (\d+)", launch(*words, "--epochs", 0.5, "--stop-after", 1, cwd=tmp_path))[1]
    assert f"resuming from step 1 of {total}\n" in launch(*words, cwd=tmp_path)


def test_a_script_that_does_not_look_for_its_run_gets_its_length_too(tmp_path):
    change = ("options = tk.set_up_training(accelerator, options)", "tk.start_job(accelerator, options)")
    words = [edited("template.py", tmp_path / "mine.py", change), "--data", "digits", "--image-size", 8]
    launch(*words, "--epochs", 1, "--stop-after", 1, cwd=tmp_path)
    assert "resuming from step 1 of 6\n" in launch(*words, cwd=tmp_path)


def test_an_option_that_a_script_adjusts_is_adjusted_once(tmp_path):
    change = ("    accelerator = Acc", "    options.lr *= 2\n    options.epochs /= 10\n    accelerator = Acc")
    script = edited("template.py", tmp_path / "mine.py", change)
    launch(script, "--smoke", "--stop-after", 1, "--output-dir", tmp_path / "run")
    launch(script, "--output-dir", tmp_path / "run")
    assert (results(tmp_path / "run", "run.json")["options"]["lr"], results(tmp_path / "run")["steps"]) == (0.006, 10)


def test_the_command_that_a_stop_prints_resumes_from_any_directory(tmp_path):
    output = launch("template.py", "--smoke", "--max-steps", 4, "--stop-after", 2, cwd=tmp_path)
    _, *words = shlex.split(output.partition("To resume, run:")[2])
    assert "resuming from step 2 of 4" in launch(*words)
    assert [results(run)["steps"] for run in tmp_path.glob("runs/*")] == [4]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    launch(
        "pretrain_imagegpt.py",
        "--data",
        "digits",
        "--image-size",
        4,
        "--n-clusters",
        4,
        "--stop-after",
        1,
        "--output-dir",
        folder,
    )
    return folder


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        ("pretrain_imagegpt.py", "--n-layers 1", "--n-layers was 4, is now 1"),
        ("pretrain_imagegpt.py", "--smoke", "--smoke was False, is now True"),
        ("pretrain_imagegpt.py", "--config s", "--config was None, is now s"),
        ("pretrain_imagegpt.py", f"--config {ROOT}/configs/imagegpt/s.yaml", "--hidden-size was 64, is now 512"),
        ("train_cifar.py", "", "is a run of pretrain_imagegpt"),
    ],
)
def test_what_contradicts_a_run_is_refused_before_any_data_is_read(monkeypatch, stopped, script, flags, cause):
    with pytest.raises(tk.UserError, match=cause):
        options_of(monkeypatch, script, *flags.split(), "--output-dir", stopped)


def help_of(kind, capsys, flag="--help"):
    with pytest.raises(SystemExit):
        tk.parse_options(kind, {}, argv=[flag])
    return capsys.readouterr().out


def test_help_opens_with_the_description_and_then_the_scripts_own_flags(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "120")
    template = script_of("template.py")
    monkeypatch.setattr("__main__.__doc__", template["__doc__"])
    text = help_of(template["Options"], capsys)
    description, own, *groups = re.split(r"\n.* options:\n", text)
    assert description.strip() == template["__doc__"].strip() and len(text.splitlines()) < 35
    assert re.findall(r"^  --(\w+)", own, re.MULTILINE) == ["lr", "width", "shift"] and len(groups) == 1
    assert len(re.findall(r"^  --", groups[0], re.MULTILINE)) == 13  # with --help-all


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_all_has_each_flag_that_a_script_takes_and_no_other(script, capsys):
    kind = script_of(script)["Options"]
    text = help_of(kind, capsys, "--help-all")
    shown = {
        name for name in re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) if not name.startswith(("--no-", "--help"))
    }
    own = {tk.flag(spec.name) for spec in fields(kind) if spec.init and spec.name not in kind.omitted}
    assert shown == own | {"--config"}
    assert "default: None" not in text and ("--dist-backend" in text) == issubclass(kind, tk.TrainOptions)


def test_an_omitted_flag_is_named_as_such():
    @dataclass
    class Options(tk.DataOptions):
        omitted = ("class_depth",)

    with pytest.raises(tk.UserError, match="--class-depth does not apply to this script"):
        tk.parse_options(Options, {}, argv=["--class_depth", "2"])
