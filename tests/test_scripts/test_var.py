import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from launching import WITH_SCALER, assert_same_weights, contents, launch, metrics, refusal, results, weights
from PIL import Image
from sklearn.datasets import load_digits
from transformers import Dinov2Config, Dinov2Model

import trainkit as tk
from models.var import VAR, Block, VARConfig
from models.var_recipe import Schedule
from models.var_sampling import Sampling, kept_tokens, sample
from models.vqvae import VQVAE
from trainkit.tasks.var.loading import SMOKE_TOKENIZER, load_var, load_vqvae, parse_scales

SMALL = VARConfig(7, depth=2, embed_dim=128, num_heads=2, patch_nums=(1, 2, 3, 4), vocab_size=64, z_channels=8)
QUICK = ["--smoke", "--max-steps", 3, "--log-every", 1, "--samples", 0]


@pytest.fixture(scope="module")
def vae_run(tmp_path_factory):
    launch("train_vqvae.py", "--smoke", "--output-dir", folder := tmp_path_factory.mktemp("vqvae"))
    return folder


@pytest.fixture(scope="module")
def var_run(tmp_path_factory, vae_run):
    launch("train_var.py", "--smoke", "--vae", vae_run, "--output-dir", folder := tmp_path_factory.mktemp("var"))
    return folder


def held_out_digits():
    digits = load_digits()
    held = tk.hold_out(torch.tensor(digits.target))[1]
    images = torch.tensor(np.rint(digits.images[held] * 255 / 16)).byte()[:, None].repeat(1, 3, 1, 1)
    return images, torch.tensor(digits.target[held])


def test_the_tokenizer_learns_and_reports_its_psnr(vae_run):
    images, model = held_out_digits()[0], load_vqvae(str(vae_run))
    error = (model.paint(model.encode(images).f_hat).double() - images).square().mean().item()
    assert results(vae_run)["psnr"] == pytest.approx(10 * math.log10(255**2 / error), abs=0.01)
    assert error < 0.5 * images.double().var(0).mean() and results(vae_run)["code_usage"] > 80
    assert list(vae_run.glob("pictures/scales-*.png"))


def test_the_transformer_learns_and_its_validation_hides_no_label(var_run):
    (images, labels), model, vae = held_out_digits(), load_var(str(var_run)), load_vqvae(str(var_run))
    tokens = vae.encode(images).tokens
    logits = model(labels, vae.quantize.teacher_input(tokens))
    losses, correct = -logits.log_softmax(-1).gather(2, tokens[..., None]), (logits.argmax(-1) == tokens) * 100.0
    ours = [results(var_run)[name] for name in ("vL_mean", "vL_tail", "vacc_mean", "vacc_tail")]
    expected = [losses.mean(), losses[:, -16:].mean(), correct.mean(), correct[:, -16:].mean()]
    assert ours == pytest.approx([each.item() for each in expected], rel=2e-3) and ours[0] < math.log(64) - 0.5


@pytest.mark.long
def test_the_perceptual_loss_changes_training_and_revival_raises_code_usage(tmp_path):
    backbone = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    Dinov2Model(backbone).save_pretrained(tmp_path / "backbone")
    perceptual = ["--perceptual", tmp_path / "backbone", "--perceptual-size", 28]
    for name, flags in {"plain": [], "perceptual": perceptual, "dead": ["--revive-every", 0]}.items():
        launch("train_vqvae.py", "--smoke", "--max-steps", 4, *flags, "--output-dir", tmp_path / name)
    row = metrics(tmp_path / "perceptual")[-1]
    assert row["loss"] == pytest.approx(row["pixel_loss"] + 0.25 * row["vq_loss"] + 0.5 * row["perceptual_loss"])
    assert row["pixel_loss"] != metrics(tmp_path / "plain")[-1]["pixel_loss"]
    assert results(tmp_path / "dead")["code_usage"] < results(tmp_path / "plain")["code_usage"]


@pytest.mark.long
def test_the_cache_gives_the_same_training_resumes_and_is_never_mistaken(vae_run, tmp_path):
    cached = [*QUICK, "--token-cache", tmp_path / "cache"]
    launch("train_var.py", *QUICK, "--vae", vae_run, "--output-dir", tmp_path / "direct")
    launch("train_var.py", *cached, "--vae", vae_run, "--output-dir", tmp_path / "cached")
    assert_same_weights(tmp_path / "direct", tmp_path / "cached", 1e-5)

    whole, shards = contents(tmp_path / "cache"), sorted(tmp_path.glob("cache/*/train-1/*.npy"))
    shards[0].unlink()
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    untouched = shards[2].stat().st_mtime_ns
    launch("train_var.py", *cached, "--vae", vae_run, processes=2)
    assert contents(tmp_path / "cache") == whole and shards[2].stat().st_mtime_ns == untouched
    launch("train_var.py", *cached)
    assert len(list(tmp_path.glob("cache/*"))) == 2


