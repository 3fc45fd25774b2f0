//! A throwaway control plane on loopback, for trying things out and for tests.

mod processes;
mod snapshot;

use std::{
    env,
    ffi::OsString,
    fs, io,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    time::Duration,
};

use bytes::Bytes;
use davit_core::{BoxError, metrics::Metrics};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpStream, time::sleep};

use self::processes::Processes;
use crate::{Client, ClientOptions, ConnectOptions, load_config};

const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const ETCD_DATA: &str = "etcd";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const START_ATTEMPTS: u32 = 5;
const READY_POLL: Duration = Duration::from_millis(50);
const EXIT_POLL: Duration = Duration::from_millis(250);

/// Why a local cluster did not start, or has ended. Each message holds its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LocalClusterError {
    /// A program is not installed.
    #[error(
        "cannot find {0}, which a local cluster needs; run `host setup`, or set \
         KUBEBUILDER_ASSETS to a folder that holds it"
    )]
    Missing(&'static str),
    /// A program is there, but does not run.
    #[error(
        "cannot run {}: {source}; set KUBEBUILDER_ASSETS to a folder with a build for this machine",
        .path.display()
    )]
    #[non_exhaustive]
    Spawn {
        /// The program.
        path: PathBuf,
        /// The system's refusal.
        source: io::Error,
    },
    /// The folder, ports or credentials could not be made.
    #[error(
        "cannot prepare a local cluster: {0}; check that TMPDIR is writable and that loopback is up"
    )]
    Prepare(#[source] BoxError),
    /// A program has exited.
    #[error(
        "the local cluster's {program} ended ({status}); if its log shows no other cause, set \
         KUBEBUILDER_ASSETS to a folder with a working build. The log ends:\n{log}"
    )]
    #[non_exhaustive]
    Exited {
        /// Its name.
        program: &'static str,
        /// How it ended.
        status: ExitStatus,
        /// The end of its output.
        log: String,
    },
    /// A program runs, but did not become ready in time.
    #[error(
        "the local cluster's {program} was not ready within {START_TIMEOUT:?}; check that the \
         machine has CPU, memory and disk to spare. The log ends:\n{log}"
    )]
    #[non_exhaustive]
    NotReady {
        /// Its name.
        program: &'static str,
        /// The end of its output.
        log: String,
    },
}

/// etcd and kube-apiserver, with RBAC and service-account tokens but no nodes or controllers.
///
/// The programs and their data are removed when this is dropped, or when the process dies. The
/// cluster does not depend on an async runtime.
pub struct LocalCluster {
    processes: Mutex<Processes>,
    kubeconfig: PathBuf,
    url: String,
    api_server: ApiServer,
    etcd_program: PathBuf,
    etcd_peer_port: u16,
}

/// What stays the same when the API server is started again.
struct ApiServer {
    program: PathBuf,
    dir: PathBuf,
    etcd_port: u16,
    port: u16,
    flags: Vec<OsString>,
}

impl LocalCluster {
    /// Starts a cluster on free ports, and waits until it is ready and has its `default` namespace.
    /// Dropping the future stops whatever was started.
    pub async fn start() -> Result<Self, LocalClusterError> {
        Self::start_with_flags(&[]).await
    }

    /// As [`Self::start`], with further flags for the API server.
    #[doc(hidden)]
    pub async fn start_with_flags(flags: &[OsString]) -> Result<Self, LocalClusterError> {
        Self::start_with(&require(ETCD)?, &require(API_SERVER)?, flags).await
    }

    /// etcd's URL, and the folder with the `tls.crt` and `tls.key` that it accepts.
    #[doc(hidden)]
    pub fn etcd(&self) -> (String, &Path) {
        (url(self.api_server.etcd_port), &self.api_server.dir)
    }

    async fn start_with(
        etcd: &Path,
        api_server: &Path,
        flags: &[OsString],
    ) -> Result<Self, LocalClusterError> {
        despite_lost_ports(|| Self::start_once(etcd, api_server, flags)).await
    }

