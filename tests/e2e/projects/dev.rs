//! The loop of `host dev`, around a build script that the test steers.

use std::{fs, net::TcpListener};

use serde_json::json;

use super::{Desk, Terminal};
use crate::support::{
    Cluster, Process, eventually, revision,
    wat_guests::{self, WatGuest},
};

/// It reads its source first, and then waits for as long as the file `hold` exists.
const BUILD: &str = "
mkdir -p target
cp src/guest target/read
while [ -e hold ]; do echo holding; sleep 0.1; done
if grep -q slip target/read; then echo 'a slip in the source' >&2; exit 1; fi
mv target/read target/steered.wasm
";

fn project(source: impl AsRef<[u8]>) -> Desk {
    let desk = Desk::new();
    desk.write("pyproject.toml", "[project]\nname = 'steered'\n");
    desk.write("build.sh", BUILD);
    desk.write("src/guest", source);
    desk
}

fn start(desk: &Desk, cluster: Cluster, flags: &str) -> Terminal {
    desk.start(&format!(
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
    let desk = project("slip");
    desk.write("target/steered.wasm", guest("stale"));
    let terminal = start(&desk, cluster, "");
    terminal.shows("a slip in the source").await;
    terminal.shows("==> The build failed…").await;

    desk.write("src/guest", wat_guests::with_an_invalid_declaration());
    terminal.shows("…none could be loaded…workers…").await;
    terminal.shows("==> The controller is not running…").await;

    desk.write("src/guest", guest("good"));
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
    let desk = project(guest("first"));
    desk.write("hold", "");
    let terminal = start(&desk, cluster, "");
    terminal.shows("holding").await;
    desk.write("src/guest", guest("second"));
    fs::remove_file(desk.path("hold")).unwrap();
    terminal
        .shows(&format!("…{}…", revision(&guest("second"))))
        .await;

    for file in ["dev.log", "src/.guest.swp", "src/guest~", "target/made.rs"] {
        desk.write(file, "");
    }
    // Several looks at the folder, in which nothing must happen.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(terminal.host.logged(&["==> Building"]).len(), 2);
}

#[tokio::test]
async fn control_c_ends_a_build_with_all_that_it_started() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let desk = project("");
    desk.write(
        "build.sh",
        "trap '' INT TERM; sleep 600 & echo $! >pid; echo started; wait",
    );
    let terminal = start(&desk, cluster, "");
    terminal.shows("started").await;
    let grandchild = desk.read("pid").trim().parse().unwrap();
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
    let desk = project(guest("one"));
    desk.run("host new other --kind Unwanted --group dev.davit.example; mv other/crd.yaml .")
        .await;
    let terminal = start(&desk, cluster, "--log-level error");
    terminal
        .shows("==> WARNING: …REAL CLUSTER, the context \"davit-local\" at 127.0.0.1:…")
        .await;
    terminal.shows("…kubectl apply -f …crd.yaml'").await;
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
    let desk = project(guest("one"));
    desk.write(
        "davit.yaml",
        "components: [{name: steered, source: target/steered.wasm, paused: true}]",
    );
    let terminal = start(&desk, cluster, "--config davit.yaml --log-format json");
    terminal
        .host
        .wait_for_revision("steered", &revision(&guest("one")))
        .await;
    assert_eq!(terminal.host.component("steered").await["paused"], true);
}

#[tokio::test]
async fn a_wrong_folder_is_refused_with_one_message() {
    let desk = Desk::new();
    desk.write("broken/Cargo.toml", "[package");
    desk.write("workspace/Cargo.toml", "[workspace]");
    desk.write(
        "program/Cargo.toml",
        "[package]\nname = 'program'\nedition = '2024'\n[workspace]",
    );
    desk.write("program/src/main.rs", "fn main() {}");
    desk.write("library/pyproject.toml", "[project]\nname = 'library'");
    for (folder, words) in [
        ("", ["no Cargo.toml", "host new"]),
        ("missing", ["missing", "No such file"]),
        ("broken/Cargo.toml", ["not a folder", "--component"]),
        ("broken", ["cargo says", "Cargo.toml:1"]),
        ("workspace", ["workspace's", "one guest"]),
        ("program", ["no guest", "cdylib"]),
        ("library", ["build.sh", "--language python"]),
    ] {
        desk.refuses(&format!("host dev {folder} --local-cluster"), 2, &words)
            .await;
    }
}

#[tokio::test]
async fn a_missing_tool_or_cluster_is_refused_before_any_build() {
    let desk = project("");
    desk.run("host new greeter; mkdir bin; ln -s \"$(command -v host)\" bin")
        .await;
    let bare = "env PATH=\"$PWD/bin\" HOME=\"$PWD\" XDG_CACHE_HOME= KUBEBUILDER_ASSETS= KUBECONFIG= host dev";
    desk.refuses(
        &format!("{bare} greeter"),
        2,
        &["cannot run cargo", "rustup.rs"],
    )
    .await;
    desk.refuses(
        &format!("{bare} --local-cluster"),
        1,
        &["cannot find etcd", "host setup"],
    )
    .await;
    desk.refuses(bare, 2, &["no kubeconfig", "--local-cluster"])
        .await;
    desk.refuses(
        "host dev --kubeconfig build.sh",
        2,
        &["kubeconfig build.sh"],
    )
    .await;
    desk.refuses("host dev --local-cluster --context prod", 2, &["leave out"])
        .await;

    // The real compiler, asked about a standard library that is not there.
    desk.write(
        "bin/rustc",
        "#!/bin/sh\nPATH=${PATH#*:} exec rustc --sysroot /nowhere \"$@\"\n",
    );
    let without_target = "chmod +x bin/rustc; PATH=$PWD/bin:$PATH host dev greeter";
    desk.refuses(without_target, 2, &["rustup target add wasm32-wasip2"])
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
    desk.write("gone.yaml", kubeconfig.to_string());
    desk.refuses(
        "host dev --kubeconfig gone.yaml",
        1,
        &["\"gone\"", &address, "--local-cluster"],
    )
    .await;
    assert!(!desk.path("target").exists());
}
