import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Set before torch is imported, here or in any process that a test starts.
CACHE = tempfile.TemporaryDirectory()
os.environ.update(
    OMP_NUM_THREADS="1",  # sums depend on the thread count
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    HF_HUB_OFFLINE="1",
    HF_HOME=f"{CACHE.name}/huggingface",
    XDG_CACHE_HOME=CACHE.name,
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    # The fork server finds preloaded.py by this. As tests.preloaded, it is hidden by a package of torch-fidelity's.
    PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])),
)
if "TEST_DEVICE" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if sys.platform == "darwin":
    os.environ["ACCELERATE_USE_CPU"] = "1"
pytest.register_assert_rewrite("launching")


def pytest_addoption(parser):
    parser.addoption("--no-launches", action="store_true", help="skip each test when it would launch a script")


@pytest.fixture(scope="session", autouse=True)
def launches(request):
    def skip(*_, **__):
        pytest.skip("it launches a script")

    def popen(self, words, *more, **settings):
        if Path(str(words[0])).name.startswith(("python", "accelerate", "torchrun", "mpirun")):
            skip()
        start(self, words, *more, **settings)

    start = subprocess.Popen.__init__
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--no-launches"):
            patch.setattr("trainkit.check.jobs.Job.__init__", skip)
            patch.setattr(subprocess.Popen, "__init__", popen)
        yield


@pytest.fixture(scope="session", autouse=True)
def bytecode(request):
    """Under PYTHONDONTWRITEBYTECODE, which many images set, every launched process would compile these anew."""
    for package in ("trainkit", "models"):
        compileall.compile_dir(request.config.rootpath / package, quiet=1)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


@pytest.fixture(scope="session")
def digit_folders(tmp_path_factory):
    """The first 300 digits as PNGs in class folders."""
    from PIL import Image
    from sklearn.datasets import load_digits

    root, digits = tmp_path_factory.mktemp("digits"), load_digits()
    for index in range(300):
        (root / str(digits.target[index])).mkdir(exist_ok=True)
        image = Image.fromarray((digits.images[index] * 255 / 16).round().astype("uint8"))
        image.save(root / str(digits.target[index]) / f"{index}.png")
    return root


@pytest.fixture
def stored(tmp_path):
    """Unpacks what a release stored, and gives its folder."""
    from stored_runs import unpack

    return lambda commit, *names: unpack(commit, names, tmp_path / "stored")
