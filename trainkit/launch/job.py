"""Turn the options and the launcher's environment into one connected job."""

import atexit
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch._functorch.config
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.errors import UserError, exit_on_error, say, say_once
from trainkit.launch.environment import LAUNCHER, adopt_fsdp_config, local_processes, shard_count
from trainkit.launch.options import LaunchOptions, TrainOptions, compression_flag, flag
from trainkit.launch.timeouts import SET_UP_MINUTES, limit_waits, patiently

WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
MEMORY_OPTIONS = ("val_batch_size", "chunk", "max_device_gib")


def accelerator_settings(
    options: LaunchOptions, *handlers: Any, training: bool = True, sharding: bool = False
) -> dict[str, Any]:
    """Keyword arguments for `Accelerator`, after checking that the launch fits the machine and the batch.

    `handlers` are further `kwargs_handlers`, whose settings win over ours. Without `training`, the training batch need
    not suit the processes. `sharding` says that the script calls `shard`, and so takes an FSDP config.
    """
    # Huge pages spare a CPU step most of its page faults. Torch reads this once, when it makes its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    for plugin in ("DEEPSPEED", "MEGATRON_LM"):
        if parse_flag_from_env(f"ACCELERATE_USE_{plugin}"):
            raise UserError(f"these scripts use DDP or FSDP, not {plugin}: launch with a file from accelerate_configs/")
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and not sharding:
        raise UserError(
            "this script uses DDP, not FSDP: launch it with a config such as accelerate_configs/4gpu.yaml, or call "
            "tk.shard in it as template.py does"
        )
    adopt_fsdp_config(processes)
    if processes == 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):  # a scheduler's, which would make torch look for a group
            os.environ.pop(name, None)
    # With no GPU and no config, `accelerate launch` ignores its --num_processes.
    asked_for = re.search(r"--num[-_]processes[ =](\d+)", " ".join(LAUNCHER.words)) if LAUNCHER else None
    if processes == 1 and asked_for and int(asked_for[1]) > 1:
        say(
            f"warning: accelerate launch was asked for {asked_for[1]} processes, and started one: give it "
            "--multi_gpu too, which starts connected processes on a CPU as well"
        )
    if processes > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError("the processes cannot find each other: set MASTER_ADDR to the first machine's address")

    sys.excepthook = partial(exit_on_error, memory_advice=_memory_advice(options, processes, training, sharding))
    cpu = _runs_on_cpu(options, processes)
    backend = options.dist_backend if isinstance(options, TrainOptions) and options.dist_backend != "cgx" else None
    if cpu and backend == "nccl":
        say("note: nccl needs GPUs, so CPU processes use gloo")
    group = InitProcessGroupKwargs(timeout=timedelta(minutes=options.timeout_minutes))  # for connecting
    group.backend = backend if processes > 1 and not cpu else None  # its constructor turns None into nccl
    ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    if isinstance(options, TrainOptions) and options.quantization_bits != 32:
        ddp.bucket_cap_mb = 2  # so that the slow link is busy while the backward pass still runs
    if isinstance(options, TrainOptions) and options.ddp_bucket_cap_mb:
        ddp.bucket_cap_mb = options.ddp_bucket_cap_mb
    settings: dict[str, Any] = {
        "cpu": cpu,
        "mixed_precision": _precision(options, cpu),
        "kwargs_handlers": _merged([group, ddp, *handlers]),
    }
    if AcceleratorState._shared_state and AcceleratorState().mixed_precision != settings["mixed_precision"]:
        AcceleratorState._reset_state()  # of an earlier job in this process; its process group stays

    if training and isinstance(options, TrainOptions):
        shares = processes * options.grad_accum
        if options.batch_size % shares:
            raise UserError(
                f"--batch-size {options.batch_size} cannot be shared evenly by {processes} processes x --grad-accum "
                f"{options.grad_accum}: use a multiple of {shares}"
            )
        # The launcher always sets this variable, and Accelerate prefers it to the argument.
        asked = os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
        if asked not in ("1", str(options.grad_accum)):
            raise UserError(f"the launcher asks for {asked} accumulation steps: give the script --grad-accum {asked}")
        if shard_count() > 1 and (compressing := compression_flag(options)):
            raise UserError(f"{compressing} compresses DDP's gradients, and not FSDP's: drop it, or do not shard")
        if shard_count() > 1 and options.ddp_bucket_cap_mb:
            raise UserError("--ddp-bucket-cap-mb sizes DDP's buckets, and FSDP has none: drop it, or do not shard")
        settings["gradient_accumulation_steps"] = options.grad_accum
        if mode := os.environ.get("ACCELERATE_DYNAMO_MODE"):
            os.environ["ACCELERATE_DYNAMO_MODE"] = compile_mode(mode, options)
    return settings


def _merged(handlers: list[Any]) -> list[Any]:
    """Accelerate takes one of each kind. What a later one sets replaces the first one's."""
    merged: dict[type, Any] = {}
    for handler in handlers:
        default = type(handler)()
        changes = {name: value for name, value in vars(handler).items() if value != getattr(default, name)}
        vars(merged.setdefault(type(handler), handler)).update(changes)
    return list(merged.values())


