//! Pods as Deployments and kubelets leave them. All that differs in a real cluster is random here.

use fastrand::Rng;
use serde_json::{Value, json};

const WORDS: &str = "account archive audit billing cache cart catalog checkout config customer delivery email events export \
    feed fraud gateway identity image import index inventory invoice ledger login mail media metrics notify order partner \
    payment pricing profile queue rating refund report review routing search session shipping stock storage stream support \
    sync tax tenant token tracking upload user voucher wallet";

fn word(random: &mut Rng) -> &'static str {
    random
        .choice(Vec::from_iter(WORDS.split_whitespace()))
        .unwrap()
}

fn hex(random: &mut Rng, len: usize) -> String {
    (0..len).map(|_| random.digit(16)).collect()
}

fn suffix(random: &mut Rng, len: usize) -> String {
    (0..len).map(|_| random.digit(36)).collect()
}

fn uid(random: &mut Rng) -> String {
    [8, 4, 4, 4, 12].map(|len| hex(random, len)).join("-")
}

fn variable(random: &mut Rng, number: usize) -> Value {
    let name = format!("{}_{}_{number}", word(random), word(random)).to_uppercase();
    match random.u8(..4) {
        0 => {
            json!({"name": name, "valueFrom": {"secretKeyRef": {"name": format!("{}-login", word(random)), "key": word(random)}}})
        }
        1 => {
            json!({"name": name, "value": format!("https://{}.{}.svc:{}/{}", word(random), word(random), random.u16(1024..), word(random))})
        }
        2 => json!({"name": name, "value": suffix(random, 20)}),
        _ => json!({"name": name, "value": random.u16(..).to_string()}),
    }
}

/// The placeholders that [`replica`] fills in are in capitals, or are these valid values.
const TOKEN_VOLUME: &str = "kube-api-access-00000";
const NODE: &str = "node-00000000";
const POD_IP: &str = "10.0.0.1";
const HOST_IP: &str = "10.0.0.2";
const STARTED: &str = "2026-01-01T00:00:00Z";
const READY: &str = "2026-01-01T00:00:01Z";

fn container(random: &mut Rng, name: &str) -> Value {
    let (port, variables) = (random.u16(1024..), random.usize(4..16));
    let probe = |path| json!({"httpGet": {"path": path, "port": port}, "periodSeconds": 5});
    json!({
        "name": name,
        "image": format!("registry.example/{}/{name}:{}.{}.{}", word(random), random.u8(..5), random.u8(..40), random.u8(..20)),
        "args": [format!("--{}={}", word(random), word(random)), format!("--port={port}")],
        "env": Vec::from_iter((0..variables).map(|number| variable(random, number))),
        "ports": [{"containerPort": port}],
        "resources": {"requests": {"cpu": format!("{}m", random.u16(10..900)), "memory": format!("{}Mi", random.u16(32..512))}, "limits": {"memory": "1Gi"}},
        "livenessProbe": probe("/livez"),
        "readinessProbe": probe("/readyz"),
        "securityContext": {"runAsNonRoot": true, "allowPrivilegeEscalation": false},
        "volumeMounts": [
            {"name": "config", "mountPath": format!("/etc/{name}"), "readOnly": true},
            {"name": TOKEN_VOLUME, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true},
        ],
    })
}

/// One Pod of a workload, with two or three containers, and the status to give it.
pub fn workload(number: usize) -> (Value, Value) {
    let random = &mut Rng::with_seed(number as u64);
    let (app, hash) = (
        format!("{}-{}-{number}", word(random), word(random)),
        suffix(random, 10),
    );
    let names = [&*app, "proxy", "log-shipper"];
    let containers = Vec::from_iter(
        names[..random.usize(2..=3)]
            .iter()
            .map(|name| container(random, name)),
    );
    let statuses = Vec::from_iter(containers.iter().map(|container| {
        let image = container["image"].as_str().unwrap();
        json!({
            "name": container["name"],
            "image": image,
            "imageID": format!("{}@sha256:{}", image.split(':').next().unwrap(), hex(random, 64)),
            "containerID": "containerd://CONTAINER",
            "ready": true,
            "started": true,
            "restartCount": 0,
            "state": {"running": {"startedAt": READY}},
        })
    }));
    let token = json!([
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]);
    let pod = json!({
        "metadata": {
            "generateName": format!("{app}-{hash}-"),
            "labels": {"app.kubernetes.io/name": app, "app.kubernetes.io/part-of": word(random), "team": word(random), "pod-template-hash": hash},
            "annotations": {"checksum/config": hex(random, 64), "prometheus.io/scrape": "true"},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{hash}"), "uid": uid(random), "controller": true, "blockOwnerDeletion": true}],
        },
        "spec": {
            "nodeName": NODE,
            "serviceAccountName": app,
            "containers": containers,
            "volumes": [{"name": "config", "configMap": {"name": app}}, {"name": TOKEN_VOLUME, "projected": {"sources": token}}],
        },
    });
    let conditions = [
        ("PodScheduled", STARTED),
        ("Initialized", STARTED),
        ("PodReadyToStartContainers", STARTED),
        ("ContainersReady", READY),
        ("Ready", READY),
    ];
    let status = json!({
        "phase": "Running",
        "conditions": conditions.map(|(type_, time)| json!({"type": type_, "status": "True", "lastTransitionTime": time})),
        "hostIP": HOST_IP,
        "podIP": POD_IP,
        "startTime": STARTED,
        "containerStatuses": statuses,
    });
    (pod, json!({"status": status}))
}

/// The name and the JSON of another Pod of the workload whose stored Pod is `sample`, with the JSON `text`.
pub fn replica(sample: &Value, text: &str, random: &mut Rng) -> (String, String) {
    let field = |name: &str| sample["metadata"][name].as_str().unwrap();
    let (name, node) = (
        format!("{}{}", field("generateName"), suffix(random, 5)),
        random.u16(..1000),
    );
    let minute = format!(
        "2026-{:02}-{:02}T{:02}:{:02}",
        random.u8(1..=12),
        random.u8(1..=28),
        random.u8(..24),
        random.u8(..60)
    );
    let mut text = text.to_owned();
    for (placeholder, value) in [
        (field("name"), name.clone()),
        (field("uid"), uid(random)),
        (
            field("creationTimestamp"),
            format!("{minute}:{:02}Z", random.u8(..10)),
        ),
        (STARTED, format!("{minute}:{}Z", random.u8(10..30))),
        (READY, format!("{minute}:{}Z", random.u8(30..60))),
        (
            TOKEN_VOLUME,
            format!("kube-api-access-{}", suffix(random, 5)),
        ),
        (
            NODE,
            format!("node-{}", hex(&mut Rng::with_seed(node.into()), 8)),
        ),
        (
            POD_IP,
            format!(
                "100.{}.{}.{}",
                random.u8(64..128),
                random.u8(..),
                random.u8(..)
            ),
        ),
        (HOST_IP, format!("172.16.{}.{}", node / 250, node % 250)),
    ] {
        text = text.replace(placeholder, &value);
    }
    while text.contains("CONTAINER\"") {
        text = text.replacen("CONTAINER\"", &(hex(random, 64) + "\""), 1);
    }
    (name, text)
}
