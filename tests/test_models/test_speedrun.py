"""The parts of --recipe fast, and the recipe launched."""

import pytest
import torch
import torch.nn.functional as F
from launching import WITH_SCALER, launch, metrics, refusal, results, weights
from safetensors.torch import load_file
from torchvision.transforms.v2 import functional as TF

import trainkit as tk
from models.muon import Muon, _iterate
from models.speedrun import SpeedNet, SpeedNetConfig, parameter_groups
from trainkit.run.batches import Noise, global_batch

CLASSES = tuple("abcdefghij")
FAST = ["train_cifar.py", "--smoke", "--recipe", "fast"]


def orthogonalise(matrix):
    return _iterate((matrix / (matrix.norm() + 1e-7))[None])[0]


def test_the_network_has_the_speedruns_size():
    trained = [parameter for parameter in SpeedNet(SpeedNetConfig(CLASSES)).parameters() if parameter.requires_grad]
    filters = 9 * (24 * 64 + 64 * 64 + 64 * 256 + 3 * 256 * 256)
    assert sum(map(torch.numel, trained)) == filters + 24 + 2 * (64 + 256 + 256) + 256 * 10


def test_the_stem_whitens_the_patches_it_was_fitted_to():
    model, images = SpeedNet(SpeedNetConfig(CLASSES, width=8)), torch.randint(128, (250, 3, 10, 10), dtype=torch.uint8)
    images += images[:, :1].roll(1, 3)  # neighbours and channels are now correlated
    model.whiten(images)
    outputs = F.conv2d((images / 255 - 0.5) / 0.25, model.stem_weight).movedim(1, 3).flatten(0, 2)
    expected = torch.kron(torch.tensor([[1.0, -1], [-1, 1]]), torch.eye(12))
    torch.testing.assert_close(outputs.T @ outputs / len(outputs), expected, atol=5e-3, rtol=0)


def test_grey_images_leave_no_channel_of_the_stem_constant():
    model, images = (
        SpeedNet(SpeedNetConfig(CLASSES, width=8)),
        torch.randint(256, (50, 1, 10, 10)).expand(-1, 3, -1, -1),
    )
    model.whiten(images)
    outputs = F.conv2d((images / 255 - 0.5) / 0.25, model.stem_weight)
    torch.testing.assert_close(outputs.square().mean((0, 2, 3)), torch.ones(24), atol=5e-3, rtol=0)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_applies_the_quintic_to_the_singular_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    u, s, v = torch.linalg.svd(matrix, full_matrices=False)
    s = s / s.norm()
    for _ in range(3):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(matrix), u * s @ v, atol=1e-5, rtol=0)


def test_steps_on_a_mean_loss_are_the_recipes_on_a_summed_one():
    ours, theirs = (SpeedNet(SpeedNetConfig(CLASSES, width=8)).double() for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    muon = Muon(parameter_groups(ours, 6, 0.85, 1e-2), 0.24)
    for group in muon.param_groups:
        group["lr"] *= group.get("scale", 1)
    biases = [parameter for name, parameter in theirs.named_parameters() if name.endswith("bias")]
    rates = [(biases, 0.053), ([theirs.fc.weight], 0.67)]
    groups = [dict(params=group, lr=rate, weight_decay=1e-2 * 6 / rate) for group, rate in rates]
    sgd = torch.optim.SGD(groups, momentum=0.85, nesterov=True)
    velocities = {weight: 0 for weight in theirs.groups.parameters() if weight.ndim == 4}
    for _ in range(3):
        images, labels = 255 * torch.rand(6, 3, 16, 16, dtype=torch.float64), torch.arange(6)
        F.cross_entropy(ours(images), labels).backward()
        F.cross_entropy(theirs(images), labels, reduction="sum").backward()
        muon.step()
        sgd.step()
        for weight in velocities:
            velocities[weight] = 0.6 * velocities[weight] + weight.grad
            step = orthogonalise((weight.grad + 0.6 * velocities[weight]).flatten(1)).view_as(weight)
            weight.data = weight.data / weight.data.norm() * len(weight) ** 0.5 - 0.24 * step
        ours.zero_grad()
        theirs.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-2, rtol=1e-3)


