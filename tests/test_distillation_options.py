"""`DistillationLoss`'s options, and the input that it refuses."""

import pickle

import pytest

from fused_head import DistillationLoss

from .test_distillation import ours, pair, top, whole


def test_options_can_be_assigned_and_pickled():
    (case, teacher), loss_fn = pair(), DistillationLoss()
    loss_fn.loss_type, loss_fn.jsd_beta = "jsd", 0.3
    with pytest.raises(ValueError, match="temperature must be"):
        loss_fn.temperature = 0
    loaded = pickle.loads(pickle.dumps(loss_fn))
    assert (loaded.temperature, repr(loaded)) == (1.0, "DistillationLoss(loss_type='jsd', jsd_beta=0.3)")
    found = loaded(case.hidden, case.weight, case.ids, mask=case.mask, **whole(teacher)).loss
    assert found == ours(case, whole(teacher), "jsd", jsd_beta=0.3)["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(loss_type="kl"), "choose one of forward_kl"),
        (dict(loss_type="jsd", jsd_beta=1), "strictly between"),
        (dict(jsd_beta=0.1), "jsd_beta has no effect"),
        (dict(loss_type="lk_alpha", lk_eta=1), "lk_eta has no effect"),
        (dict(loss_type="lk_lambda", lk_eta=-1), "lk_eta must be"),
        (dict(loss_type="jsd", tail="drop"), "is for .forward_kl"),
        (dict(top_k=5), "takes no top_k"),
        (dict(top_p=0.5), "takes no top_k or top_p"),
        (dict(beta=0.5), 'no option "beta"'),
        (dict(cross_entropy_coef=-1), "cross_entropy_coef must be"),
        (dict(grad_samples=64), "grad_samples cannot"),
        (dict(tail="renormalize"), "is for a teacher's top K"),
    ],
    ids=str,
)
def test_an_option_that_cannot_take_effect_is_refused(options, message):
    case, teacher = pair()
    with pytest.raises(ValueError, match=message):
        DistillationLoss(**options)(case.hidden, case.weight, case.ids, **whole(teacher))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda _: {}, "has none of them"),
        (lambda t: whole(t) | top(t), "either as teacher_hidden"),
        (lambda t: dict(teacher_ids=top(t)["teacher_ids"]), "the call has teacher_ids"),
        (lambda t: whole(t.but(weight=t.weight[:290])), r"of 300, and teacher_head of 290.*vocab_size=290"),
        (lambda t: whole(t.but(hidden=t.hidden[:, 1:])), "teacher_hidden has shape.*align the two at the completion"),
        (lambda t: whole(t.but(hidden=t.hidden.double())), "Only one of"),
        (lambda t: whole(t) | dict(token_weights=t.noise(1)[0]), r"token_weights has shape \(4,\); pass \(2, 4\)"),
        (lambda t: top(t) | dict(teacher_ids=top(t)["teacher_ids"] * 0), "repeats an id"),
        (lambda t: top(t) | dict(teacher_ids=top(t)["teacher_ids"] + 300), "teacher_ids must hold ids"),
        (lambda t: top(t) | dict(teacher_logps=top(t)["teacher_logps"] + 5), "and not logits"),
        (lambda t: top(t) | dict(teacher_logps=top(t, 5)["teacher_logps"]), "a float for each of teacher_ids"),
    ],
)
def test_a_bad_teacher_is_refused(given, message):
    case, teacher = pair()
    with pytest.raises((ValueError, TypeError), match=message):
        DistillationLoss()(case.hidden, case.weight, case.ids, **given(teacher))


def test_a_teacher_whose_weight_was_freed_is_refused():
    case, teacher = pair()
    given = whole(teacher)
    out = DistillationLoss(chunk_size=4)(case.leaves()[0], case.weight, case.ids, **given)
    teacher.weight.untyped_storage().resize_(0)
    with pytest.warns(match="recomputing"), pytest.raises(RuntimeError, match="has been freed"):
        out.divergence[0, 0].backward()
