//! Replacing a component's file while the host runs.

use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};

use crate::support::{
    Host, Proxy, SYNCED_BY, Scenario, another_build, args, revision,
    wat_guests::{self, WatGuest},
};

const FILE: &str = "misbehave.wasm";

async fn start() -> Option<(Scenario, Proxy, Host)> {
    let scenario = Scenario::for_misbehave().await?;
    let proxy = Proxy::start(scenario.user.kubeconfig()).await;
    let host = scenario
        .misbehave(args!["--kubeconfig", proxy.kubeconfig()])
        .await;
    Some((scenario, proxy, host))
}

#[tokio::test]
async fn however_the_file_is_replaced_the_new_code_syncs_every_key_with_no_new_list() {
    let Some((scenario, proxy, host)) = start().await else {
        return;
    };
    let keys = ["a", "b", "c"];
    for key in keys {
        scenario.tell(key, json!({"do": "ok"})).await;
        scenario
            .wait_synced_by(key, &scenario.revision("misbehave"))
            .await;
    }
    let file = scenario.path(FILE);
    let link = |target: &str, name: &str| {
        symlink(target, scenario.path("link")).unwrap();
        fs::rename(scenario.path("link"), scenario.path(name)).unwrap();
    };
    // As the kubelet updates a volume: the file links through `..data`, which links to a folder.
    let mount = |folder: &str, wasm: &[u8]| {
        fs::create_dir(scenario.path(folder)).unwrap();
        fs::write(scenario.path(folder).join(FILE), wasm).unwrap();
        link(folder, "..data");
    };
    let builds = [
        another_build("misbehave", "one"),
        another_build("misbehave", "two"),
    ];
    let ways = [
        "overwrite",
        "overwrite with the same length",
        "rename",
        "delete and create",
        "link",
        "flip a link",
    ];
    for (way, wasm) in ways.into_iter().zip(builds.iter().cycle()) {
        match way {
            "rename" => scenario.put(FILE, wasm),
            "delete and create" => {
                fs::remove_file(&file).unwrap();
                host.wait_for_trouble("misbehave", "running", &["cannot read"])
                    .await;
                fs::write(&file, wasm).unwrap();
            }
            "link" => {
                mount("first", wasm);
                link(&format!("..data/{FILE}"), FILE);
            }
            "flip a link" => mount("second", wasm),
            _ => fs::write(&file, wasm).unwrap(),
        }
        for key in keys {
            scenario.wait_synced_by(key, &revision(wasm)).await;
        }
        host.wait_for_revision("misbehave", &revision(wasm)).await;
    }
    assert_eq!(proxy.requests(|it| it.is("list", "configmaps")).len(), 1);
    assert_eq!(proxy.requests(|it| it.is("watch", "configmaps")).len(), 1);
}

#[tokio::test]
async fn a_file_that_does_not_load_leaves_the_old_code_serving_and_says_why() {
    let Some((scenario, _proxy, host)) = start().await else {
        return;
    };
    let old = scenario.revision("misbehave");
    let files = wat_guests::unloadable()
        .into_iter()
        .map(|(wasm, words)| (Some(wasm), words));
    for (number, (wasm, words)) in files
        .chain([(None, ["cannot read", "check the path"])])
        .enumerate()
    {
        match wasm {
            Some(wasm) => scenario.put(FILE, wasm),
            None => fs::remove_file(scenario.path(FILE)).unwrap(),
        }
        let status = host.wait_for_trouble("misbehave", "running", &words).await;
        assert_eq!(status["revision"], old);
        host.wait_for_log(&words).await;
        assert_eq!(host.probe("/readyz").await.status, 200);
        scenario
            .tell(&format!("key-{number}"), json!({"do": "ok"}))
            .await;
        scenario
            .wait_synced_by(&format!("key-{number}"), &old)
            .await;
    }
    let good = another_build("misbehave", "one");
    scenario.put(FILE, &good);
    scenario.wait_synced_by("key-0", &revision(&good)).await;
    assert_eq!(host.component("misbehave").await["error"], Value::Null);
}

#[tokio::test]
async fn new_code_mends_a_key_on_which_the_old_code_panics() {
    let Some((scenario, _proxy, host)) = start().await else {
        return;
    };
    let old = scenario.revision("misbehave");
    scenario
        .tell("other", json!({"do": "panic", "only": "sha256:another"}))
        .await;
    scenario.wait_synced_by("other", &old).await;
    scenario
        .tell("broken", json!({"do": "panic", "only": old}))
        .await;
    host.wait_for_log(&["told to panic", "/broken"]).await;

    let new = another_build("misbehave", "one");
    scenario.put(FILE, &new);
    scenario.wait_synced_by("broken", &revision(&new)).await;
}

#[tokio::test]
async fn a_sync_in_flight_ends_on_the_old_code_before_the_new_code_gets_its_key() {
    let Some((scenario, proxy, host)) = start().await else {
        return;
    };
    let (old, new) = (
        scenario.revision("misbehave"),
        another_build("misbehave", "one"),
    );
    // The new code does not dawdle, so it would write first if it were let.
    scenario
        .tell("busy", json!({"do": "slow", "ms": "6000", "only": old}))
        .await;
    host.wait_for_active_syncs(1).await;
    scenario.put(FILE, &new);
    scenario.wait_synced_by("busy", &revision(&new)).await;
    let writer = |body: &[u8]| {
        serde_json::from_slice::<Value>(body).unwrap()["metadata"]["annotations"][SYNCED_BY].take()
    };
    let writers: Vec<_> = proxy
        .requests(|it| it.is("patch", "configmaps"))
        .iter()
        .map(|it| writer(&it.body))
        .collect();
    assert_eq!(writers, [old, revision(&new)]);
}

#[tokio::test]
async fn a_component_that_does_not_load_at_first_fails_alone_and_starts_once_it_is_mended() {
    let dir = tempfile::tempdir().unwrap();
    let (good, bad, wasm) = (
        dir.path().join("good.wasm"),
        dir.path().join("bad.wasm"),
        WatGuest::with_key("one").build(),
    );
    fs::write(&good, &wasm).unwrap();
    fs::write(&bad, wat_guests::core_module()).unwrap();
    let host = Host::spawn(args!["--component", good, "--component", bad]);
    host.wait_for_revision("good", &revision(&wasm)).await;
    let status = host
        .wait_for_trouble("bad", "failed", &["a core module"])
        .await;
    assert_eq!(status["revision"], Value::Null);
    assert_eq!(
        (
            host.probe("/readyz/good").await.status,
            host.probe("/readyz").await.status
        ),
        (200, 500)
    );

    fs::write(&bad, &wasm).unwrap();
    host.ready().await;
    host.wait_for_successes("bad/main", 1).await;
}
