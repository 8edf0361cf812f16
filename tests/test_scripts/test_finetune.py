"""finetune_classifier.py, on tiny models that are built from configs."""

import csv
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from backbones import MODELS, saved
from huggingface_hub import ModelCard
from launching import assert_same_weights, launch, metrics, refusal, results, weights
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

from trainkit.data.images import Framing, read_square
from trainkit.errors import UserError
from trainkit.tasks.classification.backbones import build_classifier, open_pretrained
from trainkit.tasks.classification.features import extractor_of
from trainkit.tasks.classification.heads import FeatureSet, fit_head, some_of_each

SCRIPT = "finetune_classifier.py"


@pytest.fixture(scope="module")
def photos(digit_folders, tmp_path_factory):
    """Oblong, smooth and uneven: three classes, of which one is rare in training."""
    root = tmp_path_factory.mktemp("photos")
    for digit, name, trained in [("0", "=zero", 18), ("1", "<b>one", 18), ("7", "sept é", 4)]:
        for place, file in enumerate(sorted((digit_folders / digit).iterdir())[: trained + 10]):
            folder = root / ("train" if place < trained else "val") / name
            folder.mkdir(parents=True, exist_ok=True)
            Image.open(file).convert("RGB").resize((60, 40), Image.Resampling.BICUBIC).save(folder / file.name)
    return root


@pytest.mark.parametrize("side", [None, 48])
@pytest.mark.parametrize("kind", MODELS)
def test_the_input_and_the_logits_are_those_of_transformers(kind, side, tmp_path):
    source = open_pretrained(str(saved(kind, tmp_path)), side)
    model = build_classifier(source, ["a", "b", "c"])
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(2, 3, 3), dtype=np.uint8))
    photo = photo.resize((300, 200), Image.Resampling.BICUBIC)
    pixels = torch.tensor(read_square(np.asarray(photo), Framing(**source.framing))).permute(2, 0, 1)[None]

    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    logits = model(pixels)
    theirs = source.processor(photo, return_tensors="pt")["pixel_values"]
    assert theirs.shape[-1] == (side or 32)
    assert (seen[0] - theirs).abs().mean() < 0.01 * (theirs.max() - theirs.min())
    torch.testing.assert_close(model(model.features(pixels)), logits)
    assert len(model.heads) == (2 if kind == "distilled" else 1)


@pytest.mark.parametrize(("kind", "classes"), [("distilled", 2), ("resnet", 4), ("imagegpt", 3)])
def test_the_head_is_a_logistic_regression(accelerator, kind, classes, tmp_path):
    model = build_classifier(open_pretrained(str(saved(kind, tmp_path))), list("abcd"[:classes]))
    labels = torch.arange(60) % classes
    features = 3 + 50 * (torch.randn(60, model.width) + torch.randn(classes, model.width)[labels] / 3)
    fit_head(accelerator, model, FeatureSet(features, labels, labels), balanced=False)
    inputs = (features / features.var(0, correction=0).sum().sqrt()).double().numpy()
    theirs = LogisticRegression(C=10, fit_intercept=kind != "imagegpt", tol=1e-9, max_iter=999).fit(inputs, labels)
    np.testing.assert_allclose(model(features).softmax(1).detach(), theirs.predict_proba(inputs), atol=1e-3)


def test_a_large_set_gives_each_class_its_share_of_the_regression():
    labels = torch.tensor([0] * 30_000 + [1] * 50)
    assert some_of_each(FeatureSet(labels, labels, labels)).labels.bincount().tolist() == [10_000, 50]


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("dinov2", "--ema 0.5"),
        ("vit", "--image-size 48"),
        ("resnet", "--freeze --max-device-gib 0"),
        ("timm-vit", "--image-size 48"),
        ("imagegpt", ""),
    ],
)
def test_a_run_resumes_without_its_source_and_the_pipeline_gives_its_figures(kind, flags, photos, tmp_path):
    run = tmp_path / "run"
    source = saved(kind, tmp_path / "source")
    flags = ["--model", source, "--data", photos, "--max-steps", 4, "--batch-size", 64, *flags.split()]
    assert "batch is larger" in launch(SCRIPT, *flags, "--output-dir", run, "--stop-after", 2, processes=2)
    shutil.rmtree(source)
    assert "resuming from step 2" in launch(SCRIPT, *flags, "--output-dir", run)

    files = sorted(photos.glob("val/*/*"))
    answers = hf.pipeline("image-classification", str(run / "model"), device="cpu")([str(file) for file in files])
    right = np.array([answer[0]["label"] == file.parent.name for answer, file in zip(answers, files, strict=True)])
    chances = [{each["label"]: each["score"] for each in answer} for answer in answers]
    loss = -np.mean([np.log(chance[file.parent.name]) for chance, file in zip(chances, files, strict=True)])
    assert results(run)["accuracy"] == pytest.approx(right.mean(), abs=0.04) and right.mean() > 1 / 3
    assert results(run)["loss"] == pytest.approx(loss, abs=0.03)
    card = ModelCard.load(run / "model" / "README.md")
    assert r"- \<b\>one" in card.text
    assert card.data.eval_results[0].metric_value == results(run)["accuracy"]
    assert str(tmp_path) not in card.content + (run / "model" / "config.json").read_text()


