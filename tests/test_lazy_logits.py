"""What lazy logits promise beyond single operations: options, late reads, hooks, and leaving as plain data."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_head import accelerate_model, detach
from fused_head.profile.peak import with_peak

from .cases import DEVICE
from .lazy_cases import VOCABULARY, Model, check, formations, outcome, pair
from .test_work import matmuls  # noqa: F401


def loss_of(logits, ids, **options):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten(), **options)


def smoothed(logits, ids):
    """As transformers' `Trainer` does it."""
    losses = -logits.log_softmax(-1)
    return (
        0.9 * losses.gather(-1, ids[..., None]).mean() + 0.1 * losses.sum(-1, dtype=torch.float32).mean() / VOCABULARY
    )


@pytest.mark.parametrize("precision", ["float32", "bf16", "autocast"])
def test_each_back_end_is_as_accurate_as_real_logits(backend, precision):
    def results(model, inputs):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast" and inputs.dtype != torch.float64):
            logits = (model(inputs) / 4).tanh() * 4
            return outcome(model, [loss_of(logits, ids), smoothed(logits, ids), smoothed(model(inputs), ids)])

    stock, ours, inputs, ids = pair(torch.bfloat16 if precision == "bf16" else torch.float32, 8, backend)
    with formations() as formed:
        found = results(ours, inputs)
    expected = results(stock, inputs)
    exact = results(copy.deepcopy(stock).double(), inputs.double())
    assert not formed
    for own, theirs, truth in zip(
        *([*values, *gradients] for values, gradients in (found, expected, exact)), strict=True
    ):
        rounding = torch.finfo(torch.float32 if precision == "float32" else torch.bfloat16).eps * truth.norm()
        assert own.dtype == theirs.dtype and (own - truth).norm() <= 2 * (theirs - truth).norm() + 4 * rounding


@pytest.mark.parametrize(("loss", "count"), [(loss_of, 3), (smoothed, 4)])
def test_reads_of_the_same_rows_share_a_pass(backend, matmuls, loss, count):  # noqa: F811
    _, ours, inputs, ids = pair(torch.float32, 4, backend)
    ours.head.bias = None
    loss(ours(inputs), ids).backward()
    assert sum(matmuls) == count * ids.numel() * ours.head.weight.numel()


def test_memory_has_no_term_of_tokens_times_vocabulary():
    model = nn.Sequential(nn.Linear(8, 4096)).to(DEVICE)
    accelerate_model(model, head=model[0], engine_options={"chunk_size": 16})
    inputs, ids = torch.randn(4, 256, 8, device=DEVICE), torch.zeros(4, 256, dtype=torch.long, device=DEVICE)

    def step():
        logits = (model(inputs) / 4).float()
        (loss_of(logits, ids) + smoothed(logits[:, 1:].contiguous(), ids[:, 1:])).backward()

    step()
    assert with_peak(step, DEVICE)[1] < ids.numel() * 4096


def test_a_warning_names_each_operation_once():
    _, ours, inputs, _ = pair(chunk_size=4)
    with pytest.warns(match=r"formed the full logits, of shape \(3, 5, 23\), because of softmax"):
        ours(inputs).softmax(-1)
    ours(inputs).softmax(-1)
    ours(inputs[:1, :4]).topk(2)
    with pytest.warns(match="because of mT"):
        ours(inputs).mT.exp()


def test_a_read_of_real_logits_leaves_the_loss_to_the_engine(backend, matmuls):  # noqa: F811
    _, ours, inputs, ids = pair(torch.float32, backend=backend)
    ours.head.bias = None
    logits = ours(inputs)
    logits.detach().max()
    repr(logits)
    loss_of(logits, ids).backward()
    assert sum(matmuls) == 3 * ids.numel() * ours.head.weight.numel()


@pytest.mark.parametrize("rows", [256, 257])
def test_without_options_a_few_rows_get_real_logits(rows):
    model = Model()
    accelerate_model(model, head=model.head)
    assert (type(model(torch.randn(rows, 8))) is torch.Tensor) == (rows == 256)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("way", ["cross_entropy", "nll_loss", "watched"])
