"""Index expressions: integer polynomials over bounded variables, quotients, remainders and minima.

Sizes, coordinates and addresses are all an `Index`. Constants stay Python integers, and every
variable carries its range, so the operators simplify as they build: `(4*i + j) // 4` is `i` when
`j < 4`. Division rounds down. Divisors are sizes; one that is zero at run time counts as one, so
nothing traps and ranges still hold, but `n*i // n` has by then become `i`.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from stridewise.support.forking import cached_property
from stridewise.support.interning import Interned

Index: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Index, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

MAX_SIZE = 1 << 47
"""The bound of a size that declares none: no address space holds more elements."""


class Expr(Interned):
    """An index that is not a constant."""

    @property
    def operands(self) -> tuple[Index, ...]:
        return self.fields

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """An inclusive interval that holds every value."""
        return self._interval()

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*map(variables, self.operands))

    @cached_property
    def rank(self) -> tuple[int, int]:
        """A total order, the same in every process, that puts an expression after its parts."""
        parts = [_rank(x) for x in self.operands]
        label = zlib.crc32(self._label().encode())
        return 1 + max(depth for depth, _ in parts), hash((label, *parts))

    def _label(self) -> str:
        return type(self).__name__

    def _interval(self) -> tuple[int, int]:
        raise AssertionError("every kind of expression has its own rule")

    def __add__(self, other: Index) -> Index:
        if other == 0:
            return self
        return _polynomial(itertools.chain(terms(self).items(), terms(other).items()))

    def __mul__(self, other: Index) -> Index:
        if other == 1:
            return self
        pairs = itertools.product(terms(self).items(), terms(other).items())
        return _polynomial((_times(m, n), a * b) for (m, a), (n, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        return divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: Index) -> Index:
        return divide(dividend, self)[0]

    def __mod__(self, divisor: Index) -> Index:
        return divide(self, divisor)[1]

    def __rmod__(self, dividend: Index) -> Index:
        return divide(dividend, self)[1]


class Atom(Expr):
    """A factor of a polynomial's term."""


class Var(Atom):
    """An integer from `low` to `high`, inclusive. The bounds may depend on other variables."""

    name: str
    low: Index
    high: Index

    @property
    def extent(self) -> Index:
        return self.high - self.low + 1

    @property
    def operands(self) -> tuple[Index, ...]:
        return self.low, self.high

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset([self])

    def _label(self) -> str:
        return f"{type(self).__name__} {self.name}"

    def _interval(self) -> tuple[int, int]:
        low = bounds(self.low)[0]
        return low, max(low, bounds(self.high)[1])

    def __repr__(self) -> str:
        return self.name


class Symbol(Var):
    """A size that is known only when the program is called."""


