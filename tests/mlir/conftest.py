import pytest

pytest.register_assert_rewrite("mlir.upstream")

from mlir.upstream import Upstream  # noqa: E402


@pytest.fixture(scope="session")
def upstream(tool) -> Upstream:
    return Upstream(tool("mlir-opt-22"), tool("mlir-runner-22"))
