"""What `make gpu-check` runs: all that a CPU cannot show, the most valuable first. It needs no network.

    python tests/gpu_check.py [WORD ...]    # only the checks whose names hold one of the words

It stops starting checks in time to end within ten minutes, and writes a report to paste into a bug.
"""

import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from smoke import SCRIPTS, TASKS, fresh_folder, smoke_flags

TOTAL_SECONDS = 570
LAUNCH_SECONDS = 180
AT_ONCE = 8  # checks on one GPU: the smoke presets are tiny, and most of their time is spent on the CPU
TESTS = Path(__file__).parent
SIMCLR = TESTS.parent / "examples" / "simclr.py"
RESUMED = "resuming from step 3"


class Launch(NamedTuple):
    words: list  # for Python
    expect: str = ""  # in its output


class Check(NamedTuple):
    name: str
    launches: list  # in turn
    env: tuple = ()
    alone: bool = False  # it is timed, or takes every GPU


def stop_and_resume(words):
    return [Launch([*words, "--stop-after", 3]), Launch(words, RESUMED)]


def task_check(root, name, jobs, *flags, launcher=(), **env):
    """A task's scripts in turn, each using what an earlier one trained."""
    launches = []
    for job in jobs:
        words = [*launcher, SCRIPTS / f"{job.script}.py", *smoke_flags(job, root / name)]
        words += [] if job.script in ("pose_photos", "render_meshes") else flags  # which run on the CPU alone
        launches += stop_and_resume(words) if job.trains else [Launch(words)]
    return Check(name, launches, tuple(env.items()), alone=bool(launcher))


def small_gpu_recipe(root):
    """A few steps at its full size, on digits as large as CIFAR's images and with no download."""
    flags = ["--recipe", "small-gpu", "--data", "digits", "--max-steps", 6, "--mixed-precision", "bf16"]
    tokenizer = [SCRIPTS / "train_vqvae.py", *flags, "--projected", "untrained", "--output-dir", root / "vqvae"]
    transformer = [SCRIPTS / "train_var.py", *flags, "--vae", root / "vqvae", "--output-dir", root / "var"]
    return Check(root.name, [Launch(tokenizer), Launch(transformer)])


def all_checks(root, gpus):
    cifar, imagegpt, var, meta, triplane, finetune, objects, _ = TASKS
    tasks = dict(cifar=cifar, imagegpt=imagegpt, var=var, meta=meta, triplane=triplane)
    bf16, fp16 = ("--mixed-precision", "bf16"), ("--mixed-precision", "fp16")
    compiled = dict(ACCELERATE_DYNAMO_BACKEND="inductor")
    graphs = compiled | dict(ACCELERATE_DYNAMO_MODE="reduce-overhead")
    var_alone = [var[1]._replace(needs=())]
    template = [SCRIPTS / "template.py", "--smoke", "--output-dir"]
    precision = "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False) else "fp32"
    full_size = [SCRIPTS / "train_triplane.py", "--recipe", "gpu", "--encoder", "", "--max-steps", 3]
    vectors = ["-m", "pytest", "-q", *TESTS.rglob("test_*_reference.py"), *TESTS.rglob("test_codec.py")]

    checks = [task_check(root, f"{name}-bf16", jobs, *bf16) for name, jobs in tasks.items()]
    checks.append(Check("vectors-and-codec", [Launch(vectors)], (("TEST_DEVICE", "cuda" if gpus else "cpu"),)))
    checks += [task_check(root, f"{name}-fp16", jobs, *fp16) for name, jobs in tasks.items()]
    checks += [
        task_check(root, "finetune", finetune[:1], *bf16, "--mixup", 0.2, "--ema", 0.9, "--rand-augment", 9),
        task_check(root, "photo-to-planes", objects, *bf16),
        Check("photo-to-planes-gpu", [Launch([*full_size, "--output-dir", root / "photo-to-planes-gpu"])]),
        small_gpu_recipe(root / "var-small-gpu"),
        task_check(root, "streamed", cifar[:1], *bf16, "--max-device-gib", 0, "--workers", 2),
        task_check(root, "accumulation", var_alone, *fp16, "--grad-accum", 2, "--activation-checkpointing"),
        task_check(root, "cuda-graphs", var_alone, *bf16, "--tfast", 1),
        task_check(root, "cuda-graphs-accumulation", cifar[:1], *bf16, "--grad-accum", 2, **graphs),
        task_check(root, "cuda-graphs-vqvae", var[:1], *bf16, **graphs),
        task_check(root, "cuda-graphs-sharp", var[:1], *bf16, "--recipe", "sharp", "--max-steps", 8, **graphs),
        task_check(root, "cuda-graphs-small", var[:1], *bf16, "--recipe", "small", "--max-steps", 8, **graphs),
        Check("cuda-graphs-simclr", [Launch([SIMCLR, "--smoke", "--output-dir", root / "simclr"])], (*graphs.items(),)),
        Check("default-precision", [Launch([*template, root / "plain"], f"precision {precision}")]),
        Check("cpu-beside-a-gpu", stop_and_resume([*template, root / "cpu", "--cpu"])),
        task_check(root, "compiled-imagegpt", imagegpt[:1], *bf16, **compiled),
    ]
    if gpus > 1:
        processes = 2 ** min(3, gpus.bit_length() - 1)
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", processes]
        checks.append(task_check(root, "nccl", triplane, launcher=launcher))
        checks.append(task_check(root, "nccl-hook", cifar[:1], *fp16, "--quantization-bits", 4, launcher=launcher))
        checks.append(task_check(root, "nccl-powersgd", cifar[:1], *bf16, "--powersgd-rank", 4, launcher=launcher))
        checks.append(task_check(root, "nccl-sync-batch-norm", meta[:1], *bf16, "--grad-accum", 2, launcher=launcher))
        sharded = dict(launcher=launcher, ACCELERATE_USE_FSDP="true")
        checks.append(task_check(root, "nccl-sharded", [*var_alone, imagegpt[0]], *bf16, "--grad-accum", 2, **sharded))
    return checks + [
        Check(f"bench-{name}", [Launch(["-m", "benchmarks", name])], alone=True) for name in [*tasks, "photos"]
    ]


