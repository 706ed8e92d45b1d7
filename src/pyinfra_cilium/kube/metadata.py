"""The shapes of names, labels and annotations."""

from pyinfra_cilium.core.schema import Labels, Pattern, parse_string

_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
NAME = Pattern(rf"(?=.{{1,253}}$){_DOMAIN}", 'a name of lower-case letters, digits, "-" and "."')
_KEY = Pattern(rf"([-A-Za-z0-9.:]{{1,253}}/)?{_WORD}", 'a label key, such as "example.com/rack"')
LABELS = Labels(_KEY, Pattern(f"({_WORD})?", 'a label value: up to 63 letters, digits, "-", "_" and "."'))
ANNOTATIONS = Labels(_KEY, parse_string)

DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
