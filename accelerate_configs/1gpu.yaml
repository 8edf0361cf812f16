# One process on one GPU, CUDA or Apple's. With no GPU it runs on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"  # the quotes matter: YAML reads a bare NO as false
num_processes: 1
mixed_precision: bf16
