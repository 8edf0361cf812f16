"""What a saved model's known answer lets pass, and what it stops."""

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from launching import launch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import trainkit as tk
from models.imagegpt import ImageGPT, ImageGPTConfig
from models.quantiser import VQVAEConfig
from models.resnet import ResNet, ResNetConfig
from models.var import VAR, VARConfig
from models.vqvae import VQVAE
from trainkit.tasks.imagegpt import load_imagegpt, save_imagegpt
from trainkit.tasks.var import check_sampling, load_var
from trainkit.tasks.var.loading import save_var

TOKENIZER = VQVAEConfig(16, 4, 4, (1, 2), 1, (1, 2, 4))


def gpt(**settings):
    model = ImageGPT(ImageGPTConfig(image_size=4, n_clusters=5, hidden_size=16, n_layers=2, n_heads=2, **settings))
    nn.init.normal_(model.lm_head.weight)
    return model


def var(groups=1):
    sizes = dict(patch_nums=(1, 2, 4), vocab_size=16, z_channels=4, groups=groups)
    return VAR(VARConfig(3, depth=2, embed_dim=32, num_heads=2, **sizes))


KINDS = {
    "imagegpt": (gpt, save_imagegpt, load_imagegpt),
    "bert": (lambda: gpt(objective="bert"), save_imagegpt, load_imagegpt),
    "var": (var, lambda model, folder: save_var(model, folder, VQVAE(TOKENIZER)), load_var),
    "vqvae": (lambda: VQVAE(TOKENIZER), tk.save_model, lambda folder: tk.load_model(folder, VQVAE)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_another_kernel_and_half_precision_pass_and_other_attention_does_not(kind, tmp_path, monkeypatch):
    build, save, load = KINDS[kind]
    model = build()
    save(model, tmp_path)
    with sdpa_kernel(SDPBackend.MATH):
        assert tk.model_fingerprint(load(tmp_path)) == tk.model_fingerprint(model)

    attend = F.scaled_dot_product_attention
    with monkeypatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", lambda q, *rest, **more: attend(2 * q, *rest, **more))
        with pytest.raises(tk.UserError, match="outputs differ"):
            load(tmp_path)

    state = load_file(tmp_path / "model.safetensors")
    halved = {name: value.half() if value.is_floating_point() else value for name, value in state.items()}
    save_file(halved, tmp_path / "model.safetensors")
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_without_a_place_stops_the_load(kind, tmp_path):
    build, save, load = KINDS[kind]
    save(build(), tmp_path)
    (tmp_path / "known_answer.safetensors").unlink()  # as in an earlier release's folder
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"transformer.h.0.q_norm.weight": torch.ones(8)}, file)
    with pytest.raises(tk.UserError, match="q_norm"):
        load(tmp_path)


@pytest.mark.parametrize("objective", ["causal", "bert"])
def test_a_folder_is_transformers_imagegpt_only_if_that_gives_its_answer(objective, tmp_path):
    model = gpt(objective=objective)
    save_imagegpt(model, tmp_path / "stock")
    model.ln_f.eps = 1e-2
    save_imagegpt(model, tmp_path / "edited")
    assert "imagegpt" in (tmp_path / "stock/config.json").read_text()
    assert "model_type" not in (tmp_path / "edited/config.json").read_text()
    with pytest.raises(tk.UserError, match="outputs differ"):
        load_imagegpt(tmp_path / "edited")


def test_saving_is_in_full_precision_and_leaves_the_model_and_the_generators_alone(tmp_path):
    model = ResNet(ResNetConfig(("a", "b"), image_size=8, width=4))
    tk.save_model(model, tmp_path / "plain")
    accelerator = Accelerator(cpu=True)
    accelerator.native_amp, before = True, tk.model_fingerprint(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("accelerate.accelerator.get_mixed_precision_context_manager", lambda *_: torch.autocast("cpu"))
        accelerator.prepare(model)
    model.bn1.eval()
    random_state = torch.get_rng_state()
    tk.save_model(model, tmp_path / "prepared")

    plain, prepared = ((tmp_path / name / "known_answer.safetensors").read_bytes() for name in ("plain", "prepared"))
    assert plain == prepared and tk.model_fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training and not model.bn1.training and "_original_forward" in vars(model)


@pytest.mark.parametrize("switch", ["allow_tf32 = True", "fp32_precision = 'tf32'"])
def test_tf32_is_off_for_an_answer_whichever_switch_turned_it_on(switch, tmp_path):
    (tmp_path / "probe.py").write_text(f"""
import torch
from trainkit.store.known_answer import _without_tf32
torch.backends.cuda.matmul.{switch}
def is_on():
    return [each.fp32_precision == "tf32" for each in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)]
with _without_tf32():
    inside = is_on()
print(inside, is_on())
""")
    assert "[False, False] [True, True]" in launch(tmp_path / "probe.py")


class Chaotic(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(3.9))

    def forward(self, x):
        for _ in range(30):
            x = self.rate * x * (1 - x)
        return x

    def example_inputs(self):
        return (torch.rand(16),)


def test_a_model_that_amplifies_rounding_is_not_refused_for_it(tmp_path, monkeypatch):
    tk.save_model(Chaotic(), tmp_path)
    forward = Chaotic.forward
    monkeypatch.setattr(Chaotic, "forward", lambda self, x: forward(self, x.double()))
    model = Chaotic()
    model.rate.data.zero_()
    tk.load_weights(model, tmp_path)
    assert model.rate.item() == pytest.approx(3.9)


@pytest.mark.parametrize("groups", [1, 4])
def test_vars_cache_is_checked_against_a_plain_pass(groups):
    model, quantiser = var(groups), VQVAE(TOKENIZER).quantize
    check_sampling(model, quantiser)
    model.blocks[0].register_forward_hook(lambda _, __, x: x + 0.1 * x.roll(1, 1))  # it looks past the cache
    with pytest.raises(tk.UserError, match="differ from those of a plain forward pass"):
        check_sampling(model, quantiser)
