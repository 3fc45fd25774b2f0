//! docs/failures.md says only what a test checks.

use std::{collections::HashSet, fs, path::PathBuf};

use http::{Request, header::CONTENT_TYPE};
use serde_json::json;

use crate::support::{Scenario, files_in, repository};

const PAGE: &str = include_str!("../../docs/failures.md");

fn tests_in(path: PathBuf) -> Vec<String> {
    let source = fs::read_to_string(path).unwrap();
    let tests = source
        .split("#[test")
        .skip(1)
        .chain(source.split("#[tokio::test").skip(1));
    tests
        .filter_map(|rest| Some(rest.split_once("fn ")?.1.split_once('(')?.0.to_owned()))
        .collect()
}

#[test]
fn every_failure_on_the_page_names_tests_that_exist() {
    let sources = ["host", "tests"]
        .into_iter()
        .flat_map(|folder| files_in(&repository(folder), "rs"));
    let tests: HashSet<_> = sources.flat_map(tests_in).collect();
    let last_cells = PAGE
        .lines()
        .filter_map(|line| line.strip_suffix('|')?.rsplit('|').next());
    let cells: Vec<_> = last_cells
        .map(str::trim)
        .filter(|cell| !["Test", "---"].contains(cell))
        .collect();
    assert!(!cells.is_empty());
    let names = cells
        .iter()
        .flat_map(|cell| cell.split(", "))
        .map(|name| name.trim_matches('`'));
    assert_eq!(
        names
            .filter(|name| !tests.contains(*name))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}

#[tokio::test]
async fn the_pages_patch_releases_a_finalizer_and_never_another_controllers() {
    let Some(scenario) = Scenario::new(&[]).await else {
        return;
    };
    let patch = PAGE
        .split_once("--type json -p '")
        .unwrap()
        .1
        .split_once('\'')
        .unwrap()
        .0;
    let config_maps = scenario.objects("v1", "configmaps");
    config_maps
        .create(json!({
            "metadata": {"name": "a", "finalizers": ["a.example/ours", "b.example/theirs"]},
        }))
        .await;
    config_maps.delete("a").await;
    for is_applied in [true, false] {
        let request = Request::patch(format!(
            "/api/v1/namespaces/{}/configmaps/a",
            scenario.namespace
        ));
        let request = request.header(CONTENT_TYPE, "application/json-patch+json");
        let request = request
            .body(patch.replace("FINALIZER", "a.example/ours").into())
            .unwrap();
        assert_eq!(
            scenario.cluster.admin().send(request, None).await.is_ok(),
            is_applied
        );
        assert_eq!(
            config_maps.get("a").await["metadata"]["finalizers"],
            json!(["b.example/theirs"])
        );
    }
}
