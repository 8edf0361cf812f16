"""The real launchers, and the package as it is installed."""

import os
import shutil
import signal
import site
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from launching import ROOT, command, edited, free_port, launch, refusal, results, wait_until, weights
from PIL import Image

SCRIPT = ROOT / "scripts" / "train_cifar.py"
SHORT = ["--smoke", "--max-steps", 3]


def accelerate(config, *more):
    return ["accelerate", "launch", "--config_file", ROOT / "accelerate_configs" / f"{config}.yaml", *more]


def test_the_four_gpu_config_runs_four_connected_cpu_processes(tmp_path):
    output = command(*accelerate("4gpu"), SCRIPT, "--smoke", "--output-dir", tmp_path)
    assert "no CUDA GPU found" in output
    assert results(tmp_path)["num_processes"] == 4 and results(tmp_path)["accuracy"] > 0.8
    assert Image.open(tmp_path / "pictures" / "curves.png").width > 300  # which a forked launch leaves empty


@pytest.mark.parametrize(
    "launcher",
    [["torchrun", "--standalone", "--nproc-per-node", 2], ["mpirun", "-n", 2, sys.executable]],
    ids=["torchrun", "mpirun"],
)
def test_other_launchers_connect_the_processes_of_a_copy_in_another_folder(tmp_path, launcher):
    if not shutil.which(launcher[0]):
        pytest.skip(f"{launcher[0]} is not installed")
    env = {"MASTER_PORT": str(free_port()), "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command(*launcher, shutil.copy(SCRIPT, tmp_path / "mine.py"), *SHORT, cwd=tmp_path, env=env)
    (run,) = tmp_path.glob("runs/mine-smoke-*")
    assert [results(run)[name] for name in ("num_processes", "examples", "steps")] == [2, 179, 3]


def test_two_machines_on_loopback_make_one_run(tmp_path):
    launcher = accelerate("multinode", "--num_processes", 2, "--main_process_port", free_port(), "--machine_rank")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: command(*launcher, rank, SCRIPT, *SHORT, "--output-dir", tmp_path), range(2)))
    assert (results(tmp_path)["num_processes"], results(tmp_path)["examples"]) == (2, 179)


@pytest.mark.parametrize(("config", "number"), [("2cpu", signal.SIGKILL), ("cpu", signal.SIGTERM)])
def test_workers_save_and_stop_when_their_launcher_is_ended(tmp_path, config, number):
    words = [*accelerate(config), SCRIPT, "--smoke", "--max-steps", 10**6, "--save-every", 10**6, "--log-dir", tmp_path]
    launcher = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    log = tmp_path / "metrics.jsonl"
    wait_until(lambda: launcher.poll() is not None or (log.exists() and log.stat().st_size))
    workers = psutil.Process(launcher.pid).children()
    launcher.send_signal(number)
    launcher.wait()

    def gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, workers)))
    assert len(list(tmp_path.glob("checkpoints/step-*/progress.json"))) == 1


def test_too_few_gpus_are_counted():
    line = refusal(SCRIPT, *SHORT, processes=4, prelude="torch.cuda.device_count = lambda: 2")
    assert "4 processes need 4 GPUs, and this machine has 2" in line


def test_unconnected_processes_are_refused():
    assert "not connected" in refusal(
        SCRIPT, *SHORT, processes=2, prelude="import accelerate; accelerate.PartialState()"
    )


def test_deepspeed_is_refused():
    assert "not DEEPSPEED" in refusal(SCRIPT, *SHORT, env={"ACCELERATE_USE_DEEPSPEED": "true"})


def test_the_sharded_config_shards_over_cpu_processes(tmp_path):
    output = command(
        *accelerate("4gpu_fsdp", "--num_processes", 2), "scripts/template.py", *SHORT, "--log-dir", tmp_path
    )
    assert "over 2 processes; each holds 0.2 of 0.4 MiB" in output