def test_the_figures_follow_from_the_predictions(digit_folders, tmp_path):
    for digit, count in enumerate([3, 9, 9, 9, 9, 9, 20, 9]):
        for place, file in enumerate(sorted((digit_folders / str(digit)).iterdir())[: 3 + count]):
            folder = tmp_path / "data" / ("train" if place < 3 else "val") / str(digit)
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    flags = ["--smoke", "--data", "data", "--max-steps", 1]
    launch(SCRIPT, *flags, "--output-dir", "run", cwd=tmp_path)
    launch(
        SCRIPT, "--model", "run", "--data", "data", "--eval-only", "--output-dir", "again", cwd=tmp_path, processes=3
    )
    launch(SCRIPT, "--model", "run", "--predict", "data/val", "--output-dir", "out", cwd=tmp_path)

    rows = list(csv.DictReader((tmp_path / "out" / "predictions.csv").read_text().splitlines()))
    true = np.array([row["file"].split("/")[-2] for row in rows])
    said = np.array([row["class"] for row in rows])
    recalls = {name: (said[true == name] == name).mean() for name in "01234567"}
    classify = hf.pipeline("image-classification", str(tmp_path / "run" / "model"), device="cpu")
    fives = [[each["label"] for each in classify(str(tmp_path / row["file"]))] for row in rows]
    for folder in (tmp_path / "run", tmp_path / "again"):
        scores = results(folder)
        assert scores["accuracy"] == pytest.approx((true == said).mean()) and scores["accuracy"] < 1
        assert scores["balanced_accuracy"] == pytest.approx(np.mean(list(recalls.values())))
        assert scores["top5_accuracy"] == pytest.approx(np.mean([a in b for a, b in zip(true, fives, strict=True)]))
        assert {name: each["recall"] for name, each in scores["classes"].items()} == pytest.approx(recalls)
        assert scores["classes"]["6"]["precision"] == pytest.approx((true[said == "6"] == "6").mean())
        assert Image.open(next(folder.rglob("mistakes.png"))).width > 100


COUNT_IMAGES = """
from models.classifier import Classifier
logits = Classifier._logits
Classifier._logits = lambda self, images: (print("saw", len(images), flush=True), logits(self, images))[1]
"""


def test_a_frozen_backbone_sees_each_image_once_and_stays_as_it_was(photos, tmp_path):
    source = saved("resnet", tmp_path / "source")
    flags = ["--model", source, "--data", photos, "--freeze", "--output-dir", tmp_path / "run"]
    seen = []
    for more in (["--stop-after", 3], []):
        output = launch(SCRIPT, *flags, *more, prelude=COUNT_IMAGES, env={"XDG_CACHE_HOME": tmp_path})
        seen.append(sum(int(line[4:]) for line in output.splitlines() if line.startswith("saw ")))
    assert seen == [2 + 4 + 70, 2 + 4]  # two find the head and the unused parameters, and four make known answers
    before, after = load_file(source / "model.safetensors"), weights(tmp_path / "run")
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "classifier.1.bias",
        "classifier.1.weight",
    ]


