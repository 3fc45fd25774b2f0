//! The loop of `host dev`, around a build script that the test steers.

use std::{fs, net::TcpListener};

use serde_json::json;

use super::{Shell, Terminal};
use crate::support::{
    Cluster, Process, eventually, revision,
    wat_guests::{self, WatGuest},
};

/// The script reads its source first, and then waits for as long as the file `hold` exists.
const BUILD: &str = "
mkdir -p target
cp src/guest target/read
while [ -e hold ]; do echo holding; sleep 0.1; done
if grep -q typo target/read; then echo 'a typo in the source' >&2; exit 1; fi
mv target/read target/steered.wasm
";

fn project(source: impl AsRef<[u8]>) -> Shell {
    let shell = Shell::new();
    shell.write("pyproject.toml", "[project]\nname = 'steered'\n");
    shell.write("build.sh", BUILD);
    shell.write("src/guest", source);
    shell
}

fn start(shell: &Shell, cluster: Cluster, flags: &str) -> Terminal {
    shell.start(&format!(
        "host dev --kubeconfig {:?} {flags}",
        cluster.kubeconfig()
    ))
}

fn guest(key: &str) -> Vec<u8> {
    WatGuest::with_key(key).build()
}

#[tokio::test]
async fn a_first_build_that_fails_or_does_not_load_waits_for_the_next_save() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let shell = project("typo");
    shell.write("target/steered.wasm", guest("stale"));
    let terminal = start(&shell, cluster, "");
    terminal.shows("a typo in the source").await;
    terminal.shows("==> The build failed…").await;

    shell.write("src/guest", wat_guests::with_an_invalid_declaration());
    terminal.shows("…none could be loaded…workers…").await;
    terminal.shows("==> The controller is not running…").await;

    shell.write("src/guest", guest("good"));
    terminal
        .shows(&format!("… serving …{}…", revision(&guest("good"))))
        .await;
    assert!(
        terminal
            .host
            .logged(&[&revision(&guest("stale"))])
            .is_empty()
    );
    terminal.press_control_c().await;
}

#[tokio::test]
async fn a_save_during_a_build_is_built_next_and_other_files_start_no_build() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let shell = project(guest("first"));
    shell.write("hold", "");
    let terminal = start(&shell, cluster, "");
    terminal.shows("holding").await;
    shell.write("src/guest", guest("second"));
    fs::remove_file(shell.path("hold")).unwrap();
    terminal
        .shows(&format!("…{}…", revision(&guest("second"))))
        .await;

    for file in ["dev.log", "src/.guest.swp", "src/guest~", "target/made.rs"] {
        shell.write(file, "");
    }
    // Long enough for several polls of the folder, none of which may start a build.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(terminal.host.logged(&["==> Building"]).len(), 2);
}

#[tokio::test]
async fn control_c_ends_a_build_with_all_that_it_started() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let shell = project("");
    shell.write(
        "build.sh",
        "trap '' INT TERM; sleep 600 & echo $! >pid; echo started; wait",
    );
    let terminal = start(&shell, cluster, "");
    terminal.shows("started").await;
    let grandchild = shell.read("pid").trim().parse().unwrap();
    assert!(Process::find(grandchild).is_some());
    terminal.press_control_c().await;
    eventually("the build to end", async || {
        Process::find(grandchild).is_none()
    })
    .await;
}

#[tokio::test]
async fn a_real_cluster_is_named_loudly_and_gets_no_crd() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let shell = project(guest("one"));
    shell
        .run("host new other --kind Unwanted --group dev.davit.example; mv other/crd.yaml .")
        .await;
    let terminal = start(&shell, cluster, "--log-level error");
    terminal
        .shows("==> WARNING: …REAL CLUSTER, the context \"davit-local\" at 127.0.0.1:…")
        .await;
    terminal
        .shows("…kubectl apply --server-side -f …crd.yaml'")
        .await;
    terminal.shows("==> Built steered …\"davit-local\"…").await;
    let path =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/unwanteds.dev.davit.example";
    assert!(
        cluster
            .admin()
            .get::<serde_json::Value>(path)
            .await
            .unwrap_err()
            .is_not_found()
    );
}

