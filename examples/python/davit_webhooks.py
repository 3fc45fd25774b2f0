"""Admission and conversion webhooks, on top of `davit`.

Subclass `Operator`, bind it to the names `Setup`, `Reconciler`, `Admission` and `Conversion`, and build with
`--world operator`. Objects are plain dictionaries, so no field is ever lost.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports import admission

import davit
from davit import Call, Kind, Object, _decode, _encode, _report, _text

type Operation = Literal["CREATE", "UPDATE", "DELETE", "CONNECT"]


@dataclass
class Request:
    """What the API server asks. A webhook answers by calling the methods, or else allows the request."""

    call: Call
    raw: Object
    """The whole `AdmissionRequest`, with `operation`, `userInfo` and `dryRun`."""
    object: Object
    """A mutating webhook edits this in place. For a delete it is the stored object."""
    old_object: Object | None
    _denial: str | None = None
    _causes: list[dict[str, str]] = field(default_factory=list)
    _warnings: list[str] = field(default_factory=list)

    def deny(self, message: str) -> None:
        """Refuses the request as `Forbidden`."""
        self._denial = message

    def invalid(self, path: str, problem: str) -> None:
        """Refuses the object as `Invalid` because of one field, such as `spec.schedule`."""
        self._causes.append({"reason": "FieldValueInvalid", "field": path, "message": f"Invalid value: {problem}"})

    def warn(self, warning: str) -> None:
        """Adds a warning, which kubectl prints."""
        self._warnings.append(_text(warning))

    def _status(self) -> Object | None:
        if not self._causes:
            return None if self._denial is None else {"code": 403, "reason": "Forbidden", "message": self._denial}
        kind, name = self.raw["kind"], self.raw.get("name", "")
        errors = filter(None, [self._denial, *(f"{cause['field']}: {cause['message']}" for cause in self._causes)])
        return {
            "code": 422,
            "reason": "Invalid",
            "message": f'{kind["kind"]} "{name}" is invalid: {", ".join(errors)}',
            "details": {"group": kind["group"], "kind": kind["kind"], "name": name, "causes": self._causes},
        }


class Settings(TypedDict):
    """The rest of a webhook's declaration. `declaration.schema.json` explains each field."""

    objectSelector: NotRequired[str]
    namespaceSelector: NotRequired[str]
    matchConditions: NotRequired[list[dict[Literal["name", "expression"], str]]]
    failurePolicy: NotRequired[Literal["Fail", "Ignore"]]
    timeoutSeconds: NotRequired[int]
    reinvoke: NotRequired[bool]
    workers: NotRequired[int]
    watches: NotRequired[list[davit.Watch]]


@dataclass(frozen=True)
class Webhook:
    """An admission webhook. If `answer` raises an exception, the failure policy decides."""

    name: str
    type: Literal["mutating", "validating"]
    kind: Kind
    answer: Callable[[Request], None]
    operations: Sequence[Operation] = ("CREATE", "UPDATE")
    subresource: str = ""
    settings: Settings | None = None

    def _declared(self) -> Object:
        rule = {"resource": self.kind.declared(), "subresource": self.subresource, "operations": list(self.operations)}
        return {"name": self.name, "type": self.type, "rules": [rule], **(self.settings or {})}


@dataclass(frozen=True)
class Spoke:
    """One version of a custom resource. Each function edits an object in place, apart from its `apiVersion`."""

    version: str
    to_hub: Callable[[Object], None]
    from_hub: Callable[[Object], None]


@dataclass(frozen=True)
class Conversion:
    """Converts a custom resource between the version of `hub` and those of `spokes`."""

    hub: Kind
    spokes: Sequence[Spoke]

    def convert(self, original: Object, api_version: str) -> Object:
        """Returns `original` in `api_version`, by way of the hub."""
        spokes = {f"{self.hub.group}/{spoke.version}": spoke for spoke in self.spokes}
        hub, converted = f"{self.hub.group}/{self.hub.version}", copy.deepcopy(original)
        if original["apiVersion"] != hub:
            spokes[original["apiVersion"]].to_hub(converted)
        if api_version != hub:
            spokes[api_version].from_hub(converted)
        return converted | {"apiVersion": api_version}


class Operator(davit.Component, exports.Admission, exports.Conversion):
    """The exports of the world `operator`. `declare` may list no controller."""

    def webhooks(self, config: Object) -> Sequence[Webhook | Conversion]:
        """The webhooks and conversions for the operator's `config`."""
        return []

    def crds(self, config: Object) -> Sequence[Object]:
        """The CustomResourceDefinitions that the component carries."""
        return []

    def setup(self, call: Call) -> bytes:
        """The export `setup`."""
        declaration = _decode(super().setup(call))
        try:
            config = _decode(call.config())
            hooks = self.webhooks(config)
            declaration["webhooks"] = [hook._declared() for hook in hooks if isinstance(hook, Webhook)]
            declaration["conversions"] = [
                {"resource": hook.hub.declared(), "versions": [hook.hub.version, *(s.version for s in hook.spokes)]}
                for hook in hooks
                if isinstance(hook, Conversion)
            ]
            return _encode(declaration | {"crds": list(self.crds(config))})
        except Exception as error:
            raise Err(_report(error)) from None

    def admit(self, call: Call, request: bytes) -> admission.Verdict:
        """The export `admit`."""
        try:
            hooks = self.webhooks(_decode(call.config()))
            webhook = next(hook for hook in hooks if isinstance(hook, Webhook) and hook.name == call.controller())
            raw = _decode(request)
            asked = Request(call, raw, raw.get("object") or raw["oldObject"], raw.get("oldObject"))
            webhook.answer(asked)
            if status := asked._status():
                return admission.Verdict(admission.Decision_Deny(_encode(status)), asked._warnings)
            if webhook.type == "mutating" and raw["operation"] != "DELETE":
                return admission.Verdict(admission.Decision_Replace(_encode(asked.object)), asked._warnings)
            return admission.Verdict(admission.Decision_Allow(), asked._warnings)
        except Exception as error:
            raise Err(_report(error)) from None

    def convert(self, call: Call, object: bytes, api_version: str) -> bytes:
        """The export `convert`."""
        try:
            conversions = (hook for hook in self.webhooks(_decode(call.config())) if isinstance(hook, Conversion))
            crd = call.controller()
            conversion = next(hook for hook in conversions if f"{hook.hub.plural}.{hook.hub.group}" == crd)
            return _encode(conversion.convert(_decode(object), api_version))
        except Exception as error:
            raise Err(_report(error)) from None
