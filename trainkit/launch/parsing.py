"""Read a script's dataclass of options from the command line."""

import argparse
import re
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any, NoReturn

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from trainkit.errors import UserError, say_once
from trainkit.launch.options import DataOptions, LaunchOptions, TrainOptions, flag, has_flag

# Flags of the original scripts whose job is now done without being asked.
NOT_NEEDED = ("--local_rank", "--resume", "--no-backup", "--dbg_nan", "--same_seed_for_all_ranks")
OWN = "this script's"
# The other headings of --help, each with the common options whose names match it and no later one.
GROUPS = {
    "training": "|".join(TrainOptions.__dataclass_fields__),
    "data": "|".join(DataOptions.__dataclass_fields__),
    "job": "|".join([*LaunchOptions.__dataclass_fields__, "config"]),
    "logging and checkpoint": "(eval|log|save)_every|save_minutes|keep_checkpoints|report_to|project|run_name",
    "gradient compression": "quantization_.*|error_feedback|powersgd_rank|ddp_bucket_cap_mb|dist_backend",
}


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(values))


class _Parser(HfArgumentParser):
    """Takes dashes and underscores alike, and lists the script's own options before the common ones."""

    def __init__(self, kind: type[LaunchOptions]) -> None:
        self.omitted = kind.omitted
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=34)
        description = sys.modules["__main__"].__doc__
        super().__init__(kind, usage=argparse.SUPPRESS, description=description, add_help=False, formatter_class=layout)
        self.allow_abbrev = False
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-8 for a flag
        self.groups["job"].add_argument("-h", "--help", action="help", help="show this text")

    @cached_property
    def groups(self) -> dict[str, Any]:
        return {heading: self.add_argument_group(f"{heading} options") for heading in (OWN, *GROUPS)}

    def add_argument(self, *names: str, **settings: Any) -> Any:
        for ours in ("bounds", "free", "first"):
            settings.pop(ours, None)
        if words := settings.pop("words", None):
            settings |= {"nargs": "+", "action": _Joined if words == "joined" else "extend"}
        long = [name[2:] for name in names if name.startswith("--")]
        dashed = [f"--{name.replace('_', '-')}" for name in long]
        underscored = [f"--{name.replace('-', '_')}" for name in long]
        short = [name for name in names if not name.startswith("--")]
        name = settings.get("dest", underscored[0][2:])
        if name in self.omitted:
            return
        if settings.get("action") == "store_false":  # the --no-NAME of an option that is on by default
            settings["help"] = f"turn {flag(name)} off"
        elif settings.get("type") is string_to_bool:  # one that may also be left unset takes no value either
            settings |= {"nargs": "?", "const": True, "metavar": "yes|no"}
        elif "choices" not in settings:
            settings["metavar"] = {int: "N", float: "X"}.get(settings.get("type", str), "TEXT")
        default = settings.get("default")
        if (
            "by default" not in settings.get("help", "by default")
            and default is not False
            and default not in (None, "", [])
        ):
            settings["help"] += f" (default: {' '.join(map(str, default)) if isinstance(default, list) else default})"
        settings["default"] = argparse.SUPPRESS  # so that only what was typed is returned

        *_, heading = OWN, *(heading for heading, pattern in GROUPS.items() if re.fullmatch(pattern, name))
        action = self.groups[heading].add_argument(*dict.fromkeys([*dashed, *underscored, *names]), **settings)
        action.option_strings = list(dict.fromkeys([*dashed, *short]))  # what --help and errors show

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments:") and (mistyped := re.search(r" (--?[a-zA-Z][\w-]*)", message)):
            hidden = [name.replace("_", "-") for name in NOT_NEEDED]
            known = [name for name in self._option_string_actions if "_" not in name and name not in hidden]
            word = mistyped[1].replace("_", "-")
            if word[2:].replace("-", "_") in self.omitted:
                raise UserError(f"{word} does not apply to this script: leave it out")
            nearest = get_close_matches(word, known, 1, cutoff=0.75)
            nearest = nearest or [name for name in known if name.startswith(word)] or get_close_matches(word, known, 1)
            message += f"; did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"{message} (--help lists the options)")


def typed_flags(kind: type[LaunchOptions], argv: Sequence[str]) -> dict[str, Any]:
    """The options that the command line sets. Exits after --help."""
    parser = _Parser(kind)
    if kind.tf32 is None:  # HfArgumentParser makes a --no-NAME only for what is on by default
        parser.add_argument("--no_tf32", action="store_false", dest="tf32")
    if not has_flag(kind, "config"):
        parser.add_argument("--config", help="a run.json or results.json to repeat, or a YAML file of options")
    for name in NOT_NEEDED:
        parser.add_argument(name, nargs="?", const=True, help=argparse.SUPPRESS)
    typed = vars(parser.parse_args(argv))
    for name in NOT_NEEDED:
        if typed.pop(name[2:].replace("-", "_"), None) is not None:
            say_once(f"note: {name} is not needed here and is ignored")
    return typed
