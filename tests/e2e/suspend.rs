//! The machine sleeps. A preloaded library moves the clocks that go on during a sleep, and leaves
//! the monotonic clock alone.

use std::{path::PathBuf, process::Command};

use serde_json::json;

use crate::support::{Host, Scenario, args, eventually, rule, skip};

const CLOCKS: &str = r#"
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = syscall(SYS_clock_gettime, clock, now);
    int goes_on = clock == CLOCK_BOOTTIME || clock == CLOCK_REALTIME;
    if (goes_on && access(getenv("WOKEN_FILE"), F_OK) == 0) now->tv_sec += 3 * 3600;
    return status;
}
"#;

fn build_library(scenario: &Scenario) -> Option<PathBuf> {
    scenario.put("clocks.c", CLOCKS);
    let mut cc = Command::new("cc");
    cc.current_dir(scenario.dir.path())
        .args(["-shared", "-fPIC", "-o", "clocks.so", "clocks.c"]);
    let Ok(status) = cc.status() else {
        skip("cc is not installed");
        return None;
    };
    assert!(status.success());
    Some(scenario.path("clocks.so"))
}

#[tokio::test]
async fn after_a_sleep_the_leader_takes_its_lease_again_and_an_overdue_timer_fires() {
    let rules = [
        rule("", "secrets", "get list watch create update patch"),
        rule(
            "coordination.k8s.io",
            "leases",
            "get list watch create update",
        ),
    ];
    let Some(scenario) = Scenario::new(&rules).await else {
        return;
    };
    let Some(library) = build_library(&scenario) else {
        return;
    };
    let mut rotator = scenario.component("rotator");
    rotator["config"] = json!({"namespace": scenario.namespace, "name": "key", "period": "2h", "overlap": "2h"});
    scenario.configure(&[rotator]);
    let secrets = scenario.objects("v1", "secrets");

    // An election queues every key, so only the host without one shows that the timer fires.
    for election in [false, true] {
        let mut command = Host::command(args![
            "--config",
            scenario.path("config.yaml"),
            "--kubeconfig",
            scenario.user.kubeconfig(),
            "--namespace",
            scenario.namespace
        ]);
        let woken = format!("woken-{election}");
        command
            .args(election.then_some("--leader-elect"))
            .env("LD_PRELOAD", &library)
            .env("WOKEN_FILE", scenario.path(&woken));
        let host = Host::from_command(&mut command);
        host.ready().await;
        if election {
            host.wait_for_log(&["became leader"]).await;
            scenario.put(&woken, "");
            host.wait_for_log(&["lost the lease"]).await;
            let leads_again = async || host.logged(&["became leader", "identity"]).len() >= 2;
            eventually("a second term", leads_again).await;
        } else {
            // The second sync is for the first one's write. Only the timer can cause another.
            eventually("two syncs", async || host.successes("rotator/rotator").await >= 2).await;
            let first = secrets.get("key").await["data"]["current"].take();
            scenario.put(&woken, "");
            let rotated = secrets.until("key", |secret| secret["data"]["current"] != first);
            assert_eq!(rotated.await["data"]["previous"], first);
        }
    }
}