def compile_mode(mode: str, options: TrainOptions) -> str:
    """`mode`, without CUDA graphs under accumulation: their next replay overwrites the gradients of the last."""
    if options.grad_accum == 1 or mode not in WITHOUT_CUDA_GRAPHS:
        return mode
    say_once(f"note: CUDA graphs cannot accumulate gradients, so {mode} compiles as {WITHOUT_CUDA_GRAPHS[mode]}")
    return WITHOUT_CUDA_GRAPHS[mode]


def allow_repeated_backward(accelerator: Accelerator) -> None:
    """Call it before `prepare`. A compiled backward pass would otherwise reuse the memory that the next one needs."""
    plugin = accelerator.state.dynamo_plugin
    plugin.mode = WITHOUT_CUDA_GRAPHS.get(plugin.mode, plugin.mode)
    torch._functorch.config.donated_buffer = False


def _memory_advice(options: LaunchOptions, processes: int, training: bool, sharding: bool) -> str:
    """Only options that a run may change, so that the command with any of them resumes it."""
    fixes = []
    if training and isinstance(options, TrainOptions):
        share = options.batch_size // processes
        cuts = [count for count in range(2 * options.grad_accum, share + 1) if share % count == 0]
        fixes += [f"--grad-accum {count}" for count in cuts[:1]]
    elif not isinstance(options, TrainOptions) and hasattr(options, "batch_size"):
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
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Accelerate's save would ask each GPU for its random state
        return True
    gpus = torch.cuda.device_count()  # from NVML, which also counts those that CUDA cannot use
    if gpus and not torch.cuda.is_available():
        raise UserError(
            f"torch is built for CUDA {torch.version.cuda}, and cannot use the GPUs under NVIDIA's driver "
            f"{_driver_version()}: update the driver, install a torch for an earlier CUDA, or give --cpu"
        )
    here = local_processes()
    if 0 < gpus < here:
        fix = f"pass --num_processes {gpus} to accelerate launch"
        if "SLURM_STEP_NUM_TASKS" in os.environ and not LAUNCHER:
            fix = f"give srun --gpus-per-node {here} and not --gpus-per-task"
        raise UserError(
            f"{here} processes need {here} GPUs, and this machine has {gpus}: {fix}, or --cpu to the script"
        )
    if gpus == 0 and processes > 1:
        # Without cpu=True Accelerate would start unconnected copies, each believing that it is alone.
        say(f"note: no CUDA GPU found, so this runs as {processes} connected CPU processes")
        return True
    return not torch.accelerator.is_available()


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""
    return answer.partition("\n")[0] or "(nvidia-smi shows its version)"


def _precision(options: LaunchOptions, cpu: bool) -> str:
    configured = os.environ.get("ACCELERATE_MIXED_PRECISION")
    precision = options.mixed_precision or options._precision.replace("fp32", "no") or configured or "no"
    if not (options.mixed_precision or options._precision or configured) and not cpu and torch.cuda.is_available():
        precision = "bf16" if has_native_bf16(cpu) else "no"
        if precision == "bf16":
            say("note: this GPU has bf16, so it is used; --mixed-precision no runs in fp32")
    elif not options.mixed_precision and configured not in (None, precision):
        say(f"note: the run keeps the {options._precision} that it began with, whatever the launch config says")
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


def has_native_bf16(cpu: bool) -> bool:
    if cpu:
        return torch.cpu._is_avx512_bf16_supported()
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)


def start_job(accelerator: Accelerator, options: LaunchOptions) -> None:
    """Refuse unconnected processes, seed the initial weights, and say what the job runs on."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    if accelerator.num_processes != launched:
        raise UserError(
            f"{launched} processes were launched but are not connected: build the Accelerator before any other "
            "Accelerate state, with Accelerator(**accelerator_settings(options))"
        )
    atexit.register(PartialState().destroy_process_group)
    limit_waits(SET_UP_MINUTES)
    if not LAUNCHER and len(set(gather_object([options._words]))) > 1:  # srun and mpirun can give each its own
        raise UserError("the processes of one job were given different flags: start independent runs as separate jobs")
    torch.manual_seed(options.seed)
    torch.backends.cudnn.benchmark = True
    if options.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.tf32
    device = torch.cuda.get_device_name() if accelerator.device.type == "cuda" else accelerator.device.type
    processes = f"{launched} processes over {accelerator.state.backend}" if launched > 1 else "1 process"
    say(f"device: {device}, {processes}, precision {real_precision(accelerator)}")


def end_job(accelerator: Accelerator) -> None:
    """Unlike `end_training`, this leaves the processes connected, for the next job that they may run."""
    for tracker in accelerator.trackers:
        tracker.finish()
    say_once.cache_clear()
    limit_waits(SET_UP_MINUTES)


def real_precision(accelerator: Accelerator) -> str:
    return accelerator.mixed_precision if accelerator.native_amp else "fp32"


Result = TypeVar("Result")


def on_main(accelerator: Accelerator, function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` on the main process alone, and give every process its result. The others wait for it."""
    with patiently():
        result = function(*args) if accelerator.is_main_process else None
        return broadcast_object_list([result])[0]


def find_ddp(prepared: nn.Module) -> DistributedDataParallel | None:
    """The DDP wrapper inside what `prepare` returned, compiled or not. One process has none."""
    return next((module for module in prepared.modules() if isinstance(module, DistributedDataParallel)), None)
