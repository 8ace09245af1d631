"""`lint-imports` keeps the packages in layers. This keeps the files in them free of cycles."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("saage", cache_dir=None)  # TYPE_CHECKING and inner imports too
    graph.remove_import(importer="saage", imported="saage.api")  # loaded on first use
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # a CycleError names the files
    assert order.index("saage.runs.records") < order.index("saage.engine.node")
