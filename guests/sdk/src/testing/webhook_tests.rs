use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use serde_json::{Value, json};

use super::Harness;
use crate::{prelude::*, webhook::*};

macro_rules! version {
    ($version:ident, $name:literal, $field:ident) => {
        mod $version {
            #[derive(
                Clone,
                Debug,
                kube::CustomResource,
                schemars::JsonSchema,
                serde::Deserialize,
                serde::Serialize,
            )]
            #[kube(group = "a.example", version = $name, kind = "Lamp", namespaced)]
            pub struct LampSpec {
                pub $field: u32,
                #[serde(default)]
                pub dimmed: bool,
            }
        }
    };
}
version!(v1, "v1", watts);
version!(v2, "v2", milliwatts);
version!(v3, "v3", deciwatts);

fn harness(component: impl Into<Component>) -> Harness {
    Harness::new(|_| Ok(component.into())).unwrap()
}

fn lamp(version: &str, spec: Value) -> Value {
    let metadata =
        json!({"namespace": "a", "name": "l", "uid": "1", "labels": {"x": "y"}, "future": 1});
    json!({"apiVersion": format!("a.example/{version}"), "kind": "Lamp", "metadata": metadata, "spec": spec})
}

#[test]
fn defaulting_changes_only_what_the_function_changes() {
    let mut cluster = harness(Webhook::defaulting("watts", |_, lamp: &mut v1::Lamp| {
        lamp.spec.watts = lamp.spec.watts.max(40);
        lamp.labels_mut().remove("x");
        Ok(())
    }));
    let admitted = cluster
        .admit(Change::Added(lamp(
            "v1",
            json!({"watts": 0, "colour": "red"}),
        )))
        .unwrap();
    // `colour` and `future` stay, and the type's own default for `dimmed` is not added.
    let mut expected = lamp("v1", json!({"watts": 40, "colour": "red"}));
    expected["metadata"]["labels"] = json!({});
    assert_eq!(admitted.object, expected);
}

#[test]
fn unknown_fields_stay_with_their_items_when_a_list_grows() {
    let mut cluster = harness(Webhook::defaulting("sidecar", |_, pod: &mut Pod| {
        let containers = &mut pod.spec.get_or_insert_default().containers;
        containers[0].image = Some("new".into());
        containers.insert(0, serde_json::from_value(json!({"name": "sidecar"}))?);
        Ok(())
    }));
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"},
        "spec": {"containers": [{"name": "app", "image": "old", "future": true}]}});
    let admitted = cluster.admit(Change::Added(pod)).unwrap();
    assert_eq!(
        admitted.object["spec"]["containers"],
        json!([{"name": "sidecar"}, {"name": "app", "image": "new", "future": true}])
    );
}

#[test]
fn validation_sees_each_operation_and_reports_all_fields() {
    let validate = |cx: &Context, change: &Change<v1::Lamp>| {
        let mut verdict = Verdict::allow();
        match change {
            Change::Added(_) => verdict.warn(cx.request()?.user.username.unwrap_or_default()),
            Change::Updated(old, new) => {
                verdict.forbidden(
                    "spec.watts",
                    format!("{} to {}", old.spec.watts, new.spec.watts),
                );
                verdict.required("spec.colour");
            }
            Change::Deleted(_) => return Ok(Verdict::deny("it is on")),
        }
        Ok(verdict)
    };
    let webhook = Webhook::validating("rules", validate).labels("x=y");
    let mut cluster =
        harness(webhook.on([Operation::Create, Operation::Update, Operation::Delete]));
    cluster.set_user("ada", &[]);
    let [old, new] = [1, 2].map(|watts| lamp("v1", json!({"watts": watts})));

    let created = cluster.admit(Change::Added(old.clone())).unwrap();
    assert_eq!(
        (created.denial, created.warnings),
        (None, vec!["ada".into()])
    );
    let updated = cluster.admit(Change::Updated(old.clone(), new)).unwrap();
    assert_eq!(updated.invalid_fields, ["spec.watts", "spec.colour"]);
    assert_eq!(
        updated.denial.unwrap(),
        r#"Lamp.a.example "l" is invalid: spec.watts: Forbidden: 1 to 2, spec.colour: Required value"#
    );
    assert_eq!(
        cluster
            .admit(Change::Deleted(old.clone()))
            .unwrap()
            .denial
            .unwrap(),
        "it is on"
    );

    let odd = cluster
        .admit(Change::Added(lamp("v1", json!({"watts": "many"}))))
        .unwrap();
    assert!(odd.denial.unwrap().contains("spec.watts"));
    let mut unlabelled = old;
    unlabelled["metadata"]["labels"] = json!({});
    assert_eq!(
        cluster.admit(Change::Deleted(unlabelled)).unwrap().denial,
        None
    );
}