def test_the_fast_recipe_adapts_batch_norm_and_leaves_the_first_layers_alone(photos, tmp_path):
    flags = ["--model", saved("resnet", tmp_path / "base"), "--data", photos, "--recipe", "fast", "--ema", 0.5]
    launch(SCRIPT, *flags, "--max-steps", 4, "--output-dir", tmp_path / "one", "--grad-accum", 2)
    launch(SCRIPT, *flags, "--max-steps", 4, "--output-dir", tmp_path / "two", "--stop-after", 1, processes=2)
    launch(SCRIPT, *flags, "--max-steps", 4, "--output-dir", tmp_path / "two", processes=2)
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-3)
    before, after = load_file(tmp_path / "base" / "model.safetensors"), weights(tmp_path / "one")
    moved = {name for name in before if "classifier" not in name and not torch.allclose(before[name], after[name])}
    assert "resnet.embedder.embedder.convolution.weight" not in moved
    assert "resnet.encoder.stages.1.layers.0.layer.0.convolution.weight" in moved
    assert {name for name in before if "running_mean" in name} <= moved
    launch(SCRIPT, "--eval-only", "--model", tmp_path / "one", "--data", photos, "--output-dir", tmp_path / "again")
    assert results(tmp_path / "again")["loss"] == pytest.approx(results(tmp_path / "one")["loss"], rel=1e-4)


def test_each_option_changes_the_loss_and_balance_is_the_mean_over_classes(photos, tmp_path):
    flags = ["--smoke", "--data", photos, "--max-steps", 1, "--batch-size", 40]
    losses = []
    for more in ["", "--flip", "--crop-scale 0.2", "--rand-augment 9", "--mixup 9", "--label-smoothing 0.2"]:
        launch(SCRIPT, *flags, *more.split(), "--output-dir", tmp_path / f"run{more}")
        losses.append(metrics(tmp_path / f"run{more}")[0]["loss"])
    assert len(set(losses)) == len(losses)

    launch(
        SCRIPT,
        *flags,
        "--freeze",
        "--balance",
        "--lr",
        1e-12,
        "--output-dir",
        tmp_path / "even",
    )
    source = open_pretrained(str(tmp_path / "even"))
    model = build_classifier(source)
    means = []
    for label, name in enumerate(source.classes):
        squares = [read_square(file, Framing(**source.framing)) for file in (photos / "train" / name).iterdir()]
        logs = model(torch.tensor(np.stack(squares)).permute(0, 3, 1, 2)).log_softmax(1)
        means.append(-(0.9 * logs[:, label].mean() + 0.1 * logs.mean()).item())
    assert metrics(tmp_path / "even")[0]["loss"] == pytest.approx(np.mean(means), rel=1e-3)


def test_the_saved_model_is_the_running_mean_of_the_weights(tmp_path):
    flags = ["--smoke", "--max-steps", 2, "--backbone-lr", 0.01]
    launch(SCRIPT, *flags, "--ema", 0.2, "--save-every", 1, "--output-dir", tmp_path / "mean")
    first, second = (tmp_path / "mean" / "checkpoints" / f"step-{step}" for step in (1, 2))
    name = "network.classifier.weight"
    before = torch.load(first / "custom_checkpoint_0.pkl")[name]
    expected = 0.2 * before + 0.8 * load_file(second / "model.safetensors")[name]
    torch.testing.assert_close(weights(tmp_path / "mean")["classifier.weight"], expected)
    launch(SCRIPT, *flags, "--ema", 0.2, "--max-device-gib", 0, "--output-dir", tmp_path / "streamed")
    assert_same_weights(tmp_path / "mean", tmp_path / "streamed")


def test_a_model_that_cannot_serve_gets_one_line(tmp_path):
    hf.BertConfig().save_pretrained(tmp_path / "text")
    assert "bert model, for which transformers has no image" in refusal(SCRIPT, "--model", tmp_path / "text")
    assert "could not be fetched from the hub" in refusal(SCRIPT, "--model", "nobody/nothing", processes=2)
    assert "give --model" in refusal(SCRIPT)
    assert "--mixup cannot act" in refusal(SCRIPT, "--smoke", "--freeze", "--mixup", 0.2)

    with pytest.raises(UserError, match="only its own 8 pixels"):
        open_pretrained(str(saved("imagegpt", tmp_path / "gpt")), 16)
    file = saved("vit", tmp_path / "vit") / "model.safetensors"
    save_file({"unrelated": torch.ones(1)}, file, metadata={"format": "pt"})
    with pytest.raises(UserError, match=r"lacks \d+ weights"):
        build_classifier(open_pretrained(str(file.parent)), ["a", "b"])
    file.write_bytes(b"cut")
    with pytest.raises(UserError, match="cannot load"):
        build_classifier(open_pretrained(str(file.parent)), ["a", "b"])


