"""The one verified download."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import basename, dirname
from shlex import quote
from urllib.parse import unquote, urlsplit

from pyinfra_cilium.core import yaml_loader
from pyinfra_cilium.core.findings import PreflightError, build_invalid
from pyinfra_cilium.core.masking import HIDDEN, mask_url
from pyinfra_cilium.host.shell import CommandFailed, Shell

ARCHITECTURES = {"x86_64": "amd64", "amd64": "amd64", "aarch64": "arm64", "arm64": "arm64"}
_LARGEST_ARCHIVE = 512 << 20

# A URL may hold a password, so it reaches curl or wget in a file.
_FETCH = """\
fetch() {
  if command -v curl >/dev/null; then
    curl -fsSLg --connect-timeout 20 --speed-limit 1024 --speed-time 60 -K "$work/$1.curl" -o "$work/$1"
  else
    wget -nv --timeout=60 --tries=1 -i "$work/$1.url" -O "$work/$1"
  fi
}
"""
# One line of `<digest> <name>` among many, or a lone digest.
_PUBLISHED = """\
expected=$(tr -d '\\r' <"$work/sums" | name={name} awk '
  NF == 1 || $2 == ENVIRON["name"] || $2 == "*" ENVIRON["name"] {{ print tolower($1); exit }}')
"""
# macOS has shasum instead.
_HASH = """\
hasher=sha256sum; command -v sha256sum >/dev/null || hasher='shasum -a 256'
$hasher <"$work/download" >"$work/digest" &
"""
_VERIFY = """\
wait
actual=$(cut -d' ' -f1 "$work/digest")
[ "$actual" = "$expected" ] || { echo "its SHA-256 is $actual, expected ${expected:-none}" >&2; exit 1; }
"""


@dataclass(frozen=True)
class Download:
    """A URL that the host fetches, or a file on the control machine that is sent to it."""

    source: str
    sha256: str | None = None
    # Where the digest is published, for when `sha256` is not known.
    sums: str | None = None
    # For a user's own file, of which nobody publishes a digest, or content that the caller verifies.
    unverified: bool = False


def build_sibling_url(source: str, suffix: str) -> str:
    """The file with this suffix next to `source`. A URL keeps its query, which may hold a token."""
    path, mark, query = source.partition("?") if "://" in source else (source, "", "")
    return f"{path}{suffix}{mark}{query}"


def get_architecture(host: str, machine: str) -> str:
    if machine not in ARCHITECTURES:
        raise PreflightError(
            build_invalid("architecture", f"{host} is {machine}; only amd64 and arm64 are supported")
        )
    return ARCHITECTURES[machine]


def run_with_download(
    shell: Shell,
    download: Download,
    script: str,
    files: Mapping[str, bytes] | None = None,
    *,
    meanwhile: str = "",
) -> str:
    """Run `script` with the verified file at `$work/download`.

    `meanwhile` runs while the file is being hashed, so it must not trust it. Its failure counts only if the
    digest is right.
    """
    sources = {"download": download.source}
    if download.unverified:
        expected = ""
    elif download.sha256:
        expected = f"expected={quote(download.sha256.lower())}\n"
    else:
        sources = {"sums": download.sums or build_sibling_url(download.source, ".sha256sum"), **sources}
        expected = _PUBLISHED.format(name=quote(unquote(basename(download.source.partition("?")[0]))))
    sent, fetches = dict(files or {}), ""
    for name, source in sources.items():
        if "://" in source:
            _check_address(source)
            escaped = source.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "%0A")
            sent |= {f"{name}.url": source.encode(), f"{name}.curl": f'url = "{escaped}"'.encode()}
            fetches += f"fetch {name}\n"
        else:
            sent[name] = yaml_loader.read_file(source, _LARGEST_ARCHIVE)
    early = f"failed=; {meanwhile} || failed=yes\n" if meanwhile else "failed=\n"
    checked = expected + _HASH + early + _VERIFY if expected else early
    whole = f'{_FETCH}{fetches}{checked}[ -z "$failed" ] || exit 1\n{script}'

    def attempt() -> str:
        try:
            return shell.run(whole, files=sent, environment=shell.settings.proxy)
        except CommandFailed as error:
            said = _mask_credentials(str(error), download.source)
            raise CommandFailed(f"{mask_url(download.source)}: {said}") from None

    return shell.retrying(attempt)


def fetch_bytes(shell: Shell, url: str) -> bytes:
    """Download `url` on the host, and return its content. The caller verifies it."""
    return base64.b64decode(
        run_with_download(shell, Download(url, unverified=True), 'base64 <"$work/download"')
    )


def _check_address(url: str) -> None:
    """A login with a slash or a space in it would be taken for the host, and sent to a name server."""
    try:
        parts = urlsplit(url)
        usable = bool(parts.hostname) and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        usable = False
    if not usable:
        raise CommandFailed(
            f"{mask_url(url)}: this is not a valid URL; in a password, write a slash as %2F, "
            "a space as %20, a question mark as %3F and a hash as %23"
        )


def _mask_credentials(said: str, url: str) -> str:
    """curl and wget quote a URL in their errors, whole or in pieces."""
    login = url.partition("://")[2].rpartition("@")[0]
    for piece in re.split(r"[:/@?#& ]", f"{login} {url.partition('?')[2]}"):
        if len(piece) > 3:
            said = said.replace(piece, HIDDEN)
    return said


def install_binary(
    shell: Shell, download: Download, path: str, *, member: str | None, check: str = ""
) -> str:
    """Replace `path` atomically with `member` of a .tar.gz, or with the download itself.

    `check` is a script that may still reject the new file, then at `$staged`. Its output is returned.
    """
    unpack = f'tar -xzOf "$work/download" {quote(member)}' if member else 'cat "$work/download"'
    staging = f"""\
(umask 022; mkdir -p -- {quote(dirname(path))}) &&
  staged=$(mktemp {quote(f"{dirname(path)}/.{basename(path)}.XXXXXXXX")}) && {unpack} >"$staged\""""
    script = f"""\
chmod 755 "$staged"
{check}
mv -f -- "$staged" {quote(path)}
"""
    return run_with_download(shell, download, script, meanwhile=staging)
