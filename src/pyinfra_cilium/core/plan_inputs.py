"""The inputs that a saved plan depends on: all that changes what the apply does or how it is protected."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pyinfra_cilium.core.files import resolve_path
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.masking import SecretValue, is_secret_name
from pyinfra_cilium.core.nested_dict import compute_digest
from pyinfra_cilium.core.run_settings import RunSettings

# Every other setting is an input, so a new setting is covered by default.
_IGNORED_ATTRIBUTES = {"report", "plan", "detailed_exitcode", "list_images", "values_files"}
# These say how the cluster is reached, or name files whose content is in the settings.
_IGNORED_KEYWORDS = _IGNORED_ATTRIBUTES | {"kubeconfig", "context", "api_route", "manifests"}
# Host variables that select programs and their configuration, and are not part of a job's `settings`.
_HOST_VARIABLE_PREFIXES = "cilium_cli_", "ciliumcli_", "istio_", "k3s_", "kube_vip_"
_CHECKSUM_SUFFIXES = "_sha256", "_checksum"
# These may name a local file. Its content is the input, because its path may differ between two runners.
_CONTENT_VARIABLES = {"cilium_chart", "cilium_cli_archive", "gateway_api_url"}
_INPUT_FILE_VARIABLES = (
    "cilium_plan",
    "cilium_values_files",
    "cilium_manifests",
    "k3s_server_manifests_templates",
)


class PlanInputs(NamedTuple):
    # By variable name: switches, numbers, check ids and checksums, which a report may show.
    public: dict[str, str]
    # Covers the secret inputs too, so it is never stored without a salt.
    digest: str


def collect_inputs(
    settings: RunSettings, hosts_data: Iterable[Mapping[str, Any]], keywords: Mapping[str, Any]
) -> PlanInputs:
    """`hosts_data` is the data of the cluster's hosts, and `keywords` are those of the deploy's call."""
    # `cilium_timeout` is always present, which distinguishes these inputs from an older report's.
    inputs: list[tuple[str, Any]] = [("cilium_timeout", settings.timeout)]
    inputs += (("cilium_values_files", values) for values in getattr(settings, "file_values", {}).values())
    for attribute, variable in settings.by_attribute.items():
        value = getattr(settings, attribute)
        if attribute not in _IGNORED_ATTRIBUTES and value != variable.default:
            inputs.append((variable.name, value))
    for data in hosts_data:
        inputs += (item for item in data.items() if str(item[0]).startswith(_HOST_VARIABLE_PREFIXES))
    for keyword, value in keywords.items():
        attribute = keyword.removeprefix(settings.prefix)
        if content_names := {attribute, settings.prefix + attribute} & _CONTENT_VARIABLES:
            inputs.append((content_names.pop(), value))
        elif attribute not in _IGNORED_KEYWORDS:
            inputs.append(("keyword", (attribute, value)))

    public: dict[str, set[str]] = {}
    serialized_inputs = {
        (name, _serialize_value(value)): value for name, value in inputs if value is not None
    }
    digested_inputs = set()
    for (name, text), value in serialized_inputs.items():
        is_local_file = name in _CONTENT_VARIABLES and value and "://" not in str(value)
        if is_local_file:
            text = f"sha256:{compute_content_digest(str(value))}"
        is_plain_value = isinstance(value, int | float | frozenset) and not is_secret_name(name)
        if is_local_file or is_plain_value or name.endswith(_CHECKSUM_SUFFIXES):
            public.setdefault(name, set()).add(text)
        digested_inputs.add((name, text))
    return PlanInputs(
        {name: ", ".join(sorted(texts)) for name, texts in sorted(public.items())},
        compute_digest(sorted(digested_inputs)),
    )


def _serialize_value(value: Any) -> str:
    def convert(item: Any) -> Any:
        if isinstance(item, SecretValue):
            return item.text
        return sorted(item, key=str) if isinstance(item, set | frozenset) else str(item)

    return json.dumps(value, default=convert, skipkeys=True)


def compute_content_digest(path: str) -> str:
    """Return the SHA-256 of a file, of an unpacked chart, or of the chart archives in a directory."""
    root = Path(resolve_path(path))
    try:
        if not root.is_dir():
            return _compute_file_digest(root)
        files = root.rglob("*") if (root / "Chart.yaml").exists() else root.glob("*.tgz")
        listing = {
            str(file.relative_to(root)): _compute_file_digest(file) for file in files if file.is_file()
        }
    except FileNotFoundError:
        # The planner reports a missing file if the plan needs it.
        return "(missing)"
    except OSError as error:
        raise PreflightError(build_invalid("file", f"{error.filename}: {error.strerror}")) from None
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_input_changes(saved: Mapping[str, str], current: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name} was {saved.get(name, 'the default')} and is now {current.get(name, 'the default')}"
        for name in sorted({*saved, *current})
        if saved.get(name) != current.get(name)
    )


def list_input_paths(data: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the variable name and the path of each input file in a host's `data`."""
    for name in _INPUT_FILE_VARIABLES:
        value = data.get(name)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str | Path):
                yield name, str(item).strip()
