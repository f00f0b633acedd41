"""Exact 64-bit integer arithmetic, spelled in 32-bit nodes.

It relies on the IR's ops being total: sums wrap, and a shift by 32 or more, or by a negative
amount, shifts all bits out. A target whose own ops are not spells them safely itself.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.dtypes import DType, Kind, boolean, f64, i32, i64, u32
from stridewise.ir.scalar import Node, Op, apply, const, select
from stridewise.ir.signless import read_as

LEAST, GREATEST = -(1 << 31), (1 << 31) - 1
ZERO: Node = const(0, i32)
ONES: Node = const(-1, i32)
_HALF = 0xFFFF


def _unsigned(op: Op, a: Node, b: Node | int) -> Node:
    other = b if isinstance(b, Node) else const(b, i32)
    return read_as(apply(op, read_as(a, Kind.UINT), read_as(other, Kind.UINT)))


def below(a: Node, b: Node) -> Node:
    """`a < b`, as unsigned numbers."""
    return const(False, boolean) if b is ZERO else _unsigned(Op.LT, a, b)


def _is_shifted_out(x: Node, amount: Node | int) -> bool:
    count = getattr(amount, "value", amount)
    return x is ZERO or (isinstance(count, int) and not 0 <= count < 32)


def _left(x: Node, amount: Node | int) -> Node:
    return ZERO if _is_shifted_out(x, amount) else x if amount is ZERO else x << amount


def _right(x: Node, amount: Node | int) -> Node:
    if _is_shifted_out(x, amount):
        return ZERO
    return x if amount is ZERO else _unsigned(Op.SHR, x, amount)


def _times(a: Node, b: Node) -> Node:
    return ZERO if ZERO in (a, b) else a * b


def _upper_product(a: Node, b: Node) -> Node:
    """The upper half of an unsigned product, from 16-bit digits."""
    (a1, a0), (b1, b0) = ((_right(x, 16), x & _HALF) for x in (a, b))
    first = _times(a1, b0) + _right(_times(a0, b0), 16)
    second = _times(a0, b1) + (first & _HALF)
    return _times(a1, b1) + _right(first, 16) + _right(second, 16)


def _leading_zeros(x: Node) -> Node:
    """The count of leading zero bits, which is 31 for zero too."""
    count = ZERO
    for step in (16, 8, 4, 2, 1):
        count += select(_right(x, 32 - step - count).eq(0), const(step, i32), 0)
    return count


@dataclass(frozen=True)
class Limbs:
    """The lower and the upper 32 bits of an integer, each as an i32."""

    low: Node
    high: Node

    @staticmethod
    def of(x: Node) -> Limbs:
        """An integer or a bool of any width, extended or split."""
        low = x.to(i32)
        if x.dtype.bits == 64:
            return Limbs(low, (x >> 32).to(i32))
        return Limbs(low, low >> 31 if x.dtype.kind is Kind.INT else ZERO)

    def joined(self, dtype: DType) -> Node:
        return (self.high.to(i64) << 32 | self.low.bitcast(u32).to(i64)).to(dtype)

    @property
    def sign(self) -> Node:
        """All ones if the top bit is set, else zero."""
        return self.high >> 31

    def saturated(self, is_signed: bool) -> Node:
        """The nearest i32."""
        if not is_signed:
            return select(self.high.eq(0) & (self.low >= 0), self.low, GREATEST)
        return select(self.high.eq(self.low >> 31), self.low, self.sign ^ GREATEST)

    def bitwise(self, op: Op, other: Limbs) -> Limbs:
        def limb(a: Node, b: Node) -> Node:
            return ZERO if op is Op.AND and ZERO in (a, b) else apply(op, a, b)

        return Limbs(limb(self.low, other.low), limb(self.high, other.high))

    def flipped(self, mask: Node) -> Limbs:
        return Limbs(self.low ^ mask, self.high ^ mask)

    def negated(self, mask: Node = ONES) -> Limbs:
        """Negated where `mask` is all ones, and unchanged where it is zero."""
        return self if mask is ZERO else self.flipped(mask) - Limbs(mask, mask)

    def __add__(self, other: Limbs) -> Limbs:
        low = self.low + other.low
        return Limbs(low, self.high + other.high + below(low, other.low).to(i32))

    def __sub__(self, other: Limbs) -> Limbs:
        borrow = below(self.low, other.low).to(i32)
        return Limbs(self.low - other.low, self.high - other.high - borrow)

    def __mul__(self, other: Limbs) -> Limbs:
        crossed = _times(self.low, other.high) + _times(self.high, other.low)
        return Limbs(_times(self.low, other.low), _upper_product(self.low, other.low) + crossed)

    def equals(self, other: Limbs) -> Node:
        return self.low.eq(other.low) & self.high.eq(other.high)

    def is_less(self, other: Limbs, is_signed: bool) -> Node:
        upper = self.high < other.high if is_signed else below(self.high, other.high)
        return upper | self.high.eq(other.high) & below(self.low, other.low)

    def shifted_left(self, amount: Node) -> Limbs:
        moved = _right(self.low, 32 - amount) | _left(self.low, amount - 32)
        return Limbs(_left(self.low, amount), _left(self.high, amount) | moved)

    def shifted_right(self, amount: Node, is_signed: bool) -> Limbs:
        if is_signed:
            return self.flipped(self.sign).shifted_right(amount, False).flipped(self.sign)
        moved = _left(self.high, 32 - amount) | _right(self.high, amount - 32)
        return Limbs(_right(self.low, amount) | moved, _right(self.high, amount))

    def divided(self, divisor: Limbs, is_signed: bool) -> tuple[Limbs, Limbs]:
        """The truncated quotient and the remainder. Both are zero if the divisor is."""
        a, b = (self.sign, divisor.sign) if is_signed else (ZERO, ZERO)
        quotient = _unsigned_quotient(self.negated(a), divisor.negated(b)).negated(a ^ b)
        nothing = Limbs(ZERO, ZERO)
        is_void = divisor.equals(nothing)
        remainder = self - quotient * divisor
        return choose(is_void, nothing, quotient), choose(is_void, nothing, remainder)

    def to_float(self, dtype: DType, is_signed: bool) -> Node:
        """The nearest float, by one rounding to f32 or f64."""
        sign = self.sign if is_signed else ZERO
        size, exact = self.negated(sign), dtype.arithmetic
        low = size.low.bitcast(u32).to(exact)
        if exact == f64:
            value = size.high.bitcast(u32).to(f64) * 2.0**32 + low
        else:
            # The top 32 bits, and whether any is set below them, decide how it rounds.
            zeros = _leading_zeros(size.high)
            top = size.shifted_left(zeros)
            digits = (top.high | top.low.ne(0).to(i32)).bitcast(u32).to(exact)
            scale = _right(const(LEAST, i32), zeros).bitcast(u32).to(exact) * 2
            value = select(size.high.eq(0), low, digits * scale)
        return select(sign.ne(0), -value, value).to(dtype)

    @staticmethod
    def from_float(x: Node, is_signed: bool) -> Limbs:
        """`x` truncated. What the type cannot hold gives the least i64, as on x86."""
        x = x.to(x.dtype.arithmetic)
        is_held = (x >= -(2.0**63)) & (x < (2.0**63 if is_signed else 2.0**64))
        size = select(is_held, abs(x), 2.0**63)
        high = apply(Op.FLOOR, size * 2.0**-32)
        low = size - high * 2.0**32
        whole = Limbs(low.to(u32).bitcast(i32), high.to(u32).bitcast(i32))
        return whole.negated(select(x < 0, ONES, ZERO))


def choose(condition: Node, a: Limbs, b: Limbs) -> Limbs:
    return Limbs(select(condition, a.low, b.low), select(condition, a.high, b.high))


def _unsigned_quotient(n: Limbs, d: Limbs) -> Limbs:
    """`n // d`. Both a 32-bit and a 64-bit divisor come down to one `_short_quotient`."""
    is_short = d.high.eq(0)
    upper = _unsigned(Op.DIV, n.high, d.low)
    # A long divisor's top 32 bits give an estimate that is right, or one too large.
    zeros = _leading_zeros(d.high)
    halved = n.shifted_right(const(1, i32), False)
    dividend = choose(is_short, Limbs(n.low, n.high - upper * d.low), halved)
    lower = _short_quotient(dividend, select(is_short, d.low, d.shifted_left(zeros).high))
    estimate = _right(lower, 31 - zeros)
    least = Limbs(estimate - estimate.ne(0).to(i32), ZERO)
    is_more = ~(n - least * d).is_less(d, False)
    return choose(is_short, Limbs(lower, upper), Limbs(least.low + is_more.to(i32), ZERO))


def _short_quotient(n: Limbs, divisor: Node) -> Node:
    """`n // divisor`, if that fits 32 bits: Knuth's algorithm D with 16-bit digits."""
    zeros = _leading_zeros(divisor)
    n, divisor = n.shifted_left(zeros), _left(divisor, zeros)
    upper, lower = _right(divisor, 16), divisor & _HALF
    rest, quotient = n.high, ZERO
    for following in (_right(n.low, 16), n.low & _HALF):
        digit = _unsigned(Op.DIV, rest, upper)
        spare = rest - digit * upper
        for _ in range(2):  # With a divisor whose top bit is set, it is at most two too large.
            is_over = (spare <= _HALF) & below(spare << 16 | following, digit * lower)
            digit, spare = digit - is_over.to(i32), spare + select(is_over, upper, 0)
        rest = (rest << 16 | following) - digit * divisor
        quotient = _left(quotient, 16) | digit
    return quotient
