"""What `make smoke` runs: every script with --smoke, each using what an earlier one trained, then a table."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"
# Each script, the flag by which it takes an earlier one's folder, and the figure to show.
JOBS = [
    ("train_cifar", {}, "accuracy"),
    ("pretrain_imagegpt", {}, "loss"),
    ("sample_imagegpt", {"--model": "pretrain_imagegpt"}, "examples"),
    ("probe_imagegpt", {"--model": "pretrain_imagegpt"}, "accuracy"),
    ("train_vqvae", {}, "psnr"),
    ("train_var", {"--vae": "train_vqvae"}, "vL_mean"),
    ("sample_var", {"--model": "train_var"}, "examples"),
    ("train_meta", {}, "acc/test"),
    ("meta_train_score", {"--output-dir": "train_meta"}, "acc/train"),
    ("smoke_triplane", {}, "checks"),
]


def main():
    Path("runs").mkdir(exist_ok=True)
    root = Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime("smoke-%Y%m%d-%H%M%S-"), dir="runs")).name)
    rows = []
    for script, needs, figure in JOBS:
        folders = {flag: root / name for flag, name in ({"--output-dir": script} | needs).items()}
        flags = ["--smoke", *(str(word) for pair in folders.items() for word in pair)]
        print(f"\n$ python scripts/{script}.py {' '.join(flags)}", flush=True)
        start = time.monotonic()
        if subprocess.run([sys.executable, SCRIPTS / f"{script}.py", *flags]).returncode:
            sys.exit(f"{script}.py failed")
        folder = folders["--output-dir"]
        name = "meta_train_scores.json" if script == "meta_train_score" else "results.json"
        value = json.loads((folder / name).read_text())[figure]
        shown = f"{sum(value.values())} of {len(value)}" if figure == "checks" else f"{value:.4g}"
        pictures = next(folder.glob("*.png"), folder / "pictures")
        rows.append(f"{script:<19}{f'{figure} {shown}':<19}{time.monotonic() - start:>4.0f} s  {pictures}")
    print(f"\n{'script':<19}{'result':<19}{'time':>6}  pictures", *rows, sep="\n")


if __name__ == "__main__":
    main()
