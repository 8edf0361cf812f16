"""Read a script's dataclass of options from the command line."""

import argparse
import io
import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from trainkit.errors import UserError, exit_on_error, say_once
from trainkit.launch.environment import adopt_mpi_ranks
from trainkit.launch.options import LaunchOptions, TrainOptions, flag

# Flags of the original scripts whose job is now done without being asked.
NOT_NEEDED = ("--local_rank", "--resume", "--no-backup", "--dbg_nan", "--same_seed_for_all_ranks")


Options = TypeVar("Options", bound=LaunchOptions)


class _Help(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Keeps the docstring's layout and shows the defaults."""


class _Parser(HfArgumentParser):
    """Takes dashes and underscores alike, and lists the script's own options before the common ones."""

    @cached_property
    def common_group(self) -> Any:
        return self.add_argument_group("common options")

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        for ours in ("bounds", "free", "first"):
            settings.pop(ours, None)
        long = [name[2:] for name in names if name.startswith("--")]
        dashed = [f"--{name.replace('_', '-')}" for name in long]
        underscored = [f"--{name.replace('-', '_')}" for name in long]
        short = [name for name in names if not name.startswith("--")]
        name = settings.get("dest", underscored[0][2:])
        if settings.get("action") == "store_false":  # the --no-NAME of an option that is on by default
            settings |= {"help": f"turn {flag(name)} off", "default": argparse.SUPPRESS}
        if settings.get("type") is string_to_bool:  # one that may also be left unset takes no value either
            settings |= {"nargs": "?", "const": True}

        is_common = name in TrainOptions.__dataclass_fields__
        add = self.common_group.add_argument if is_common else super().add_argument
        action = add(*dict.fromkeys([*dashed, *underscored, *names]), **settings)
        action.option_strings = list(dict.fromkeys([*dashed, *short]))  # what --help and errors show
        return action

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments:") and (mistyped := re.search(r" (--?[a-zA-Z][\w-]*)", message)):
            shown = [action for action in self._actions if action.help != argparse.SUPPRESS]
            known = [
                name for name, action in self._option_string_actions.items() if action in shown and "_" not in name
            ]
            word = mistyped[1].replace("_", "-")
            nearest = get_close_matches(word, known, 1, cutoff=0.75)
            nearest = nearest or [name for name in known if name.startswith(word)] or get_close_matches(word, known, 1)
            message += f"; did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"{message} (--help lists the options)")


def parse_flags(
    kind: type[Options],
    smoke: Mapping[str, Any],
    preset: Mapping[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> Options:
    """A flag beats `preset`, which beats `smoke` (under --smoke), which beats the defaults. Exits after --help."""
    sys.excepthook = exit_on_error
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be printable
    adopt_mpi_ranks()
    parser = _Parser(kind, description=sys.modules["__main__"].__doc__, allow_abbrev=False, formatter_class=_Help)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-8 for a flag
    if kind.tf32 is None:  # HfArgumentParser makes a --no-NAME only for what is on by default
        parser.add_argument("--no_tf32", action="store_false", dest="tf32")
    for name in NOT_NEEDED:
        parser.add_argument(name, nargs="?", const=True, help=argparse.SUPPRESS, default=argparse.SUPPRESS)

    # argparse leaves alone what is already in the namespace, so whatever is no longer `unset` was typed.
    unset = object()
    namespace = argparse.Namespace(**{spec.name: unset for spec in fields(kind)})
    parsed = parser.parse_args(argv, namespace)
    typed = {name: value for name, value in vars(parsed).items() if value is not unset}
    for name in NOT_NEEDED:
        if typed.pop(name[2:].replace("-", "_"), None) is not None:
            say_once(f"note: {name} is not needed here and is ignored")

    defaults = dict(smoke) if typed.get("smoke") else {}
    defaults |= preset or {}
    return _checked(kind(**_not_typed(defaults, typed), **typed), typed)


def with_preset(options: Options, preset: Mapping[str, Any]) -> Options:
    """`options` with other defaults: `preset` replaces each value that the command line did not set."""
    changed = replace(options, **_not_typed(preset, options._typed | options._settled))
    flags = {spec.name for spec in fields(options) if spec.init}
    vars(changed).update({name: value for name, value in vars(options).items() if name not in flags})
    return _checked(changed, options._typed)


def was_typed(options: LaunchOptions, name: str) -> bool:
    """Whether the command line set this option, as opposed to a preset or its default."""
    return name in options._typed


def _not_typed(preset: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    values = {name: value for name, value in preset.items() if name not in typed}
    if "epochs" in typed:
        values.pop("max_steps", None)  # a preset's step count must not win over a typed --epochs
    return values


def _checked(options: Options, typed: Collection[str]) -> Options:
    options._typed = frozenset(typed)
    _check_bounds(options)
    if isinstance(options, TrainOptions):
        _check_quantization(options)
    return options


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
