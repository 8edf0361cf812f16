"""What waits on real GPUs, clusters and Macs, with a mock where the hardware is missing."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from launching import (
    ROOT,
    Job,
    after_step,
    assert_same_weights,
    edited,
    free_port,
    launch,
    metrics,
    refusal,
    results,
    wait_until,
)

import trainkit as tk
from trainkit.check.probe import read_notes
from trainkit.check.promises import Trial
from trainkit.launch.environment import adopt_ranks
from trainkit.run.batches import usable_workers

SHORT = ["--smoke", "--max-steps", 4]
# NVML sees a GPU, and CUDA cannot start.
OLD_DRIVER = "del os.environ['CUDA_VISIBLE_DEVICES']; torch.cuda._raw_device_count_nvml = lambda: 1"


@pytest.mark.skipif(
    not torch.version.cuda or os.path.exists("/dev/nvidiactl"), reason="it needs CUDA's torch, and no GPU"
)
def test_a_driver_that_is_too_old_stops_the_job_and_the_cpu_still_works(tmp_path):
    assert f"built for CUDA {torch.version.cuda}" in refusal("template.py", *SHORT, prelude=OLD_DRIVER)
    launch("template.py", *SHORT, "--cpu", "--output-dir", tmp_path, prelude=OLD_DRIVER)
    assert (tmp_path / "checkpoints" / "step-4").is_dir()


def test_batch_norm_always_gets_its_running_statistics():
    prelude = """
norm = torch.nn.functional.batch_norm
def strict(input, running_mean, *more):
    assert running_mean is not None
    return norm(input, running_mean, *more)
torch.nn.functional.batch_norm = strict
"""
    assert "results: " in launch("train_cifar.py", *SHORT, "--grad-accum", 2, prelude=prelude)


def test_the_checker_keeps_the_activation_of_timms_sync_batch_norm(tmp_path):
    def last_weights(name, layer):
        script = edited("template.py", tmp_path / f"{name}.py", ("nn.GroupNorm(1, width), nn.GELU()", f"{layer},"))
        return read_notes(Trial(script, ["--smoke", "--max-steps", 1], tmp_path / name).unbroken(1))["last_weights"]

    timm = "__import__('timm').layers"
    plain = f"{timm}.BatchNormAct2d(width)"
    assert torch.equal(last_weights("plain", plain), last_weights("sync", f"{timm}.convert_sync_batchnorm({plain})"))


@pytest.mark.long
def test_a_compiled_tokenizer_trains_with_its_discriminator(tmp_path):
    """It joins after a quarter of the steps, when a backward pass that frees its buffers has been compiled."""
    words = ["train_vqvae.py", *SHORT, "--recipe", "sharp", "--pn", 4, "--ch", 4, "--batch-size", 8]
    launch(*words, "--output-dir", tmp_path / "compiled", env={"ACCELERATE_DYNAMO_BACKEND": "aot_eager"})
    launch(*words, "--output-dir", tmp_path / "eager")
    compiled, eager = (metrics(tmp_path / name)[-1] for name in ("compiled", "eager"))
    assert compiled["adaptive_weight"] > 0 and compiled == pytest.approx(eager, rel=0.02)


# As under CUDA graphs, each compiled call writes over the outputs of the one before.
CUDA_GRAPHS = """
from torch.utils._pytree import tree_leaves, tree_map_only
outputs = []
class Graphed(torch.nn.Module):
    def __init__(self, model, **_):
        super().__init__()
        self.load_state_dict, self.state_dict = model.load_state_dict, model.state_dict
        self.model = model
    def forward(self, *inputs):
        while outputs:
            outputs.pop().data.zero_()
        result = tree_map_only(torch.Tensor, torch.clone, self.model(*inputs))
        outputs.extend(tree_leaves(result))
        return result
