//! `host inspect`.

use serde_json::json;

use super::declaring;
use crate::support::{Answer, args, guest, revision};

#[test]
fn it_shows_what_a_guest_declares_under_the_given_configuration() {
    let flags = args![
        guest("rotator"),
        "--namespace",
        "home",
        "--guest-config",
        r#"{"name": "session"}"#
    ];
    let shown = &Answer::of("inspect", [&flags[..], &args!["--output", "json"]].concat()).json()["components"]
        [0];
    let digest = revision(&std::fs::read(guest("rotator")).unwrap());
    assert_eq!(
        (&shown["digest"], &shown["witVersion"]),
        (&json!(digest), &json!("0.1.1"))
    );
    let watch = &shown["controllers"][0]["watches"][0];
    assert_eq!(
        (&watch["namespace"], &watch["fieldSelector"]),
        (&json!("home"), &json!("metadata.name=session"))
    );
    assert_eq!(shown["permissions"][1]["names"], json!(["session"]));
    assert_eq!(
        shown["checks"],
        json!([{"name": "fresh", "probe": "readiness", "awaitReport": true}])
    );

    let text = Answer::of("inspect", &flags).success();
    let has_line = |parts: &[&str]| {
        text.lines()
            .any(|line| parts.iter().all(|part| line.contains(part)))
    };
    for parts in [
        &[&*digest][..],
        &["davit:controller@0.1.1"],
        &["secrets/v1", "triggers singleton", "metadata.name=session"],
        &["secrets", "patch", "names session"],
        &["fresh", "readiness"],
        &["rotator_rotations_total", "counter"],
    ] {
        assert!(has_line(parts), "{parts:?} in\n{text}");
    }

    let refused = Answer::of(
        "inspect",
        args![guest("rotator"), "--guest-config", r#"{"nmae": "x"}"#],
    );
    assert!(
        refused.code == Some(1) && refused.stderr.contains("nmae"),
        "{refused:#?}"
    );
}

#[test]
fn the_grants_that_it_shows_admit_the_guest_and_none_is_spare() {
    let dir = tempfile::tempdir().unwrap();
    let text = Answer::of("inspect", args![guest("replicator")]).success();
    let lines: Vec<_> = text
        .lines()
        .skip_while(|line| !line.contains("`grants`"))
        .skip(1)
        .collect();
    let is_admitted = |lines: &[&str]| {
        let config = dir.path().join("config.yaml");
        let (source, grants) = (json!(guest("replicator")), lines.join("\n"));
        std::fs::write(
            &config,
            format!("components:\n- source: {source}\n  grants:\n{grants}\n"),
        )
        .unwrap();
        Answer::of("check", args!["--offline", "--config", config]).code
    };
    assert_eq!(is_admitted(&lines), Some(0), "{text}");
    for spare in 0..lines.len() {
        assert_eq!(
            is_admitted(&[&lines[..spare], &lines[spare + 1..]].concat()),
            Some(1),
            "{}",
            lines[spare]
        );
    }
}

#[test]
fn a_directory_is_shown_as_far_as_it_loads_and_a_guests_text_stays_text() {
    let dir = tempfile::tempdir().unwrap();
    let empty = Answer::of("inspect", args![dir.path()]);
    assert!(
        empty.code == Some(1) && empty.stderr.contains("no .wasm file"),
        "{empty:#?}"
    );

    let metric = json!({"name": "loud", "kind": "gauge", "help": "a\u{1b}[2J\nDigest: b"});
    declaring(
        &dir,
        "good",
        json!({"controllers": [{"name": "main"}], "metrics": [metric]}),
    );
    declaring(
        &dir,
        "bad",
        json!({"controllers": [{"name": "main"}], "\u{1b}[2J": 1}),
    );
    let answer = Answer::of("inspect", args![dir.path()]);
    assert!(
        answer.code == Some(1) && answer.stderr.contains("bad.wasm"),
        "{answer:#?}"
    );
    assert!(
        answer.stdout.contains(r"a\u{1b}[2J\nDigest: b"),
        "{answer:#?}"
    );
    let checked = Answer::of("check", args!["--offline", "--component", dir.path()]);
    assert!(
        ![answer.stdout, answer.stderr, checked.stdout, checked.stderr]
            .concat()
            .contains('\u{1b}')
    );
}
