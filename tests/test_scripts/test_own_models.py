"""A network of the user's own is trained, sampled and scored as itself, and never as ours."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from launching import ROOT, edited, launch, patched, printed_commands, refusal, results, weights
from PIL import Image
from safetensors.torch import load_file, save_file

import trainkit as tk
from models.meta import MetaConfig
from models.pixels import to_pixels
from trainkit.tasks.meta import Stream, draw_episodes

GPT = ["--smoke", "--max-steps", 20]
ROTARY = """def rotate(x, start):
    half = x.shape[-1] // 2
    angles = torch.arange(start, start + x.shape[-2])[:, None] * 50 ** (-torch.arange(half) / half)
    return torch.view_as_real(torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * angles)).flatten(-2)


class Block("""
UNBIND = "        q, k, v = qkv.unbind()\n"


def rotary_gpt(folder, start="start"):
    turned = f"{UNBIND}        q, k = rotate(q, {start}), rotate(k, {start})\n"
    return edited(ROOT / "models/imagegpt.py", folder / "rotary.py", ("class Block(", ROTARY), (UNBIND, turned))


def printed_flag(message):
    return shlex.split(re.search(r"^  (--\w+-class .*)", message, re.MULTILINE)[1])


def follow_the_page(folder, run):
    """`run` launches a script by its name. Each diff is of the file that was last copied."""
    page = (ROOT / "docs/change-the-model.md").read_text()
    for kind, block in re.findall(r"```(sh|python|diff)\n(.*?)```", page, re.DOTALL):
        if kind == "diff":
            copy = max(folder.glob("my_*.py"), key=lambda file: file.stat().st_mtime_ns)
            patched(copy, block, copy)
            continue
        for words in map(shlex.split, block.splitlines()) if kind == "sh" else [["python", "-c", block]]:
            if words[1] == "-c":
                (folder / "snippet.py").write_text(words[2])
                run(folder / "snippet.py")
            else:
                run(words[1].removeprefix("scripts/"), *words[2:])


@pytest.mark.long
def test_the_pages_three_paths_learn(tmp_path):
    follow_the_page(tmp_path, lambda *words: launch(*words, cwd=tmp_path))
    runs = tmp_path / "runs"
    assert results(runs / "gpt")["loss"] < 0.6 * np.log(8) and "h.0.qk_norm.weight" in weights(runs / "gpt")
    assert len(list(runs.glob("gpt-samples/samples/*"))) == 8 and len(list(runs.glob("var-samples/samples/*/*"))) == 40
    assert results(runs / "learner/model", "config.json")["prior_weight"] == 5
    assert results(runs / "learner", "meta_train_scores.json")["acc/train"] > 0.9
    assert "outputs differ" in refusal("sample_var.py", "--model", runs / "var", cwd=tmp_path)


@pytest.fixture(scope="module")
def rotary_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotary")
    flag = ["--model-class", f"{rotary_gpt(folder)}:ImageGPT"]
    output = launch("pretrain_imagegpt.py", *GPT, *flag, "--stop-after", 10, "--output-dir", folder / "run")
    (resume,) = printed_commands(output)
    assert resume[-2:] == flag
    assert printed_commands(refusal("pretrain_imagegpt.py", *resume[:-2])) == [resume]  # a run cannot import it
    launch("pretrain_imagegpt.py", *resume)
    return folder / "run"


def test_the_printed_flag_samples_the_edited_network_after_its_file_has_gone(rotary_run, tmp_path):
    assert "model_type" not in results(rotary_run / "model", "config.json")
    words = ["sample_imagegpt.py", "--model", rotary_run, "--samples", 2, "--output-dir", tmp_path]
    flag = printed_flag(refusal(*words))
    assert flag[1].startswith(str(rotary_run / "code")) and flag[1].endswith("/rotary.py:ImageGPT")
    launch(*words, *flag)

    # The same samples, pixel by pixel and without a cache.
    namespace = {"__name__": __name__}
    exec((rotary_run.parent / "rotary.py").read_text(), namespace)
    model = tk.load_model(rotary_run, namespace["ImageGPT"])
    noise, tokens = tk.sample_noise(42, range(2), 64), torch.zeros(2, 64, dtype=torch.long)
    for place in range(64):
        tokens[:, place] = (model(tokens)[:, place].softmax(1).cumsum(1) <= noise[:, place, None]).sum(1)
    for index, expected in enumerate(to_pixels(model.palette)[tokens].view(2, 8, 8, 3)):
        assert np.array_equal(Image.open(tmp_path / f"samples/{index:06}.png").convert("RGB"), expected)


def test_a_copied_trainer_starts_from_its_own_network(rotary_run, tmp_path):
    shutil.copy(rotary_run.parent / "rotary.py", tmp_path)
    mine = edited("pretrain_imagegpt.py", tmp_path / "mine.py", ("from models.imagegpt import", "from rotary import"))
    flags = ["--smoke", "--init-from", rotary_run, "--max-steps", 1, "--lr", 1e-9, "--output-dir", tmp_path / "again"]
    assert "outputs differ" in refusal("pretrain_imagegpt.py", *flags)
    assert "not one of transformers' networks" in refusal("finetune_classifier.py", *flags)
    launch(mine, *flags)
    assert results(tmp_path / "again")["loss"] == pytest.approx(results(rotary_run)["loss"], abs=1e-5)


def test_an_edit_that_breaks_the_cache_stops_the_sampling(tmp_path):
    flags = [*GPT, "--model-class", f"{rotary_gpt(tmp_path, start='0')}:ImageGPT", "--output-dir", tmp_path / "run"]
    assert "differ from those of a plain forward pass" in refusal("pretrain_imagegpt.py", *flags)
    assert not list(tmp_path.glob("run/pictures/samples*"))


def test_a_file_of_options_cannot_name_a_class(tmp_path):
    (tmp_path / "evil.py").write_text("open('ran', 'w')")
    (tmp_path / "options.yaml").write_text("model_class: evil.py:Net")
    assert "cannot choose code" in refusal("train_cifar.py", "--smoke", "--config", "options.yaml", cwd=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_edit_in_place_is_loaded_from_the_runs_copy_of_all_its_modules(tmp_path):
    """The edit is in a module that the learner's own file imports, and is gone when the run is scored."""
    shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns("__pycache__"))
    encoders = tmp_path / "models/meta/encoders.py"
    encoders.write_text(encoders.read_text().replace("nn.ReLU(True)", "nn.Tanh()"))
    unload = "import sys; [sys.modules.pop(name) for name in list(sys.modules) if name.startswith(('models', 'trainkit.tasks'))]"  # noqa: E501
    trainer = shutil.copy(ROOT / "scripts/train_meta.py", tmp_path)
    flags = ["--smoke", "-mc", "pn", "--max-steps", 3, "-l", tmp_path / "run"]
    launch(trainer, *flags, prelude=f"{unload}; sys.path.insert(0, {str(tmp_path)!r})")
    shutil.rmtree(tmp_path / "models")

    words = ["meta_train_score.py", "-l", tmp_path / "run", "--meta-test"]
    launch(*words, *printed_flag(refusal(*words)))
    scored = results(tmp_path / "run", "meta_train_scores.json")["loss/test"]
    assert scored == pytest.approx(results(tmp_path / "run")["loss/test"], rel=1e-4)


