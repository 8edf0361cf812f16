"""The options that the scripts share, and the one merge that gives them their values."""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, Literal, TypeVar

from trainkit.errors import UserError


class Layer(IntEnum):
    """Where an option's value comes from. A later layer wins, in whatever order they are merged."""

    DEFAULT = 0
    PRESET = 1  # the script's recipe, or a named --config
    SMOKE = 2
    DERIVED = 3  # a default that follows from other options or from a model: see `with_preset`
    RUN = 4  # what the run stored
    TYPED_BEFORE = 5  # the part of it that an earlier launch was given
    FILE = 6  # a --config file
    TYPED = 7


def option(
    default: Any,
    help: str,
    *aliases: str,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    free: bool = False,
    first: bool = False,
    alone: str | None = None,
    words: Literal["joined", "repeated"] | None = None,
) -> Any:
    """A dataclass field that becomes a flag.

    `low` and `high` are inclusive bounds and `above` an exclusive one. A `free` option does not shape training, so it
    may change when a run resumes and plays no part in the default folder's name. A `first` option names a file that
    only a new run reads, so a resumed one does not mind if it has gone or is spelt another way. `alone` is the value of
    a flag that is given without one. A flag's `words` may be joined by commas, or gathered each time it is repeated.
    """
    metadata = {"help": help, "aliases": aliases, "bounds": (low, above, high), "free": free, "first": first}
    metadata |= {"words": words} if words else {}
    if alone is not None:
        metadata |= {"nargs": "?", "const": alone}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class LaunchOptions:
    """What every script takes."""

    output_dir: str | None = option(
        None, "where results go; by default under runs/", "--log-dir", "--local_out_dir_path", free=True
    )
    seed: int = option(42, "the seed from which everything random follows", low=0, high=2**63 - 1)
    cpu: bool = option(False, "use the CPU even beside a GPU", "--no-cuda", free=True)
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(
        None, "by default the run's, the launch config's, or bf16 on a GPU that has it"
    )
    smoke: bool = option(False, "a tiny offline preset; other flags override it", free=True)
    _: KW_ONLY
    tf32: bool | None = option(None, "TF32 for a GPU's products; unset, only in convolutions", free=True)
    timeout_minutes: float = option(
        10.0, "how long to wait for another process in a step", above=0, high=1e5, free=True
    )

    omitted: ClassVar[tuple[str, ...]] = ()  # the common options that a script has no use for, which get no flag
    # The layer and the value of each option that was merged. It is no field, and is never changed in place.
    _merged = dict[str, tuple[Layer, Any]]()  # noqa: RUF012
    _words = tuple[str, ...]()  # the flags that they were read from
    _precision = ""  # that of the stored run which they continue


@dataclass
class DataOptions(LaunchOptions):
    """What every script that reads a dataset of images takes."""

    data: str = option("cifar10", "a dataset's name, a hub id, or a folder of images or parquet files", "--data_path")
    dataset_dir: str | None = option(None, "where named datasets are kept; by default a user cache", free=True)
    image_size: int | None = option(None, "side in pixels that images are brought to", low=1, high=8192)
    max_device_gib: float = option(2.0, "larger datasets are read from disk, not held on the device", low=0, free=True)
    workers: int = option(4, "loader processes for data on disk; at most one a core", low=0, high=256, free=True)
    _: KW_ONLY
    train_split: str | None = option(None, "the split to train on, by name or path; . is the whole folder")
    eval_split: str | None = option(None, "the split to evaluate on, by name or path; none holds out a tenth")
    label_table: str | None = option(None, "the CSV, text, JSON, parquet or .xlsx file that labels the images; or none")
    image_column: str | None = option(None, "a table's column of images, or of their names")
    label_column: str | None = option(None, "the column of labels, or columns of findings; or none", words="joined")
    label_kind: Literal["classes", "several"] | None = option(None, "one class for an image, or several labels")
    label_map: str | None = option(None, "what values of the labels mean, as in blank=0,-1=skip", words="joined")
    group_column: str | None = option(None, "the column whose groups stay on one side of the split; or none")
    where: list[str] = option([], "use the images with COLUMN=VALUE or COLUMN!=VALUE; repeatable", words="repeated")
    hub_config: str | None = option(None, "which config of a hub dataset, or of a downloaded copy of one")
    class_depth: int | None = option(None, "the label is this many levels of folders", low=1, high=16)
    white_level: int | None = option(None, "the value of white in 16-bit images; by default 65535", low=1, high=2**32)
    bands: str | None = option(None, "a TIFF's red, green and blue bands, counted from 1, as in 4,3,2", words="joined")
    unseen_data: bool = option(False, "vouch that the model was trained on none of these images", free=True)
    max_bad_share: float = option(0.05, "stop if a greater share of images cannot be read", low=0, high=1, free=True)