def test_an_average_of_the_weights_is_not_scored_on_its_training_images(digit_folders, tmp_path):
    launch(SCRIPT, "--smoke", "--data", digit_folders, "--ema", 0.9, "--max-steps", 2, "--output-dir", tmp_path / "run")
    published = shutil.copytree(tmp_path / "run" / "model", tmp_path / "published")
    launch(SCRIPT, "--eval-only", "--model", published, "--data", digit_folders, "--output-dir", tmp_path / "out")
    scores = [(results(tmp_path / name)["examples"], results(tmp_path / name)["accuracy"]) for name in ("run", "out")]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("change", ["statistics", "config", "head"])
def test_cached_features_belong_to_one_backbone(tmp_path, change):
    def identity(classes):
        return extractor_of(build_classifier(open_pretrained(str(tmp_path)), classes)).identity

    saved("resnet", tmp_path)
    before = identity(["a", "b"])
    if change == "statistics":
        state = load_file(tmp_path / "model.safetensors")
        state["resnet.embedder.embedder.normalization.running_var"][-1] = 2
        save_file(state, tmp_path / "model.safetensors", metadata={"format": "pt"})
    elif change == "config":
        hf.ResNetConfig.from_pretrained(tmp_path, hidden_act="gelu").save_pretrained(tmp_path)
    assert (identity(["c", "d", "e"]) == before) == (change == "head")


@pytest.mark.parametrize("size", [(41, 40), (43, 40), (40, 47), (90, 55)])
@pytest.mark.parametrize(
    "settings", [{}, dict(crop_pct=0.82), dict(crop_pct=0.91), dict(crop_mode="border"), dict(crop_pct=1.15)]
)
def test_crops_and_padding_are_timms_to_the_pixel(tmp_path, settings, size):
    network = timm.create_model("test_resnet", num_classes=3)
    config = dict(input_size=(3, 32, 32), crop_pct=0.8, interpolation="bicubic") | settings
    network.pretrained_cfg = network.pretrained_cfg | config
    timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    source = open_pretrained(str(tmp_path))
    model = build_classifier(source)
    noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    pixels = torch.tensor(read_square(noise, Framing(**source.framing))).permute(2, 0, 1)[None]
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(network.pretrained_cfg))(Image.fromarray(noise))
    torch.testing.assert_close(model(pixels), network.eval()(theirs[None]))
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(pixels)
    torch.testing.assert_close(seen[0][0], theirs, atol=1e-4, rtol=0)


def test_an_odd_margin_is_rounded_down_for_transformers(tmp_path):
    source = open_pretrained(str(saved("dinov2", tmp_path)))
    noise = np.random.default_rng(0).integers(256, size=(40, 43, 3), dtype=np.uint8)
    assert (read_square(noise, Framing(**source.framing)) == noise[:, 1:41]).all()


