"""Time to accuracy of ResNet-18 on two CPU processes joined by a throttled link. Needs Linux, root and iproute2.

    sudo .venv/bin/python -m benchmarks.slow_link --data fashion-mnist

Each method trains on the unthrottled link, for its accuracy, and then the same steps are timed on the throttled one.
It makes two network namespaces joined by a virtual cable, and removes them when it ends.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import trainkit as tk
from models.resnet import ResNet, ResNetConfig
from trainkit.compression.hook import Compression, quantised_allreduce
from trainkit.compression.powersgd import low_rank_allreduce
from trainkit.run.batches import global_batch

METHODS = ["exact", "fp16", "PowerSGD 4", "PowerSGD 16", "4 bits", "2 bits", "1 bit"]


def with_hook(method: str, model: ResNet, bucket_cap_mb: float | None) -> DistributedDataParallel:
    net = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_cap_mb)
    names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if method == "fp16":
        net.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method.startswith("PowerSGD"):
        net.register_comm_hook(Compression(names, 32, rank=int(method.split()[1])), low_rank_allreduce)
    elif method != "exact":
        bits = int(method[0])
        net.register_comm_hook(Compression(names, bits, feedback=bits <= 3), quantised_allreduce)
    return net


def training(method: str, seed: int, data: tk.ImageData, options: argparse.Namespace) -> Iterator[ResNet]:
    """Yields the model after each step of train_cifar.py's SGD, with a linear schedule and no augmentation."""
    torch.manual_seed(seed)
    model = ResNet(ResNetConfig(data.classes, width=options.width))
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    net = with_hook(method, model, options.ddp_bucket_cap_mb)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-4, fused=True)
    for step in count(1):
        optimizer.param_groups[0]["lr"] = options.lr * max(0, 1 - (step - 1) / options.steps)
        indices, noise = global_batch(seed, step, len(data.train), options.batch_size)
        batch = data.train.take(indices.chunk(2)[dist.get_rank()], noise.chunk(2)[dist.get_rank()])
        F.cross_entropy(net(batch.images), batch.labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield model


@torch.no_grad()
def accuracy_of(model: ResNet, images: tk.ImageSet) -> float:
    for buffer in model.eval().buffers():
        dist.broadcast(buffer, 0)
    correct = torch.zeros(())
    for indices in torch.arange(len(images))[dist.get_rank() :: 2].split(250):
        batch = images.take(indices, torch.full((len(indices), len(tk.Noise)), 0.5))
        correct += (model(batch.images).argmax(1) == batch.labels).sum()
    dist.all_reduce(correct)
    return 100 * correct.item() / len(images)


def time_steps(runs: dict[str, Iterator[Any]], speed: str, rounds: int) -> dict[str, list[float]]:
    """Each method's median seconds and bytes sent in a step. The methods take turns."""
    device = os.environ["GLOO_SOCKET_IFNAME"]
    counter = Path(f"/sys/class/net/{device}/statistics/tx_bytes")
    limit = ["pfifo"] if speed == "none" else ["tbf", "rate", speed, "burst", "64kb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "replace", "dev", device, "root", *limit], check=True)
    samples: dict[str, list[tuple[float, int]]] = {method: [] for method in runs}
    for _ in range(rounds):
        for method, run in runs.items():
            dist.barrier()
            start, sent = time.perf_counter(), int(counter.read_text())
            next(run)
            dist.barrier()
            samples[method].append((time.perf_counter() - start, int(counter.read_text()) - sent))
    return {method: list(map(median, zip(*rows, strict=True))) for method, rows in samples.items()}


def work(options: argparse.Namespace) -> None:
    data = tk.load_data(Accelerator(cpu=True), tk.DataRequest(options.data), 32, labelled=True)
    rows: dict[str, dict[str, Any]] = {}
    for method in options.methods:
        accuracies = []
        for seed in range(options.seeds):
            *_, model = islice(training(method, seed, data, options), options.steps)
            accuracies.append(accuracy_of(model, data.val))
        tk.say(f"{method}: {', '.join(f'{each:.2f}' for each in accuracies)}")
        rows[method] = {"method": method, "accuracy": f"{mean(accuracies):.2f} ± {stdev(accuracies):.2f}"}

    runs = {method: training(method, 0, data, options) for method in options.methods}
    time_steps(runs, "none", rounds=3)  # DDP regroups its buckets
    for speed in options.rates:
        medians = time_steps(runs, speed, options.rounds)
        first = medians[options.methods[0]][0]
        for method, (seconds, size) in medians.items():
            rows[method] |= {
                "sent": f"{size / 1e6:.2f} MB",
                speed: f"{options.steps * seconds:.0f} s ({first / seconds:.1f}x)",
            }
    tk.say_table(list(rows.values()))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", nargs="+", default=["100mbit", "1gbit", "none"], help="as tc spells them, or none")
    parser.add_argument("--data", default="fashion-mnist", help="a dataset that is on this machine already")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="the first is the baseline")
    parser.add_argument("--width", type=int, default=32, help="channels of the first stage; ResNet-18 has 64")
    parser.add_argument(
        "--ddp-bucket-cap-mb", type=float, help="for every method; by default 2 if quantised, and else 25"
    )
    parser.add_argument("--batch-size", type=int, default=64, help="over both processes")
    parser.add_argument("--lr", type=float, default=0.03, help="the first learning rate")
    parser.add_argument("--steps", type=int, default=300, help="in a run")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each method; at least 2")
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each method")
    options = parser.parse_args()
    if "RANK" in os.environ:
        return work(options)

    hosts = [f"link{os.getpid()}-{rank}" for rank in range(2)]
    commands = [f"netns add {host}" for host in hosts]
    commands.append(f"link add cable netns {hosts[0]} type veth peer name cable netns {hosts[1]}")
    for rank, host in enumerate(hosts):
        setup = (f"addr add 10.77.0.{rank + 1}/24 dev cable", "link set lo up", "link set cable up")
        commands += [f"-n {host} {line}" for line in setup]
    env = {**os.environ, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    env |= {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    workers = []
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        for rank, host in enumerate(hosts):
            argv = ["ip", "netns", "exec", host, sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:]]
            workers.append(subprocess.Popen(argv, env={**env, "RANK": str(rank), "LOCAL_RANK": "0"}))
        sys.exit(any(worker.wait() for worker in workers))
    finally:
        for worker in workers:
            worker.kill()
        for host in hosts:
            subprocess.run(["ip", "netns", "del", host])


if __name__ == "__main__":
    main()