def attempt(launch, log, env, seconds):
    """ok, FAILED or TIMEOUT. A launch that runs out of time is killed with all that it started."""
    with log.open("a") as file:
        start = file.tell()
        words = [sys.executable, *map(str, launch.words)]
        process = psutil.Popen(words, env=os.environ | {"HF_HUB_OFFLINE": "1"} | dict(env), stdout=file, stderr=file)
        try:
            code = process.wait(seconds)
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            return "TIMEOUT"
    return "ok" if code == 0 and launch.expect.encode() in log.read_bytes()[start:] else "FAILED"


def run_check(check, root, deadline, launch_seconds):
    """Its outcome, and its lines of the report."""
    log, start, outcome = root / f"{check.name}.log", time.monotonic(), "ok"
    for launch in check.launches:
        left = deadline - time.monotonic()
        outcome = attempt(launch, log, check.env, min(left, launch_seconds)) if left > 0 else "skipped"
        if outcome == "TIMEOUT" and left < launch_seconds:
            outcome = "skipped"  # the whole check's time ran out, which is no fault of this launch
        if outcome != "ok":
            break
    lines = [f"{outcome:<8}{time.monotonic() - start:>4.0f} s  {check.name}"]
    if outcome in ("FAILED", "TIMEOUT"):
        lines.append(f"    $ python {' '.join(map(str, launch.words))}")
    if outcome in ("FAILED", "TIMEOUT") or (check.name.startswith("bench") and log.exists()):
        lines += [f"    {line}" for line in log.read_text(errors="replace").splitlines()[-15:]]
    return outcome, lines


def run_checks(checks, root, total_seconds=TOTAL_SECONDS, launch_seconds=LAUNCH_SECONDS):
    """Print and save each check's lines as it ends. Returns the outcomes by name."""
    deadline, outcomes = time.monotonic() + total_seconds, {}

    def report(*lines):
        print(*lines, sep="\n", flush=True)
        with (root / "report.txt").open("a") as file:
            print(*lines, sep="\n", file=file)

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "accelerate", "transformers"))
    report(f"{platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}", libraries, gpus)
    for alone, workers in [(False, min(AT_ONCE, os.cpu_count())), (True, 1)]:
        with ThreadPoolExecutor(workers) as pool:
            chosen = [check for check in checks if check.alone == alone]
            futures = {pool.submit(run_check, check, root, deadline, launch_seconds): check for check in chosen}
            for future in as_completed(futures):
                outcomes[futures[future].name], lines = future.result()
                report(*lines)
    if skipped := [name for name, outcome in outcomes.items() if outcome == "skipped"]:
        report(f'Time ran out. For the rest: make gpu-check ONLY="{" ".join(skipped)}"')
    if len(gpus) == 1:
        report("With one GPU, NCCL, sharding and the compression hook were not run.")
    return outcomes


def choose(checks, words):
    for word in words:
        if not any(word in check.name for check in checks):
            sys.exit(f"error: no check has {word} in its name: {', '.join(check.name for check in checks)}")
    return [check for check in checks if not words or any(word in check.name for word in words)]


def main():
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no CUDA GPU, so nothing was checked. `make smoke` and `make test` need none")
    root = fresh_folder("gpu-check")
    outcomes = run_checks(choose(all_checks(root, torch.cuda.device_count()), sys.argv[1:]), root)
    print(f"The report is {root / 'report.txt'}")
    sys.exit(bool({"FAILED", "TIMEOUT"} & set(outcomes.values())))


if __name__ == "__main__":
    main()
