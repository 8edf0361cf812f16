"""The options that the scripts share, and how a script declares its own."""

import math
import re
from collections.abc import Mapping
from copy import copy
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, TypeVar

from trainkit.errors import UserError
from trainkit.launch.environment import local_processes, usable_cores

DATASET_NAMES = ("cifar10", "cifar100", "mnist", "fashion-mnist", "omniglot", "digits")  # which win over any folder
DATA_PATHS = ("data", "train_split", "eval_split", "label_table")  # the options that change when the data moves
Values = Mapping[str, Any]  # by the options' names
WORKERS = min(16, max(2, usable_cores(local_processes()) - 1))  # one core is left to train
WORKERS_HELP = "loader processes for data on disk, for each process; by default from its share of the cores"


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
    """Declare a field of an options dataclass, which becomes a flag.

    Args:
        default: its value when nothing else sets it.
        help: its text in --help.
        aliases: other spellings of the flag, such as "--lr".
        low: the least value allowed.
        above: a value that it must exceed.
        high: the greatest value allowed.
        free: it does not shape training. It may change when a run resumes, and plays no part in the folder's name.
        first: it names a file that only a new run reads. A resumed run does not mind if that file has gone.
        alone: the value of the flag when it is given without one.
        words: the flag takes several words, which are "joined" by commas, or gathered each time it is "repeated".
    """
    metadata = {"help": help, "aliases": aliases, "bounds": (low, above, high), "free": free, "first": first}
    if words:
        metadata["words"] = words
    if alone is not None:
        metadata |= {"nargs": "?", "const": alone}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def class_option(help: str) -> Any:
    """Declare an option that names a model's class as FILE.py:Name, for `load_class`.

    It runs code, so only a flag can set it. It is never read from a run or from a --config file.

    Args:
        help: its text in --help.
    """
    metadata = {"help": help, "aliases": (), "metavar": "FILE.py:NAME", "free": True, "runs_code": True}
    return field(default=None, metadata=metadata)


@dataclass(frozen=True)
class Origin:
    """Where the values of a job's options came from. `parse_options` fills it in."""

    words: tuple[str, ...] = ()  # the command line
    typed: frozenset[str] = frozenset()  # the options that its flags and its --config file set
    values: Values = field(default_factory=dict)  # as they were settled, before the script assigned to any
    run_key: Values = field(default_factory=dict)  # what tells this command's runs from others'; see run/find.py

    # Of the run that is resumed, forked or repeated.
    stored: Values = field(default_factory=dict)  # its run.json
    inherited: frozenset[str] = frozenset()  # the options that it passed on
    typed_before: frozenset[str] = frozenset()  # those of them that were typed for it
    is_repeat: bool = False


@dataclass
class LaunchOptions:
    """The options of every script."""

    output_dir: str | None = option(
        None, "where results go; by default under runs/", "--log-dir", "--local_out_dir_path", free=True
    )
    seed: int = option(42, "the seed from which all that is random in training follows", low=0, high=2**63 - 1)
    cpu: bool = option(False, "use the CPU even beside a GPU", "--no-cuda", free=True)
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(
        None, "by default the run's, the launch config's, or bf16 on a GPU that has it"
    )
    smoke: bool = option(False, "a tiny offline preset; other flags override it", free=True)
    _: KW_ONLY
    tf32: bool | None = option(None, "TF32 for a GPU's products; unset, only in convolutions", free=True)
    deterministic: bool = option(False, "cuDNN's deterministic kernels, chosen without benchmarking", free=True)
    timeout_minutes: float = option(
        10.0, "how long to wait for another process in a step", above=0, high=1e5, free=True
    )

    omitted: ClassVar[tuple[str, ...]] = ()  # the common options that a script has no use for, which get no flag
    _origin = Origin()  # not a field, so it is no flag


@dataclass
class DataOptions(LaunchOptions):
    """The options of a script that reads images from --data."""

    data: str = option("cifar10", "a dataset's name, a hub id, or a folder of images or parquet files", "--data_path")
    dataset_dir: str | None = option(None, "where named datasets are kept; by default a user cache", free=True)
    image_size: int | None = option(None, "side in pixels that images are brought to", low=1, high=8192)
    max_device_gib: float = option(2.0, "larger datasets are read from disk, not held on the device", low=0, free=True)
    workers: int = option(WORKERS, WORKERS_HELP, low=0, high=256, free=True)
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
class RunOptions(LaunchOptions):
    """The options of a script that trains on a Dataset of its own."""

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
    workers: int = option(WORKERS, WORKERS_HELP, low=0, high=256, free=True)
    eval_seed: int = option(42, "the seed of evaluation's noise, masks and episodes", low=0, high=2**63 - 1)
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


@dataclass
class TrainOptions(RunOptions, DataOptions):
    """The options of a script that trains on images from --data."""


Options = TypeVar("Options", bound=LaunchOptions)


def common(name: str, default: Any, *aliases: str) -> Any:
    """Declare one of the shared options again, with a default of the script's own.

    Args:
        name: the option, such as "batch_size".
        default: its value when nothing else sets it.
        aliases: further spellings of its flag.
    """
    metadata = TrainOptions.__dataclass_fields__[name].metadata
    return field(default=default, metadata={**metadata, "aliases": (*metadata["aliases"], *aliases)})


