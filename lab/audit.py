"""What the admin kubeconfig's user asked of the API server."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

ADMIN = "kubernetes-admin"
POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "users": [ADMIN]}],
}


@dataclass(frozen=True)
class Request:
    verb: str
    resource: str  # "pods", "pods/exec"; empty for discovery
    namespace: str
    name: str
    uri: str
    user_agent: str
    code: int | None  # None while it is being served

    @property
    def dry_run(self) -> bool:
        return "dryRun" in parse_qs(urlsplit(self.uri).query)

    @property
    def is_write(self) -> bool:
        reads = self.verb in ("get", "list", "watch") or self.resource == "pods/exec"
        return not (reads or self.dry_run or self.resource.startswith("selfsubject"))


def read(log: Path, offset: int) -> list[Request]:
    events = {}
    with log.open("rb") as lines:
        lines.seek(offset)
        for line in lines:
            if line.startswith(b'{"kind":"Event"') and line.endswith(b"\n"):
                event = json.loads(line)
                # A request that arrived before the offset may end after it.
                if event["stage"] == "RequestReceived" or event["auditID"] in events:
                    events[event["auditID"]] = event
    return [
        Request(
            verb=event["verb"],
            resource="/".join(ref[key] for key in ("resource", "subresource") if key in ref),
            namespace=ref.get("namespace", ""),
            name=ref.get("name", ""),
            uri=event["requestURI"],
            user_agent=event.get("userAgent", ""),
            code=event.get("responseStatus", {}).get("code"),
        )
        for event in events.values()
        for ref in [event.get("objectRef", {})]
    ]
