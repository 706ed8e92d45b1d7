"""Read the fields of Cilium's kinds as one version of Cilium has them."""

from typing import Any

from pyinfra_cilium.cilium.versions import MINORS
from pyinfra_cilium.core.schema import Field, FieldReader
from pyinfra_cilium.core.versions import get_minor


class VersionedReader(FieldReader):
    def __init__(self, version: str) -> None:
        super().__init__()
        self.version = version
        self.minor = max(get_minor(version), min(MINORS))

    def takes_unknown_fields(self, path: str) -> bool:
        """A Cilium newer than our table may have the field, so its API server decides."""
        return self.minor > max(MINORS) and ".spec" in path

    def takes(self, field: Field, item: Any, path: str) -> bool:
        if self.minor < field.since:
            self.refuse(path, "needs Cilium {}.{} or newer".format(*field.since), "field-version")
            return False
        if field.until is None or self.minor <= field.until:
            return True
        if item != field.harmless:
            self.refuse(path, "is gone after Cilium {}.{}; remove it".format(*field.until), "field-version")
        return False
