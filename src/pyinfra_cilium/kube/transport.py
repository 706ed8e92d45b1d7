"""HTTP requests to one API server, riding out transient faults."""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any
from urllib.parse import urlencode

import urllib3

from pyinfra_cilium.core.concurrency import BoundedSemaphore, start_in_thread
from pyinfra_cilium.core.findings import DeploymentError, RunAborted
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.kube.credentials import Credential, CredentialCache, CredentialError
from pyinfra_cilium.kube.kubeconfig import Kubeconfig
from pyinfra_cilium.kube.proxy import build_socks_dialer, get_http_proxy, get_proxy_url
from pyinfra_cilium.kube.tunnel import CONNECT_SECONDS, Dial, dial_directly
from pyinfra_cilium.workarounds import connect_pools_by, connected_socket

_JSON = "application/json"
# Seconds to connect, and to wait for the next byte.
_TIMEOUTS = (CONNECT_SECONDS, 30)
# How long a fault may last while we only read. A run that is under way waits longer.
_RETRY_SECONDS = 10.0
# A server that has just restarted refuses everyone until it has read its roles.
_WARM_UP_SECONDS = 10
# Server-side apply answers these mistakes with a 500.
_PERMANENT = ("failed to create typed patch object", "failed to convert new object")


class ApiUnreachableError(RunAborted):
    """The server did not answer. That never means that an object is absent."""


class ApiError(DeploymentError):
    """The server answered with an error, which `status` holds."""

    def __init__(self, code: int, status: Json) -> None:
        self.code = code
        self.status = status
        plain = "the API server does not accept the kubeconfig's credentials" if code == 401 else None
        super().__init__(plain or status.get("message") or f"the API server answered {code}")


@cache
def start_client_import() -> Callable[[], object]:
    """Import `kubernetes` while the first SSH command is in flight. The result awaits the import."""
    return start_in_thread(partial(import_module, "kubernetes"))


