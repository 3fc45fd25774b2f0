//! What `host new` makes, and what it refuses.

use std::fs;

use davit_cluster::LocalCluster;
use serde_json::json;

use super::{Shell, repository};
use crate::support::{Cluster, skip};

#[tokio::test]
async fn a_project_with_a_custom_resource_passes_its_tests_and_runs_even_inside_a_workspace() {
    let Some(_installed) = Cluster::shared() else {
        return;
    };
    let shell = Shell::new();
    shell.write("Cargo.toml", "[workspace]\n");
    // The SDK's prelude has a `Check` too.
    let said = shell
        .run("host new site-checks --kind Check --group ops.example.com")
        .await;
    assert!(said.contains("a workspace of its own"), "{said}");
    shell.write(
        "site-checks/tests/outside.rs",
        "#[test] fn imports() {
            let cluster = davit_guest::testing::Harness::new(site_checks::setup).unwrap();
            assert!(cluster.list::<site_checks::resource::Check>().is_empty());
        }",
    );
    shell
        .prints("cd site-checks; cargo test", "test result: ok. 2 passed…")
        .await;

    let terminal = shell.start("host dev site-checks --local-cluster");
    terminal.shows("==> Applied crd.yaml").await;
    terminal.shows("… serving …").await;
    let kubectl = |arguments| format!("cd site-checks; source .davit/env; kubectl {arguments}");
    shell.run(&kubectl("apply -f samples/hello.yaml")).await;
    shell
        .prints(
            &kubectl("get checks.ops.example.com"),
            "hello … Hello, world!",
        )
        .await;
    assert!(
        terminal.host.logged(&["warning"]).is_empty(),
        "the project builds without warnings"
    );

    if LocalCluster::find_program("kube-controller-manager").is_some() {
        let uid = shell
            .run(&kubectl(
                "get -f samples/hello.yaml -o jsonpath='{.metadata.uid}'",
            ))
            .await;
        let owner = json!({
            "apiVersion": "ops.example.com/v1", "kind": "Check", "name": "hello", "uid": uid,
        });
        let metadata = json!({"name": "child", "ownerReferences": [owner]});
        let child = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        shell.write("child.json", child.to_string());
        for arguments in [
            "create -f ../child.json",
            "delete -f samples/hello.yaml",
            "wait --for=delete configmap/child --timeout=90s",
            "apply -f samples/hello.yaml",
        ] {
            shell.run(&kubectl(arguments)).await;
        }
    } else {
        skip("kube-controller-manager is not installed, so garbage collection is not tested");
    }

    shell.edit(
        "site-checks/crd.yaml",
        "scope: Namespaced",
        "scope: Sideways",
    );
    terminal
        .shows("==> Cannot apply crd.yaml: …Sideways…")
        .await;
    shell.edit(
        "site-checks/crd.yaml",
        "scope: Sideways",
        "scope: Namespaced",
    );
    shell.edit("site-checks/crd.yaml", "name: Greeting", "name: Words");
    shell
        .prints(&kubectl("get checks.ops.example.com"), "NAME … WORDS")
        .await;
    terminal.press_control_c().await;
}

#[tokio::test]
async fn a_python_project_passes_its_tests_runs_and_is_swapped() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let shell = Shell::new();
    if !shell
        .output("python3 -c 'import ensurepip, venv'")
        .await
        .status
        .success()
    {
        return skip("python3 with its venv module is not installed");
    }
    let Some(kubectl) = LocalCluster::find_program("kubectl") else {
        return skip("kubectl is not installed");
    };
    shell
        .run("host new py-greeter --language python; test -x py-greeter/build.sh")
        .await;
    shell
        .prints(
            "cd py-greeter; python3 -m unittest discover src 2>&1",
            "Ran 2 tests …",
        )
        .await;

    let kubeconfig = format!("--kubeconfig {:?}", cluster.kubeconfig());
    let kubectl = format!(
        "{kubectl:?} {kubeconfig} --namespace {}",
        cluster.namespace().await
    );
    let greeting = format!("{kubectl} get configmap hello -o jsonpath='{{.data.greeting}}'");
    shell
        .run(&format!("{kubectl} apply -f py-greeter/samples/hello.yaml"))
        .await;
    let terminal = shell.start(&format!("host dev py-greeter {kubeconfig}"));
    terminal.shows("… serving …").await;
    shell.prints(&greeting, "Hello, world!").await;

    shell.edit("py-greeter/src/greetings.py", "Hello", "Howdy");
    terminal.shows("… swapped …").await;
    shell.prints(&greeting, "Howdy, world!").await;
    assert_eq!(
        terminal.host.logged(&["==> Building"]).len(),
        2,
        "a build's own files started another"
    );
    terminal.press_control_c().await;
}

#[tokio::test]
async fn a_project_holds_the_whole_sdk_and_no_unfilled_word() {
    let shell = Shell::new();
    shell
        .run("host new plain; host new custom --kind Policy; host new snake --language python")
        .await;
    for (original, copy) in [
        ("guests/sdk/src", "plain/sdk/src"),
        ("wit", "plain/sdk/wit"),
        ("wit", "snake/sdk/wit"),
    ] {
        shell
            .run(&format!("diff -r {:?} {copy}", repository(original)))
            .await;
    }
    shell
        .run("if grep -rE '@[A-Za-z]+@' .; then exit 1; fi")
        .await;
    assert!(
        shell
            .read("custom/crd.yaml")
            .contains("policies.example.com")
    );
    assert_eq!(shell.run("ls -A").await, "custom\nplain\nsnake\n");
}

#[tokio::test]
async fn nothing_is_overwritten_and_nothing_is_left_by_a_refusal() {
    let shell = Shell::new();
    shell
        .run("mkdir empty full; echo mine >full/README.md; echo mine >file; ln -s nowhere link")
        .await;
    let before = shell.run("find . | sort").await;
    for taken in ["empty", "full", "file", "link"] {
        shell
            .refuses(&format!("host new {taken}"), 2, &[taken, "exists already"])
            .await;
    }
    for name in [
        "Greeter",
        "my_controller",
        "1st",
        "dash-",
        "'a b'",
        ".",
        "..",
        "/",
        "$'a\\e[2J'",
        &"a".repeat(64),
    ] {
        shell
            .refuses(
                &format!("host new {name}"),
                2,
                &["lower-case letters", "my-controller"],
            )
            .await;
    }
    for (arguments, words) in [
        ("missing/greeter", ["missing/greeter", "No such file"]),
        ("file/greeter", ["file/greeter", "Not a directory"]),
        ("davit-guest", ["davit-guest", "choose another"]),
        ("a --kind backup", ["--kind", "capital"]),
        ("a --kind String", ["--kind", "choose another"]),
        ("a --kind Backup --group ops", ["--group", "one dot"]),
        (
            "a --kind Backup --group apps.k8s.io",
            ["--group", "reserved"],
        ),
        ("a --kind Backup --language python", ["--kind", "python"]),
    ] {
        shell
            .refuses(&format!("host new {arguments}"), 2, &words)
            .await;
    }
    // As on a disk that fills up: the first files fit.
    shell
        .refuses(
            "trap '' XFSZ; ulimit -f 8; host new greeter",
            1,
            &["cannot write greeter", "too large"],
        )
        .await;
    assert_eq!(shell.run("find . | sort").await, before);
    assert_eq!(
        fs::read_to_string(shell.path("full/README.md")).unwrap(),
        "mine\n"
    );
}
