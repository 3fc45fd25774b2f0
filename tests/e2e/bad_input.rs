//! Bad input ends the built host with a cause, a remedy and the right status: 2 for flags and
//! configuration, 1 for the rest.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    net::{SocketAddr, TcpListener},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use serde_json::json;

use crate::support::{
    Host, args,
    wat_guests::{self, WatGuest},
};

async fn exits(host: Host, code: i32, words: &[&str]) {
    assert_eq!(host.wait().await.code(), Some(code));
    // The reason is the last line of the log, or all that the parser of flags has printed.
    let log = host.log();
    let reason = if log.starts_with('{') {
        log.lines().last().unwrap()
    } else {
        &log
    };
    assert!(
        words.iter().all(|word| reason.contains(word)),
        "{words:?} are not all in: {reason}"
    );
}

async fn refuses(
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    code: i32,
    words: &[&str],
) {
    exits(Host::spawn(arguments), code, words).await;
}

fn write(dir: &Path, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    fs::write(dir.join(name), content).unwrap();
    dir.join(name)
}

fn kubeconfig_for(server: SocketAddr) -> String {
    json!({
        "current-context": "only",
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {"server": format!("http://{server}")}}],
        "users": [{"name": "only", "user": {}}],
    })
    .to_string()
}

/// A port that this test has reserved, and that refuses connections.
fn closed_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[tokio::test]
async fn a_missing_or_unreadable_file_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("guest.wasm");
    let name = file.to_str().unwrap();
    refuses(
        args!["--component", file],
        1,
        &[name, "No such file", "check the path"],
    )
    .await;

    fs::write(&file, WatGuest::with_key("one").build()).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o000)).unwrap();
    if fs::read(&file).is_ok() {
        // Root ignores file modes, so make the file unreadable with a link to itself.
        fs::remove_file(&file).unwrap();
        symlink(&file, &file).unwrap();
    }
    let cause = fs::read(&file).unwrap_err().to_string();
    refuses(
        args!["--component", file],
        1,
        &[name, &cause, "let the host's user read it"],
    )
    .await;
}

#[tokio::test]
async fn a_file_that_is_no_controller_is_told_apart_by_what_it_is() {
    let dir = tempfile::tempdir().unwrap();
    for (wasm, [cause, remedy]) in wat_guests::unloadable() {
        refuses(
            args!["--component", write(dir.path(), "guest.wasm", wasm)],
            1,
            &["guest.wasm", cause, remedy],
        )
        .await;
    }
}

#[tokio::test]
async fn a_setup_that_traps_or_never_returns_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    for (code, timeout, cause) in [
        ("unreachable", "1m", "unreachable"),
        ("(loop br 0)", "300ms", "setupTimeout limit of 300ms"),
    ] {
        let file = write(
            dir.path(),
            "guest.wasm",
            WatGuest::with_key("one").on_setup(code).build(),
        );
        refuses(
            args!["--component", file, "--sync-timeout", timeout],
            1,
            &["`setup` failed", cause],
        )
        .await;
    }
}

#[tokio::test]
async fn a_bad_flag_is_named_with_a_good_example() {
    for (flag, value, remedy) in [
        ("--sync-timeout", "30", "such as 30s"),
        ("--sync-timeout", "0s", "longer than zero"),
        ("--graceful-shutdown-timeout", "soon", "such as 30s"),
        ("--limit", "apiRate", "NAME=VALUE"),
        ("--limit", "qps=5", "the limits are memory, instances"),
        ("--limit", "stack=1Gi", "at most 256Mi"),
        ("--memory-limit", "128MB", "such as 128Mi"),
        ("--memory-limit", "128", "add a unit"),
        ("--metrics-bind-address", "8080", "write :8080"),
        ("--log-level", "loud", "info"),
        ("--log-format", "xml", "json"),
        ("--componet", "a.wasm", "--component"),
    ] {
        refuses([flag, value], 2, &[flag, remedy]).await;
    }
    let host = Host::from_command(Host::command([""; 0]).env("DAVIT_MEMORY_LIMIT", "lots"));
    exits(host, 2, &["lots", "such as 128Mi"]).await;
}

