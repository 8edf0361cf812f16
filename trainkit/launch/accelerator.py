"""The arguments of `Accelerator`: the device, the precision and DDP's settings, checked against the machine."""

import os
import re
import shutil
import subprocess
import sys
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env

from trainkit.errors import UserError, exit_on_error, say, say_once
from trainkit.launch.environment import LAUNCHER, adopt_fsdp_config, local_processes, shard_count, world_size
from trainkit.launch.options import LaunchOptions, RunOptions, compression_flag, flag

WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
MEMORY_OPTIONS = ("val_batch_size", "chunk", "max_device_gib")


def accelerator_settings(
    options: LaunchOptions, *handlers: Any, training: bool = True, sharding: bool = False
) -> dict[str, Any]:
    """Check that the launch fits the machine and the batch, and return the keyword arguments for `Accelerator`.

    Args:
        options: from `parse_options`.
        handlers: further `kwargs_handlers`, whose settings win over ours.
        training: give False in a job that trains nothing, whose `--batch-size` need not suit the processes.
        sharding: the script calls `shard`, and so takes an FSDP config.
    """
    # Huge pages spare a CPU step most of its page faults. Torch reads this once, when it makes its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    processes = world_size()
    _check_plugins(sharding)
    adopt_fsdp_config(processes)
    _check_processes(processes)
    sys.excepthook = partial(exit_on_error, memory_advice=_memory_advice(options, processes, training, sharding))

    cpu = _runs_on_cpu(options, processes)
    precision = _precision(options, cpu)
    _forget_earlier_job(cpu, precision)
    our_handlers = [_process_group_handler(options, processes, cpu), _ddp_handler(options)]
    settings: dict[str, Any] = {
        "cpu": cpu,
        "mixed_precision": precision,
        "kwargs_handlers": _merge_handlers([*our_handlers, *handlers]),
    }

    if training and isinstance(options, RunOptions):
        _check_batch(options, processes)
        _check_sharded_options(options)
        # By default Accelerate steps on every micro-batch while any loader stands at its last batch.
        plugin = GradientAccumulationPlugin(num_steps=options.grad_accum, sync_with_dataloader=False)
        settings["gradient_accumulation_plugin"] = plugin
        if mode := os.environ.get("ACCELERATE_DYNAMO_MODE"):
            os.environ["ACCELERATE_DYNAMO_MODE"] = compile_mode(mode, options)
    return settings


def compile_mode(mode: str, options: RunOptions) -> str:
    """Return a mode of `torch.compile` that can accumulate gradients, which a CUDA graph's next replay overwrites.

    Args:
        mode: the mode that was asked for. It is returned as it is without accumulation.
        options: those of the run, for `--grad-accum`.
    """
    if options.grad_accum == 1 or mode not in WITHOUT_CUDA_GRAPHS:
        return mode
    say_once(f"note: CUDA graphs cannot accumulate gradients, so {mode} compiles as {WITHOUT_CUDA_GRAPHS[mode]}")
    return WITHOUT_CUDA_GRAPHS[mode]


def allow_repeated_backward(accelerator: Accelerator) -> None:
    """Let a compiled model take `retain_graph=True`. Its backward pass would reuse memory that the next one needs.

    Args:
        accelerator: the job's, before `prepare` is called.
    """
    from torch._functorch import config  # slow to import

    plugin = accelerator.state.dynamo_plugin
    plugin.mode = WITHOUT_CUDA_GRAPHS.get(plugin.mode, plugin.mode)
    config.donated_buffer = False


def _forget_earlier_job(cpu: bool, precision: str) -> None:
    """Accelerate keeps the device and the precision of the first job in a process."""
    if not AcceleratorState._shared_state:
        return
    earlier = AcceleratorState()
    if (earlier.device.type == "cpu") != cpu:
        if earlier.num_processes > 1:
            raise UserError("connected processes cannot change between CPUs and GPUs: launch this job by itself")
        AcceleratorState._reset_state(reset_partial_state=True)
    elif earlier.mixed_precision != precision:
        AcceleratorState._reset_state()  # the process group stays


