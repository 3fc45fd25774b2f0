//! Components that come and go.

use serde_json::json;

use super::Platform;
use crate::support::eventually;

const ROUNDS: usize = 10;
const PER_ROUND: usize = 20;

#[tokio::test]
async fn two_hundred_components_come_and_go_with_level_memory() {
    let Some(platform) = Platform::new(|_| ()).await else {
        return;
    };
    let host = platform.host("one", &["--sharding"]).await;
    platform.team.tell("object", json!({"do": "noop"})).await;
    let mut left = Vec::new();
    for round in 0..ROUNDS {
        let names = Vec::from_iter((0..PER_ROUND).map(|number| format!("app-{round}-{number}")));
        for name in &names {
            platform.create(name, json!({})).await;
        }
        for name in &names {
            platform.wait_for(name, "Serving", &[]).await;
        }
        for name in &names {
            platform.components().delete(name).await;
        }
        eventually("their metrics to go", async || {
            let metrics = host.metrics().await;
            metrics
                .lines()
                .find(|line| line.contains(".app-"))
                .map_or(Ok(()), |line| Err(line.to_owned()))
        })
        .await;
        let metric = async |name| host.metric(name, &[]).await.unwrap();
        left.push((
            metric("process_resident_memory_bytes").await / f64::from(1 << 20),
            metric("process_open_fds").await,
        ));
    }
    println!("MiB and open files after each round: {left:.1?}");
    // The host trims its heap only every 10 s, so a single reading may be high.
    let (early, last) = (left[2], &left[ROUNDS - 4..]);
    assert!(
        last.iter()
            .any(|last| last.0 < early.0 + 16.0 && last.1 < early.1 + 20.0),
        "{left:.1?}"
    );
}
