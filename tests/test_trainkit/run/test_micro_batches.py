"""The rule of micro-batches on a resume, a user's own Dataset, and the helpers for losses."""

import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from launching import ROOT, assert_same_weights, launch, metrics, results, weights
from torch.utils.data import ChainDataset, Dataset

import trainkit as tk
from trainkit.run.batches import Shares
from trainkit.run.datasets import as_examples
from trainkit.run.micro_batches import MicroBatches
from trainkit.run.state import Place

CIFAR = ["train_cifar.py", "--smoke", "--max-steps", 6, "--base-lr", 0.01]
SIMCLR = [ROOT / "examples" / "simclr.py", "--smoke", "--max-steps", 4]
SEGMENTATION = [ROOT / "examples" / "segmentation.py", "--smoke", "--max-steps", 4]


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    """An unbroken run, and one that was stopped halfway."""
    root = tmp_path_factory.mktemp("four")
    assert "--grad-accum 4 repeats it on one device" in launch(*CIFAR, "--output-dir", root / "whole", processes=4)
    launch(*CIFAR, "--stop-after", 3, "--output-dir", root / "stopped", processes=4)
    return root


@pytest.mark.long
def test_a_run_from_four_processes_goes_on_alike_on_one(on_four, tmp_path):
    run = shutil.copytree(on_four / "stopped", tmp_path / "run")
    assert "warning" not in launch(*CIFAR, "--stop-after", 1, "--output-dir", run) + launch(*CIFAR, "--output-dir", run)
    assert_same_weights(on_four / "whole", run, tolerance=1e-5)


def test_another_number_of_micro_batches_gets_a_warning(on_four, tmp_path):
    run = shutil.copytree(on_four / "stopped", tmp_path / "run")
    assert "a step had 4 micro-batches, and now has 2" in launch(*CIFAR, "--grad-accum", 2, "--output-dir", run)
    assert [entry["micro_batches"] for entry in results(run, "run.json")["history"]] == [4, 2]


def test_a_model_that_does_not_depend_on_them_gets_none(tmp_path):
    words = [*CIFAR, "--norm", "group", "--stop-after", 1, "--output-dir", tmp_path]
    assert "warning" not in launch(*words) + launch(*words, "--grad-accum", 2)


@pytest.mark.long
def test_a_run_that_gathers_keeps_its_accumulation_on_any_processes(tmp_path):
    no_batch_norm = "torch.nn.BatchNorm2d = lambda channels: torch.nn.GroupNorm(1, channels)"

    def train(name, *more, processes):
        return launch(*SIMCLR, *more, "--output-dir", tmp_path / name, processes=processes, prelude=no_batch_norm)

    assert train("whole", "--grad-accum", 2, processes=1).count("the loss compares 32 examples") == 1
    train("broken", "--grad-accum", 2, "--stop-after", 2, processes=2)
    shutil.copytree(tmp_path / "broken", tmp_path / "cut")
    assert "--grad-accum 2, which keeps" in train("broken", processes=4)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken", tolerance=1e-4)
    assert results(tmp_path / "broken")["gathered_batch"] == 32
    assert "compared 32 examples across its processes" in train("cut", "--grad-accum", 4, processes=1)


def test_random_transforms_do_not_depend_on_the_workers(tmp_path):
    for workers in (0, 2):
        launch(*SEGMENTATION, "--workers", workers, "--output-dir", tmp_path / str(workers))
    assert_same_weights(tmp_path / "0", tmp_path / "2")
    assert metrics(tmp_path / "0") == metrics(tmp_path / "2") and "1.running_mean" in weights(tmp_path / "0")


class Draws(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"name": f"image {index}", "draws": [random.random(), np.random.rand(), torch.rand(()).item()]}


