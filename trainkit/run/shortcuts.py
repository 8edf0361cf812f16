"""The short calls of the template. Each is two calls of the API that most scripts make together."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainkit.data.batches import run_length
from trainkit.data.loading import load_data
from trainkit.data.sets import ImageData
from trainkit.launch.job import start_job
from trainkit.launch.options import DataOptions, Options, TrainOptions
from trainkit.run.find import data_request, needs_first_weights
from trainkit.run.folder import keep_best, start_run
from trainkit.run.loop import Element, evaluation_due, stoppable
from trainkit.run.metrics import log_evaluation
from trainkit.run.options import find_run
from trainkit.run.sharding import shard
from trainkit.run.state import Run
from trainkit.store.weights import load_weights


def set_up_training(accelerator: Accelerator, options: Options) -> Options:
    """`start_job`, and then `find_run`, whose options it returns. Waits for all processes."""
    start_job(accelerator, options)
    return find_run(accelerator, options)


def load_splits(accelerator: Accelerator, options: DataOptions, side: int, **settings: Any) -> ImageData:
    """`load_data`, with these `settings`, on the `data_request` of the options. Waits for all processes."""
    return load_data(accelerator, data_request(options), side, **settings)


def init_model(
    accelerator: Accelerator, options: TrainOptions, model: nn.Module, blocks: Iterable[nn.Module] = ()
) -> None:
    """`load_weights` from any `--init-from` in a new run, and then `shard`. Waits for all processes."""
    if options.init_from and needs_first_weights(accelerator, options):
        load_weights(model, options.init_from)
    shard(accelerator, model, blocks)


def claim_run(
    accelerator: Accelerator,
    options: TrainOptions,
    model: nn.Module,
    train: Sized,
    data: ImageData | str,
    **settings: Any,
) -> Run:
    """`start_run`, with these `settings`, for the `run_length` that `train` gives. Waits for all processes."""
    total_steps, steps_per_epoch = run_length(options, len(train))
    return start_run(accelerator, options, model, total_steps, steps_per_epoch, data, **settings)


def evaluation_batches(run: Run, loader: Iterable[Element]) -> Iterator[Element] | None:
    """The `stoppable` batches of `loader` if `evaluation_due`, and else None. Waits for all processes."""
    return stoppable(run, loader) if evaluation_due(run) else None


def log_and_keep_best(
    run: Run, scores: Mapping[str, Any], metric: str, *, higher_is_better: bool, prefix: str = "val_"
) -> None:
    """`log_evaluation`, and then `keep_best` by one of the scores. Waits for all processes."""
    log_evaluation(run, scores, prefix)
    keep_best(run, metric, higher_is_better=higher_is_better)
