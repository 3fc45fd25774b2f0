use davit_guest::testing::{Harness, Synced};
use k8s_openapi::api::apps::v1::DeploymentStatus;
use kube::CustomResourceExt;

use super::*;

fn key() -> Key {
    Key::new("default", "hello")
}

fn cluster() -> Harness {
    let mut cluster = Harness::new(setup).unwrap();
    cluster.put(&serde_saphyr::from_str::<WebApp>(include_str!("../samples/webapp.yaml")).unwrap());
    cluster
}

fn sync(cluster: &mut Harness) -> Synced {
    cluster.sync("webapps", &key())
}

/// The condition's status, reason and generation.
fn condition(cluster: &Harness, type_: &str) -> String {
    let conditions = cluster
        .get::<WebApp>(&key())
        .unwrap()
        .status
        .unwrap()
        .conditions;
    let condition = conditions.find(type_).unwrap();
    format!(
        "{} {} {}",
        condition.status,
        condition.reason,
        condition.observed_generation.unwrap()
    )
}

#[test]
fn the_committed_crd_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/crd.yaml");
    let generated = serde_saphyr::to_string(&WebApp::crd()).unwrap();
    if std::env::var_os("UPDATE_CRD").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    assert_eq!(
        std::fs::read_to_string(path).unwrap(),
        generated,
        "run this test with UPDATE_CRD=1"
    );
}

#[test]
fn a_webapp_owns_its_children_and_writes_its_status_once() {
    let mut cluster = cluster();
    sync(&mut cluster).outcome.unwrap();
    let app = cluster.get::<WebApp>(&key()).unwrap();
    let deployment = cluster.get::<Deployment>(&key()).unwrap();
    assert!(
        deployment.is_controlled_by(&app)
            && cluster
                .get::<Service>(&key())
                .unwrap()
                .is_controlled_by(&app)
    );
    assert_eq!(deployment.spec.unwrap().replicas, Some(2));
    assert_eq!(condition(&cluster, "Reconciled"), "True Applied 1");
    assert!(
        sync(&mut cluster)
            .writes
            .iter()
            .all(|write| write.subresource.is_empty())
    );
}

#[test]
fn a_webapp_is_ready_only_while_the_current_spec_is_rolled_out() {
    let mut cluster = cluster();
    sync(&mut cluster).outcome.unwrap();
    assert_eq!(condition(&cluster, "Ready"), "False RollingOut 1");

    let (replicas, ready_replicas, updated_replicas) = (Some(2), Some(2), Some(2));
    let status = DeploymentStatus {
        observed_generation: Some(1),
        replicas,
        ready_replicas,
        updated_replicas,
        ..Default::default()
    };
    cluster.edit(&key(), |deployment: &mut Deployment| {
        deployment.status = Some(status)
    });
    sync(&mut cluster).outcome.unwrap();
    assert_eq!(condition(&cluster, "Ready"), "True RolledOut 1");

    cluster.edit(&key(), |app: &mut WebApp| {
        app.spec.image = "nginx:next".into()
    });
    sync(&mut cluster).outcome.unwrap();
    assert_eq!(condition(&cluster, "Ready"), "False RollingOut 2");
}

#[test]
fn a_renumbered_port_is_put_back_before_the_apply() {
    let mut cluster = cluster();
    sync(&mut cluster).outcome.unwrap();
    cluster.edit(&key(), |service: &mut Service| {
        service.spec.as_mut().unwrap().ports.as_mut().unwrap()[0].port = 81
    });
    let writes: Vec<_> = sync(&mut cluster)
        .writes
        .into_iter()
        .filter(|write| write.kind == "Service")
        .collect();
    assert_eq!(
        writes
            .iter()
            .map(|write| write.options.contains_key("force"))
            .collect::<Vec<_>>(),
        [false, true]
    );
    assert_eq!(writes[0].body["spec"]["ports"][0]["port"], 80);
}

#[test]
fn only_our_own_port_is_replaced() {
    let mut cluster = cluster();
    sync(&mut cluster).outcome.unwrap();
    cluster.edit(&key(), |service: &mut Service| {
        let ports = service.spec.as_mut().unwrap().ports.as_mut().unwrap();
        ports[0].protocol = Some("UDP".into());
        ports.push(ServicePort {
            name: Some("metrics".into()),
            port: 9090,
            ..Default::default()
        });
    });
    let write = sync(&mut cluster)
        .writes
        .into_iter()
        .find(|write| write.kind == "Service")
        .unwrap();
    let ports =
        json!([{"name": "http", "port": 80, "targetPort": 80}, {"name": "metrics", "port": 9090}]);
    assert_eq!(write.body["spec"]["ports"], ports);
}

#[test]
fn a_foreign_object_is_never_taken_over() {
    let mut cluster = cluster();
    cluster.put(&Service {
        metadata: key().metadata(),
        ..Default::default()
    });
    assert!(
        sync(&mut cluster)
            .writes
            .iter()
            .all(|write| write.kind == "WebApp")
    );
    assert_eq!(condition(&cluster, "Reconciled"), "False NameTaken 1");
    cluster.delete::<Service>(&key());
    sync(&mut cluster).outcome.unwrap();
    assert_eq!(condition(&cluster, "Reconciled"), "True Applied 1");
}

