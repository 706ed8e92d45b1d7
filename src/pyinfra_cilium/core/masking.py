"""Keep secrets out of what is printed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

HIDDEN = "(hidden)"

_SECRET_WORD = re.compile(r"pass|pwd|\w*(passw(or)?d|passphrase|token|secret|credentials?|apikey)")
# A key is secret after one of these words. Other keys are names, as in a toleration or a selector.
_SECRET_KEYS = {"access", "api", "auth", "client", "encryption", "license", "private", "shared"}
# A name that starts or ends with one of these words says where a secret is kept, or how it is treated.
_FIRST_WORDS_OF_A_REFERENCE = {"existing", "enable", "use"}
_LAST_WORDS_OF_A_REFERENCE = {
    *("name", "names", "namespace", "ref", "file", "path", "dir", "id", "url", "type"),
    *("enabled", "sync", "ttl", "duration", "seconds", "mode", "policy"),
}

# A PEM block, plain or in base64.
_PEM = re.compile(r"-----BEGIN|LS0tLS1CRUdJT")
# In running text, a login is what stands before an @ in the host's place, or after a colon that no port
# follows. The second form finds a password that holds a slash or a space.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s]{1,2000}|[^/\s:@\[]{0,200}:(?![0-9]+\b)[^\n]{0,2000})@")
_URL_QUERY = re.compile(r"""(://[^\s?]{1,2000}\?)[^\s"']*[^\s"':,.]""")
# Proxies are often written without a scheme. An image's `name:tag@sha256:...` has the same shape.
_BARE_LOGIN = re.compile(r"(?<![\w./:@-])[\w.-]++:(?!//)[^\s@]{1,2000}@(?!sha256:)(?:\S{0,2000}@)?")
# The start of `name=value`, `"name": value` or `--name value`. Quotes are escaped where JSON holds JSON.
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]++)\\*+["']?[ \t]*[:=][ \t]*|(--[\w.-]++)[ \t]+(?!-))""")
# The start of an environment variable's value in Kubernetes' JSON, which errors of Helm quote.
_VARIABLE = re.compile(r'"name\\?": ?\\?"([\w.-]++)\\?", ?\\?"value\\?": ?')
# A quoted value ends at its quote, a YAML block at the end of the text, and any other with its line.
_VALUE = re.compile(r""""(?:\\.|[^"\\])*+"|'[^']*+'|[|>][-+]?\n[\s\S]*|.+""")


@dataclass(frozen=True)
class SecretValue:
    """A secret, which no message or repr shows by accident."""

    text: str = field(repr=False)


def is_secret_name(name: str) -> bool:
    """Whether a key, flag or environment variable of this name holds a secret itself."""
    last_part = name.rpartition(".")[2]
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", last_part)]
    if not words or words[0] in _FIRST_WORDS_OF_A_REFERENCE or words[-1] in _LAST_WORDS_OF_A_REFERENCE:
        return False
    if "key" in words[1:] and (last_part.isupper() or _SECRET_KEYS.intersection(words)):
        return True
    return any(_SECRET_WORD.fullmatch(word) for word in words)


def mask_url(url: str) -> str:
    """A whole URL without its login and its query, however they are written."""
    scheme, _, rest = url.partition("://")
    if not rest:
        return url
    login, _, address = rest.rpartition("@")
    if "?" in login and ":" not in login:
        # That @ belongs to the query.
        login, address = "", rest
    address, _, query = address.partition("?")
    return f"{scheme}://{f'{HIDDEN}@' if login else ''}{address}{f'?{HIDDEN}' if query else ''}"


def mask_logins(text: str) -> str:
    """Running text without the logins and queries of its URLs."""
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(f"{HIDDEN}@", text))


def format_error(error: Exception) -> str:
    return mask_logins("\n".join([str(error), *getattr(error, "__notes__", ())]))


def mask_text(text: str) -> str:
    """Text that a user or another program wrote, such as a config file or a log, without its secrets."""
    for pattern in (_VARIABLE, _NAME):
        text = _mask_values(text, pattern)
    return _BARE_LOGIN.sub(f"{HIDDEN}@", mask_logins(text))


def _mask_values(text: str, name_pattern: re.Pattern[str]) -> str:
    kept, position = [], 0
    for name in name_pattern.finditer(text):
        if name.start() < position or not is_secret_name(name[name.lastindex or 0]):
            continue
        if value := _VALUE.match(text, name.end()):
            kept += [text[position : value.start()], HIDDEN]
            position = value.end()
    return "".join([*kept, text[position:]])


def mask_secrets(value: Any, name: str = "") -> Any:
    """`value` without what is secret by its content, or by its `name` as a key or an environment variable."""
    if isinstance(value, dict):
        variable = str(value.get("name", name))
        return {key: mask_secrets(item, variable if key == "value" else key) for key, item in value.items()}
    if isinstance(value, list):
        before = [None, *value]
        return [mask_secrets(item, _get_flag_name(before[at], item) or name) for at, item in enumerate(value)]
    if value in (None, "", "true", "false") or isinstance(value, bool):
        return value
    if is_secret_name(name) or _PEM.search(str(value)):
        return HIDDEN
    return mask_text(value) if isinstance(value, str) else value


def _get_flag_name(before: Any, item: Any) -> str:
    """The secret flag that `item` is the value of, as in `["--token", "x"]`, if there is one."""
    is_flag = isinstance(before, str) and re.fullmatch(r"--?[\w.-]+", before)
    return before if is_flag and is_secret_name(before) and not str(item).startswith("--") else ""


def find_placeholder_path(value: Any) -> str | None:
    """Where `value` holds what is printed in a secret's place, as in `.env[0].value`. None if nowhere."""
    if isinstance(value, str | SecretValue):
        return "" if HIDDEN in (value.text if isinstance(value, SecretValue) else value) else None
    parts: Iterable[tuple[str, Any]] = ()
    if isinstance(value, dict):
        parts = ((f".{key}", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        parts = ((f"[{at}]", item) for at, item in enumerate(value))
    return next(
        (step + rest for step, item in parts if (rest := find_placeholder_path(item)) is not None), None
    )
