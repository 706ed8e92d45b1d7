"""Faults that the lab's API server cannot be made to give, from a scripted one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.credentials import Credential, CredentialCache
from pyinfra_cilium.kube.kubeconfig import Kubeconfig
from pyinfra_cilium.kube.objects import Ref
from pyinfra_cilium.kube.transport import ApiError, Transport

MAP = Ref("", "ConfigMap", "default", "a")


@pytest.fixture
def scripted():
    answers, paths = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            code, *documents = answers.pop(0)
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b"".join(json.dumps(document).encode() + b"\n" for document in documents))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        config = Kubeconfig("", "", "", {"server": f"http://127.0.0.1:{server.server_port}"}, {})
        credentials = CredentialCache(config, b"", Credential, is_renewable=False)
        yield Api(config, Transport(config, credentials, None, 1)), answers, paths
        server.shutdown()


def test_throttling_and_server_errors_are_retried(scripted):
    api, answers, _ = scripted
    answers += [(429, {}), (503, {}), (500, {"message": "etcdserver: leader changed"}), (200, {"data": {}})]
    assert api.get(MAP) == {"data": {}}


@pytest.mark.parametrize(
    "answer", [(403, {"message": "no"}), (500, {"message": "failed to create typed patch object"})]
)
def test_permanent_error_is_not_retried(scripted, answer):
    api, answers, paths = scripted
    answers.append(answer)
    with pytest.raises(ApiError, match=answer[1]["message"]):
        api.get(MAP)
    assert len(paths) == 1


def test_a_watch_that_expires_starts_again_from_a_list(scripted):
    def item(name):
        return {"kind": "ConfigMap", "metadata": {"name": name}}

    def listing(version, *names):
        return 200, {"metadata": {"resourceVersion": version}, "items": list(map(item, names))}

    def changed(objects):
        seen.append(sorted(objects))
        if "last" in objects:
            raise EOFError

    api, answers, paths = scripted
    answers += [
        listing("1", "a"),
        (200, {"type": "ADDED", "object": item("b")}, {"type": "ERROR", "object": {"code": 410}}),
        listing("9", "b"),
        (200, {"type": "DELETED", "object": item("b")}, {"type": "ADDED", "object": item("last")}),
    ]
    seen = []
    with pytest.raises(EOFError):
        api.follow(make_collection_ref("", "ConfigMap", "default"), changed)
    assert seen == [["a"], ["a", "b"], ["b"], [], ["last"]]
    assert "resourceVersion=9" in paths[-1]
