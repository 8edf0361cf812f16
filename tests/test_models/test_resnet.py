import pytest
import torch
import torch.nn.functional as F
import torchvision
from torchvision.transforms.v2 import functional as TF

from models.resnet import Block, ResNet, ResNetConfig
from models.speedrun import SpeedNet, SpeedNetConfig
from trainkit import crop_and_flip, load_model, save_model

CLASSES = tuple("abcdefghij")


@pytest.mark.parametrize("side", [32, 40])
def test_logits_and_gradients_are_those_of_torchvisions_resnet18(side):
    config = ResNetConfig(CLASSES, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    ours, theirs = ResNet(config).double(), torchvision.models.resnet18(num_classes=10).double()
    ours.load_state_dict(theirs.state_dict())
    images, labels = torch.randint(256, (4, 3, side, side), dtype=torch.uint8), torch.arange(4)
    logits = ours(images), theirs(TF.normalize(images.double() / 255, config.mean, config.std))
    for each in logits:
        F.cross_entropy(each, labels).backward()
    torch.testing.assert_close(*logits, atol=1e-5, rtol=1e-5)
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [4, 6, 8, 12])
@pytest.mark.parametrize("side", [8, 7])
def test_a_narrow_shortcut_has_the_right_gradient_in_channels_last(width, side):
    torch.manual_seed(0)
    shortcut = Block(width, 2 * width, 2, "batch").downsample[0].to(memory_format=torch.channels_last)
    x, upstream = torch.randn(128, side, side, width).permute(0, 3, 1, 2), torch.randn(128, 2 * width, 4, 4)
    shortcut(x).backward(upstream)
    expected = torch.nn.grad.conv2d_weight(x.double(), shortcut.weight.shape, upstream.double(), stride=2)
    torch.testing.assert_close(shortcut.weight.grad.double(), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("stem", ["imagenet", "cifar"])
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_step_runs_on_the_meta_device(stem, norm):
    model = ResNet(ResNetConfig(CLASSES, stem=stem, norm=norm)).to("meta", memory_format=torch.channels_last)
    images = torch.empty(4, 3, 32, 32, dtype=torch.uint8, device="meta")
    logits = model(crop_and_flip(images, torch.empty(4, 8, device="meta"), 4, True))
    logits.sum().backward()
    assert logits.shape == (4, 10)
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize(("padding", "flip"), [(4, True), (2, False), (0, True)])
def test_batched_augmentation_equals_torchvisions_image_by_image(padding, flip):
    images, noise = torch.randint(256, (64, 3, 12, 12), dtype=torch.uint8), torch.rand(64, 8)
    augmented = crop_and_flip(images, noise, padding, flip)
    assert augmented.is_contiguous(memory_format=torch.channels_last)
    for image, (across, down, mirror, *_), ours in zip(images, noise.tolist(), augmented, strict=True):
        window = TF.crop(TF.pad(image, padding), int(down * (2 * padding + 1)), int(across * (2 * padding + 1)), 12, 12)
        assert torch.equal(ours, TF.horizontal_flip(window) if flip and mirror < 0.5 else window)


def test_a_saved_model_loads_with_one_call(tmp_path):
    model = ResNet(ResNetConfig(("é", "b"), mean=(0.1, 0.2, 0.3), width=4)).to(memory_format=torch.channels_last).eval()
    save_model(model, tmp_path)
    loaded, images = load_model(tmp_path, ResNet), torch.randint(256, (2, 3, 32, 32))
    assert loaded.config == model.config
    torch.testing.assert_close(loaded(images), model(images))


def test_floats_in_the_wrong_range_are_refused():
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    for model in (ResNet(ResNetConfig(CLASSES, width=4)), SpeedNet(SpeedNetConfig(CLASSES, width=4))):
        for right in (images, images.float(), torch.zeros(2, 3, 32, 32)):
            model.eval()(right)
        for wrong in (images / 255, (images / 255 - 0.45) / 0.23):
            with pytest.raises(ValueError, match=r"takes pixels in \[0, 255\]"):
                model(wrong)
