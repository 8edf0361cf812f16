"""--recipe small of train_vqvae.py and train_var.py."""

import pytest
import torch
import torch.nn.functional as F
from backbones import saved
from launching import launch, refusal, results
from layouts import index_of

import trainkit as tk
from models.image_losses import IMAGENET_MEAN, IMAGENET_STD, feature_discriminator
from models.quantiser import VQVAEConfig
from models.vqvae import VQVAE
from trainkit.tasks.var.loss_networks import load_first_stage


def light(levels=(1, 2, 4), scales=(1, 2, 4)):
    return VQVAE(VQVAEConfig(16, 4, 8, levels, 1, scales, share_quant_resi=1, light=True))


@pytest.mark.parametrize(("levels", "finest"), [((1, 2), 3), ((1, 2, 4), 7), ((1, 1, 2, 2, 4), 2)])
def test_a_light_tokenizer_returns_the_size_that_it_was_given(levels, finest):
    model = light(levels, (1, finest))
    images = torch.randint(256, (2, 3, *[finest * 2 ** (len(levels) - 1)] * 2))
    reconstruction, quantised = model(images)
    assert reconstruction.shape == images.shape and quantised.tokens.shape == (2, 1 + finest**2)


def test_latent_noise_has_a_uniform_level_for_each_image():
    model = light()
    model.decoder = torch.nn.Identity()
    images = torch.randint(256, (2000, 3, 16, 16))
    noisy, quantised = model(images, noise=0.6)
    levels = ((noisy - quantised.f_hat).flatten(1).std(1) / quantised.f_hat.std()).detach()
    assert levels.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist() == pytest.approx([0.15, 0.3, 0.45], abs=0.02)
    assert torch.equal(model(images)[0], quantised.f_hat)


def test_the_first_stage_is_that_of_the_whole_resnet(tmp_path):
    from transformers import AutoModel

    stage = load_first_stage(str(saved("timm-resnet", tmp_path)), 32)
    images = torch.rand(2, 3, 32, 32) * 2 - 1
    pixels = F.interpolate((images + 1) / 2, 64, mode="bilinear")
    pixels = (pixels - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor(IMAGENET_STD)[:, None, None]
    whole = AutoModel.from_pretrained(tmp_path).timm_model
    features = stage(images)
    torch.testing.assert_close(features, whole.forward_intermediates(pixels, intermediates_only=True)[1])
    discriminator = feature_discriminator(stage.channels, 8)
    torch.testing.assert_close(discriminator(features)[:1], discriminator(features[:1]))


def test_another_kind_of_backbone_is_refused(tmp_path):
    with pytest.raises(tk.UserError, match="not one of timm's ResNets"):
        load_first_stage(str(saved("vit", tmp_path)), 32)


def test_two_discriminators_are_refused():
    assert "give one" in refusal("train_vqvae.py", "--smoke", "--recipe", "small", "--adversarial", 0.2)


def test_cached_tokens_are_not_shifted():
    assert "--shift 0" in refusal("train_var.py", "--smoke", "--recipe", "small", "--cache-crops", 1)


@pytest.mark.long
def test_typed_flags_change_the_recipes_from_the_tokenizer_to_the_samples(digit_folders, tmp_path):
    flags = ["--data", digit_folders, "--recipe", "small"]
    sizes = ["--image-size", 24, "--ch", 4, "--projected", "untrained", "--adversarial-start", 0.9]
    launch("train_vqvae.py", *flags, *sizes, "--epochs", 10, "--output-dir", "vqvae", cwd=tmp_path)
    config = tk.load_model(tmp_path / "vqvae", VQVAE).config
    assert (config.light, config.patch_nums, config.vocab_size) == (True, (1, 3, 6), 256)
    assert results(tmp_path / "vqvae")["steps"] == 10 * (index_of(digit_folders).trained.sum() // 16)
    mean_images_error = tk.load_unlabelled(str(digit_folders), 24).sample(300).float().var(0).mean()
    assert results(tmp_path / "vqvae")["psnr"] > 10 * torch.log10(255**2 / mean_images_error)

    launch("train_var.py", *flags, "--vae", "vqvae", "--max-steps", 20, "--output-dir", "var", cwd=tmp_path)
    assert results(tmp_path / "var")["vL_mean"] < 0.9 * torch.tensor(256.0).log()
    launch("sample_var.py", "--model", "var", "--samples", 3, "--output-dir", "samples", cwd=tmp_path)
    assert len(list(tmp_path.glob("samples/samples/*/*.png"))) == 3
