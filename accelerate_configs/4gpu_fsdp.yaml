# One machine with 4 GPUs, over which FSDP2 shards the model. With no GPU it shards over 4 CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 4
main_process_port: 0  # any free port
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
