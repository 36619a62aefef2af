"""A loss on one batch: what it asks of the engine, and its gradient one chunk at a time, which saves a matmul."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine import (
    GradPrediction,
    OwnLoss,
    Problem,
    Shard,
    Stats,
    WarnOnce,
    sharing_budget,
    traced_gradient,
    with_teacher,
)
from ..inputs import Batch, UnfinishedSequence
from ..inputs.teacher import TopK, teacher_problem, with_top_k
from .config import LossConfig, config_by_key
from .distillation import beats_other_rows
from .evaluation import LossInputs, gradient_of
from .terms import Denominators


class BatchLoss:
    """`token_count` divides a token mean, which under `bnpo` is not the step's count."""

    def __init__(self, config: LossConfig, batch: Batch, denominators: Denominators, token_count: Any) -> None:
        self.config, self.batch, self._denominators, self._token_count = config, batch, denominators, token_count
        self.problem, self._top_k = self._with_teacher()
        self._other_rows = self._run_other_rows() if batch.other_rows and config.scores_whole_head else None
        if batch.other_rows and not config.scores_whole_head:
            # Autograd copies dW into a gradient of the whole head's size.
            (self.problem,) = sharing_budget(self.problem)
        # With fixed shapes, gathering may still mark bad rows, so it comes before the engine runs.
        self._inputs = self._gather() if batch.fixed else None
        self._policy_gradient: Tensor | None = None
        self.own_loss = OwnLoss()

    @property
    def inputs(self) -> LossInputs:
        """They are gathered when first asked for, while the first matmul runs."""
        if self._inputs is None:
            self._inputs = self._gather()
        return self._inputs

    def run(self, warning: WarnOnce) -> Stats:
        config, batch, problem, untempered = self.config, self.batch, self.problem, None
        if config.has_two_softmaxes and self._top_k:
            # Another softmax, and so a pass of its own.
            inputs, spec = batch.problem
            inputs = inputs._replace(logit_multiplier=inputs.logit_multiplier * config.general.temperature)
            problem, second = sharing_budget(problem, Problem(inputs, spec))
            expected = GradPrediction(predict=lambda rows, _: Stats(-self.inputs.token_weights[rows]), warning=warning)
            untempered = batch.run(second, expected).logps
        reads_reference = batch.arguments.ref_logps is not None and (config.has_kl or config.basic_metrics)
        stats = batch.run(problem, self.prediction(warning), full_logps=reads_reference, full_logps_grad=config.has_kl)
        if (other_rows := self._other_rows) and stats.is_top1 is not None:
            stats = stats._replace(is_top1=stats.is_top1 & beats_other_rows(stats, other_rows))
        return stats if untempered is None else stats._replace(untempered_logps=untempered)

    def by_token(self, values: Tensor) -> Tensor:
        """A differentiable result for the user, beside the loss."""
        return self.batch.layout.unflatten(self.own_loss.output(values))

    def prediction(self, warning: WarnOnce | None = None) -> GradPrediction:
        config, batch = self.config, self.batch
        sequences, loops = batch.layout.sequences, batch.loops
        is_own = config.objective.built_in and config.takes_loss
        lacks_sequences = config.sums_sequences and (batch.fixed or sequences.group is not None)
        if config.needs_batch or lacks_sequences or (batch.fixed and not is_own):
            return GradPrediction(other_grads=self._other_grads(logsumexp=config.has_z_loss or config.has_smoothing))
        self._predicted = self._other_grads(logsumexp=config.reads_logsumexp)
        if torch.compiler.is_dynamo_compiling():
            name = _name_for_operator(config.key, *sorted(self._predicted))
            self.own_loss = OwnLoss(name, [*config.tensors.values(), *self.inputs.tensors()])
            return GradPrediction(own_loss=self.own_loss)
        # When the policy term's gradient is known beforehand, a chunk need not hold, or visit, whole sequences.
        is_known = (
            config.sums_sequences and config.has_constant_policy_gradient(batch.arguments) and not self._other_rows
        )
        by_sequence = config.sums_sequences and not is_known
        between_tokens = None if loops == 1 else range(0, self.problem.spec.rows + 1, loops)
        return GradPrediction(
            predict=self._predict_on_policy if is_known else self._predict,
            predict_unscaled=self._predict_unscaled if by_sequence and config.has_one_factor(batch) else None,
            cuts=[cut * loops for cut in sequences.cuts] if by_sequence else between_tokens,
            other_grads=self._predicted,
            reads_divergence=not config.objective.built_in,
            zero_grad_rows=batch.layout.zero_grad_tokens * loops,
            warning=warning,
            own_loss=self.own_loss if is_own and not is_known else None,
        )

    def _with_teacher(self) -> tuple[Problem, TopK | None]:
        config, batch, options = self.config, self.batch, self.config.teacher
        if options.distillation is None:
            return batch.problem, None
        has_top_k = batch.arguments.teacher_ids is not None
        if batch.arguments.support_ids is not None or (batch.truncated and has_top_k):
            raise ValueError(
                "A divergence needs the whole softmax, which this call does not form under support_ids, or under top_k "
                "or top_p beside a teacher's top K; leave out distillation, and add a DistillationLoss."
            )
        if has_top_k:
            return with_top_k(batch, options.tail)
        teacher = teacher_problem(batch, options.vocab_size)
        temperature = config.general.temperature if config.has_two_softmaxes else None
        kind = options.distillation
        problem = with_teacher(batch.problem, teacher, kind, options.jsd_beta, options.lk_eta, temperature)
        return problem.asking("entropy") if config.scores_whole_head else problem, None

    def _run_other_rows(self) -> Stats:
        """The policy's softmax is over the whole head, so the rows past `vocab_size` get a small pass of their own."""
        batch, head = self.batch, self.batch.other_rows
        assert head is not None
        if batch.truncated or batch.loops > 1 or self.config.has_smoothing or "score_ids" in batch.scored:
            raise ValueError(
                "vocab_size is below the head's own size, which top_k, top_p, score_ids, label_smoothing and rltt "
                f"cannot take; pass vocab_size={len(batch.head.weight) + len(head.weight)}, or add a DistillationLoss "
                "in place of distillation."
            )
        if head.bias is not None:
            # Rows whose biases are all -inf would have no softmax. This bound fits float16.
            head = replace(head, bias=head.bias.clamp(min=-6e4))
        shard, ids = Shard.of(head, dict), torch.zeros_like(batch.layout.ids)
        top_size = int("is_top1" in self.config.outputs)
        extra = batch.problem_of(batch.rows, head, ids, shard, copied_bytes=0, outputs=["logsumexp"], top_size=top_size)
        self.problem, extra = sharing_budget(self.problem.asking("logsumexp"), extra)
        return batch.run(extra, GradPrediction(other_grads=frozenset({"logsumexp", "entropy"})))

    def _gather(self) -> LossInputs:
        config, batch, arguments = self.config, self.batch, self.batch.arguments
        dtype, sequences = config.dtype(batch), batch.layout.sequences
        sees_sequences = config.sums_sequences or (config.objective.needs == "batch" and batch.layout.has_sequences)
        denominators = Denominators(self._token_count, self._denominators.sequences)
        weights = config.normalizer.token_weights(sequences, denominators, dtype)
        given = batch.flat(arguments.token_weights, dtype)
        return LossInputs(
            token_weights=weights if given is None else weights * given,
            advantages=batch.flat(arguments.advantages, dtype),
            old_logps=batch.flat_logps(arguments.old_logps, dtype),
            ref_logps=batch.flat_logps(arguments.ref_logps, dtype),
            gen_logps=batch.flat_logps(arguments.gen_logps, dtype),
            rollout_weights=batch.flat(arguments.rollout_weights, dtype),
            teacher_logps=self._top_k.logps if self._top_k else None,
            in_teacher_tail=self._top_k.in_tail if self._top_k else None,
            other_logsumexp=self._other_rows.logsumexp if self._other_rows else None,
            other_entropy=self._other_rows.entropy if self._other_rows else None,
            fractional_mask=sequences.weights,
            live=sequences.live,
            sequences=sequences if sees_sequences else None,
            denominators=self._denominators,
            loops=batch.loops,
            extras=batch.extras,
            constants=batch.constants,
        )

    def _other_grads(self, logsumexp: bool) -> frozenset[str]:
        config, spec = self.config, self.problem.spec
        expected = dict(
            entropy=config.entropy_gradient,
            full_logps=self.batch.truncated and config.has_kl,
            score_logps=bool(spec.score_size),
            logsumexp=logsumexp or self._other_rows is not None,
            divergence=spec.teacher is not None,
            **{name: name in spec.outputs for name in ("mean_logits", "tail_logps", "untempered_logps")},
        )
        return frozenset(name for name, has_gradient in expected.items() if has_gradient)

    def _tokens_of(self, chunk: slice) -> slice:
        return slice(chunk.start // self.batch.loops, chunk.stop // self.batch.loops)

    def _predict(self, chunk: slice, stats: Stats) -> Stats:
        return gradient_of(self.config, self.inputs.part(self._tokens_of(chunk)), stats, self._predicted)

    def _predict_unscaled(self, chunk: slice, stats: Stats) -> Stats:
        inputs = replace(self.inputs, sequences=None).part(chunk)
        sequence = UnfinishedSequence([len(stats.logps)], stats.logps.device, weights=inputs.fractional_mask)
        return gradient_of(self.config, replace(inputs, sequences=sequence), stats, frozenset())

    def _predict_on_policy(self, chunk: slice, stats: Stats) -> Stats:
        if self._policy_gradient is None:
            zeros = self.problem.inputs.logit_multiplier * 0
            self._policy_gradient = gradient_of(
                self.config, self.inputs, Stats(zeros, zeros), frozenset(), penalties=False
            ).logps
        inputs = replace(self.inputs, sequences=None).part(self._tokens_of(chunk))
        gradient = gradient_of(self.config, inputs, stats, self._predicted, policy_term=False)
        return gradient._replace(logps=gradient.logps + self._policy_gradient[chunk])


@torch.compiler.assume_constant_result
def _name_for_operator(key: str, *other_grads: str) -> str:
    """Dynamo runs this once for each graph."""
    config = config_by_key(key)

    def predict(tensors: Sequence[Any], chunk: slice, stats: Stats) -> Stats:
        options = dict(zip(config.tensors, tensors, strict=False))
        inputs = LossInputs.from_tensors(*tensors[len(options) :]).part(chunk)
        return gradient_of(config.with_tensors(options) if options else config, inputs, stats, frozenset(other_grads))

    return traced_gradient(key, predict, other_grads)
