"""The profile command."""

import json
import pickle
import re

import pytest

from bench import contenders, figures, results
from bench.rows import ROWS
from fused_head.losses.distillation import DIVERGENCES
from fused_head.profile.__main__ import main as profile
from fused_head.profile.peak import with_peak

SMALL = "--hidden-size 8 --vocab-size 50 --tokens 16"
PEAKS = {(row["table"], row["name"]): row.get("peak_gib") for row in results.load(figures.SAVED)["rows"]}


def test_the_profile_splits_the_peak(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "hidden_size": 128, "vocab_size": 8192}')
    profile([str(tmp_path), "--tokens", "2048", "--dtype", "float32", "--loss-type", "dr_grpo"])
    out, progress = capsys.readouterr()
    ours, full = ([float(each.replace(",", "")) for each in line.split()[-3:]] for line in out.splitlines()[-2:])
    assert ours[1] == full[1] == (2048 + 8192) * 128 * 4 / 2**20 and "round 1" in progress
    assert "Schedule: DENSE (form dX" in out and "because the tokens fit in one chunk" in out
    assert ours[2] <= float(re.search(r"workspace of at most ([\d.]+) MiB", out)[1])
    assert ours[0] == pytest.approx(ours[1] + ours[2], abs=0.11) and ours[0] < full[0]


def test_the_profile_takes_grad_samples(capsys):
    profile(["--hidden-size", "8", "--vocab-size", "50", "--tokens", "16", "--grad-samples", "8"])
    assert "Schedule: SPARSE" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "schedule"),
    [
        ("--option chunk_size=4 --option beta=0.1 --option rollout_correction=token_mask", "DENSE"),
        ("--option chunk_size=4 --option top_entropy_quantile=0.5 --option epsilon_high=inf", "RECOMPUTE"),
        ("--option chunk_size=4 --sequences 1 --loss-type gspo", "DENSE"),
        ("--option chunk_size=4 --sequences 1 --loss-type gspo --off-policy", "DENSE"),
        ("--option chunk_size=4 --sequences 1 --loss-type gspo --off-policy --option beta=0.1", "RECOMPUTE"),
        ("--teacher-hidden-size 16 --loss-type grpo --off-policy --option distillation=jsd", "DENSE"),
        ("--loss-type dro --option dro_beta=0.1 --option z_loss_coef=1e-4", "DENSE"),
        ("--loss-type score_centering --option grad_samples=8", "SPARSE"),
        ("--loss-type rltt", "DENSE"),
        ("--teacher-hidden-size 16 --option chunk_size=4", "DENSE"),
        ("--teacher-top-k 5 --loss-type jsd --option tail=renormalize", "DENSE"),
    ],
)
@pytest.mark.parametrize("estimate", ["", "--estimate"])
def test_the_profile_takes_any_option_and_a_teacher(arguments, schedule, estimate, capsys):
    profile(f"{SMALL} {arguments} {estimate}".split())
    assert f"Schedule: {schedule}" in capsys.readouterr().out


def test_a_teacher_s_config_is_read(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "hidden_size": 16, "vocab_size": 50}')
    profile([*SMALL.split(), "--teacher", str(tmp_path)])
    assert capsys.readouterr().out.startswith("forward_kl")
    with pytest.raises(SystemExit):
        profile(["--hidden-size", "8", "--vocab-size", "48", "--teacher", str(tmp_path)])
    assert "a vocabulary of 48, and the teacher of 50" in capsys.readouterr().err


def test_an_estimate_allocates_neither_the_head_nor_its_inputs():
    arguments = "--estimate --hidden-size 16384 --vocab-size 4000000 --tokens 100000 --teacher-hidden-size 32768"
    assert with_peak(lambda: profile(arguments.split()), "cpu")[1] < 100 * 100_000


def has_an_estimate(row):
    """The command has no masks, frozen or float32 heads, support_ids or loops."""
    job, ours = row.job, row.contender in (contenders.policy_loss, contenders.distillation_loss)
    plain = job.mode == "train" and not (job.support or job.loops or job.workload.ragged)
    plain &= not (job.workload.lengths or job.workload.head_dtype)
    return ours and plain and PEAKS.get((row.table, row.name))


@pytest.mark.parametrize("row", list(filter(has_an_estimate, ROWS)), ids=lambda row: f"{row.table}: {row.name}")
def test_an_estimate_is_within_5_percent_of_the_peak_on_a_gpu(row, capsys):
    job, on = row.job, row.job.workload
    arguments = f"--estimate --hidden-size {on.width} --vocab-size {on.vocabulary} --sequences {on.sequences}"
    arguments += f" --tokens {on.sequences * on.length} --dtype {str(on.dtype)[6:]} --loss-type {job.loss_type}"
    arguments += "".join(f" --option {name}={value}" for name, value in job.options)
    if on.teacher_width:
        arguments += f" --teacher-top-k {job.top}" if job.top else f" --teacher-hidden-size {on.teacher_width}"
    if "old" in job.given and job.loss_type not in DIVERGENCES:
        arguments += " --off-policy"
    profile(arguments.split())
    peak = float(capsys.readouterr().out.split()[-3].replace(",", "")) / 1024
    if {"top_entropy_quantile", "distillation"} & dict(job.options).keys():
        # The manual says that it is only a bound here.
        assert peak >= PEAKS[row.table, row.name]
    else:
        assert peak == pytest.approx(PEAKS[row.table, row.name], rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hidden-size 4096 --vocab-size 1000 --tokens 99999999999", "does not fit the device"),
        ("--hidden-size 8", "both --hidden-size and --vocab-size"),
        ("--hidden-size 8 --vocab-size 0", "no whole number above 0"),
        ("--hidden-size 8 --vocab-size 9 --loss-type ppo", "choose one of"),
        ("--hidden-size 512 --vocab-size 90000 --max-workspace 1", "the least that works"),
        ("--hidden-size 8 --vocab-size 9 --grad-samples 3", "at least 4"),
        (f"{SMALL} --option beta", "is not NAME=VALUE"),
        (f"{SMALL} --option betta=1", 'has no option "betta"'),
        (f"{SMALL} --option beta=much", "beta must be a number"),
        (f"{SMALL} --option grad_samples=8 --grad-samples 8", "given twice"),
        (f"{SMALL} --teacher-top-k 51", "the vocabulary has 50 ids"),
        (f"{SMALL} --teacher-top-k 5 --loss-type grpo", "needs a divergence"),
        (f"{SMALL} --teacher-top-k 5 --off-policy", "--off-policy is for a policy loss"),
        (f"{SMALL} --estimate --max-workspace 1", "the least that works"),
        (f"{SMALL} --estimate --option backend=cuda", "choose one of auto"),
        (f"{SMALL} --estimate --tokens 99999999999", "the limit for one call"),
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
