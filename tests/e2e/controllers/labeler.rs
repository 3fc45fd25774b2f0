//! The labeler, tested as its author would: with the test kit.

use davit_testkit::{HostOptions, eventually};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, Patch, PatchParams};
use serde_json::json;

use super::{own_cluster, read};
use crate::support::{apply_generated_rbac, args, binary, built, guest, repository};

#[tokio::test]
async fn the_label_follows_the_keys_and_is_repaired() -> anyhow::Result<()> {
    let Some(mut bed) = own_cluster().await else {
        return Ok(());
    };
    apply_generated_rbac(
        bed.cluster().kubeconfig(),
        &args!["--component", guest("labeler")],
    );
    let mut options = HostOptions::default();
    options.program = Some(binary("host"));
    options.kubeconfig = Some(bed.kubeconfig_for("default", "davit").await?);
    options.args = args![
        "--component",
        guest("labeler"),
        "--cache-dir",
        built("tmp").join("cache/davit")
    ]
    .into();
    bed.run_with(options).await?;
    bed.apply(repository("examples/labeler/samples/configmap.yaml"))
        .await?;

    let config_maps = Api::<ConfigMap>::default_namespaced(bed.client());
    let label = async || {
        config_maps
            .get("colours")
            .await
            .ok()?
            .metadata
            .labels?
            .remove("davit.example/keys")
    };
    assert_eq!(eventually("the label", label).await, "2");
    for edit in [
        json!({"data": {"sun": "yellow"}}),
        json!({"metadata": {"labels": {"davit.example/keys": "9"}}}),
    ] {
        config_maps
            .patch("colours", &PatchParams::default(), &Patch::Merge(edit))
            .await?;
        eventually("the label to be 3", async || {
            label().await.is_some_and(|value| value == "3")
        })
        .await;
    }
    let labelled = |line: &&str| line.contains("labelled") && line.contains("default/colours");
    eventually("one line for each write", async || {
        bed.log().lines().filter(labelled).count() == 3
    })
    .await;
    Ok(())
}

/// The SDK compiles the guide's other snippets, but does not depend on the test kit.
#[test]
fn the_guide_shows_the_example_that_the_test_kit_compiles() {
    let (guide, source) = (
        read("docs/writing-controllers.md"),
        read("guests/testkit/src/lib.rs"),
    );
    let docs = source
        .lines()
        .filter_map(|line| line.strip_prefix("//!"))
        .map(|line| line.strip_prefix(' ').unwrap_or(line));
    let example: Vec<_> = docs
        .skip_while(|line| *line != "```no_run")
        .skip(1)
        .take_while(|line| *line != "```")
        .collect();
    let shown: Vec<_> = example
        .into_iter()
        .filter(|line| !line.starts_with("# "))
        .collect();
    assert!(guide.contains(&format!("```rust,ignore\n{}\n```", shown.join("\n"))));
}
