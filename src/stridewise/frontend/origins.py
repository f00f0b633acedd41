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
from stridewise.support.source_files import is_pythons_own
from stridewise.torch_private import op_name
from stridewise.torch_private.export import set_traceback_filter

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_THE_USERS = (torch.__path__[0] + os.sep, __file__.rpartition("frontend")[0], "<eval_with_key>")


def users_line() -> str:
    """The line of the user's code that is running, as " at file:line", or ""."""
    for frame in reversed(traceback.extract_stack()):
        if not (is_pythons_own(frame.filename) or frame.filename.startswith(_NOT_THE_USERS)):
            return f" at {frame.filename}:{frame.lineno}"
    return ""


def record_innermost_lines() -> None:
    """Make the running tracer keep the user's innermost frame, not only those named `forward`."""

    def innermost(frames: traceback.StackSummary) -> traceback.StackSummary:
        users = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        return traceback.StackSummary.from_list(users[-1:])

    mode: Any = get_proxy_mode()
    if mode:
        set_traceback_filter(mode.tracer, innermost)


def innermost_frame() -> str:
    """The user's frame that is running, as the tracer would record it."""
    frames = (x for x, _ in traceback.walk_stack(None))
    frame = next((x for x in frames if not x.f_code.co_filename.startswith(_NOT_THE_USERS)), None)
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}' if frame else ""


def frames_of(node: torch.fx.Node) -> list[tuple[str, int]]:
    """The user's files and lines that led to `node`, outermost first."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(path, int(line)) for path, line in frames if not path.startswith(_NOT_THE_USERS)]


def origin_of(node: torch.fx.Node) -> Origin:
    lines = [f"{path}:{line}" for path, line in frames_of(node)]
    name = op_name(node.target) or name_of(node.target, node.args)
    return Origin(name, lines[-1] if lines else "", _module_of(node))


def _module_of(node: torch.fx.Node) -> str:
    stack = [*(node.meta.get("nn_module_stack") or {"": ("", "")}).values()]
    (_, outermost), (path, _) = stack[0], stack[-1]
    is_wrapped = outermost == "torch.nn.modules.module.Module"  # `Trace` wraps the model in one.
    return str(path.partition(".")[2] if is_wrapped else path)