#[test]
fn a_webhook_reads_and_cannot_write() {
    let validate = |cx: &Context, _: &Change<v1::Lamp>| {
        let key = Key::new("a", "limits");
        let (cached, live) = (cx.get::<ConfigMap>(&key)?, cx.api::<ConfigMap>().get(&key)?);
        assert_eq!(cached.as_ref(), Some(&live));
        cx.delete(&live).map(|_| Verdict::allow())
    };
    let webhook = Webhook::validating("rules", validate)
        .reads::<ConfigMap>()
        .reads_live::<ConfigMap>();
    let mut cluster = harness(webhook.permit(Permission::on::<ConfigMap>([Verb::Delete])));
    cluster.put(&ConfigMap {
        metadata: Key::new("a", "limits").metadata(),
        ..ConfigMap::default()
    });
    let error = cluster
        .admit(Change::Added(lamp("v1", json!({"watts": 1}))))
        .unwrap_err();
    assert_eq!(error.reason(), Some("Interrupted"));
}

#[test]
fn a_conversion_goes_through_the_hub_and_keeps_metadata_and_unknown_fields() {
    let hub = |watts| {
        Ok(v1::Lamp::new(
            "",
            v1::LampSpec {
                watts,
                dimmed: false,
            },
        ))
    };
    let conversion = Conversion::<v1::Lamp>::hub()
        .spoke(
            move |_, lamp: v2::Lamp| hub(lamp.spec.milliwatts / 1000),
            |_, lamp| {
                Ok(v2::Lamp::new(
                    "",
                    v2::LampSpec {
                        milliwatts: lamp.spec.watts * 1000,
                        dimmed: false,
                    },
                ))
            },
        )
        .spoke(
            move |_, lamp: v3::Lamp| hub(lamp.spec.deciwatts / 10),
            |_, lamp| {
                Ok(v3::Lamp::new(
                    "",
                    v3::LampSpec {
                        deciwatts: lamp.spec.watts * 10,
                        dimmed: false,
                    },
                ))
            },
        );
    let crd = Crd::of::<v2::Lamp>().version::<v1::Lamp>();
    let mut cluster = harness(Component::new().conversion(conversion).crd(crd));
    let original = lamp(
        "v2",
        json!({"milliwatts": 40_000, "dimmed": false, "colour": "red"}),
    );

    let converted: Value = cluster.convert(&original, "v3").unwrap();
    assert_eq!(
        converted,
        lamp(
            "v3",
            json!({"deciwatts": 400, "dimmed": false, "colour": "red"})
        )
    );
    assert_eq!(
        cluster.convert::<Value>(&converted, "v2").unwrap(),
        original
    );
    assert!(
        cluster
            .convert::<Value>(&original, "v4")
            .unwrap_err()
            .to_string()
            .contains("lacks a.example/v4")
    );

    let versions = cluster.declaration()["crds"][0]["spec"]["versions"].take();
    assert_eq!(
        json!([
            versions[0]["name"],
            versions[0]["storage"],
            versions[1]["storage"]
        ]),
        json!(["v2", true, false])
    );
}

#[test]
fn a_stored_object_that_does_not_fit_the_type_can_be_repaired_or_deleted() {
    let validate = |_: &Context, _: &Change<v1::Lamp>| Ok(Verdict::allow());
    let mut cluster =
        harness(Webhook::validating("fits", validate).on([Operation::Update, Operation::Delete]));
    let (odd, fine) = (
        lamp("v1", json!({"watts": "many"})),
        lamp("v1", json!({"watts": 1})),
    );
    let mut denial = |change| cluster.admit(change).unwrap().denial;
    assert_eq!(denial(Change::Updated(odd.clone(), fine.clone())), None);
    assert_eq!(denial(Change::Deleted(odd.clone())), None);
    assert!(denial(Change::Updated(fine, odd)).is_some());
}
