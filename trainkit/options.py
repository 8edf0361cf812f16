"""The options that the scripts share, and the parser that reads a script's dataclass from the command line."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from transformers import HfArgumentParser

from trainkit.errors import UserError, exit_on_error, say
from trainkit.launch_env import adopt_mpi_ranks
from trainkit.sources import holds_a_set

# Flags of the original scripts whose job is now done without being asked.
NOT_NEEDED = ("--local_rank", "--resume", "--no-backup", "--dbg_nan", "--same_seed_for_all_ranks")


def option(
    default: Any,
    help: str,
    *aliases: str,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    free: bool = False,
) -> Any:
    """A dataclass field that becomes a flag.

    `low` and `high` are inclusive bounds and `above` an exclusive one. A `free` option does not shape training, so it
    may change when a run resumes and plays no part in the default folder's name.
    """
    metadata = {"help": help, "aliases": aliases, "bounds": (low, above, high), "free": free}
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
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(None, "by default the launch config's")
    dist_backend: Literal["nccl", "gloo", "cgx"] | None = option(
        None, "by default nccl on GPUs and gloo on CPUs; cgx is the default one with --quantization-bits", free=True
    )
    smoke: bool = option(False, "a tiny offline preset; other flags override it", free=True)


@dataclass
class DataOptions(LaunchOptions):
    """What every script that reads a set of images takes."""

    data: str = option("cifar10", "a set's name, a hub id, or a folder of images or parquet files", "--data_path")
    dataset_dir: str | None = option(None, "where named sets are kept; by default a user cache", free=True)
    image_size: int | None = option(None, "side in pixels that images are brought to", low=1, high=8192)
    max_device_gib: float = option(2.0, "larger sets are read from disk, not held on the device", low=0, free=True)
    workers: int = option(4, "loader processes per process, for sets read from disk", low=0, high=256, free=True)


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


def common(name: str, default: Any, *aliases: str) -> Any:
    """One of the shared options, with a script's own default and further aliases."""
    metadata = TrainOptions.__dataclass_fields__[name].metadata
    return field(default=default, metadata={**metadata, "aliases": (*metadata["aliases"], *aliases)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(HfArgumentParser):
    def add_argument(self, *names: str, bounds: Any = None, free: bool = False, **settings: Any) -> argparse.Action:
        long = [name[2:] for name in names if name.startswith("--")]
        spellings = [f"--{spelt}" for name in long for spelt in (name.replace("_", "-"), name.replace("-", "_"))]
        return super().add_argument(*dict.fromkeys([*spellings, *names]), **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (--help lists the options)")


Options = TypeVar("Options", bound=LaunchOptions)


def parse_options(
    kind: type[Options],
    smoke: Mapping[str, Any],
    preset: Mapping[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> Options:
    """Read the command line. A flag beats `preset`, which beats `smoke` (under --smoke), which beats the defaults."""
    sys.excepthook = exit_on_error
    adopt_mpi_ranks()
    parser = _Parser(kind, description=sys.modules["__main__"].__doc__, allow_abbrev=False, formatter_class=_Help)
    for name in NOT_NEEDED:
        parser.add_argument(name, nargs="?", const=True, help=argparse.SUPPRESS)

    # argparse leaves alone what is already in the namespace, so whatever is no longer `unset` was typed.
    unset = object()
    parsed = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(parser.parse_args([])), unset)))
    given = {name: value for name, value in vars(parsed).items() if value is not unset}
    for name in NOT_NEEDED:
        if given.pop(name[2:].replace("-", "_"), None) is not None and preset is None:
            say(f"note: {name} is not needed here and is ignored")

    values = {**(smoke if given.get("smoke") else {}), **(preset or {})}
    if "epochs" in given:
        values.pop("max_steps", None)  # a preset's step count must not win over a typed --epochs
    if "data" not in given and "dataset_dir" in given and holds_a_set(Path(given["dataset_dir"]).expanduser()):
        values["data"] = given["dataset_dir"]
    options = kind(**{**values, **given})
    _check_bounds(options)
    if isinstance(options, TrainOptions):
        _check_quantization(options)
    return options


class _Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the docstring's layout and shows the defaults."""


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
    if options.quantization_bucket_size % 8:
        raise UserError(f"--quantization-bucket-size must be a multiple of 8, not {options.quantization_bucket_size}")
    if (options.quantization_bits, options.quantization_rounding, options.error_feedback) == (1, "stochastic", "on"):
        raise UserError("1 bit with stochastic rounding and --error-feedback on diverges: drop one of the three")


def training_options(options: LaunchOptions) -> dict[str, Any]:
    """The options that shape training, and so must not change during a run."""
    return {spec.name: getattr(options, spec.name) for spec in fields(options) if not spec.metadata.get("free")}


def defaults_of(options: LaunchOptions) -> dict[str, Any]:
    return {
        spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
        for spec in fields(options)
    }
