"""The credential that is current for one API server, and the TLS context that presents it."""

import math
import ssl
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pyinfra_cilium.core.concurrency import BoundedSemaphore, Task
from pyinfra_cilium.core.findings import DeploymentError
from pyinfra_cilium.kube.kubeconfig import Kubeconfig


class CredentialError(DeploymentError):
    """A credential could not be loaded."""


@dataclass(frozen=True)
class Credential:
    token: str = field(default="", repr=False)
    # PEM.
    certificate: bytes = field(default=b"", repr=False)
    key: bytes = field(default=b"", repr=False)
    # The Unix time from which it is loaded again.
    expires_at: float = math.inf


class CredentialCache:
    """As in client-go, a credential is loaded again when it has expired or the server has rejected it."""

    def __init__(
        self, config: Kubeconfig, authority: bytes, load: Callable[[], Credential], *, is_renewable: bool
    ) -> None:
        """`authority` is the cluster's CA, or empty. `is_renewable`: the result of `load` can change."""
        self.is_renewable = is_renewable
        self._config, self._authority, self._load = config, authority, load
        # Concurrent requests share one run of an exec plugin.
        self._lock = BoundedSemaphore()
        self._credential = load()
        self._tls = self._build_tls_context(self._credential)
        self._is_rejected = False

    def get_current(self) -> tuple[Credential, ssl.SSLContext]:
        """The TLS context is the same object until the client certificate changes."""
        with self._lock:
            if self._is_rejected or time.time() >= self._credential.expires_at:
                # A cancelled request must not interrupt the saving of a single-use refresh token.
                renewed = Task(self._load).result()
                if renewed.certificate != self._credential.certificate:
                    self._tls = self._build_tls_context(renewed)
                self._credential, self._is_rejected = renewed, False
            return self._credential, self._tls

    def invalidate(self, rejected: Credential) -> None:
        self._is_rejected |= self.is_renewable and rejected is self._credential

    def _build_tls_context(self, credential: Credential) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self._config.cluster.get("insecure-skip-tls-verify"):
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            elif self._authority:
                context.load_verify_locations(cadata=self._authority.decode())
            else:
                context.load_default_certs()
            if credential.certificate:
                # OpenSSL loads keys only by path. These files have no name, so even kill -9 leaves nothing.
                with tempfile.TemporaryFile() as certificate_file, tempfile.TemporaryFile() as key_file:
                    for file, content in (
                        (certificate_file, credential.certificate),
                        (key_file, credential.key),
                    ):
                        file.write(content)
                        file.seek(0)
                    context.load_cert_chain(
                        f"/dev/fd/{certificate_file.fileno()}", f"/dev/fd/{key_file.fileno()}", ""
                    )
        except (ValueError, ssl.SSLError) as error:
            raise CredentialError(
                f"{self._config.path} holds a damaged certificate or key ({type(error).__name__})"
            ) from None
        return context
