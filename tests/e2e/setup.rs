//! `examples/setup.sh` and `host setup`, on a machine that has nothing but the usual tools.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use davit_cluster::LocalCluster;
use davit_core::task::{self, Task};
use sha2::{Digest, Sha512};
use tempfile::TempDir;
use tokio::{net::TcpListener, process::Command, time::timeout};

use crate::support::{PATIENCE, binary, skip};

const PROGRAMS: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
const TOOLS: &str =
    "bash cc curl dirname grep gzip ln mkdir mktemp mv rm sed sha512sum shasum tar tr uname wget";

/// A home and a `PATH` of its own, and a release on a loopback server.
struct Machine {
    root: TempDir,
    release: Vec<u8>,
    url: String,
    _server: Task,
}

impl Machine {
    async fn new() -> Option<Self> {
        if ["curl", "wget"]
            .iter()
            .all(|program| LocalCluster::find_program(program).is_none())
        {
            skip("neither curl nor wget is installed");
            return None;
        }
        let root = tempfile::tempdir().unwrap();
        script(&root.path().join("bin/rustup"), r#"echo "rustup $*" >&2"#);
        for tool in TOOLS.split(' ').filter_map(LocalCluster::find_program) {
            symlink(
                &tool,
                root.path().join("bin").join(tool.file_name().unwrap()),
            )
            .unwrap();
        }
        for program in PROGRAMS {
            script(
                &root.path().join("controller-tools/envtest").join(program),
                "",
            );
        }
        let tar = Command::new("tar")
            .args(["-czf", "-", "controller-tools"])
            .current_dir(&root)
            .output()
            .await;
        let release = tar.unwrap().stdout;

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let body = release.clone();
        let app = axum::Router::new().fallback(move || std::future::ready(body.clone()));
        let server = task::spawn(async move { axum::serve(listener, app).await.unwrap() });
        Some(Self {
            root,
            release,
            url,
            _server: server,
        })
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    /// Sources the script with the checksum of `expected`. Returns `KUBEBUILDER_ASSETS` unless it
    /// failed, and what it said.
    async fn set_up(&self, expected: &[u8]) -> (Option<PathBuf>, String) {
        let mut command = Command::new(self.path("bin/bash"));
        command.args([
            "-euo",
            "pipefail",
            "-c",
            r#"source "$0"; bash -c 'printf %s "$KUBEBUILDER_ASSETS"'"#,
        ]);
        self.run(
            command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/setup.sh")),
            expected,
        )
        .await
    }

    async fn run(&self, command: &mut Command, expected: &[u8]) -> (Option<PathBuf>, String) {
        let checksum: String = Sha512::digest(expected)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let platforms = ["darwin-amd64", "darwin-arm64", "linux-amd64", "linux-arm64"];
        fs::write(
            self.path("list"),
            platforms
                .map(|platform| format!("{checksum} {}/e-{platform}.tar.gz\n", self.url))
                .concat(),
        )
        .unwrap();
        let output = command
            .env_clear()
            .env("HOME", self.path("a home"))
            .env(
                "PATH",
                std::env::join_paths([self.path("bin"), self.path("more")]).unwrap(),
            )
            .env("DAVIT_ENVTEST_LIST", self.path("list"))
            .kill_on_drop(true)
            .output();
        let output = timeout(PATIENCE, output).await.unwrap().unwrap();
        let assets = output
            .status
            .success()
            .then(|| String::from_utf8(output.stdout).unwrap().into());
        (assets, String::from_utf8(output.stderr).unwrap())
    }
}

fn script(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{text}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[tokio::test]
async fn the_release_is_downloaded_once_if_conda_cannot_install() {
    let Some(machine) = Machine::new().await else {
        return;
    };
    script(&machine.path("bin/micromamba"), "exit 1");
    let installed = machine.path("a home/.cache/davit/control-plane/bin");

    let (assets, said) = machine.set_up(&machine.release).await;
    assert_eq!(assets.as_ref(), Some(&installed), "{said}");
    for step in [
        "rustup target add wasm32-wasip2",
        "micromamba could not",
        "downloading",
    ] {
        assert!(said.contains(step), "{said}");
    }
    assert!(
        PROGRAMS
            .iter()
            .all(|program| installed.join(program).is_file())
    );

    let (assets, said) = machine.set_up(&machine.release).await;
    assert!(
        assets == Some(installed) && !said.contains("downloading"),
        "{said}"
    );
}

#[tokio::test]
async fn a_download_with_the_wrong_checksum_installs_nothing() {
    let Some(machine) = Machine::new().await else {
        return;
    };
    let (assets, said) = machine.set_up(b"another release").await;
    assert!(
        assets.is_none() && said.contains("SHA-512") && said.contains("set KUBEBUILDER_ASSETS"),
        "{said}"
    );
    assert_eq!(
        fs::read_dir(machine.path("a home/.cache/davit"))
            .unwrap()
            .count(),
        0
    );
}

#[tokio::test]
async fn programs_that_are_spread_over_the_path_are_used() {
    let Some(machine) = Machine::new().await else {
        return;
    };
    for path in ["bin/etcd", "bin/kubectl", "more/kube-apiserver"] {
        script(&machine.path(path), "");
    }
    let (assets, said) = machine.set_up(&machine.release).await;
    assert!(!said.contains("downloading"), "{said}");
    assert!(
        assets.is_some_and(|folder| PROGRAMS
            .iter()
            .all(|program| folder.join(program).is_file())),
        "{said}"
    );
}

#[tokio::test]
async fn the_binary_alone_installs_a_control_plane_and_the_target_if_there_is_rust() {
    let Some(machine) = Machine::new().await else {
        return;
    };
    let set_up = async |expected: &[u8]| {
        machine
            .run(Command::new(binary("host")).arg("setup"), expected)
            .await
    };
    let (succeeded, said) = set_up(b"another release").await;
    assert!(succeeded.is_none() && said.contains("SHA-512"), "{said}");

    let (succeeded, said) = set_up(&machine.release).await;
    assert!(
        succeeded.is_some() && said.contains("only Python") && !said.contains("rustup target"),
        "{said}"
    );
    assert!(PROGRAMS.iter().all(|program| {
        machine
            .path("a home/.cache/davit/control-plane/bin")
            .join(program)
            .is_file()
    }));

    script(&machine.path("bin/cargo"), "");
    let (succeeded, said) = set_up(&machine.release).await;
    assert!(
        succeeded.is_some() && said.contains("rustup target add wasm32-wasip2"),
        "{said}"
    );
}
