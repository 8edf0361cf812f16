"""Read a script's flags from the command line, and print its --help."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from difflib import get_close_matches
from functools import cached_property, partial
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from trainkit.errors import UserError, say_once
from trainkit.launch.options import DataOptions, LaunchOptions, RunOptions, flag, has_flag

# Flags of the original scripts whose job is now done without being asked.
NOT_NEEDED = ("--local_rank", "--resume", "--no-backup", "--dbg_nan", "--same_seed_for_all_ranks")

# The headings of the shared options. An option stands under the first that has it. --help shows the first alone.
COMMONEST = "data image_size output_dir batch_size grad_accum epochs max_steps init_from seed mixed_precision smoke"
LOGGING = "eval_every log_every save_every save_minutes keep_checkpoints report_to project run_name"
COMPRESSION = """quantization_bits quantization_bucket_size quantization_rounding error_feedback powersgd_rank
ddp_bucket_cap_mb dist_backend"""
HEADINGS = {
    "common": [*COMMONEST.split(), "config"],
    "job": list(LaunchOptions.__dataclass_fields__),
    "data": list(DataOptions.__dataclass_fields__),
    "logging and checkpoint": LOGGING.split(),
    "gradient compression": COMPRESSION.split(),
    "training": list(RunOptions.__dataclass_fields__),
}
OWN = "this script's"
ANSWERS = dict.fromkeys(["yes", "y", "true", "t", "1"], True) | dict.fromkeys(["no", "n", "false", "f", "0"], False)
METAVARS = {int: "N", float: "X"}


def typed_flags(kind: type[LaunchOptions], argv: Sequence[str]) -> dict[str, Any]:
    """The options that the command line sets, and no others. Exits after --help."""
    parser = _Parser(kind, shows_all="--help-all" in argv)
    if not has_flag(kind, "config"):
        parser.add_argument("--config", help="a run.json or results.json to repeat, or a YAML file of options")
    for name in NOT_NEEDED:
        parser.add_argument(name, nargs="?", const=True, help=argparse.SUPPRESS)
    parser.add_help_flags()

    typed = vars(parser.parse_args(argv))
    for name in NOT_NEEDED:
        if typed.pop(_option_name(name), None) is not None:
            say_once(f"note: {name} is not needed here and is ignored")
    return typed


def _option_name(flag_name: str) -> str:
    return flag_name.removeprefix("--").replace("-", "_")


class _JoinWithCommas(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(values))


class _Parser(argparse.ArgumentParser):
    """Takes dashes and underscores alike, and lists the script's own options before the shared ones.

    It reads a dataclass as transformers' HfArgumentParser does, whose import would take a third as long as torch's.
    """

    def __init__(self, kind: type[LaunchOptions], shows_all: bool) -> None:
        self.kind = kind
        self.shows_all = shows_all
        super().__init__(
            usage=argparse.SUPPRESS,
            description=sys.modules["__main__"].__doc__,
            add_help=False,
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=34),
        )
        self.allow_abbrev = False
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-8 for a flag
        types = get_type_hints(kind)
        for spec in fields(kind):
            if spec.init:
                self._add_field(spec, types[spec.name])

    def _add_field(self, spec: Field, annotation: Any) -> None:
        default = spec.default if spec.default_factory is MISSING else spec.default_factory()
        settings = {**spec.metadata, **_settings_of_type(annotation), "default": default}
        self.add_argument(f"--{spec.name}", *settings.pop("aliases", ()), **settings)
        if settings["type"] is _yes_or_no and (default is True or spec.name == "tf32"):
            self.add_argument(f"--no_{spec.name}", action="store_false", dest=spec.name)

    @cached_property
    def groups(self) -> dict[str, Any]:
        return {heading: self.add_argument_group(f"{heading} options") for heading in (OWN, *HEADINGS)}

    def add_help_flags(self) -> None:
        self.groups["common"].add_argument("--help-all", action="help", help="list the other options too")
        self.groups["common"].add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)

    def add_argument(self, *names: str, **settings: Any) -> Any:
        """A field's metadata may be among the settings."""
        long_names = [_option_name(name) for name in names if name.startswith("--")]
        name = settings.get("dest", long_names[0])
        if name in self.kind.omitted:
            return

        settings = _argparse_settings(name, settings)
        heading = next((heading for heading, members in HEADINGS.items() if name in members), OWN)
        if heading not in (OWN, "common") and not self.shows_all:
            settings["help"] = argparse.SUPPRESS

        dashed = [flag(each) for each in long_names]
        underscored = [f"--{each}" for each in long_names]
        short = [each for each in names if not each.startswith("--")]
        action = self.groups[heading].add_argument(*dict.fromkeys([*dashed, *underscored, *names]), **settings)
        action.option_strings = list(dict.fromkeys([*dashed, *short]))  # the spellings that --help and errors show

    def error(self, message: str) -> NoReturn:
        unknown = re.search(r" (--?[a-zA-Z][\w-]*)", message)
        if unknown and message.startswith("unrecognized arguments:"):
            mistyped = unknown[1].replace("_", "-")
            if _option_name(mistyped) in self.kind.omitted:
                raise UserError(f"{mistyped} does not apply to this script: leave it out")
            if nearest := self._nearest_flags(mistyped):
                message += f"; did you mean {nearest[0]}?"
        raise UserError(f"{message} (--help-all lists the options)")

    def _nearest_flags(self, mistyped: str) -> list[str]:
        hidden = [name.replace("_", "-") for name in NOT_NEEDED]
        known = [name for name in self._option_string_actions if "_" not in name and name not in hidden]
        very_close = get_close_matches(mistyped, known, 1, cutoff=0.75)
        completions = [name for name in known if name.startswith(mistyped)]
        return very_close or completions or get_close_matches(mistyped, known, 1)


