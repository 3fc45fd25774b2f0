use std::{fs, path::Path};

use davit_wasm::digest;

use super::*;

fn quota() -> Arc<Quota> {
    Quota::new("a", Default::default(), &Default::default())
}

fn follow(path: &Path, pin: Option<String>) -> SourceFollower {
    let mut config = ComponentConfig::new("a", Source::Path(path.into()));
    config.digest = pin;
    SourceFollower::with_options(&config, &Options::default(), quota())
}

async fn within(millis: u64, follower: &mut SourceFollower) -> Option<Result<Bytes, String>> {
    let content = tokio::time::timeout(Duration::from_millis(millis), follower.next())
        .await
        .ok()?;
    Some(
        content
            .map(|content| content.wasm)
            .map_err(|error| error.message),
    )
}

#[tokio::test(start_paused = true)]
async fn a_pin_refuses_other_bytes_and_names_both_digests() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut follower = follow(file.path(), Some(digest(b"good")));
    fs::write(&file, "tampered").unwrap();
    let error = within(1000, &mut follower).await.unwrap().unwrap_err();
    assert!(
        error.contains(&digest(b"good")) && error.contains(&digest(b"tampered")),
        "{error}"
    );
    fs::write(&file, "good").unwrap();
    assert_eq!(within(1000, &mut follower).await, Some(Ok("good".into())));
}

#[tokio::test(start_paused = true)]
async fn an_error_is_told_once_and_the_same_content_follows_the_repair() {
    let dir = tempfile::tempdir().unwrap();
    let (path, away) = (dir.path().join("a.wasm"), dir.path().join("away"));
    fs::write(&path, "one").unwrap();
    let mut follower = follow(&path, None);
    assert_eq!(within(1000, &mut follower).await, Some(Ok("one".into())));
    fs::rename(&path, &away).unwrap();
    assert!(
        within(1000, &mut follower)
            .await
            .unwrap()
            .unwrap_err()
            .contains("cannot read")
    );
    assert_eq!(within(20_000, &mut follower).await, None);
    fs::rename(&away, &path).unwrap();
    assert_eq!(within(1000, &mut follower).await, Some(Ok("one".into())));
    assert_eq!(within(20_000, &mut follower).await, None);
}

#[tokio::test]
async fn a_cancelled_call_does_not_restart_the_pull() {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let registry = silent.local_addr().unwrap().to_string();
    let mut options = Options::default();
    options.oci.docker_config = None;
    options.oci.plain_http = vec![registry.clone()];
    options.oci.timeout = Duration::from_millis(500);
    let mut follower = SourceFollower::with_options(
        &format!("oci://{registry}/a").parse().unwrap(),
        &options,
        quota(),
    );
    // A pull that began anew with each call would never reach its deadline.
    for _ in 0..6000 {
        if let Some(content) = within(10, &mut follower).await {
            return assert!(content.unwrap_err().contains("--oci-timeout"));
        }
    }
    panic!("the pull never ended");
}

#[test]
fn waits_double_up_to_their_limit() {
    let waits = [1, 2, 3, 7, u32::MAX].map(|failures| {
        backoff(failures, Duration::from_secs(1), Duration::from_secs(60)).as_secs()
    });
    assert_eq!(waits, [1, 2, 4, 60, 60]);
}
