"""Jinja as Ansible runs it, for templates in `cilium_manifests` and for group_vars."""

import ast
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, wraps
from itertools import count
from typing import Any

import jinja2

from pyinfra_cilium.core.filters import FILTERS, load_ansible_plugin, run_lookup
from pyinfra_cilium.core.findings import DeploymentError, PreflightError, build_invalid
from pyinfra_cilium.core.jinja_limits import (
    STEP_COUNTER,
    LimitedEnvironment,
    build_limited_range,
    count_steps,
)
from pyinfra_cilium.core.yaml_loader import MAX_BYTES, MAX_REPEATED_VALUES

# For each of Jinja's filters that calls another filter or a test, the position of that one's name.
_NAMING_FILTERS = {"filter": {"map": 0}, "test": {"select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}}


class Missing(jinja2.StrictUndefined):
    """An undefined value. As in Ansible, `a.b.c | default(1)` works without `a`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "jinja_")):
            raise AttributeError(name)
        return self

    def __getitem__(self, _: Any) -> Any:
        return self


class Broken(Missing):
    """A value that exists and cannot be had. `default` must not paper over it."""

    __slots__ = ()

    def __init__(self, why: str) -> None:
        super().__init__(why, exc=jinja2.TemplateRuntimeError)


def _materialize_value(value: Any, counter: Iterator[int]) -> Any:
    """Plain data: lazy filters are run, and an undefined value anywhere inside is an error."""
    if next(counter) > MAX_REPEATED_VALUES:
        raise DeploymentError("it expands to more than a million values")
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, Mapping):
        return {key: _materialize_value(item, counter) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_materialize_value(item, counter) for item in value]
    return value


# Asking for the context keeps Jinja from folding constants into text.
@jinja2.pass_context
def _finalize_output(_: Any, value: Any) -> Any:
    return _materialize_value(value, count())


def _reject_undefined(kind: type[jinja2.Undefined], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(value: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(value, kind):
            value._fail_with_undefined_error()
        return function(value, *arguments, **options)

    return guarded


@cache
def _get_environment() -> jinja2.Environment:
    environment = LimitedEnvironment(undefined=Missing, finalize=_finalize_output, trim_blocks=True)
    # Macros and {% set %} blocks give text, which Jinja's native mode would parse.
    environment.concat = lambda parts: "".join(map(str, parts))  # type: ignore[assignment]
    filters: dict[str, Any] = environment.filters
    tests: dict[str, Any] = environment.tests
    filters |= {name: _reject_undefined(Missing, function) for name, function in FILTERS.items()}
    filters |= {name: _reject_undefined(Broken, filters[name]) for name in ("default", "d")}
    tests |= {name: _reject_undefined(Broken, tests[name]) for name in ("defined", "undefined")}
    filters["_count_steps"] = count_steps
    environment.globals.update(lookup=run_lookup, range=build_limited_range)
    return environment


@cache
def _compile_template(source: str) -> jinja2.Template:
    environment = _get_environment()
    tree = environment.parse(source)
    for kind, known, node_type in (
        ("filter", environment.filters, jinja2.nodes.Filter),
        ("test", environment.tests, jinja2.nodes.Test),
    ):
        for node in tree.find_all(node_type):
            _register_plugin(kind, node.name, known)
        # `map` and `select` take the name of a filter or test as text.
        for node in tree.find_all(jinja2.nodes.Filter):
            position = _NAMING_FILTERS[kind].get(node.name, len(node.args))
            for argument in node.args[position : position + 1]:
                _register_plugin(kind, str(getattr(argument, "value", "")), known)
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = jinja2.nodes.Filter(loop.iter, "_count_steps", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(environment)
    return environment.from_string(tree)


def _register_plugin(kind: str, name: str, known: dict[str, Any]) -> None:
    """Add one of Ansible's filters or tests when a template first names it."""
    if not name or name in known:
        return
    short = name.removeprefix("ansible.builtin.").removeprefix("ansible.utils.")
    if short in known:
        known[name] = known[short]
    elif function := load_ansible_plugin(kind, short):
        known[name] = _wrap_ansible_plugin(function)


def _wrap_ansible_plugin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ansible's functions know nothing of our undefined values, nor of Jinja's lazy results."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        # Only the value is needed for certain. `ternary` leaves one of its other arguments unused.
        position = 1 if hasattr(function, "jinja_pass_arg") else 0
        value = _materialize_value(arguments[position], count())
        return function(*arguments[:position], value, *arguments[position + 1 :], **options)

    return call


def _render_parts(source: str, variables: Mapping[str, Any]) -> list[Any]:
    template = _compile_template(source)
    # The variables are looked up only when the template names them.
    layers: list[Any] = [{STEP_COUNTER: count()}, variables, _get_environment().globals]
    scope: Any = ChainMap(*layers)
    parts, size = [], 0
    for part in template.root_render_func(template.new_context(scope, shared=True)):
        parts.append(part)
        size += len(part) if isinstance(part, str) else 1
        if size > MAX_BYTES:
            raise DeploymentError(f"it expands to more than {MAX_BYTES >> 20} MiB")
    return parts


def describe_template_error(error: Exception) -> str:
    """Why a template failed, without its text or data, which may be secret."""
    if isinstance(error, PreflightError):
        return error.problems[0].message
    if isinstance(error, jinja2.TemplateSyntaxError) and not isinstance(error, jinja2.TemplateAssertionError):
        return "the Jinja syntax is wrong"
    if isinstance(error, jinja2.TemplateError | DeploymentError):
        return str(error).rstrip(".")
    if isinstance(error, RecursionError):
        return "its references are nested too deeply"
    return f"a Jinja expression got a value or argument that it cannot use ({type(error).__name__})"


def evaluate_template(source: str, variables: Mapping[str, Any]) -> Any:
    """A variable's template. One expression keeps its type. Explain what it raises with
    `describe_template_error`.
    """
    parts = _render_parts(source, variables)
    filled = [part for part in parts if not isinstance(part, str) or part.strip()]
    if len(filled) == 1 and not isinstance(filled[0], str):
        return filled[0]
    text = "".join("" if part is None else str(part) for part in parts)
    # Ansible before 2.19 read a list or map that was spelt out as text, and inventories rely on it.
    if (len(parts) > 1 or "{%" in source) and text.lstrip().startswith(("[", "{")):
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError):
            pass
    return text


def render_file(source: str, path: str, data: Mapping[str, Any]) -> str:
    try:
        return "".join("" if part is None else str(part) for part in _render_parts(source, data))
    except Exception as error:  # A template can raise anything.
        lines = [
            _compile_template(source).get_corresponding_lineno(number)
            for frame, number in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == "<template>" and "__jinja_template__" in frame.f_globals
        ]
        line = getattr(error, "lineno", None) if isinstance(error, jinja2.TemplateSyntaxError) else None
        where = "".join(f", line {number}" for number in ([line] if line else lines[-1:]))
        raise PreflightError(
            build_invalid("file", f"{path}{where}: {describe_template_error(error)}")
        ) from None
