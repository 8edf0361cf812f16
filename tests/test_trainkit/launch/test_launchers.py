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
from accelerate.commands.config.config_args import load_config_from_file
from launching import ROOT, command, edited, free_port, install, launch, refusal, results, wait_until, weights
from PIL import Image

SCRIPT = ROOT / "scripts" / "train_cifar.py"
SHORT = ["--smoke", "--max-steps", 3]


def accelerate(config, *more):
    return ["accelerate", "launch", "--config_file", ROOT / "accelerate_configs" / f"{config}.yaml", *more]


@pytest.mark.long
def test_the_four_gpu_config_runs_connected_cpu_processes(tmp_path):
    output = command(*accelerate("4gpu", "--num_processes", 2), SCRIPT, "--smoke", "--output-dir", tmp_path)
    assert "no CUDA GPU found" in output
    assert results(tmp_path)["num_processes"] == 2 and results(tmp_path)["accuracy"] > 0.8
    assert Image.open(tmp_path / "pictures" / "curves.png").width > 300  # which a forked launch leaves empty


@pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed")
def test_mpirun_connects_the_processes_of_a_copy_in_another_folder(tmp_path):
    """torchrun is what `accelerate launch` runs for several processes."""
    launcher = ["mpirun", "-n", 2, sys.executable]
    env = {"MASTER_PORT": str(free_port()), "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command(*launcher, shutil.copy(SCRIPT, tmp_path / "mine.py"), *SHORT, cwd=tmp_path, env=env)
    (run,) = tmp_path.glob("runs/mine-smoke-*")
    assert [results(run)[name] for name in ("num_processes", "examples", "steps")] == [2, 179, 3]


@pytest.mark.long
@pytest.mark.parametrize(("config", "number"), [("2cpu", signal.SIGKILL), ("cpu", signal.SIGTERM)])
def test_workers_save_and_stop_when_their_launcher_is_ended(tmp_path, config, number):
    words = [*accelerate(config), SCRIPT, "--smoke", "--max-steps", 10**6, "--save-every", 10**6, "--log-dir", tmp_path]
    with (tmp_path / "output").open("w") as output:
        launcher = subprocess.Popen(list(map(str, words)), stdout=output, stderr=subprocess.DEVNULL)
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
    assert (
        f"{' '.join(map(str, accelerate(config)))} {SCRIPT} --output-dir {tmp_path}\n"
        in (tmp_path / "output").read_text()
    )


@pytest.mark.parametrize("config", sorted(ROOT.glob("accelerate_configs/*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_launch_config(config):
    loaded = load_config_from_file(str(config))
    assert (loaded.distributed_type == "FSDP") == ("fsdp" in config.stem)
    assert loaded.num_processes == (8 if "multinode" in config.stem else int(config.stem[0].replace("c", "1")))


def test_too_few_gpus_are_counted():
    line = refusal(SCRIPT, *SHORT, processes=4, prelude="torch.cuda.device_count = torch.cuda.is_available = lambda: 2")
    assert "4 processes need 4 GPUs, and this machine has 2" in line


def test_unconnected_processes_are_refused():
    assert "not connected" in refusal(
        SCRIPT, *SHORT, processes=2, prelude="import accelerate; accelerate.PartialState()"
    )


def test_deepspeed_is_refused():
    assert "not DEEPSPEED" in refusal(SCRIPT, *SHORT, env={"ACCELERATE_USE_DEEPSPEED": "true"})


@pytest.mark.long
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


@pytest.mark.long
def test_the_installed_package_runs_without_a_checkout(tmp_path):
    target, commit = install(tmp_path)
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
    # Without site's start-up files, since the checkout's editable install would lend its own `models`.
    python = [sys.executable, "-S"]
    env = {"PYTHONPATH": os.pathsep.join([str(installed), *site.getsitepackages()])}
    command(*python, "cifar.py", *SHORT, "--output-dir", "cifar", cwd=project, env=env)
    assert weights(project / "cifar")["1.weight"].shape == (13, 192)

    (project / "models" / "__init__.py").touch()
    done = subprocess.run([*python, "cifar.py"], cwd=project, env=os.environ | env, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"{project}/models/__init__.py hides" in line and "delete that file" in line


def test_requirements_and_package_ask_for_the_same_libraries():
    listed = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[:1].isalpha()]
    assert listed == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="torch has huge pages on Linux alone")
def test_no_import_makes_a_tensor_before_huge_pages_are_asked_for(monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    program = f"""
import pathlib, runpy, torch, trainkit as tk
for script in pathlib.Path({str(SCRIPT.parent)!r}).glob("*.py"):
    runpy.run_path(str(script))
tk.accelerator_settings(tk.LaunchOptions())
print("offset", torch.empty(2**24).data_ptr() % 4096)
"""
    assert "offset 0\n" in command("python", "-c", program)  # torch otherwise starts 64 bytes into a page


def test_forked_launches_begin_with_the_slow_imports_done(tmp_path):
    (tmp_path / "probe.py").write_text("import sys\nprint('preloaded' in sys.modules, 'timm' in sys.modules)")
    assert "True True" in launch(tmp_path / "probe.py")