class Div(Atom):
    dividend: Index
    divisor: Index

    def _interval(self) -> tuple[int, int]:
        corners = [x // max(d, 1) for x in bounds(self.dividend) for d in bounds(self.divisor)]
        return min(corners), max(corners)

    def __repr__(self) -> str:
        return f"({_grouped(self.dividend)} // {_grouped(self.divisor)})"


class Mod(Atom):
    dividend: Index
    divisor: Index

    def _interval(self) -> tuple[int, int]:
        low, high = bounds(self.dividend)
        limit = max(bounds(self.divisor)[1], 1) - 1
        return 0, min(limit, high) if low >= 0 else limit

    def __repr__(self) -> str:
        return f"({_grouped(self.dividend)} % {_grouped(self.divisor)})"


class Min(Atom):
    """The lesser of two indices. A maximum is the negated minimum of negations."""

    left: Index
    right: Index

    def _interval(self) -> tuple[int, int]:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        return min(a, c), min(b, d)

    def __repr__(self) -> str:
        return f"min({self.left}, {self.right})"


class Sum(Expr):
    """A polynomial that is neither a constant nor a lone atom, with its terms in rank order."""

    summands: tuple[tuple[Monomial, int], ...]

    @property
    def operands(self) -> tuple[Index, ...]:
        parts: Iterator[tuple[Index, ...]] = ((c, *m) for m, c in self.summands)
        return tuple(itertools.chain.from_iterable(parts))

    def _interval(self) -> tuple[int, int]:
        low = high = 0
        for monomial, factor in self.summands:
            least = most = factor
            for atom in monomial:
                corners = [x * y for x in (least, most) for y in atom.bounds]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    def __repr__(self) -> str:
        texts = (
            "*".join([str(factor), *map(str, monomial)]).removeprefix("1*")
            for monomial, factor in reversed(self.summands)
        )
        return " + ".join(texts).replace("+ -1*", "- ").replace("+ -", "- ")


def _rank(x: Index) -> tuple[int, int]:
    # Doubled because Python hashes -1 like -2, which would tie `min(x, -1)` with `min(x, -2)`.
    return (0, 2 * x) if isinstance(x, int) else x.rank


def _grouped(x: Index) -> str:
    return f"({x})" if isinstance(x, Sum) else str(x)


_serial = itertools.count()


def axis(extent: Index, name: str | None = None) -> Var:
    """A loop variable from 0 up to `extent`. Without a name, it differs from every other."""
    return Var(name or f"v{next(_serial)}", 0, extent - 1)


def bounds(x: Index) -> tuple[int, int]:
    return (x, x) if isinstance(x, int) else x.bounds


def variables(x: Index) -> frozenset[Var]:
    return frozenset() if isinstance(x, int) else x.variables


def atoms(x: Index) -> Iterator[Atom]:
    """Every atom in `x`, each after those inside it."""
    if isinstance(x, Expr) and not isinstance(x, Var):
        for operand in x.operands:
            yield from atoms(operand)
    if isinstance(x, Atom):
        yield x


def terms(x: Index) -> Terms:
    if isinstance(x, Sum):
        return dict(x.summands)
    if isinstance(x, Atom):
        return {(x,): 1}
    assert isinstance(x, int), x
    return {(): x} if x else {}


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def ceil_div(x: Index, divisor: Index) -> Index:
    return (x + divisor - 1) // divisor


def round_up(x: Index, multiple: int) -> Index:
    return ceil_div(x, multiple) * multiple


def minimum(a: Index, b: Index) -> Index:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return Min(*sorted((a, b), key=_rank))


def maximum(a: Index, b: Index) -> Index:
    return -minimum(-a, -b)


def clamp(x: Index, low: Index, high: Index) -> Index:
    return maximum(minimum(x, high), low)


def linear_in(x: Index, atom: Atom) -> tuple[Index, Index]:
    """Write `x` as `slope * atom + rest`. The atom may still be nested inside either."""
    slope = _polynomial((_without(m, (atom,)), c) for m, c in terms(x).items() if atom in m)
    return slope, _polynomial((m, c) for m, c in terms(x).items() if atom not in m)


def substitute(x: Index, values: Mapping[Any, Index]) -> Index:
    """Replace atoms, all at once, and simplify under the ranges of what replaces them."""
    if isinstance(x, int | Var) or not values:
        replacement: Index = values.get(x, x)
        return replacement
    affected = frozenset().union(*(atom.variables for atom in values))
    done: dict[Expr, Index] = dict(values)

    def visit(x: Index) -> Index:
        if isinstance(x, int) or affected.isdisjoint(x.variables):
            return x
        if x not in done:
            done[x] = rebuilt(x)
        return done[x]

    def rebuilt(x: Expr) -> Index:
        match x:
            case Sum(summands):
                parts = ((terms(product(map(visit, m))), c) for m, c in summands)
                return rejoin(_polynomial((m, a * c) for part, c in parts for m, a in part.items()))
            case Div(dividend, divisor) | Mod(dividend, divisor):
                quotient, remainder = divide(visit(dividend), visit(divisor))
                return remainder if isinstance(x, Mod) else quotient
            case Min(left, right):
                return minimum(visit(left), visit(right))
        return x

    return visit(x)


def evaluate(x: Index, values: Mapping[Any, Any], least: Callable[..., Any] = min) -> Any:
    """The value of `x`. Variables may be arrays, with `least=numpy.minimum`."""
    match x:
        case int():
            return x
        case Var():
            return values[x]
        case Sum(summands):
            return sum(c * math.prod(evaluate(a, values, least) for a in m) for m, c in summands)
    a, b = (evaluate(operand, values, least) for operand in x.operands)
    if isinstance(x, Min):
        return least(a, b)
    divisor = b + (b == 0)  # Zero counts as one, in arrays too.
    return a // divisor if isinstance(x, Div) else a % divisor


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda atom: atom.rank)) if a and b else a or b


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for factor in factors:
        rest.remove(factor)
    return tuple(rest)


def _polynomial(summands: Iterable[tuple[Monomial, int]]) -> Index:
    total: Terms = {}
    for monomial, factor in summands:
        total[monomial] = total.get(monomial, 0) + factor
    kept = [term for term in total.items() if term[1]]
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum(tuple(sorted(kept, key=lambda t: (len(t[0]), [atom.rank for atom in t[0]]))))


# Division


