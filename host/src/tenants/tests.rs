//! What a spec can and cannot make of its tenant's rights.

use davit_core::{event::ObjectReference, guest::declaration::Declaration};
use serde_json::{Value, json};

use crate::{ComponentConfig, Limit, Limits, config::Desired};

async fn admit(mut tenant: Value, mut spec: Value) -> Result<ComponentConfig, String> {
    (tenant["namespaces"], tenant["sources"]) =
        (json!(["team"]), json!(["oci://r.example/team/*"]));
    if tenant["grants"].is_null() {
        tenant["grants"] = json!([{"group": "*", "resource": "*", "verbs": ["*", "validate"]}]);
    }
    if spec["source"].is_null() {
        spec["source"] = "oci://r.example/team/web:1".into();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"tenants": [tenant]}).to_string()).unwrap();
    let desired = Desired {
        fixed: Vec::new(),
        file: Some(file.path().into()),
    };
    let tenant = crate::config::expand(&desired)
        .await
        .unwrap()
        .configured
        .tenants
        .remove(0);
    let resource = ObjectReference {
        namespace: "team".into(),
        name: "web".into(),
        ..Default::default()
    };
    tenant.admit(&resource, &spec, &Limits::default())
}

fn declaring(mut declaration: Value) -> Declaration {
    if declaration["controllers"].is_null() {
        declaration["controllers"] = json!([{"name": "main"}]);
    }
    Declaration::parse(declaration.to_string().as_bytes()).unwrap()
}

fn nodes() -> Value {
    json!({"version": "v1", "kind": "Node", "plural": "nodes", "namespaced": false})
}

#[tokio::test]
async fn a_spec_beyond_its_tenant_is_refused_with_the_key_and_the_cause() {
    let tenant = json!({"limits": {"memory": "64Mi"}, "grants": [{"resource": "configmaps", "verbs": ["get", "list"], "names": ["a"]}]});
    for (spec, cause) in [
        (
            json!({"source": "/etc/passwd"}),
            "spec.source: \"/etc/passwd\" is not among",
        ),
        (
            json!({"source": "oci://r.example/other/web:1"}),
            "is not among this namespace's sources",
        ),
        (
            json!({"namespaces": ["team", "other"]}),
            "may not act in \"other\"",
        ),
        (json!({"namespaces": ["*"]}), "may not act in \"*\""),
        (
            json!({"limits": {"memory": "65Mi"}}),
            "spec.limits.memory: this namespace may have at most 64Mi",
        ),
        (json!({"limits": {"filterTimeout": "2m"}}), "at most 1m"),
        (json!({"limits": {"stack": "1Mi"}}), "all components share"),
        (
            json!({"grants": [{"resource": "configmaps", "verbs": ["get"]}]}),
            "more than the tenant's",
        ),
        (
            json!({"grants": [{"resource": "configmaps", "verbs": ["*"], "names": ["a"]}]}),
            "more than the tenant's",
        ),
        (
            json!({"grants": [{"host": "a.example"}]}),
            "more than the tenant's",
        ),
        (json!({"applyCrds": true}), "may install no CRDs"),
        (
            json!({"secrets": {"token": "/var/run/token"}}),
            "spec: secrets.token",
        ),
        (
            json!({"secrets": {"token": {"name": "../a", "key": "b"}}}),
            "spec.secrets.token",
        ),
        (
            json!({"folders": {"/a": "/etc"}}),
            "unknown field `folders`",
        ),
        (json!({"verify": {"keys": []}}), "unknown field `verify`"),
        (json!({"shards": 65}), "at most 64"),
        (json!({"config": "x".repeat(100_000)}), "more than 96 KiB"),
    ] {
        let error = admit(tenant.clone(), spec).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let narrower = json!({"limits": {"timers": 5}, "grants": [{"resource": "configmaps", "verbs": ["get"], "names": ["a"]}]});
    let config = admit(tenant, narrower).await.unwrap();
    assert_eq!(
        (&*config.name, &config.namespaces[..]),
        ("team.web", &["team".to_owned()][..])
    );
    assert_eq!(
        [Limit::Memory, Limit::Timers].map(|limit| config.limits.get(limit)),
        [64 << 20, 5]
    );
}

#[tokio::test]
async fn a_wildcard_grant_reaches_nothing_cluster_scoped_unless_the_platform_says_so() {
    let watch = declaring(
        json!({"controllers": [{"name": "main", "watches": [{"name": "nodes", "resource": nodes()}]}]}),
    );
    let webhook = declaring(
        json!({"webhooks": [{"name": "a", "type": "validating", "rules": [{"resource": nodes(), "operations": ["CREATE"]}]}]}),
    );
    let confined = admit(json!({}), json!({})).await.unwrap();
    for declaration in [&watch, &webhook] {
        assert!(
            confined
                .admit(declaration)
                .unwrap_err()
                .contains("more than its `grants`")
        );
    }
    let call = declaring(
        json!({"permissions": [{"group": "rbac.authorization.k8s.io", "resource": "clusterrolebindings", "verbs": ["create"]}]}),
    );
    assert!(
        confined
            .admit(&call)
            .unwrap()
            .permissions()
            .all(|permission| permission.namespaces == ["team"])
    );

    let allowed = json!({"clusterGrants": [{"resource": "nodes", "verbs": ["list", "watch"]}]});
    let config = admit(allowed, json!({})).await.unwrap();
    assert!(config.admit(&watch).is_ok() && config.admit(&webhook).is_err());
}

#[tokio::test]
async fn a_component_applies_only_the_crds_that_its_tenant_lists() {
    let crd: Value =
        serde_saphyr::from_str(include_str!("../../../guests/webapp/crd.yaml")).unwrap();
    let (declaration, spec) = (
        declaring(json!({"crds": [crd]})),
        json!({"applyCrds": true}),
    );
    let other = admit(json!({"crds": ["notes.davit.example"]}), spec.clone())
        .await
        .unwrap();
    assert!(
        other
            .admit(&declaration)
            .unwrap_err()
            .contains("webapps.davit.example")
    );
    assert!(
        admit(json!({"crds": ["webapps.davit.example"]}), spec)
            .await
            .unwrap()
            .admit(&declaration)
            .is_ok()
    );
    let mut options = crate::Options {
        apply_crds: true,
        ..Default::default()
    };
    options.webhooks = Some(crate::webhook::WebhookOptions::local());
    assert!(
        !admit(json!({}), json!({}))
            .await
            .unwrap()
            .applies_crds(&options)
    );
}
