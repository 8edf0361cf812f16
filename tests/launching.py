"""Start a script as real, connected processes, and read what it leaves behind.

Importing torch and its friends takes longer than most test runs, so the processes are forked from a server that has
done it once. tests/test_launchers.py covers the real launchers.
"""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.utils.tensorboard", "torchvision", "accelerate", "einops", "datasets"),
        *("transformers.hf_argparser", "sklearn.datasets", "matplotlib.figure", "matplotlib.backends.backend_agg"),
    ]
)
PATIENCE = 300  # seconds after which a job counts as hung


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _be_script(argv, env, cwd, log, prelude):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(env)
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = argv
    try:
        exec(prelude, {"os": os, "signal": signal, "torch": torch, "RANK": int(env.get("RANK", 0))})
        runpy.run_path(argv[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


class Job:
    """`prelude` is Python that each process runs first, to plant a fault or a probe."""

    def __init__(self, script, *args, processes=1, prelude="", env=None, cwd=None):
        self.scratch = tempfile.TemporaryDirectory()
        self.log = Path(self.scratch.name, "log")
        self.log.touch()
        argv = [str(ROOT / "scripts" / script), *map(str, args)]
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": processes}
        self.workers = []
        for rank in range(processes):
            own = {**group, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": processes} if processes > 1 else {}
            variables = {name: str(value) for name, value in {**own, **(env or {})}.items()}
            task = (argv, variables, cwd or self.scratch.name, self.log, prelude)
            self.workers.append(FORKS.Process(target=_be_script, args=task))
            self.workers[-1].start()

    @property
    def output(self):
        return self.log.read_text()

    @property
    def codes(self):
        return [worker.exitcode for worker in self.workers]

    def send(self, number):
        for worker in self.workers:
            if worker.exitcode is None:
                os.kill(worker.pid, number)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or None not in self.codes)
        assert text in self.output, self.output
        return self

    def wait(self, as_launcher=True):
        """As a launcher does, end the other processes once one has failed."""
        try:
            wait_until(lambda: None not in self.codes or (as_launcher and any(self.codes)))
            self.send(signal.SIGTERM)
            wait_until(lambda: None not in self.codes)
        finally:
            self.send(signal.SIGKILL)
        return self


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the job hangs"
        time.sleep(0.02)


def launch(script, *args, **settings):
    """Run a job that should succeed, and return what it printed."""
    job = Job(script, *args, **settings).wait()
    assert not any(job.codes), job.output
    return job.output


def refusal(script, *args, **settings):
    """Run a job that should stop with one line and no traceback, and return that line."""
    job = Job(script, *args, **settings).wait()
    lines = {line for line in job.output.splitlines() if line.startswith("error: ")}
    assert 1 in job.codes and len(lines) == 1 and "Traceback" not in job.output, job.output
    return lines.pop()


def command(*words, cwd=ROOT, env=None):
    """Run a real command line that should succeed, and return what it printed."""
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        text=True,
        capture_output=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def after_step(step, action):
    """A prelude that runs the statement `action` right after optimiser step `step` of this launch."""
    return f"""
from torch.optim.optimizer import register_optimizer_step_post_hook
taken = []
def hook(optimizer, *_):
    if type(optimizer).__name__ != "AcceleratedOptimizer":
        taken.append(1)
        if len(taken) == {step}:
            {action}
register_optimizer_step_post_hook(hook)
"""


DIE = "os.kill(os.getpid(), signal.SIGKILL)"

# Accelerate makes no loss scaler on a CPU, so this prelude plants one. The gradient passes through fp16, and so
# overflows whenever the scale is above 2**15.
WITH_SCALER = """
import accelerate
construct = accelerate.Accelerator.__init__
def with_scaler(self, *args, **kwargs):
    construct(self, *args, **kwargs)
    self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=4)
    scale = self.scaler.scale
    self.scaler.scale = lambda loss: scale(loss.half().float())
accelerate.Accelerator.__init__ = with_scaler
"""


def results(folder, name="results.json"):
    return json.loads((folder / name).read_text())


def weights(folder):
    return load_file(folder / "model" / "model.safetensors")


def metrics(folder):
    """The lines of metrics.jsonl, without the timings."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if "per_second" not in name} for row in rows]


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
