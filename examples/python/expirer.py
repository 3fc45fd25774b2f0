"""Deletes each ConfigMap whose `davit.example/expires-at` time has passed."""

import logging
from datetime import UTC, datetime, timedelta

import davit

EXPIRES_AT = "davit.example/expires-at"
CONFIG_MAP = davit.Kind("", "v1", "ConfigMap", "configmaps", namespaced=True)
# The host's timers ignore changes to the wall clock, so check the clock at least this often.
LONGEST_WAIT = timedelta(hours=1)

cache = davit.Cache("configmaps")
client = davit.Client(CONFIG_MAP)
log = logging.getLogger(__name__)


class Expirer(davit.Component):
    """Keeps no state: each sync reads the time from the object, so a restart loses nothing."""

    def declare(self, config: davit.Object) -> davit.Declaration:
        """Watches the metadata of all ConfigMaps."""
        if config:
            raise ValueError(f"the expirer has no settings; remove {', '.join(config)} from its config")
        watch = davit.Watch(name=cache.watch, resource=CONFIG_MAP.declared(), triggers=["ownKey"], metadataOnly=True)
        return {
            "controllers": [{"name": "expirer", "watches": [watch], "backoff": {"baseMs": 500, "maxMs": 60_000}}],
            "permissions": [{"resource": CONFIG_MAP.plural, "verbs": ["delete"]}],
        }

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


def parse_time(text: str) -> datetime | None:
    """An ISO 8601 time. One without a zone is refused, since a guess could delete hours early."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return time if time.tzinfo else None


# componentize-py finds each exported interface by its name.
Setup = Reconciler = Expirer
