"""The plain functions that the scripts share. `__all__` is what users may rely on; docs/api.md describes it."""

from trainkit import errors
from trainkit.data.augment import crop_and_flip
from trainkit.data.batches import (
    Noise,
    check_warm_up,
    drop_unreadable,
    eval_loader,
    index_loader,
    run_length,
    steps_asked,
)
from trainkit.data.columns import READING_FLAGS
from trainkit.data.index import DataRequest, files_fingerprint
from trainkit.data.loading import load_data, load_unlabelled
from trainkit.data.sets import Batch, ImageData, ImageSet, hold_out
from trainkit.errors import UserError, blame, say, say_table
from trainkit.launch.job import accelerator_settings, allow_repeated_backward, compile_mode, on_main, start_job
from trainkit.launch.options import (
    DataOptions,
    LaunchOptions,
    Layer,
    TrainOptions,
    common,
    flag,
    layer_of,
    merge_options,
    option,
    was_typed,
    with_preset,
)
from trainkit.run.accuracy import accuracy_scores
from trainkit.run.checkpoints import resume
from trainkit.run.compression import compress_gradients
from trainkit.run.find import as_word, data_request, needs_first_weights, output_folder, resumed_config, resumed_run
from trainkit.run.folder import RunFinished, finish_job, finish_run, keep_best, start_run
from trainkit.run.loop import end_step, evaluation_due, steps, stoppable, train_batches
from trainkit.run.metrics import log_evaluation, log_picture, record
from trainkit.run.micro_batches import example_noise, gather_with_gradients, mean_count
from trainkit.run.options import find_run, parse_options
from trainkit.run.outputs import as_read_before, claim_folder, claim_output, start_evaluation
from trainkit.run.sharding import building, shard
from trainkit.run.shortcuts import (
    claim_run,
    evaluation_batches,
    init_model,
    load_splits,
    log_and_keep_best,
    set_up_training,
)
from trainkit.run.state import Run
from trainkit.run.training_record import read_record, unseen_images
from trainkit.seeds import derive_seed, generator, sample_noise
from trainkit.store.files import digest, folder_name, replacing, write_json
from trainkit.store.pictures import plot_captioned, plot_lines, save_grid, save_image
from trainkit.store.weights import copy_weights, load_model, load_weights, model_fingerprint, save_model

__all__ = [
    "READING_FLAGS",
    "Batch",
    "DataOptions",
    "DataRequest",
    "ImageData",
    "ImageSet",
    "LaunchOptions",
    "Layer",
    "Noise",
    "Run",
    "RunFinished",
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
    "common",
    "compile_mode",
    "compress_gradients",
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
    "layer_of",
    "load_data",
    "load_model",
    "load_splits",
    "load_unlabelled",
    "load_weights",
    "log_and_keep_best",
    "log_evaluation",
    "log_picture",
    "mean_count",
    "merge_options",
    "model_fingerprint",
    "needs_first_weights",
    "on_main",
    "option",
    "output_folder",
    "parse_options",
    "plot_captioned",
    "plot_lines",
    "read_record",
    "record",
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

errors.watch_for_hidden_models()
