"""PyTorch's private names for tracing `scan`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._higher_order_ops.scan import ScanOp


def scan_operands(change: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Apply `change` to the operands of each `scan` that is called within the block.

    Dynamo calls the op with the model's function modes off, and its tracer fails on a real tensor.
    """
    original: Any = ScanOp.__call__

    def call(op: Any, body: Any, *operands: Any, **named: Any) -> Any:
        return original(op, body, *change(operands), **named)

    return mock.patch.object(ScanOp, "__call__", call)
