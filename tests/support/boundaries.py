"""Reading source for what import-linter cannot see. Each check returns the offending code."""

import ast
import re

import engine.plugin
import engine_triton

_PLATFORMS = {"cpu", "cuda", "rocm", "hip", "xpu", "xla", "tpu", "mps"}
_VENDOR = re.compile(r"(torch\.(backends\.|version\.)?(cuda|cudnn|hip|xpu|mps)|triton)(\.|$)")


def _imported(node):
    """The dotted names that a statement or an `import_module` call imports."""
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom(level=0):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        case ast.Call(args=[ast.Constant(value=str(name)), *_]):
            importer = ast.unparse(node.func).endswith(("import_module", "__import__"))
            return [name] if importer else []
    return []


def _strings(node):
    parts = node.elts if isinstance(node, ast.Tuple | ast.List | ast.Set) else [node]
    return {p.value for p in parts if isinstance(p, ast.Constant) and isinstance(p.value, str)}


def hardware_in_core(source):
    """Where source names a vendor's module, or asks which platform it has."""
    found = []
    for node in ast.walk(ast.parse(source)):
        compared = []
        match node:
            case ast.Compare():
                compared = [node.left, *node.comparators]
            case ast.MatchValue():
                compared = [node.value]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                compared = [node.func.value, *node.args]
        literals = set().union(*map(_strings, compared))
        asks = literals and any(ast.unparse(side).endswith("platform.name") for side in compared)
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else _imported(node)
        method = isinstance(node, ast.Attribute) and re.fullmatch(r"(is_)?(cuda|xpu)", node.attr)
        if asks or method or literals & _PLATFORMS or any(map(_VENDOR.match, names)):
            found.append(ast.unparse(node))
    return found


def trespasses(source, package):
    """Where a plugin's source goes past the public API, or patches it."""
    tree, found, borrowed = ast.parse(source), [], set()
    public = {"engine.plugin", *(f"engine.plugin.{name}" for name in engine.plugin.__all__)}
    public |= {f"engine_triton.{name}" for name in engine_triton.__all__}
    for node in ast.walk(tree):
        for name in _imported(node):
            top = name.partition(".")[0]
            if top == package or not re.fullmatch(r"engine(_\w+)?", top):
                continue
            # The two kernel libraries ship in one wheel, and share the cache's layout.
            shared = (package, top) == ("engine_triton", "engine_attention") and "._" not in name
            if not (name in public or shared):
                found.append(name)
            borrowed |= {(a.asname or a.name).partition(".")[0] for a in getattr(node, "names", ())}

    def is_borrowed(node):
        return ast.unparse(node).partition(".")[0] in borrowed

    for node in ast.walk(tree):
        match node:
            case ast.Attribute() if is_borrowed(node):
                private = node.attr.startswith("_") and not node.attr.endswith("__")
                if private or not isinstance(node.ctx, ast.Load):
                    found.append(ast.unparse(node))
            case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[target, *_]):
                if is_borrowed(target):
                    found.append(ast.unparse(node))
    return found
