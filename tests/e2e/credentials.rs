//! Credentials and certificates that change while the host runs.

use davit_cluster::{Client, ClientOptions, ConnectOptions, load_config};
use davit_core::metrics::Metrics;
use http::Method;
use serde_json::{Value, json};

use crate::{
    outages::syncs,
    support::{Scenario, args, config_from, eventually, rule},
};

fn kubeconfig_of(scenario: &Scenario) -> Value {
    serde_json::from_slice(&std::fs::read(scenario.user.kubeconfig()).unwrap()).unwrap()
}

/// `user` is the kubeconfig's user, given the path of a file in which `content` wraps a token.
async fn survives_a_new_token(user: fn(&str) -> Value, content: fn(&str) -> String) {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let successor = scenario
        .cluster
        .user(&[rule("", "configmaps", "list watch patch")])
        .await;
    let mut kubeconfig = kubeconfig_of(&scenario);
    kubeconfig["users"][0]["user"] = user(scenario.path("token").to_str().unwrap());
    scenario.put("kubeconfig", kubeconfig.to_string());
    scenario.put("token", content(scenario.user.token()));
    let host = scenario
        .misbehave(args!["--kubeconfig", scenario.path("kubeconfig")])
        .await;
    syncs(&scenario, "before").await;

    scenario.put("token", content(successor.token()));
    let username = scenario.user.username();
    let account = format!(
        "/api/v1/namespaces/default/serviceaccounts/{}",
        username.rsplit(':').next().unwrap()
    );
    scenario
        .cluster
        .admin()
        .json::<Value>(Method::DELETE, &account, None::<&()>)
        .await
        .unwrap();
    let old = Client::new(
        config_from(scenario.user.kubeconfig()),
        ClientOptions::default(),
        &Metrics::default(),
    );
    let old = old.unwrap();
    eventually("the old token to be refused", async || {
        old.get::<Value>("/api")
            .await
            .is_err_and(|error| error.code == 401)
    })
    .await;
    syncs(&scenario, "after").await;
    assert_eq!(host.logged(&["the sync failed"]), [Value::Null; 0]);
    assert!(!host.log().contains(successor.token()));
}

#[tokio::test]
async fn a_rotated_token_file_is_picked_up_without_a_failed_sync() {
    survives_a_new_token(
        |file| json!({"tokenFile": file}),
        |token| format!("{token}\n"),
    )
    .await;
}

#[tokio::test]
async fn a_credential_plugin_is_asked_again_when_its_token_is_refused() {
    const VERSION: &str = "client.authentication.k8s.io/v1";
    survives_a_new_token(
        |file| {
            json!({
                "exec": {
                    "apiVersion": VERSION,
                    "command": "cat",
                    "args": [file],
                    "interactiveMode": "Never",
                },
            })
        },
        |token| {
            json!({
                "apiVersion": VERSION,
                "kind": "ExecCredential",
                "status": {"token": token},
            })
            .to_string()
        },
    )
    .await;
}

#[tokio::test]
async fn a_new_ca_file_is_picked_up_after_one_failed_connection() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let mut kubeconfig = kubeconfig_of(&scenario);
    let ca = &mut kubeconfig["clusters"][0]["cluster"]["certificate-authority"];
    let current = std::fs::read(std::mem::replace(ca, "ca.crt".into()).as_str().unwrap()).unwrap();
    scenario.put("kubeconfig", kubeconfig.to_string());
    scenario.put(
        "ca.crt",
        rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])
            .unwrap()
            .cert
            .pem(),
    );
    let mut options = ConnectOptions::default();
    options.kubeconfig = Some(scenario.path("kubeconfig"));
    let config = load_config(&options).await.unwrap().unwrap();
    let client = Client::new(config, ClientOptions::default(), &Metrics::default()).unwrap();

    scenario.put("ca.crt", current);
    let error = client.get::<Value>("/api").await.unwrap_err();
    assert!(
        error.message.contains("invalid peer certificate"),
        "{error}"
    );
    client.get::<Value>("/api").await.unwrap();
}
