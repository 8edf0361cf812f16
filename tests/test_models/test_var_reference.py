import json
from dataclasses import replace

import pytest
import torch
from vectors import DEVICE, REFERENCE, close, read_case, ruled

from models import var, vqvae
from models.quantiser import SCALES, Quantiser, VQVAEConfig, refiner_indices
from models.var import VAR, VARConfig
from models.var_recipe import Schedule, image_metrics, objective, parameter_groups, token_losses
from models.var_sampling import Sampling, filter_logits, sample
from models.vqvae import VQVAE

pytestmark = pytest.mark.reference_var
ROOT = REFERENCE / "var"
TRANSFORMERS = sorted(ROOT.glob("var*/case.json"))


def cases(pattern):
    return pytest.mark.parametrize("path", sorted(ROOT.glob(pattern)), ids=lambda path: path.parent.name)


def shapes(model, prefix=""):
    return [(prefix + name, list(value.shape)) for name, value in model.state_dict().items()]


def filled(model, prefix=""):
    for name, parameter in model.named_parameters():
        parameter.data = ruled(prefix + name, parameter.shape)
    return model.eval().to(DEVICE)


def vae_config(settings):
    return VQVAEConfig(**settings | {"patch_nums": tuple(settings["patch_nums"])})


def build(case):
    vae = filled(VQVAE(vae_config(case["vqvae_config"])))
    settings = {name: value for name, value in case["config"].items() if name != "cond_drop_rate"}
    return filled(VAR(VARConfig(**settings, vocab_size=vae.config.vocab_size, z_channels=vae.config.z_channels))), vae


@cases("vqvae*/case.json")
def test_the_vqvae_matches(path):
    case, given = read_case(path)
    model, atol = filled(VQVAE(vae_config(case["config"]))), case["tolerance"]["atol"]
    assert shapes(model) == list(case["state_dict"].items())
    encoded = model.encoder(given["image_u8"] / 127.5 - 1)
    close(encoded, given["encoder_out"], atol)
    close(model.quant_conv(encoded), given["features"], atol)
    reconstruction, quantised = model(given["image_u8"])
    for scale, tokens in enumerate(quantised.tokens.split(model.quantize.lengths, 1)):
        assert torch.equal(tokens, given[f"tokens_{scale}"].long())
    close(model.quantize.teacher_input(quantised.tokens), given["teacher_input"], atol)
    close(quantised.f_hat, given["f_hat"], atol)
    close(reconstruction.clamp(-1, 1), given["reconstruction"], atol)
    close(quantised.loss, given["vq_loss"].squeeze(), atol)


@cases("quantizer*/case.json")
def test_every_variant_of_the_quantiser_matches(path):
    case, given = read_case(path)
    for name, variant in case["variants"].items():
        choices = {key: variant[key] for key in ("share_quant_resi", "using_znorm")}
        model = filled(Quantiser(vae_config(case["config"] | choices)), "quantize.")
        assert shapes(model, "quantize.") == list(variant["state_dict"].items())
        features = given["features"].clone().requires_grad_()
        quantised = model(features)
        quantised.loss.backward()
        assert torch.equal(quantised.tokens, given[f"{name}.tokens"].long())
        ours = dict(f_hat=quantised.f_hat, vq_loss=quantised.loss, teacher_input=model.teacher_input(quantised.tokens))
        ours |= dict(grad_features=features.grad, grad_embedding=model.embedding.weight.grad)
        for key in (key for key in ours if f"{name}.{key}" in given):
            atol = case["tolerance"]["grad_atol" if "grad" in key else "atol"]
            close(ours[key], given[f"{name}.{key}"].view_as(ours[key]), atol)


@cases("var*/case.json")
def test_the_transformers_logits_samples_and_metrics_match(path):
    case, given = read_case(path)
    (model, vae), tolerance = build(case), case["tolerance"]
    assert shapes(model) == list(case["state_dict"].items())
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[parameter] for parameter in parameter_groups(model)[1]["params"]] == case["decayed"]
    close(vae.quantize.teacher_input(given["tokens"].long()), given["teacher_input"], tolerance["atol"])
    close(model(given["labels"].long(), given["teacher_input"]), given["logits"], tolerance["atol"])

    labels = given["greedy_labels"].long()
    for cached in (True, False):
        settings = Sampling(**case["greedy"], cached=cached)
        tokens, f_hat = sample(model, vae.quantize, labels, [torch.Generator()] * len(labels), settings)
        assert torch.equal(tokens, given["greedy_tokens"].long())
    if "greedy_image" in given:
        image = vae.decode(f_hat[:1]).clamp(-1, 1) / 2 + 0.5
        close(image.view_as(given["greedy_image"]), given["greedy_image"], tolerance["image_atol"])
    logits = model(labels, vae.quantize.teacher_input(tokens))
    figures = image_metrics(token_losses(logits, tokens)[0], logits.argmax(-1) == tokens, model.lengths)
    for name, value in case["metrics_on_greedy"].items():
        assert figures[name].mean().item() == pytest.approx(value, rel=tolerance["rtol"])

    if "logits_clamped" in given:
        for block in model.blocks:
            block.attn.scale_mul_1H11.data += case["clamp_offset"]
        clamped = model(given["labels"].long(), given["teacher_input"])[0]
        close(clamped.view_as(given["logits_clamped"]), given["logits_clamped"], tolerance["clamped_atol"])


