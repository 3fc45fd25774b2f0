"""Writes a greeting into each ConfigMap that asks for one."""

import logging

import davit
from greetings import greeting_for

NAME = "@name@"
CONFIG_MAP = davit.Kind("", "v1", "ConfigMap", "configmaps", namespaced=True)

cache = davit.Cache("configmaps")
client = davit.Client(CONFIG_MAP)
log = logging.getLogger(__name__)


class Greeter(davit.Component):
    """The host may drop an instance at any time, so keep state in the cluster."""

    def declare(self, config: davit.Object) -> davit.Declaration:
        """Declares what the controller watches and what it may do. The host refuses anything else."""
        watch = davit.Watch(name=cache.watch, resource=CONFIG_MAP.declared(), triggers=["ownKey"])
        watch["labelSelector"] = f"davit.example/controller={NAME}"
        return {
            "controllers": [{"name": NAME, "watches": [watch]}],
            "permissions": [{"resource": CONFIG_MAP.plural, "verbs": ["patch"]}],
        }

    def reconcile(self, call: davit.Call, key: davit.Key) -> None:
        """Runs for each object at the start, when it changes and after a swap. An exception is retried."""
        config_map = cache.get(key)
        if config_map is None:
            return
        data = config_map.get("data", {})
        greeting = greeting_for(data)
        if data.get("greeting") != greeting:
            client.patch(key, davit.PatchType.MERGE, {"data": {"greeting": greeting}})
            log.info("greeted: %s", greeting)


# componentize-py finds each exported interface by its name.
Setup = Reconciler = Greeter
