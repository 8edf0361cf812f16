"""The code of earlier releases, from the repository's history."""

import compileall
import io
import subprocess
import tarfile

import pytest
from launching import ROOT

RELEASES = ("20dfd14", "d69fd4e")


def compile_once(tree):
    """Under PYTHONDONTWRITEBYTECODE, which many images set, every launched process would compile these anew."""
    for package in ("trainkit", "models"):
        compileall.compile_dir(tree / package, quiet=1)


def unpack_release(commit, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.fail(f"this copy of the repository does not have the release {commit}: run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    compile_once(folder)
    return folder


def using(release):
    """A prelude after which `trainkit` and `models` are those of a release."""
    return f"""
import sys
for name in [name for name in sys.modules if name.partition(".")[0] in ("trainkit", "models")]:
    del sys.modules[name]
sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != "AliasImporter"]
sys.path.insert(0, {str(release)!r})
import trainkit
assert trainkit.__file__.startswith({str(release)!r})
"""
