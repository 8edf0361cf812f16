"""The walk-throughs, run from their pages in their --smoke form."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from launching import ROOT, assert_same_weights, launch, patched, results
from scipy.stats import ttest_rel

# What --smoke brings of its own: a model that needs no download, and a rendered capture.
BUILT_IN = r" --model facebook/dinov2-small| --image-size 112| --data my_capture| --features \S+ --feature-size 56"
TINY = {"--image-size 16 --max-steps 300 --eval-every 50": "--image-size 8 --max-steps 2 --eval-every 1 --samples 8"}
FOUR_GPUS = "accelerate launch --config_file accelerate_configs/4gpu.yaml "


def run_command(line, folder):
    """Forked, as test_launchers.py runs the real launcher with that config."""
    program, *words = shlex.split(re.sub(BUILT_IN, "", line.replace(FOUR_GPUS, "python ")))
    if program == "cp":
        return shutil.copy(ROOT / words[0], folder / words[1])
    assert program == "python", line
    if words[0] == "-m":
        return launch(ROOT.joinpath(*words[1].split("."), "__main__.py"), *words[2:], cwd=folder)
    script = (ROOT if words[0].startswith("scripts/") else folder) / words[0]
    smoke = [] if script.name == "compare_runs.py" else ["--smoke"]
    return launch(script, *words[1:], *smoke, cwd=folder, processes=4 if FOUR_GPUS in line else 1, plots=True)


def follow(name, folder):
    """Returns what the page's commands printed."""
    page = (ROOT / "docs" / f"walkthrough-{name}.md").read_text()
    outputs = []
    for kind, block in re.findall(r"```(sh|python|diff)\n(.*?)```", page, re.DOTALL):
        if kind == "diff":
            patched(folder / "mine.py", block, folder / "mine.py")
        elif kind == "python":
            for full, tiny in TINY.items():
                block = block.replace(full, tiny)
            (folder / "snippet.py").write_text(block)
            outputs.append(launch(folder / "snippet.py", cwd=folder))
        elif loop := re.fullmatch(r"for run in (\S+); do\n(.*)\ndone\n", block.replace("\\\n", "")):
            for run in sorted(folder.glob(loop[1])):
                outputs.append(run_command(loop[2].replace("$run", str(run.relative_to(folder))), folder))
        else:
            outputs += [run_command(line, folder) for line in block.replace("\\\n", "").splitlines()]
    return outputs


@pytest.fixture
def folder(tmp_path, digit_folders):
    shutil.copytree(digit_folders, tmp_path / "my_photos")
    shutil.copytree(digit_folders / "7", tmp_path / "new_photos")
    return tmp_path


def test_the_pipeline_gives_the_class_that_the_script_predicted(folder):
    *_, printed = follow("classifier", folder)
    photo, label = re.search(r"new_photos/(\S+) \[\{'label': '(\d)'", printed).groups()
    assert re.search(rf"\b{photo},{label},", (folder / "runs/predictions/predictions.csv").read_text())

    run = folder / "runs/classifier"
    assert (run / "model/model.safetensors").stat().st_mode == (run / "model/config.json").stat().st_mode
    mistakes = list(csv.DictReader((run / "pictures/mistakes.csv").read_text().splitlines()))
    assert mistakes and all(Path(row["file"]).parent.name == row["label"] != row["class"] for row in mistakes)


@pytest.mark.long
def test_the_edited_template_trains_alike_on_one_process_and_on_four(folder):
    _, verdicts, *_ = follow("template", folder)
    assert verdicts.count(": ok - ") == 3 and verdicts in (ROOT / "docs/walkthrough-template.md").read_text()
    assert_same_weights(folder / "runs/one", folder / "runs/four", tolerance=1e-4)
    with pytest.raises(AssertionError):
        assert_same_weights(folder / "runs/plain", folder / "runs/four", tolerance=1e-4)


@pytest.mark.long
def test_the_photos_end_as_a_mesh(tmp_path):
    follow("mesh", tmp_path)
    assert results(tmp_path / "runs/posed")["placed"] == 8
    assert len(trimesh.load(tmp_path / "runs/mesh/mesh.glb").to_mesh().faces) > 100
    assert (tmp_path / "runs/mesh/orbit.gif").exists() and (tmp_path / "runs/posed/cameras.png").exists()


@pytest.mark.long
def test_a_sweep_ends_as_a_table_with_a_sample_score_in_each_row(folder):
    *_, listed, _ = follow("paper", folder)
    assert listed.count(" mine.py --data my_photos") == 8
    rows = list(csv.DictReader((folder / "paper/comparison.csv").read_text().splitlines()))
    assert [(row["label"], row["width"], row["lr"]) for row in rows][1:3] == [
        ("small, fast", "8", "0.01"),
        ("wide, slow", "16", "0.001"),
    ]
    for metric, inner, stored_name in (("val_loss", ".", "loss"), ("fd", "score", "fd")):
        runs = [[folder / f"runs/flow/{row['width']}-{row['lr']}-{seed}" for seed in (0, 1)] for row in rows]
        values = np.array([[results(run / inner)[stored_name] for run in seeds] for seeds in runs])
        assert [float(row[metric]) for row in rows] == pytest.approx(values.mean(1))
        assert [float(row[f"{metric}_std"]) for row in rows] == pytest.approx(values.std(1, ddof=1))
        for row, own in zip(rows[1:], values[1:], strict=True):
            ends = [float(row[f"{metric}_difference_{end}"]) for end in ("low", "high")]
            assert ends == pytest.approx(ttest_rel(own, values[0]).confidence_interval())