def _check_plugins(sharding: bool) -> None:
    for plugin in ("DEEPSPEED", "MEGATRON_LM"):
        if parse_flag_from_env(f"ACCELERATE_USE_{plugin}"):
            raise UserError(f"these scripts use DDP or FSDP, not {plugin}: launch with a file from accelerate_configs/")
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and not sharding:
        raise UserError(
            "this script uses DDP, not FSDP: launch it with a config such as accelerate_configs/4gpu.yaml, or call "
            "tk.shard in it as template.py does"
        )


def _check_processes(processes: int) -> None:
    if processes > 1:
        if "MASTER_ADDR" not in os.environ:
            raise UserError("the processes cannot find each other: set MASTER_ADDR to the first machine's address")
        return

    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):  # a scheduler's, which would make torch look for a group
            os.environ.pop(name, None)
    # With no GPU and no config, `accelerate launch` ignores its --num_processes.
    asked_for = LAUNCHER and re.search(r"--num[-_]processes[ =](\d+)", " ".join(LAUNCHER.words))
    if asked_for and int(asked_for[1]) > 1:
        say(
            f"warning: accelerate launch was asked for {asked_for[1]} processes, and started one: give it "
            "--multi_gpu too, which starts connected processes on a CPU as well"
        )


def _check_batch(options: RunOptions, processes: int) -> None:
    micro_batches = processes * options.grad_accum
    if options.batch_size % micro_batches:
        raise UserError(
            f"--batch-size {options.batch_size} cannot be shared evenly by {processes} processes x --grad-accum "
            f"{options.grad_accum}: use a multiple of {micro_batches}"
        )
    # The launcher always sets this variable, and Accelerate prefers it to the argument.
    asked = os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if asked not in ("1", str(options.grad_accum)):
        raise UserError(f"the launcher asks for {asked} accumulation steps: give the script --grad-accum {asked}")


def _check_sharded_options(options: RunOptions) -> None:
    if shard_count() == 1:
        return
    if compressing := compression_flag(options):
        raise UserError(f"{compressing} compresses DDP's gradients, and not FSDP's: drop it, or do not shard")
    if options.ddp_bucket_cap_mb:
        raise UserError("--ddp-bucket-cap-mb sizes DDP's buckets, and FSDP has none: drop it, or do not shard")


def _process_group_handler(options: LaunchOptions, processes: int, cpu: bool) -> InitProcessGroupKwargs:
    backend = getattr(options, "dist_backend", None)
    if cpu and backend == "nccl":
        say("note: nccl needs GPUs, so CPU processes use gloo")
    if cpu or processes == 1 or backend == "cgx":
        backend = None  # Accelerate chooses
    handler = InitProcessGroupKwargs(timeout=timedelta(minutes=options.timeout_minutes))  # for connecting
    handler.backend = backend  # its constructor would turn None into nccl
    return handler


def _ddp_handler(options: LaunchOptions) -> DistributedDataParallelKwargs:
    handler = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    if not isinstance(options, RunOptions):
        return handler
    if options.ddp_bucket_cap_mb:
        handler.bucket_cap_mb = options.ddp_bucket_cap_mb
    elif options.quantization_bits != 32:
        handler.bucket_cap_mb = 2  # so that the slow link is busy while the backward pass still runs
    return handler


def _merge_handlers(handlers: list[Any]) -> list[Any]:
    """Accelerate takes one of each class. What a later one sets replaces the first one's setting."""
    merged: dict[type, Any] = {}
    for handler in handlers:
        first = merged.setdefault(type(handler), handler)
        default = type(handler)()
        for name, value in vars(handler).items():
            if value != getattr(default, name):
                setattr(first, name, value)
    return list(merged.values())


