//! The memory cost of listing a large kind again and again.
#![cfg(target_os = "linux")]

use serde_json::json;

use crate::support::{Fault, Host, Proxy, Scenario, args, eventually, rule, wat_guests::WatGuest};

const OBJECTS: usize = 10_000;
const MIB: f64 = (1 << 20) as f64;

/// ConfigMaps of 2.3 KB, all at `version`. The proxy answers with them, because storing them
/// would take the API server minutes.
fn list(namespace: &str, version: usize) -> String {
    let metadata = json!({
        "namespace": namespace,
        "name": "c-@",
        "uid": "u-@",
        "resourceVersion": version.to_string(),
    });
    let item = json!({"metadata": metadata, "data": {"text": "x".repeat(2200)}}).to_string();
    let items: Vec<_> = (0..OBJECTS)
        .map(|number| item.replace('@', &number.to_string()))
        .collect();
    format!(
        r#"{{"kind":"ConfigMapList","metadata":{{"resourceVersion":"{version}"}},"items":[{}]}}"#,
        items.join(",")
    )
}

fn mib(host: &Host, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", host.pid())).unwrap();
    let kib = status
        .split_once(field)
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap();
    kib.parse::<f64>().unwrap() / 1024.0
}

#[tokio::test]
async fn five_relists_of_ten_thousand_changed_objects_peak_no_higher_than_the_first() {
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch")]).await else {
        return;
    };
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let _expired = proxy.on(
        |request| request.is("watch", "configmaps"),
        Fault::status(410, "Expired"),
    );
    let lists = [1, 2, 3, 4, 5, 6].map(|version| list(&scenario.namespace, version));
    let list_mib = lists[0].len() as f64 / MIB;
    let _answers = lists.map(|list| {
        proxy.once(
            |request| request.is("list", "configmaps"),
            Fault::Answer(http::Response::new(list.into())),
        )
    });
    scenario.put(
        "idle.wasm",
        WatGuest::watching("", "ConfigMap", "configmaps").build(),
    );
    let host = scenario.host(
        &[scenario.component("idle")],
        args!["--kubeconfig", proxy.kubeconfig()],
    );

    let mut peaks = Vec::new();
    for count in 1..=6 {
        let listed =
            async || host.metric("davit_informer_lists_total", &[]).await >= Some(count.into());
        eventually(&format!("list {count}"), listed).await;
        peaks.push(mib(&host, "VmHWM:"));
    }
    println!(
        "peak resident MiB after a list of {list_mib:.1} MiB, and after each relist: {peaks:.1?}"
    );
    assert_eq!(
        host.metric("davit_informer_objects", &[]).await,
        Some(OBJECTS as f64)
    );
    assert!(peaks[5] < peaks[1] + list_mib / 2.0, "{peaks:?}");
    assert!(peaks[5] < peaks[0] + 2.0 * list_mib, "{peaks:?}");
    #[cfg(target_env = "gnu")]
    eventually("the old objects' memory to be given back", async || {
        mib(&host, "RssAnon:") < 2.0 * list_mib
    })
    .await;
}
