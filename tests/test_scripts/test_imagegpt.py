import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launching import launch, metrics, refusal, results, weights
from PIL import Image
from sklearn.datasets import load_digits
from transformers import ImageGPTConfig as TheirConfig
from transformers import ImageGPTForCausalImageModeling, ImageGPTImageProcessor

import trainkit as tk
from models.imagegpt import ImageGPT, ImageGPTConfig
from models.sampling import draw
from trainkit.launch.presets import find_preset, read_yaml
from trainkit.tasks.imagegpt.checkpoint_format import load_imagegpt, save_imagegpt
from trainkit.tasks.imagegpt.palette import read_palette

SCRIPT = "pretrain_imagegpt.py"
WIDTH = 24  # three heads of 8, whose square root transformers before 5.21 rounds down


@pytest.fixture
def model():
    model = ImageGPT(ImageGPTConfig(4, 7, WIDTH, 2, 3), torch.rand(7, 3) * 2 - 1)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imagegpt")
    launch(SCRIPT, "--smoke", "--output-dir", folder)
    return folder


def their_logits(theirs, tokens):
    return theirs.eval()(F.pad(tokens[:, :-1], (1, 0), value=theirs.config.vocab_size - 1)).logits


def test_transformers_loads_our_model_and_gives_the_same_tokens_and_logits(model, tmp_path):
    save_imagegpt(model, tmp_path)
    theirs, report = ImageGPTForCausalImageModeling.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    images = torch.randint(256, (5, 3, 4, 4), dtype=torch.uint8)
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
    tokens = ImageGPTImageProcessor.from_pretrained(tmp_path)(pictures, return_tensors="pt").input_ids
    assert torch.equal(tokens, model.tokenise(images))
    torch.testing.assert_close(model(tokens), their_logits(theirs, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("from_hub", [False, True])
def test_we_load_transformers_model_with_its_biases(from_hub, tmp_path, monkeypatch):
    theirs = ImageGPTForCausalImageModeling(
        TheirConfig(vocab_size=8, n_positions=16, n_embd=WIDTH, n_layer=2, n_head=3)
    )
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    ImageGPTImageProcessor(clusters=np.random.RandomState(0).uniform(-1, 1, (7, 3))).save_pretrained(tmp_path)
    if from_hub:  # older releases have a pickle only
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
        monkeypatch.setattr("trainkit.store.weights.hf_hub_download", lambda _, name: (tmp_path / name).resolve(True))
        monkeypatch.setattr("trainkit.tasks.imagegpt.checkpoint_format.optional_hub_file", lambda *_: None)
    tokens, ours = torch.randint(7, (3, 16)), load_imagegpt("someone/imagegpt" if from_hub else tmp_path)
    torch.testing.assert_close(ours(tokens), their_logits(theirs, tokens), atol=1e-4, rtol=0)
    hidden = theirs(F.pad(tokens[:, :-1], (1, 0), value=7), output_hidden_states=True).hidden_states
    expected = [theirs.transformer.h[1].ln_1(hidden[1]).mean(1), hidden[2].mean(1)]
    torch.testing.assert_close(ours.features(tokens)[:, 1:], torch.stack(expected, 1))


def test_changing_a_pixel_leaves_earlier_logits_alone(model):
    tokens = torch.randint(7, (2, 16))
    changed = tokens.index_copy(1, torch.tensor([9]), (tokens[:, 9:10] + 1) % 7)
    assert torch.equal(model(tokens)[:, :10], model(changed)[:, :10])
    assert not torch.allclose(model(tokens)[:, 10], model(changed)[:, 10])


@pytest.mark.parametrize(("known", "temperature", "top_k"), [(0, 1.0, 0), (8, 0.7, 3)])
def test_cached_sampling_agrees_with_a_full_pass_for_each_pixel(model, known, temperature, top_k):
    noise, tokens = torch.rand(6, 16), torch.randint(7, (6, 16))
    sampled = model.sample(noise, tokens[:, :known], temperature, top_k)
    for position in range(known, 16):
        for row, logits in enumerate(model(tokens)[:, position].detach().numpy()):
            odds = np.exp(logits / temperature) * (logits >= np.sort(logits)[-top_k])
            tokens[row, position] = np.searchsorted(odds.cumsum() / odds.sum(), noise[row, position].item())
    assert torch.equal(sampled, tokens)


def test_draws_follow_the_distribution_and_never_hit_an_excluded_class():
    noise = torch.cat([torch.arange(999) / 1000, torch.tensor([1 - 2**-24])])
    counts = draw(torch.tensor([0, 0.25, 0, 0.75, 0]).log().expand(1000, 5), noise).bincount(minlength=5)
    assert counts.tolist() == pytest.approx([0, 250, 0, 750, 0], rel=0.005)


def test_activation_checkpointing_leaves_gradients_alone(model):
    tokens, gradients = torch.randint(7, (2, 16)), []
    for model.recompute in (False, True):
        gradients.append(torch.autograd.grad(model.train()(tokens).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("name", "millions"), [("s", 76), ("m", 455), ("l", 1362)])
def test_the_papers_presets_have_its_sizes_and_run_on_the_meta_device(name, millions):
    preset = read_yaml(find_preset(name, "imagegpt"))
    with torch.device("meta"):
        model = ImageGPT(ImageGPTConfig(**{k: v for k, v in preset.items() if k in ImageGPTConfig.__annotations__}))
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.01)
    model.to("meta")(model.tokenise(torch.zeros(1, 3, 32, 32, dtype=torch.uint8, device="meta"))).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_a_palettes_range_must_be_stated_or_beyond_doubt(tmp_path):
    unit, path = np.array([[0, 0.25, 1], [0.5, 0.75, 0.5]]), tmp_path / "palette.npy"
    for values, stated in [(unit, "unit"), (2 * unit - 1, None), (255 * unit, None)]:
        np.save(path, values)
        assert read_palette(path, stated, 2).numpy() == pytest.approx(2 * unit - 1)
    for values, stated, colours, cause in [
        (unit, None, 2, "state --clusters-range"),
        (2 * unit - 1, "unit", 2, "outside"),
        (unit * math.nan, None, 2, "outside"),
        (unit, "unit", 3, "2 colours, and the model 3"),
        (unit.T, "unit", 2, "shape"),
        (np.array([print]), None, 2, "not a .npy array"),
    ]:
        np.save(path, values)
        with pytest.raises(tk.UserError, match=cause):
            read_palette(path, stated, colours)


def test_smoke_ends_well_below_the_uniform_loss_and_reports_it_over_every_pixel(run):
    held = tk.hold_out(torch.tensor(load_digits().target))[1]
    pictures = [Image.fromarray(np.rint(digit * 255 / 16).astype("uint8")) for digit in load_digits().images[held]]
    processor = ImageGPTImageProcessor.from_pretrained(run / "model")
    tokens = processor([picture.convert("RGB") for picture in pictures], return_tensors="pt").input_ids
    logits = their_logits(ImageGPTForCausalImageModeling.from_pretrained(run / "model"), tokens)
    assert results(run)["loss"] == pytest.approx(F.cross_entropy(logits.mT, tokens).item(), abs=1e-5)
    assert results(run)["loss"] < 0.65 * math.log(8) and results(run)["examples"] == len(held)
    assert len(list(run.glob("pictures/samples-*.png"))) == 2


def test_the_originals_preset_loads_and_flags_beat_it(tmp_path):
    flags = ["--smoke", "--config", "configs/xs.yaml", "--device", "cpu", "--n-pixels", 8, "--max-steps", 2]
    launch(SCRIPT, *flags, "--output-dir", tmp_path)
    options = results(tmp_path, "run.json")["options"]
    assert [options[name] for name in ("hidden_size", "attn_pdrop", "image_size")] == [32, 0.5, 8]  # 32 is --smoke's
    assert metrics(tmp_path)[-1]["lr"] == pytest.approx(1e-4 * 2 / 10)
    assert weights(tmp_path)["lm_head.weight"].any()


def test_init_from_brings_shape_palette_and_weights(run, tmp_path, digit_folders):
    flags = ["--init-from", run, "--data", digit_folders, "--max-steps", 1, "--lr", 1e-9, "--max-device-gib", 0]
    launch(SCRIPT, *flags, "--workers", 0, "--output-dir", tmp_path)
    torch.testing.assert_close(load_imagegpt(tmp_path).state_dict(), load_imagegpt(run).state_dict())
    assert "has n_layers 2" in refusal(SCRIPT, *flags, "--n-layers", 3)


def test_completions_keep_the_top_rows_whatever_the_processes_and_batch(run, tmp_path, digit_folders):
    mine = next(digit_folders.glob("3/*.png"))
    flags = ["--model", run, "--complete", mine, "--samples", 5, "--top-k", 4, "--output-dir"]
    launch("sample_imagegpt.py", *flags, tmp_path / "1")
    launch("sample_imagegpt.py", *flags, tmp_path / "2", "--batch-size", 4, processes=2)
    one, two = (np.stack([Image.open(file) for file in sorted(tmp_path.glob(f"{n}/samples/*"))]) for n in "12")
    assert one.shape == (5, 8, 8, 3) and (one == two).all() and len(np.unique(one, axis=0)) == 5
    assert np.abs(one[:, :4, :, 0].astype(int) - np.array(Image.open(mine))[:4]).max() <= 24
    assert "another command" in refusal("sample_imagegpt.py", *flags, tmp_path / "1", "--seed", 1)


def test_the_probe_chooses_on_held_out_images_and_ignores_the_process_count(run, tmp_path):
    for processes in (1, 2):
        flags = ["--smoke", "--model", run, "--output-dir", tmp_path / str(processes)]
        launch("probe_imagegpt.py", *flags, processes=processes)
    one, two = results(tmp_path / "1"), results(tmp_path / "2")
    assert one["accuracy"] == one["test_by_layer"][np.argmax(one["held_out_by_layer"])] > 0.5
    assert two["test_by_layer"] == pytest.approx(one["test_by_layer"], abs=0.012) and two["examples"] == 179


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--n-clusters", 18], "more than the 17 colours"),
        (["--n-heads", 3], "does not divide"),
        (["--device", "0,1"], "--gpu_ids 0,1"),
        (["--config", "xxl"], "neither a file nor"),
        (["--init-from", "nobody/nothing"], "could not be fetched"),
    ],
)
def test_bad_input_gets_one_line(flags, cause):
    assert cause in refusal(SCRIPT, "--smoke", *flags)


