"""`PolicyLoss` with a teacher is the sum of the two losses, in three matmuls and the teacher's one."""

from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, Head, PolicyLoss, objective

from . import dense, test_distillation
from .cases import DEVICE, DTYPES, assert_matches, dense_loss, results
from .test_distillation import pair, top, whole
from .test_work import least_workspace, matmuls  # noqa: F401

TEACHER_OPTIONS = ("jsd_beta", "lk_eta", "tail", "vocab_size")
FORMS = pytest.mark.parametrize("form", [whole, top])


def ours(case, given, kind, inputs, scale=0.7, compiled=False, **options):
    hidden, weight, bias = leaves = case.leaves()
    loss_fn = PolicyLoss(kind, **{"distillation": "reverse_kl", "distillation_coef": 0.5} | options)
    loss_fn = torch.compile(loss_fn, fullgraph=True, backend="aot_eager") if compiled else loss_fn
    out = loss_fn(hidden, Head(weight, bias=bias, **case.transform), case.ids, mask=case.mask, **inputs, **given)
    return results(scale * out.loss, leaves, loss=out.loss, logps=out.logps, entropy=out.entropy, kl=out.divergence)


def oracle(case, given, kind, inputs, dtype, distillation="reverse_kl", temperature=1.0, **options):
    policy = dense_loss(case.but(temperature=temperature), dtype, kind, inputs, scale=0.7, **options)
    own = {name: options[name] for name in TEACHER_OPTIONS if name in options}
    normalizer = dense.NORMALIZER.get(kind, "token_mean")
    other = test_distillation.oracle(
        case, given, distillation, dtype, scale=0.35, temperature=temperature, normalizer=normalizer, **own
    )
    sums = {name: policy[name] + other[name] for name in policy if name.startswith("d_")}
    return policy | sums | dict(loss=policy["loss"] + other["loss"] / 2, kl=other["divergence"])


def check(case, given, kind, inputs, **options):
    found = ours(case, given, kind, inputs, **options)
    assert_matches(found, partial(oracle, case, given, kind, inputs, **options), case.hidden.dtype)


LOSSES = {
    "grpo": ("grpo", ("old",), {}),
    "a KL and a correction": ("dapo", ("old", "ref", "gen"), dict(beta=0.1, rollout_correction="token_truncate")),
    "gspo": ("gspo", ("old",), dict(epsilon_low=9, epsilon_high=9)),
    "gspo on policy": ("gspo", (), dict(distillation="forward_kl")),
    "an entropy bonus": ("cispo", ("old",), dict(entropy_coef=0.1, distillation="forward_kl", temperature=0.8)),
    "a z-loss": ("sapo", ("old",), dict(z_loss_coef=0.01, distillation="jsd", jsd_beta=0.2)),
    "score_centering": ("score_centering", (), {}),
}


@FORMS
@pytest.mark.parametrize(("kind", "names", "options"), LOSSES.values(), ids=LOSSES)
def test_the_sum_of_two_losses_in_three_matmuls(backend, matmuls, form, kind, names, options):  # noqa: F811
    case, teacher = pair(torch.bfloat16, vocabulary=100, softcap=9.0)
    inputs = case.rollout(*names) | (case.sampler() if kind == "score_centering" else {})
    inputs["advantages"][0] *= kind != "grpo"
    check(case, form(teacher), kind, inputs, chunk_size=4, backend=backend, **options)
    assert sum(matmuls) == case.mask.sum() * (3 * case.weight.numel() + (form is whole) * teacher.weight.numel())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("way", ["one chunk", "top_p", "budget"])
@pytest.mark.slow_on_triton
def test_other_terms_beside_a_whole_teacher(backend, dtype, way):
    case, teacher = pair(dtype, bias=True, vocabulary=600 if way == "budget" else 100)
    run = partial(check, case, whole(teacher), "grpo", case.rollout("old", "ref"), beta=0.1, entropy_coef=0.1)
    options = {"one chunk": {}, "top_p": dict(top_p=0.9, chunk_size=4)}.get(way)
    if options is None:
        run = partial(run, top_entropy_quantile=0.6, chunk_size=4)
        options = dict(max_workspace=least_workspace(partial(run, backend=backend)))
    run(backend=backend, **options)


@FORMS
def test_the_policy_keeps_its_whole_head_under_vocab_size(backend, form):
    case, teacher = pair(torch.bfloat16, vocabulary=100, bias=True, logit_scale=1.5)
    case, teacher = case.but(ids=case.ids % 80), teacher.but(weight=teacher.weight[:90], bias=teacher.bias[:90])
    given = whole(teacher) if form is whole else top(teacher.but(weight=teacher.weight[:80], bias=teacher.bias[:80]))
    options = dict(vocab_size=80, entropy_coef=0.1, z_loss_coef=0.01, chunk_size=4, backend=backend)
    check(case, given, "grpo", case.rollout("old"), **options)


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_small_top_k_keeps_the_divergence_s_gradient(chunk_size):
    case, teacher = pair(vocabulary=2048)
    check(case, whole(teacher), "grpo", case.rollout("old"), top_k=5, chunk_size=chunk_size, backend="torch")


