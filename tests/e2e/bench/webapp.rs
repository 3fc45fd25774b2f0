//! The guest `webapp`, beside the same logic in both peers.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::{
    Arena, Size,
    contender::{Contender, Running, settle},
    report::Report,
};
use crate::{
    controllers::read,
    support::{Cluster, eventually, rule},
};

const CONTENDERS: [Contender; 3] = [
    Contender::Davit,
    Contender::ControllerRuntime,
    Contender::Peer("paged"),
];

pub async fn measure(report: &mut Report, cluster: Cluster, size: Size) {
    let (arena, count) = (Arena::new(cluster, "noop").await, size.edits);
    let (scenario, admin) = (&arena.scenario, cluster.admin());
    let cpu = report.row("CPU for a `webapp` sync with nothing to do", "µs");
    let anonymous = report.row(&format!("Anonymous memory with {count} WebApps"), "MiB");
    let verbs = "list watch create patch";
    scenario
        .user
        .grant(
            None,
            &[
                rule("", "services", verbs),
                rule("apps", "deployments", verbs),
                rule("davit.example", "webapps webapps/status", verbs),
            ],
        )
        .await;
    davit_testkit::apply_yaml(&cluster.client(), &read("guests/webapp/crd.yaml"))
        .await
        .unwrap();
    let (apps, services) = (
        scenario.objects("davit.example/v1", "webapps"),
        scenario.objects("v1", "services"),
    );
    let names = || stream::iter((0..count).map(|number| format!("app-{number}")));
    let spec = json!({"image": "registry.example/web:1.2.3", "replicas": 2, "port": 8080, "env": {"MODE": "production", "REGION": "north", "WORKERS": "8"}});
    let create = async |name| {
        drop(apps.create(json!({"apiVersion": "davit.example/v1", "kind": "WebApp", "metadata": {"name": name}, "spec": spec})).await)
    };
    names().for_each_concurrent(8, create).await;
    let host = Contender::Davit.start_work(&arena, "webapp").await;
    host.reaches(count, Running::successes).await;
    wait_until_quiet(&host).await;
    drop(host);
    let path = format!(
        "/apis/apps/v1/namespaces/{}/deployments",
        scenario.namespace
    );
    let deployments = async || admin.get::<Value>(&path).await.unwrap()["items"].take();
    let settled = deployments().await;

    for (round, contender) in CONTENDERS
        .repeat(size.rounds.min(3))
        .into_iter()
        .enumerate()
    {
        let (running, who) = (
            contender.start_work(&arena, "webapp").await,
            contender.name(),
        );
        running.reaches(count, Running::successes).await;
        let (syncs, cpu_before) = (wait_until_quiet(&running).await, running.cpu_seconds());
        // A change that is none of the controller's business.
        let touch = json!({"metadata": {"annotations": {"round": round.to_string()}}});
        names()
            .for_each_concurrent(4, async |name| services.merge(&name, touch.clone()).await)
            .await;
        let synced = running
            .reaches_undisturbed(syncs + count, Running::successes)
            .await
            - syncs;
        report.add(
            &cpu,
            &who,
            (running.cpu_seconds() - cpu_before) * 1e6 / synced as f64,
        );
        report.add(&anonymous, &who, running.memory("status", "RssAnon"));
        assert!(
            deployments().await == settled,
            "{who} applies other Deployments"
        );
    }
    report.add_to_plot(&cpu);
}

/// Returns the number of syncs.
async fn wait_until_quiet(running: &Running) -> usize {
    eventually("the syncs to end", async || {
        let before = running.successes().await;
        settle().await;
        (running.successes().await == before).then_some(before)
    })
    .await
}
