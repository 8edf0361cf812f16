"""What a launcher tells a process through its environment: its rank, its command, and any FSDP2 config.

Accelerate's own FSDP falls back to DDP on a CPU without a word, and its checkpoints hold pickles. So that config is
hidden from it, and run/sharding.py applies torch's `fully_shard`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import joblib
import psutil
from accelerate.utils import parse_flag_from_env

from trainkit.errors import UserError, blame, say

# torch's name for each number, then Open MPI's and MPICH's.
MPI_NAMES = {
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "LOCAL_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
}
NOTEBOOKS = ("ipykernel_launcher", "colab_kernel_launcher", "ipython", "-c", "-", "")  # in place of a script's name
SHARDS = "ACCELERATE_VISION_SHARDS"  # the variable that holds `shard_count`, beside the launcher's own
# For each setting: the values that we honour, and what to do about others.
HONOURED = {
    "FSDP_VERSION": (["2"], "set it to 2"),
    "FSDP_SHARDING_STRATEGY": (["full_shard", "1"], "remove it"),
    "FSDP_RESHARD_AFTER_FORWARD": (["true", "full_shard"], "set it to true"),
    "FSDP_OFFLOAD_PARAMS": (["false"], "set it to false"),
    "FSDP_FORWARD_PREFETCH": (["false", "none"], "remove it"),
    "FSDP_ACTIVATION_CHECKPOINTING": (["false"], "set it to false, and give the script --activation-checkpointing"),
    "FSDP_AUTO_WRAP_POLICY": (["transformer_based_wrap"], "remove it, as the script names its blocks in tk.shard"),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": (["", "block"], "remove it, as the script names its blocks in tk.shard"),
    "FSDP_IGNORED_MODULES": ([""], "remove it"),
    "PARALLELISM_CONFIG_TP_SIZE": (["1"], "set it to 1"),
    "PARALLELISM_CONFIG_CP_SIZE": (["1"], "set it to 1"),
    "PARALLELISM_CONFIG_SP_SIZE": (["1"], "set it to 1"),
}


def adopt_ranks() -> None:
    """Give mpirun's or srun's numbers torch's names. Accelerate reads mpirun's own on CPUs only."""
    if "WORLD_SIZE" in os.environ:
        return
    found: dict[str, str] = {}
    for torch_name, mpi_names in MPI_NAMES.items():
        for name in mpi_names:
            if name in os.environ:
                found[torch_name] = os.environ[name]
    if "LOCAL_RANK" not in found:  # srun sets some of MPI's variables, and mpirun may run inside a step of srun's
        found |= _srun_ranks()
    if int(found.get("WORLD_SIZE", "1")) == 1:
        return

    # Where the processes meet, unless the user has said so.
    defaults = {"MASTER_PORT": found.pop("MASTER_PORT", "29500")}
    if found.get("LOCAL_WORLD_SIZE") == found["WORLD_SIZE"]:
        defaults["MASTER_ADDR"] = "127.0.0.1"
    elif "SLURM_STEP_NODELIST" in os.environ and shutil.which("scontrol"):
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        if hosts := subprocess.run(command, capture_output=True, text=True).stdout.split():
            defaults["MASTER_ADDR"] = hosts[0]
    os.environ.update(defaults | dict(os.environ) | found)


def _srun_ranks() -> dict[str, str]:
    """Empty unless srun started several tasks."""
    env = os.environ
    # Not SLURM_NTASKS, which a plain command in a batch job inherits. With --pty, one task alone has the shell.
    if int(env.get("SLURM_STEP_NUM_TASKS", "1")) == 1 or "SLURM_PTY_PORT" in env:
        return {}
    with blame("srun's tasks cannot be connected, as a variable of SLURM's is missing", KeyError, IndexError):
        parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
        counts = [count for count, nodes in parts for _ in range(int(nodes or 1))]
        step = 100 * int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))
        return {
            "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
            "RANK": env["SLURM_PROCID"],
            "LOCAL_WORLD_SIZE": counts[int(env["SLURM_NODEID"])],
            "LOCAL_RANK": env["SLURM_LOCALID"],
            "MASTER_PORT": str(20_000 + step % 9973),  # jobs may share a machine
        }


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def usable_cores(sharers: int = 1) -> int:
    """Those that this process may use under a scheduler's binding or a container's quota, and at most its share."""
    return max(1, min(joblib.cpu_count(), (os.cpu_count() or 1) // sharers))


def in_notebook() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


class Script(NamedTuple):
    path: Path
    package: str  # under python -m, or if it was imported from one


def running_script() -> Script:
    """The script whose `main` is running, which a sweep may have imported. Without one, the launched program."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        names = frame.f_globals
        function = frame.f_code.co_name
        if function == "<module>" and names.get("__name__") == "__main__":
            break
        if function == "main" and "__file__" in names and _imports_trainkit(names):
            return Script(Path(os.path.abspath(names["__file__"])), names.get("__package__") or "")
    return launched_program()


