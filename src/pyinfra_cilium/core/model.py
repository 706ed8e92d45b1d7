"""Models whose fields are inventory variables, and how host data becomes their values."""

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar, get_args

from pyinfra_cilium.core.converters import Converter, is_unset
from pyinfra_cilium.core.findings import Finding, build_invalid
from pyinfra_cilium.core.nested_dict import get_nested
from pyinfra_cilium.core.yaml_loader import Unreadable


@dataclass(frozen=True)
class Variable:
    description: str
    name: str = ""
    # Other names for the same thing: they must agree.
    aliases: tuple[str, ...] = ()
    # Wider variables, read in order when no name above is set.
    fallbacks: tuple[str, ...] = ()
    helm: tuple[str, ...] = ()
    # Its value never appears in a message.
    private: bool = False
    # The Ansible role declares it and then drops it.
    role_ignores: bool = False
    # Its lists from several hosts are joined, as for the groups of two racks.
    adds_up: bool = False
    default: Any = None
    kind: Converter = field(default=Converter("", str))

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


def define_setting(
    description: str,
    helm: str = "",
    *,
    default: Any = None,
    name: str = "",
    aliases: str = "",
    fallbacks: str = "",
    private: bool = False,
    role_ignores: bool = False,
    adds_up: bool = False,
) -> Any:
    """Declare a field. Its variable is the model's prefix plus the attribute, unless `name` is given.

    `helm`, `aliases` and `fallbacks` take several words.
    """
    also, wider, paths = (tuple(listed.split()) for listed in (aliases, fallbacks, helm))
    return Variable(description, name, also, wider, paths, private, role_ignores, adds_up, default)


class Model:
    """Read-only settings. `gather_settings` has converted them already, by the `Converter` in each
    annotation.

    Not a pydantic model: that would check nothing here, and add a tenth to the time of a no-change run.
    """

    prefix: ClassVar[str] = "cilium_"
    by_attribute: ClassVar[dict[str, Variable]]
    by_name: ClassVar[dict[str, Variable]]
    # The attributes that the inventory set.
    stated: frozenset[str]

    def __init_subclass__(cls) -> None:
        cls.by_attribute = {
            attribute: replace(
                variable,
                name=variable.name or cls.prefix + attribute,
                kind=get_args(base.__annotations__[attribute])[-1],
            )
            for base in reversed(cls.__mro__)
            for attribute, variable in vars(base).items()
            if isinstance(variable, Variable)
        }
        cls.by_name = {name: v for v in cls.by_attribute.values() for name in (*v.fallbacks, *v.names)}

    def __init__(self, stated: Iterable[str] = (), /, **values: Any) -> None:
        defaults = {attribute: copy(variable.default) for attribute, variable in self.by_attribute.items()}
        vars(self).update(defaults, **values, stated=frozenset(stated))

    def but(self, **changes: Any) -> Self:
        changed = copy(self)
        vars(changed).update(changes)
        return changed

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} is read-only")

    def __repr__(self) -> str:
        # Values and manifests may hold secrets too, so no value is shown.
        return f"{type(self).__name__}(stated={sorted(self.stated)})"


M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class ResolvedSetting:
    """A converted value, the name it was given under, and the host that has it."""

    value: Any
    name: str
    host: str = ""
    private: bool = False

    def __str__(self) -> str:
        return f"{self.name}{_format_value(self.value, self.private)}" + (
            f" on {self.host}" if self.host else ""
        )


def _format_value(value: Any, private: bool) -> str:
    return f" ({value!r:.80})" if isinstance(value, str | int | float) and not private else ""


def build_conflict(one: ResolvedSetting, other: ResolvedSetting) -> Finding:
    if one.host == other.host:
        one, other = replace(one, host=""), replace(other, host="")
    advice = "keep one of them" if one.name != other.name else "all hosts of a cluster need the same value"
    return build_invalid("conflict", f"{one} and {other} disagree; {advice}")


