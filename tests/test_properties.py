"""Random shapes, strides, masks, dtypes, chunk sizes, objectives and options, against float64."""

import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from .cases import DEVICE, DTYPES, VIEWS, check_loss, check_stats, make_case


def quick(examples):
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.differing_executors, HealthCheck.too_slow]
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=checks)


def some(**choices):
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in choices.items()})


@st.composite
def cases(draw, dtypes, widths):
    shape = draw(st.integers(2, 4)), draw(st.integers(4, 12))
    sizes = dict(
        width=draw(st.sampled_from(widths)),
        vocabulary=draw(st.integers(9, 530)),
        seed=draw(st.integers(0, 999)),
    )
    head = draw(some(bias=[True], softcap=[7.0], logit_scale=[0.6, 1.5]))
    case = make_case(draw(st.sampled_from(dtypes)), shape, **sizes, **head)
    view = draw(st.sampled_from([torch.clone, *VIEWS.values()]))
    mask = draw(
        st.sampled_from([case.mask, case.mask | True, case.mask & (torch.arange(shape[0], device=DEVICE) > 0)[:, None]])
    )
    temperature = draw(st.sampled_from([1.0, 0.7, 0.7 + case.noise(3).abs()]))
    return case.but(hidden=view(case.hidden), weight=view(case.weight), mask=mask, temperature=temperature)


KINDS = ["grpo", "dapo", "cispo", "sapo", "gspo", "gspo_token", "luspo", "vespo", "gmpo", "reinforce", "kl_cov"]
CHUNKS = st.none() | st.integers(5, 30)


@quick(200)
@given(
    case=cases([torch.float64], widths=[5, 16, 70]),
    kind=st.sampled_from(KINDS),
    off_policy=st.booleans(),
    zeros=st.booleans(),
    chunk_size=CHUNKS,
    options=some(
        normalizer=["token_mean", "sequence_mean", "sequence_sum", "sum"],
        beta=[0.2],
        kl_estimator=["k1", "k2"],
        use_bias_correction_kl=[False],
        entropy_coef=[0.1],
        top_entropy_quantile=[0.53],
        off_policy_mask_threshold=[0.02],
        rollout_correction=["token_truncate", "sequence_mask"],
        top_k=[6],
        top_p=[0.9],
    ),
)
def test_any_recipe(case, kind, off_policy, zeros, chunk_size, options):
    inputs = case.rollout("ref", "gen", *["old"] * off_policy)
    inputs["advantages"][0] *= not zeros
    if kind == "kl_cov":
        # Among covariances that tie, any pick is right. Equal advantages allow a tie, and two tokens always make one.
        assume(case.mask.sum() > 2)
        inputs["advantages"] = case.noise(4)
    check_loss(case, kind, inputs, skews=(1.1, 1.3, 1.7), chunk_size=chunk_size, **options)


@quick(25)
@given(
    case=cases(DTYPES, widths=[5, 16, 70, 1030]),
    outputs=st.sampled_from([("logps",), ("entropy",), ("logps", "entropy")]),
    chunk_size=CHUNKS,
    through_loss=st.booleans(),
)
def test_any_head_on_each_back_end(backend, case, outputs, chunk_size, through_loss):
    if through_loss:
        options = dict(entropy_coef=0.2 * ("entropy" in outputs), backend=backend, chunk_size=chunk_size)
        check_loss(case, "sapo", case.rollout("old"), **options)
    else:
        check_stats(case, outputs, backend=backend, chunk_size=chunk_size)
