"""The calls of a script's set-up that join the core to what lies above it: `--data`, and gradient compression."""

from collections.abc import Mapping, Sequence

from torch import nn

from trainkit.compression.options import compress_gradients
from trainkit.launch.options import DataOptions, LaunchOptions, Options, Values
from trainkit.run.command import Command, read_flags
from trainkit.run.restore import restore
from trainkit.run.settle import settle_options
from trainkit.run.state import Run


def parse_options(
    kind: type[Options],
    smoke: Values,
    *,
    argv: Sequence[object] | None = None,
    recipes: Mapping[str, Values] | None = None,
    configs: str | None = None,
) -> Options:
    """Read the command line, find the run that it resumes, and return the options. Of these, a later one wins:

        a new run:  the defaults < the recipe or a named --config < `smoke` < a --config file < the flags
        a resume:   what the run stored < a --config file < the flags

    Args:
        kind: the script's dataclass of options.
        smoke: the values that --smoke sets.
        argv: the flags; by default those of the command line.
        recipes: values by the option `recipe`. A recipe's entry `under_smoke` amends `smoke`.
        configs: the folder in configs/ whose files the script's option `config` can name.
    """
    command = read_command(kind, argv, configs)
    return settle_options(kind, command, smoke, recipes)


def read_command(
    kind: type[LaunchOptions], argv: Sequence[object] | None = None, configs: str | None = None
) -> Command:
    """Read the flags and any --config. This begins `parse_options`, for a script whose flags imply other options.

    Args:
        kind: the script's dataclass of options.
        argv: the flags; by default those of the command line.
        configs: the folder in configs/ whose files the script's option `config` can name.
    """
    command = read_flags(kind, argv, configs)
    folder = command.given.get("dataset_dir")
    if folder and "data" not in command.given and issubclass(kind, DataOptions):
        from trainkit.data.sources import data_of_folder  # a script with its own Dataset never imports the readers

        command.data_in_dataset_dir = data_of_folder(folder)
    return command


def resume(run: Run, prepared: nn.Module, *others: nn.Module) -> None:
    """Load the newest whole checkpoint, if there is one, and start the logs. Waits for all processes.

    Call it once, after all that a checkpoint should hold has been prepared or registered.

    Args:
        run: from `claim_run`.
        prepared: what `accelerator.prepare` returned for the run's model, on which it calls `compress_gradients`.
        others: the same for any other model that trains.
    """
    compress_gradients(run, prepared)
    restore(run, [prepared, *others])
