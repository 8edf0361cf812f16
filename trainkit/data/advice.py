"""The message of a stop at data that can be read in several ways. Each choice is tried before it is printed."""

import io
import shlex
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from typing import NamedTuple

from trainkit.data.columns import Reading, Undecided, describe
from trainkit.errors import UserError
from trainkit.launch.options import DataOptions
from trainkit.launch.parsing import typed_flags

MOST_TRIALS = 48
MOST_SHOWN = 12
MOST_STOPS = 3  # that one choice may pass, each with a further flag


class Outcome(NamedTuple):
    """What a reading gives."""

    text: str
    key: object  # equal for two readings that give the same examples


def with_advice(
    stop: Undecided, reading: Reading, attempt: Callable[[Reading], Outcome], where: str = "--where", ending: str = ""
) -> UserError:
    """The stop's problem, the columns, and the flags that work, each with what it gives.

    Args:
        stop: what reading the data raised.
        reading: the flags that led to it.
        attempt: reads the data with other flags, or raises a UserError.
        where: the name that the script has for --where.
        ending: the last lines.
    """
    lines = [str(stop)]
    if stop.table:
        lines += ["The columns:", *(f"  {line}" for line in describe(stop.table).values())]
    if working := _working_choices(stop, reading, attempt, where):
        lines.append("Add one of these to the command:")
        lines += [f"  {flags}\n      gives {outcome.text}" for flags, outcome in working]
    return UserError("\n".join([*lines, ending]).strip())


def _working_choices(
    stop: Undecided, reading: Reading, attempt: Callable[[Reading], Outcome], where: str
) -> list[tuple[str, Outcome]]:
    """A choice that meets another stop is tried again with each of that one's choices, after all shorter ones."""
    waiting: deque[tuple[str, ...]] = deque((choice,) for choice in stop.choices)
    tried = [reading]
    working: dict[object, tuple[str, Outcome]] = {}
    while waiting and len(tried) <= MOST_TRIALS and len(working) < MOST_SHOWN:
        choices = waiting.popleft()
        flags = " ".join(choices)
        trial = _with_flags(reading, flags, where)
        if trial in tried:
            continue
        tried.append(trial)
        try:
            with redirect_stdout(io.StringIO()):
                outcome = attempt(trial)
            working.setdefault(outcome.key, (flags, outcome))
        except Undecided as next_stop:
            if len(choices) < MOST_STOPS:
                waiting += [(*choices, choice) for choice in next_stop.choices if _adds_to(choices, choice, where)]
        except UserError:
            continue  # it does not work, and is left out
    return sorted(working.values(), key=lambda each: _place(each[0], stop.choices))


def _adds_to(choices: tuple[str, ...], choice: str, where: str) -> bool:
    """Whether it leaves the earlier ones in force. A flag that is given twice has its last value."""
    earlier = {word for each in choices for word in shlex.split(each) if word.startswith("--")}
    if "--label-column" in earlier and choice == "--eval-split none":
        return False  # a column that the evaluation split contradicts is hardly the label
    return (earlier - {where, "--label-map"}).isdisjoint(shlex.split(choice))


def _place(flags: str, choices: tuple[str, ...]) -> int:
    return next(place for place, choice in enumerate(choices) if f"{flags} ".startswith(f"{choice} "))


def _with_flags(reading: Reading, flags: str, where: str) -> Reading:
    """As a command line would be read with `flags` at its end."""
    typed = typed_flags(DataOptions, ["--where" if word == where else word for word in shlex.split(flags)])
    if "where" in typed:
        typed["where"] = [*(reading.where or ()), *typed["where"]]
    return replace(reading, **typed)
