"""The modules of the package import one another in one direction only."""

import graphlib

import grimp


def test_no_modules_import_each_other() -> None:
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("stridewise", cache_dir=None)
    imports = {x: graph.find_modules_directly_imported_by(x) for x in graph.modules}
    assert "stridewise.saving.recompile" in imports["stridewise.saving.model_file"]  # A late one.
    graphlib.TopologicalSorter(imports).prepare()  # Its error names a cycle.
