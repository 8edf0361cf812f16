"""Check that a training script keeps promises 1 to 3.

    python -m trainkit.check [--sharded] SCRIPT [FLAGS]

It runs a few steps of the script with FLAGS, by default --smoke, on the CPU and in a temporary folder: unbroken, killed
and resumed, and on two processes, over which --sharded shards the model.
It exits with 1 if a promise is broken.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from trainkit.check.promises import LaunchFailed, Trial, Verdict, exact_metrics, exact_resume, same_training

PROMISES: dict[str, Callable[[Trial], Verdict]] = {
    "1. exact metrics": exact_metrics,
    "2. the same training at any scale": same_training,
    "3. kill and resume": exact_resume,
}


def main(words: Sequence[str]) -> int:
    sharded = "--sharded" in words
    words = [word for word in words if word != "--sharded"]
    if not words or words[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if words else 1
    script = Path(words[0]).expanduser()
    if not script.is_file():
        script = Path(shutil.which(words[0]) or script)  # an installed script
    if not script.is_file():
        print(f"error: {script} is not a file: give the script first, and then its flags", file=sys.stderr)
        return 1

    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(script.absolute(), words[1:] or ["--smoke"], Path(scratch), sharded=sharded)
        try:
            trial.unbroken(1)
            if sharded:
                trial.unbroken(2)
        except LaunchFailed as error:
            print(f"error: {script} cannot be checked, since {error}", file=sys.stderr)
            return 1
        for name, check in PROMISES.items():
            try:
                verdict = check(trial)
            except LaunchFailed as error:
                verdict = Verdict("FAILED", str(error))
            print(f"{name}: {verdict.outcome} - {verdict.reason}", flush=True)
            failed |= verdict.outcome == "FAILED"
    for warning in trial.warnings:
        print(f"the script printed {warning}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
