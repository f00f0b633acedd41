"""All reasoning about indices: expressions and their ranges, transform chains, strides, diffs."""

from stridewise.coords.expr import (
    MAX_SIZE,
    Expr,
    Index,
    Shape,
    Symbol,
    Var,
    at_most,
    atoms,
    axis,
    bounds,
    ceil_div,
    clamp,
    evaluate,
    maximum,
    minimum,
    product,
    round_up,
    substitute,
    variables,
    within,
)
from stridewise.coords.strides import stride, vector_length
from stridewise.coords.transforms import (
    Chain,
    Check,
    Map,
    Transform,
    dims,
    flatten,
    unflatten,
    unproved,
)
