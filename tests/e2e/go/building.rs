//! What `host build` refuses, and the kinds that the SDK knows without a cluster.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use serde_json::Value;

use super::Operator;
use crate::support::{Answer, OwnCluster, args, binary, files_in, repository};

/// With the user's own Go caches, which the tests' hosts otherwise lack.
fn build(project: &Path) -> Answer {
    Answer::of_command(
        Command::new(binary("host"))
            .current_dir(project)
            .args(["build", "--output", "out.wasm"]),
    )
}

fn new_project() -> Option<(tempfile::TempDir, std::path::PathBuf)> {
    Operator::built("probe")?;
    let dir = tempfile::tempdir().unwrap();
    let project = dir.path().join("greeter");
    Answer::of("new", args![project, "--language=go"]).success();
    Some((dir, project))
}

#[track_caller]
fn assert_refused(project: &Path, parts: &[&str]) {
    let answer = build(project);
    assert!(
        answer.code != Some(0) && parts.iter().all(|part| answer.stderr.contains(part)),
        "{answer:#?}"
    );
    assert!(!project.join("out.wasm").exists());
}

#[test]
fn a_build_names_each_use_of_exec_sockets_and_cgo() {
    let Some((_dir, project)) = new_project() else {
        return;
    };
    let calls = "package main\nimport (run \"os/exec\"; \"net\")\nvar _ = run.Command(\"true\")\nvar _, _ = net.Dial(\"\", \"\")\n";
    fs::write(project.join("calls.go"), calls).unwrap();
    let server = "package main\nimport \"net/http\"\nvar _ = new(http.Server).ListenAndServe()\n";
    fs::write(project.join("server.go"), server).unwrap();
    fs::write(project.join("native.go"), "package main\nimport \"C\"\n").unwrap();
    assert_refused(
        &project,
        &[
            "calls.go:3:9: run.Command",
            "calls.go:4:12: net.Dial",
            "server.go:3:9: ListenAndServe",
            "greeter/native.go",
            "--leave-out exec",
        ],
    );
}

#[test]
fn a_build_refuses_a_controller_runtime_that_is_too_old() {
    let Some((_dir, project)) = new_project() else {
        return;
    };
    let mut go = Command::new("go");
    Answer::of_command(
        go.current_dir(&project)
            .args(["get", "sigs.k8s.io/controller-runtime@v0.22.5"]),
    )
    .success();
    assert_refused(
        &project,
        &["controller-runtime v0.22.5", "v0.23, v0.24, v0.25"],
    );
}

#[test]
fn a_build_follows_the_replacements_of_the_projects_workspace() {
    let Some((dir, project)) = new_project() else {
        return;
    };
    let old = "sigs.k8s.io/controller-runtime";
    for arguments in [
        ["init", "./greeter"],
        ["edit", &format!("-replace={old}={old}@v0.22.5")],
    ] {
        Answer::of_command(
            Command::new("go")
                .current_dir(&dir)
                .arg("work")
                .args(arguments),
        )
        .success();
    }
    assert_refused(&project, &["controller-runtime v0.22.5"]);
}

#[test]
fn the_binary_carries_every_file_of_the_sdk() {
    let (sdk, list) = (
        repository("guests/go"),
        repository("host/src/bin/host/commands/embedded.rs"),
    );
    let (list, files) = (fs::read_to_string(list).unwrap(), files_in(&sdk, "go"));
    assert!(files.len() > 20);
    for file in files {
        let name = file.strip_prefix(&sdk).unwrap().to_str().unwrap();
        assert_eq!(
            list.contains(&format!("{name:?}")),
            !name.ends_with("_test.go"),
            "{name}"
        );
    }
}

#[tokio::test]
async fn the_built_in_kinds_are_those_of_a_new_cluster() {
    let Some(own) = OwnCluster::start().await else {
        return;
    };
    let get = async |path: &str| own.cluster().admin().get::<Value>(path).await.unwrap();
    let items = |list: &Value| list.as_array().unwrap().clone();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let versions = items(&get("/apis").await["groups"])
        .into_iter()
        .flat_map(|group| items(&group["versions"]));
    let mut served = BTreeSet::new();
    for path in versions
        .map(|version| format!("/apis/{}", text(&version["groupVersion"])))
        .chain(["/api/v1".into()])
    {
        let list = get(&path).await;
        for resource in items(&list["resources"])
            .iter()
            .filter(|resource| !text(&resource["name"]).contains('/'))
        {
            let scope = if resource["namespaced"] == true {
                "namespaced"
            } else {
                "cluster"
            };
            served.insert(
                [
                    text(&list["groupVersion"]),
                    text(&resource["kind"]),
                    text(&resource["name"]),
                    scope.into(),
                ]
                .join(" "),
            );
        }
    }
    let known = fs::read_to_string(repository("guests/go/internal/kinds/builtin.txt")).unwrap();
    assert_eq!(BTreeSet::from_iter(known.lines().map(String::from)), served);
}