def flag(name: str) -> str:
    """Spell an option as its flag, for a message.

    Args:
        name: the option, such as "batch_size", which gives "--batch-size".
    """
    return "--" + name.replace("_", "-")


def was_typed(options: LaunchOptions, name: str, *, this_launch: bool = False) -> bool:
    """Say whether a flag or a --config file set an option.

    Args:
        options: from `parse_options`.
        name: the option.
        this_launch: do not count the earlier launches of the run.
    """
    origin = options._origin
    return name in origin.typed or (name in origin.typed_before and not this_launch)


def with_preset(options: Options, preset: Values) -> Options:
    """Return the options with other defaults. What was typed stays, and so does all that a resumed run has stored.

    Args:
        options: from `parse_options`.
        preset: values by the options' names, such as a default that follows from another option.
    """
    origin = options._origin
    fixed = origin.typed | origin.inherited
    defaults = {name: value for name, value in overlay(type(options), preset).items() if name not in fixed}
    return with_values(options, defaults)


def with_values(options: Options, values: Values) -> Options:
    """A checked copy of the options with these values, whatever was typed. A run stores them for its next launch."""
    known = defaults_of(options)
    options = copy(options)
    for name, value in values.items():
        if name not in known:
            raise TypeError(f"{type(options).__name__} has no option called {name}")
        setattr(options, name, value)
    options._origin = replace(options._origin, values={**options._origin.values, **values})
    _check_values(options)
    return options


def overlay(kind: type[LaunchOptions], *layers: Values) -> dict[str, Any]:
    """The values of several layers, of which a later one wins."""
    values: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer and issubclass(kind, RunOptions):
            values["max_steps"] = None  # or an earlier layer's step count would win over these epochs
        values |= layer
    return values


def defaults_of(options: LaunchOptions | type[LaunchOptions]) -> dict[str, Any]:
    defaults = {}
    for spec in fields(options):
        defaults[spec.name] = spec.default if spec.default_factory is MISSING else spec.default_factory()
    return defaults


def has_flag(kind: type[LaunchOptions], name: str) -> bool:
    return any(spec.init and spec.name == name for spec in fields(kind))


def training_names(options: LaunchOptions | type[LaunchOptions]) -> set[str]:
    """The options that shape training, and so must not change during a run."""
    return {spec.name for spec in fields(options) if not spec.metadata.get("free")}


def training_options(options: LaunchOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in training_names(options)}


def first_inputs(options: LaunchOptions | type[LaunchOptions]) -> set[str]:
    """The options that name files which only a new run reads."""
    return {spec.name for spec in fields(options) if spec.name == "init_from" or spec.metadata.get("first")}


def class_options(options: LaunchOptions | type[LaunchOptions]) -> list[str]:
    return [spec.name for spec in fields(options) if spec.metadata.get("runs_code")]


def compression_flag(options: RunOptions) -> str | None:
    """The flag by which gradients are compressed, if they are."""
    if options.powersgd_rank:
        return "--powersgd-rank"
    if options.quantization_bits != 32:
        return "--quantization-bits"
    return None


def _check_values(options: LaunchOptions) -> None:
    for spec in fields(options):
        value = getattr(options, spec.name)
        numbers = value if isinstance(value, list) else [value]
        for number in numbers:
            if isinstance(number, int | float):
                _check_bounds(spec.name, number, *spec.metadata.get("bounds", (None, None, None)))
    if isinstance(options, DataOptions) and options.bands:
        _check_bands(options.bands)
    if isinstance(options, RunOptions):
        _check_quantization(options)


def _check_bounds(name: str, number: float, low: float | None, above: float | None, high: float | None) -> None:
    if isinstance(number, float) and not math.isfinite(number):
        raise UserError(f"{flag(name)} must be a finite number, not {number}")
    if low is not None and number < low:
        raise UserError(f"{flag(name)} must be at least {low}, not {number}")
    if above is not None and number <= above:
        raise UserError(f"{flag(name)} must be above {above}, not {number}")
    if high is not None and number > high:
        raise UserError(f"{flag(name)} must be at most {high}, not {number}")


def _check_bands(bands: str) -> None:
    if not re.fullmatch(r"([1-9]\d*,){2}[1-9]\d*", bands):
        raise UserError(f"--bands takes three numbers from 1 up, as in 4,3,2, not {bands}")


def _check_quantization(options: RunOptions) -> None:
    if options.powersgd_rank and (options.quantization_bits != 32 or options.error_feedback == "off"):
        raise UserError(
            "--powersgd-rank takes the place of --quantization-bits, and always has error feedback: drop one"
        )
    if options.quantization_bucket_size % 8:
        raise UserError(f"--quantization-bucket-size must be a multiple of 8, not {options.quantization_bucket_size}")
    if (options.quantization_bits, options.quantization_rounding, options.error_feedback) == (1, "stochastic", "on"):
        raise UserError("1 bit with stochastic rounding and --error-feedback on diverges: drop one of the three")
