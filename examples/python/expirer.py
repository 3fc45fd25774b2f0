"""Deletes each ConfigMap whose `davit.example/expires-at` time has passed."""

import logging
from datetime import UTC, datetime, timedelta

import davit
from davit_webhooks import Operator, Request, Webhook

EXPIRES_AT = "davit.example/expires-at"
EXPIRES_IN = "davit.example/expires-in-seconds"
CONFIG_MAP = davit.Kind("", "v1", "ConfigMap", "configmaps", namespaced=True)
# The host's timers ignore changes to the wall clock, so check the clock at least this often.
LONGEST_WAIT = timedelta(hours=1)

cache = davit.Cache("configmaps")
client = davit.Client(CONFIG_MAP)
log = logging.getLogger(__name__)


class Expirer(Operator):
    """Keeps no state: each sync reads the time from the object, so a restart loses nothing."""

    def declare(self, config: davit.Object) -> davit.Declaration:
        """Watches the metadata of all ConfigMaps."""
        if unknown := config.keys() - {"webhooks"}:
            raise ValueError(f"the expirer's only setting is webhooks; remove {', '.join(unknown)} from its config")
        watch = davit.Watch(name=cache.watch, resource=CONFIG_MAP.declared(), triggers=["ownKey"], metadataOnly=True)
        return {
            "controllers": [{"name": "expirer", "watches": [watch], "backoff": {"baseMs": 500, "maxMs": 60_000}}],
            "permissions": [{"resource": CONFIG_MAP.plural, "verbs": ["delete"]}],
        }

    def webhooks(self, config: davit.Object) -> list[Webhook]:
        """Off unless configured. The controller copes with a bad time, so a failure need not block a write."""
        if not config.get("webhooks"):
            return []
        return [
            Webhook("lifetime", "mutating", CONFIG_MAP, set_expiry, settings={"failurePolicy": "Ignore"}),
            Webhook("expiry", "validating", CONFIG_MAP, check_expiry, settings={"failurePolicy": "Ignore"}),
        ]

    def reconcile(self, call: davit.Call, key: davit.Key) -> timedelta | None:
        """Waits for the ConfigMap's time, and then deletes it."""
        config_map = cache.get(key)
        if config_map is None:
            return None
        metadata = config_map["metadata"]
        text = metadata.get("annotations", {}).get(EXPIRES_AT)
        if text is None or "deletionTimestamp" in metadata:
            return None

        expiry = parse_time(text)
        if expiry is None:
            problem = f"{EXPIRES_AT} is {text[:64]!r}; write a time with its zone, such as 2030-01-31T12:00:00Z"
            davit.event(CONFIG_MAP, config_map, "InvalidExpiry", problem, warning=True)
            raise davit.TerminalError(problem)
        if (left := expiry - datetime.now(UTC)) > timedelta(0):
            return min(left, LONGEST_WAIT)

        try:
            # The cache lags, so do not delete an object that was just recreated or given a later time.
            client.delete(key, uid=metadata["uid"], resourceVersion=metadata["resourceVersion"])
        except (davit.NotFoundError, davit.ConflictError) as error:
            log.info("not deleted, since it has changed (%s)", error.reason)
            return None  # The change queues the key again.
        except davit.ApiError as error:
            # Whoever annotated the object may not be able to read the host's log.
            davit.event(CONFIG_MAP, config_map, "DeleteFailed", str(error), warning=True)
            raise
        davit.event(CONFIG_MAP, config_map, "Expired", f"Deleted, since it expired at {text}")
        log.info("deleted, since it expired at %s", text)
        return None


def set_expiry(request: Request) -> None:
    """Turns a lifetime into a time."""
    annotations = request.object["metadata"].get("annotations", {})
    if (seconds := annotations.pop(EXPIRES_IN, None)) is None:
        return
    if seconds.isascii() and seconds.isdigit() and len(seconds) < 10:
        annotations[EXPIRES_AT] = (datetime.now(UTC) + timedelta(seconds=int(seconds))).isoformat(timespec="seconds")
    else:
        request.invalid(f"metadata.annotations[{EXPIRES_IN}]", "write a whole number of up to 9 digits")


def check_expiry(request: Request) -> None:
    """Refuses a new time that cannot be read."""
    old, new = (
        (state or {}).get("metadata", {}).get("annotations", {}).get(EXPIRES_AT)
        for state in (request.old_object, request.object)
    )
    if new not in (None, old) and parse_time(new) is None:
        request.invalid(f"metadata.annotations[{EXPIRES_AT}]", "write a time with its zone")


def parse_time(text: str) -> datetime | None:
    """An ISO 8601 time. One without a zone is refused, since a guess could delete hours early."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return time if time.tzinfo else None


# componentize-py finds each exported interface by its name.
Setup = Reconciler = Admission = Conversion = Expirer