@pytest.mark.long
def test_a_folder_streams_with_random_crops_and_caches_several(vae_run, digit_folders, tmp_path):
    flags = [*QUICK, "--vae", vae_run, "--data_path", digit_folders, "--mid_reso", 1.5, "--hflip=1", "--workers", 1]
    assert "read from disk" in launch("train_var.py", *flags)
    launch("train_var.py", *flags, "--cache-crops", 3, "--token-cache", tmp_path)
    shard = np.load(min(tmp_path.glob("*/train-3-flip/*.npy")))
    assert shard.shape == (64, 3, 30) and (shard[:, 0] != shard[:, 2]).any(1).mean() > 0.8


def test_upstreams_flags_do_their_jobs(tmp_path):
    typed = "--local_debug=1 --depth=1 --bs=128 --ac=2 --ep=0.5 --fp16=1 --alng=1e-3 --wpe=0.1 --tblr=1e-3 --wp=0.17"
    typed += " --twde=0.08 --saln=1 --anorm=0 --tclip=0 --pg=1 --pg0=0 --afuse=0 --fuse=0 --opt=adam --dbg_nan=1"
    launch("train_var.py", *typed.split(), "--log-every", 1, "--local_out_dir_path", tmp_path, prelude=WITH_SCALER)
    rows, names = metrics(tmp_path), weights(tmp_path).keys()
    assert [row["lr"] for row in rows[::2]] + [rows[5]["lr"]] == pytest.approx([2.5e-6, 5e-4, 3.5e-4, 5e-5])
    assert [row["stage"] for row in rows] == [0, 0, 0, 1, 1, 2] and "L_tail" not in rows[-1]
    assert (rows[0]["wd"], rows[-1]["wd"]) == pytest.approx((0.05, 0.08))
    assert rows[0]["loss"] == pytest.approx(math.log(64) / 30, rel=0.01)
    assert "blocks.0.ada_gss" in names and "blocks.0.attn.scale_mul_1H11" not in names


@pytest.mark.long
@pytest.mark.parametrize("training_checkpoint", [False, True])
def test_official_files_are_fine_tuned_on_new_classes_and_sampled(training_checkpoint, tmp_path):
    model, vae = VAR(SMALL), VQVAE(replace(SMOKE_TOKENIZER, patch_nums=(1, 2, 3, 4, 6)))
    files = [tmp_path / "var.pth", "--vae", tmp_path / "vae.pth"]
    torch.save(model.state_dict(), files[0])
    torch.save(vae.state_dict(), files[2])
    if training_checkpoint:
        trainer = {"var_wo_ddp": model.state_dict(), "vae_local": vae.state_dict()}
        files = [tmp_path / "ar-ckpt-last.pth"]
        torch.save({"epoch": 1, "args": "exit(3)", "trainer": trainer}, files[0])
    flags = [*QUICK, "--pn", "1-2-3-4", "--tlr", 1e-9, "--output-dir", tmp_path / "run"]
    launch("train_var.py", *flags, "--init-from", *files)
    tuned = weights(tmp_path / "run")
    assert len(tuned["class_emb.weight"]) == 11
    torch.testing.assert_close(tuned["class_emb.weight"][-1], model.class_emb.weight[-1])
    torch.testing.assert_close(tuned["head.weight"], model.head.weight)
    launch("sample_var.py", "--model", *files, "--samples", 7, "--output-dir", tmp_path / "samples")
    assert sorted(path.name for path in tmp_path.glob("samples/samples/*")) == list("0123456")


def test_a_sample_depends_on_the_seed_and_its_index_alone(var_run, tmp_path):
    flags = ["--model", var_run, "--classes", 3, "none", "--top-p", 0.9, "--save", "png", "npz", "--output-dir"]
    launch("sample_var.py", *flags, tmp_path / "1", "--samples", 7)
    launch("sample_var.py", *flags, tmp_path / "2", "--samples", 5, "--batch-size", 4, processes=2)
    one, two = (np.load(tmp_path / name / "samples.npz")["arr_0"] for name in "12")
    assert one.shape == (7, 8, 8, 3) and len(np.unique(one, axis=0)) == 7
    assert two.dtype == np.uint8 and np.abs(one[:5].astype(int) - two).max() <= 1
    assert (np.array(Image.open(tmp_path / "1" / "samples" / "none" / "000003.png")) == one[3]).all()


