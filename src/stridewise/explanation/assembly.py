"""A kernel's machine code as text, and what its innermost loops are made of."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from stridewise.explanation.accesses import Json

_NOT_CODE = re.compile(r"\s+\.|\s*($|//|#|;)")  # Directives, blank lines and comments.
_LABEL = re.compile(r"([\w.$]+):")
_INSTRUCTION = re.compile(r"\s+(?:@\S+\s+)?([a-z][\w.:]*)")  # PTX puts a predicate first.
_JUMP = re.compile(r"\s+(jmp|b|bra(\.uni)?|s_branch)\s")  # On x86, Arm, NVIDIA and AMD.
_STACK = re.compile(r"\(%rsp|\[sp\b|\b(ld|st)\.local|\bscratch_(load|store)")


def assembly_data(text: str) -> Json:
    """The loops come longest first, each with its first and last line, counted from 0."""
    code = text.partition(".amdgpu_metadata")[0].expandtabs(8)
    lines = [line.rstrip() for line in code.splitlines() if not _NOT_CODE.match(line)]
    loops = [_loop(lines, *ends) for ends in _innermost_loops(lines)]
    loops.sort(key=lambda loop: -sum(loop["instructions"].values()))
    return {"assembly": "\n".join(lines), "inner_loops": loops}


def _innermost_loops(lines: Sequence[str]) -> list[tuple[int, int]]:
    """The spans from a label to a conditional branch back to it, with no such span inside.

    A loop that can be left halfway is usually the head of an outer loop, so it is a last resort.
    """
    labels = {found[1]: i for i, line in enumerate(lines) if (found := _LABEL.match(line))}
    words = (re.findall(r"[\w.$]+", re.split(r"//|;", line)[0]) or [""] for line in lines)
    branches = {i: labels[x[-1]] for i, x in enumerate(words) if labels.get(x[-1], i) != i}
    whole: list[tuple[int, int]] = []
    left_halfway: list[tuple[int, int]] = []
    for last, first in branches.items():
        inside = {i: branches[i] for i in range(first, last) if i in branches}
        if first < last and not _JUMP.match(lines[last]) and all(i < x for i, x in inside.items()):
            is_whole = all(x < last for x in inside.values())
            (whole if is_whole else left_halfway).append((first, last))
    return whole or left_halfway


def _loop(lines: Sequence[str], first: int, last: int) -> Json:
    body = lines[first : last + 1]
    mnemonics = Counter(found[1] for line in body if (found := _INSTRUCTION.match(line)))
    return {
        "first": first,
        "last": last,
        "instructions": dict(mnemonics.most_common()),
        "stack_accesses": sum(bool(_STACK.search(line)) for line in body),
    }
