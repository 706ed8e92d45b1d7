"""Gateway API CRDs that have the names and versions of the standard channel, and no schema."""

from lab.api import Obj
from lab.standin.crds import ANYTHING, record

GROUP = "gateway.networking.k8s.io"
KINDS = {  # kind: plural, and each version with the 1.x release that first serves it
    "GatewayClass": ("gatewayclasses", {"v1": 0, "v1beta1": 0}),
    "Gateway": ("gateways", {"v1": 0, "v1beta1": 0}),
    "HTTPRoute": ("httproutes", {"v1": 0, "v1beta1": 0}),
    "GRPCRoute": ("grpcroutes", {"v1": 1}),
    "ReferenceGrant": ("referencegrants", {"v1beta1": 0, "v1": 5}),
    "BackendTLSPolicy": ("backendtlspolicies", {"v1": 4}),
    "TLSRoute": ("tlsroutes", {"v1": 5, "v1alpha2": 5}),
}
PENDING = {
    "conditions": [
        {
            "type": "Accepted",
            "status": "Unknown",
            "reason": "Pending",
            "lastTransitionTime": "1970-01-01T00:00:00Z",
        }
    ]
}


def crds(release: str) -> list[Obj]:
    annotations = {
        "api-approved.kubernetes.io": "unapproved, a stand-in",
        f"{GROUP}/bundle-version": release,
        f"{GROUP}/channel": "standard",
    }
    return [
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{GROUP}", "annotations": dict(annotations)},
            "spec": {
                "group": GROUP,
                "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [
                    {
                        "name": version,
                        "served": version != "v1alpha2",
                        "storage": version == served[0],
                        "subresources": {"status": {}},
                        "schema": {
                            "openAPIV3Schema": record(spec=ANYTHING, status=ANYTHING | {"default": PENDING})
                        },
                    }
                    for version in served
                ],
            },
        }
        for kind, (plural, since) in KINDS.items()
        if (served := [version for version, minor in since.items() if minor <= int(release.split(".")[1])])
    ]
