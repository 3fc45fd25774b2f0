//! A steady stream of requests that pass through both webhooks of `misbehave`.

use std::{collections::BTreeSet, sync::Arc, thread::JoinHandle, time::Duration};

use http::Method;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Rig, order, send, stamp_of};
use crate::support::{Reply, eventually};

const CLIENTS: usize = 4;

#[derive(Default)]
struct Tally {
    admitted: usize,
    revisions: BTreeSet<String>,
    failed: Vec<Reply>,
}

pub struct Traffic {
    tally: Arc<Mutex<Tally>>,
    thread: JoinHandle<()>,
    stop: DropGuard,
}

impl Traffic {
    pub async fn start(rig: &Rig) -> Self {
        let (tally, stop) = (Arc::<Mutex<Tally>>::default(), CancellationToken::new());
        let (cluster, path) = (rig.scenario.cluster, rig.config_maps() + "?dryRun=All");
        let (shared, stopped) = (tally.clone(), stop.clone());
        let thread = std::thread::spawn(move || {
            let client = async |_| {
                // Slow enough that a swap or a stop finds requests in flight.
                let (client, object) = (
                    cluster.client(),
                    order("steady", json!({"admit": "slow", "ms": "30"})),
                );
                while !stopped.is_cancelled() {
                    let reply = send(&client, Method::POST, &path, &object).await;
                    shared.lock().add(reply);
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap();
            runtime.block_on(futures::future::join_all((0..CLIENTS).map(client)));
        });
        let this = Self {
            tally,
            thread,
            stop: stop.drop_guard(),
        };
        this.wait_for_more().await;
        this
    }

    async fn wait_for_more(&self) {
        let wanted = self.tally.lock().admitted + 5 * CLIENTS;
        eventually("more requests", async || {
            let tally = self.tally.lock();
            assert!(
                tally.failed.is_empty(),
                "{} failed, beginning with {:?}",
                tally.failed.len(),
                tally.failed[0]
            );
            tally.admitted >= wanted
        })
        .await;
    }

    /// Fails if any request has. Returns the revisions that have answered.
    pub async fn finish(self) -> BTreeSet<String> {
        self.wait_for_more().await;
        drop(self.stop);
        self.thread.join().unwrap();
        let tally = std::mem::take(&mut *self.tally.lock());
        assert!(tally.failed.is_empty(), "{:?}", tally.failed);
        println!("{} requests, of which none failed", tally.admitted);
        tally.revisions
    }
}

impl Tally {
    fn add(&mut self, reply: Reply) {
        match stamp_of(&reply) {
            Some(revision) => {
                self.admitted += 1;
                self.revisions.insert(revision);
            }
            None => self.failed.push(reply),
        }
    }
}