def test_the_cards_snippet_gives_our_predictions_on_transparent_and_deep_images(digit_folders, tmp_path):
    for digit, name in [("0", "0."), ("1", "1.")]:
        for place, file in enumerate(sorted((digit_folders / digit).iterdir())[:20]):
            ink = np.asarray(Image.open(file))
            pixels = np.dstack([0 * ink] * 3 + [ink]) if place % 2 else 16 * ink.astype(np.uint16)
            (folder := tmp_path / "data" / ("train" if place < 12 else "val") / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / file.name)
    flags = ["--smoke", "--data", "data", "--white-level", 4095, "--max-steps", 1, "--output-dir", "run"]
    output = launch(SCRIPT, *flags, cwd=tmp_path)
    card = (tmp_path / "run" / "model" / "README.md").read_text()
    snippet = card.split("```python")[2].split("print(")[0]
    exec(snippet.replace("PATH_OR_ID_OF_THIS_MODEL", str(tmp_path / "run" / "model")), names := {})
    chances = []
    for file in tmp_path.glob("data/val/*/*"):
        answer = names["classify"](names["read"](file))
        chances += [each["score"] for each in answer if each["label"] == file.parent.name]
    scores = results(tmp_path / "run")
    assert scores["loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-4)
    low, high = scores["accuracy_interval"]
    assert f"{low:.1%} to {high:.1%}" in card and f"(95%: {low:.3g} to {high:.3g})" in output and r"- 1\." in card
    assert ("beats" in output) == (results(tmp_path / "run" / "best", "score.json")["accuracy"] > scores["accuracy"])


def test_several_labels_are_trained_scored_and_loaded_as_such(tmp_path):
    generator = np.random.default_rng(0)
    truth = {}
    for number in range(90):
        truth[f"{number}.png"] = bright = generator.random(3) < 0.5
        pixels = generator.integers(200, size=(8, 8, 3)) + 55 * bright
        (tmp_path / "data").mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "data" / f"{number}.png")
    rows = [[name, *row.astype(int), "val" if at < 30 else "train"] for at, (name, row) in enumerate(truth.items())]
    with (tmp_path / "data" / "labels.csv").open("w") as file:
        csv.writer(file).writerows([["file", "red", "green", "blue", "split"], *rows])
    flags = ["--data", "data", "--output-dir"]
    launch(SCRIPT, "--smoke", "--mixup", 0.2, *flags, "run", cwd=tmp_path, processes=2)
    launch(SCRIPT, "--model", "run", "--eval-only", *flags, "again", cwd=tmp_path)
    launch(SCRIPT, "--model", "run", "--predict", "data/0.png", "--output-dir", "out", cwd=tmp_path)

    classify = hf.pipeline("image-classification", str(tmp_path / "run" / "model"), device="cpu")
    answers = classify([str(tmp_path / "data" / name) for name in list(truth)[:30]])
    by_label = [{each["label"]: each["score"] for each in answer} for answer in answers]
    chances = np.array([[each[name] for name in ("red", "green", "blue")] for each in by_label])
    true = np.array(list(truth.values())[:30])
    for folder in ("run", "again"):
        scores = results(tmp_path / folder)
        assert scores["mean_average_precision"] == pytest.approx(average_precision_score(true, chances))
        assert scores["accuracy"] == pytest.approx(((chances > 0.5) == true).all(1).mean())
    assert scores["mean_average_precision"] > 0.8
    (row,) = csv.DictReader((tmp_path / "out" / "predictions.csv").read_text().splitlines())
    assert float(row["green"]) == pytest.approx(chances[0, 1], abs=1e-3)


def test_cross_validation_scores_each_image_once_and_ranks_wrong_labels_first(digit_folders, tmp_path):
    for digit in "016":
        shutil.copytree(digit_folders / digit, tmp_path / "data" / digit)
    planted = [file.rename(tmp_path / "data" / "1" / file.name) for file in sorted(tmp_path.glob("data/0/*"))[:3]]
    launch("cross_validate.py", "--smoke", "--data", tmp_path / "data", "--output-dir", tmp_path / "out", processes=2)
    rows = list(csv.DictReader((tmp_path / "out" / "suspects.csv").read_text().splitlines()))
    assert sorted(row["file"] for row in rows) == sorted(map(str, tmp_path.glob("data/*/*")))
    assert {row["file"] for row in rows[:6]} >= set(map(str, planted))  # of 90, by an untrained network
    assert results(tmp_path / "out")["accuracy"] == np.mean([row["label"] == row["predicted"] for row in rows])


def test_a_model_with_the_same_classes_keeps_its_head_and_is_best_if_training_harms_it(tmp_path):
    launch("finetune_classifier.py", "--smoke", "--output-dir", first := tmp_path / "first")
    harm = ["--max-steps", 2, "--backbone-lr", 1]
    output = launch("finetune_classifier.py", "--smoke", "--model", first, *harm, "--output-dir", tmp_path / "more")
    assert "best, of step 0, beats" in output.splitlines()[-1]
    assert results(tmp_path / "more")["head_accuracy"] == results(first)["accuracy"]
    best = load_file(tmp_path / "more" / "best" / "model.safetensors")
    torch.testing.assert_close(best, load_file(first / "model" / "model.safetensors"))


def test_the_default_recipe_on_two_processes_reports_the_score_of_its_saved_model(digit_folders, tmp_path):
    flags = ["--model", saved("resnet", tmp_path / "base"), "--data", digit_folders, "--max-steps", 6]
    launch("finetune_classifier.py", *flags, "--output-dir", tmp_path / "run", processes=2)
    launch("finetune_classifier.py", "--eval-only", "--model", tmp_path / "run", "--output-dir", tmp_path / "later")
    assert results(tmp_path / "run", "run.json")["options"]["recipe"] == "fast"
    assert results(tmp_path / "run")["loss"] == pytest.approx(results(tmp_path / "later")["loss"], rel=1e-5)