    async fn start_once(
        etcd: &Path,
        api_server: &Path,
        flags: &[OsString],
    ) -> Result<Self, LocalClusterError> {
        let prepare = |error: io::Error| LocalClusterError::Prepare(error.into());
        let [etcd_port, peer_port, api_port] = free_ports().map_err(prepare)?;
        let processes = Processes::new().map_err(prepare)?;
        let dir = std::path::absolute(processes.dir()).map_err(prepare)?;
        let cluster = Self {
            processes: processes.into(),
            kubeconfig: dir.join("kubeconfig"),
            url: url(api_port),
            api_server: ApiServer {
                program: api_server.into(),
                dir: dir.clone(),
                etcd_port,
                port: api_port,
                flags: flags.into(),
            },
            etcd_program: etcd.into(),
            etcd_peer_port: peer_port,
        };
        write_credentials(&dir, &cluster.url).map_err(LocalClusterError::Prepare)?;

        cluster.start_etcd().await?;
        cluster.start_api_server().await?;
        Ok(cluster)
    }

    async fn start_etcd(&self) -> Result<(), LocalClusterError> {
        let (dir, port) = (&self.api_server.dir, self.api_server.etcd_port);
        let command = etcd_command(&self.etcd_program, dir, port, self.etcd_peer_port);
        self.spawn(ETCD, command)?;
        let listens = || async {
            TcpStream::connect((Ipv4Addr::LOCALHOST, port))
                .await
                .is_ok()
        };
        self.wait_for(ETCD, listens).await
    }

    /// Kills the API server, as a crash would, starts it again, and waits until it is ready. Its
    /// address, its certificate, its tokens and all objects stay; open connections break.
    pub async fn restart_api_server(&self) -> Result<(), LocalClusterError> {
        despite_lost_ports(|| {
            self.processes.lock().kill(API_SERVER);
            self.start_api_server()
        })
        .await
    }

    async fn start_api_server(&self) -> Result<(), LocalClusterError> {
        let client = self.client().await.map_err(LocalClusterError::Prepare)?;
        let mut command = api_server_command(&self.api_server);
        command.args(&self.api_server.flags);
        self.spawn(API_SERVER, command)?;
        let answers = |path| {
            let mut request = http::Request::new(Bytes::new());
            *request.uri_mut() = http::Uri::from_static(path);
            async { client.send(request, None).await.is_ok() }
        };
        self.wait_for(API_SERVER, || answers("/readyz")).await?;
        self.wait_for(API_SERVER, || answers("/api/v1/namespaces/default"))
            .await
    }

    async fn client(&self) -> Result<Client, BoxError> {
        let options = ConnectOptions {
            kubeconfig: Some(self.kubeconfig.clone()),
            context: None,
        };
        let config = load_config(&options)
            .await?
            .ok_or("its kubeconfig is gone")?;
        let options = ClientOptions {
            timeout: Duration::from_secs(5),
            ..ClientOptions::default()
        };
        Ok(Client::new(config, options, &Metrics::default())?)
    }

    fn spawn(&self, name: &'static str, mut command: Command) -> Result<(), LocalClusterError> {
        let mut processes = self.processes.lock();
        if processes.has(name) {
            return Ok(());
        }
        let spawned = processes.spawn(name, &mut command);
        spawned.map_err(|source| LocalClusterError::Spawn {
            path: command.get_program().into(),
            source,
        })
    }

    async fn wait_for<F: Future<Output = bool>>(
        &self,
        program: &'static str,
        is_ready: impl Fn() -> F,
    ) -> Result<(), LocalClusterError> {
        let ready = async {
            while !is_ready().await {
                sleep(READY_POLL).await;
            }
        };
        tokio::select! {
            () = ready => Ok(()),
            exit = self.exited() => Err(exit),
            () = sleep(START_TIMEOUT) => {
                let log = self.processes.lock().log_tail(program);
                Err(LocalClusterError::NotReady { program, log })
            }
        }
    }

