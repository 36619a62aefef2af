"""The profile command."""

import json
import pickle
import re

import pytest

from fused_head.profile.__main__ import main as profile


def test_the_profile_splits_the_peak(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "hidden_size": 128, "vocab_size": 8192}')
    profile([str(tmp_path), "--tokens", "2048", "--dtype", "float32", "--loss-type", "dr_grpo"])
    out, progress = capsys.readouterr()
    ours, full = ([float(each.replace(",", "")) for each in line.split()[-3:]] for line in out.splitlines()[-2:])
    assert ours[1] == full[1] == (2048 + 8192) * 128 * 4 / 2**20 and "round 1" in progress
    assert "Schedule: EARLY_HIDDEN_GRAD (form dX" in out and "because the tokens fit in one chunk" in out
    assert ours[2] <= float(re.search(r"workspace of at most ([\d.]+) MiB", out)[1])
    assert ours[0] == pytest.approx(ours[1] + ours[2], abs=0.11) and ours[0] < full[0]


def test_the_profile_takes_grad_samples(capsys):
    profile(["--hidden-size", "8", "--vocab-size", "50", "--tokens", "16", "--grad-samples", "8"])
    assert "Schedule: SAMPLED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hidden-size 4096 --vocab-size 1000 --tokens 99999999999", "does not fit the device"),
        ("--hidden-size 8", "both --hidden-size and --vocab-size"),
        ("--hidden-size 8 --vocab-size 0", "no whole number above 0"),
        ("--hidden-size 8 --vocab-size 9 --loss-type ppo", "choose one of"),
        ("--hidden-size 512 --vocab-size 90000 --max-workspace 1", "the least that works"),
        ("--hidden-size 8 --vocab-size 9 --grad-samples 3", "at least 4"),
        ("./no/such/folder", "no/such/folder"),
    ],
)
def test_the_profile_reports_bad_input_without_a_traceback(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        profile(arguments.split())
    assert stopped.value.code and message in capsys.readouterr().err


@pytest.mark.parametrize("value", [-5, 0, 2.5, "many", True, None])
@pytest.mark.parametrize("name", ["vocab_size", "hidden_size"])
def test_the_profile_refuses_a_config_with_a_bad_size(name, value, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma2", name: value}))
    with pytest.raises(SystemExit) as stopped:
        profile([str(tmp_path)])
    cause = capsys.readouterr().err.partition(f"the config of {tmp_path}")[2]
    assert stopped.value.code and name in cause.replace(" ", "_") and "Pass --hidden-size and --vocab-size" in cause


@pytest.mark.gpu
def test_the_profile_saves_a_timeline(tmp_path):
    profile(["--hidden-size", "64", "--vocab-size", "5000", "--timeline", str(tmp_path / "timeline")])
    assert any(pickle.loads((tmp_path / "timeline").read_bytes())["device_traces"])