@pytest.mark.parametrize("path", [path for path in TRANSFORMERS if "train" in json.loads(path.read_text())])
def test_ten_training_steps_match(path):
    case, given = read_case(path)
    model, flags, rtol = build(case)[0].train(), case["train"]["flags"], case["tolerance"]["rtol"]
    epoch, lengths = flags["iters_per_epoch"], model.lengths
    shape = [flags[name] for name in ("sche", "wp0", "wpe", "pg", "pg0")]
    schedule = Schedule(flags["ep"] * epoch, flags["wp"] * epoch, *shape, flags["pgwp"] * epoch)
    optimizer = torch.optim.AdamW(parameter_groups(model), betas=(0.9, 0.95))
    for step, expected in enumerate(case["train"]["steps"]):
        lr, wd = flags["tlr"] * schedule.rate_ratio(step), schedule.weight_decay(step, flags["twd"], flags["twde"])
        optimizer.param_groups[0].update(lr=lr)
        optimizer.param_groups[1].update(lr=lr, weight_decay=wd)
        stage = schedule.stage(step, len(lengths))
        end = sum(lengths[: stage + 1])
        logits = model(given["labels"].long(), given["teacher_input"][:, : end - lengths[0]])
        losses = token_losses(logits, given["tokens"][:, :end].long(), flags["ls"])[1]
        loss = objective(losses, lengths, stage, schedule.newest_weight(step, len(lengths)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), flags["tclip"])
        optimizer.step()
        optimizer.zero_grad()
        assert dict(stage=stage, lr=lr, wd=wd, loss=loss.item(), grad_norm=norm.item()) == pytest.approx(expected, rtol)
    norms = {name: parameter.norm().item() for name, parameter in model.named_parameters()}
    assert norms == pytest.approx(case["train"]["final_norms"], rel=rtol)


@cases("filter*/case.json")
def test_top_k_and_top_p_keep_the_same_codes(path):
    case, given = read_case(path)
    for index, settings in enumerate(case["settings"]):
        assert torch.equal(filter_logits(given["logits"], **settings).isfinite(), given[f"keep_{index}"].bool())


def test_schedules_stages_and_refiner_choices_match():
    tables = json.loads((ROOT / "schedules.json").read_text())
    for table in (table for name, table in tables.items() if name.startswith("table")):
        given, steps = table["settings"], table["iterations"]
        for kind, rates in table["lr"].items():
            schedule = Schedule(given["max_it"], given["wp_it"], kind, given["wp0"], given["wpe"])
            assert [given["tlr"] * schedule.rate_ratio(step) for step in steps] == pytest.approx(rates, tables["rtol"])
        decays = [schedule.weight_decay(step, given["twd"], given["twde"]) for step in steps]
        assert decays == pytest.approx(table["wd"], tables["rtol"])
    given, stages = tables["progressive"]["settings"], tables["progressive"]["stage_by_iteration"]
    schedule = Schedule(len(stages), given["wp"] * given["iters_per_epoch"], progressive=given["pg"])
    schedule = replace(schedule, first_stage=given["pg0"])
    assert [schedule.stage(step, given["num_scales"]) for step in range(len(stages))] == stages
    for name, indices in tables["phi_index"].items():
        assert refiner_indices(*(int(part[2:]) for part in name.split(","))) == indices


def test_full_size_models_have_the_official_names_and_parameter_counts():
    official = json.loads((ROOT / "official_keys.json").read_text())
    with torch.device("meta"):
        built = {f"var_d{d}": VAR(VARConfig(depth=d, embed_dim=64 * d, num_heads=d)) for d in (16, 20, 24, 30)}
        d36 = VARConfig(depth=36, embed_dim=64 * 36, num_heads=36, shared_aln=True, patch_nums=SCALES["512"])
        built |= {"var_d36_shared_aln_512": VAR(d36), "vae": (vae := VQVAE(VQVAEConfig()))}
    built |= {"vae_encoder": vae.encoder, "vae_decoder": vae.decoder}
    assert {name: sum(p.numel() for p in built[name].parameters()) for name in built} == official["parameter_counts"]
    assert shapes(vae) == list(official["vae_ch160v4096z32"]["state_dict"].items())
    assert shapes(built["var_d16"]) == list(official["var_d16"]["state_dict"].items())
    levels = torch.tensor([[scale for scale, side in enumerate(SCALES["256"]) for _ in range(side * side)]])
    assert var.infer_config(built["var_d16"].state_dict() | {"lvl_1L": levels}) == VARConfig()
    assert vqvae.infer_config(vae.state_dict()) == VQVAEConfig()
