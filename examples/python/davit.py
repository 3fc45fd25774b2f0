"""A typed layer over the bindings that componentize-py generates from `davit:controller`.

Subclass `Component` in the application's module, and bind it to the names `Setup` and `Reconciler`.
Refusals are raised as `ApiError`, and the standard `logging` module writes to the host's log.
"""

import json
import linecache
import logging
import math
import sys
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Literal, NotRequired, TypedDict

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports import reconciler
from wit_world.imports import cache, client, log, recorder, types
from wit_world.imports.client import PatchType as PatchType
from wit_world.imports.context import Call as Call
from wit_world.imports.types import Key as Key

type Object = dict[str, Any]
type Option = str | int | bool


class ApiError(Exception):
    """A refusal by the API server, or by the host if `code` is 0."""

    def __init__(self, error: types.Error) -> None:
        super().__init__(f"{error.reason}: {error.message}")
        self.code = error.code
        self.reason = error.reason
        self.status: Object | None = json.loads(error.status) if error.status else None


class NotFoundError(ApiError):
    """The object does not exist."""


class ConflictError(ApiError):
    """The object has changed, or a precondition does not hold."""


class TerminalError(Exception):
    """Fails a sync without a retry. The key is synced again when it is next queued.

    Do not raise it for an `ApiError`: even `Invalid` may come from an admission policy that relents.
    """


