"""Start a script as real, connected processes, and read what it leaves behind.

The processes are forked, to save the imports' time. tests/test_launchers.py covers the real launchers.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainkit.check import jobs

ROOT = Path(__file__).parents[1]
PATIENCE = 300  # seconds after which a job counts as hung
TIMINGS = ("_per_second", "_seconds", "_wait_share", "_sent_per_step")
jobs.FORKS.set_forkserver_preload([*jobs.PRELOADED, "preloaded"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_prelude(code, plots):
    if not plots:
        jobs.leave_plots_empty()
    exec(code, {"os": os, "signal": signal, "torch": torch, "RANK": int(os.environ.get("RANK", 0))})


class Job(jobs.Job):
    """`prelude` is Python that each process runs first, to plant a fault or a probe. Plots need `plots`."""

    def __init__(self, script, *args, processes=1, prelude="", env=None, cwd=None, plots=False):
        prelude = partial(_run_prelude, prelude, plots)
        super().__init__([ROOT / "scripts" / script, *args], processes, prelude, env, cwd)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or None not in self.codes)
        assert text in self.output, self.output
        return self

    def wait(self, as_launcher=True):
        return self.finish(PATIENCE, as_launcher)


def wait_until(condition):
    assert jobs.wait_for(condition, PATIENCE), "the job hangs"


def edited(script, target, *changes):
    """A copy of a script, in which each pair of texts is an old one and its replacement."""
    text = (ROOT / "scripts" / script).read_text()
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    target.write_text(text)
    return target


@cache
def tiny_vit():
    """smoke_triplane.py, with a network that is quick on a CPU."""
    folder = Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"]))
    return edited("smoke_triplane.py", folder / "smoke_triplane.py", ("**shared,", "**shared, width=32,"))


def patched(script, diff, target):
    """The same, from a diff as the docs show them."""
    changes = []
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines()
        changes.append(["\n".join(line[1:] for line in lines if line[0] != dropped) for dropped in "+-"])
    return edited(script, target, *changes)


def launch(script, *args, **settings):
    """Run a job that should succeed, and return what it printed."""
    job = Job(script, *args, **settings).wait()
    assert not any(job.codes), job.output
    return job.output


def refusal(script, *args, **settings):
    """Run a job that should stop with one message and no traceback, and return that message."""
    job = Job(script, *args, **settings).wait()
    lines = {line for line in job.output.splitlines() if line.startswith("error: ")}
    assert 1 in job.codes and len(lines) == 1 and "Traceback" not in job.output, job.output
    return job.output[job.output.rindex("error: ") :].strip()


def printed_commands(message):
    """The flags of each command that a message prints on a line of its own."""
    commands = [shlex.split(line) for line in message.splitlines() if line.startswith("  ")]
    return [words[[word.endswith(".py") for word in words].index(True) + 1 :] for words in commands]


def flags_that_resume(script, flags, cwd):
    """Those that a command prints when it finds an unfinished run of an earlier release."""
    message = refusal(script, *flags, cwd=cwd)
    assert "an earlier release began" in message
    return printed_commands(message)[0]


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


def install(folder):
    """From a git URL, for which pip builds a wheel. Returns the folder of the packages, and the commit."""
    source, target = folder / "source", folder / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pyc*"))
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        command("git", *words, cwd=source)
    commit = command("git", "rev-parse", "HEAD", cwd=source).strip()
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    command(sys.executable, "-m", "pip", "install", *offline, "--target", target, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    return target, commit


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

# Accelerate's own two trackers, over mocks of their packages that print what they are asked.
FAKE_TRACKERS = """
import json, sys, types, uuid
from unittest.mock import MagicMock
import accelerate.tracking as tracking
tracking.get_available_trackers = lambda: [tracking.LoggerType.WANDB, tracking.LoggerType.MLFLOW]
def started(kind):
    def start(**settings):
        run = MagicMock()
        run.info.run_id = settings.get("run_id") or uuid.uuid4().hex
        print(kind, json.dumps({"id": run.info.run_id, **settings}, default=str), flush=True)
        return run
    return start
sys.modules["wandb"] = MagicMock(init=started("wandb"))
sys.modules["mlflow"] = mlflow = MagicMock(start_run=started("mlflow"))
mlflow.utils.validation.MAX_PARAM_VAL_LENGTH = mlflow.utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 500
"""


def results(folder, name="results.json"):
    """Without the settings, which tell launches apart that should agree."""
    found = json.loads((folder / name).read_text())
    found.pop("settings", None)
    return found


def weights(folder):
    return load_file(folder / "model" / "model.safetensors")


def metrics(folder):
    """The lines of metrics.jsonl, without the timings."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if not name.endswith(TIMINGS)} for row in rows]


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