    /// The path of an administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The API server's address, `https://127.0.0.1:PORT`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Waits until one of the programs has exited, and says which and why.
    pub async fn exited(&self) -> LocalClusterError {
        loop {
            if let Some(exit) = self.processes.lock().find_exited() {
                return exit;
            }
            sleep(EXIT_POLL).await;
        }
    }

    /// Starts kube-controller-manager, unless it runs already, so that owned objects and deleted
    /// namespaces go away. It takes up to 40 s to notice a kind that is defined later.
    pub fn start_garbage_collector(&self) -> Result<(), LocalClusterError> {
        let mut command = Command::new(require(CONTROLLER_MANAGER)?);
        command.args([
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=garbagecollector,namespace",
        ]);
        command.arg("--kubeconfig").arg(&self.kubeconfig);
        self.spawn(CONTROLLER_MANAGER, command)
    }

    /// Looks for a program in `KUBEBUILDER_ASSETS`, then on `PATH`, then where `host setup`
    /// installs it: `davit/control-plane/bin` in `XDG_CACHE_HOME` or `~/.cache`.
    pub fn find_program(name: &str) -> Option<PathBuf> {
        find_in(name, |variable| env::var_os(variable))
    }
}

/// A port is free when it is chosen, but is not held until the program binds it.
async fn despite_lost_ports<T, F: Future<Output = Result<T, LocalClusterError>>>(
    start: impl Fn() -> F,
) -> Result<T, LocalClusterError> {
    for _ in 1..START_ATTEMPTS {
        match start().await {
            Err(LocalClusterError::Exited { log, .. })
                if log.contains("address already in use") => {}
            outcome => return outcome,
        }
    }
    start().await
}

fn require(name: &'static str) -> Result<PathBuf, LocalClusterError> {
    LocalCluster::find_program(name).ok_or(LocalClusterError::Missing(name))
}

fn find_in(name: &str, environment: impl Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let variable = |name| {
        environment(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let path = environment("PATH").unwrap_or_default();
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("KUBEBUILDER_ASSETS")
        .into_iter()
        .chain(env::split_paths(&path).filter(|folder| !folder.as_os_str().is_empty()))
        .chain(cache.map(|cache| cache.join("davit/control-plane/bin")))
        .map(|folder| folder.join(name))
        .find(|file| {
            file.metadata().is_ok_and(|metadata| {
                metadata.is_file() && metadata.permissions().mode() & 0o111 != 0
            })
        })
}

fn free_ports() -> io::Result<[u16; 3]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let [a, b, c] = [bind()?, bind()?, bind()?];
    Ok([
        a.local_addr()?.port(),
        b.local_addr()?.port(),
        c.local_addr()?.port(),
    ])
}

fn url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

/// One certificate serves both programs and admits the API server to etcd, which keeps the
/// machine's other users out of both.
fn write_credentials(dir: &Path, url: &str) -> Result<(), BoxError> {
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
    let token_signer = rcgen::KeyPair::generate()?;
    let token = uuid::Uuid::new_v4().simple().to_string();
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "davit-local",
        "contexts": [{
            "name": "davit-local",
            "context": {"cluster": "davit-local", "user": "admin"},
        }],
        "clusters": [{
            "name": "davit-local",
            "cluster": {"server": url, "certificate-authority": dir.join("tls.crt").to_str()},
        }],
        "users": [{"name": "admin", "user": {"token": token}}],
    });
    for (name, contents) in [
        ("tls.crt", tls.cert.pem()),
        ("tls.key", tls.signing_key.serialize_pem()),
        ("tokens.pub", token_signer.public_key_pem()),
        ("tokens.key", token_signer.serialize_pem()),
        ("users.csv", format!("{token},admin,admin,system:masters\n")),
        ("kubeconfig", format!("{kubeconfig:#}\n")),
    ] {
        fs::write(dir.join(name), contents)?;
    }
    Ok(())
}