def test_two_machines_shard_within_each_and_replicate_across(tmp_path):
    more = ["--num_processes", 4, "--parallelism_config_dp_shard_size", 2, "--main_process_port", free_port()]
    launcher = accelerate("multinode_fsdp", *more, "--machine_rank")
    words = ["scripts/template.py", *SHORT, "--output-dir", tmp_path]
    with ThreadPoolExecutor() as pool:
        first, _ = pool.map(lambda rank: command(*launcher, rank, *words), range(2))
    assert "over 2 processes x 2 replicas" in first and results(tmp_path)["examples"] == 179


def test_the_first_lines_give_the_real_precision():
    assert "precision fp32" in launch(SCRIPT, *SHORT, "--mixed-precision", "fp16")
    assert "precision bf16" in launch(SCRIPT, *SHORT, "--mixed-precision", "bf16")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_package_runs_without_a_checkout(tmp_path, route):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pyc*"))
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    commit = None
    if route == "wheel":
        command(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            command("git", *words, cwd=source)
        package = f"git+{source.as_uri()}"
        commit = command("git", "rev-parse", "HEAD", cwd=source).strip()
    command(*pip, "install", *offline, "--target", target, package)
    shutil.rmtree(source)

    assert {path.name for path in (target / "bin").glob("*.py")} == {path.name for path in SCRIPT.parent.glob("*.py")}
    for package in ("trainkit", "models", "configs"):
        files = [path.relative_to(ROOT) for path in (ROOT / package).rglob("*") if path.suffix in (".py", ".yaml")]
        assert [file for file in files if not (target / file).exists()] == []
    env = {"PYTHONPATH": str(target), "PATH": f"{target / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command("train_cifar.py", *SHORT, "--output-dir", "run", cwd=tmp_path, env=env)
    assert results(tmp_path / "run")["steps"] == 3
    stored = results(tmp_path / "run", "run.json")
    assert (target / f"accelerate_vision-{stored['versions']['accelerate-vision']}.dist-info").exists()
    assert stored["library_commit"] == commit
    if route == "wheel":
        use_beside_own_folders(target, tmp_path / "project")


MYNET = """
from torch import nn
from configs.sizes import HIDDEN
def mynet(classes):
    layers = nn.Flatten(), nn.Linear(192, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes)
    net = nn.Sequential(*layers)
    net.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
    return net
"""


def use_beside_own_folders(installed, project):
    for name, text in {"models/mynet.py": MYNET, "configs/sizes.py": "HIDDEN = 13"}.items():
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text(text)
    imports = ("import trainkit as tk\n", "import trainkit as tk\nfrom models.mynet import mynet\n")
    mine = "model = mynet(len(data.classes))"
    edited("train_cifar.py", project / "cifar.py", imports, ("model = build_model(options, data)", mine))
    edited("template.py", project / "small.py", imports, ("model = Net(options.width, len(data.classes))", mine))
    # Without site's start-up files, since the checkout's editable install would lend its own `models`.
    python = [sys.executable, "-S"]
    env = {"PYTHONPATH": os.pathsep.join([str(installed), *site.getsitepackages()])}
    command(*python, "cifar.py", *SHORT, "--output-dir", "cifar", cwd=project, env=env)

    for folder in ("models", "configs"):
        (project / folder / "__init__.py").touch()
    command(*python, "small.py", *SHORT, "--output-dir", "small", cwd=project, env=env)
    assert [weights(project / run)["1.weight"].shape for run in ("cifar", "small")] == [(13, 192)] * 2
    done = subprocess.run([*python, "cifar.py"], cwd=project, env=os.environ | env, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"{project}/models/__init__.py hides" in line and "delete that file" in line


def test_requirements_and_package_ask_for_the_same_libraries():
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[:1].isalpha()]
    assert listed == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.skipif(sys.platform != "linux", reason="torch has huge pages on Linux alone")
def test_no_import_makes_a_tensor_before_huge_pages_are_asked_for(monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    program = f"""
import pathlib, runpy, torch, trainkit as tk
for script in pathlib.Path({str(SCRIPT.parent)!r}).glob("*.py"):
    runpy.run_path(script)
tk.accelerator_settings(tk.LaunchOptions())
print("offset", torch.empty(2**24).data_ptr() % 4096)
"""
    assert "offset 0\n" in command("python", "-c", program)  # torch otherwise starts 64 bytes into a page
