"""`Backend.divergence`: one program reads a row of both heads' logits. It mirrors the torch back end's."""

import triton
import triton.language as tl

from ..stats import DivergenceCoefficients, DivergenceRow, DivergenceSums
from .common import ABSENT, INTERPRETED, LN2, LOG2E, floored, load_fields, narrow, store_fields

ROW, COEFFICIENTS = tl.constexpr(len(DivergenceRow._fields)), tl.constexpr(len(DivergenceCoefficients._fields))
# A thread loads this many adjacent logits. One sum for them all takes fewer registers, so that more rows run at once.
GROUP = tl.constexpr(4)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """The hardware's own, whose absolute error is that of float32 near 1. Triton's takes twenty instructions."""
    if INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _times(probability: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """A gap that large comes of a logit of -inf."""
    return tl.where(probability == 0, 0.0, probability * tl.where(tl.abs(gap) > 1e12, gap * float("inf"), gap))


@triton.jit
def _weighted(weight: tl.tensor, derivative: tl.tensor) -> tl.tensor:
    """A divergence that gets no gradient adds none, even if it is infinite."""
    return tl.where(weight == 0, 0.0, weight * derivative)


@triton.jit
def _in_groups(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, (x.shape[0] // GROUP, GROUP))


@triton.jit
def _add_overlap(sums: tl.tuple, logq: tl.tensor, logp: tl.tensor) -> tl.tuple:
    """Each group's sums of min(p, q), over all its ids and over those at which q < p, in units of its largest term."""
    earlier, overlap, below = sums
    logq, logp = _in_groups(logq), _in_groups(logp)
    log = tl.minimum(logq, logp)
    largest = tl.maximum(earlier, tl.max(log, 1))
    kept, terms = tl.exp2(earlier - largest), tl.exp2(log - largest[:, None])
    return largest, overlap * kept + tl.sum(terms, 1), below * kept + tl.sum(tl.where(logq < logp, terms, 0.0), 1)


@triton.jit
def _log_total(largest: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The natural logarithm of one of those, over all groups. A term that small comes of a logit of -inf."""
    base = tl.max(largest)
    return tl.where(base < -1e12, float("-inf"), (base + tl.log2(tl.sum(sums * tl.exp2(largest - base)))) * LN2)


@triton.jit
def _terms(
    logq: tl.tensor, logp: tl.tensor, row: DivergenceRow, KIND: tl.constexpr, TARGET: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From base-2 logarithms: q, each entry's part of the divergence, and its derivative with respect to ln q."""
    q, p, gap = tl.exp2(logq), tl.exp2(logp), logq - logp
    if KIND == "forward_kl":
        derivative = q - p
        value = derivative - _times(p, gap) * LN2
    elif KIND == "reverse_kl":
        derivative = _times(q, gap) * LN2
        value = derivative - (q - p)
    else:
        # The logarithm of the mixture over whichever of the two makes up more of it.
        over_q = gap >= _log2(row.p_share / row.q_share)
        share, other_share = tl.where(over_q, row.q_share, row.p_share), tl.where(over_q, row.p_share, row.q_share)
        to_other = tl.where(over_q, -gap, gap)
        ratio = tl.exp2(to_other)
        rise = ratio - 1
        if TARGET:
            # Only its gap is known to well below float32's step at 1, so only it needs the series.
            x = to_other * LN2
            rise = tl.where(tl.abs(gap) < 2**-6, x * (1 + x * (1 / 2 + x * (1 / 6))), rise)
        change = other_share * rise
        series = change * tl.fma(tl.fma(tl.fma(change, -LOG2E / 4, LOG2E / 3), change, -LOG2E / 2), change, LOG2E)
        mixture = tl.where(tl.abs(change) < 1 / 32, series, _log2(tl.fma(other_share, ratio, share)))
        derivative = (row.q_share * LN2) * q * (tl.where(over_q, 0.0, gap) - mixture)
        value = derivative - (row.p_share * LN2) * p * (tl.where(over_q, gap, 0.0) + mixture)
    return q, value, derivative


@triton.jit
def _logps(z: tl.tensor, row: tl.tuple, counted: tl.tensor) -> tl.tensor:
    multiplier, base, log_total = row
    return tl.where(counted, tl.fma(z - base, multiplier, -log_total), ABSENT)


@triton.jit(do_not_specialize=["count", "vocabulary"], do_not_specialize_on_alignment=["ids"])
def divergence_rows(
    student: tl.tensor,
    teacher: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    coefficients: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    count: int,
    vocabulary: int,
    stride: int,
    teacher_stride: int,
    KIND: tl.constexpr,
    ACCEPTANCE: tl.constexpr,
    UNTEMPERED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out` is the memory of `student`, in the gradient's dtype. Both heads' rows are padded to a multiple of 128."""
    index = tl.program_id(0).to(tl.int64)
    student, teacher, own = student + index * stride, teacher + index * teacher_stride, tl.load(ids + index)
    row = DivergenceRow(*load_fields(table + index, count, index < count, ROW))
    # What turns the logits into base-2 log-probs.
    student_row = (row.q_multiplier * LOG2E, row.q_base, tl.log2(row.q_total))
    teacher_row = (row.p_multiplier * LOG2E, row.p_base, tl.log2(row.p_total))
    untempered_row = (row.untempered_multiplier * LOG2E, row.untempered_base, 0.0)
    own_logq = floored(row.q_logp * LOG2E)
    own_q, own_value, own_derivative = _terms(own_logq, floored(row.p_logp * LOG2E), row, KIND, TARGET=True)
    if coefficients is not None:
        out += index * stride * (32 // out.dtype.element_ty.primitive_bitwidth)
        on = DivergenceCoefficients(*load_fields(coefficients + index, count, index < count, COEFFICIENTS))
        # A plain division would be fused into a difference of two such quotients, which equal heads would not make 0.
        not_q, not_p = tl.div_rn(row.q_rest, row.q_total), tl.div_rn(row.p_rest, row.p_total)
        on_q = on.logps - on.logsumexp
        target = on.logps * not_q + on.logsumexp * own_q + on.untempered * on.untempered_rest
        if KIND == "forward_kl":
            target += _weighted(on.divergence, tl.where(not_q < 0.5, not_p - not_q, own_derivative))
        else:
            target += _weighted(on.divergence, own_derivative * not_q - own_q * on.rest)
            on_q += _weighted(on.divergence, on.rest + own_derivative)
        if CAPPED:
            own_z = tl.maximum(student_row[1] + (own_logq + student_row[2]) / student_row[0], -1.0)
            target *= 1 - own_z * own_z

    own, padded, zeros = own.to(tl.int32), tl.cdiv(vocabulary, 128) * 128, tl.zeros((BLOCK // GROUP,), tl.float32)
    values, derivatives, exponentials, distances, overlaps = zeros, zeros, zeros, zeros, (zeros + ABSENT, zeros, zeros)
    for start in range(0, vocabulary, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z, counted = tl.load(student + columns, columns < padded), (columns < vocabulary) & (columns != own)
        logp = _logps(tl.load(teacher + columns, columns < padded), teacher_row, counted)
        logq = _logps(z, student_row, counted)
        q, value, derivative = _terms(logq, logp, row, KIND, TARGET=False)
        values, derivatives = values + tl.sum(_in_groups(value), 1), derivatives + tl.sum(_in_groups(derivative), 1)
        if ACCEPTANCE:
            distances += tl.sum(_in_groups(tl.abs(derivative)), 1)
            overlaps = _add_overlap(overlaps, logq, logp)
        if UNTEMPERED:
            untempered = tl.exp2(_logps(z, untempered_row, counted))
            exponentials += tl.sum(_in_groups(untempered), 1)
        if coefficients is not None:
            gradient = _weighted(on.divergence, derivative) - on_q * q
            if ACCEPTANCE:
                gradient += on.below * tl.exp2(tl.where(logq < logp, logq - on.log_acceptance * LOG2E, ABSENT))
            if UNTEMPERED:
                gradient -= on.untempered * untempered
            if CAPPED:
                gradient *= tl.where(counted, 1 - z * z, 0.0)
            # A 16-bit gradient lands on logits that other threads read, in this step or an earlier one.
            tl.debug_barrier()
            gradient = narrow(tl.where(columns == own, target, gradient), out.dtype.element_ty)
            tl.store(out + columns, gradient, columns < padded)
    if sums is not None:
        totals = DivergenceSums(
            value=tl.sum(values),
            rest=tl.sum(derivatives),
            untempered_rest=tl.sum(exponentials),
            distance=tl.sum(distances) if ACCEPTANCE else tl.zeros_like(own_value),
            target_value=own_value,
            log_overlap=_log_total(overlaps[0], overlaps[1]) if ACCEPTANCE else tl.zeros_like(own_value),
            log_below=_log_total(overlaps[0], overlaps[2]) if ACCEPTANCE else tl.zeros_like(own_value),
        )
        store_fields(sums + index, count, index < count, totals)
