"""A copy of one kind of object, kept current by list and watch."""

import contextlib
import json
import threading
from collections.abc import Callable

import urllib3

from lab.api import Api, ApiError, Obj

API_FAULTS = (ApiError, urllib3.exceptions.HTTPError, OSError)


def key(obj: Obj) -> str:
    meta = obj["metadata"]
    return f"{meta['namespace']}/{meta['name']}" if "namespace" in meta else str(meta["name"])


class Informer:
    """`changed` gets the key of each object that changes.

    `path` gives None while the kind is not served, and is then not asked again until `wake`.
    """

    def __init__(
        self, api: Api, path: Callable[[], str | None], changed: Callable[[str], object], fields: str = ""
    ) -> None:
        self.objects: dict[str, Obj] = {}
        self.synced = False
        self._path = path
        self._api, self._changed, self._query = api, changed, f"?fieldSelector={fields}"
        self._stopped, self._woken = threading.Event(), threading.Event()
        self._stream: urllib3.BaseHTTPResponse | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def all(self) -> list[Obj]:
        return list(self.objects.values())

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self.wake()
        if self._stream:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # it may have just ended
                self._stream.shutdown()

    def _run(self) -> None:
        while not self._stopped.is_set():
            if path := self._path():
                with contextlib.suppress(*API_FAULTS, ValueError):  # a stream cut short is not JSON
                    self._follow(path + self._query)
                self._stopped.wait(0.05)
            else:
                self.objects, self.synced = {}, False
                self._woken.wait()
                self._woken.clear()

    def _follow(self, url: str) -> None:
        listing = self._api.request("GET", url)
        before, self.objects = self.objects, {key(obj): obj for obj in listing["items"]}
        self.synced = True
        for name in {"", *before, *self.objects}:
            self._changed(name)
        url += f"&watch=true&resourceVersion={listing['metadata']['resourceVersion']}"
        self._stream = stream = self._api.pool.request("GET", url, preload_content=False, timeout=None)
        with contextlib.closing(stream):
            if stream.status != 200 or self._stopped.is_set():
                return
            assert isinstance(stream, urllib3.HTTPResponse)
            for line in stream:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                name = key(event["object"])
                if event["type"] == "DELETED":
                    self.objects.pop(name, None)
                else:
                    self.objects[name] = event["object"]
                self._changed(name)
