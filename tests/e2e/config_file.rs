//! The file of `--config`, at the start.

use serde_json::json;

use crate::support::{Host, Scenario, another_build, args, revision};

#[tokio::test]
async fn a_broken_file_at_the_start_exits_2_and_says_where() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("config.yaml");
    for (text, parts) in [
        (None, ["cannot read it", "No such file"]),
        (Some(""), ["it is empty", "components: []"]),
        (
            Some("components:\n- source: a.wasm\n  namespace: [a]\n"),
            ["line 3", "did you mean `namespaces`?"],
        ),
        (
            Some("components:\n- source: oci://web\n"),
            ["line 2: components[0].source", "oci://REGISTRY/"],
        ),
        (
            Some("components:\n- source: a.wasm\n   workers: 2\n"),
            ["line 3", "mapping"],
        ),
    ] {
        text.iter()
            .for_each(|text| std::fs::write(&path, text).unwrap());
        let host = Host::spawn(args!["--config", path]);
        assert_eq!(host.wait().await.code(), Some(2), "{text:?}");
        assert_eq!(
            host.logged(&["config.yaml", parts[0], parts[1]]).len(),
            1,
            "{text:?}"
        );
    }
}

#[tokio::test]
async fn a_file_saved_on_windows_runs_a_pinned_guest_by_its_relative_path() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    scenario.component("misbehave");
    let pin = revision(&std::fs::read(scenario.path("misbehave.wasm")).unwrap());
    let text = format!(
        "\u{feff}---\n# Ours.\nx-ours: &ours\n  namespaces: [{}]\ncomponents:\n- <<: \
         *ours\n  source: misbehave.wasm\n  digest: {pin}\n",
        scenario.namespace
    );
    scenario.put("config.yaml", text.replace('\n', "\r\n"));
    let host = Host::spawn(args![
        "--config",
        scenario.path("config.yaml"),
        "--kubeconfig",
        scenario.user.kubeconfig()
    ]);
    scenario.tell("before", json!({"do": "ok"})).await;
    scenario.wait_synced_by("before", &pin).await;

    let other = another_build("misbehave", "unpinned");
    scenario.put("misbehave.wasm", &other);
    host.wait_for_log(&["is pinned", &pin, &revision(&other)])
        .await;
    scenario.tell("after", json!({"do": "ok"})).await;
    scenario.wait_synced_by("after", &pin).await;
    assert_eq!(
        host.component("misbehave").await["history"][0]["to"],
        revision(&other)
    );
}