torch.compile = Graphed
"""


@pytest.mark.long
@pytest.mark.parametrize("words", [["train_vqvae.py", "--recipe", "small"], [ROOT / "examples" / "simclr.py"]])
def test_no_output_is_read_after_a_cuda_graph_has_overwritten_it(tmp_path, words):
    launch(*words, *SHORT, "--output-dir", tmp_path / "eager")
    graphs = dict(prelude=CUDA_GRAPHS, env={"ACCELERATE_DYNAMO_BACKEND": "inductor"})
    launch(*words, *SHORT, "--output-dir", tmp_path / "graphs", **graphs)
    assert_same_weights(tmp_path / "eager", tmp_path / "graphs")
    scores = [results(tmp_path / name) | {"images_per_second": 0} for name in ("eager", "graphs")]
    assert scores[0] == scores[1]


def srun_task(rank, port):
    names = dict(STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE=2, NODEID=0, PROCID=rank, LOCALID=rank)
    return {f"SLURM_{name}": value for name, value in names.items()} | {"MASTER_PORT": port}


@pytest.mark.long
@pytest.mark.parametrize("seeds", [(1, 1), (1, 2)])
def test_sruns_tasks_are_one_job_and_must_have_the_same_flags(tmp_path, seeds):
    port = free_port()
    words = ["template.py", *SHORT, "--output-dir", tmp_path, "--seed"]
    jobs = [Job(*words, seed, env=srun_task(rank, port)) for rank, seed in enumerate(seeds)]
    output = "".join(job.wait().output for job in jobs)
    assert "were given different flags" in output if seeds[1] == 2 else results(tmp_path)["num_processes"] == 2


def mock_commands(folder, **bodies):
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def test_srun_on_several_machines_meets_at_the_first(tmp_path, monkeypatch):
    step = dict(
        STEP_NUM_TASKS="7", STEP_TASKS_PER_NODE="2(x2),3", STEP_NODELIST="n[1-3]", NODEID="2", PROCID="5", LOCALID="1"
    )
    env = {"PATH": mock_commands(tmp_path, scontrol="echo n1 n2 n3"), "SLURM_NTASKS": "7"}
    monkeypatch.setattr(os, "environ", env)
    adopt_ranks()
    assert "WORLD_SIZE" not in env  # a plain command in a batch job
    env |= {f"SLURM_{name}": value for name, value in step.items()}
    adopt_ranks()
    assert [env[name] for name in ("MASTER_ADDR", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK")] == [
        "n1",
        *"7531",
    ]


@pytest.mark.parametrize(
    ("sent", "code", "is_requeued"),
    [(signal.SIGUSR1, 143, True), (signal.SIGUSR1, 0, False), (signal.SIGUSR1, 1, False), (None, 143, False)],
    ids=["stopped at the time limit", "finished", "failed", "cancelled"],
)
def test_the_slurm_file_requeues_only_a_job_that_it_stopped(tmp_path, sent, code, is_requeued):
    srun = f"touch started; until [ -e stopped ]; do sleep 0.02; done; exit {code}"
    path = mock_commands(tmp_path, srun=srun, scancel="touch stopped", scontrol='echo "$@" > requeued')
    env = {"PATH": path, "SLURM_JOB_ID": "7"}
    job = subprocess.Popen(["bash", ROOT / "examples" / "slurm.sh", "mine.py"], cwd=tmp_path, env=env)
    wait_until((tmp_path / "started").exists)
    job.send_signal(sent) if sent else (tmp_path / "stopped").touch()
    assert (job.wait(60), (tmp_path / "requeued").exists()) == (code, is_requeued)


def test_the_captures_libraries_are_optional_and_their_absence_is_named():
    assert re.findall(r"^-e .*", (ROOT / "requirements.txt").read_text(), re.MULTILINE) == ["-e .[dev]"]
    line = refusal("pose_photos.py", "--smoke", prelude="import sys; sys.modules['pycolmap'] = None")
    assert "needs pycolmap, from the extra `capture`" in line


@pytest.mark.long
@pytest.mark.parametrize("env", [{}, {"ACCELERATE_USE_FSDP": "true"}], ids=["ddp", "fsdp"])
def test_a_hung_process_ends_a_step_soon_and_a_slow_set_up_is_waited_for(env):
    prelude = (
        after_step(2, "RANK and time.sleep(300)")
        + """
import time, trainkit.data.loading as loading
find = loading.find_images
loading.find_images = lambda *words: time.sleep(4) or find(*words)
"""
    )
    job = Job("template.py", *SHORT, "--timeout-minutes", 0.05, processes=2, prelude=prelude, env=env)
    job.wait_for("error: ").send(signal.SIGKILL)
    assert "run: 4 steps" in job.wait().output and "error: another process has died or hangs" in job.output


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("RuntimeError('[gloo/transport/tcp/pair.cc] Connection closed by peer')", "another process has died"),
        ("PermissionError(13, 'Permission denied')", "Permission denied"),
        ("RuntimeError('a fault of its own')", "RuntimeError: a fault of its own"),
    ],
)
def test_a_failed_save_is_not_blamed_on_the_disk(error, cause):
    prelude = f"import accelerate\ndef fail(*_): raise {error}\naccelerate.Accelerator.save_state = fail"
    output = Job("template.py", *SHORT, prelude=prelude).wait().output
    assert cause in output and "disk" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds a process to cores")
def test_workers_are_capped_by_the_cores_that_the_job_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert usable_workers(8) == 1


@pytest.mark.parametrize(
    ("is_native", "configured", "flags", "expected"),
    [
        (True, None, [], "bf16"),
        (False, None, [], "no"),
        (True, "no", [], "no"),
        (True, None, ["--mixed-precision", "fp16"], "fp16"),
    ],
)
def test_a_gpu_defaults_to_bf16_if_it_has_it(monkeypatch, is_native, configured, flags, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_native)
    monkeypatch.setattr(os, "environ", {"ACCELERATE_MIXED_PRECISION": configured} if configured else {})
    assert tk.accelerator_settings(tk.parse_options(tk.LaunchOptions, {}, argv=flags))["mixed_precision"] == expected


def test_a_run_keeps_the_precision_that_it_began_with(tmp_path):
    words = ["template.py", "--data", "digits", "--image-size", 8, "--max-steps", 2]
    launch(*words, "--output-dir", "whole", cwd=tmp_path)
    launch(*words, "--stop-after", 1, cwd=tmp_path)
    native = "torch.cpu._is_avx512_bf16_supported = lambda: True"
    output = launch(*words, cwd=tmp_path, prelude=native, env={"ACCELERATE_MIXED_PRECISION": "bf16"})
    assert "precision fp32" in output and "resuming from step 1" in output
    assert_same_weights(tmp_path / "whole", *(tmp_path / "runs").iterdir())