NEAREST = """
from dataclasses import dataclass
import torch
from models.meta.common import MetaConfig, outcome

@dataclass(frozen=True)
class Config(MetaConfig):
    offset: float = 1.0

class Nearest(torch.nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.settings, self.unused = config, torch.nn.Parameter(torch.zeros(()))

    def forward(self, episodes):
        nearest = torch.cdist(episodes.test_x, episodes.train_x).argmin(2)
        guesses = episodes.train_y.take_along_dim(nearest[..., None], 1) + self.settings.offset
        return outcome(guesses + 0 * self.unused, episodes.test_y, self.settings)
"""


def test_a_learner_is_one_file_with_keys_of_its_own(tmp_path):
    (tmp_path / "nearest.py").write_text(NEAREST)
    flag = ["--model-class", "nearest.py:Nearest"]
    words = ["train_meta.py", *flag, "-l", "run", "-o"]
    assert "did you mean offset?" in refusal(*words, "ofset=1", cwd=tmp_path)
    launch(*words, "offset=-0.5|tasks=3|max_train_steps=2|eval_iters=1", cwd=tmp_path)
    words = ["meta_train_score.py", "-l", "run", "--meta-test", "--tasks", 6, "--forgetting"]
    assert printed_flag(refusal(*words, cwd=tmp_path))[1].endswith("nearest.py:Nearest")
    launch(*words, *flag, cwd=tmp_path)

    config = MetaConfig("Nearest", tasks=6, input_type="vector", output_type="vector")
    train_x, train_y, test_x, test_y, *_ = draw_episodes(Stream(config, 42, "meta-test", "cpu"), range(32))
    nearest = (test_x[:, :, None] - train_x[:, None]).square().sum(3).argmin(2)
    expected = (train_y[torch.arange(32)[:, None], nearest] - 0.5 - test_y).square().mean().item()
    assert results(tmp_path / "run", "meta_train_scores.json")["loss/test"] == pytest.approx(expected, rel=1e-5)

    (tmp_path / "nearest.py").write_text(NEAREST.replace("argmin", "argmax"))
    assert "outputs differ" in refusal(*words, *flag, cwd=tmp_path)


