"""What a card needs, tested without one: few kernels, no waits, and plain words when its memory runs out."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from launching import WITH_SCALER, after_step, assert_same_weights, launch, refusal
from torch.utils._python_dispatch import TorchDispatchMode

import trainkit as tk
from models.imagegpt import ImageGPT, ImageGPTConfig
from models.muon import Muon
from models.quantiser import SCALES, Quantiser, VQVAEConfig
from models.triplane.photo import averaged
from models.var import VAR, VARConfig
from trainkit.compression import hook
from trainkit.launch import devices
from trainkit.run.restore import _lay_out_as_parameters

OUT_OF_MEMORY = "raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')"


class Operations(TorchDispatchMode):
    """Notes each operation that would launch a kernel, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.calls.append((operation.overloadpacket.__name__, args))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("sides", [(1, 2, 3, 4), SCALES["256"], SCALES["512"]])
def test_the_quantiser_averages_as_adaptive_pooling_does_without_what_mps_lacks(sides):
    quantiser = Quantiser(VQVAEConfig(vocab_size=8, z_channels=2, patch_nums=sides))
    maps = torch.randn(2, 2, sides[-1], sides[-1])
    for scale, side in enumerate(sides):
        with Operations() as seen, torch.autocast("cpu", torch.bfloat16):
            ours = quantiser.shrink(maps, scale)
        torch.testing.assert_close(ours, F.adaptive_avg_pool2d(maps, side).flatten(2).mT, rtol=0, atol=1e-6)
        assert sides[-1] % side == 0 or not any("pool" in name for name, _ in seen.calls)


def test_only_cuda_copies_without_waiting():
    tensor = SimpleNamespace(to=lambda device, non_blocking: non_blocking)
    assert [devices.to_device(tensor, torch.device(name)) for name in ("cuda", "mps")] == [True, False]


def test_a_steps_seed_gives_the_stream_of_manual_seed():
    devices.seed_device(5, torch.device("cpu"))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(5)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_steps_each_bank_as_if_alone_with_no_more_kernels_for_more_banks(layout):
    def step(banks, gradients):
        weights = [bank.clone(memory_format=layout) for bank in banks]
        optimizer = Muon([dict(params=weights, momentum=0.6, weight_decay=0.1, orthogonal=True)], lr=0.2)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
        with Operations() as seen:
            optimizer.step()
        return weights, len(seen.calls)

    banks, gradients = torch.randn(2, 5, 4, 3, 2, 2)
    together, kernels = step(banks, gradients)
    for index in range(5):
        (alone,), its_kernels = step(banks[index, None], gradients[index, None])
        torch.testing.assert_close(together[index], alone)
        assert kernels == its_kernels


@pytest.mark.parametrize("feedback", [False, True])
def test_the_hook_launches_no_more_kernels_on_more_ranks(monkeypatch, feedback):
    def kernels(rank, ranks):
        done = lambda *_, **__: SimpleNamespace(wait=lambda: None)  # noqa: E731
        collectives = dict.fromkeys(["all_reduce", "all_to_all_single", "all_gather_into_tensor"], done)
        group = SimpleNamespace(get_rank=lambda: rank, get_world_size=lambda: ranks, **collectives)
        monkeypatch.setattr(hook, "dist", group)
        weights = [torch.empty(shape, device="meta") for shape in [(300, 300), (64, 64), (10,)]]
        bucket = SimpleNamespace(buffer=lambda: weights[0], index=lambda: 0, is_last=lambda: True)
        bucket.parameters = bucket.gradients = lambda: weights
        state = hook.Compression({each: str(each.shape) for each in weights}, 3, feedback=feedback)
        with Operations() as seen:
            hook.quantised_allreduce(state, bucket)
        return len(seen.calls)

    assert kernels(3, 8) == kernels(0, 2)


def test_imagegpt_samples_alike_with_fixed_shapes_and_casts_each_weight_once(monkeypatch):
    model = ImageGPT(ImageGPTConfig(image_size=4, n_clusters=5, hidden_size=16, n_layers=2, n_heads=2))
    torch.nn.init.normal_(model.lm_head.weight)
    noise, prefix = torch.rand(3, 16), torch.randint(5, (3, 4))
    assert torch.equal(model.sample(noise, prefix, fixed_shapes=True), model.sample(noise, prefix))

    attend, lengths = F.scaled_dot_product_attention, Counter()

    def watched(q, k, *more, **settings):
        lengths[k.shape[2]] += 1
        return attend(q, k, *more, **settings)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    with Operations() as seen, torch.autocast("cpu", torch.bfloat16):
        model.sample(noise, fixed_shapes=True)
    assert lengths == {1: 2, 16: 30}
    assert sum(name == "_to_copy" and args[0] is model.h[0].qkv.weight for name, args in seen.calls) == 1


