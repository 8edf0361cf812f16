# Two connected CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # MULTI_CPU would start a single process unless MPI is set up
num_processes: 2
main_process_port: 0  # any free port
gpu_ids: "-1,-1"  # hides the GPUs
mixed_precision: "no"
