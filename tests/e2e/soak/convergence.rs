//! Checks, from the cluster's objects alone, whether each controller has done its work.

use std::time::Duration;

use davit_cluster::Client;
use davit_core::guest::imports::ApiError;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::workload::{APPS, REPLICATE_TO, ROTATED, ROTATION_PERIOD, SOURCES, TARGETS};
use crate::support::SYNCED_BY;

const REPLICATED_FROM: &str = "davit.example/replicated-from";
const ROTATION_SLACK: Duration = Duration::from_secs(5);

/// Objects of all kinds, each with its `kind`.
pub struct Snapshot {
    objects: Vec<Value>,
    taken: Timestamp,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn annotation<'a>(object: &'a Value, name: &str) -> &'a str {
    text(&object["metadata"]["annotations"][name])
}

fn place(object: &Value) -> (&str, &str, &str) {
    (
        text(&object["kind"]),
        text(&object["metadata"]["namespace"]),
        text(&object["metadata"]["name"]),
    )
}

impl Snapshot {
    pub async fn take(admin: &Client) -> Result<Self, ApiError> {
        let mut snapshot = Self {
            objects: Vec::new(),
            taken: Timestamp::now(),
        };
        for (kind, path) in [
            ("ConfigMap", "/api/v1/configmaps"),
            ("Secret", "/api/v1/secrets"),
            ("Service", "/api/v1/services"),
            ("Deployment", "/apis/apps/v1/deployments"),
            ("WebApp", "/apis/davit.example/v1/webapps"),
        ] {
            let mut list: Value = admin.get(path).await?;
            for object in list["items"].as_array_mut().into_iter().flatten() {
                object["kind"] = kind.into();
                snapshot.objects.push(object.take());
            }
        }
        Ok(snapshot)
    }

    /// How many objects were checked, or what is still to do. `revision_in` names the build of
    /// `misbehave` that serves a namespace.
    pub fn check(&self, revision_in: impl Fn(&str) -> String) -> Result<usize, Vec<String>> {
        let (mut checked, mut undone) = (1, Vec::new());
        if !self.is_fresh(self.find("Secret", APPS, ROTATED)) {
            undone.push(format!("Secret {APPS}/{ROTATED} is overdue"));
        }
        for object in &self.objects {
            let ((kind, namespace, name), labels) = (place(object), &object["metadata"]["labels"]);
            let (done, complaint) = match kind {
                "WebApp" => (
                    self.has_its_children(object),
                    "differs from its children or its status",
                ),
                "Deployment" if labels["davit.example/reload"] == "true" => {
                    (self.is_rolled(object), "is not rolled")
                }
                "ConfigMap" if labels["davit.example/misbehave"].is_string() => (
                    annotation(object, SYNCED_BY) == revision_in(namespace),
                    "is not synced by the current revision",
                ),
                _ if namespace == SOURCES => (self.has_its_copies(object), "lacks a true copy"),
                _ if TARGETS.contains(&namespace) => (
                    targets(self.find(kind, SOURCES, name)).any(|target| target == namespace),
                    "is a copy that nobody wants",
                ),
                _ => continue,
            };
            checked += 1;
            if !done {
                undone.push(format!("{kind} {namespace}/{name} {complaint}"));
            }
        }
        if undone.is_empty() {
            Ok(checked)
        } else {
            Err(undone)
        }
    }

    /// Null if there is none.
    fn find(&self, kind: &str, namespace: &str, name: &str) -> &Value {
        self.objects
            .iter()
            .find(|object| place(object) == (kind, namespace, name))
            .unwrap_or(&Value::Null)
    }

    fn has_its_copies(&self, source: &Value) -> bool {
        let (kind, _, name) = place(source);
        targets(source)
            .map(|namespace| self.find(kind, namespace, name))
            .all(|copy| {
                copy["data"] == source["data"]
                    && annotation(copy, REPLICATED_FROM) == format!("{SOURCES}/{name}")
            })
    }

    fn has_its_children(&self, app: &Value) -> bool {
        let ((_, namespace, name), spec) = (place(app), &app["spec"]);
        let [deployment, service] =
            ["Deployment", "Service"].map(|kind| &self.find(kind, namespace, name)["spec"]);
        app["status"]["observedGeneration"] == app["metadata"]["generation"]
            && deployment["replicas"] == spec["replicas"]
            && deployment["template"]["spec"]["containers"][0]["image"] == spec["image"]
            && service["ports"][0]["port"] == spec["port"]
    }

