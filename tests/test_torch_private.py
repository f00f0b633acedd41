"""PyTorch's private names may change in any release, so only `torch_private` spells them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stridewise

PACKAGE = Path(stridewise.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def private_members(*samples):
    return {name for x in samples for name in dir(x) if PRIVATE.fullmatch(name)}


MEMBERS = private_members(
    torch.zeros(1),
    torch.zeros(1).untyped_storage(),
    torch.nn.Module(),
    torch.ops.aten.add.Tensor,
    torch.export.ExportedProgram,
    torch.fx.Tracer,
) - {"_name", "_values"}  # Our own strings use these as suffixes.


def is_private_path(path):
    root, *rest = path.split(".")
    return root == "torch" and "aten" not in rest and any(map(PRIVATE.fullmatch, rest))


def private_names(source):
    """Imports, paths from torch, and members of torch's objects, also where spelled as strings."""
    nodes = [*ast.walk(ast.parse(source))]
    imported = {"torch": "torch"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {x.asname or x.name: prefix + x.name for x in node.names}
    found = {*filter(is_private_path, imported.values())}
    for node in nodes:
        match node:
            case ast.Attribute(value, name) if PRIVATE.fullmatch(name):
                root, _, rest = ast.unparse(node).partition(".")
                path = f"{imported.get(root, root)}.{rest}"
                is_inherited = ast.unparse(value) in ("self", "super()")
                if is_private_path(path) or (name in MEMBERS and not is_inherited):
                    found.add(path)
            case ast.Constant(str(text)) if text in MEMBERS or is_private_path(text):
                found.add(text)
    return found


def test_only_torch_private_names_them():
    files = [x for x in PACKAGE.rglob("*.py") if x.parent.name != "torch_private"]
    found = {str(x.relative_to(PACKAGE)): private_names(x.read_text()) for x in files}
    assert "api.py" in found
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._ops import OpOverload",
        "from torch.utils import _pytree as pytree",
        "from torch.nn.modules import module as m; m._global_forward_hooks",
        "torch._C._is_tracing()",
        "tensor._version",
        "self.model._parameters",
        "getattr(node.target, '_opname', '')",
        "logging.getLogger('torch._export')",
    ],
)
def test_each_spelling_is_found(source):
    assert private_names(source)


def test_aten_ops_and_overrides_are_allowed():
    assert not private_names("torch.ops.aten._unsafe_index(x); super()._apply(f); row._replace()")


def test_eager_names_import_nothing_more_of_torch():
    script = (
        "import sys, torch; before = {*sys.modules}; import stridewise.torch_private; "
        "print([x for x in sys.modules.keys() - before if not x.startswith('stridewise')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
