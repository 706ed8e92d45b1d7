"""Load a kubeconfig's credentials on the host that has it, by client-go's rules."""

import base64
import json
import math
import posixpath
import shlex
import time
from dataclasses import replace
from datetime import datetime
from functools import partial
from urllib.parse import quote_plus, urlencode

import yaml

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.nested_dict import Json, get_nested
from pyinfra_cilium.host.shell import CommandFailed, Shell
from pyinfra_cilium.kube.credentials import Credential, CredentialCache, CredentialError
from pyinfra_cilium.kube.kubeconfig import Kubeconfig, select_context

# How long the content of a token or certificate file is used before the file is read again.
_FILE_TTL_SECONDS = 60
# An OIDC token is refreshed this long before it expires, or after half of a shorter lifetime. client-go waits
# until 10 s before, so the Cilium CLI and this process do not both spend one refresh token.
_OIDC_MARGIN_SECONDS = 120
_STATIC_KEYS = "token", "username", "client-certificate", "client-certificate-data"
_CLUSTER_INFO_KEYS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


def build_credential_cache(shell: Shell, config: Kubeconfig) -> CredentialCache:
    loader = _Loader(shell, config)
    is_renewable = any(map(config.user.get, ("exec", "auth-provider", "tokenFile", "client-certificate")))
    authority = loader.read_pem(config.cluster, "certificate-authority")
    return CredentialCache(config, authority, partial(loader.load, authority), is_renewable=is_renewable)


