"""smoke_triplane.py's way to fit_triplane.py, which has its own options and its own loop."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from trainkit.errors import say
from trainkit.tasks.triplane.transforms import training_list

SCRIPT = "fit_triplane.py"


def hand_over_to_direct_fit() -> bool:
    """If `--data` has a transforms.json, this process becomes that script, with the same flags. Else False."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data", "--data_path", "--data-path", nargs="?")
    data = parser.parse_known_args()[0].data
    if not data or not training_list(data) or os.path.exists(Path(data, "dataset.json").expanduser()):
        return False
    beside = Path(sys.argv[0]).with_name(SCRIPT)
    script = str(beside) if beside.is_file() else shutil.which(SCRIPT)
    if script is None:
        sys.exit(f"error: {data} has a transforms.json, which {SCRIPT} fits: run that with the same flags")
    say(f"note: {data} has a transforms.json, so {SCRIPT} fits its planes directly")
    os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])
