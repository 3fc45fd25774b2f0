//! Lists from a remote server are gzipped.

use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use serde_json::{Value, json};

use crate::support::{
    Fault, Host, Proxy, Scenario, Seen, args, eventually, rule, wat_guests::WatGuest,
};

const OBJECTS: usize = 4;

fn is_list(request: &Seen) -> bool {
    request.is("list", "configmaps")
}

/// Its list is large enough for the API server to compress.
async fn scenario() -> Option<(Scenario, Proxy)> {
    let scenario = Scenario::new(&[rule("", "configmaps", "list watch")]).await?;
    for number in 0..OBJECTS {
        let data = json!({"text": "x".repeat(100_000)});
        scenario.tell(&format!("large-{number}"), data).await;
    }
    scenario.put(
        "watcher.wasm",
        WatGuest::watching("", "ConfigMap", "configmaps").build(),
    );
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    Some((scenario, proxy))
}

/// `cluster` makes the kubeconfig's cluster from the proxy's address.
fn start(scenario: &Scenario, proxy: &Proxy, cluster: impl Fn(Value) -> Value) -> Host {
    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(proxy.kubeconfig()).unwrap()).unwrap();
    let entry = &mut kubeconfig["clusters"][0]["cluster"];
    *entry = cluster(entry["server"].take());
    scenario.put("kubeconfig", kubeconfig.to_string());
    scenario.host(
        &[scenario.component("watcher")],
        args!["--kubeconfig", scenario.path("kubeconfig")],
    )
}

fn remote(proxy: Value) -> Value {
    json!({"server": "http://api.test", "proxy-url": proxy})
}

async fn wait_for_every_object(host: &Host) {
    eventually("the cache to be full", async || {
        host.status().await["informers"][0]["objects"] == OBJECTS
    })
    .await;
}

#[tokio::test]
async fn only_a_remote_server_is_asked_for_gzip_and_the_kubeconfig_can_forbid_it() {
    let Some((scenario, proxy)) = scenario().await else {
        return;
    };
    let local = |proxy| json!({"server": proxy});
    let forbidden = |proxy| json!({"server": "http://api.test", "proxy-url": proxy, "disable-compression": true});
    for (cluster, is_gzipped) in [
        (remote as fn(_) -> _, true),
        (local, false),
        (forbidden, false),
    ] {
        wait_for_every_object(&start(&scenario, &proxy, cluster)).await;
        let list = proxy.requests(is_list).pop().unwrap();
        let accepted = list.headers.get(ACCEPT_ENCODING);
        assert_eq!(accepted.is_some_and(|value| value == "gzip"), is_gzipped);
    }
}

#[tokio::test]
async fn a_gzipped_list_that_is_cut_short_is_asked_for_again() {
    let Some((scenario, proxy)) = scenario().await else {
        return;
    };
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder
        .write_all(br#"{"metadata":{"resourceVersion":"1"},"items":[]}"#)
        .unwrap();
    let mut gzipped = encoder.finish().unwrap();
    // All of the text is there, but not its checksum.
    gzipped.truncate(gzipped.len() - 8);
    let answer = http::Response::builder().header(CONTENT_ENCODING, "gzip");
    let cut = proxy.once(is_list, Fault::Answer(answer.body(gzipped.into()).unwrap()));
    wait_for_every_object(&start(&scenario, &proxy, remote)).await;
    assert_eq!((cut.hits(), proxy.requests(is_list).len()), (1, 2));
}
