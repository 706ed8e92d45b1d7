"""What the inventory asks for."""

from dataclasses import dataclass, field
from functools import cached_property

from pyinfra_cilium.cilium.settings.model import Settings
from pyinfra_cilium.cilium.values.derived import DERIVED_PATHS
from pyinfra_cilium.cilium.values.written import build_explicit_values, get_source
from pyinfra_cilium.core.nested_dict import Json, compute_digest, get_nested
from pyinfra_cilium.kube.manifests import Manifests


@dataclass(frozen=True)
class Desired:
    settings: Settings = field(repr=False)
    # The target, without a `v`.
    version: str
    # All that is sent to Helm: derived values, the profile, named settings, files and extra values.
    values: Json = field(repr=False)
    manifests: Manifests = field(default_factory=Manifests)
    # The share of `values` that nobody set: worked out at the first install, and kept since.
    derived: Json = field(default_factory=dict, repr=False)
    # The part of `values` that a migration sets over the inventory's, while Cilium runs beside the old CNI.
    overrides: Json = field(default_factory=dict)

    @cached_property
    def written(self) -> Json:
        """The share of the values that the inventory sets itself, without a profile's defaults."""
        return build_explicit_values(self.settings)

    @property
    def digest(self) -> str:
        """Equal for equal inventories, whatever the cluster has. It starts with the release's digest."""
        objects = [self.manifests.objects, self.settings.remove_kube_proxy]
        return compute_digest([self.version, self.settings.profile, self.written]) + compute_digest(objects)

    @property
    def derivable_paths(self) -> list[str]:
        """The Helm keys that the inventory sets, and that would be derived if it did not."""
        return [path for path in DERIVED_PATHS if get_nested(self.written, path) is not None]

    def source_of(self, path: str) -> str:
        return get_source(self.settings, tuple(path.split(".")))
