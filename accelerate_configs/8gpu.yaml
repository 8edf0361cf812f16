# One machine with 8 GPUs. With no GPU it runs 8 connected CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
main_process_port: 0  # any free port
mixed_precision: bf16
