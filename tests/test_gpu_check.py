"""The machinery of `make gpu-check`, on the CPU."""

import pytest
from gpu_check import Check, Launch, all_checks, choose, run_checks


def python(name, code, expect="", **settings):
    return Check(name, [Launch(["-c", code], expect)], **settings)


@pytest.mark.long
def test_each_outcome_is_reported_and_a_real_check_stops_and_resumes(tmp_path):
    (streamed,) = choose(all_checks(tmp_path, gpus=2), ["streamed"])
    assert run_checks([streamed], tmp_path) == {"streamed": "ok"}
    checks = [
        python("broken", "raise ValueError('the cause')"),
        python("silent", "pass", expect="resuming"),
        python("hung", "import time; time.sleep(600)"),
    ]
    assert run_checks(checks, tmp_path, launch_seconds=5) == {"broken": "FAILED", "silent": "FAILED", "hung": "TIMEOUT"}
    assert run_checks([python("late", "pass", alone=True)], tmp_path, total_seconds=0) == {"late": "skipped"}
    report = (tmp_path / "report.txt").read_text()
    assert "accelerate 1." in report and "    ValueError: the cause" in report and 'ONLY="late"' in report


def test_an_unknown_word_lists_the_checks(tmp_path):
    with pytest.raises(SystemExit, match=r"cifar-bf16.*cuda-graphs"):
        choose(all_checks(tmp_path, gpus=1), ["nothing"])