def test_var_recomputes_to_the_same_gradients_and_keeps_less():
    config = VARConfig(3, depth=3, embed_dim=64, num_heads=1, drop_path_rate=0.5, patch_nums=(1, 2, 4), vocab_size=8)
    model, inputs = VAR(config), torch.randn(4, 20, 32)

    def gradients(recompute):
        kept = []
        model.recompute = recompute
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes) or each, lambda each: each):
            loss = model(torch.arange(4), inputs).square().mean()
        return torch.autograd.grad(loss, list(model.parameters())), sum(kept)

    (plain, plain_bytes), (recomputed, fewer_bytes) = gradients(False), gradients(True)
    torch.testing.assert_close(recomputed, plain)
    assert fewer_bytes < plain_bytes / 4


@pytest.mark.long
def test_running_out_of_memory_names_a_fix_that_resumes(tmp_path):
    words = ["train_var.py", "--smoke", "--max-steps", 4, "--save-every", 2, "--samples", 0, "--drop-path", 0]
    launch(*words, "--log-dir", tmp_path / "whole")
    words += ["--log-dir", tmp_path / "run"]
    line = refusal(*words, prelude=after_step(3, OUT_OF_MEMORY))
    assert "out of memory" in line and "--grad-accum 2, or --activation-checkpointing" in line
    assert "4gpu_fsdp.yaml" in line
    for call in ("load_state", "save_state"):  # neither is the checkpoint's fault, or the disk's
        prelude = f"import accelerate\ndef fail(*_, **__): {OUT_OF_MEMORY}\naccelerate.Accelerator.{call} = fail"
        assert refusal(*words, prelude=prelude) == line
    assert "resuming from step 2" in launch(*words, "--grad-accum", 2, "--activation-checkpointing")
    assert_same_weights(tmp_path / "whole", tmp_path / "run", tolerance=1e-3)


def test_accumulation_turns_cuda_graphs_off(monkeypatch):
    for accum, expected in [(1, "reduce-overhead"), (2, "default")]:
        monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "reduce-overhead")
        tk.accelerator_settings(tk.TrainOptions(grad_accum=accum))
        assert os.environ["ACCELERATE_DYNAMO_MODE"] == expected
    assert tk.compile_mode("max-autotune", tk.TrainOptions(grad_accum=2)) == "max-autotune-no-cudagraphs"


SETTINGS = "torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, optimizer.defaults.get('fused')"


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train_cifar.py", "False True None"),
        ("train_cifar.py --tf32", "True True None"),
        ("train_cifar.py --no-tf32", "False False None"),
        ("train_var.py --afuse 0 --samples 0", "True True None"),
        ("train_meta.py", "True True None"),
        ("train_meta.py --no-tf32", "False False None"),
    ],
)
def test_tf32_follows_its_flag_and_no_optimiser_is_barred_from_foreach(words, expected):
    prelude = WITH_SCALER.replace("2.0**17", "1.0") + after_step(1, f"print('tf32', {SETTINGS})")
    assert f"tf32 {expected}" in launch(*words.split(), "--smoke", "--max-steps", 1, prelude=prelude)


def test_a_checkpoint_is_loaded_by_way_of_the_cpu_and_laid_out_as_the_parameters(tmp_path):
    words = ["template.py", "--smoke", "--stop-after", 1, "--log-dir", tmp_path]
    launch(*words)
    prelude = "import accelerate\naccelerate.Accelerator.load_state = lambda *_, **settings: print(settings)"
    assert "{'map_location': 'cpu'}" in launch(*words, prelude=prelude)

    weight, average = torch.zeros(2, 3, 4, 4), torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    _lay_out_as_parameters(states := {weight: {"exp_avg": average}})
    assert states[weight]["exp_avg"].is_contiguous() and torch.equal(states[weight]["exp_avg"], average)


def test_an_old_torch_on_a_mac_avoids_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    for version, precision in [("2.9.1", "no"), ("2.14.0", "fp16")]:
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        assert tk.accelerator_settings(tk.LaunchOptions(mixed_precision="fp16"))["mixed_precision"] == precision


def test_deterministic_turns_benchmarking_off_and_the_cpu_hides_no_gpu():
    cudnn = "torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark, os.environ['CUDA_VISIBLE_DEVICES']"
    settings = dict(prelude=after_step(1, f"print('cudnn', {cudnn})"), env={"CUDA_VISIBLE_DEVICES": "7"})
    words = ["template.py", "--smoke", "--max-steps", 1, "--cpu"]
    assert "cudnn False True 7" in launch(*words, **settings)
    assert "cudnn True False 7" in launch(*words, "--deterministic", **settings)


@pytest.mark.parametrize(("length", "side"), [(128, 28), (10, 4), (4, 6), (16, 4)])
def test_the_photos_maps_are_pooled_as_torch_pools_them(length, side):
    maps = torch.randn(2, 3, length, length)
    torch.testing.assert_close(averaged(maps, side), F.adaptive_avg_pool2d(maps, side))
