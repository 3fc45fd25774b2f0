//! What kube-proxy does for a Service: it sends each new connection to a pod that is ready.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::support::{Host, eventually, http_get};

/// By the address of the webhook server.
type Pods = Arc<Mutex<BTreeMap<SocketAddr, Pod>>>;

#[derive(Clone)]
struct Pod {
    probes: SocketAddr,
    is_ready: bool,
    removed: CancellationToken,
}

pub struct Service {
    port: u16,
    pods: Pods,
    _stop: DropGuard,
}

impl Service {
    /// On a thread of its own, so that it goes on while a test waits for a command.
    pub fn start() -> Self {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        let (pods, stop) = (Pods::default(), CancellationToken::new());
        let this = Self {
            port: socket.local_addr().unwrap().port(),
            pods: pods.clone(),
            _stop: stop.clone().drop_guard(),
        };
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap();
            runtime.block_on(
                stop.run_until_cancelled(async {
                    tokio::join!(probe(&pods), forward(socket, &pods))
                }),
            );
        });
        this
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub async fn add(&self, host: &Host) {
        let (address, probes) = (host.address("webhooks").await, host.address("probes").await);
        self.pods.lock().insert(
            address,
            Pod {
                probes,
                is_ready: false,
                removed: CancellationToken::new(),
            },
        );
    }

    /// Also ends its connections.
    pub async fn remove(&self, host: &Host) {
        let address = host.address("webhooks").await;
        self.pods.lock().remove(&address).unwrap().removed.cancel();
    }

    pub async fn wait_for(&self, host: &Host) {
        let address = host.address("webhooks").await;
        eventually("the pod to join the Service", async || {
            self.pods.lock()[&address].is_ready
        })
        .await;
    }
}

async fn probe(pods: &Pods) {
    loop {
        let known = pods.lock().clone();
        for (address, pod) in known {
            let reply = http_get(pod.probes, "/readyz").await;

            // Another test may be given the ports of a host that has ended.
            match reply {
                Err(_) => drop(pods.lock().remove(&address)),
                Ok(reply) => drop(
                    pods.lock()
                        .entry(address)
                        .and_modify(|pod| pod.is_ready = reply.status == 200),
                ),
            }
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn forward(socket: std::net::TcpListener, pods: &Pods) {
    let socket = TcpListener::from_std(socket).unwrap();
    for turn in 0_usize.. {
        let (mut client, _) = socket.accept().await.unwrap();
        let ready = Vec::from_iter(
            pods.lock()
                .clone()
                .into_iter()
                .filter(|(_, pod)| pod.is_ready),
        );
        let Some((address, pod)) = ready.get(turn % ready.len().max(1)).cloned() else {
            continue;
        };
        tokio::spawn(pod.removed.run_until_cancelled_owned(async move {
            let mut server = TcpStream::connect(address).await?;
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        }));
    }
}
