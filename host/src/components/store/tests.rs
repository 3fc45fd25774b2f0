use std::fs;

use super::*;
use crate::components::rollout::record::RevisionId;

/// Never edit this file: users have stored records like it.
const VERSION_1: &str = include_str!("version-1.json");

fn sample() -> StoredRecord {
    StoredRecord::parse(VERSION_1.as_bytes()).unwrap()
}

#[test]
fn a_record_of_version_1_is_found_read_whole_and_still_forbids_its_rollback() {
    let stored = sample();
    assert_eq!(stored.owner.key(), "web.a8130c536eea7a4a");
    assert_eq!(stored.to_json(), VERSION_1);
    let bad = RevisionId {
        digest: format!("sha256:{}", "c".repeat(64)),
        ..stored.record.serving.clone().unwrap()
    };
    assert!(stored.record.rollback_of(&bad, Some("any")).is_some());
}

#[test]
fn a_record_that_cannot_be_trusted_says_why() {
    for (old, new, problem) in [
        ("\"version\": 1", "\"version\": 2", "has version 2"),
        ("\"version\": 1,", "", "missing field `version`"),
        ("sha256:aaaaaaaa", "../../../etc", "is not a digest"),
        ("\"memory\"", "\"stack\"", "is not a limit"),
        ("268435456", "1", "at least"),
        ("\"workers\": 4", "\"workers\": 0", "from 1 to 256"),
        ("\"{}\"", "\"{\"", "is not JSON"),
        ("\n}\n", "", "EOF"),
    ] {
        let error = StoredRecord::parse(VERSION_1.replace(old, new).as_bytes()).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
    }
}

#[test]
fn a_damaged_record_is_set_aside_and_a_newer_one_is_left_alone() {
    let (cache, StoredRecord { owner, record, .. }) = (tempfile::tempdir().unwrap(), sample());
    let folder = RecordFolder::of(cache.path(), &owner);
    let save = || {
        folder.update(&owner, |stored| {
            Ok::<_, StoreError>(apply_edits(stored, &[], &record)?)
        })
    };
    save().unwrap();

    fs::write(folder.record_path(), "{ oops").unwrap();
    save().unwrap();
    assert_eq!(folder.read().unwrap().unwrap().unwrap().record, record);
    let damaged = folder.record_path().with_extension("json.damaged");
    assert_eq!(fs::read_to_string(damaged).unwrap(), "{ oops");

    let newer = r#"{"version": 2}"#;
    fs::write(folder.record_path(), newer).unwrap();
    assert!(save().is_err());
    assert_eq!(fs::read_to_string(folder.record_path()).unwrap(), newer);
}

#[test]
fn needed_code_outlasts_any_number_of_pushes_and_a_change_of_source() {
    let (cache, mut owner) = (tempfile::tempdir().unwrap(), sample().owner);
    let folder = RecordFolder::of(cache.path(), &owner);
    let pushes: Vec<_> = (0..20).map(|number| Content::of(vec![number])).collect();
    for content in &pushes {
        folder.keep_code(content).unwrap();
        folder.prune(&[pushes[0].digest.clone()]).unwrap();
    }
    owner.source = "elsewhere.wasm".into();
    let moved = RecordFolder::of(cache.path(), &owner);
    moved.take_over_from(&folder).unwrap();
    assert_eq!(moved.code(&pushes[0].digest).unwrap().wasm, pushes[0].wasm);
    let kept = pushes
        .iter()
        .filter(|push| moved.code(&push.digest).is_some());
    assert_eq!(kept.count(), 3);
}