def test_a_model_whose_palette_does_not_fit_is_refused(model, tmp_path):
    save_imagegpt(model, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"clusters": [[0, 0, 0]]}))
    with pytest.raises(tk.UserError, match=r"needs \(7, 3\)"):
        load_imagegpt(tmp_path)


def test_a_temperature_near_zero_samples_the_likeliest_colours(run, tmp_path):
    launch("sample_imagegpt.py", "--model", run, "--samples", 2, "--temperature", 1e-6, "--output-dir", tmp_path)
    model, tokens = load_imagegpt(run), torch.zeros(1, 64, dtype=torch.long)
    for position in range(64):
        tokens[0, position] = model(tokens)[0, position].argmax()
    samples = np.stack([Image.open(file) for file in tmp_path.glob("samples/*")])
    assert (samples == model.paint(tokens).permute(0, 2, 3, 1).numpy()).all()


def test_an_untrained_probe_ignores_the_models_weights(run, tmp_path):
    other = load_imagegpt(run)
    other.wte.weight.data.zero_()
    save_imagegpt(other, tmp_path / "other")
    for name, model in {"a": run, "b": tmp_path / "other"}.items():
        flags = ["--smoke", "--untrained", "--iterations", 20, "--model", model, "--output-dir", tmp_path / name]
        launch("probe_imagegpt.py", *flags)
    assert results(tmp_path / "a")["test_by_layer"] == results(tmp_path / "b")["test_by_layer"]
