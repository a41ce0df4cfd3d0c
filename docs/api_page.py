"""The plugin API's reference, from the signatures and docstrings of its public names."""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import engine.graph
import engine.plugin
import engine_triton

# The modules of the API in reading order. Any other that has a public name comes last.
READING_ORDER = (
    "platform",
    "config",
    "errors",
    "device",
    "ops",
    "weights",
    "attention",
    "attention_backend",
    "graphs",
    "arrays",
)


def api_page() -> Iterator[str]:
    sources = _sources(engine.plugin) | _sources(engine.graph)
    for module in dict.fromkeys(["hookspecs", *READING_ORDER, *sources]):
        if entries := list(_entries(engine.plugin, module, sources)):
            title = "hooks" if module == "hookspecs" else module.replace("_", " ")
            yield f"## {title.capitalize()}"
            yield from filter(None, [ast.get_docstring(ast.parse(sources[module])), *entries])
    yield from ("## For GPUs: `engine_triton`", inspect.cleandoc(str(engine_triton.__doc__)))
    sources = _sources(engine_triton)
    for module in dict.fromkeys(["platform", *sources]):
        yield from filter(None, _entries(engine_triton, module, sources))


def _sources(package: ModuleType) -> dict[str, str]:
    files = sorted(Path(package.__path__[0]).glob("[a-z]*.py"))
    return {path.stem: path.read_text("utf-8") for path in files}


def _entries(package: ModuleType, module: str, sources: dict[str, str]) -> Iterator[str]:
    """A heading, a signature and a description for each public name or hook of one module."""
    for node, text in _documented(ast.parse(sources[module]).body, sources[module]):
        hook = module == "hookspecs" and isinstance(node, ast.FunctionDef)
        if hook or _name(node) in package.__all__:
            yield from (f"### `{_name(node)}`", f"```python\n{_signature(node)}\n```", text)
            if isinstance(node, ast.ClassDef):
                yield "\n".join(_members(node, sources[module], sources))


def _documented(body: list[ast.stmt], source: str) -> Iterator[tuple[ast.stmt, str]]:
    """Each statement with its docstring, the string below it, or the comment beside it."""
    lines = source.splitlines()
    for node, after in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node, ast.get_docstring(node) or ""
        elif isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            yield node, inspect.cleandoc(str(after.value.value))
        elif (above := lines[node.lineno - 2].strip()).startswith("# "):
            yield node, above.removeprefix("# ")
        else:
            yield node, lines[node.lineno - 1].partition("  # ")[2]


def _members(cls: ast.ClassDef, source: str, sources: dict[str, str]) -> Iterator[str]:
    for node, text in _documented(cls.body, source):
        name = _name(node)
        if name and (name == "__init__" or not name.startswith("_")):
            marks = {ast.unparse(mark) for mark in getattr(node, "decorator_list", ())}
            notes = {"abstractmethod": "required", "property": "property"}
            notes["classmethod"] = "class method"
            note = "".join(f" (**{word}**)" for mark, word in notes.items() if mark in marks)
            paragraphs = "\n\n  ".join(" ".join(p.split()) for p in text.split("\n\n"))
            signature = _signature(node).removeprefix("def ")
            yield f"- `{signature}`{note}" + (f": {paragraphs}" if text else "")
    # A base that is not public shows its members here.
    hidden = {ast.unparse(base) for base in cls.bases} - set(engine.plugin.__all__)
    for other in sources.values():
        for base in ast.parse(other).body:
            if isinstance(base, ast.ClassDef) and base.name in hidden:
                yield f"\n{ast.get_docstring(base)}\n"
                yield from _members(base, other, sources)


def _name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def _signature(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef():
            arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls")
            result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            return f"def {node.name}({arguments.removeprefix(', ')}){result}"
        case ast.ClassDef():
            return "".join(f"@{ast.unparse(m)}\n" for m in node.decorator_list) + (
                f"class {node.name}({', '.join(map(ast.unparse, node.bases))})".removesuffix("()")
            )
        case ast.AnnAssign(value=ast.Call(func=ast.Name(id="setting"))):
            return f"{_name(node)}: {ast.unparse(node.annotation)}"  # cli.md has the rest.
        case ast.Assign(value=ast.Tuple()) if _name(node) in engine.plugin.__all__:
            return f"{_name(node)} = {getattr(engine.plugin, _name(node))}"
    return ast.unparse(node)