def _imports_trainkit(names: dict[str, object]) -> bool:
    """Other libraries have a `main` too."""
    return any(value is sys.modules["trainkit"] for value in names.values())


def launched_program() -> Script:
    return Script(Path(os.path.abspath(sys.argv[0])), getattr(sys.modules["__main__"], "__package__", None) or "")


def script_name() -> str:
    script = running_script()
    return program_name() if script == launched_program() else script.path.stem


def program_name() -> str:
    """That of the script, or of the sweep or the notebook that has imported it."""
    name = Path(sys.argv[0]).stem
    return "notebook" if name in NOTEBOOKS else name


def script_arguments() -> list[str]:
    """Without those that a notebook's kernel was started with."""
    if in_notebook() and program_name() == "notebook":
        return [word for word in sys.argv[1:] if word not in sys.orig_argv]
    return sys.argv[1:]


class Launcher(NamedTuple):
    pid: int
    words: list[str]  # its command, up to the script


def find_launcher() -> Launcher | None:
    """The parent, if it is a launcher. A shell is not one: a job under nohup must outlive it."""
    launchers = {"accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"}
    parent = psutil.Process().parent()
    if parent is None or parent.uids().real != os.getuid():
        return None
    words = list(takewhile(lambda word: word != sys.argv[0], parent.cmdline()))
    words = [os.path.abspath(word) if word.endswith(".yaml") and os.path.isfile(word) else word for word in words]
    if "TORCHELASTIC_RUN_ID" in os.environ or any(Path(word).name in launchers for word in words[:3]):
        return Launcher(parent.pid, words)
    return None


LAUNCHER = find_launcher()  # at import: once it has died, nothing tells that there was one


def command_with(*words: object) -> str:
    """The command that started this job, with other flags. It can be pasted in any working directory."""
    flags = [str(word) for word in words]
    if program_name() == "notebook":
        return f"main({flags})"
    program = LAUNCHER.words if LAUNCHER else sys.orig_argv[:1]
    if os.sep in program[0]:
        program = [os.path.abspath(program[0]), *program[1:]]
    return shlex.join([*program, str(running_script().path), *flags])


def shard_count() -> int:
    """How many processes share one copy of the model. It is 1 without sharding."""
    return int(os.environ.get(SHARDS, "1"))


def adopt_fsdp_config(processes: int) -> None:
    """Read the launch config's FSDP settings into `shard_count`, and hide them from Accelerate."""
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return
    for name, (values, fix) in HONOURED.items():
        value = os.environ.get(name, values[0])
        if value.lower() not in values:
            raise UserError(f"the launch config's {name.lower()} is {value}, which these scripts do not honour: {fix}")
    if os.environ.get("FSDP_STATE_DICT_TYPE", "FULL_STATE_DICT") != "FULL_STATE_DICT":
        say("note: whatever fsdp_state_dict_type says, checkpoints are whole, so that any launch can resume them")

    replicas = int(os.environ.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "1"))
    shards = int(os.environ.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", processes))
    if replicas * shards != processes:
        raise UserError(
            f"the launch config asks for {replicas} replicas of {shards} shards, and there are {processes} processes: "
            "change its parallelism_config, or --num_processes"
        )
    if shards == 1:
        say("note: the model has one process to a copy, so nothing is sharded")
    os.environ.update(
        {SHARDS: str(shards), "ACCELERATE_USE_FSDP": "false", "ACCELERATE_USE_PARALLELISM_CONFIG": "false"}
    )
