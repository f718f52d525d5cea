"""Look an engine's symbols up in its source files, which takes no import, no torch and no GPU."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path

from tidegate.adapters.patching.hooks import AdapterError, Target

_MAX_HOPS = 20  # through imports and base classes

Definition = tuple[str, ast.stmt]  # the module, and the statement that defines the symbol


class Sources:
    def __init__(self, package_folder: Path) -> None:
        self._package = package_folder
        self._trees: dict[str, ast.Module | None] = {}

    @classmethod
    def of(cls, package: str) -> "Sources":
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise AdapterError(f"{package} is not a package here")
        return cls(Path(spec.origin).parent)

    def exists(self, target: Target) -> bool:
        return self._find(target) is not None

    def first_problem(self, targets: Iterable[Target]) -> str:
        """Say why the first of those that does not fit does not, or nothing if all do."""
        try:
            for target in targets:
                self.check(target)
        except AdapterError as error:
            return str(error)
        return ""

    def check(self, target: Target) -> None:
        """Raises what `Target.check` would, and if the code is not the one with the target's digest."""
        definition = self._find(target)
        if definition is None:
            raise AdapterError(f"{target} is missing")
        _, node = definition
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names = [argument.arg for argument in (*node.args.posonlyargs, *node.args.args)]
            if node.args.vararg is not None:
                names.append("*")
            target.check_parameters(names)
        if target.mentions:
            used = {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
            if absent := [name for name in target.mentions if name not in used]:
                raise AdapterError(f"{target} has changed: it has no {absent[0]}")
        digest = code_digest(node) if target.digest else None
        if digest and digest != target.digest:
            raise AdapterError(f"{target} has changed: its code has the digest {digest}, not {target.digest}")

    def _find(self, target: Target) -> Definition | None:
        first, *members = target.name.split(".")
        definition = self._global(target.module, first, _MAX_HOPS)
        for member in members:
            definition = definition and self._member(definition, member, _MAX_HOPS)
        return definition

    def _global(self, module: str, name: str, hops: int) -> Definition | None:
        tree = self._tree(module) if hops else None
        node = tree and _last_binding(tree.body, name)
        if not isinstance(node, ast.ImportFrom):
            return (module, node) if isinstance(node, ast.stmt) else None
        package = module if self._path(module).name == "__init__.py" else module.rpartition(".")[0]
        origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        imported = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
        # The name is bound even if it comes from another package, or from one that exports it lazily.
        return self._global(origin, imported, hops - 1) or (module, node)

    def _member(self, owner: Definition, name: str, hops: int) -> Definition | None:
        module, node = owner
        if not hops or not isinstance(node, ast.ClassDef):
            return None
        if binding := _last_binding(node.body, name):
            return module, binding
        for base in node.bases:
            parent = self._global(module, base.id, hops) if isinstance(base, ast.Name) else None
            inherited = parent and self._member(parent, name, hops - 1)
            if inherited:
                return inherited
        return None

    def _path(self, module: str) -> Path:
        path = self._package.parent.joinpath(*module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def _tree(self, module: str) -> ast.Module | None:
        if module not in self._trees:
            ours = module.split(".")[0] == self._package.name and self._path(module).is_file()
            self._trees[module] = ast.parse(self._path(module).read_bytes()) if ours else None
        return self._trees[module]


def code_digest(node: ast.AST) -> str:
    """Return a digest that depends on neither Python's version nor the layout, comments, docstrings or annotations."""
    return hashlib.sha256(repr(_essence(node)).encode()).hexdigest()[:12]


def _essence(node: object) -> object:
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name not in ("annotation", "returns")}
    return type(node).__name__, [(name, _essence(value)) for name, value in fields.items() if value not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _last_binding(body: list[ast.stmt], name: str) -> ast.stmt | None:
    return next((node for node in reversed(list(_flatten(body))) if name in _bound_names(node)), None)


def _flatten(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
            yield from _flatten(node.orelse)
        elif isinstance(node, ast.If | ast.Try):
            yield from _flatten([*node.orelse, *node.body])
        else:
            yield node


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        return [node.target.id]
    return []