def test_each_example_has_its_own_draws_from_every_generator_in_each_epoch():
    def items(step, processes):
        examples = as_examples(Draws(), collate_fn=list)
        shares = [Shares(examples, tk.TrainOptions(batch_size=12), rank, processes)[step] for rank in range(processes)]
        return [item for share in shares for item in share.micro_batches[0]]

    assert items(1, 1) == items(1, 3)
    assert len({draw for step in (1, 2) for item in items(step, 1) for draw in item["draws"]}) == 2 * 12 * 3


def test_loading_leaves_the_global_generators_alone(accelerator):
    def draws_after(action):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        action()
        return Draws()[0]

    assert draws_after(lambda: list(tk.eval_loader(accelerator, Draws(), 5))) == draws_after(lambda: None)


def test_evaluation_draws_do_not_depend_on_the_batch_size(accelerator):
    def items(size):
        return [item for batch in tk.eval_loader(accelerator, Draws(), size, collate_fn=list) for item in batch]

    assert items(5) == items(12)


def test_an_iterable_dataset_gets_one_line(accelerator):
    with pytest.raises(tk.UserError, match="use a map-style Dataset"):
        tk.eval_loader(accelerator, ChainDataset([]), 4)


def test_the_spare_columns_are_noise_in_evaluation_too(accelerator):
    (batch,) = tk.eval_loader(accelerator, tk.load_data(accelerator, tk.DataRequest("digits"), 8).val, 999)
    assert batch.noise.std(0).tolist() == pytest.approx([0] * 5 + [12**-0.5] * 2 + [0], abs=0.03)


def run_of(accelerator, **options):
    run = tk.Run(accelerator, tk.TrainOptions(**options), None, torch.nn.BatchNorm1d(2, momentum=0.5), 9, 9)
    run.progress.step = 1
    return run


def test_only_the_first_micro_batch_moves_the_running_statistics(accelerator):
    run = run_of(accelerator, batch_size=8, grad_accum=2)
    batches = list(torch.randn(2, 4, 2))
    for batch in MicroBatches(run, batches, [run.model]):
        torch.testing.assert_close(run.model(batch).mean(0), torch.zeros(2))
    torch.testing.assert_close(run.model.running_mean, batches[0].mean(0) / 2)
    assert run.model.num_batches_tracked == 1 and run.model.track_running_stats


def test_an_examples_noise_does_not_depend_on_the_micro_batches(accelerator):
    def noise(count):
        run = run_of(accelerator, batch_size=8, grad_accum=count)
        twice = [[tk.example_noise(run, (8 // count, 500)) for _ in "ab"] for _ in MicroBatches(run, [0] * count, [])]
        return torch.cat([torch.stack(pair, 1) for pair in twice])

    assert torch.equal(noise(1), noise(4))
    torch.testing.assert_close(noise(1).flatten(0, 1).cov(), torch.eye(16), atol=0.25, rtol=0)


def test_noise_for_another_number_of_rows_is_refused():
    with pytest.raises(tk.UserError, match="each of 4 examples, and was asked for 8"):
        tk.example_noise(SimpleNamespace(place=Place("a step", 0, 4)), (8, 2))


@pytest.mark.parametrize(("counts", "expected"), [([3, 0, 9], 4), ([0, 0, 0], 1 / 3)])
def test_the_mean_count_is_never_zero(accelerator, counts, expected):
    assert tk.mean_count(run_of(accelerator, grad_accum=3), list(torch.tensor(counts))) == pytest.approx(expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "metric", "bounds"),
    [("flow_matching", "loss", (0, 0.7)), ("simclr", "accuracy", (0.8, 1)), ("segmentation", "mean_iou", (0.9, 1))],
)
def test_each_example_learns_in_its_smoke_run(name, metric, bounds, tmp_path):
    launch(ROOT / "examples" / f"{name}.py", "--smoke", "--output-dir", tmp_path)
    assert bounds[0] < results(tmp_path)[metric] <= bounds[1] and len(list(tmp_path.glob("pictures/*"))) > 1
