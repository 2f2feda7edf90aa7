"""The source has no import circles, and a wheel gets all of it."""

import graphlib
import tomllib

import grimp

from samples import ROOT

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def test_every_package_is_listed():
    found = {
        ".".join([name, *file.parent.relative_to(ROOT / folder).parts])
        for name, folder in SETUPTOOLS["package-dir"].items()
        for file in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(SETUPTOOLS["packages"])


def test_no_module_imports_itself_through_others():
    """Imports inside functions and behind TYPE_CHECKING count too."""
    graph = grimp.build_graph(*SETUPTOOLS["package-dir"], cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
