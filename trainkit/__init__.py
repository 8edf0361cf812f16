"""The plain functions that the scripts share. `__all__` is what users may rely on; docs/api.md describes it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainkit import errors
from trainkit.compression.options import compress_gradients
from trainkit.errors import UserError, blame, say, say_table
from trainkit.launch.accelerator import accelerator_settings, allow_repeated_backward, compile_mode
from trainkit.launch.classes import load_class
from trainkit.launch.job import on_main, start_job
from trainkit.launch.options import (
    DataOptions,
    LaunchOptions,
    RunOptions,
    TrainOptions,
    class_option,
    common,
    flag,
    option,
    was_typed,
    with_preset,
)
from trainkit.run.batches import Noise, check_warm_up, eval_loader, index_loader, run_length, steps_asked
from trainkit.run.command import Command
from trainkit.run.datasets import files_fingerprint, hold_out
from trainkit.run.find import find_run, resumed_config, resumed_run, set_up_training
from trainkit.run.links import link_to_model
from trainkit.run.loop import end_step, evaluation_batches, evaluation_due, steps, stoppable, train_batches
from trainkit.run.metrics import log_evaluation, log_picture, record
from trainkit.run.micro_batches import example_noise, gather_with_gradients, mean_count
from trainkit.run.outputs import claim_folder, claim_output, output_folder
from trainkit.run.per_process import register_per_process
from trainkit.run.records import read_record
from trainkit.run.results import finish_job, finish_run, keep_best, log_and_keep_best
from trainkit.run.settle import settle_options
from trainkit.run.sharding import building, shard
from trainkit.run.start import RunFinished, claim_run, init_model, needs_first_weights, start_run
from trainkit.run.state import Run
from trainkit.seeds import derive_seed, generator, sample_noise
from trainkit.set_up import parse_options, read_command, resume
from trainkit.store.files import as_word, digest, folder_name, replacing, write_json
from trainkit.store.pictures import plot_captioned, plot_lines, save_grid, save_image
from trainkit.store.weights import config_class, copy_weights, load_model, load_weights, model_fingerprint, save_model

if TYPE_CHECKING:
    from trainkit.data.accuracy import accuracy_scores
    from trainkit.data.augment import crop_and_flip
    from trainkit.data.columns import READING_FLAGS
    from trainkit.data.evaluation import as_read_before, start_evaluation
    from trainkit.data.index import DataRequest
    from trainkit.data.loading import load_data, load_unlabelled
    from trainkit.data.requests import data_request, load_splits
    from trainkit.data.sets import Batch, ImageData, ImageSet, drop_unreadable, unseen_images

# The modules of trainkit.data that have the names above. Each is imported when a script first uses one of its names, so
# a script with its own Dataset imports none of them.
_DATA_MODULES = {
    "accuracy_scores": "accuracy",
    "crop_and_flip": "augment",
    "READING_FLAGS": "columns",
    "as_read_before": "evaluation",
    "start_evaluation": "evaluation",
    "unseen_images": "sets",
    "DataRequest": "index",
    "load_data": "loading",
    "load_unlabelled": "loading",
    "data_request": "requests",
    "load_splits": "requests",
    "Batch": "sets",
    "ImageData": "sets",
    "ImageSet": "sets",
    "drop_unreadable": "sets",
}

__all__ = [
    "READING_FLAGS",
    "Batch",
    "Command",
    "DataOptions",
    "DataRequest",
    "ImageData",
    "ImageSet",
    "LaunchOptions",
    "Noise",
    "Run",
    "RunFinished",
    "RunOptions",
    "TrainOptions",
    "UserError",
    "accelerator_settings",
    "accuracy_scores",
    "allow_repeated_backward",
    "as_read_before",
    "as_word",
    "blame",
    "building",
    "check_warm_up",
    "claim_folder",
    "claim_output",
    "claim_run",
    "class_option",
    "common",
    "compile_mode",
    "compress_gradients",
    "config_class",
    "copy_weights",
    "crop_and_flip",
    "data_request",
    "derive_seed",
    "digest",
    "drop_unreadable",
    "end_step",
    "eval_loader",
    "evaluation_batches",
    "evaluation_due",
    "example_noise",
    "files_fingerprint",
    "find_run",
    "finish_job",
    "finish_run",
    "flag",
    "folder_name",
    "gather_with_gradients",
    "generator",
    "hold_out",
    "index_loader",
    "init_model",
    "keep_best",
    "link_to_model",
    "load_class",
    "load_data",
    "load_model",
    "load_splits",
    "load_unlabelled",
    "load_weights",
    "log_and_keep_best",
    "log_evaluation",
    "log_picture",
    "mean_count",
    "model_fingerprint",
    "needs_first_weights",
    "on_main",
    "option",
    "output_folder",
    "parse_options",
    "plot_captioned",
    "plot_lines",
    "read_command",
    "read_record",
    "record",
    "register_per_process",
    "replacing",
    "resume",
    "resumed_config",
    "resumed_run",
    "run_length",
    "sample_noise",
    "save_grid",
    "save_image",
    "save_model",
    "say",
    "say_table",
    "set_up_training",
    "settle_options",
    "shard",
    "start_evaluation",
    "start_job",
    "start_run",
    "steps",
    "steps_asked",
    "stoppable",
    "train_batches",
    "unseen_images",
    "was_typed",
    "with_preset",
    "write_json",
]


def __getattr__(name: str) -> Any:
    if name not in _DATA_MODULES:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    return getattr(import_module(f"trainkit.data.{_DATA_MODULES[name]}"), name)


errors.watch_for_hidden_models()
