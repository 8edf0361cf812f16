import json
import math
import shutil

import pytest
import torch
from launching import Job, contents, launch, metrics, refusal, results, tiny_vit
from PIL import Image

import trainkit as tk
from models.triplane.cameras import RIGS, frontal_camera
from models.triplane.model import Triplane
from trainkit.tasks.triplane.eg3d_dataset import read_views, scene_views

SCRIPT = tiny_vit()
AFTER_PREPARE = """
import accelerate
prepare = accelerate.Accelerator.prepare
def faulty(self, model, optimizer):
    {before}
    net, optimizer = prepare(self, model, optimizer)
    {after}
    return net, optimizer
accelerate.Accelerator.prepare = faulty
"""


def fault(before="pass", after="pass"):
    return AFTER_PREPARE.format(before=before, after=after)


def on_output(change):
    return fault(after=f"net.register_forward_hook(lambda _, __, views: views._replace({change}) if RANK else None)")


FAULTS = {
    "same_weights_before": fault(after="model.positions.data[0, 0] += 1e-6 * RANK"),
    "same_weights_after": fault(after="optimizer.param_groups[0]['lr'] *= 1 + RANK"),
    "finite_outputs": on_output("depth=views.depth * torch.nan"),
    "output_shape": on_output("image=views.image[None]"),
    "finite_gradients": fault(after="model.positions.register_hook(lambda g: g * torch.nan if RANK else g)"),
    "every_parameter_has_a_gradient": fault(before="model.unused = torch.nn.Linear(1, 1)"),
    "gradients_are_the_mean": fault(after="net = model"),
    "mixed_precision": """
from torch.nn import functional
softplus = functional.softplus
functional.softplus = lambda x: softplus(x) + 3 * (RANK and x.dtype == torch.bfloat16)
""",
}


@pytest.fixture
def folder(tmp_path):
    """Twelve views of the scene, in EG3D's format."""
    views, labels = scene_views(RIGS["ffhq"], 16, False), []
    for index in range(12):
        tk.save_image(views.images[index], tmp_path / "views" / "00000" / f"{index:02}.png")
        labels.append([f"00000/{index:02}.png", views.cameras[index].tolist()])
    (tmp_path / "views" / "dataset.json").write_text(json.dumps({"labels": labels}))
    return tmp_path / "views"


def test_a_healthy_job_passes_every_check_and_describes_its_processes(tmp_path):
    flags = ["--smoke", "--cfg", "afhq", "--sr-module", "conv", "--mixed-precision", "bf16", "--batch-size", 4]
    launch(SCRIPT, *flags, "--output-dir", tmp_path, processes=2)
    found = results(tmp_path)
    assert found["checks"] == dict.fromkeys(FAULTS, True) and found["image_shape"] == [2, 3, 16, 16]
    assert [process["rank"] for process in found["processes"]] == [0, 1] and found["allreduce_gb_per_second"] > 0
    assert (tmp_path / "render.png").exists()


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTS)
def test_each_check_fails_on_its_fault(name, tmp_path):
    job = Job(SCRIPT, "--smoke", "--output-dir", tmp_path, processes=2, prelude=FAULTS[name]).wait(as_launcher=False)
    assert job.codes == [1, 1] and name in job.output.partition("error: failed checks")[2], job.output
    assert not results(tmp_path)["checks"][name]


@pytest.mark.long
def test_every_option_of_the_original_changes_the_loss(tmp_path):
    changes = ["", "--density_reg 0", "--density_reg_every 1", "--density_reg_p_dist 0.1", "--reg_type l1-alt"]
    changes += ["--decoder_lr_mul 9", "--c_scale 0", "--c_scale 3", "--cfg shapenet", "--plane-axes eg3d"]
    for index, change in enumerate(changes):
        launch(SCRIPT, "--smoke", "--image-size", 4, *change.split(), "--output-dir", tmp_path / str(index))
    losses = [results(tmp_path / str(index))["losses"] for index in range(len(changes))]
    assert len(set(map(tuple, losses))) == len(changes)
    assert losses[0][0] - losses[1][0] == pytest.approx(4 * (losses[2][0] - losses[1][0]), rel=1e-2)


def test_a_fit_learns_scores_each_view_once_and_is_not_overwritten(tmp_path):
    flags = ["--smoke", "--fit-steps", 96, "--batch-size", 6, "--log-every", 8, "--lr", 5e-3, "--output-dir", tmp_path]
    launch(SCRIPT, *flags, processes=3)
    model, held = tk.load_model(tmp_path, Triplane), scene_views(RIGS["ffhq"], 16, False).split("cpu")[1]
    images = model(model.tokens, held.cameras, frontal_camera(model.config)).image
    error = ((images + 1) / 2 - held.images / 255).square().mean().item()
    assert results(tmp_path)["psnr"] == pytest.approx(-10 * math.log10(error), abs=0.02)
    assert results(tmp_path)["examples"] == 10 and metrics(tmp_path)[-1]["loss"] < 0.6 * metrics(tmp_path)[0]["loss"]
    assert Image.open(tmp_path / "pictures" / "orbit.gif").n_frames == 24
    before = contents(tmp_path)
    assert "is finished" in launch(SCRIPT, *flags) and contents(tmp_path) == before


def test_a_folder_is_fitted_and_reads_the_same_however_it_was_saved(folder, tmp_path):
    launch(SCRIPT, "--smoke", "--fit-steps", 2, "--data", folder, "--sr-module", "conv", "--log-dir", tmp_path / "run")
    assert results(tmp_path / "run")["examples"] == 1
    clean, labels = read_views(folder, 16, 1), results(folder, "dataset.json")["labels"]
    assert torch.equal(clean.images, scene_views(RIGS["ffhq"], 16, False).images[:12])
    windows = [[name.replace("/", "\\"), camera] for name, camera in reversed(labels)]
    (folder / "dataset.json").write_text(json.dumps({"labels": windows}), "utf-8-sig")
    for path in (folder, shutil.make_archive(tmp_path / "views", "zip", folder)):
        views = read_views(path, 16, 1)
        torch.testing.assert_close((views.images, views.cameras), (clean.images, clean.cameras))
        assert views.names == clean.names


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda labels: None, 'needs "labels"'),
        (lambda labels: labels[1:], "00000/00.png has no label"),
        (lambda labels: [*labels, ["gone.png", labels[0][1]]], "lists gone.png"),
        (lambda labels: [*labels, ["../out.png", labels[0][1]]], "inside the folder"),
        (lambda labels: [[labels[0][0], [0] * 25], *labels[1:]], "00000/00.png.*focal"),
        (lambda labels: [[labels[0][0], "none"], *labels[1:]], "label of 00000/00.png"),
        (lambda labels: [*labels, 7], "label 13"),
    ],
)
def test_a_malformed_dataset_json_is_named(folder, spoil, cause):
    (folder / "dataset.json").write_text(json.dumps({"labels": spoil(results(folder, "dataset.json")["labels"])}))
    with pytest.raises(tk.UserError, match=cause):
        read_views(folder, 16, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--camera", *[0] * 25], "focal lengths"),
        (["--decoder_lr_mul", 0], "must be above 0"),
        (["--data", "views"], "add --fit-steps"),
    ],
)
def test_bad_input_gets_one_line(flags, cause):
    assert cause in refusal(SCRIPT, "--smoke", *flags)
