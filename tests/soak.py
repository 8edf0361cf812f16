"""Two checks too long for the test suite: kills at random moments, and memory over a long run.

.venv/bin/python tests/soak.py
"""

import random
import signal
import tempfile
import time
from pathlib import Path

import conftest  # noqa: F401 (sets the environment)
import psutil
from launching import Job, assert_same_weights, launch, metrics


def random_kills(folder, kills=30, processes=4):
    flags = ["--smoke", "--max-steps", 600, "--save-every", 2, "--log-every", 1, "--eval-every", 5, "--output-dir"]
    launch("train_cifar.py", *flags, folder / "whole", processes=processes)
    saved = in_a_save = 0
    for kill in range(kills):
        job = Job("train_cifar.py", *flags, folder / "broken", processes=processes)
        job.wait_for("/600" if kill % 3 else "run: ")  # a third of the kills fall in the start-up
        time.sleep(random.uniform(0, 1.0))
        job.send(signal.SIGKILL)
        assert set(job.wait().codes) == {-signal.SIGKILL} and "damaged" not in job.output, job.output
        newest = max((int(path.name[5:]) for path in folder.glob("broken/checkpoints/*")), default=0)
        assert newest >= saved
        saved, in_a_save = newest, in_a_save + any(folder.glob("broken/.drafts/*"))
    launch("train_cifar.py", *flags, folder / "broken", processes=processes)
    assert_same_weights(folder / "whole", folder / "broken")
    assert metrics(folder / "whole") == metrics(folder / "broken")
    print(f"{kills} kills up to step {saved}, {in_a_save} during a save: the same weights and metrics as unbroken")


def memory(folder, epochs=40):
    job = Job("train_cifar.py", "--smoke", "--epochs", epochs, "--save-every", 25, "--output-dir", folder / "long")
    for epoch in (4, 10, 20, 30, epochs - 1):
        job.wait_for(f"step {25 * epoch}/")
        print(f"epoch {epoch}: {psutil.Process(job.workers[0].pid).memory_info().rss / 2**20:.0f} MiB resident")
    assert job.wait().codes == [0]


if __name__ == "__main__":
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        random_kills(Path(scratch))
        memory(Path(scratch))