def test_inpainting_keeps_what_lies_outside_the_box_or_mask(var_run, digit_folders, tmp_path):
    Image.fromarray(np.repeat([0, 255], 32).reshape(8, 8).astype("uint8")).save(tmp_path / "mask.png")
    source = digit_folders / "0" / "0.png"
    flags = ["--model", var_run, "--inpaint", source, "--save", "npz", "--output-dir"]
    launch("sample_var.py", *flags, tmp_path / "box", "--box", 0, 0.5, 1, 1)
    launch("sample_var.py", *flags, tmp_path / "mask", "--mask", tmp_path / "mask.png")
    launch("sample_var.py", *flags, tmp_path / "all", "--box", 0, 0, 1, 1)
    box, mask, free = (np.load(tmp_path / name / "samples.npz")["arr_0"][..., 0] for name in ("box", "mask", "all"))
    top = np.array(Image.open(source), float)[:3]
    assert (box == mask).all() and np.square(box[:, :3] - top).mean() < 0.5 * np.square(free[:, :3] - top).mean()


@pytest.mark.parametrize("more_smooth", [False, True])
def test_given_tokens_stay_and_sampling_enters_eval_mode(more_smooth):
    model, quantiser = VAR(replace(SMALL, drop_path_rate=0.5)).train(), VQVAE(SMOKE_TOKENIZER).quantize
    kept = kept_tokens(torch.tensor([[1, 1, 0, 0]] * 4), SMALL.patch_nums)
    assert kept.tolist() == [1, *[1, 0] * 2, *[1, 0, 0] * 3, *[1, 1, 0, 0] * 4]
    given, settings = torch.randint(64, (1, 30)).where(kept, -1), Sampling(more_smooth=more_smooth)
    runs = [sample(model, quantiser, torch.tensor([2]), [tk.generator(0)], settings, given) for _ in range(2)]
    torch.testing.assert_close(*runs)
    assert torch.equal(runs[0][0][:, kept], given[:, kept]) and model.training
    assert torch.allclose(runs[0][1], quantiser.partial_sums(runs[0][0])[-1]) != more_smooth


def test_initial_weights_have_the_recipes_deviations():
    model = VAR(SMALL)
    model.initialise(ini=0.04, hd=0.1, aln=0.5, alng=0.01)
    state, gates = model.state_dict(), model.blocks[1].ada_lin[1].weight
    expected = {"head.weight": 0.004, "head_nm.ada_lin.1.weight": 0.02, "blocks.0.ffn.fc2.weight": 0.02}
    expected |= {"blocks.0.ffn.fc1.weight": 0.04, "pos_1LC": 384**-0.5, "head.bias": 0}
    assert {name: state[name].std().item() for name in expected} == pytest.approx(expected, rel=0.05)
    assert (gates[:256].std().item(), gates[256:].std().item()) == pytest.approx((4e-4, 0.02), rel=0.05)


def test_drop_path_drops_each_branch_of_each_sample_on_its_own():
    x = torch.randn(1, 3, 128).expand(2000, 3, 128)
    outputs = Block(SMALL, 0.25)(x, x[:, :1], None, None, 0)
    assert (outputs == x).all(2).all(1).float().mean().item() == pytest.approx(0.25**2, abs=0.015)


def test_one_scale_and_one_step_divide_by_nothing():
    model, vae = VAR(replace(SMALL, patch_nums=(2,))), VQVAE(replace(SMOKE_TOKENIZER, patch_nums=(2,)))
    tokens, _ = sample(model, vae.quantize, torch.tensor([0]), [tk.generator(0)], Sampling())
    assert model(torch.tensor([0]), vae.quantize.teacher_input(tokens)).shape == (1, 4, 64)
    assert Schedule(1, 0.02).rate_ratio(0) == 1


def test_both_models_run_on_the_meta_device():
    model, vae = VAR(replace(SMALL, drop_path_rate=0.1)).to("meta"), VQVAE(SMOKE_TOKENIZER).to("meta")
    images, quantised = vae(torch.zeros(2, 3, 8, 8, dtype=torch.uint8, device="meta"))
    logits = model(quantised.tokens[:, 0], vae.quantize.teacher_input(quantised.tokens))
    (images.sum() + quantised.loss + logits.sum()).backward()
    assert all(parameter.grad.is_meta for parameter in [*model.parameters(), *vae.parameters()])


