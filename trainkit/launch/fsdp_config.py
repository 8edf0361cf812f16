"""Read Accelerate's FSDP2 config from the launcher's environment.

Accelerate's own FSDP falls back to DDP on a CPU without a word, and its checkpoints hold pickles. So the config is
hidden from it, and run/sharding.py applies torch's `fully_shard`.
"""

import os

from accelerate.utils import parse_flag_from_env

from trainkit.errors import UserError, say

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