def test_the_rows_past_vocab_size_may_all_be_banned(backend):
    case, teacher = pair(torch.float16, vocabulary=100, bias=True)
    case.bias[80:] = -torch.inf
    case, options = case.but(ids=case.ids % 80), dict(vocab_size=80, entropy_coef=0.1, backend=backend)
    check(case, whole(teacher), "grpo", case.rollout("old"), **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_accuracy_ranks_the_rows_past_vocab_size_too(compiled):
    case, teacher = pair(vocabulary=100)
    ids, loss_fn = case.logits()[..., :50].argmax(-1), PolicyLoss("cross_entropy", distillation="jsd", vocab_size=50)
    loss_fn = torch.compile(loss_fn, fullgraph=True, backend="aot_eager") if compiled else loss_fn
    expected = (case.logits().argmax(-1) == ids).float().mean()
    assert 0 < expected < 1
    assert loss_fn(case.hidden, case.weight, ids, **whole(teacher)).metrics["accuracy"] == expected


@FORMS
def test_under_fullgraph(form):
    case, teacher = pair()
    check(case, form(teacher), "grpo", case.rollout("old"), entropy_coef=0.1, compiled=True)


def test_masked_tokens_stay_out_under_fullgraph_and_vocab_size():
    case, teacher = pair()
    case, options = case.but(ids=case.ids % 290), dict(vocab_size=290, entropy_coef=0.1, z_loss_coef=0.1)
    assert not case.mask.all()
    check(case, whole(teacher), "grpo", case.rollout("old"), compiled=True, **options)


@objective("gated_by_the_divergence")
def gated(tokens):
    return -tokens.advantages * tokens.logps + tokens.extras["weights"] * tokens.divergence.square()


@FORMS
def test_an_objective_weighs_the_divergence_by_token(backend, matmuls, form):  # noqa: F811
    case, teacher = pair(vocabulary=100)
    given, weights, advantages = form(teacher), case.noise(2).abs(), case.rollout()["advantages"]
    inputs = dict(advantages=advantages, extras=dict(weights=weights))
    options = dict(distillation="forward_kl", distillation_coef=0, chunk_size=4, backend=backend)
    found = ours(case, given, "gated_by_the_divergence", inputs, **options)
    assert sum(matmuls) == case.mask.sum() * (3 * case.weight.numel() + (form is whole) * teacher.weight.numel())

    def expected(dtype):
        logits = case.logits(leaves := case.leaves(dtype))
        divergence = test_distillation.dense_divergence(logits, given, "forward_kl", dtype)
        losses = weights * divergence.square() - advantages[:, None] * dense.stats(logits, case.ids, case.mask)[0]
        return results(0.7 * losses[case.mask].mean(), leaves)

    assert_matches({name: found[name] for name in ("d_hidden", "d_weight")}, expected, torch.float32)


@FORMS
def test_a_looped_model_distils_its_last_loop(form):
    case, teacher = pair(torch.float64)
    hidden, weight, _ = case.leaves()
    loops, call = torch.stack([hidden / 2, hidden]), dict(mask=case.mask, **case.rollout())
    both = PolicyLoss("rltt", distillation="jsd", chunk_size=4)(loops, weight, case.ids, **call, **form(teacher))
    other = DistillationLoss("jsd")(hidden, weight, case.ids, mask=case.mask, **form(teacher))
    apart = PolicyLoss("rltt")(loops, weight, case.ids, **call).loss + other.loss
    torch.testing.assert_close(
        *(torch.autograd.grad(each, [hidden, weight], retain_graph=True) for each in (both.loss, apart))
    )
    torch.testing.assert_close(both.metrics["divergence"], other.metrics["divergence"])


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        (dict(distillation=None, distillation_coef=1.0), whole, "teacher_hidden needs a divergence"),
        (dict(distillation=None), whole, "distillation_coef has no effect"),
        ({}, lambda _: {}, "has none of them"),
        (dict(distillation="kl"), whole, "distillation='kl' is unknown"),
        (dict(distillation_coef=-1), whole, "distillation_coef must be"),
        (dict(grad_samples=16), whole, "grad_samples cannot"),
        (dict(top_k=5), top, "add a DistillationLoss"),
        ({}, lambda teacher: whole(teacher) | dict(support_ids=teacher.ids[..., None]), "add a DistillationLoss"),
        (dict(vocab_size=299, top_p=0.9), whole, "pass vocab_size=300"),
        (dict(vocab_size=301), whole, "only 300 rows"),
    ],
)
def test_what_cannot_take_effect_is_refused(options, more, message):
    case, teacher = pair()
    with pytest.raises(ValueError, match=message):
        ours(case, more(teacher), "grpo", dict(advantages=torch.ones(2, device=DEVICE)), **options)