fn etcd_command(program: &Path, dir: &Path, port: u16, peer_port: u16) -> Command {
    let mut command = Command::new(program);
    // etcd reads its flags from these too, and refuses to have both.
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"ETCD_"))
    {
        command.env_remove(name);
    }
    if cfg!(target_arch = "aarch64") {
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    let (url, peer_url) = (url(port), url(peer_port));
    command.args([
        "--listen-client-urls",
        &url,
        "--advertise-client-urls",
        &url,
    ]);
    command.args([
        "--listen-peer-urls",
        &peer_url,
        "--initial-advertise-peer-urls",
        &peer_url,
    ]);
    command.args([
        "--initial-cluster",
        &format!("default={peer_url}"),
        "--unsafe-no-fsync",
    ]);
    command.arg("--data-dir").arg(dir.join(ETCD_DATA));
    for side in ["--", "--peer-"] {
        command.arg(format!("{side}client-cert-auth"));
        for (flag, file) in [
            ("cert-file", "tls.crt"),
            ("key-file", "tls.key"),
            ("trusted-ca-file", "tls.crt"),
        ] {
            command.arg(format!("{side}{flag}")).arg(dir.join(file));
        }
    }
    command
}

fn api_server_command(
    ApiServer {
        program,
        dir,
        etcd_port,
        port,
        ..
    }: &ApiServer,
) -> Command {
    let mut command = Command::new(program);
    command
        .args([
            "--etcd-servers",
            &url(*etcd_port),
            "--secure-port",
            &port.to_string(),
        ])
        .args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            // Endpoints may not hold a loopback address.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            // No controller makes each namespace's default account, which this plugin would demand.
            "--disable-admission-plugins=ServiceAccount",
        ]);
    for (flag, file) in [
        ("--tls-cert-file", "tls.crt"),
        ("--tls-private-key-file", "tls.key"),
        ("--etcd-cafile", "tls.crt"),
        ("--etcd-certfile", "tls.crt"),
        ("--etcd-keyfile", "tls.key"),
        ("--token-auth-file", "users.csv"),
        ("--service-account-key-file", "tokens.pub"),
        ("--service-account-signing-key-file", "tokens.key"),
    ] {
        command.arg(flag).arg(dir.join(file));
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    fn install(path: PathBuf, script: &str) -> PathBuf {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Written by a child: a file that this process holds open while another test forks cannot
        // be run.
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" > "$0" && chmod +x "$0""#;
        assert!(
            Command::new("/bin/sh")
                .args(["-c", write])
                .arg(&path)
                .arg(script)
                .status()
                .unwrap()
                .success()
        );
        path
    }

    #[test]
    fn programs_are_found_in_the_assets_then_on_the_path_then_in_the_cache() {
        let root = tempfile::tempdir().unwrap();
        let find = || {
            find_in("etcd", |name| {
                (name != "XDG_CACHE_HOME").then(|| root.path().join(name).into())
            })
        };
        assert_eq!(find(), None);
        for folder in [
            "HOME/.cache/davit/control-plane/bin",
            "PATH",
            "KUBEBUILDER_ASSETS",
        ] {
            let program = install(root.path().join(folder).join("etcd"), "");
            assert_eq!(find(), Some(program));
        }
    }

    #[tokio::test]
    async fn only_a_lost_port_is_tried_again() {
        let dir = tempfile::tempdir().unwrap();
        let script = r#"echo >> "$0.runs"
            [ $(wc -l < "$0.runs") -lt 3 ] && echo address already in use || echo disk full"#;
        let etcd = install(dir.path().join("etcd"), script);
        let error = LocalCluster::start_with(&etcd, &etcd, &[])
            .await
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.contains("etcd ended") && error.ends_with("disk full"),
            "{error}"
        );
        assert_eq!(
            fs::read_to_string(dir.path().join("etcd.runs"))
                .unwrap()
                .len(),
            3
        );
    }
}
