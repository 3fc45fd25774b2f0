//! What the end-to-end tests share: a real cluster, the built host, and a proxy that injects
//! faults.
//!
//! ```ignore
//! let Some(cluster) = Cluster::shared() else { return };
//! let namespace = cluster.namespace().await;
//! let user = cluster.user(&[rule("", "configmaps", "get list watch patch")]).await;
//! let proxy = Proxy::start(user.kubeconfig()).await;
//! let host = Host::spawn(args!["--kubeconfig", proxy.kubeconfig(), "--component",
//! guest("misbehave")]); host.ready().await;
//! ```
#![allow(
    dead_code,
    unused_imports,
    unused_macros,
    reason = "a toolbox, from which each test takes a few things"
)]

mod answer;
mod browser;
mod cluster;
mod host;
mod http;
mod objects;
pub mod pod_samples;
mod processes;
mod proxy;
mod rbac;
mod registry;
mod reviews;
mod scenario;
mod signer;
pub mod wat_guests;
mod web_server;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

pub use davit_testkit::{PATIENCE, eventually};
use sha2::{Digest, Sha256};

pub use self::{
    answer::Answer,
    browser::Browser,
    cluster::{Cluster, OwnCluster, User, config_from, rule},
    host::{Host, metric_in},
    http::{Reply, http_get},
    objects::Objects,
    processes::Process,
    proxy::{Fault, Proxy, Rule, Seen},
    rbac::{apply_generated_rbac, documents, wait_for_rbac},
    registry::{Flow, Registry, Relay},
    reviews::{CertificateFolder, Connection, review},
    scenario::{SYNCED_BY, Scenario},
    signer::{Format, Signer},
    web_server::{Received, WebServer},
};

/// Command-line arguments from a mix of strings and paths.
macro_rules! args {
    ($($arg:expr),* $(,)?) => { [$(std::ffi::OsString::from(AsRef::<std::ffi::OsStr>::as_ref(&$arg))),*] };
}
pub(crate) use args;

/// An outside program. If it is missing, the test is [skipped](skip).
pub fn program(name: &str) -> Option<PathBuf> {
    let path = davit_cluster::LocalCluster::find_program(name);
    if path.is_none() {
        skip(&format!(
            "{name} is not on PATH; examples/setup.sh and tests/tools.sh install what tests need"
        ));
    }
    path
}

/// Says that a test is skipped because an outside program is missing. Under `CI` that is a failure.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "{why}");
    // Written directly, because the test harness hides what a passing test prints.
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {why}",
        std::thread::current().name().unwrap_or_default()
    );
}

/// `tmp` in the target folder. `E2E_TARGET_DIR` names another target folder than the one of this build.
fn scratch() -> PathBuf {
    std::env::var_os("E2E_TARGET_DIR").map_or(env!("CARGO_TARGET_TMPDIR").into(), |folder| {
        Path::new(&folder).join("tmp")
    })
}

/// A file that cargo has built, by its path within the target folder.
pub fn built(path: &str) -> PathBuf {
    let file = scratch().with_file_name(path);
    assert!(
        file.exists(),
        "{} is not built; tests/run.sh builds it",
        file.display()
    );
    file
}

/// A native program, built with the same profile as these tests.
pub fn binary(name: &str) -> PathBuf {
    let profile = if cfg!(debug_assertions) {
        "debug"
    } else {
        "release"
    };
    built(&format!("{profile}/{name}"))
}

/// The compiled guest of a package.
pub fn guest(name: &str) -> PathBuf {
    built(&format!(
        "wasm32-wasip2/release/{}.wasm",
        name.replace('-', "_")
    ))
}

/// The same guest with another digest: it ends in a custom section named `tag`.
pub fn another_build(name: &str, tag: &str) -> Vec<u8> {
    with_section(std::fs::read(guest(name)).unwrap(), tag)
}

pub fn with_section(mut wasm: Vec<u8>, tag: &str) -> Vec<u8> {
    assert!(tag.len() < 127, "each length must fit one LEB128 byte");
    wasm.extend([0, tag.len() as u8 + 1, tag.len() as u8]);
    wasm.extend(tag.as_bytes());
    wasm
}

/// The revision that the host reports for these bytes.
pub fn revision(wasm: &[u8]) -> String {
    Sha256::digest(wasm)
        .iter()
        .fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// A file or folder of the checkout.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// The files with this extension in `folder` and below, without what builds leave there.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let within = |entry: std::fs::DirEntry| match entry.path() {
        path if path.ends_with("target")
            || entry.file_name().as_encoded_bytes().starts_with(b".") =>
        {
            vec![]
        }
        path if entry.file_type().unwrap().is_dir() => files_in(&path, extension),
        path => Vec::from_iter(
            path.extension()
                .is_some_and(|found| found == extension)
                .then_some(path),
        ),
    };
    std::fs::read_dir(folder)
        .unwrap()
        .map(Result::unwrap)
        .flat_map(within)
        .collect()
}
