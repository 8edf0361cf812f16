"""What a launcher tells a process through its environment: its rank, its command, and any FSDP2 config.

Accelerate's own FSDP falls back to DDP on a CPU without a word, and its checkpoints hold pickles. So that config is
hidden from it, and run/sharding.py applies torch's `fully_shard`.
"""

import os
import sys
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import psutil
from accelerate.utils import parse_flag_from_env

from trainkit.errors import UserError, say

# torch's name for each number, then Open MPI's and MPICH's.
MPI_NAMES = {
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "LOCAL_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
}
NOTEBOOKS = ("ipykernel_launcher", "colab_kernel_launcher", "ipython", "-c", "-", "")  # in place of a script's name
SHARDS = "ACCELERATE_VISION_SHARDS"  # where the environment keeps the answer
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


def adopt_mpi_ranks() -> None:
    """Give mpirun's numbers torch's names. Accelerate reads mpirun's own on CPUs only."""
    found = {ours: os.environ[name] for ours, names in MPI_NAMES.items() for name in names if name in os.environ}
    if "WORLD_SIZE" in os.environ or int(found.get("WORLD_SIZE", "1")) == 1:
        return
    os.environ.update(found)
    os.environ.setdefault("MASTER_PORT", "29500")
    if found.get("LOCAL_WORLD_SIZE") == found["WORLD_SIZE"]:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")


def in_notebook() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


def script_name() -> str:
    name = Path(sys.argv[0]).stem
    return "notebook" if name in NOTEBOOKS else name


def script_arguments() -> list[str]:
    """Without those that a notebook's kernel was started with."""
    if in_notebook() and script_name() == "notebook":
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
    if "TORCHELASTIC_RUN_ID" in os.environ or any(Path(word).name in launchers for word in words[:3]):
        return Launcher(parent.pid, words)
    return None


LAUNCHER = find_launcher()  # at import: once it has died, nothing tells that there was one


def command_with(*words: str) -> list[str]:
    """The command that started this job, with other arguments."""
    return [*(LAUNCHER.words if LAUNCHER else sys.orig_argv[:1]), sys.argv[0], *words]


def shard_count() -> int:
    """How many processes share one copy of the model. It is 1 without sharding."""
    return int(os.environ.get(SHARDS, "1"))


def adopt_fsdp_config(processes: int) -> None:
    if not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return
    for name, (values, fix) in HONOURED.items():
        if (value := os.environ.get(name, values[0])).lower() not in values:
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
