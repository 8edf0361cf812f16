"""ImageGPT's BERT objective, and the joint loss for fine-tuning."""

import sys
from ast import literal_eval
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from launching import ROOT, command, launch, refusal, results
from PIL import Image
from PIL.Image import Resampling
from torchvision.transforms.functional import pil_to_tensor

import trainkit as tk
from models.imagegpt import ImageGPT, ImageGPTConfig
from trainkit.check.promises import Trial, exact_resume, same_training
from trainkit.run.state import Place
from trainkit.tasks.classification import add_pixel_head, pretraining_loss
from trainkit.tasks.classification.backbones import build_classifier, open_pretrained
from trainkit.tasks.imagegpt.checkpoint_format import load_imagegpt, save_imagegpt


def random_model(objective):
    model = ImageGPT(ImageGPTConfig(4, 7, 27, 2, 3, objective=objective), torch.rand(7, 3) * 2 - 1)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def by_hand(model, tokens):
    """The last layer's normalised output for one image, with attention over all positions."""
    weights = model.state_dict()

    def norm(x, name):
        return x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * weights[f"{name}.weight"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"]
    for layer in (f"h.{index}" for index in range(model.config.n_layers)):
        thirds = (norm(x, f"{layer}.ln_1") @ weights[f"{layer}.qkv.weight"].T).chunk(3, 1)
        heads = zip(*(third.chunk(model.config.n_heads, 1) for third in thirds), strict=True)
        mixed = torch.cat([(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in heads], 1)
        x = x + mixed @ weights[f"{layer}.merge.weight"].T
        wide = norm(x, f"{layer}.ln_2") @ weights[f"{layer}.widen.weight"].T
        x = x + (wide * (1.702 * wide).sigmoid()) @ weights[f"{layer}.narrow.weight"].T
    return norm(x, "ln_f")


def hidden_losses(model, tokens, stream):
    """Of each hidden pixel, with the masks that the named stream of seed 42 gives."""
    losses = []
    for row, image in enumerate(tokens):
        hidden = torch.rand(len(image), generator=tk.generator(42, stream, 1, row)) < 0.15
        logits = model.lm_head(by_hand(model, torch.where(hidden, model.config.n_clusters, image)))
        losses.append(F.cross_entropy(logits[hidden], image[hidden], reduction="none"))
    return torch.cat(losses)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    launch("pretrain_imagegpt.py", "--smoke", "--objective", "bert", "--output-dir", folder)
    return folder


@pytest.mark.long
def test_the_loss_is_the_mean_over_hidden_pixels(run, accelerator):
    model = load_imagegpt(run)
    val = tk.load_data(accelerator, tk.DataRequest("digits"), 8, resample=Resampling.BILINEAR).val
    tokens = model.tokenise(val.take(torch.arange(len(val)), torch.full((len(val), 8), 0.5)).images)
    assert results(run)["loss"] == pytest.approx(hidden_losses(model, tokens, "evaluation").mean().item(), rel=1e-5)
    assert results(run)["loss"] < 0.75 * results(run)["uniform_loss"]


def test_nothing_takes_it_for_a_causal_model(run):
    assert "cannot sample" in refusal("sample_imagegpt.py", "--smoke", "--model", run)
    assert "has objective bert" in refusal(
        "pretrain_imagegpt.py", "--smoke", "--init-from", run, "--objective", "causal"
    )
    for kind in (transformers.ImageGPTForCausalImageModeling, transformers.ImageGPTForImageClassification):
        with pytest.raises(KeyError, match="not causal"):
            kind.from_pretrained(run / "model")


def test_its_classifier_sees_all_pixels_from_each(tmp_path):
    save_imagegpt(model := random_model("bert"), tmp_path)
    images = torch.randint(256, (3, 3, 4, 4), dtype=torch.uint8)
    expected = torch.stack([by_hand(model, tokens).mean(0) for tokens in model.tokenise(images)])
    classifier = build_classifier(open_pretrained(str(tmp_path)), ("a", "b"))
    torch.testing.assert_close(classifier.features(images), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.features(model.tokenise(images))[:, -1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("objective", ["causal", "bert"])
def test_the_joint_loss_adds_the_objective_of_pretraining(objective, accelerator, tmp_path):
    save_imagegpt(model := random_model(objective), tmp_path)
    classifier = build_classifier(open_pretrained(str(tmp_path)), ("a", "b"))
    add_pixel_head(classifier, str(tmp_path))
    images = torch.randint(256, (6, 3, 4, 4), dtype=torch.uint8)
    tokens = model.tokenise(images)
    expected = F.cross_entropy(model(tokens).mT, tokens)
    if objective == "bert":
        expected = hidden_losses(model, tokens, "step").sum() / (0.15 * tokens.numel())
    run = SimpleNamespace(accelerator=accelerator, options=tk.TrainOptions(), place=Place("step"))
    torch.testing.assert_close(pretraining_loss(run, classifier, images), expected, atol=1e-4, rtol=0)


@pytest.mark.long
def test_joint_fine_tuning_keeps_the_promises_and_its_model_card_works(run, digit_folders, tmp_path):
    flags = ["--smoke", "--model", run, "--pretraining-loss", 1, "--backbone-lr", 1e-3]
    trial = Trial(ROOT / "scripts" / "finetune_classifier.py", flags, tmp_path)
    assert [check(trial).outcome for check in (same_training, exact_resume)] == ["ok", "ok"]
    tuned = trial.launch("tuned", 1) / "model"
    assert not torch.equal(load_imagegpt(tuned).lm_head.weight, load_imagegpt(run).lm_head.weight)
    snippet = (tuned / "README.md").read_text().split("```")[3].removeprefix("python")
    snippet = snippet.replace("PATH_OR_ID_OF_THIS_MODEL", str(tuned)).replace("photo.jpg", f"{digit_folders}/0/0.png")
    best = literal_eval(command(sys.executable, "-c", snippet))[0]
    pixels = pil_to_tensor(Image.open(digit_folders / "0" / "0.png").convert("RGB"))
    score, label = build_classifier(open_pretrained(str(tuned)))(pixels[None])[0].softmax(0).max(0)
    assert best == {"label": str(label.item()), "score": pytest.approx(score.item(), abs=1e-4)}
