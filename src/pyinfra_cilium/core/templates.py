"""Objects from the templates."""

from functools import cache
from typing import TYPE_CHECKING, Any

from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.core.yaml_loader import parse_trusted

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def _get_environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("pyinfra_cilium.templates", ".")
    return Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, auto_reload=False)


def render_text(template: str, **context: Any) -> str:
    return _get_environment().get_template(template).render(context)


def render_yaml(template: str, **context: Any) -> list[Json]:
    return parse_trusted(render_text(template, **context))