    /// The workload's ConfigMap has the same name, and says when the latest edit was sent.
    fn is_rolled(&self, deployment: &Value) -> bool {
        let (_, namespace, name) = place(deployment);
        let time = |text: &str| text.parse::<Timestamp>().ok();
        let edited = time(text(
            &self.find("ConfigMap", namespace, name)["data"]["editedAt"],
        ));
        let rolled = time(annotation(
            &deployment["spec"]["template"],
            "davit.example/reloaded-at",
        ));
        !annotation(deployment, "davit.example/reloader-seen").is_empty() && rolled >= edited
    }

    fn is_fresh(&self, secret: &Value) -> bool {
        let rotated = annotation(secret, "davit.example/rotated-at").parse::<Timestamp>();
        secret["data"]["current"].is_string()
            && rotated.is_ok_and(|time| time + ROTATION_PERIOD + ROTATION_SLACK > self.taken)
    }
}

fn targets(source: &Value) -> impl Iterator<Item = &str> {
    annotation(source, REPLICATE_TO).split_terminator(',')
}

mod tests {
    use serde_json::json;

    use super::*;

    const NOON: &str = "2026-01-01T12:00:00Z";
    const EARLIER: &str = "2026-01-01T11:59:00Z";

    fn converged() -> Value {
        let object = |kind, namespace, name, mut rest: Value| {
            rest["kind"] = json!(kind);
            rest["metadata"]["namespace"] = json!(namespace);
            rest["metadata"]["name"] = json!(name);
            rest
        };
        let annotated = |name: &str, value: &str| json!({"annotations": {name: value}});
        let copy_of = format!("{SOURCES}/s");
        json!({
            "source": object("Secret", SOURCES, "s", json!({
                "metadata": annotated(REPLICATE_TO, TARGETS[0]),
                "data": {"a": "1"},
            })),
            "copy": object("Secret", TARGETS[0], "s", json!({
                "metadata": annotated(REPLICATED_FROM, &copy_of),
                "data": {"a": "1"},
            })),
            "app": object("WebApp", APPS, "w", json!({
                "metadata": {"generation": 2},
                "spec": {"image": "i", "replicas": 3, "port": 80},
                "status": {"observedGeneration": 2},
            })),
            "deployment": object("Deployment", APPS, "w", json!({
                "spec": {"replicas": 3, "template": {"spec": {"containers": [{"image": "i"}]}}},
            })),
            "service": object("Service", APPS, "w", json!({"spec": {"ports": [{"port": 80}]}})),
            "settings": object("ConfigMap", APPS, "r", json!({"data": {"editedAt": NOON}})),
            "reloaded": object("Deployment", APPS, "r", json!({
                "metadata": {
                    "labels": {"davit.example/reload": "true"},
                    "annotations": {"davit.example/reloader-seen": "{}"},
                },
                "spec": {"template": {"metadata": annotated("davit.example/reloaded-at", NOON)}},
            })),
            "rotated": object("Secret", APPS, ROTATED, json!({
                "metadata": annotated("davit.example/rotated-at", NOON),
                "data": {"current": "x"},
            })),
            "order": object("ConfigMap", "orders", "o", json!({
                "metadata": {
                    "labels": {"davit.example/misbehave": "true"},
                    "annotations": {SYNCED_BY: "new"},
                },
            })),
        })
    }

    fn check(objects: &Value) -> Result<usize, Vec<String>> {
        let objects = objects.as_object().unwrap().values().cloned().collect();
        Snapshot {
            objects,
            taken: NOON.parse().unwrap(),
        }
        .check(|_| "new".into())
    }

    #[test]
    fn each_piece_of_undone_work_is_found() {
        assert_eq!(check(&converged()), Ok(6));
        for (pointer, value, complaint) in [
            ("/copy", Value::Null, "lacks a true copy"),
            ("/copy/data/a", json!("stale"), "lacks a true copy"),
            ("/source", Value::Null, "nobody wants"),
            ("/source/metadata/annotations", Value::Null, "nobody wants"),
            ("/app/metadata/generation", json!(3), "differs"),
            ("/app/spec/image", json!("next"), "differs"),
            ("/deployment/spec/replicas", json!(7), "differs"),
            ("/service", Value::Null, "differs"),
            (
                "/reloaded/spec/template/metadata/annotations/davit.example~1reloaded-at",
                json!(EARLIER),
                "not rolled",
            ),
            ("/reloaded/spec/template", Value::Null, "not rolled"),
            ("/rotated", Value::Null, "overdue"),
            (
                "/rotated/metadata/annotations/davit.example~1rotated-at",
                json!(EARLIER),
                "overdue",
            ),
            (
                "/order/metadata/annotations/davit.example~1synced-by",
                json!("old"),
                "not synced",
            ),
        ] {
            let mut objects = converged();
            *objects.pointer_mut(pointer).unwrap() = value;
            let undone = check(&objects).expect_err(pointer);
            assert!(
                undone.len() == 1 && undone[0].contains(complaint),
                "{pointer}: {undone:?}"
            );
        }
    }
}
