//! Running under what `host rbac` prints.

use std::{ffi::OsString, path::Path};

use davit_cluster::{Client, ClientOptions};
use davit_core::metrics::Metrics;
use serde_json::Value;

use super::{Answer, cluster::wait_until_allowed, config_from};

/// Applies the output of `host rbac FLAGS` as it is, and waits until it takes effect. Blocks, and
/// returns the objects.
pub fn apply_generated_rbac(admin_kubeconfig: &Path, flags: &[OsString]) -> Vec<Value> {
    let yaml = Answer::of("rbac", flags).success();
    let objects = documents(&yaml);
    let apply = async || {
        davit_testkit::apply_yaml(&config_from(admin_kubeconfig).try_into().unwrap(), &yaml)
            .await
            .unwrap();
        wait_for_rbac(admin_kubeconfig, &objects).await;
    };
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    std::thread::scope(|scope| scope.spawn(|| runtime().block_on(apply())).join().unwrap());
    objects
}

/// Waits until the API server enforces each role of an output of `host rbac`.
pub async fn wait_for_rbac(admin_kubeconfig: &Path, objects: &[Value]) {
    let admin = Client::new(
        config_from(admin_kubeconfig),
        ClientOptions::default(),
        &Metrics::default(),
    )
    .unwrap();
    let account = |field: &str| objects[0]["metadata"][field].as_str().unwrap();
    let user = format!(
        "system:serviceaccount:{}:{}",
        account("namespace"),
        account("name")
    );
    for role in objects {
        if let Some(rule) = role["rules"].as_array().and_then(|rules| rules.last()) {
            let rule = serde_json::from_value(rule.clone()).unwrap();
            wait_until_allowed(&admin, &user, role["metadata"]["namespace"].as_str(), &rule).await;
        }
    }
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}
