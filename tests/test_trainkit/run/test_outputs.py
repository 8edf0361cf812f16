"""One job at a time writes to a folder, and none replaces another's results."""

import json
import signal

import pytest
from launching import Job, contents, launch, refusal, results

import trainkit as tk

PAUSE_ONCE_CLAIMED = """
import fcntl
lock = fcntl.lockf
def pausing(*args):
    lock(*args)
    print("claimed", flush=True)
    signal.pause()
fcntl.lockf = pausing
"""


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A folder that a scorer has claimed, and not yet written to."""
    folder = tmp_path_factory.mktemp("busy")
    job = Job("score_samples.py", "--smoke", "--output-dir", folder, prelude=PAUSE_ONCE_CLAIMED).wait_for("claimed")
    yield folder
    job.send(signal.SIGKILL)
    job.wait()


@pytest.mark.parametrize(
    "command",
    [
        "score_samples.py --smoke --reference-images 50",
        "template.py --smoke",
        "sample_var.py --smoke",
        "render_triplane.py --smoke",
        "smoke_triplane.py --smoke",
        "../trainkit/data/__main__.py digits",
    ],
)
def test_a_second_job_is_refused_while_the_first_is_at_work(busy, command):
    assert "another launch is writing" in refusal(*command.split(), "--output-dir", busy)
    assert [path.name for path in contents(busy)] == [".run.lock"]


def test_a_comparison_takes_the_same_lock(busy, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"fd": 1.0, "settings": {"script": "x"}}))
    job = Job("compare_runs.py", tmp_path, "--output-dir", busy).wait()
    assert job.codes == [1] and "another launch is writing" in job.output


def test_a_scorer_stays_out_of_a_trainers_folder_and_what_one_left_there_is_set_aside(tmp_path):
    launch("template.py", "--smoke", "--max-steps", 2, "--stop-after", 1, "--output-dir", tmp_path)
    assert "already holds run.json" in refusal("score_samples.py", "--smoke", "--output-dir", tmp_path)
    (tmp_path / "results.json").write_text('{"fd": 1.0}')
    launch("template.py", "--output-dir", tmp_path)
    assert (results(tmp_path)["steps"], results(tmp_path / "earlier" / "1")) == (2, {"fd": 1.0})


def test_a_name_belongs_to_the_command_that_claimed_it_last(tmp_path):
    for command in ("killed before it wrote", "second"):
        tk.claim_folder(tmp_path, ["grid.png"], command)
    (tmp_path / "grid.png").touch()
    with pytest.raises(tk.UserError, match=r"already holds grid\.png from another command"):
        tk.claim_folder(tmp_path, ["grid.png"], "killed before it wrote")