class Transport:
    def __init__(
        self, config: Kubeconfig, credentials: CredentialCache, dial: Dial | None, connections: int
    ) -> None:
        start_client_import()()
        from kubernetes.client import Configuration
        from kubernetes.client.rest import RESTClientObject
        from kubernetes.config import load_kube_config_from_dict

        self.server = config.server
        # A probe in the background gives up early, and must not make the rollout beside it do so.
        self._retry_timeout = ContextVar("retry_timeout", default=_RETRY_SECONDS)
        self._credentials = credentials
        self._impersonation = config.impersonation_headers
        self._slots = BoundedSemaphore(connections)
        self._warm_at = 0.0
        self._has_authenticated = False
        # Proxy variables are for downloads. Only the kubeconfig's own proxy-url stands before the API.
        configuration = Configuration(proxy="", no_proxy="", retries=False)
        load_kube_config_from_dict(config.as_inline_document(), client_configuration=configuration)
        configuration.connection_pool_maxsize = connections
        self._static_authorization: str = configuration.api_key.get("BearerToken", "")
        if (proxy := get_proxy_url(config)) and proxy.scheme == "socks5":
            dial = build_socks_dialer(proxy, dial or dial_directly)
        elif proxy:
            configuration.proxy, configuration.proxy_headers = get_http_proxy(proxy)
        self._client = RESTClientObject(configuration)
        if dial:
            connect_pools_by(self._client.pool_manager, dial)

    @contextlib.contextmanager
    def retry_for(self, seconds: float) -> Iterator[None]:
        """Let a fault last this long, within the block and the tasks that it starts."""
        before = self._retry_timeout.set(seconds)
        try:
            yield
        finally:
            self._retry_timeout.reset(before)

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """The body of a successful answer."""
        deadline, pause = time.monotonic() + self._retry_timeout.get(), 0.1
        sent = {"Accept-Encoding": "gzip", **(headers or {})}
        while True:
            fault: DeploymentError
            try:
                with self._slots:
                    response = self.open(method, path, query, body, sent)
                    data = response.data
            except CredentialError as error:
                if not self._has_authenticated:
                    raise
                fault = ApiUnreachableError(f"cannot renew the credentials for {self.server}: {error}")
            except (urllib3.exceptions.HTTPError, OSError) as error:
                fault = ApiUnreachableError(
                    f"cannot reach the API server at {self.server}: {_get_root_cause(error)}"
                )
                if "CERTIFICATE" in str(error):
                    raise fault from None
                self._warm_at = time.monotonic() + _WARM_UP_SECONDS
            else:
                if response.status < 300:
                    self._has_authenticated = True
                    return data
                is_status = response.headers.get("Content-Type", "").startswith("application/json")
                fault = ApiError(response.status, json.loads(data) if is_status else {})
                if not self._is_transient(fault):
                    raise fault
            if time.monotonic() + pause > deadline:
                raise fault
            time.sleep(pause)
            pause = min(pause * 2, 2)

    def open(
        self, method: str, path: str, query: Mapping[str, Any] | None, body: Any, headers: Mapping[str, str]
    ) -> urllib3.BaseHTTPResponse:
        """One attempt, with its answer still unread."""
        from kubernetes.client.exceptions import ApiException

        credential = self._get_credential()
        defaults = {"Accept": _JSON, "Content-Type": _JSON, "User-Agent": "pyinfra-cilium"}
        sent = urllib3.HTTPHeaderDict(defaults | dict(headers))
        for name, value in self._build_identity_headers(credential):
            # The server expects UTF-8, and http.client encodes as Latin-1.
            sent.add(name, value.encode().decode("latin-1"))
        url = self.server + path + (f"?{urlencode(query)}" if query else "")
        try:
            answer = self._client.request(method, url, sent, body, _request_timeout=_TIMEOUTS)
        except ApiException as error:
            # The client wraps TLS errors in this.
            raise OSError(" ".join(str(error.reason).split())) from None
        response: urllib3.BaseHTTPResponse = answer.response
        if response.status == 401:
            self._credentials.invalidate(credential)
        return response

    def get_identity_headers(self) -> list[tuple[str, str]]:
        """Return the authorization and impersonation headers for a request on a `open_raw_connection`."""
        return self._build_identity_headers(self._get_credential())

    def _build_identity_headers(self, credential: Credential) -> list[tuple[str, str]]:
        value = f"Bearer {credential.token}" if credential.token else self._static_authorization
        return [*([("Authorization", value)] if value else []), *self._impersonation]

    def _get_credential(self) -> Credential:
        credential, tls = self._credentials.get_current()
        pools = self._client.pool_manager
        if pools.connection_pool_kw.get("ssl_context") is not tls:
            # The server checks a connection's certificate at each request, so none may outlast a renewal.
            pools.connection_pool_kw["ssl_context"] = tls
            pools.clear()
        return credential

    def open_raw_connection(self) -> socket.socket:
        """A new connection to the server, by the same way as all others, for a protocol other than HTTP."""
        self._get_credential()
        try:
            return connected_socket(self._client.pool_manager, self.server)
        except urllib3.exceptions.HTTPError as error:
            raise OSError(_get_root_cause(error)) from None

    def _is_transient(self, error: ApiError) -> bool:
        if error.code == 401 and self._has_authenticated and self._credentials.is_renewable:
            return True
        if error.code in (401, 403):
            return time.monotonic() < self._warm_at
        return error.code == 429 or (error.code >= 500 and not any(text in str(error) for text in _PERMANENT))


def _get_root_cause(error: BaseException) -> str:
    """The innermost reason, without urllib3's wrapping."""
    while inner := next((arg for arg in error.args if isinstance(arg, OSError)), error.__cause__):
        if isinstance(error, OSError):
            break
        error = inner
    return " ".join(str(getattr(error, "reason", None) or error).split())
