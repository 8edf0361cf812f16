"""The one option whose meaning depends on what lies on the disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainkit.data.sources import holds_a_set
from trainkit.launch.options import DataOptions
from trainkit.launch.parsing import Options, parse_flags, was_typed


def parse_options(
    kind: type[Options],
    smoke: Mapping[str, Any],
    preset: Mapping[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> Options:
    """Read the command line. A flag beats `preset`, which beats `smoke` (under --smoke), which beats the defaults.

    Given alone, a --dataset-dir that holds a dataset is the data.
    """
    options = parse_flags(kind, smoke, preset, argv)
    if not isinstance(options, DataOptions) or was_typed(options, "data") or not was_typed(options, "dataset_dir"):
        return options
    if options.dataset_dir and holds_a_set(Path(options.dataset_dir).expanduser()):
        options.data = options.dataset_dir
        options._settled = frozenset({"data"})
    return options
