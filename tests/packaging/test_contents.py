"""What the five distributions hold and require. Nothing is compiled or downloaded."""

import ast
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.metadata import Metadata
from packaging.utils import canonicalize_name

PLUGINS = ("cuda", "rocm", "xla", "xpu")
BUNDLED = ("core", "kits", "attention_backends", "plugins/cpu", "plugins/triton")
JUNK = ("__pycache__/stale.cpython-311.pyc", "_native.cpython-311-x86_64-linux-gnu.so")
# Imported but not required: torch and pydantic each pin their own.
BROUGHT_BY_OTHERS = {"triton", "pydantic_core"}
APART = {"amdsmi": ["amdsmi"], "pynvml": ["nvidia-ml-py"], "pyzes": ["pyzes"]}  # See the Makefile.


def files_under(folder, *parts):
    paths = (path for part in parts for path in (folder / part).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in paths if not str(path).endswith(JUNK)}


def build(project, kind, folder):
    settings = tomllib.loads((project / "pyproject.toml").read_text())
    backend = settings["build-system"]["build-backend"]
    script = f"import sys, {backend} as backend; backend.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-P", "-c", script, folder], cwd=project, check=True)
    (built,) = folder.glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return built


@pytest.fixture(scope="module")
def sdists(source, tmp_path_factory):
    """Each sdist unpacked, by its plugin's name or "engine", from a tree that has been used."""
    for package in ("plugins/cpu/engine_cpu", "plugins/cuda/engine_cuda"):
        (source / package / "__pycache__").mkdir()
        for junk in JUNK:
            (source / package / junk).touch()
    (source / "notes.txt").touch()
    projects = {"engine": source} | {name: source / "plugins" / name for name in PLUGINS}
    unpacked = {}
    for name, project in projects.items():
        folder = tmp_path_factory.mktemp(name)
        with tarfile.open(build(project, "sdist", folder)) as archive:
            archive.extractall(folder, filter="data")
        (unpacked[name],) = folder.glob("*/")
    return unpacked


def metadata(sdist):
    return Metadata.from_email((sdist / "PKG-INFO").read_text(), validate=True)


def test_the_root_sdist_holds_the_bundled_sources_and_nothing_else(source, sdists):
    held = {
        str(p.relative_to(sdists["engine"])) for p in sdists["engine"].rglob("*") if p.is_file()
    }
    sources = files_under(source, *BUNDLED) - {"plugins/cpu/native/.clang-format"}
    assert held == sources | {"LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugins_sdist_builds_a_typed_wheel_with_its_entry_point(source, sdists, name, tmp_path):
    with zipfile.ZipFile(build(sdists[name], "wheel", tmp_path)) as wheel:
        held = {file for file in wheel.namelist() if ".dist-info/" not in file}
        (licence,) = (file for file in wheel.namelist() if file.endswith("/LICENSE"))
        assert wheel.read(licence) == (source / "LICENSE").read_bytes()
        (points,) = (file for file in wheel.namelist() if file.endswith("entry_points.txt"))
        assert wheel.read(points).decode() == f"[engine.plugins.v1]\n{name} = engine_{name}\n"
    assert held == files_under(source / "plugins" / name, f"engine_{name}")
    assert f"engine_{name}/py.typed" in held


def test_all_share_one_version_and_none_asks_an_index_for_another(sdists):
    everything = [metadata(sdist) for sdist in sdists.values()]
    assert len({each.version for each in everything}) == 1
    for each in everything:
        assert all([each.summary, each.description, each.requires_python, each.classifiers])
        assert (each.license_expression, each.license_files) == ("Apache-2.0", ["LICENSE"])
        assert not [need for need in each.requires_dist if need.name.startswith("engine")]


def imported_libraries(folder):
    modules = set()
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return {top for top in tops if not top.startswith("engine")} - BROUGHT_BY_OTHERS


def test_requirements_are_what_the_sources_import(sdists):
    providers = packages_distributions() | APART

    def imported(name):
        return {canonicalize_name(providers[top][0]) for top in imported_libraries(sdists[name])}

    def required(name):
        return {canonicalize_name(need.name) for need in metadata(sdists[name]).requires_dist}

    assert imported("engine") == required("engine")
    for name in PLUGINS:
        assert imported(name) <= required(name) | required("engine")
