"""A guest for the end-to-end tests: a CRD with three versions, its conversion, and no controller.

Each version has one field with its own name. With `config: {loses: FIELD}`, conversions drop that field.
"""

import davit
from davit_webhooks import Conversion as KindConversion
from davit_webhooks import Operator, Spoke

LAMP = davit.Kind("a.example", "v1", "Lamp", "lamps", namespaced=True)


class Lamps(Operator):
    def declare(self, config):
        return {"controllers": []}

    def reconcile(self, call, key):
        raise AssertionError("there is no controller")

    def webhooks(self, config):
        def rename(old, new):
            def convert(lamp):
                lamp["spec"][new] = lamp["spec"].pop(old)
                lamp["spec"].pop(config.get("loses"), None)

            return convert

        spokes = [Spoke(version, rename(version, "v1"), rename("v1", version)) for version in ("v2", "v3")]
        return [KindConversion(LAMP, spokes)]

    def crds(self, config):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": v, "served": True, "storage": v == "v1", "schema": schema} for v in ("v1", "v2", "v3")]
        names = {"kind": LAMP.kind, "plural": LAMP.plural}
        return [
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{LAMP.plural}.{LAMP.group}"},
                "spec": {"group": LAMP.group, "scope": "Namespaced", "names": names, "versions": versions},
            }
        ]


Setup = Reconciler = Admission = Conversion = Lamps
