"""An identity provider on loopback, whose short-lived credentials the lab's API server accepts."""

import base64
import json
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

from aiohttp import web
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from lab import audit
from lab.api import Obj
from lab.cluster import Cluster
from lab.web import Server

_ISSUER = "https://kubernetes.default.svc"


class Issuer:
    """`/certificate?seconds=N` answers an exec plugin. The other paths are those of an OIDC provider."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Each refresh token is accepted once.
        self.refresh_token = "refresh-0"
        self.refresh_count = 0
        self.is_down = False
        self._account = self.create_account("oidc")
        self._server = Server(self._handle)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def stop(self) -> None:
        self._server.stop()

    def create_account(self, name: str) -> Obj:
        """Create a ServiceAccount with an administrator's rights. Its tokens are void once it is deleted."""
        subject = {"kind": "ServiceAccount", "name": name, "namespace": "default"}
        metadata = {"name": name, "namespace": "default"}
        self._cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
        self._cluster.apply(
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "ClusterRoleBinding",
                "metadata": {"name": name},
                "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
                "subjects": [subject],
            }
        )
        account: Obj = self._cluster.get(f"/api/v1/namespaces/default/serviceaccounts/{name}")
        return account

    def sign_token(self, account: Obj, lifetime_seconds: int) -> str:
        def encode(content: bytes) -> str:
            return base64.urlsafe_b64encode(content).decode().rstrip("=")

        identity, now = {key: account["metadata"][key] for key in ("name", "uid")}, int(time.time())
        claims = {
            "iss": _ISSUER,
            "aud": [_ISSUER],
            "sub": f"system:serviceaccount:default:{identity['name']}",
            "iat": now,
            "exp": now + lifetime_seconds,
            "kubernetes.io": {"namespace": "default", "serviceaccount": identity},
        }
        signed = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "ES256"}, claims))
        key = serialization.load_pem_private_key(self._cluster.token_signing_key.read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        r, s = utils.decode_dss_signature(key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{signed}.{encode(r.to_bytes(32) + s.to_bytes(32))}"

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if self.is_down:
            return web.Response(status=503)
        if request.path == "/certificate":
            lifetime = timedelta(seconds=int(request.query["seconds"]))
            certificate, key = self._cluster.pki.issue(audit.ADMIN, lifetime)
            status = {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}
            if "silent" not in request.query:
                status["expirationTimestamp"] = f"{datetime.now(UTC) + lifetime:%Y-%m-%dT%H:%M:%SZ}"
            version = "client.authentication.k8s.io/v1"
            return web.json_response({"apiVersion": version, "kind": "ExecCredential", "status": status})
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": f"{self.url}/token"})
        if parse_qs(await request.text()).get("refresh_token") != [self.refresh_token]:
            return web.json_response({"error": "invalid_grant"}, status=400)
        self.refresh_count += 1
        self.refresh_token = f"refresh-{self.refresh_count}"
        return web.json_response(
            {"id_token": self.sign_token(self._account, 4), "refresh_token": self.refresh_token}
        )
