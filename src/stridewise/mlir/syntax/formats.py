"""The custom syntax of ops, in the manner of MLIR's own assembly formats.

    %  %*    an operand; a list of them      {}        attributes, if there are any
    T  T*    the next operands' types        $name     an attribute
    R  R*    the next results' types         @name     an attribute that is a symbol
    T->R     a function type                 [name]    a list of integers and operands
    _  _*    types that say nothing new      (? ... ?) present if its first item is
    %second  the operand at position 1       =name     sets a unit attribute
                                             #name     an attribute that is a bare integer

Any other word stands for itself. Arithmetic, structured ops, functions and loops have too regular
or too odd a syntax for this table, and a method each in `parser`.
"""

TERMINATORS = [
    "func.return", "linalg.yield", "scf.condition", "scf.yield", "tensor.yield", "tm_tensor.yield",
    "tosa.yield",
]  # fmt: skip

_SLICE = "[static_offsets] [static_sizes] [static_strides] {}"
_TILES = (
    "(? outer_dims_perm = $outer_dims_perm ?) inner_dims_pos = $inner_dims_pos"
    " inner_tiles = [static_inner_tiles] into %second {} : T -> R"
)
_PACK = "% (? padding_value ( % : _ ) ?) " + _TILES
_UNPACK = "% " + _TILES
_AFFINE = "$map ( %* ) (? [ %* ] ?) {}"

FORMATS = {
    **dict.fromkeys(TERMINATORS, "{} (? %* : T* ?)"),
    "builtin.module": "(? @sym_name ?) (? attributes {} ?) REGION",
    "func.call": "@callee ( %* ) {} : T->R",
    "affine.apply": _AFFINE,
    "affine.max": _AFFINE,
    "affine.min": _AFFINE,
    "arith.constant": "{} $value",
    "cf.assert": "% , $msg {}",
    "linalg.index": "#dim {} : R",
    "linalg.pack": _PACK,
    "linalg.unpack": _UNPACK,
    "ml_program.global": (
        "(? private ?) (? public ?) (? nested ?) (? mutable =is_mutable ?)"
        " @sym_name (? ( $value ) ?) : _ {}"
    ),
    "ml_program.global_load": "@global : R {}",
    "ml_program.global_load_const": "@global : R {}",
    "scf.condition": "( % ) {} (? %* : _* ?)",
    "scf.if": "% (? -> R* ?) REGION (? else REGION ?) {}",
    "tensor.bitcast": "% {} : T to R",
    "tensor.cast": "% {} : T to R",
    "tensor.collapse_shape": "% $reassociation {} : T into R",
    "tensor.concat": "dim ( $dim ) %* {} : T->R",
    "tensor.dim": "{} % , % : T",
    "tensor.empty": "( %* ) {} : R",
    "tensor.expand_shape": (
        "% $reassociation (? output_shape [static_output_shape] ?) {} : T into R"
    ),
    "tensor.extract": "% [ %* ] {} : T",
    "tensor.extract_slice": f"% {_SLICE} : T to R",
    "tensor.from_elements": "%* {} : R",
    "tensor.gather": "% [ % ] gather_dims ( $gather_dims ) (? unique ?) {} : T->R",
    "tensor.generate": "%* REGION {} : R",
    "tensor.insert": "% into % [ %* ] {} : R",
    "tensor.insert_slice": f"% into % {_SLICE} : T into R",
    "tensor.pack": _PACK,
    "tensor.pad": "% (? nofold ?) low [static_low] high [static_high] REGION {} : T to R",
    "tensor.rank": "% {} : T",
    "tensor.reshape": "% ( % ) {} : T->R",
    "tensor.scatter": "% into % [ % ] scatter_dims ( $scatter_dims ) (? unique ?) {} : T->R",
    "tensor.splat": "% (? [ %* ] ?) {} : R",
    "tensor.unpack": _UNPACK,
}

PREDICATES = {
    "arith.cmpi": ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"],
    "arith.cmpf": [
        "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord",
        "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
    ],
}  # fmt: skip
"""Each comparison's predicates, in the order of their numbers in generic syntax."""
