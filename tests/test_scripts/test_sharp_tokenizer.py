"""train_vqvae.py's adversarial loss, and its --eval-only."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from launching import WITH_SCALER, launch, metrics, refusal, results, weights
from safetensors.torch import load_file

import trainkit as tk
from models.image_losses import Discriminator, hinge_loss
from models.pixels import ssim, to_pixels
from models.vqvae import VQVAE
from trainkit.run.batches import global_batch

SCRIPT = "train_vqvae.py"


@pytest.mark.long
@pytest.mark.parametrize("prelude", ["", WITH_SCALER.replace("2.0**17", "2.0**7")])
def test_the_adaptive_weight_is_that_of_the_whole_batch(accelerator, tmp_path, prelude):
    flags = ["--smoke", "--recipe", "sharp", "--max-steps", 8, "--adversarial-start", 0.5, "--revive-every", 0]
    flags += ["--log-every", 1, "--save-every", 1, "--keep-checkpoints", 9, "--grad-accum", 2]
    launch(SCRIPT, *flags, "--output-dir", tmp_path, processes=2, prelude=prelude)
    rows = metrics(tmp_path)
    assert ["discriminator_loss" in row for row in rows] == [False] * 4 + [True] * 4

    model = tk.load_model(tmp_path, VQVAE)
    assert weights(tmp_path).keys() == model.state_dict().keys()
    discriminator = Discriminator(8, 32)
    model.load_state_dict(load_file(tmp_path / "checkpoints" / "step-5" / "model.safetensors"))
    discriminator.load_state_dict(load_file(tmp_path / "checkpoints" / "step-5" / "model_1.safetensors"))
    train = tk.load_data(accelerator, tk.DataRequest("digits"), 8).train
    images = train.take(*global_batch(42, 6, len(train), 32)).images
    targets = images / 127.5 - 1
    reconstruction, _ = model(images)
    errors = reconstruction - targets
    losses = errors.abs().mean() + errors.square().mean(), -discriminator(reconstruction).mean()
    lengths = [torch.autograd.grad(loss, model.decoder.conv_out.weight, retain_graph=True)[0].norm() for loss in losses]
    assert rows[6]["adaptive_weight"] == pytest.approx((lengths[0] / lengths[1]).item(), rel=5e-3)
    hinge = F.relu(1 - discriminator(targets)).mean() + F.relu(1 + discriminator(reconstruction)).mean()
    assert rows[5]["discriminator_loss"] == pytest.approx(hinge.item() / 2, rel=1e-4)


def test_a_verdict_does_not_depend_on_the_batch():
    images = torch.randn(4, 3, 32, 32)
    discriminator = Discriminator(32, 8).train()
    torch.testing.assert_close(discriminator(images)[:1], discriminator(images[:1]))
    assert discriminator(images).shape == (4, 64)
    assert hinge_loss(torch.tensor([2.0, 0.5]), torch.tensor([-3.0, 1])) == (0.25 + 1) / 2


def test_ssim_is_wangs():
    one, other = torch.randint(256, (2, 1, 3, 16, 16), dtype=torch.uint8)
    other = one // 2 + other // 4
    taps = (-torch.arange(-5, 6).double().square() / (2 * 1.5**2)).softmax(0)

    def local(x):
        return F.conv2d(x.double().view(3, 1, 16, 16), taps.outer(taps)[None, None])

    x, y = one.double(), other.double()
    a, b = local(x), local(y)
    means = (2 * a * b + 2.55**2) / (a * a + b * b + 2.55**2)
    spreads = (2 * (local(x * y) - a * b) + 7.65**2) / (local(x * x + y * y) - a * a - b * b + 7.65**2)
    assert ssim(one, other).item() == pytest.approx((means * spreads).mean().item(), abs=1e-5)


@pytest.mark.long
def test_eval_only_scores_a_run_and_an_upstream_file_alike(accelerator, tmp_path):
    launch(SCRIPT, "--smoke", "--max-steps", 20, "--output-dir", "run", cwd=tmp_path)
    torch.save(weights(tmp_path / "run"), tmp_path / "upstream.pth")
    flags = ["--data", "digits", "--eval-only", "--features", "untrained"]
    launch(SCRIPT, *flags, "--output-dir", "run", cwd=tmp_path, processes=3)
    (ours,) = map(results, (tmp_path / "run" / "evaluations").iterdir())
    assert (ours["psnr"], ours["examples"]) == pytest.approx((results(tmp_path / "run")["psnr"], 179), abs=1e-3)
    assert ours["fd"] > 0 and ours["features"] == "untrained"

    output = launch(SCRIPT, *flags, "--init-from", "upstream.pth", "--pn", "1_2_3_4", cwd=tmp_path)
    (theirs,) = map(results, (tmp_path / "runs" / "evaluations").iterdir())
    assert "no record of its training images" in output
    data = tk.load_data(accelerator, tk.DataRequest("digits"), 8)
    images = data.train.joined(data.val).pixels.permute(0, 3, 1, 2)
    pixels = to_pixels(tk.load_model(tmp_path / "run", VQVAE)(images)[0])
    error = (pixels.double() - images).square().mean().item()
    assert theirs["psnr"] == pytest.approx(10 * np.log10(255**2 / error), abs=1e-2)
    assert theirs["ssim"] == pytest.approx(ssim(pixels, images).mean().item(), abs=1e-3)
    assert "add --eval-only" in refusal(SCRIPT, "--smoke", "--features", "inception")