def convert_setting(variable: Variable, name: str, host: str, raw: Any) -> ResolvedSetting | Finding:
    if isinstance(raw, Unreadable):
        return build_invalid("variable", f"{name}: {raw.reason}")
    try:
        return ResolvedSetting(variable.kind.convert(raw), name, host, variable.private)
    except ValueError as error:
        return build_invalid("setting", f"{ResolvedSetting(raw, name, host, variable.private)} {error}")


def list_distinct(
    hosts: Mapping[str, Mapping[str, Any]], names: Collection[str]
) -> dict[str, dict[str, Any]]:
    """For each of `names` that is set: its raw values by host, leaving out hosts that repeat one."""
    found: dict[str, dict[str, Any]] = {}
    seen: set[tuple[str, int]] = set()
    for host, data in hosts.items():
        for name, raw in data.items():
            if name in names and (name, id(raw)) not in seen and not is_unset(raw):
                seen.add((name, id(raw)))
                by_host = found.setdefault(name, {})
                if not by_host or raw != next(iter(by_host.values())):
                    by_host[host] = raw
    return found


def _resolve_agreed(
    variable: Variable, names: Iterable[str], raws: Mapping[str, Mapping[str, Any]], findings: list[Finding]
) -> ResolvedSetting | None:
    first = None
    for name in names:
        for host, raw in raws.get(name, {}).items():
            given = convert_setting(variable, name, host, raw)
            if isinstance(given, ResolvedSetting) and first and given.value != first.value:
                given = build_conflict(first, given)
            if isinstance(given, Finding):
                findings.append(given)
                return None
            first = first or given
    return first


def _get_identity(item: Any) -> str:
    """An item's name, or its kind, namespace and name. One that has none, such as a file, is itself."""
    if name := get_nested(item, "metadata.name"):
        return "/".join(
            str(part) for part in (item.get("kind"), get_nested(item, "metadata.namespace"), name) if part
        )
    return str(get_nested(item, "name") or item)


def _concatenate_lists(
    variable: Variable, by_host: Mapping[str, Any], findings: list[Finding]
) -> ResolvedSetting | None:
    """Each item once. A name that one list repeats is left for that list's own check."""
    lists = [convert_setting(variable, variable.name, host, raw) for host, raw in by_host.items()]
    items: list[Any] = []
    known: dict[str, tuple[Any, str]] = {}
    for given in lists:
        if isinstance(given, Finding):
            findings.append(given)
            return None
        for item in given.value:
            first, host = known.setdefault(_get_identity(item), (item, given.host))
            if host == given.host:
                items.append(item)
            elif first != item:
                message = f'{variable.name} on {host} and on {given.host} differ in "{_get_identity(item)}"'
                findings.append(build_invalid("conflict", f"{message}; rename one, or make them the same"))
                return None
    return ResolvedSetting(items, variable.name, next(iter(by_host)))


def gather_settings(
    model: type[Model], hosts: Mapping[str, Mapping[str, Any]], skip: Collection[str] = ()
) -> tuple[dict[str, ResolvedSetting], list[Finding]]:
    """The one value that the hosts give each attribute. A bad or disputed one is reported and left unset."""
    raws = list_distinct(hosts, model.by_name)
    findings: list[Finding] = []
    values = {}
    for attribute, variable in model.by_attribute.items():
        for names in (variable.names, *((name,) for name in variable.fallbacks)):
            if attribute not in skip and any(name in raws for name in names):
                if variable.adds_up:
                    given = _concatenate_lists(variable, raws[variable.name], findings)
                else:
                    given = _resolve_agreed(variable, names, raws, findings)
                if given:
                    values[attribute] = given
                break
    return values, findings


def load_settings(model: type[M], hosts: Mapping[str, Mapping[str, Any]]) -> tuple[M, list[Finding]]:
    """A model filled from the data of hosts, by name, that must agree."""
    given, findings = gather_settings(model, hosts)
    return model(given, **{attribute: one.value for attribute, one in given.items()}), findings
