"""The certificates that the chart makes for Hubble. It reuses them for ever, so a run must renew them."""

import base64
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509

from pyinfra_cilium.cilium.names import NAMESPACE
from pyinfra_cilium.cilium.observed import Observed
from pyinfra_cilium.core.findings import Finding, build_notice
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.kube.objects import Ref

_RENEW_BEFORE = timedelta(days=30)
_AUTHORITY = "cilium-ca"
# An authority of another name is the user's own, and is never deleted.
_CHARTS_OWN = "CN=Cilium CA"
# With these, the values give the authority, or other clusters may trust it.
_SHARING = "tls.ca.cert", "clustermesh.useAPIServer", "clustermesh.config.enabled"
# Each Secret, and the key of its certificate.
_SECRETS = {
    _AUTHORITY: "ca.crt",
    **{
        f"hubble-{name}-certs": "tls.crt"
        for name in ("server", "relay-client", "relay-server", "metrics-server", "ui-client")
    },
}


class Certificate(NamedTuple):
    ref: Ref
    begins: datetime
    ends: datetime
    issuer: str

    @property
    def is_due(self) -> bool:
        """One that is short-lived on purpose is renewed in its last third."""
        return self.ends - datetime.now(UTC) < min(_RENEW_BEFORE, (self.ends - self.begins) / 3)

    def __str__(self) -> str:
        return f"{'expired on' if self.ends < datetime.now(UTC) else 'valid until'} {self.ends:%Y-%m-%d}"


def list_certificates(observed: Observed) -> list[Certificate]:
    """Those of the release, the one that ends first at the front."""
    found = []
    for name, key in _SECRETS.items():
        ref = Ref("", "Secret", NAMESPACE, name)
        try:
            pem = base64.b64decode(get_nested(observed.objects.get(ref), ("data", key), ""))
            certificate = x509.load_pem_x509_certificate(pem)
        except ValueError:
            continue
        begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        found.append(Certificate(ref, begins, ends, certificate.issuer.rfc4514_string()))
    return sorted(found, key=lambda certificate: certificate.ends)


def plan_renewals(values: Json, observed: Observed) -> tuple[list[Certificate], list[Finding]]:
    """The chart makes a certificate anew once its Secret is gone. A new authority needs all of them anew."""
    certificates = list_certificates(observed)
    due = [certificate for certificate in certificates if certificate.is_due]
    automatic = get_nested(values, "hubble.tls.auto", {})
    is_by_chart = get_nested(automatic, "enabled", True) and get_nested(automatic, "method", "helm") == "helm"
    renewed = [one for one in due if is_by_chart and one.ref.name != _AUTHORITY]
    is_authority_due = any(one.ref.name == _AUTHORITY and one.issuer == _CHARTS_OWN for one in due)
    if is_by_chart and is_authority_due and not any(get_nested(values, path) for path in _SHARING):
        renewed = certificates
    left = (certificate for certificate in due if certificate not in renewed)
    return renewed, [build_notice("certificate", f"{one.ref} ({one}) is yours to renew") for one in left]
