//! The program in `examples/embed.rs`.

use std::process::Command;

use serde_json::json;

use crate::support::{Host, Scenario, binary, eventually, guest, rule};

#[tokio::test]
async fn the_examples_native_controller_adds_up_what_its_guest_labels() {
    let Some(scenario) = Scenario::with_generated_rbac().await else {
        return;
    };
    scenario.generate_rbac(&[scenario.component("labeler")], &[]);
    // What the native controller needs beyond the guest's rights.
    scenario
        .user
        .grant(
            Some(&scenario.namespace),
            &[rule("", "configmaps", "create")],
        )
        .await;
    scenario.tell("one", json!({"a": ""})).await;
    scenario.tell("two", json!({"a": "", "b": ""})).await;
    let mut command = Command::new(binary("examples/embed"));
    command
        .arg(guest("labeler"))
        .arg(&scenario.namespace)
        .env("KUBECONFIG", scenario.user.kubeconfig());
    let program = Host::from_command(&mut command);
    let counted = async |keys: &str| {
        eventually(&format!("a census of {keys}"), async || {
            assert!(program.is_running());
            let census = scenario.config_maps().get_opt("census").await.unwrap();
            census
                .and_then(|config_map| config_map.data)
                .is_some_and(|data| data["keys"] == keys)
        })
        .await;
    };

    counted("3").await;
    scenario
        .config_maps()
        .delete("one", &Default::default())
        .await
        .unwrap();
    counted("2").await;
    assert_eq!(program.stop().await.code(), Some(0));
}
