"""Which line of the user's code each op came from."""

from __future__ import annotations

import os
import re
import traceback
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from stridewise.frontend.fallback import name_of
from stridewise.ir.program import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_THE_USERS = (torch.__path__[0] + os.sep, __file__.rpartition("frontend")[0], "<eval_with_key>")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_the_users(path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return not (is_standard or path.startswith(_NOT_THE_USERS))


def users_line() -> str:
    """Where the user's code is running now, as the end of a sentence."""
    frames = (x for x in traceback.extract_stack()[::-1] if is_the_users(x.filename))
    return next((f" at {x.filename}:{x.lineno}" for x in frames), "")


def record_innermost_lines() -> None:
    """Call this while tracing. Left alone, the tracer keeps only the frames named `forward`."""

    def innermost(frames: traceback.StackSummary) -> traceback.StackSummary:
        users = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        return traceback.StackSummary.from_list(users[-1:])

    mode: Any = get_proxy_mode()
    if mode:
        mode.tracer._filter_traceback_frames = innermost


def frames_of(node: torch.fx.Node) -> list[tuple[str, int]]:
    """The user's files and lines that led to `node`, outermost first."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(path, int(line)) for path, line in frames if not path.startswith(_NOT_THE_USERS)]


def origin_of(node: torch.fx.Node) -> Origin:
    lines = [f"{path}:{line}" for path, line in frames_of(node)]
    name = getattr(node.target, "_opname", None) or name_of(node.target, node.args)
    return Origin(name, lines[-1] if lines else "", _module_of(node))


def _module_of(node: torch.fx.Node) -> str:
    stack = [*(node.meta.get("nn_module_stack") or {"": ("", "")}).values()]
    (_, outermost), (path, _) = stack[0], stack[-1]
    is_wrapped = outermost == "torch.nn.modules.module.Module"  # As `capture` does to a model.
    return str(path.partition(".")[2] if is_wrapped else path)