@functools.lru_cache(maxsize=1 << 14)
def divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    """The quotient and the remainder, in the simplest form that the ranges allow."""
    if divisor == 1 or bounds(divisor)[1] == 0:
        return x, 0
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    assert bounds(divisor)[1] > 0, f"the divisor {divisor} is not a size"
    whole, rest = _take_multiples(x, divisor)
    guess = bounds(rest)[0] // divisor if isinstance(divisor, int) else 0
    for quotient in (guess, guess - 1):
        if within(rest - quotient * divisor, divisor):
            return whole + quotient, rest - quotient * divisor
    for factor, high, low in digits(rest, divisor):
        quotient_, remainder = divide(high, _take_multiples(divisor, factor)[0])
        return whole + quotient_, remainder * factor + low
    match rest:
        case Div(inner, first):
            return whole + inner // (first * divisor), Mod(rest, divisor)
        case Mod(inner, period):
            count, misfit = _take_multiples(period, divisor)
            if misfit == 0:
                return whole + inner // divisor % count, inner % divisor
    return whole + Div(rest, divisor), Mod(rest, divisor)


def digits(x: Index, size: Index) -> Iterator[tuple[int, Index, Index]]:
    """Ways to write `x = factor*high + low`, with `factor` dividing `size`, `0 <= low < factor`."""
    common = math.gcd(*terms(size).values())
    factors = {math.gcd(common, c) for monomial, c in terms(x).items() if monomial}
    for factor in sorted(factors - {1}, reverse=True):
        high, low = _take_multiples(x, factor)
        if within(low, factor):
            yield factor, high, low


def _take_multiples(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Write `x = whole*divisor + rest`, by long division on the divisor's leading term."""
    lead, scale = list(terms(divisor).items())[-1]
    whole: Index = 0
    for _ in range(len(terms(x))):
        for monomial, factor in reversed(terms(x).items()):
            divisible = factor % scale == 0 or not monomial
            if (
                divisible
                and factor // scale
                and all(monomial.count(a) >= lead.count(a) for a in lead)
            ):
                step = _polynomial([(_without(monomial, lead), factor // scale)])
                whole, x = whole + step, x - step * divisor
                break
        else:
            break
    return whole, x


def rejoin(x: Index) -> Index:
    """Put digits together again: `x//n*n + x%n` is `x`, and `x//n%m*n + x%n` is `x % (n*m)`."""
    remainders = [a for monomial in terms(x) for a in monomial if isinstance(a, Mod)]
    for low in remainders:
        scale = linear_in(x, low)[0]
        high = low.dividend // low.divisor
        joins = [(high, low.dividend)] + [
            (other, low.dividend % (low.divisor * other.divisor))
            for other in remainders
            if other is not low and high % other.divisor is other
        ]
        for digit, joined in joins:
            shorter = x + scale * (joined - digit * low.divisor - low)
            if terms(digit).keys() - {()} <= _factors(x) and _divisions(shorter) < _divisions(x):
                return rejoin(shorter)
    return x


def _factors(x: Index) -> set[Monomial]:
    return {(atom,) for monomial in terms(x) for atom in monomial}


def _divisions(x: Index) -> int:
    return len({atom for atom in atoms(x) if isinstance(atom, Div | Mod)})


# Range proofs. Each returns True only for what holds at every point: False means "not proved".


def at_most(a: Index, b: Index) -> bool:
    (least_a, most_a), (least_b, most_b) = bounds(a), bounds(b)
    if most_a <= least_b or least_a > most_b:
        return most_a <= least_b
    return _nonnegative(b - a, _PROOF_DEPTH)


def within(x: Index, size: Index) -> bool:
    """Whether `0 <= x < size`."""
    return at_most(0, x) and (bounds(x)[1] < bounds(size)[0] or at_most(x + 1, size))


_PROOF_DEPTH = 10


@functools.lru_cache(maxsize=1 << 14)
def _nonnegative(x: Index, depth: int) -> bool:
    """Try the interval first, and then replace the outermost atom by its worst case."""
    low, high = bounds(x)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    atom = max((a for monomial in terms(x) for a in monomial), key=lambda a: a.rank)
    if atom.rank[0] == 1 and all(len(monomial) <= 1 for monomial in terms(x)):
        return False  # The interval of a linear form over a box is exact.
    slope, rest = linear_in(x, atom)

    def holds(bound: Index) -> bool:
        return _nonnegative(bound, depth - 1)

    rising = holds(slope)
    if atom in atoms(slope) or not (rising or holds(-slope)):
        return False
    match atom:
        case Var(_, least, most):
            return holds(slope * (least if rising else most) + rest)
        case Min(left, right):
            return (all if rising else any)(holds(slope * side + rest) for side in (left, right))
        case Mod(_, divisor) if bounds(divisor)[0] > 0:
            return holds(rest if rising else slope * (divisor - 1) + rest)
        case Div(dividend, divisor) if bounds(divisor)[0] > 0:
            # Scaled by the divisor, the quotient lies within divisor - 1 below the dividend.
            scaled = dividend - divisor + 1 if rising else dividend
            if holds(slope * scaled + rest * divisor + divisor - 1):
                return True
    low, high = atom.bounds
    return holds(slope * (low if rising else high) + rest)
