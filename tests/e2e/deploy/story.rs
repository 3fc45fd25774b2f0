//! The platform installs the chart, and a team ships a controller with only its namespace's rights.

use std::fs;

use serde_json::{Value, json};

use super::{Checkout, NAMESPACE, helm, passes_its_probes};
use crate::{
    support::{
        Answer, Format, Host, Registry, Signer, another_build, args, eventually, program, revision,
    },
    tenants::argo_cd_health,
};

#[tokio::test]
async fn a_tenant_pushes_signs_and_applies_and_a_wrong_revision_is_held() {
    let (Some(checkout), Some(registry), Some(signer), Some(_)) = (
        Checkout::new().await,
        Registry::start().await,
        Signer::new(),
        program("lua5.1"),
    ) else {
        return;
    };
    let (address, dir) = (registry.address, checkout.dir.path());
    checkout.kubectl("apply -f deploy/base/namespace.yaml");
    checkout.kubectl("create namespace team");
    let values = json!({
        "verifyKeys": [fs::read_to_string(signer.public_key()).unwrap()],
        "extraArgs": [format!("--oci-plain-http={address}"), "--oci-poll-interval=300ms", "--probation=1s"],
        "tenants": [{
            "namespaces": ["team"],
            "sources": [format!("oci://{address}/team/*")],
            "grants": [{"resource": "configmaps", "verbs": ["list", "watch", "patch", "delete"]}],
        }],
    });
    let run_helm = |arguments| {
        helm(
            &dir.join("deploy"),
            checkout.bed.cluster().kubeconfig(),
            arguments,
            &values,
        )
    };
    let Some(installed) = run_helm("install davit chart") else {
        return;
    };
    assert!(!installed.stderr.contains("PodSecurity"), "{installed:?}");
    let notes = installed.success();
    checkout
        .wait_for_rbac(&run_helm("template davit chart").unwrap().success())
        .await;
    let pods = [
        Host::from_command(&mut checkout.pod("first").await),
        Host::from_command(&mut checkout.pod("second").await),
    ];
    for pod in &pods {
        passes_its_probes(pod).await;
    }
    let bind = notes
        .lines()
        .find_map(|line| line.trim().strip_prefix("kubectl "))
        .unwrap();
    checkout.kubectl(&bind.replace("--group TEAM", "--serviceaccount team:developer"));
    checkout.kubectl("create serviceaccount developer --namespace team");
    checkout
        .kubectl("create role data --namespace team --resource configmaps --verb get,create,patch");
    checkout.kubectl(
        "create rolebinding data --namespace team --role data --serviceaccount team:developer",
    );

    let developer = checkout
        .bed
        .kubeconfig_for("team", "developer")
        .await
        .unwrap();
    let try_kubectl =
        |arguments: &str| checkout.kubectl_as(&developer, &format!("--namespace team {arguments}"));
    let kubectl = |arguments: &str| try_kubectl(arguments).success();
    eventually("the developer's rights", async || {
        try_kubectl("auth can-i create configmaps").code == Some(0)
    })
    .await;
    assert_eq!(
        try_kubectl(&format!("get configmaps --namespace {NAMESPACE}")).code,
        Some(1)
    );
    let source = format!("oci://{address}/team/stamper:main");
    let ship = |tag: &str| {
        let wasm = another_build("misbehave", tag);
        fs::write(dir.join("stamper.wasm"), &wasm).unwrap();
        let digest = Answer::of(
            "push",
            args![
                dir.join("stamper.wasm"),
                source,
                "--oci-plain-http",
                address.to_string()
            ],
        )
        .success();
        signer.sign(
            &format!("{address}/team/stamper@{}", digest.trim()),
            Format::Bundle,
        );
        revision(&wasm)
    };
    let wait = |condition: &str| {
        kubectl(&format!(
            "wait component/stamper --timeout=3m --for={condition}"
        ))
    };
    let health = || {
        argo_cd_health(
            &serde_json::from_str::<Value>(&kubectl("get component stamper --output json"))
                .unwrap(),
        )
    };
    let stamped_by = async |revision: &str| {
        eventually("the stamp", async || {
            kubectl("get configmap data --output yaml").contains(&format!("synced-by: {revision}"))
        })
        .await;
    };

    let wrong = revision(&another_build("misbehave", "wrong"));
    let first = ship("first");
    let component = json!({"apiVersion": "davit.example/v1alpha1", "kind": "Component", "metadata": {"name": "stamper"}, "spec": {"source": source, "shards": 2}});
    let data = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "data", "labels": {"davit.example/misbehave": "true"}},
        "data": {"do": "delete", "only": wrong},
    });
    fs::write(dir.join("team.yaml"), format!("{component}\n{data}")).unwrap();
    kubectl("apply -f team.yaml");
    wait("condition=Ready");
    stamped_by(&first).await;
    let table = kubectl("get components");
    let words: Vec<_> = table.split_whitespace().collect();
    assert_eq!(
        words[..12].join(" "),
        format!("NAME READY STATE REVISION FAILING KEYS AGE stamper True Running {first} 0")
    );
    assert_eq!(health(), "Healthy");

    ship("wrong");
    wait("jsonpath={.status.state}=Held");
    let described = eventually("the event", async || {
        Some(kubectl("describe component stamper")).filter(|text| text.contains("Warning  Held"))
    })
    .await;
    for part in [&wrong, "Signer:", "Requested:", "Granted:", "team/data"] {
        assert!(described.contains(part), "{part}: {described}");
    }
    assert_eq!(health(), "Degraded");
    stamped_by(&first).await;

    let good = ship("good");
    wait("condition=Ready");
    stamped_by(&good).await;

    kubectl("delete component stamper");
    for pod in &pods {
        pod.wait_for_log(&["team.stamper", "removed"]).await;
        assert!(!pod.log().contains("forbidden") && !pod.log().contains("not cached"));
        passes_its_probes(pod).await;
    }
    run_helm("upgrade davit chart --set replicas=3")
        .unwrap()
        .success();
}
