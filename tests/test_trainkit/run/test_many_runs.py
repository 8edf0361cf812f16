"""No state is left between the calls of a job, or between the jobs of a process."""

import shutil
from dataclasses import dataclass, field

import pytest
from launching import DIE, FAKE_TRACKERS, Job, after_step, assert_same_weights, edited, launch, results
from layouts import tree

import trainkit as tk

LOOP = """
    import signal, sys
    words = sys.argv[:]
    handler = signal.getsignal(signal.SIGINT)
    for seed in (1, 2, 3):
        precision = "bf16" if seed == 3 else "no"
        sys.argv = [*words, "--seed", str(seed), "--output-dir", f"seed-{seed}", "--mixed-precision", precision]
        try:
            main()
        except tk.RunFinished as finished:
            print("passed over", finished.folder)
        assert signal.getsignal(signal.SIGINT) is handler
"""


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_a_loop_over_seeds_trains_each_as_a_launch_of_its_own_would(tmp_path, processes):
    script = edited("template.py", tmp_path / "mine.py", ('"__main__":\n    main()\n', f'"__main__":{LOOP}'))
    flags = ["--smoke", "--max-steps", 2]
    launch(script, *flags, processes=processes, cwd=tmp_path)
    for seed in (2, 3):
        (tmp_path / f"seed-{seed}").rename(tmp_path / f"first-{seed}")
    assert "passed over seed-1" in launch(script, *flags, processes=processes, cwd=tmp_path)
    launch("template.py", *flags, "--seed", 2, "--output-dir", tmp_path / "alone", processes=processes)
    for name in ("first-2", "seed-2"):
        assert_same_weights(tmp_path / "alone", tmp_path / name)
    assert results(tmp_path / "seed-3", "run.json")["precision"] == "bf16"


def test_a_wrapped_loader_still_leaves_bad_images_out(digit_folders, tmp_path):
    shutil.copytree(digit_folders, tmp_path / "data" / "val")
    tree(tmp_path / "data" / "train", *(f"{number % 10}/{number}.png" for number in range(70)))
    (tmp_path / "data" / "val" / "0" / "0.png").write_text("cut")
    wrapped = ("(run, val_loader)", "(run, __import__('tqdm').tqdm(val_loader))")
    flags = ["--smoke", "--max-steps", 1, "--data", tmp_path / "data", "--max-device-gib", 0, "--workers", 0]
    launch(edited("template.py", tmp_path / "mine.py", wrapped), *flags, "--output-dir", tmp_path / "run")
    assert (results(tmp_path / "run")["examples"], results(tmp_path / "run")["bad_images"]) == (299, 1)


def test_a_tracker_that_cannot_forget_gets_each_step_once(tmp_path):
    spy = FAKE_TRACKERS + "mlflow.log_metrics = lambda values, step: print('logged', step, flush=True)\n"
    words = ["template.py", "--smoke", "--max-steps", 8, "--log-every", 1, "--save-every", 3, "--report-to", "mlflow"]
    output = ""
    for prelude in (after_step(6, DIE), after_step(2, DIE), ""):
        output += Job(*words, "--output-dir", tmp_path, prelude=spy + prelude).wait().output
    assert [int(line[7:]) for line in output.splitlines() if line.startswith("logged ")] == list(range(1, 9))


def test_a_preset_keeps_what_is_no_flag():
    @dataclass
    class Options(tk.TrainOptions):
        found: dict = field(init=False, default_factory=dict)

    options = tk.parse_options(Options, {}, argv=[])
    options.found["classes"] = 3
    assert tk.with_preset(options, {"seed": 1}).found == {"classes": 3}
