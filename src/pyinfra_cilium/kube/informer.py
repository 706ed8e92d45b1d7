"""A local copy of some kinds of object, kept current by watches."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Self

from pyinfra_cilium.core.concurrency import Event, Task
from pyinfra_cilium.core.nested_dict import Json
from pyinfra_cilium.kube.api import Api, make_collection_ref
from pyinfra_cilium.kube.objects import Ref

NODES = make_collection_ref("", "Node")


class Informer:
    """`selectors` maps each key, a `Ref` whose name is ignored, to a label selector for that kind."""

    def __init__(self, api: Api, selectors: Mapping[Ref, str]) -> None:
        self._api, self._selectors = api, selectors
        # By key and then by name.
        self.objects: dict[Ref, dict[str, Json]] = {}
        self._changed = Event()

    def __enter__(self) -> Self:
        """Return when every kind has been listed."""
        self._watches = [Task(self._watch_kind, key) for key in self._selectors]
        try:
            while len(self.objects) < len(self._watches):
                self.wait_for_change()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for watch in self._watches:
            watch.cancel()

    def _watch_kind(self, key: Ref) -> None:
        self._api.follow(
            key._replace(name=""), partial(self._store_objects, key), labelSelector=self._selectors[key]
        )

    def _store_objects(self, key: Ref, objects: dict[str, Json]) -> None:
        self.objects[key] = objects
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def wait_for_change(self) -> None:
        """Wait for an event or a call of `wake`, for at most 0.5 s. Raises the error of a failed watch."""
        self._changed.wait(0.5)
        # Events come in bursts on a large cluster, and the caller evaluates each burst once.
        time.sleep(0.02)
        self._changed.clear()
        for watch in self._watches:
            if watch.done:
                watch.result()
