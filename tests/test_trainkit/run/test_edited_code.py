"""Edited code is another experiment, a run copies its code as it is, and a repeat has the run's code and data."""

import json
import shutil
import stat
import subprocess
import sys
from datetime import datetime

import pytest
from launching import (
    ROOT,
    Job,
    assert_same_weights,
    contents,
    edited,
    launch,
    printed_commands,
    refusal,
    results,
    weights,
)

from trainkit.store.fingerprints import source_fingerprint

SHORT = ["--data", "digits", "--image-size", 8, "--width", 4, "--max-steps", 2]
SECRET = "0123456789abcdef"


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def script(tmp_path):
    return edited("template.py", tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("text", "is_same"),
    [
        ('"""About it."""\ndef f( x ):  # a comment\n\n    """Twice."""\n    return (x *\n 0x2)\n', True),
        ("def f(x):\r\n\treturn x * 2\r\n", True),
        ("def f(x): return x * 2.0", False),
        ("def f(x): return 2 * x", False),
        ("def f(x=None): return x * 2", False),
    ],
)
def test_only_comments_and_formatting_leave_code_the_same(text, is_same):
    assert (source_fingerprint(text.encode()) == source_fingerprint(b"def f(x): return x * 2")) == is_same


def test_each_version_of_the_code_gets_its_own_run(script, tmp_path):
    launch(script, *SHORT, cwd=tmp_path)
    (first,) = tmp_path.glob("runs/*")
    replace_in(script, "# Training", "# The loop")
    assert "is finished" in launch(script, *SHORT, cwd=tmp_path)

    replace_in(script, "3e-3", "1e-2")
    launch(script, *SHORT, cwd=tmp_path)
    launch("template.py", *SHORT, "--lr", 1e-2, "--output-dir", tmp_path / "typed")
    assert_same_weights(tmp_path / "typed", first.with_name(f"{first.name}-2"))

    replace_in(script, "1e-2", "3e-3")
    assert f"{first.name} is finished" in launch(script, *SHORT, cwd=tmp_path)


def test_a_finished_run_of_other_code_is_an_error_unless_it_is_extended(script, tmp_path):
    words = [script, *SHORT, "--output-dir", tmp_path / "run"]
    launch(*words)
    before = contents(tmp_path / "run")
    replace_in(script, "nn.GELU", "nn.Tanh")
    assert "finished run of other code: mine.py has changed" in refusal(*words)
    assert contents(tmp_path / "run") == before
    launch(*words, "--max-steps", 3)
    history = results(tmp_path / "run", "run.json")["history"]
    assert [entry["from_step"] for entry in history] == [0, 2] and history[0]["code"] != history[1]["code"]


def test_an_unfinished_run_of_other_code_prints_two_commands_that_work(script, tmp_path):
    launch(script, *SHORT, "--stop-after", 1, cwd=tmp_path)
    (first,) = tmp_path.glob("runs/*")
    replace_in(script, "nn.GELU", "nn.Tanh")
    go_on, start_anew = printed_commands(refusal(script, *SHORT, cwd=tmp_path))
    assert "resuming from step 1" in launch(script, *go_on)
    assert "resuming" not in launch(script, *start_anew)
    runs = sorted(tmp_path.glob("runs/*"))
    assert [len(results(run, "run.json")["history"]) for run in runs] == [2, 1] and runs[0] == first


def test_a_run_that_failed_before_its_first_checkpoint_does_not_stop_the_corrected_code(script, tmp_path):
    replace_in(script, "loss = F.cross", "loss = 1 / 0 + F.cross")
    assert Job(script, *SHORT, cwd=tmp_path).wait().codes == [1]
    (failed,) = tmp_path.glob("runs/*")
    assert "ZeroDivisionError" in (failed / "log.txt").read_text()
    replace_in(script, "1 / 0 + ", "")
    launch(script, *SHORT, cwd=tmp_path)
    assert results(failed.with_name(f"{failed.name}-2"))["steps"] == 2


def test_a_tasks_code_is_part_of_the_run_and_its_copy_hides_nothing(tmp_path):
    flags = ["--smoke", "--max-steps", 1, "--output-dir"]
    launch("train_cifar.py", *flags, tmp_path / "run")
    copy = tmp_path / "run" / results(tmp_path / "run", "run.json")["script_copy"]
    name = "classification/evaluation.py"
    assert (copy.parent / "trainkit-tasks" / name).read_bytes() == (ROOT / "trainkit/tasks" / name).read_bytes()
    assert not (copy.parent / "trainkit").exists()

    edit = f"""
import pathlib, trainkit.run.code
trainkit.run.code._read_source.cache_clear()
read = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: read(path) + b"\\nEDIT = 1" * path.match({name!r})
"""
    assert f"trainkit/tasks/{name} has changed" in refusal("train_cifar.py", *flags, tmp_path / "run", prelude=edit)


