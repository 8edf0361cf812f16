# One process on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"  # the quotes matter: YAML reads a bare NO as false
num_processes: 1
use_cpu: true
mixed_precision: "no"
