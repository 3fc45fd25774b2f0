//! A real registry on loopback, filled by `oras`, and a relay that breaks its downloads.

use std::{
    fs::{self, File},
    net::SocketAddr,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
};

use davit_core::task::{self, Task};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{eventually, program, revision};

/// The registry is killed when this is dropped.
pub struct Registry {
    programs: [PathBuf; 2],
    dir: tempfile::TempDir,
    child: Option<Child>,
    pub address: SocketAddr,
}

impl Registry {
    /// Open to all, over plain HTTP.
    pub async fn start() -> Option<Self> {
        let (registry, oras) = (program("docker-registry")?, program("oras")?);
        let (dir, address) = (tempfile::tempdir().unwrap(), ([127, 0, 0, 1], 0).into());
        let mut this = Self {
            programs: [registry, oras],
            dir,
            child: None,
            address,
        };
        this.restart(json!({}), Value::Null).await;
        Some(this)
    }

    /// Serves the same content on a new port, with these `auth` and `http.tls` settings.
    pub async fn restart(&mut self, auth: Value, tls: Value) {
        self.stop();
        let (config, log) = (
            self.dir.path().join("registry.yaml"),
            self.dir.path().join("log"),
        );
        let settings = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": self.dir.path().join("storage")}},
            "http": {"addr": "127.0.0.1:0", "tls": tls},
            "auth": auth,
        });
        fs::write(&config, settings.to_string()).unwrap();
        let mut command = Command::new(&self.programs[0]);
        command
            .arg("serve")
            .arg(config)
            .env_clear()
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap());
        self.child = Some(command.spawn().unwrap());
        self.address = eventually("the registry to listen", async || {
            let log = fs::read_to_string(&log).unwrap();
            let address = log
                .split_once("listening on ")
                .and_then(|(_, rest)| rest.split_once([',', '"']));
            address
                .and_then(|(address, _)| address.parse().ok())
                .ok_or(log)
        })
        .await;
    }

    pub fn stop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Pushes `REPOSITORY:TAG` in the CNCF Wasm layout, and returns the manifest's digest.
    pub async fn push(&self, name: &str, wasm: &[u8]) -> String {
        self.push_as(name, wasm, "application/wasm").await
    }

    pub async fn push_as(&self, name: &str, content: &[u8], media_type: &str) -> String {
        let dir = self.dir.path();
        let config =
            json!({"architecture": "wasm", "os": "wasip2", "layerDigests": [revision(content)]});
        fs::write(dir.join("wasm.json"), config.to_string()).unwrap();
        fs::write(dir.join("guest.wasm"), content).unwrap();
        let mut oras = tokio::process::Command::new(&self.programs[1]);
        oras.current_dir(dir)
            .env_clear()
            .env("HOME", dir)
            .kill_on_drop(true);
        oras.args([
            "push",
            "--plain-http",
            &format!("{}/{name}", self.address),
            "--export-manifest",
            "manifest",
        ]);
        oras.args([
            "--config",
            "wasm.json:application/vnd.wasm.config.v0+json",
            &format!("guest.wasm:{media_type}"),
        ]);
        let output = tokio::time::timeout(super::PATIENCE, oras.output())
            .await
            .unwrap()
            .unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        revision(&fs::read(dir.join("manifest")).unwrap())
    }

    /// Runs `oras ARGUMENTS`, and returns what it printed.
    pub fn oras(&self, arguments: &str) -> String {
        let mut oras = Command::new(&self.programs[1]);
        oras.current_dir(&self.dir)
            .env_clear()
            .env("HOME", self.dir.path());
        super::Answer::of_command(oras.args(arguments.split(' '))).success()
    }

    /// Where the registry keeps a blob.
    pub fn blob(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.dir.path().join(format!(
            "storage/docker/registry/v2/blobs/sha256/{}/{hex}/data",
            &hex[..2]
        ))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.stop();
    }
}

/// What a [`Relay`] does to a connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Pass,
    /// Closes the connection in the middle of a blob.
    Cut,
    /// Falls silent in the middle of a blob.
    Stall,
    /// Never answers.
    Silent,
}

/// More than manifests and headers take, and less than any guest.
const MIDWAY: usize = 32 << 10;

/// Passes TCP on to a registry.
pub struct Relay {
    pub address: SocketAddr,
    state: Arc<Mutex<RelayState>>,
    _task: Task,
}

struct RelayState {
    flow: Flow,
    faults: usize,
}

impl Relay {
    pub async fn start(registry: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, state) = (
            listener.local_addr().unwrap(),
            Arc::new(Mutex::new(RelayState {
                flow: Flow::Pass,
                faults: 0,
            })),
        );
        let shared = state.clone();
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, registry, shared.clone()));
            }
        };
        Self {
            address,
            state,
            _task: task::spawn(accept),
        }
    }

    pub fn set(&self, flow: Flow) {
        self.state.lock().flow = flow;
    }

    /// How many connections the relay has broken.
    pub fn faults(&self) -> usize {
        self.state.lock().faults
    }
}

async fn relay(
    client: TcpStream,
    registry: SocketAddr,
    state: Arc<Mutex<RelayState>>,
) -> std::io::Result<()> {
    let (mut from_client, mut to_client) = client.into_split();
    let (mut from_registry, mut to_registry) = TcpStream::connect(registry).await?.into_split();
    let answers = async {
        let (mut buffer, mut sent) = ([0; 4096], 0);
        while let length @ 1.. = from_registry.read(&mut buffer).await? {
            let flow = state.lock().flow;
            if flow == Flow::Silent || (flow != Flow::Pass && sent > MIDWAY) {
                state.lock().faults += 1;
                return if flow == Flow::Cut {
                    Ok(())
                } else {
                    std::future::pending().await
                };
            }
            to_client.write_all(&buffer[..length]).await?;
            sent += length;
        }
        Ok(())
    };
    tokio::select! {
        ended = answers => ended,
        ended = tokio::io::copy(&mut from_client, &mut to_registry) => ended.map(drop),
    }
}