def test_the_options_join_the_cross_entropy_in_training_only(reduction, way):
    stock, ours, inputs, ids = pair(label_smoothing=0.2, z_loss_coef=0.03)
    ids[0, :2] = -100

    def our_loss():
        logits = ours(inputs)
        if way == "nll_loss":
            return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), ids.flatten(), reduction=reduction)
        if way == "watched":
            logits.retain_grad()
        return loss_of(logits, ids, reduction=reduction)

    z_loss = (0.03 * stock(inputs).logsumexp(-1).square() * (ids != -100)).flatten()
    z_loss = {"mean": z_loss.sum() / 13, "sum": z_loss.sum(), "none": z_loss}[reduction]
    expected = loss_of(stock(inputs), ids, reduction=reduction, label_smoothing=0.2) + z_loss
    torch.testing.assert_close(outcome(ours, our_loss()), outcome(stock, expected))
    ours.eval()
    torch.testing.assert_close(
        outcome(ours, our_loss()), outcome(stock, loss_of(stock(inputs), ids, reduction=reduction))
    )


@pytest.mark.parametrize("loss", [smoothed, lambda logits, ids: loss_of(logits.clamp(max=5), ids)])
def test_options_that_reach_no_cross_entropy_raise(loss):
    _, ours, inputs, ids = pair(z_loss_coef=0.1)
    with pytest.raises(RuntimeError, match="trained without reaching one"):
        loss(ours(inputs), ids).backward()
    assert all(weight.grad is None for weight in ours.parameters())


def test_two_smoothings_are_refused():
    _, ours, inputs, ids = pair(label_smoothing=0.1)
    with pytest.raises(ValueError, match="Both accelerate_model and the cross_entropy"):
        loss_of(ours(inputs), ids, label_smoothing=0.1)


@pytest.mark.parametrize("way", ["hook", "retain_grad", "grad"])
def test_the_gradient_of_logits_may_be_asked_for_after_the_loss(way):
    def program(_, logits, ids):
        loss = loss_of(logits * 2, ids)
        if way == "grad":
            return loss, torch.autograd.grad(loss, logits, retain_graph=True)[0]
        if way == "hook":
            logits.register_hook(lambda grad: grad.clamp(min=0))
            return loss
        logits.retain_grad()
        loss.backward(retain_graph=True)
        return loss, logits.grad.clone()

    check(program, fused=False)


def test_a_forward_hook_on_the_head_edits_the_logits():
    stock, ours, inputs, ids = pair()
    for model in (stock, ours):
        model.head.register_forward_hook(lambda *arguments: arguments[-1].index_fill_(-1, ids.new_tensor([22]), -9.0))
    torch.testing.assert_close(*(outcome(model, loss_of(model(inputs), ids)) for model in (ours, stock)))


def test_a_backward_hook_on_the_head_sees_the_gradient():
    stock, ours, inputs, ids = pair()
    for model in (stock, ours):
        model.head.register_full_backward_pre_hook(lambda _, grads: (grads[0].clamp(max=0),))
    torch.testing.assert_close(*(outcome(model, loss_of(model(inputs), ids)) for model in (ours, stock)))


def test_later_edits_of_the_operands_do_not_reach_the_logits():
    stock, ours, inputs, ids = pair()
    with torch.no_grad():
        hidden, index, offset = inputs.clone(), ids[0, :2] % 3, ours.offset.clone()
        expected, logits = ((model.head(hidden) + offset)[index] for model in (stock, ours))
        for operand in (hidden, index, offset, ours.head.bias):
            operand.zero_()
        torch.testing.assert_close((logits.logsumexp(-1), logits + 0), (expected.logsumexp(-1), expected))


def test_logits_that_were_kept_for_later_outlast_a_step():
    stock, ours, inputs, ids = pair()
    kept, optimizer = ours(inputs).detach()[:, 1:], torch.optim.SGD(ours.parameters(), lr=1.0)
    read = ours(inputs)
    loss_of(read, ids).backward()
    with formations() as formed:
        optimizer.step()
    assert len(formed) == 1
    torch.testing.assert_close(kept.logsumexp(-1), stock(inputs)[:, 1:].logsumexp(-1))
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        read.argmax(-1)


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head.weight.detach()[3, 5].add_(1),
        lambda head: head.weight.data.mul_(0.99),
        lambda head: head.weight.data[7].zero_(),
        lambda head: head.float(),
        lambda head: head.weight.untyped_storage().resize_(0),
    ],
    ids=["in place", "through data", "one row through data", "cast", "freed"],
)
@pytest.mark.parametrize("read", [lambda logits: logits.logsumexp(-1), torch.sin])
def test_a_read_never_uses_a_newer_weight(change, read):
    _, ours, inputs, _ = pair()
    logits = ours(inputs)
    change(ours.head)
    with pytest.raises(RuntimeError, match=r"weight has changed.*skip_logits=False"):
        read(logits)