def test_crops_are_reflected_and_each_image_is_mirrored_in_every_other_epoch():
    images, mirrored = torch.randint(256, (24, 3, 9, 9), dtype=torch.uint8), torch.zeros(3, 24, dtype=torch.bool)
    for step in range(6):
        indices, noise = global_batch(0, step + 1, 24, 12)
        for index, row, ours in zip(
            indices, noise, tk.crop_and_flip(images[indices], noise, 2, True, True), strict=True
        ):
            window = TF.crop(TF.pad(images[index], 2, padding_mode="reflect"), int(5 * row[1]), int(5 * row[0]), 9, 9)
            mirrored[step // 2, index] = flipped = row[Noise.ALTERNATING] < 0.5
            assert torch.equal(ours, window.flip(2) if flipped else window)
    assert (mirrored[1:] != mirrored[:-1]).all() and 4 < mirrored[0].sum() < 20


@pytest.mark.parametrize("side", [9, 32, 50])
def test_a_step_runs_on_the_meta_device(side):
    model = SpeedNet(SpeedNetConfig(CLASSES)).to("meta", memory_format=torch.channels_last)
    images = torch.empty(4, 3, side, side, dtype=torch.uint8, device="meta")
    logits = model(tk.crop_and_flip(images, torch.empty(4, 8, device="meta"), 2, True, True))
    logits.sum().backward()
    Muon(parameter_groups(model, 4, 0.85, 2e-6), 0.24).step()
    assert logits.shape == (4, 10)


def test_the_recipe_learns_and_its_augmented_score_is_that_of_six_views(accelerator, tmp_path):
    launch(*FAST, "--flip", "--tta", "--output-dir", tmp_path / "run", processes=2)
    val, model = (
        tk.load_data(accelerator, tk.DataRequest("digits"), 16).val,
        tk.load_model(tmp_path / "run", SpeedNet),
    )
    padded, logits = TF.pad(val.pixels.permute(0, 3, 1, 2), 1, padding_mode="reflect"), 0
    for corner, weight in [(1, 1 / 4), (0, 1 / 8), (2, 1 / 8)]:
        view = TF.crop(padded, corner, corner, 16, 16)
        logits += weight * (model(view) + model(TF.horizontal_flip(view)))
    launch(
        "train_cifar.py",
        "--eval-only",
        "--tta",
        "--data",
        "digits",
        "--init-from",
        tmp_path / "run",
        "--log-dir",
        tmp_path / "again",
    )
    for scored in (results(tmp_path / "run"), results(tmp_path / "again")):
        assert scored["accuracy"] > 0.8
        assert scored["loss"] == pytest.approx(F.cross_entropy(logits, val.labels).item(), rel=1e-4)


def test_the_rate_falls_linearly_and_the_stem_stops_at_three_eighths(tmp_path):
    flags = [*FAST, "--max-steps", 16, "--log-every", 1, "--save-every", 1, "--keep-checkpoints", 16]
    launch(*flags, "--output-dir", tmp_path, prelude=WITH_SCALER)
    assert [row["lr"] for row in metrics(tmp_path)] == pytest.approx([0.24 * (1 - step / 16) for step in range(16)])
    saved = [load_file(tmp_path / f"checkpoints/step-{step}/model.safetensors")["stem_bias"] for step in (5, 6)]
    assert not torch.equal(*saved) and torch.equal(saved[1], weights(tmp_path)["stem_bias"])


@pytest.mark.parametrize(("flags", "named"), [("--stem cifar", "--stem cifar"), ("--image-size 8", "--image-size")])
def test_what_does_not_fit_the_recipe_gets_one_line(flags, named):
    assert named in refusal(*FAST, *flags.split())
