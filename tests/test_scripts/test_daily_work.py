"""Trackers, settings in results, labelled grids, own data for the meta-learners and VAR, and mistyped flags."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from launching import FAKE_TRACKERS, contents, launch, refusal, results
from PIL import Image

import trainkit as tk
from models.imagegpt import ImageGPT, ImageGPTConfig
from models.quantiser import VQVAEConfig
from models.var import VAR, VARConfig
from models.vqvae import VQVAE
from trainkit.tasks.imagegpt.checkpoint_format import load_imagegpt, save_imagegpt


def test_a_resumed_run_continues_its_tracker_runs_and_results_carry_their_settings(tmp_path):
    def started(folder, *more):
        flags = ["--smoke", "--max-steps", 4, "--lr", 0.003, "--report-to", "wandb", "mlflow", *more]
        lines = launch("template.py", *flags, "--output-dir", tmp_path / folder, prelude=FAKE_TRACKERS).splitlines()
        pairs = (line.split(" ", 1) for line in lines if line.startswith(("wandb ", "mlflow ")))
        return {kind: json.loads(settings) for kind, settings in pairs}

    names = ["--project", "flowers", "--run-name", "first try"]
    first, second, other = started("a", *names, "--stop-after", 2), started("a"), started("b", *names)
    assert first["wandb"] == second["wandb"] and first["wandb"]["resume"] == "allow"
    assert (first["wandb"]["project"], first["wandb"]["name"]) == ("flowers", "first try")
    assert (second["mlflow"]["run_id"], second["mlflow"]["run_name"]) == (first["mlflow"]["id"], "first try")
    assert all(other[kind]["id"] != first[kind]["id"] for kind in first)

    launch("sample_imagegpt.py", "--smoke", "--top-k", 3, "--output-dir", tmp_path / "samples")
    trained, sampled = (
        json.loads((tmp_path / name / "results.json").read_text())["settings"] for name in ("a", "samples")
    )
    assert (trained["script"], trained["max_steps"], trained["precision"], sampled["top_k"]) == (
        "template",
        4,
        "fp32",
        3,
    )


def test_a_caption_lies_above_its_image_and_leaves_the_pixels_alone(tmp_path):
    images = torch.randint(256, (3, 3, 96, 96), dtype=torch.uint8)
    tk.plot_captioned(images, [["cat"], [""], ["cat"]], tmp_path / "grid.png", columns=3)
    cells = np.asarray(Image.open(tmp_path / "grid.png")).reshape(112, 3, 98, 3)
    np.testing.assert_array_equal(cells[14:110, :, :96].transpose(1, 3, 0, 2), images)
    assert cells[:14, 1].min() == 255 and cells[:14, 0].min() < 100 and (cells[:14, 0] == cells[:14, 2]).all()


@pytest.mark.long
def test_ten_classes_get_the_flags_that_fit_and_the_run_scores_other_data(digit_folders, tmp_path):
    for digit in range(10):
        for place, file in enumerate(sorted((digit_folders / str(digit)).iterdir())[:14]):
            folder = tmp_path / "own" / str(digit) if place < 7 else tmp_path / "other" / f"new {digit}"
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    run = tmp_path / "run"
    flags = ["-mc", "pn", "--data", tmp_path / "own", "--image-size", 16, "-l", run, "--batch-size", 1]
    advice = refusal("train_meta.py", *flags, "-o", "max_train_steps=2|eval_iters=1|eval_batch_size=2")
    assert advice.endswith("eval_batch_size=2|tasks=5|train_shots=4|test_shots=3'")
    launch("train_meta.py", *flags, *shlex.split(advice.partition(": use ")[2]))

    output = launch("meta_train_score.py", "-l", run, "--meta-test")
    scores = results(run, "meta_train_scores.json")
    (line,) = [line for line in output.splitlines() if line.startswith("meta-test ")]
    assert line.split()[1:4] == [f"{scores['acc/test']:.4g}", "±", f"{scores['acc_ci95/test']:.2g}"]
    assert Image.open(run / "episode.png").size == (7 * 98, 5 * 112)

    before = contents(run)
    other = ["-l", run, "--data", tmp_path / "other"]
    assert refusal("meta_train_score.py", *other, "--tasks", 12).endswith("use --tasks 10")
    launch("meta_train_score.py", *other, "--tasks", 10, processes=2)
    (scored,) = map(results, (run / "evaluations").iterdir())
    assert scored["acc/test"] > 0.3 and "acc/train" not in scored and len(scored["acc_by_task/test"]) == 10
    assert before.items() <= contents(run).items()


def test_var_in_paints_a_folder_and_is_told_which_classes_were_trained(tmp_path):
    vae = VQVAE(VQVAEConfig(64, 8, 32, (1, 2), 1, (1, 2, 3, 4)))
    torch.nn.init.normal_(vae.quantize.embedding.weight, std=0.2)
    var = VAR(VARConfig(1000, depth=1, embed_dim=64, num_heads=1, patch_nums=(1, 2, 3, 4), vocab_size=64, z_channels=8))
    torch.save({"trainer": {"var_wo_ddp": var.state_dict(), "vae_local": vae.state_dict()}}, tmp_path / "last.pth")

    def sampled(name, *flags, processes=1):
        words = ["--model", "last.pth", "--samples", 5, "--output-dir", name, *flags]
        return launch("sample_var.py", *words, cwd=tmp_path, processes=processes)

    words = ["sample_var.py", "--model", "last.pth"]
    assert "--trained-classes 1000" in refusal(*words, cwd=tmp_path)
    assert "class 3 would give noise" in refusal(*words, "--trained-classes", 3, "--classes", 1, 3, cwd=tmp_path)
    assert "warning" not in sampled("told", "--trained-classes", "cat", "dog", "owl")
    assert sorted(path.parent.name for path in tmp_path.glob("told/samples/*/*")) == ["cat", "cat", "dog", "dog", "owl"]
    assert Image.open(tmp_path / "told" / "grid.png").size == (5 * 98, 112)

    for name in "ab":
        tk.save_image(torch.randint(256, (3, 8, 8), dtype=torch.uint8), tmp_path / "photos" / f"{name}.png")
    box = ["--box", 0.5, 0, 1, 1]
    sampled("both", "--inpaint", "photos", *box, processes=2)
    shutil.copy(tmp_path / "photos" / "b.png", tmp_path / "photos" / "a.png")
    sampled("twins", "--inpaint", "photos", *box)
    names = sorted(path.name for path in tmp_path.glob("both/samples/none/*"))
    assert names == [f"{index:06}-{'ab'[index // 5]}.png" for index in range(10)]
    both, twins = (
        np.stack([Image.open(tmp_path / run / "samples" / "none" / n) for n in names]) for run in ("both", "twins")
    )
    gaps = np.abs(both.astype(int) - twins).max((1, 2, 3))
    assert gaps[5:].max() <= 1 < gaps[:5].min()  # each follows its own original


def test_imagegpt_reads_shards_and_a_classifiers_checkpoint(tmp_path):
    model = ImageGPT(ImageGPTConfig(4, 8, 32, 2, 2)).eval()
    torch.nn.init.normal_(model.lm_head.weight)
    save_imagegpt(model, tmp_path / "whole")
    kinds = {"shards": hf.ImageGPTForCausalImageModeling, "classifier": hf.ImageGPTForImageClassification}
    for name, kind in kinds.items():
        kind.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / name, max_shard_size="30KB")
        shutil.copy(tmp_path / "whole" / "preprocessor_config.json", tmp_path / name)
    assert len(list(tmp_path.glob("shards/model-*.safetensors"))) > 2
    tokens = torch.randint(8, (2, 16))
    torch.testing.assert_close(load_imagegpt(tmp_path / "shards")(tokens), model(tokens))
    torch.testing.assert_close(load_imagegpt(tmp_path / "classifier").features(tokens), model.features(tokens))
    assert "cannot sample" in refusal("sample_imagegpt.py", "--model", tmp_path / "classifier")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("--epoch", "--epochs"), ("--bacth_size=3", "--batch-size"), ("--output", "--output-dir"), ("-seed", "--seed")],
)
def test_a_mistyped_flag_gets_the_nearest_right_one(typed, meant):
    with pytest.raises(tk.UserError, match=f"did you mean {meant}\\?"):
        tk.parse_options(tk.TrainOptions, {}, argv=[typed, "3"])