def _checked[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return function(*args, **kwargs)
    except Err as refusal:
        error: types.Error = refusal.value
    raise {"NotFound": NotFoundError, "Conflict": ConflictError}.get(error.reason, ApiError)(error)


class Watch(TypedDict):
    """Objects to cache, and what their changes queue. `Kind.declared` gives the `resource`."""

    name: str
    resource: Object
    triggers: NotRequired[list[Literal["ownKey", "singleton", "readers"] | dict[Literal["owner"], Object]]]
    namespace: NotRequired[str]
    labelSelector: NotRequired[str]
    fieldSelector: NotRequired[str]
    metadataOnly: NotRequired[bool]
    managedFields: NotRequired[bool]
    onlyGenerationChanges: NotRequired[bool]
    optional: NotRequired[bool]
    skipSync: NotRequired[bool]


class Controller(TypedDict):
    """One queue and its workers."""

    name: str
    watches: NotRequired[list[Watch]]
    workers: NotRequired[int]
    backoff: NotRequired[dict[Literal["baseMs", "maxMs"], int]]
    maxRetries: NotRequired[int]
    resyncMs: NotRequired[int]
    initialKeys: NotRequired[list[dict[Literal["namespace", "name"], str]]]


class Permission(TypedDict):
    """What a `Client` may do, as in RBAC."""

    resource: str
    verbs: list[
        Literal["get", "list", "create", "update", "patch", "delete", "deletecollection"]
        | Literal["bind", "escalate", "approve", "use"]
    ]
    group: NotRequired[str]
    subresource: NotRequired[str]
    names: NotRequired[list[str]]
    namespaces: NotRequired[list[str]]


class Declaration(TypedDict):
    """What a component asks of the host. `declaration.schema.json` explains each field."""

    controllers: list[Controller]
    permissions: NotRequired[list[Permission]]


class Kind(types.ResourceType):
    """A kind of object, such as `Kind("apps", "v1", "Deployment", "deployments", namespaced=True)`."""

    def declared(self) -> Object:
        """This kind in the form that a declaration uses."""
        return asdict(self)


@dataclass(frozen=True)
class Cache:
    """Reads the cache of the declared watch of this name. The cache lags behind the cluster."""

    watch: str

    def get(self, key: Key) -> Object | None:
        """One object, if it exists."""
        found = _checked(cache.get, self.watch, key)
        return None if found is None else _decode(found)

    def list(self, **options: Option) -> Iterator[Object]:
        """The objects that match `namespace` and `labelSelector`, decoded a page at a time."""
        with _checked(cache.list, self.watch, _options(options)) as listing:
            while page := listing.next_page():
                yield from map(_decode, page)


@dataclass(frozen=True)
class Client:
    """Calls the API server. `options` are those that the WIT names for each function."""

    kind: Kind
    subresource: str = ""

    def get(self, key: Key, **options: Option) -> Object:
        """Reads one object from the API server."""
        return _decode(_checked(client.get, self._target(key), _options(options)))

    def list(self, namespace: str = "", **options: Option) -> Object:
        """The server's list object, for one namespace or all."""
        return _decode(_checked(client.list, self._target(Key(namespace, "")), _options(options)))

    def create(self, key: Key, body: Object, **options: Option) -> Object:
        """Creates an object (`key.name` is empty), or posts to the subresource of one."""
        return _decode(_checked(client.create, self._target(key), _encode(body), _options(options)))

    def update(self, key: Key, body: Object, **options: Option) -> Object:
        """Replaces an object."""
        return _decode(_checked(client.update, self._target(key), _encode(body), _options(options)))

    def patch(self, key: Key, how: PatchType, body: object, **options: Option) -> Object:
        """Patches an object."""
        return _decode(_checked(client.patch, self._target(key), how, _encode(body), _options(options)))

    def delete(self, key: Key, **options: Option) -> Object:
        """Deletes an object, and returns it or a `Status`."""
        return _decode(_checked(client.delete, self._target(key), _options(options)))

    def _target(self, key: Key) -> client.Target:
        return client.Target(self.kind, key.namespace, key.name, self.subresource)


def _options(options: dict[str, Option]) -> list[tuple[str, str]]:
    return [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in options.items()]


def _encode(value: object) -> bytes:
    return json.dumps(value, allow_nan=False).encode()


def _decode(text: bytes) -> Object:
    decoded: Object = json.loads(text)
    return decoded


def event(kind: Kind, subject: Object, reason: str, message: str, *, warning: bool = False) -> None:
    """Records a Kubernetes event about `subject`."""
    metadata = subject["metadata"]
    api_version = f"{kind.group}/{kind.version}".removeprefix("/")
    reference = recorder.ObjectReference(
        api_version, kind.kind, metadata.get("namespace", ""), metadata["name"], metadata["uid"]
    )
    event_type = recorder.EventType.WARNING if warning else recorder.EventType.NORMAL
    _checked(recorder.emit, reference, event_type, reason, _text(message))


def _text(message: str) -> str:
    # A Python string may hold lone surrogates, on which the bindings would trap.
    return message.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Requeue:
    """Returned by an unfinished sync. The host retries with backoff, and logs only at debug level."""

    reason: str = ""


class Component(exports.Setup, exports.Reconciler):
    """The exports of the world `controller`."""

    def __init_subclass__(cls) -> None:
        """Runs during the build, while files can still be read."""
        _prepare_tracebacks(sys.modules[cls.__module__].__file__, __file__)

    @abstractmethod
    def declare(self, config: Object) -> Declaration:
        """The declaration for the operator's `config`. An exception refuses the component."""

    @abstractmethod
    def reconcile(self, call: Call, key: Key) -> timedelta | Requeue | None:
        """Syncs `key`. Returns None when done, or the longest wait before the next sync.

        `TerminalError` fails it for good. Any other exception fails it, and it is retried.
        """

    def setup(self, call: Call) -> bytes:
        """The export `setup`."""
        try:
            return _encode(self.declare(_decode(call.config())))
        except Exception as error:
            raise Err(_report(error)) from None

    def sync(self, call: Call, key: Key) -> reconciler.Outcome:
        """The export `sync`."""
        try:
            match self.reconcile(call, key):
                case None:
                    return reconciler.Outcome_Done()
                case Requeue(reason):
                    return reconciler.Outcome_Requeue(_text(reason))
                case delay:
                    return reconciler.Outcome_AgainAfter(max(0, math.ceil(delay / timedelta(milliseconds=1))))
        except TerminalError as error:
            return reconciler.Outcome_Terminal(_text(str(error)))
        except Exception as error:
            # An exception that reached the bindings would trap, and the host would drop the instance.
            return reconciler.Outcome_Failed(_report(error))


def _report(error: Exception) -> str:
    """Logs the traceback, and returns one line for the host to report."""
    log.write(log.Level.ERROR, _text("".join(traceback.format_exception(error)).rstrip()), [])
    return _text(f"{type(error).__name__}: {error}")


def _prepare_tracebacks(*sources: str | None) -> None:
    """Loads what `traceback` needs during the build, because a running guest has no files."""
    for path in filter(None, sources):
        # An entry without a modification time is never checked against its file.
        linecache.cache[path] = (0, None, linecache.getlines(path), path)
    for module in ("ast", "difflib", "unicodedata", "_suggestions"):
        with suppress(ImportError):
            __import__(module)


class _HostLog(logging.Handler):
    _LEVELS = (
        (logging.ERROR, log.Level.ERROR),
        (logging.WARNING, log.Level.WARN),
        (logging.INFO, log.Level.INFO),
        (logging.DEBUG, log.Level.DEBUG),
    )

    def emit(self, record: logging.LogRecord) -> None:
        level = next((level for least, level in self._LEVELS if record.levelno >= least), log.Level.TRACE)
        kept = log.max_level()
        if kept is not None and level.value <= kept.value:
            log.write(level, _text(self.format(record)), [("logger", record.name)])


logging.basicConfig(level=logging.NOTSET, format="%(message)s", handlers=[_HostLog()])
