"""Reads from the source of a module's `forward` what it gives to its column-parallel linears."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator

import torch

# What a DTensor tells alike, however it is sharded.
_METADATA = {"shape", "size", "ndim", "dim", "dtype", "device"}
# Whatever is in one of these may run later, several times or never.
_CONDITIONAL = (
    *(ast.IfExp, ast.BoolOp, ast.Lambda, ast.FunctionDef),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)

# A variable, and the linear that is called on it. None stands for any other use.
_Use = tuple[str, str | None]


class Forward:
    """`linears` are names of the module's children. Without source, nothing is known of them."""

    def __init__(self, module: torch.nn.Module, linears: Collection[str]) -> None:
        self._linears, self._body, self._self = linears, list[ast.stmt](), ""
        self.positional: list[str] = []
        function = type(module).forward
        # A decorator could do anything with the arguments.
        self._is_decorated = hasattr(function, "__wrapped__")
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        except (OSError, TypeError, SyntaxError):
            return
        if isinstance(tree, ast.FunctionDef) and "forward" not in vars(module):
            names = [it.arg for it in tree.args.posonlyargs + tree.args.args]
            if names:
                self._body, (self._self, *self.positional) = tree.body, names

    def groups(self) -> list[list[str]]:
        """The linears that are called in a row on one variable, each in the order of its calls."""
        calls = Counter(linear for it in self._body for _, linear in self._uses(it))
        found = ([it for it in group if calls[it] == 1] for group in self._groups(self._body))
        return [group for group in found if len(group) > 1]

    def only_users_of(self, parameter: str) -> list[str] | None:
        """The linears that are called on it, or None if anything else may get its values."""
        if self._is_decorated or not self._body:
            return None
        users = []
        for statement in self._body:
            is_assignment = isinstance(statement, ast.Assign)
            read = statement.value if isinstance(statement, ast.Assign) else statement
            targets = statement.targets if isinstance(statement, ast.Assign) else []
            is_replaced = is_assignment and [ast.unparse(it) for it in targets] == [parameter]
            for variable, linear in self._uses(read if is_replaced else statement):
                if variable in (parameter, "locals", "vars"):
                    if linear is None:
                        return None
                    users.append(linear)
            if is_replaced:
                break
        return users

    def _groups(self, block: list[ast.stmt]) -> Iterator[list[str]]:
        growing: dict[str, list[str]] = {}
        for statement in block:
            inner = [getattr(statement, name, []) for name in ("body", "orelse")]
            for variable, linear in self._uses(statement):
                if linear is None or any(inner):
                    yield growing.pop(variable, [])
                else:
                    growing.setdefault(variable, []).append(linear)
            if any(isinstance(it, ast.Return) for it in ast.walk(statement)):
                yield from growing.values()
                growing = {}
            for branch in inner:
                yield from self._groups(branch)
        yield from growing.values()

    def _uses(self, node: ast.AST, is_certain: bool = True) -> Iterator[_Use]:
        """In the order in which they run."""
        match node:
            case ast.Call(
                func=ast.Attribute(value=ast.Name(id=owner), attr=linear),
                args=[ast.Name(id=variable)],
                keywords=[],
            ) if owner == self._self and linear in self._linears and is_certain:
                yield variable, linear
            case ast.Attribute(value=ast.Name(), attr=name, ctx=ast.Load()) if name in _METADATA:
                pass
            case ast.Name(id=variable):
                yield variable, None
            case _:
                children = list(ast.iter_child_nodes(node))
                if isinstance(node, ast.Assign):
                    children = [node.value, *node.targets]
                for child in children:
                    yield from self._uses(child, is_certain and not isinstance(node, _CONDITIONAL))