#[tokio::test]
async fn a_configuration_file_gives_the_project_its_settings() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let shell = project(guest("one"));
    shell.write(
        "davit.yaml",
        "components: [{name: steered, source: target/steered.wasm, paused: true}]",
    );
    let terminal = start(&shell, cluster, "--config davit.yaml --log-format json");
    terminal
        .host
        .wait_for_revision("steered", &revision(&guest("one")))
        .await;
    assert_eq!(terminal.host.component("steered").await["paused"], true);
}

#[tokio::test]
async fn a_wrong_folder_is_refused_with_one_message() {
    let shell = Shell::new();
    shell.write("broken/Cargo.toml", "[package");
    shell.write("workspace/Cargo.toml", "[workspace]");
    shell.write(
        "program/Cargo.toml",
        "[package]\nname = 'program'\nedition = '2024'\n[workspace]",
    );
    shell.write("program/src/main.rs", "fn main() {}");
    shell.write("library/pyproject.toml", "[project]\nname = 'library'");
    for (folder, words) in [
        ("", ["no Cargo.toml", "host new"]),
        ("missing", ["missing", "No such file"]),
        ("broken/Cargo.toml", ["not a folder", "--component"]),
        ("broken", ["cargo says", "Cargo.toml:1"]),
        ("workspace", ["workspace's", "one guest"]),
        ("program", ["no guest", "cdylib"]),
        ("library", ["build.sh", "--language python"]),
    ] {
        shell
            .refuses(&format!("host dev {folder} --local-cluster"), 2, &words)
            .await;
    }
}

#[tokio::test]
async fn a_missing_tool_or_cluster_is_refused_before_any_build() {
    let shell = project("");
    shell
        .run("host new greeter; mkdir bin; ln -s \"$(command -v host)\" bin")
        .await;
    let bare = "env PATH=\"$PWD/bin\" HOME=\"$PWD\" XDG_CACHE_HOME= KUBEBUILDER_ASSETS= \
        KUBECONFIG= host dev";
    shell
        .refuses(
            &format!("{bare} greeter"),
            2,
            &["cannot run cargo", "rustup.rs"],
        )
        .await;
    shell
        .refuses(
            &format!("{bare} --local-cluster"),
            1,
            &["cannot find etcd", "host setup"],
        )
        .await;
    shell
        .refuses(bare, 2, &["no kubeconfig", "--local-cluster"])
        .await;
    shell
        .refuses(
            "host dev --kubeconfig build.sh",
            2,
            &["kubeconfig build.sh"],
        )
        .await;
    shell
        .refuses("host dev --local-cluster --context prod", 2, &["leave out"])
        .await;

    // The real compiler, asked about a standard library that is not there.
    shell.write(
        "bin/rustc",
        "#!/bin/sh\nPATH=${PATH#*:} exec rustc --sysroot /nowhere \"$@\"\n",
    );
    let without_target = "chmod +x bin/rustc; PATH=$PWD/bin:$PATH host dev greeter";
    shell
        .refuses(without_target, 2, &["rustup target add wasm32-wasip2"])
        .await;

    // A server that hangs up.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let kubeconfig = json!({
        "current-context": "gone",
        "contexts": [{"name": "gone", "context": {"cluster": "gone"}}],
        "clusters": [{"name": "gone", "cluster": {"server": format!("http://{address}")}}],
    });
    shell.write("gone.yaml", kubeconfig.to_string());
    shell
        .refuses(
            "host dev --kubeconfig gone.yaml",
            1,
            &["\"gone\"", &address, "--local-cluster"],
        )
        .await;
    assert!(!shell.path("target").exists());
}