class _Loader:
    def __init__(self, shell: Shell, config: Kubeconfig) -> None:
        self._shell, self._config = shell, config
        self._directory = posixpath.dirname(config.path) or "."

    def load(self, authority: bytes) -> Credential:
        user = self._config.user
        if user.get("exec") and not any(map(user.get, ("tokenFile", *_STATIC_KEYS))):
            return self._run_exec_plugin(user["exec"], authority)
        certificate, key = (self.read_pem(user, name) for name in ("client-certificate", "client-key"))
        reads_file = user.get("tokenFile") or user.get("client-certificate")
        credential = Credential(
            "", certificate, key, time.time() + _FILE_TTL_SECONDS if reads_file else math.inf
        )
        if user.get("tokenFile"):
            token = self._read_file(user["tokenFile"]).decode().strip()
            expires_at = _get_claim(token, "exp", math.inf)
        elif user.get("auth-provider") and not user.get("token"):
            token = self._load_oidc_token()
            expires_at = _get_refresh_time(token)
        else:
            return credential
        return replace(credential, token=token, expires_at=min(credential.expires_at, expires_at))

    def read_pem(self, section: Json, key: str) -> bytes:
        """Return the content of `<key>-data`, or else of the file that `key` names."""
        try:
            inline = base64.b64decode(get_nested(section, f"{key}-data", ""))
        except (TypeError, ValueError):
            raise CredentialError(f"{key}-data in {self._config.path} is not base64") from None
        return inline or (self._read_file(section[key]) if section.get(key) else b"")

    def _read_file(self, path: str) -> bytes:
        path = posixpath.join(self._directory, path)
        return base64.b64decode(self._run_script(f"reading {path}", f"base64 <{shlex.quote(path)}"))

    def _run_script(
        self,
        action: str,
        script: str,
        files: dict[str, bytes] | None = None,
        environment: dict[str, str] | None = None,
    ) -> str:
        try:
            return self._shell.run(script, files=files, environment=environment)
        except CommandFailed as error:
            raise CredentialError(f"{action} failed on {self._shell.name}: {error}") from None

    def _run_exec_plugin(self, plugin: Json, authority: bytes) -> Credential:
        spec: Json = {"interactive": False}
        if plugin.get("provideClusterInfo"):
            cluster = self._config.cluster
            extensions = {
                entry["name"]: entry["extension"] for entry in get_nested(cluster, "extensions", [])
            }
            spec["cluster"] = {key: cluster[key] for key in _CLUSTER_INFO_KEYS if key in cluster} | {
                "certificate-authority-data": base64.b64encode(authority).decode(),
                "config": extensions.get(_EXEC_EXTENSION),
            }
        request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
        environment = {variable["name"]: variable["value"] for variable in get_nested(plugin, "env", [])}
        environment["KUBERNETES_EXEC_INFO"] = json.dumps(request)
        # The arguments may hold a client secret, so they are in a file, which -vvv does not print.
        command = shlex.join([get_nested(plugin, "command", ""), *get_nested(plugin, "args", [])])
        files = {"plugin": f"cd {shlex.quote(self._directory)}\n{command}".encode()}
        subject = f"the exec plugin of {self._config.path}"
        output = self._run_script(subject, '. "$work/plugin"', files, environment)
        try:
            status = json.loads(output)["status"]
            expiry = status.get("expirationTimestamp")
            return Credential(
                get_nested(status, "token", ""),
                get_nested(status, "clientCertificateData", "").encode(),
                get_nested(status, "clientKeyData", "").encode(),
                datetime.fromisoformat(expiry).timestamp() if expiry else math.inf,
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            raise CredentialError(f"{subject} did not print an ExecCredential") from None

    def _load_oidc_token(self) -> str:
        """Return a valid ID token. The kubeconfig is read again, since the Cilium CLI refreshes it too."""
        path = self._config.path
        document = yaml_loader.parse_documents(self._read_file(posixpath.basename(path)), path)[0]
        provider = get_nested(select_context(document, path, self._config.context).user, "auth-provider", {})
        if provider.get("name") != "oidc":
            raise CredentialError(
                f'{path} has the auth-provider "{provider.get("name")}", which client-go has removed; '
                "use that provider's exec plugin"
            )
        settings = get_nested(provider, "config", {})
        token: str = get_nested(settings, "id-token", "")
        usable_until = (
            _get_refresh_time(token) if settings.get("refresh-token") else _get_claim(token, "exp", 0)
        )
        if time.time() < usable_until:
            return token
        if absent := [
            key for key in ("refresh-token", "idp-issuer-url", "client-id") if not settings.get(key)
        ]:
            raise CredentialError(
                f"the id-token in {path} has expired, and it has no {absent[0]}; log in again"
            )
        # An issuer may accept each refresh token only once, so the new one must be saved.
        action, target = f"saving a refreshed id-token in {path}", shlex.quote(path)
        self._run_script(action, f": >>{target}")
        settings |= self._refresh_oidc_tokens(settings)
        self._run_script(
            action, f'cat "$work/kubeconfig" >{target}', {"kubeconfig": yaml.safe_dump(document).encode()}
        )
        return str(settings["id-token"])

    def _refresh_oidc_tokens(self, settings: Json) -> Json:
        """Return the new `id-token` and `refresh-token`."""
        issuer = settings["idp-issuer-url"].removesuffix("/")
        form = {"grant_type": "refresh_token", "refresh_token": settings["refresh-token"]}
        headers = "Accept: application/json\n"
        if secret := settings.get("client-secret"):
            login = f"{quote_plus(settings['client-id'])}:{quote_plus(secret)}"
            headers += f"Authorization: Basic {base64.b64encode(login.encode()).decode()}\n"
        else:
            form["client_id"] = settings["client-id"]
        authority = self.read_pem(settings, "idp-certificate-authority")
        files = {"form": urlencode(form).encode(), "headers": headers.encode(), "authority": authority}
        curl = "curl -fgsS --max-time 30" + (' --cacert "$work/authority"' if authority else "")
        action = f"refreshing the id-token of {self._config.path} at {issuer}"

        def fetch_json(url: str, options: str = "") -> Json:
            script = f"{curl} {options} --url {shlex.quote(url)}"
            answer: Json = json.loads(self._run_script(action, script, files, self._shell.settings.proxy))
            return answer

        try:
            endpoint = fetch_json(f"{issuer}/.well-known/openid-configuration")["token_endpoint"]
            tokens = fetch_json(endpoint, '--header "@$work/headers" --data-binary "@$work/form"')
            refresh_token = tokens.get("refresh_token") or settings["refresh-token"]
            return {"id-token": tokens["id_token"], "refresh-token": refresh_token}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise CredentialError(f"{action} failed: the issuer returned no id_token") from None


def _get_claim(token: str, name: str, default: float) -> float:
    """Return a time claim of a JWT. An opaque token has none."""
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))[name])
    except (IndexError, KeyError, TypeError, ValueError):
        return default


def _get_refresh_time(id_token: str) -> float:
    expiry = _get_claim(id_token, "exp", 0)
    return expiry - min(_OIDC_MARGIN_SECONDS, (expiry - _get_claim(id_token, "iat", 0)) / 2)
