//! Replicas that share components and keys.

mod hand_over;
mod rollouts;
mod spread;
pub mod steps;

use std::{ffi::OsString, ops::Deref};

use serde_json::{Value, json};

use self::steps::Write;
use crate::{
    rollback::own_cache,
    support::{Host, Proxy, Scenario, Seen, args, eventually},
};

/// Short enough for tests, and long enough for a busy machine.
pub const TIMINGS: [&str; 3] = [
    "--leader-election-lease-duration=8s",
    "--leader-election-renew-deadline=6s",
    "--leader-election-retry-period=500ms",
];
const ENDLESS: u64 = u64::MAX;

struct Replica {
    name: String,
    host: Host,
    proxy: Proxy,
}

impl Deref for Replica {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// A scenario whose user has what `host rbac --sharding` prints for `components`.
async fn scenario(components: impl Fn(&Scenario) -> Vec<Value>) -> Option<Scenario> {
    let scenario = Scenario::with_generated_rbac().await?;
    let components = components(&scenario);
    scenario.configure(&components);
    scenario.generate_rbac(&components, &args!["--sharding"]);
    Some(scenario)
}

fn sharded(scenario: &Scenario, guest: &str, shards: u32) -> Value {
    let mut component = scenario.component(guest);
    component["shards"] = json!(shards);
    component
}

async fn start(scenario: &Scenario, name: &str, flags: &[&str]) -> Replica {
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    start_behind(proxy, scenario, name, flags).await
}

async fn start_behind(proxy: Proxy, scenario: &Scenario, name: &str, flags: &[&str]) -> Replica {
    let own = args![
        "--config",
        scenario.path("config.yaml"),
        "--namespace",
        scenario.namespace,
        "--kubeconfig",
        proxy.kubeconfig(),
        "--identity",
        name,
        "--cache-dir",
        own_cache(scenario, name),
        "--hot-loop-threshold=1000000",
    ];
    let host = Host::from_command(
        Host::command(
            own.into_iter()
                .chain(flags.iter().chain(&TIMINGS).map(OsString::from)),
        )
        .current_dir(own_cache(scenario, name)),
    );
    host.ready().await;
    Replica {
        name: name.into(),
        host,
        proxy,
    }
}

async fn held(host: &Host, component: &str) -> u64 {
    host.component(component).await["shards"]["held"]
        .as_u64()
        .unwrap_or_default()
}

/// Waits until the replicas hold these many shards of `component`, in any order.
async fn wait_for_spread(replicas: &[&Replica], component: &str, expected: &[u64]) {
    eventually(
        &format!("{component} to be spread as {expected:?}"),
        async || {
            let mut counts = Vec::new();
            for replica in replicas {
                counts.push(held(replica, component).await);
            }
            counts.sort_unstable();
            if counts == expected {
                Ok(())
            } else {
                Err(counts)
            }
        },
    )
    .await;
}

fn is_step(seen: &Seen) -> bool {
    seen.is("patch", "configmaps") && seen.path.contains("/key-")
}

/// Checks all that `stepper` has written through the replicas' proxies, and returns how often a key moved.
fn check_steps(replicas: &[&Replica]) -> usize {
    let mut writes = Vec::new();
    for replica in replicas {
        // A write without an answer was cut short, but the API server has it all the same.
        let is_stored = |seen: &Seen| {
            seen.answer
                .get()
                .is_none_or(|(status, _)| status.is_success())
        };
        for seen in replica
            .proxy
            .requests(|seen| is_step(seen) && is_stored(seen))
        {
            let (key, patch) = (
                seen.path.rsplit('/').next().unwrap(),
                serde_json::from_slice(&seen.body).unwrap(),
            );
            writes.push((seen.at, Write::of(&replica.name, key, &patch).unwrap()));
        }
    }
    writes.sort_by_key(|(at, _)| *at);
    steps::check(&Vec::from_iter(writes.into_iter().map(|(_, write)| write))).unwrap()
}
