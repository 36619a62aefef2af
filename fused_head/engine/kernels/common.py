"""Constants and arithmetic that the kernels share."""

import triton
import triton.language as tl

from ..stats import TileSums

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
# The logit of a column that is left out. It is finite so that exp(u) * u is 0 there, not NaN.
ABSENT = tl.constexpr(-1e20)
# How many nats a logit may lie above the target's before it replaces the target as the base of the exponentials.
HEADROOM = tl.constexpr(20.0)
TILE_SUMS = tl.constexpr(len(TileSums._fields))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter multiplies the bit patterns of bf16, and its float32 sums depend on a row's place.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        return sums + tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    elif a.dtype == tl.float32:
        # Three products of split operands carry float32's precision. Each block is summed apart before it is
        # added, which rounds less than one long float32 sum.
        return tl.dot(a, b, sums, input_precision="tf32x3")
    else:
        return tl.dot(a, b, sums)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to float32, which the hardware's tanh is not: a cap of 30 multiplies the error by 30."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return tl.where(square < 0.0625, tl.fma(series * square, x, x), 1 - 2 / (1 + tl.exp2(x * (2 * LOG2E))))


@triton.jit
def base_of(maximum: tl.tensor, target: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    return tl.where((maximum - target) * multiplier > HEADROOM, maximum, target)


@triton.jit
def floored(z: tl.tensor) -> tl.tensor:
    """-inf as ABSENT. Unlike `tl.maximum`, this keeps a NaN."""
    return tl.where(z < ABSENT, ABSENT, z)


@triton.jit
def load_fields(table: tl.tensor, stride: tl.tensor, inside: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """The fields of a named tuple, from a table with a row for each. The compiler drops those that are not used."""
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (tl.load(table + field * tl.cast(stride, tl.int64), inside, 0.0),)
    return fields


@triton.jit
def store_fields(table: tl.tensor, stride: tl.tensor, inside: tl.tensor, fields: tl.tuple) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(table + field * tl.cast(stride, tl.int64), fields[field], inside)