def test_a_frozen_model_s_logits_outlast_another_s_step():
    stock, ours, inputs, _ = pair()
    logits = ours.requires_grad_(False)(inputs)
    with formations() as formed:
        torch.optim.SGD(stock.parameters()).step()
        torch.testing.assert_close(logits.logsumexp(-1), stock(inputs).logsumexp(-1))
    assert not formed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made_in_it", [False, True])
def test_without_gradients(mode, made_in_it):
    stock, ours, inputs, ids = pair()
    results = []
    for model in (ours, stock):
        with mode(made_in_it) if mode is torch.inference_mode else torch.set_grad_enabled(not made_in_it):
            logits = model(inputs)
        with mode(), formations() as formed:
            logits = (logits.float()[:, 1:].contiguous().log_softmax(-1)).reshape(3, 4, -1)
            loss = loss_of(logits, ids[:, 1:])
            assert not formed
            results.append((loss, logits.relu_().add(1)))
    torch.testing.assert_close(*results)


def test_they_leave_as_plain_data():
    stock, ours, inputs, _ = pair()
    with torch.no_grad():
        expected = stock(inputs)
        for as_data in (copy.deepcopy, lambda z: pickle.loads(pickle.dumps(z)), lambda z: z.new_tensor(z.tolist())):
            found = as_data(ours(inputs))
            assert type(found) is torch.Tensor and torch.equal(found, expected)
        assert repr(ours(inputs)) == repr(expected) and f"{ours(inputs)[0, 0, 0]:.3f}" == f"{expected[0, 0, 0]:.3f}"
        assert torch.equal(torch.cat([ours(inputs), ours(inputs)]), torch.cat([expected, expected]))
        shared = torch.from_dlpack(logits := ours(inputs))
        shared.zero_()
        torch.testing.assert_close(logits.logsumexp(-1), torch.zeros_like(expected).logsumexp(-1))


def test_a_kept_loss_holds_no_hidden_states():
    _, ours, inputs, ids = pair()
    gc.disable()
    try:
        loss = loss_of(logits := ours(inputs), ids)
        hidden = weakref.ref(logits._note.record.hidden)
        del logits
        loss.backward()
        assert hidden() is None
    finally:
        gc.enable()


def test_second_derivatives_and_torch_func():
    def penalty(_, logits, ids):
        return torch.autograd.grad(logits.sin().sum(), _.trunk.weight, create_graph=True)[0]

    check(penalty, fused=False)
    stock, ours, inputs, ids = pair()
    with pytest.raises(RuntimeError, match=r"no second derivative.*skip_logits=False"):
        torch.autograd.grad(loss_of(ours(inputs), ids), ours.trunk.weight, create_graph=True)
    torch.testing.assert_close(*(torch.func.grad(lambda x, m=m: loss_of(m(x), ids))(inputs) for m in (ours, stock)))


def test_a_head_that_is_no_linear_map_gives_its_own_result():
    stock, ours, inputs, ids = pair(chunk_size=4)
    for head in (stock.head, ours.head):
        head.forward = lambda hidden, head=head: torch.einsum("bth,vh->btv", hidden, head.weight)
    with pytest.warns(match="no plain linear layer"):
        torch.testing.assert_close(*(outcome(model, loss_of(model(inputs), ids)) for model in (ours, stock)))


@pytest.mark.parametrize(
    ("head", "reason"),
    [(None, "pass the linear layer"), (nn.Linear(2, 2), "no layer of model"), ("head", "no layer of model")],
)
def test_a_bad_head_changes_nothing(head, reason):
    model = Model()
    with pytest.raises((TypeError, ValueError), match=reason):
        accelerate_model(model, head=head)
    assert vars(model).keys() == vars(Model()).keys()


def test_copies_and_detach():
    stock, ours, inputs, _ = pair()
    twin = copy.deepcopy(ours)
    nn.init.zeros_(ours.head.weight)
    assert type(twin(inputs)) is not torch.Tensor and torch.equal(twin(inputs), stock(inputs))
    assert type(twin(inputs, skip_logits=False)) is type(detach(ours)(inputs)) is torch.Tensor
    assert [vars(module).keys() for module in ours.modules()] == [vars(module).keys() for module in stock.modules()]


@pytest.mark.gpu
def test_a_triton_kernel_of_the_users_gets_real_entries():
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, count, BLOCK: tl.constexpr):
        places = tl.arange(0, BLOCK)
        tl.store(target + places, 2 * tl.load(source + places, places < count), places < count)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            doubled = torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
            double[(1,)](logits, doubled, logits.numel(), 512)
            return doubled

        @staticmethod
        def backward(ctx, grad_output):
            return 2 * grad_output

    check(lambda _, logits, ids: loss_of(Double.apply(logits / 2), ids), fused=False)
