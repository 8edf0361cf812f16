import shutil
from types import SimpleNamespace

import pytest
import torch
from launching import ROOT, WITH_SCALER, assert_same_weights, launch, metrics, results, weights
from safetensors.torch import load_file, save_file
from workers.allreduce import BLOCK, SHAPES

from trainkit.compression import hook as allreduce
from trainkit.run.per_process import load_per_process

SCRIPT = "train_cifar.py"
QUANTISED = [index for index, shape in enumerate(SHAPES) if len(shape) > 1 and torch.Size(shape).numel() >= 1024]


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(ROOT / "tests" / "workers" / "allreduce.py", folder, processes=request.param)
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def block_ranges(values):
    """For each value, the range of the block that it is in."""
    return torch.cat([(block.max() - block.min()).expand(len(block)) for block in values.flatten().split(BLOCK)])


@pytest.mark.long
def test_all_ranks_end_bit_identical(ranks):
    for case, first in ranks[0].items():
        assert first["buckets"] >= 8
        for other in ranks[1:]:
            torch.testing.assert_close(other[case]["outputs"], first["outputs"], rtol=0, atol=0, equal_nan=True)


def test_the_mean_is_within_the_error_bound_and_small_parameters_are_exact(ranks):
    for case in [f"nearest {bits}" for bits in range(2, 9)] + [f"stochastic {bits}" for bits in range(1, 9)]:
        divisor = (2 ** int(case[-1]) - 1) * (2 if "nearest" in case else 1)
        for step, outputs in enumerate(ranks[0][case]["outputs"]):
            for index, output in enumerate(outputs):
                shares = [rank[case]["inputs"][step][index] / len(ranks) for rank in ranks]
                error = (output - sum(shares)).abs().flatten()
                if index not in QUANTISED:
                    assert error.max() < 1e-5
                    continue
                ranges = torch.stack([block_ranges(share) for share in shares])
                first = (ranges.sum(0) - ranges.amin(0)) / divisor  # the owner's share is not quantised
                assert (error <= first + (block_ranges(sum(shares)) + 2 * first) / divisor + 1e-5).all()
                assert error.max() > 1e-4


@pytest.mark.parametrize("case", ["feedback 1", "feedback 2"])
def test_with_feedback_nothing_is_lost_even_as_the_loss_scale_changes(ranks, case):
    for index in QUANTISED:
        given = sum(inputs[index] for rank in ranks for inputs in rank[case]["inputs"]) / len(ranks)
        delivered = sum(outputs[index] for outputs in ranks[0][case]["outputs"])
        owed = sum(rank[case]["residuals"][index] for rank in ranks)
        torch.testing.assert_close(delivered + owed, given, rtol=0, atol=1e-3)
        assert owed.norm() < given.norm() / 40  # less than one step's gradient


def test_powersgd_delivers_a_mean_of_its_own_rank_whole_even_after_zeros(ranks):
    for step in range(3):
        shares = zip(*(rank["PowerSGD"]["inputs"][step] for rank in ranks), strict=True)
        means = [sum(each) / len(ranks) for each in shares]
        torch.testing.assert_close(ranks[0]["PowerSGD"]["outputs"][step], means, rtol=0, atol=1e-4)


SEES_A_GPU = """
import trainkit.compression.options as compression
from unittest.mock import patch
hook = compression.low_rank_allreduce
compression.low_rank_allreduce = patch("torch.cuda.is_available", lambda: True)(hook)
"""


@pytest.mark.long
def test_powersgd_resumes_exactly_and_trains_alike_on_other_processes(tmp_path):
    flags = ["--smoke", "--max-steps", 6, "--norm", "group", "--width", 16, "--lr", 0.01, "--powersgd-rank", 2]
    launch(SCRIPT, *flags, "--cpu", "--output-dir", tmp_path / "whole", processes=4, prelude=SEES_A_GPU)
    launch(SCRIPT, *flags, "--output-dir", tmp_path / "4", "--stop-after", 3, processes=4)
    shutil.copytree(tmp_path / "4", tmp_path / "2")
    for processes, tolerance in [(4, 0), (2, 1e-4)]:
        launch(SCRIPT, *flags, "--output-dir", tmp_path / str(processes), processes=processes)
        assert_same_weights(tmp_path / "whole", tmp_path / str(processes), tolerance)
    trained = [value for name, value in weights(tmp_path / "2").items() if name.endswith(("weight", "bias"))]
    factors = [2 * (len(each) + each[0].numel()) for each in trained]
    sent = [part if 2 * part < each.numel() else each.numel() for part, each in zip(factors, trained, strict=True)]
    assert results(tmp_path / "2")["bytes_sent_per_step"] == 4 * sum(sent)


