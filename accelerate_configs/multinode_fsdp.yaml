# Two machines with 4 GPUs each. FSDP2 shards the model within a machine, and replicates it across the machines.
# Launch on each one with its own --machine_rank and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 8  # over all machines
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
parallelism_config:
  parallelism_config_dp_replicate_size: 2  # machines
  parallelism_config_dp_shard_size: 4  # GPUs in each