#[tokio::test]
async fn contradictory_flags_are_refused() {
    refuses(
        ["--component=a/x.wasm", "--component=b/x.wasm"],
        2,
        &["used twice", "NAME=SOURCE"],
    )
    .await;
    refuses(
        ["--local-cluster", "--context=prod"],
        2,
        &["--local-cluster", "leave out"],
    )
    .await;
}

#[tokio::test]
async fn a_bad_configuration_file_is_named_with_its_fault() {
    let dir = tempfile::tempdir().unwrap();
    refuses(
        args!["--config", dir.path().join("config.yaml")],
        2,
        &["config.yaml", "No such file"],
    )
    .await;
    for (entry, words) in [
        (
            "{name: a, source: a.wasm, wrokers: 2}",
            ["wrokers", "workers"],
        ),
        (
            "{name: a, source: a.wasm, limits: {memory: 1GB}}",
            ["1GB", "such as 128Mi"],
        ),
        (
            "{name: a, source: a.wasm, workers: 0}",
            ["workers", "1 to 256"],
        ),
    ] {
        refuses(
            args![
                "--config",
                write(dir.path(), "config.yaml", format!("components: [{entry}]"))
            ],
            2,
            &words,
        )
        .await;
    }
}

#[tokio::test]
async fn a_port_in_use_is_named_with_its_flag() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--health-probe-bind-address", "--metrics-bind-address"] {
        refuses([flag, &address], 1, &[&address, "in use", flag]).await;
    }
}

#[tokio::test]
async fn a_broken_kubeconfig_is_named_and_nothing_else_is_tried() {
    let (dir, (_socket, address)) = (tempfile::tempdir().unwrap(), closed_port());
    let broken = write(dir.path(), "broken", "clusters: {{{");
    for file in [&broken, &dir.path().join("absent")] {
        refuses(
            args!["--kubeconfig", file],
            2,
            &[file.to_str().unwrap(), "repair it"],
        )
        .await;
    }
    let host = Host::from_command(Host::command([""; 0]).env("KUBECONFIG", &broken));
    exits(host, 2, &[broken.to_str().unwrap(), "repair it"]).await;
    let sound = write(dir.path(), "sound", kubeconfig_for(address));
    refuses(
        args!["--kubeconfig", sound, "--context", "typo"],
        2,
        &["typo", "--context", "only"],
    )
    .await;
}

#[tokio::test]
async fn a_cluster_that_is_absent_or_cannot_be_reached_is_named() {
    let (dir, (_socket, address)) = (tempfile::tempdir().unwrap(), closed_port());
    let file = write(
        dir.path(),
        "guest.wasm",
        WatGuest::watching("", "ConfigMap", "configmaps").build(),
    );
    refuses(
        args!["--component", file],
        1,
        &["needs a cluster", "--kubeconfig", "--local-cluster"],
    )
    .await;

    let kubeconfig = write(dir.path(), "kubeconfig", kubeconfig_for(address));
    let flags = args![
        "--component",
        file,
        "--kubeconfig",
        kubeconfig,
        "--cache-sync-timeout",
        "3s"
    ];
    refuses(
        flags,
        1,
        &[
            "configmaps",
            &address.to_string(),
            "Connection refused",
            "check ",
        ],
    )
    .await;
}

#[tokio::test]
async fn a_local_cluster_without_its_programs_says_how_to_get_them() {
    let empty = tempfile::tempdir().unwrap();
    let mut command = Host::command(["--local-cluster"]);
    for variable in ["KUBEBUILDER_ASSETS", "PATH", "HOME", "XDG_CACHE_HOME"] {
        command.env(variable, empty.path());
    }
    exits(
        Host::from_command(&mut command),
        1,
        &["cannot find", "host setup"],
    )
    .await;
}
