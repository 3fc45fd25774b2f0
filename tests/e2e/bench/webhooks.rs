//! The webhooks of `misbehave`, beside the same two on controller-runtime.

use std::{ffi::OsString, net::SocketAddr, process::Command, time::Instant};

use bytes::Bytes;
use futures::future::join_all;
use serde_json::{Map, Value, json};

use super::{
    Arena, Size,
    report::{Report, percentile},
};
use crate::support::{CertificateFolder, Cluster, Host, args, binary, eventually, review};

const CONNECTIONS: usize = 8;
const PEER: &str = "controller-runtime";

/// Each webhook, with what its answer must hold.
const WEBHOOKS: [(&str, &str, &str); 2] = [
    (
        "Defaulting",
        "/mutate/misbehave/stamp",
        r#""patchType":"JSONPatch""#,
    ),
    ("Validating", "/validate/misbehave/obey", "told to warn"),
];

pub async fn measure(report: &mut Report, cluster: Cluster, size: Size) {
    let (arena, folder) = (Arena::new(cluster, "noop").await, CertificateFolder::new());
    let mut data: Map<_, _> = (0..16)
        .map(|number| (format!("setting-{number:02}"), "x".repeat(80).into()))
        .collect();
    data.insert("admit".into(), "warn".into());
    let review =
        Bytes::from(review(&arena.scenario.namespace, "object", Value::Object(data)).to_string());
    let rows = WEBHOOKS.map(|(work, ..)| {
        [
            report.row(
                &format!("{work} at {CONNECTIONS} connections, against {PEER}"),
                "µs a request",
            ),
            report.row(&format!("{work}: 99th percentile, against {PEER}"), "ms"),
        ]
    });
    for who in ["Davit", PEER].repeat(size.rounds) {
        let (_process, address) = if who == PEER {
            peer(&folder)
        } else {
            davit(&arena, &folder).await
        };
        eventually("the server to listen", async || {
            folder.connect(address).await
        })
        .await;
        for ((_, path, expected), [mean, tail]) in WEBHOOKS.into_iter().zip(&rows) {
            let client = async |requests: usize| {
                let (mut connection, mut times) =
                    (folder.connect(address).await.unwrap(), Vec::new());
                for _ in 0..requests {
                    let began = Instant::now();
                    let reply = connection.post(path, review.clone()).await;
                    times.push(began.elapsed().as_secs_f64() * 1e3);
                    assert!(reply.body.contains(expected), "{who}: {reply:?}");
                }
                times
            };
            join_all([size.writes / 10; CONNECTIONS].map(client)).await;
            let began = Instant::now();
            let times = join_all([size.writes; CONNECTIONS].map(client))
                .await
                .concat();
            report.add(
                mean,
                who,
                began.elapsed().as_secs_f64() * 1e6 / times.len() as f64,
            );
            report.add(tail, who, percentile(&times, 99));
        }
    }
}

async fn davit(arena: &Arena, folder: &CertificateFolder) -> (Host, SocketAddr) {
    let mut component = arena.scenario.component("misbehave");
    component["config"] = json!({"admission": true});
    let flags: [OsString; 3] = args![
        "--webhook-bind-address=127.0.0.1:0",
        "--webhook-cert-path",
        folder.path()
    ];
    let host = arena.scenario.host(&[component], flags);
    host.ready().await;
    let address = host.address("webhooks").await;
    (host, address)
}

/// controller-runtime takes port 0 to mean its default, so a free port is found for it.
fn peer(folder: &CertificateFolder) -> (Host, SocketAddr) {
    let address = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let mut command = Command::new(binary("controller-runtime-peer"));
    command.env_clear().args(args![
        "-port",
        address.port().to_string(),
        "-cert-dir",
        folder.path()
    ]);
    (Host::from_command(&mut command), address)
}