def _settings_of_type(annotation: Any) -> dict[str, Any]:
    if get_origin(annotation) in (Union, UnionType):
        kinds = [each for each in get_args(annotation) if each is not NoneType]
        annotation = str if str in kinds else kinds[0]
    if get_origin(annotation) is Literal:
        choices = {str(choice): choice for choice in get_args(annotation)}
        return {"choices": list(choices.values()), "type": lambda word: choices.get(word, word)}
    if get_origin(annotation) is list:
        return {"type": get_args(annotation)[0], "nargs": "+"}
    return {"type": _yes_or_no if annotation is bool else annotation}


def _yes_or_no(word: str) -> bool:
    if word.lower() not in ANSWERS:
        raise argparse.ArgumentTypeError(f"it takes yes or no, and not {word!r}")
    return ANSWERS[word.lower()]


def _argparse_settings(name: str, field_settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `add_argument` for one option."""
    ours = ("bounds", "free", "first", "runs_code")
    settings = {key: value for key, value in field_settings.items() if key not in ours}
    if words := settings.pop("words", None):
        settings["nargs"] = "+"
        settings["action"] = {"joined": _JoinWithCommas, "repeated": "extend"}[words]

    if settings.get("action") == "store_false":  # the --no-NAME of an option that is on by default
        settings["help"] = f"turn {flag(name)} off"
    elif settings.get("type") is _yes_or_no:  # also one that may be left unset needs no value
        settings |= {"nargs": "?", "const": True, "metavar": "yes|no"}
    elif "choices" not in settings:
        settings.setdefault("metavar", METAVARS.get(settings.get("type", str), "TEXT"))

    default = settings.get("default")
    is_empty = default is False or default in (None, "", [])
    if "help" in settings and "by default" not in settings["help"] and not is_empty:
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        settings["help"] += f" (default: {shown})"
    settings["default"] = argparse.SUPPRESS  # so that only what was typed is returned
    return settings
