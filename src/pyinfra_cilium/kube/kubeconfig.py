"""Select a context of a host's kubeconfig."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import DeploymentError, PreflightError, build_invalid, format_truncated_list
from pyinfra_cilium.core.nested_dict import Json, get_nested


@dataclass(frozen=True)
class Kubeconfig:
    """The chosen context."""

    path: str
    context: str
    cluster_name: str
    cluster: Json = field(repr=False)
    user: Json = field(repr=False)

    @property
    def server(self) -> str:
        return str(self.cluster["server"]).rstrip("/")

    @property
    def impersonation_headers(self) -> list[tuple[str, str]]:
        """The headers for `as`, `as-uid`, `as-groups` and `as-user-extra`. The last three need `as`."""
        if not self.user.get("as"):
            return []
        values = {
            "User": [self.user["as"]],
            "Uid": [self.user.get("as-uid")],
            "Group": get_nested(self.user, "as-groups", []),
            **{
                f"Extra-{quote(key, safe='')}": v
                for key, v in get_nested(self.user, "as-user-extra", {}).items()
            },
        }
        return [(f"Impersonate-{name}", str(v)) for name, listed in values.items() for v in listed if v]

    def as_inline_document(self) -> Json:
        """Return a kubeconfig with the part of this context that the `kubernetes` package's loader may load.

        The loader would write keys to named files, resolve paths and run exec plugins on the control machine,
        and refresh an OIDC token without verifying the issuer's certificate. credentials.py loads those.
        """
        cluster = _select_entry(self.cluster, "server", "insecure-skip-tls-verify", "tls-server-name")
        return {
            "current-context": "context",
            "contexts": [{"name": "context", "context": {"cluster": "cluster", "user": "user"}}],
            "clusters": [{"name": "cluster", "cluster": cluster}],
            "users": [{"name": "user", "user": _select_entry(self.user, "token", "username", "password")}],
        }


def _select_entry(section: Json, *keys: str) -> Json:
    return {key: section[key] for key in keys if section.get(key)}


def parse_kubeconfig(content: bytes, path: str, context: str | None) -> Kubeconfig:
    return select_context(next(iter(yaml_loader.parse_documents(content, path)), None), path, context)


def select_context(document: Any, path: str, context: str | None) -> Kubeconfig:
    """The result's `cluster` and `user` are parts of `document`, not copies."""
    contexts = _index_by_name(document, "context")
    if context is None and len(contexts) == 1:
        [context] = contexts
    if contexts and context not in contexts:
        fault = f'has no context "{context}"' if context else "has several contexts"
        raise PreflightError(
            build_invalid(
                "context",
                f"{path} {fault}; choose one by cilium_context or @kube/: "
                f"{format_truncated_list(contexts, 20)}",
            )
        )
    chosen = contexts.get(context or "")
    cluster = _index_by_name(document, "cluster").get(get_nested(chosen, "cluster")) or {}
    if not str(get_nested(cluster, "server")).startswith(("https://", "http://")):
        raise DeploymentError(f"{path} is not a kubeconfig: it has no context with a server URL")
    user = _index_by_name(document, "user").get(get_nested(chosen, "user"))
    return Kubeconfig(path, str(context), get_nested(chosen, "cluster"), cluster, user or {})


def list_contexts(content: bytes, path: str) -> list[str]:
    return list(_index_by_name(next(iter(yaml_loader.parse_documents(content, path)), None), "context"))


def _index_by_name(document: Any, section: str) -> dict[str, Any]:
    entries = get_nested(document, f"{section}s")
    return (
        {str(get_nested(e, "name")): get_nested(e, section) for e in entries}
        if isinstance(entries, list)
        else {}
    )