def test_one_ranks_overflow_reaches_all_and_does_not_linger(ranks):
    for rank in ranks:
        overflowed, after = rank["overflow"]["outputs"][2:]
        assert not overflowed[0][0, 0].isfinite() and not overflowed[1][-1, -1].isfinite()
        assert all(gradient.isfinite().all() for gradient in after)


def test_on_fewer_ranks_the_residuals_keep_their_sum(tmp_path):
    for rank in range(11):
        save_file({"w": torch.tensor([2.0**rank])}, tmp_path / f"residuals_{rank}.safetensors")
    states = [allreduce.Compression({torch.zeros(1): "w"}, 2) for _ in range(3)]
    for rank, state in enumerate(states):
        accelerator = SimpleNamespace(process_index=rank, num_processes=3, device="cpu")
        load_per_process(SimpleNamespace(accelerator=accelerator, per_process={"residuals": (state, True)}), tmp_path)
    assert sum(state.residuals["w"] for state in states) == 2**11 - 1


@pytest.mark.long
def test_training_learns_at_four_bits_with_accumulation_and_bf16_and_reports_its_bytes(tmp_path):
    flags = "--dist-backend cgx --quantization-bits 4 --grad-accum 2 --mixed-precision bf16 --epochs 2"
    launch(SCRIPT, "--smoke", *flags.split(), "--output-dir", tmp_path, processes=2)
    assert results(tmp_path)["accuracy"] > 0.8
    trained = [value for name, value in weights(tmp_path).items() if name.endswith(("weight", "bias"))]
    expected = sum(v.numel() * (0.5 + 8 / 1024 if v.ndim > 1 and v.numel() >= 1024 else 4) for v in trained)
    assert expected <= results(tmp_path)["bytes_sent_per_step"] < 1.1 * expected


@pytest.mark.long
def test_stochastic_rounding_with_feedback_and_a_scaler_resumes_exactly_and_on_other_counts(tmp_path):
    flags = ["--smoke", "--max-steps", 12, "--quantization-bits", 4]
    flags += ["--quantization-rounding", "stochastic", "--error-feedback", "on"]
    launch(SCRIPT, *flags, "--output-dir", tmp_path / "whole", processes=2, prelude=WITH_SCALER)
    # Steps 1, 2 and 7 overflow, which empties the residuals.
    launch(SCRIPT, *flags, "--output-dir", tmp_path / "2", "--stop-after", 5, processes=2, prelude=WITH_SCALER)
    assert load_file(tmp_path / "2/checkpoints/step-5/residuals_1.safetensors")["layer4.1.conv1.weight"].any()
    for name in "14":
        shutil.copytree(tmp_path / "2", tmp_path / name)
    for name in "124":
        launch(SCRIPT, *flags, "--output-dir", tmp_path / name, processes=int(name), prelude=WITH_SCALER)
        assert metrics(tmp_path / name)[-1]["loss"] == pytest.approx(metrics(tmp_path / "whole")[-1]["loss"], rel=0.1)
    assert_same_weights(tmp_path / "whole", tmp_path / "2")


@pytest.mark.long
def test_a_compiled_model_compresses_and_saves_as_an_eager_one(tmp_path):
    flags = ["--smoke", "--max-steps", 3, "--quantization-bits", 8, "--base-lr", 0.001]
    launch(SCRIPT, *flags, "--output-dir", tmp_path / "eager", processes=2)
    for more in (["--stop-after", 2], []):
        env = {"ACCELERATE_DYNAMO_BACKEND": "eager"}  # traces as Inductor does, without needing a C++ compiler
        launch(SCRIPT, *flags, *more, "--output-dir", tmp_path / "compiled", processes=2, env=env)
    assert_same_weights(tmp_path / "eager", tmp_path / "compiled", tolerance=1e-4)
    assert results(tmp_path / "compiled")["bytes_sent_per_step"] == results(tmp_path / "eager")["bytes_sent_per_step"]