def test_files_are_copied_with_their_permissions_unless_they_may_hold_secrets(tmp_path):
    files = {"labels.py": "NAMES = ['secret', 'internal']\n", "private.py": f"KEY = '{SECRET}'\n"}
    files |= {"local.py": f"KEY = '{SECRET}'\n", ".gitignore": "local.py\nruns/\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "labels.py").chmod(0o640)
    (tmp_path / "private.py").chmod(0o600)
    subprocess.run(["git", "init"], cwd=tmp_path, check=True, capture_output=True)
    script = edited("template.py", tmp_path / "mine.py", ("import math\n", "import math, labels, private, local\n"))
    launch(script, *SHORT, "--output-dir", run := tmp_path / "runs" / "first")

    copy = run / results(run, "run.json")["script_copy"]
    assert sorted(file.name for file in copy.parent.iterdir()) == ["labels.py", "mine.py"]
    assert copy.with_name("labels.py").read_text() == files["labels.py"]
    assert stat.S_IMODE(copy.with_name("labels.py").stat().st_mode) == 0o640
    assert not any(SECRET.encode() in content for content in contents(run).values())

    # A repeat copies the run's copy, which git ignores too, and needs the two that were left out to be as they were.
    repeat = [copy, "--config", run / "run.json", "--output-dir"]
    on_path = f"import sys; sys.path.append({str(tmp_path)!r})"
    launch(*repeat, again := tmp_path / "runs" / "again", prelude=on_path)
    assert_same_weights(run, again)
    assert sorted(file.name for file in again.glob("code/*/*.py")) == ["labels.py", "mine.py"]
    (tmp_path / "private.py").write_text("KEY = 'other'\n")
    assert "private.py has changed" in refusal(*repeat, tmp_path / "third", prelude=on_path)


def test_a_repeat_stops_at_a_live_module_that_has_changed_and_prints_a_new_run(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "losses.py").write_text("SMOOTHING = 0.0\n")
    imports = ("import math\n", f"import math, sys\nsys.path.insert(0, '{tmp_path}/lab')\nimport losses\n")
    loss = ("net(images), batch.labels)", "net(images), batch.labels, label_smoothing=losses.SMOOTHING)")
    script = edited("template.py", tmp_path / "mine.py", imports, loss)
    flags = [*SHORT, "--lr", 0.02, "--grad-accum", 2, "--report-to", "none", "--output-dir"]
    launch(script, *flags, run := tmp_path / "run")

    (tmp_path / "lab" / "losses.py").write_text("SMOOTHING = 0.55\n")
    (copy,) = run.glob("code/*/mine.py")
    message = refusal(copy, "--config", run / "run.json", "--output-dir", tmp_path / "again")
    assert f"{tmp_path}/lab/losses.py has changed" in message and not (tmp_path / "again").exists()
    launch(copy, *printed_commands(message)[0])
    launch(script, *flags, tmp_path / "typed")
    assert_same_weights(tmp_path / "typed", tmp_path / "again")
    assert not weights(run)["head.bias"].equal(weights(tmp_path / "again")["head.bias"])


def test_a_repeat_stops_at_other_data_unless_that_was_typed(digit_folders, tmp_path):
    data = shutil.copytree(digit_folders, tmp_path / "data")
    launch("template.py", *SHORT, "--data", data, "--output-dir", run := tmp_path / "run")
    (data / "0" / "0.png").rename(data / "1" / "0.png")
    repeat = ["template.py", "--config", run / "run.json", "--output-dir", tmp_path / "again"]
    assert f"the contents of --data {data} have changed" in refusal(*repeat)
    launch(*repeat, "--data", data)
    assert results(tmp_path / "again", "run.json")["repeat_of"]["run"] == str(run)


@pytest.mark.long
def test_a_repeat_records_another_version_of_the_package(stored):
    home = stored("cf1ab9e", "cifar")
    (run,) = (home / "runs").iterdir()
    # Not forked, as the fork server has imported today's models, and the run has its own.
    words = run / results(run, "run.json")["script_copy"], "--config", run / "run.json", "--output-dir", "again"
    subprocess.run([sys.executable, *words], cwd=home, check=True)
    assert results(home / "again", "run.json")["repeat_of"]["version"] == "0.3.0"
    assert results(home / "again")["loss"] == pytest.approx(results(home, "expected.json")["results"]["loss"], rel=1e-3)


def test_a_run_keeps_what_each_launch_printed_and_when_it_began(script, tmp_path):
    replace_in(script, "    # Data\n", "    print('mine')\n")
    began = datetime.now().astimezone().replace(microsecond=0)
    output = launch(script, *SHORT, "--stop-after", 1, "--output-dir", tmp_path / "run")
    output += launch(script, "--output-dir", tmp_path / "run")
    assert (tmp_path / "run" / "log.txt").read_text() == output and output.count("mine\n") == 2

    launches = json.loads((tmp_path / "run" / "run.json").read_text())["launches"]
    first, second = (datetime.fromisoformat(each["time"]) for each in launches)
    assert began <= first <= second <= datetime.now().astimezone()
    assert [each["from_step"] for each in launches] == [0, 1]


def test_moved_data_goes_to_the_run_of_its_name_or_the_user_chooses(digit_folders, tmp_path):
    words = ["template.py", *SHORT, "--data"]
    for name in ("a", "b"):
        shutil.copytree(digit_folders, tmp_path / "old" / name)
        launch(*words, f"old/{name}", "--stop-after", 1, cwd=tmp_path)
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "new" / "a").rename(tmp_path / "new" / "c")
    assert refusal(*words, "new/c", cwd=tmp_path).count(f"--output-dir {tmp_path}/runs/template-") == 2
    launch(*words, "new/b", cwd=tmp_path)
    assert [(run / "results.json").exists() for run in sorted(tmp_path.glob("runs/*"))] == [False, True]
    assert "is finished" in launch(*words, "./new/b/", cwd=tmp_path)
