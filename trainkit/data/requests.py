"""From a job's options to its data, with what its run or its starting model already knows about that."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainkit.data.index import DataRequest, read_index
from trainkit.data.loading import load_data
from trainkit.data.sets import ImageData
from trainkit.data.sources import request_for
from trainkit.errors import rank
from trainkit.launch.options import DataOptions, TrainOptions, was_typed
from trainkit.old_runs.datasets import stored_index, with_marks
from trainkit.old_runs.runs import read_run_json
from trainkit.run.find import own_run, resumed_run
from trainkit.run.records import read_record


def load_splits(accelerator: Accelerator, options: DataOptions, side: int, **settings: Any) -> ImageData:
    """Load `--data` as a training and an evaluation split. A resumed run gets its own again. Waits for all processes.

    Args:
        accelerator: the job's.
        options: from `set_up_training`, or from `parse_options`.
        side: that of the square images, in pixels.
        settings: the keyword arguments of `load_data`, such as `labelled=True`.
    """
    return load_data(accelerator, data_request(options), side, **settings)


def data_request(options: DataOptions) -> DataRequest:
    """Return what `load_data` needs. A resumed run brings its index of images, and a new one that of `--init-from`.

    Args:
        options: from `set_up_training`, or from `parse_options`.
    """
    request = replace(request_for(options), asked_for_workers=was_typed(options, "workers"))
    if not isinstance(options, TrainOptions) or rank() != 0:  # only the main process lists the data
        return request
    if run := resumed_run(options) or own_run(options):
        request = replace(request, is_own=True, resumes=True)
        return replace(request, index=stored_index(run, read_run_json(run)["data_identity"], request))
    if options.init_from:
        return with_model(request, options.init_from)
    return request


def with_model(request: DataRequest, model: str | Path) -> DataRequest:
    """`request` with a saved model's record, and with its run's index if there is one. For the main process."""
    record = read_record(model)
    request = replace(request, model=str(model), record=record)
    folder = record.index_folder
    if folder and not (folder / "run.json").exists():  # a model away from its run, which 0.3.0 gave an index
        return replace(request, index=read_index(folder))

    index = stored_index(folder, record.data_identity, request)
    lacks_marks = index is None or index.marks is None
    if folder and lacks_marks and not request.is_own:
        index = with_marks(folder) or index
    return replace(request, index=index)