def test_a_file_that_is_not_what_it_is_said_to_be_is_named(vae_run, var_run, tmp_path):
    torch.save(VAR(SMALL).state_dict(), tmp_path / "var.pth")
    torch.save({"weights": shutil.rmtree}, tmp_path / "code.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "var.pth").read_bytes()[:1000])
    for load, name, cause in [
        (load_vqvae, tmp_path / "var.pth", "does not hold a VQVAE.*train_vqvae.py"),
        (load_vqvae, tmp_path / "absent.pth", "no tokenizer.*train_vqvae.py"),
        (load_var, vae_run, "holds a VQVAE"),
        (load_var, tmp_path / "code.pth", "could run code"),
        (load_var, tmp_path / "cut.pth", "not a whole"),
        (parse_scales, "1_3_2", "rising sides"),
    ]:
        with pytest.raises(tk.UserError, match=cause):
            load(str(name))


def test_options_that_do_not_fit_the_tokenizer_get_one_line(vae_run):
    assert "train_vqvae.py" in refusal("train_var.py", "--data", "digits")
    for flags, cause in [
        (["--pn", "256"], "was trained for the scales 1_2_3_4"),
        (["--patch_size", 16], "stride is 2"),
        (["--image-size", 32], "make 8 pixels"),
        (["--sche", "linear"], "linear is not cos"),
    ]:
        assert cause in refusal("train_var.py", "--smoke", "--vae", vae_run, *flags)


def test_gradients_are_clipped_to_tclip_and_the_norm_is_logged_before_that(tmp_path):
    prelude = """
from torch.optim.optimizer import register_optimizer_step_pre_hook
def report(optimizer, *_):
    gradients = [p.grad.flatten() for group in optimizer.param_groups for p in group["params"]]
    print("applied", torch.cat(gradients).double().norm().item())
register_optimizer_step_pre_hook(report)
"""
    applied = {}
    for limit in (0, 0.01):
        flags = [*QUICK, "--max-steps", 1, "--ac", 2, "--tclip", limit, "--output-dir", tmp_path / str(limit)]
        applied[limit] = float(launch("train_var.py", *flags, prelude=prelude).split("applied ")[1].split()[0])
    assert applied[0] > 0.02 and applied[0.01] == pytest.approx(0.01, rel=1e-3)
    assert metrics(tmp_path / "0.01")[0]["grad_norm"] == pytest.approx(applied[0], rel=1e-4)


@pytest.mark.long
def test_label_dropout_hides_the_asked_share_of_labels_and_changes_no_other():
    prelude = """
from models.var import VAR
forward = VAR.forward
def report(self, labels, *rest):
    if self.training:
        print("labels", *labels.tolist())
    return forward(self, labels, *rest)
VAR.forward = report
"""
    seen = {}
    for share in (0, 0.3):
        output = launch("train_var.py", *QUICK, "--bs", 256, "--cond-drop", share, prelude=prelude)
        seen[share] = np.array([line.split()[1:] for line in output.splitlines() if line.startswith("labels")], int)
    hidden = seen[0.3] == 10
    assert seen[0].max() == 9
    assert hidden.mean() == pytest.approx(0.3, abs=0.04) and (seen[0.3] == seen[0])[~hidden].all()


@pytest.mark.long
def test_twd_shrinks_the_decayed_weights_alone(tmp_path):
    for decay in (0, 10):
        flags = [*QUICK, "--max-steps", 1, "--tlr", 0.01, "--twd", decay, "--output-dir", tmp_path / str(decay)]
        launch("train_var.py", *flags)
    plain, decayed = weights(tmp_path / "0"), weights(tmp_path / "10")
    name = "blocks.0.ffn.fc1.weight"
    assert (decayed[name].norm() / plain[name].norm()).item() == pytest.approx(0.9, abs=0.01)
    assert torch.equal(decayed["pos_1LC"], plain["pos_1LC"])


@pytest.mark.long
def test_vfast_compiles_the_encoder_in_its_mode_and_trains_alike(tmp_path):
    prelude = """
compile = torch.compile
def on_a_cpu(call, mode):
    print("compiled", type(call.__self__).__name__, mode)
    return compile(call, backend="eager")
torch.compile = on_a_cpu
"""
    output = launch("train_var.py", *QUICK, "--vfast", 2, "--output-dir", tmp_path / "compiled", prelude=prelude)
    launch("train_var.py", *QUICK, "--output-dir", tmp_path / "plain")
    assert "compiled Encoder max-autotune" in output
    torch.testing.assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "plain"), rtol=0, atol=0)