@dataclass
class TrainOptions(DataOptions):
    """What every training script takes."""

    batch_size: int = option(256, "examples per optimiser step, over all processes", low=1)
    grad_accum: int = option(1, "micro-batches that each process cuts its share into", low=1, free=True)
    epochs: float = option(200.0, "length of the run and its schedule, in epochs", above=0, free=True)
    max_steps: int | None = option(None, "the length in optimiser steps; wins over --epochs", low=1, free=True)
    stop_after: int | None = option(None, "save and stop after this many steps of this launch", low=1, free=True)
    init_from: str | None = option(None, "a model or run folder whose weights start this run")
    eval_every: int | None = option(None, "steps between evaluations; by default one epoch", low=1, free=True)
    log_every: int = option(50, "steps between log lines", low=1, free=True)
    save_every: int = option(1000, "steps between checkpoints", low=1, free=True)
    save_minutes: float = option(10.0, "also save when this long has passed since the last", above=0, free=True)
    keep_checkpoints: int = option(2, "how many of the newest checkpoints to keep", low=1, free=True)
    report_to: list[str] = option(["tensorboard"], "Accelerate trackers, or none", free=True)
    quantization_bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 32] = option(32, "bits per gradient value sent; 32 is exact")
    quantization_bucket_size: int = option(1024, "values that share one range; a multiple of 8", low=8, high=2**20)
    quantization_rounding: Literal["nearest", "stochastic"] = option("nearest", "how a value becomes a code")
    error_feedback: Literal["auto", "on", "off"] = option(
        "auto", "carry rounding errors into the next step; auto is on at 1 to 3 bits with nearest rounding"
    )
    _: KW_ONLY
    dist_backend: Literal["nccl", "gloo", "cgx"] | None = option(
        None, "by default nccl on GPUs and gloo on CPUs; cgx is the default one with --quantization-bits", free=True
    )
    powersgd_rank: int = option(0, "send gradients as PowerSGD's factors of this rank; 0 is off", low=0, high=1024)
    ddp_bucket_cap_mb: float | None = option(
        None, "MiB of gradients that DDP sends at a time; by default 25, or 2 if they are quantised", above=0
    )
    fork: str | None = option(None, "go on from this run or checkpoint in a new folder, with any flags", first=True)
    profile: bool = option(False, "write a trace of three steps to profile/ in the run folder", free=True)
    project: str | None = option(None, "the trackers' project; by default the run folder's name", free=True)
    run_name: str | None = option(None, "the run's name in that project", free=True)


def common(name: str, default: Any, *aliases: str) -> Any:
    """One of the shared options, with a script's own default and further aliases."""
    metadata = TrainOptions.__dataclass_fields__[name].metadata
    return field(default=default, metadata={**metadata, "aliases": (*metadata["aliases"], *aliases)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def has_flag(kind: type[LaunchOptions], name: str) -> bool:
    return any(spec.init and spec.name == name for spec in fields(kind))


def compression_flag(options: TrainOptions) -> str | None:
    """The flag by which gradients are compressed, if they are."""
    if options.powersgd_rank:
        return "--powersgd-rank"
    return None if options.quantization_bits == 32 else "--quantization-bits"


def training_options(options: LaunchOptions) -> dict[str, Any]:
    """The options that shape training, and so must not change during a run."""
    return {spec.name: getattr(options, spec.name) for spec in fields(options) if not spec.metadata.get("free")}


def defaults_of(options: LaunchOptions | type[LaunchOptions]) -> dict[str, Any]:
    return {
        spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
        for spec in fields(options)
    }


Options = TypeVar("Options", bound=LaunchOptions)


def merge_options(options: Options, layers: Mapping[Layer, Mapping[str, Any]]) -> Options:
    """`options` with the values of `layers`, except where a later layer has set one already."""
    merged = dict(options._merged)
    changes = {}
    for layer, values in sorted(layers.items()):
        if "epochs" in values and isinstance(options, TrainOptions):
            values = {"max_steps": None, **values}  # or an earlier layer's step count would win over it
        for name, value in values.items():
            if layer >= layer_of(options, name):
                changes[name] = value
                merged[name] = layer, value
    result = replace(options, **changes)
    flags = {spec.name for spec in fields(options) if spec.init}
    vars(result).update({name: value for name, value in vars(options).items() if name not in flags})
    result._merged = merged
    _check_bounds(result)
    if isinstance(result, DataOptions) and not re.fullmatch(r"([1-9]\d*,){2}[1-9]\d*", result.bands or "1,2,3"):
        raise UserError(f"--bands takes three numbers from 1 up, as in 4,3,2, not {result.bands}")
    if isinstance(result, TrainOptions):
        _check_quantization(result)
    return result


def with_preset(options: Options, preset: Mapping[str, Any]) -> Options:
    """`options` with other defaults: `preset` replaces each value that was neither typed nor stored by the run."""
    return merge_options(options, {Layer.DERIVED: preset})


def layer_of(options: LaunchOptions, name: str) -> Layer:
    return options._merged[name][0] if name in options._merged else Layer.DEFAULT


def was_typed(options: LaunchOptions, name: str) -> bool:
    """Whether a flag or a --config file set this option, in this launch or an earlier one of the run."""
    return layer_of(options, name) >= Layer.TYPED_BEFORE


def _check_bounds(options: LaunchOptions) -> None:
    for spec in fields(options):
        value = getattr(options, spec.name)
        low, above, high = spec.metadata.get("bounds", (None, None, None))
        for number in value if isinstance(value, list) else [value]:
            if not isinstance(number, int | float):
                continue
            if isinstance(number, float) and not math.isfinite(number):
                raise UserError(f"{flag(spec.name)} must be a finite number, not {number}")
            if low is not None and number < low:
                raise UserError(f"{flag(spec.name)} must be at least {low}, not {number}")
            if above is not None and number <= above:
                raise UserError(f"{flag(spec.name)} must be above {above}, not {number}")
            if high is not None and number > high:
                raise UserError(f"{flag(spec.name)} must be at most {high}, not {number}")


def _check_quantization(options: TrainOptions) -> None:
    if options.powersgd_rank and (options.quantization_bits != 32 or options.error_feedback == "off"):
        raise UserError(
            "--powersgd-rank takes the place of --quantization-bits, and always has error feedback: drop one"
        )
    if options.quantization_bucket_size % 8:
        raise UserError(f"--quantization-bucket-size must be a multiple of 8, not {options.quantization_bucket_size}")
    if (options.quantization_bits, options.quantization_rounding, options.error_feedback) == (1, "stochastic", "on"):
        raise UserError("1 bit with stochastic rounding and --error-feedback on diverges: drop one of the three")