#[test]
fn a_refused_child_is_reported_and_retried_even_if_it_is_invalid() {
    for (code, reason) in [(422, "Invalid"), (403, "Forbidden")] {
        let mut cluster = cluster();
        cluster.intercept_writes(move |write| {
            if write.kind == "Service" {
                Err(Error::refusal(code, reason, "no"))
            } else {
                Ok(())
            }
        });
        assert!(!sync(&mut cluster).outcome.unwrap_err().is_terminal());
        assert_eq!(condition(&cluster, "Ready"), "False ApplyFailed 1");
    }
}

/// A WebApp with a new UID, a Service that names the old UID, and a Deployment without an owner.
fn restored() -> Harness {
    let mut cluster = cluster();
    sync(&mut cluster).outcome.unwrap();
    let app = cluster.get::<WebApp>(&key()).unwrap();
    cluster.delete::<WebApp>(&key());
    cluster.put(&app);
    cluster.edit(&key(), |deployment: &mut Deployment| {
        deployment.metadata.owner_references = None
    });
    cluster
}

#[test]
fn children_that_were_restored_from_a_backup_are_adopted() {
    let mut cluster = restored();
    sync(&mut cluster).outcome.unwrap();
    let app = cluster.get::<WebApp>(&key()).unwrap();
    assert!(cluster.list::<Deployment>()[0].is_controlled_by(&app));
    assert!(cluster.list::<Service>()[0].is_controlled_by(&app));
    assert_eq!(condition(&cluster, "Reconciled"), "True Applied 1");
}

#[test]
fn a_labelled_child_of_another_controller_is_not_adopted() {
    let mut cluster = restored();
    cluster.edit(&key(), |service: &mut Service| {
        service.owner_references_mut()[0].kind = "Other".into()
    });
    let writes = sync(&mut cluster).writes;
    assert!(writes.iter().all(|write| write.kind == "WebApp"));
    assert_eq!(condition(&cluster, "Reconciled"), "False NameTaken 1");
}

#[test]
fn a_deleted_webapp_that_is_still_cached_adopts_nothing() {
    let mut cluster = restored();
    cluster.freeze_cache(true);
    cluster.delete::<WebApp>(&key());
    assert!(sync(&mut cluster).outcome.unwrap_err().is_requeue());
    assert_eq!(cluster.list::<Deployment>()[0].owner_references(), []);
}

fn with_webhooks() -> Harness {
    Harness::with_config(setup, json!({"webhooks": true})).unwrap()
}

fn app(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "davit.example/v1", "kind": "WebApp", "metadata": {"namespace": "default", "name": name}, "spec": spec})
}

#[test]
fn webhooks_are_off_unless_configured() {
    let declaration = Harness::with_config(setup, json!({"unknown": 1}))
        .unwrap()
        .declaration();
    assert!(declaration["webhooks"].is_null() && declaration["conversions"].is_null());
    assert_eq!(declaration["crds"], json!([WebApp::crd()]));
    assert!(Harness::with_config(setup, json!({"storageVersion": "v2"})).is_err());
}

#[test]
fn only_a_new_webapp_is_told_its_port() {
    let (mut cluster, mut app) = (
        with_webhooks(),
        app("web", json!({"image": "nginx", "port": 8080})),
    );
    let admitted = cluster.admit(Change::Added(app.clone())).unwrap();
    assert_eq!(admitted.object["spec"]["env"], json!({"PORT": "8080"}));
    assert!(admitted.denial.is_none() && admitted.warnings[0].contains("no fixed tag"));

    app["metadata"]["creationTimestamp"] = "2030-01-01T00:00:00Z".into();
    assert_eq!(
        cluster
            .admit(Change::Updated(app.clone(), app.clone()))
            .unwrap()
            .object,
        app
    );
}

#[test]
fn an_update_is_judged_only_on_what_it_changes() {
    let (mut cluster, bad) = (
        with_webhooks(),
        app("a.b", json!({"image": "a b", "env": {"A=": ""}})),
    );
    let created = cluster.admit(Change::Added(bad.clone())).unwrap();
    assert_eq!(
        created.invalid_fields,
        ["metadata.name", "spec.image", "spec.env"]
    );
    assert_eq!(
        cluster
            .admit(Change::Updated(bad.clone(), bad))
            .unwrap()
            .denial,
        None
    );
}

#[test]
fn a_webapp_survives_conversion_there_and_back() {
    let mut cluster = with_webhooks();
    let original = app(
        "web",
        json!({"image": "nginx:1", "port": 81, "replicas": 2, "env": {"A": "b"}}),
    );
    let converted: Value = cluster.convert(&original, "v2").unwrap();
    assert_eq!(
        converted["spec"],
        json!({"container": {"image": "nginx:1", "port": 81, "env": {"A": "b"}}, "replicas": 2})
    );
    assert_eq!(
        cluster.convert::<Value>(&converted, "v1").unwrap(),
        original
    );
}
