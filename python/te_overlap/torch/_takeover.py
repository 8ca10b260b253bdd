"""Goes through a model, and takes over the tensor-parallel linears that it is sure of."""

from torch import nn
from torch.distributed.tensor import Replicate, Shard

from te_overlap.torch import _native, _source, _styles
from te_overlap.torch._report import Report
from te_overlap.torch._served import ServedLinear, SparedGather, layer_of
from te_overlap.torch._styles import Preparation, Style


def take_over(model: nn.Module) -> Report:
    reasons: dict[nn.Module, str] = {}
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    _visit_children(nn.ModuleList([model]), names, reasons, None)
    report = Report()
    for module, name in names.items():
        if served := _served_as(module):
            report.taken[name] = served.description
        elif isinstance(module, nn.Linear):
            report.left[name] = reasons[module]
    _native.ledger().expect_calls()
    for name, reason in report.left.items():
        # A linear with no collective is worth a mention only if nothing else is served.
        if reason != _styles.UNSHARDED or not report.taken:
            _native.ledger().note(layer_of(name), reason)
    return report


def _served_as(module: nn.Module) -> ServedLinear | None:
    owner = getattr(vars(module).get("forward"), "__self__", None)
    return owner if isinstance(owner, ServedLinear) else None


def _visit_children(
    parent: nn.Module,
    names: dict[nn.Module, str],
    reasons: dict[nn.Module, str],
    gathered_above: str | None,
) -> None:
    """`gathered_above` is why an input that is replicated here stays PyTorch's, if it does.

    PyTorch reduce-scatters the gradient of an input that it has gathered. An all-reduce in the
    linears would move twice as much.
    """
    styles: dict[str, Style] = {}
    for name, child in parent.named_children():
        if isinstance(child, nn.Linear) and child not in reasons and not _served_as(child):
            style = _styles.of_linear(child)
            if isinstance(style, str):
                reasons[child] = style
            else:
                styles[name] = style
    columns = {name: style for name, style in styles.items() if style.is_column}
    forward = _source.Forward(parent, columns) if columns else None

    spared: dict[int | str, list[str]] = {}
    preparations = _styles.preparations_of(parent)
    if any(it.gathered() for it in preparations):
        found = _users_of_gathers(preparations, forward, columns)
        spared, why = ({}, found) if isinstance(found, str) else (found, "it is not the only user")
        gathered_above = f"PyTorch gathers the input of {names[parent]}: {why}"

    served: dict[str, ServedLinear] = {}
    for name, style in styles.items():
        child, is_user = getattr(parent, name), any(name in it for it in spared.values())
        if gathered_above and style.is_column and style.input == Replicate() and not is_user:
            reasons[child] = gathered_above
            continue
        served[name] = ServedLinear(names[child], child, style)
        served[name].gathers_for_parent = is_user
        served[name].description = _describe(style, is_user) + ", row-wise FP8" * style.is_float8
    for group in forward.groups() if forward else []:
        members = [name for name in group if name in served]
        kinds = [(styles[it].mesh, styles[it].input, styles[it].is_float8) for it in members]
        if len(members) > 1 and all(kind == kinds[0] for kind in kinds):
            served[members[0]].lead([served[name] for name in members[1:]])
            for name in members:
                served[name].description += f", shared by {', '.join(members)}"
    if spared:
        (preparation,), hooks = preparations, parent._forward_pre_hooks
        users = {place: {name: served[name] for name in it} for place, it in spared.items()}
        sparing = preparation.hook_that_spares(spared)
        assert sparing is not None
        styles_hooks = 1 + _styles.count_output_preparations(parent)
        is_local = preparation.style.use_local_output
        gather = SparedGather(hooks[preparation.key], sparing, users, styles_hooks, is_local)
        hooks[preparation.key] = gather.hook

    for child in parent.children():
        _visit_children(child, names, reasons, gathered_above)


def _users_of_gathers(
    preparations: list[Preparation],
    forward: _source.Forward | None,
    columns: dict[str, Style],
) -> dict[int | str, list[str]] | str:
    """The linears that can gather each argument in place of their parent, or why there are none."""
    if len(preparations) > 1:
        return "it has several PrepareModuleInput"
    preparation, users = preparations[0], {}
    unknown = "its forward's source does not show that only linears in a row use it"
    if forward is None:
        return unknown
    for place in preparation.gathered():
        parameter = (
            place if isinstance(place, str) else dict(enumerate(forward.positional)).get(place)
        )
        found = forward.only_users_of(parameter) if parameter else None
        if not found or (len(found) > 1 and found not in forward.groups()):
            continue
        expected, styles = (preparation.mesh, Replicate(), True), (columns[it] for it in found)
        if all((it.mesh, it.input, bool(it.hooks)) == expected for it in styles):
            users[place] = found
    return users if users and preparation.hook_that_spares(users) else unknown


def _describe(style: Style, gathers_for_parent: bool) -> str:
    if not style.is_column:
        return f"row-parallel, {'reduce-scatter' if type(style.output) is Shard else 'all-reduce'}"
    gathers = gathers_for_parent or type(style.input) is Shard
    return f"column-parallel, {'all-gather' if gathers else 'all-reduce of the gradient'}"
