//! `host inspect`, `host rbac` and `host check`.

mod check;
mod inspect;
mod rbac;

use std::{ffi::OsString, path::PathBuf};

use serde_json::Value;

use crate::support::{Answer, Registry, args, wat_guests::WatGuest};

/// Writes a guest with this declaration.
fn declaring(dir: &tempfile::TempDir, name: &str, declaration: Value) -> PathBuf {
    let file = dir.path().join(format!("{name}.wasm"));
    std::fs::write(&file, WatGuest::declaring(declaration).build()).unwrap();
    file
}

/// Each subcommand fails on `source` with one line that holds `cause`, and prints no result.
fn all_refuse(source: impl Into<OsString>, flags: &[OsString], cause: &str) {
    let source = source.into();
    for (subcommand, own) in [
        ("inspect", &args![source][..]),
        ("rbac", &args!["--component", source]),
        ("check", &args!["--offline", "--component", source]),
    ] {
        let answer = Answer::of(subcommand, [own, flags].concat());
        let printed = format!("{}{}", answer.stdout, answer.stderr);
        let lines: Vec<_> = printed
            .lines()
            .filter(|line| !line.starts_with("1 error."))
            .collect();
        let is_clear =
            matches!(lines[..], [line] if line.starts_with("error: ") && line.contains(cause));
        assert!(
            is_clear && answer.code == Some(1),
            "{subcommand}: {answer:#?}"
        );
    }
}

#[test]
fn a_wrong_path_or_file_gets_one_message_and_a_failure() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("guest.wasm");
    all_refuse(&file, &[], "check the path");
    for (content, [cause, _]) in crate::support::wat_guests::unloadable() {
        std::fs::write(&file, content).unwrap();
        all_refuse(&file, &[], cause);
    }
    for subcommand in ["inspect", "rbac", "check"] {
        let answer = Answer::of(
            subcommand,
            args!["--config", dir.path().join("absent.yaml")],
        );
        let printed = format!("{}{}", answer.stdout, answer.stderr);
        assert!(
            answer.code == Some(2) && printed.contains("absent.yaml: cannot read it"),
            "{answer:#?}"
        );
    }
}

#[tokio::test]
async fn a_registry_that_has_gone_is_a_failure_and_not_a_stale_answer() {
    let Some(mut registry) = Registry::start().await else {
        return;
    };
    let wasm = WatGuest::with_key("pulled").build();
    registry.push("team/tiny:v1", &wasm).await;
    let address = registry.address.to_string();
    let (source, flags) = (
        format!("oci://{address}/team/tiny:v1"),
        args!["--oci-plain-http", address],
    );
    let shown = Answer::of("inspect", [&args![source][..], &flags].concat()).success();
    assert!(shown.contains(&crate::support::revision(&wasm)), "{shown}");
    registry.stop();
    all_refuse(&source, &flags, &source);
}