def _memory_advice(options: LaunchOptions, processes: int, training: bool, sharding: bool) -> str:
    """It names only options that a run may change, so that the command with any of them resumes the run."""
    fixes = []
    if training and isinstance(options, RunOptions):
        share = options.batch_size // processes
        larger_counts = [count for count in range(2 * options.grad_accum, share + 1) if share % count == 0]
        if larger_counts:
            fixes.append(f"--grad-accum {larger_counts[0]}")
    elif not isinstance(options, RunOptions) and hasattr(options, "batch_size"):
        fixes.append("a lower --batch-size")
    if getattr(options, "activation_checkpointing", None) is False:
        fixes.append("--activation-checkpointing")
    fixes += [f"a lower {flag(name)}" for name in MEMORY_OPTIONS if getattr(options, name, None)]
    if sharding and shard_count() == 1:
        fixes.append("the launch config accelerate_configs/4gpu_fsdp.yaml, which shards the model over the GPUs")
    if not fixes:
        return "use a smaller model or more processes"
    return f"run the same command with {', or '.join(fixes)}"


def _runs_on_cpu(options: LaunchOptions, processes: int) -> bool:
    if options.cpu or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return True

    gpus = torch.cuda.device_count()  # from NVML, which also counts those that CUDA cannot use
    if gpus and not torch.cuda.is_available():
        raise UserError(
            f"torch is built for CUDA {torch.version.cuda}, and cannot use the GPUs under NVIDIA's driver "
            f"{_driver_version()}: update the driver, install a torch for an earlier CUDA, or give --cpu"
        )
    needed = local_processes()
    if 0 < gpus < needed:
        fix = f"pass --num_processes {gpus} to accelerate launch"
        if "SLURM_STEP_NUM_TASKS" in os.environ and not LAUNCHER:
            fix = f"give srun --gpus-per-node {needed} and not --gpus-per-task"
        raise UserError(
            f"{needed} processes need {needed} GPUs, and this machine has {gpus}: {fix}, or --cpu to the script"
        )
    if gpus == 0 and processes > 1:
        # Without cpu=True Accelerate would start unconnected copies, each believing that it is alone.
        say(f"note: no CUDA GPU found, so this runs as {processes} connected CPU processes")
        return True
    return not torch.accelerator.is_available()


def _driver_version() -> str:
    version = ""
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        version = subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]
    return version or "(nvidia-smi shows its version)"


def _precision(options: LaunchOptions, cpu: bool) -> str:
    """The one that is wanted, or fp32 where the hardware cannot give that."""
    precision = _wanted_precision(options, cpu)
    if precision == "fp16" and cpu:
        say("note: Accelerate has no fp16 on a CPU, so this runs in fp32")
        return "no"
    if precision == "fp16" and torch.backends.mps.is_available() and torch.__version__ < "2.14":
        say("note: before torch 2.14, fused optimisers on MPS ignore fp16's loss scale, so this runs in fp32")
        return "no"
    if precision == "bf16" and options.mixed_precision is None and not has_native_bf16(cpu):
        say("note: the config or the run asks for bf16, which this hardware would only emulate, so this runs in fp32")
        return "no"
    return precision


def _wanted_precision(options: LaunchOptions, cpu: bool) -> str:
    """The flag's, or else the one that the run began with, the launch config's, or the best for the GPU."""
    if options.mixed_precision:
        return options.mixed_precision

    configured = os.environ.get("ACCELERATE_MIXED_PRECISION")
    stored = options._origin.stored
    if "history" in stored:
        first = stored["history"][0]["precision"]
        precision = first.replace("fp32", "no")
        if configured not in (None, precision):
            say(f"note: the run keeps the {first} that it began with, whatever the launch config says")
        return precision

    if configured:
        return configured
    if not cpu and torch.cuda.is_available() and has_native_bf16(cpu):
        say("note: this GPU has bf16, so it is used; --mixed-precision no runs in fp32")
        return "bf16"
    return "no"


def has_native_bf16(cpu: bool) -> bool:
    if cpu:
        return torch.cpu._is_avx512_bf16_supported()
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
