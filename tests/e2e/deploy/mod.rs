//! The files in `examples/deploy`. No kubelet runs here, so the tests do its part: they lay out the
//! pod's volumes, and start the host with the container's arguments and the service account's
//! token.

mod chart;
mod monitoring;
mod plain;
mod story;

use std::{
    ffi::OsString,
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use base64::prelude::*;

use davit_testkit::{Testbed, apply_yaml};

use serde_json::{Value, json};

use crate::{
    controllers::{own_cluster, read},
    support::{Answer, Host, args, binary, documents, guest, program, repository, wait_for_rbac},
};

const NAMESPACE: &str = "davit-system";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn shipped_pod() -> Value {
    of_kind(
        &documents(&read("examples/deploy/base/manifests.yaml")),
        "Deployment",
    )[0]["spec"]["template"]["spec"]
        .clone()
}

fn of_kind<'a>(objects: &'a [Value], kind: &str) -> Vec<&'a Value> {
    objects
        .iter()
        .filter(|object| object["kind"] == kind)
        .collect()
}

/// Runs helm in a copy of `examples/deploy`, with `values` in a file.
fn helm(folder: &Path, kubeconfig: &Path, arguments: &str, values: &Value) -> Option<Answer> {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("values.yaml"), values.to_string()).unwrap();
    let mut command = Command::new(program("helm")?);
    command
        .env_clear()
        .env("HOME", home.path())
        .env("KUBECONFIG", kubeconfig)
        .current_dir(folder);
    command
        .args(arguments.split(' '))
        .args(["--namespace", NAMESPACE, "--values"])
        .arg(home.path().join("values.yaml"));
    Some(Answer::of_command(&mut command))
}

/// A user's copy of the folder, with the replicator put where the docs say.
struct Checkout {
    dir: tempfile::TempDir,
    kubectl: PathBuf,
    bed: Testbed,
}

impl Checkout {
    async fn new() -> Option<Self> {
        let kubectl = program("kubectl")?;
        let (bed, dir) = (own_cluster().await?, tempfile::tempdir().unwrap());
        Answer::of_command(
            Command::new("cp")
                .arg("-R")
                .arg(repository("examples/deploy"))
                .arg(dir.path()),
        )
        .success();
        fs::copy(
            guest("replicator"),
            dir.path().join("deploy/from-volume/replicator.wasm"),
        )
        .unwrap();
        // The pod's user may not be able to reach the build folder.
        fs::copy(binary("host"), dir.path().join("host")).unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        Some(Self { dir, kubectl, bed })
    }

    /// A warning, such as one of Pod Security, is a failure.
    fn kubectl(&self, arguments: &str) -> String {
        self.kubectl_as(self.bed.cluster().kubeconfig(), arguments)
            .success()
    }

    fn kubectl_as(&self, kubeconfig: &Path, arguments: &str) -> Answer {
        let mut command = Command::new(&self.kubectl);
        command
            .env_clear()
            .env("HOME", self.dir.path())
            .env("KUBECONFIG", kubeconfig);
        command
            .current_dir(&self.dir)
            .arg("--warnings-as-errors")
            .args(arguments.split(' '));
        Answer::of_command(&mut command)
    }

    async fn wait_for_rbac(&self, manifests: &str) {
        let objects = documents(manifests);
        let rbac = ["ServiceAccount", "ClusterRole", "Role"]
            .into_iter()
            .flat_map(|kind| of_kind(&objects, kind));
        let own = rbac.filter(|object| !text(&object["metadata"]["name"]).starts_with("davit-"));
        wait_for_rbac(
            self.bed.cluster().kubeconfig(),
            &Vec::from_iter(own.cloned()),
        )
        .await;
    }

    fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!(
            "get {object} --namespace {NAMESPACE} --output json"
        )))
        .unwrap()
    }

    /// Has the API server admit a pod of the stored Deployment, and returns the command that its
    /// container would run. It is never run as root.
    async fn pod(&self, name: &str) -> Command {
        let spec = self.get("deployment/davit")["spec"]["template"]["spec"].take();
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": NAMESPACE},
            "spec": spec,
        });
        apply_yaml(&self.bed.client(), &pod.to_string())
            .await
            .unwrap();

        let (root, container) = (self.dir.path().join(name), &spec["containers"][0]);
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&spec["volumes"])
                .iter()
                .find(|volume| volume["name"] == mount["name"])
                .unwrap();
            self.lay_out(volume, &root.join(&text(&mount["mountPath"])[1..]));
        }
        let kubeconfig = self
            .bed
            .kubeconfig_for(NAMESPACE, text(&spec["serviceAccountName"]))
            .await
            .unwrap();
        let mut config: Value = serde_json::from_slice(&fs::read(kubeconfig).unwrap()).unwrap();
        let authority = &mut config["clusters"][0]["cluster"]["certificate-authority"];
        fs::write(root.join("ca.crt"), fs::read(text(authority)).unwrap()).unwrap();
        *authority = json!(root.join("ca.crt"));
        let kubeconfig = root.join("kubeconfig");
        fs::write(&kubeconfig, config.to_string()).unwrap();
        let in_root = format!("={}/", root.display());
        let arguments = items(&container["args"])
            .iter()
            .map(|argument| OsString::from(text(argument).replace("=/", &in_root)));
        // In a pod, the namespace comes with the token.
        let usual = Host::command(arguments.chain(args![
            "--kubeconfig",
            kubeconfig,
            "--namespace",
            NAMESPACE
        ]));
        let mut command = Command::new(self.dir.path().join("host"));
        command
            .args(usual.get_args())
            .env_clear()
            .current_dir(&root);
        // Pods here share one address.
        command.env("DAVIT_WEBHOOK_BIND_ADDRESS", "127.0.0.1:0");
        if rustix::process::geteuid().is_root() {
            let id = |key: &str| spec["securityContext"][key].as_u64().unwrap() as u32;
            command.uid(id("runAsUser")).gid(id("runAsGroup"));
        }
        // As under a read-only root, the usual places cannot be written.
        command.envs(
            ["HOME", "TMPDIR", "XDG_CACHE_HOME"].map(|variable| (variable, "/dev/null/none")),
        );
        command.env(text(&container["env"][0]["name"]), name);
        command
    }

    fn lay_out(&self, volume: &Value, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let Some(name) = volume["configMap"]["name"].as_str() else {
            // The mode of an emptyDir, in which the host would not trust compiled code.
            return fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        };
        let stored = self.get(&format!("configmap/{name}"));
        for (file, content) in stored["data"].as_object().unwrap() {
            fs::write(folder.join(file), text(content)).unwrap();
        }
        for (file, content) in stored["binaryData"].as_object().into_iter().flatten() {
            fs::write(
                folder.join(file),
                BASE64_STANDARD.decode(text(content)).unwrap(),
            )
            .unwrap();
        }
    }
}

async fn passes_its_probes(host: &Host) {
    host.ready().await;
    for probe in ["livenessProbe", "readinessProbe"] {
        assert_eq!(
            host.probe(text(
                &shipped_pod()["containers"][0][probe]["httpGet"]["path"]
            ))
            .await
            .status,
            200
        );
    }
}