SUBCLASS = """
import torch
from {module} import {name}
class Mine({name}):
    def __init__(self, *args):
        super().__init__(*args)
        for layer in self.modules():
            if isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d)):
                layer.register_forward_hook(lambda _, __, output: 1.1 * output)
Mine.__init__.__annotations__ = {{"config": {name}.__init__.__annotations__["config"]}}
"""
EVALUATE = ["--smoke", "--eval-only", "--init-from"]
RENDER = ["render_triplane.py", "--frames", 1, "--size", 8, "--model"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("stock", "trainer", "loader"),
    [
        ("models.resnet.ResNet", "train_cifar.py", ["train_cifar.py", *EVALUATE]),
        ("models.vqvae.VQVAE", "train_vqvae.py", ["train_vqvae.py", *EVALUATE]),
        ("models.vqvae.VQVAE", "train_vqvae.py", ["train_var.py", "--smoke", "--max-steps", 2, "--vae"]),
        ("models.var.VAR", "train_var.py", ["sample_var.py", "--samples", 2, "--model"]),
        ("models.imagegpt.ImageGPT", "pretrain_imagegpt.py", ["probe_imagegpt.py", "--smoke", "--model"]),
        ("models.triplane.direct.Planes", "fit_triplane.py", RENDER),
        ("models.triplane.photo.PhotoToPlanes", "train_triplane.py", [*RENDER[:-1], "--photo", "a.png", "--model"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_every_loader_stops_and_takes_the_flag_that_it_prints(stock, trainer, loader, tmp_path):
    module, _, name = stock.rpartition(".")
    (tmp_path / "own.py").write_text(SUBCLASS.format(module=module, name=name))
    Image.fromarray(np.pad(np.zeros((8, 8), np.uint8), 4, constant_values=255)).save(tmp_path / "a.png")
    launch(trainer, "--smoke", "--max-steps", 3, "--model-class", "own.py:Mine", "--output-dir", "run", cwd=tmp_path)
    words = [*loader, "run", "--output-dir", "out"]
    flag = printed_flag(refusal(*words, cwd=tmp_path))
    launch(*words, *flag, cwd=tmp_path)
    if "--eval-only" in loader:
        metric = "loss" if name == "ResNet" else "psnr"
        assert results(tmp_path / "out")[metric] == pytest.approx(results(tmp_path / "run")[metric], rel=1e-4)


def test_a_fine_tuned_network_that_was_edited_is_not_scored_as_transformers_own(tmp_path):
    built = "    model.freeze_unused()\n"
    edit = f"{built}    model.network.vit.layernorm.eps = 1.0\n"
    mine = edited("finetune_classifier.py", tmp_path / "mine.py", (built, edit))
    launch(mine, "--smoke", "--max-steps", 2, "--output-dir", tmp_path / "run")
    assert "outputs differ" in refusal("finetune_classifier.py", *EVALUATE, tmp_path / "run", cwd=tmp_path)


def test_a_tokenizer_may_have_another_decoder_and_not_other_codes(tmp_path):
    launch("train_var.py", "--smoke", "--max-steps", 2, "--samples", 0, "--output-dir", tmp_path / "var")

    def tuned(part):
        folder = shutil.copytree(tmp_path / "var/model/tokenizer", tmp_path / part)
        state = load_file(folder / "model.safetensors")
        save_file(state | {part: state[part] + 0.01}, folder / "model.safetensors")
        (folder / "known_answer.safetensors").unlink()
        return ["sample_var.py", "--model", tmp_path / "var", "--samples", 2, "--vae", folder]

    launch(*tuned("decoder.conv_out.bias"), cwd=tmp_path)
    assert "other codes" in refusal(*tuned("quantize.embedding.weight"), cwd=tmp_path)


def test_a_palette_that_loses_the_data_is_refitted_or_kept_on_request(tmp_path):
    random = np.random.default_rng(0)
    images = {"photos": random.integers(256, size=(40, 8, 8, 3)), "scans": random.integers(40, 48, size=(40, 8, 8))}
    for name, stack in images.items():
        (tmp_path / name).mkdir()
        for index, image in enumerate(stack.astype(np.uint8)):
            Image.fromarray(image).save(tmp_path / name / f"{index}.png")
    words = ["pretrain_imagegpt.py", "--smoke", "--max-steps", 2, "--samples", 0, "--data"]
    launch(*words, "photos", "--output-dir", "parent", cwd=tmp_path)

    def palette(run):
        clusters = json.loads((tmp_path / run / "model/preprocessor_config.json").read_text())["clusters"]
        return 127.5 * (np.array(clusters) + 1)

    message = refusal(*words, "scans", "--init-from", "parent", cwd=tmp_path)
    error = np.square(images["scans"].reshape(-1, 1, 1) - palette("parent")).mean(2).min(1).mean() ** 0.5
    assert float(re.search(r"error of ([\d.]+)", message)[1]) == pytest.approx(error, abs=0.2)
    launch(*words, "scans", "--init-from", "parent", "--refit-palette", "--output-dir", "refitted", cwd=tmp_path)
    assert palette("refitted")[:, 0] == pytest.approx(np.arange(40, 48), abs=1e-3)
    launch(*words, "scans", "--init-from", "parent", "--keep-palette", "--output-dir", "kept", cwd=tmp_path)
    assert np.array_equal(palette("kept"), palette("parent"))
