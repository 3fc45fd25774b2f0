//! The webhook server's threads and connections.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use davit_core::{BoxError, supervisor::RunContext, task};
use http::{HeaderValue, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::instrument::WithSubscriber;

use super::{Phase, certificates::ServingState, handler::Handler};
use crate::{BindAddress, ManagerError};

const MAX_CONNECTIONS: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server's 90 s, so that it never sends on a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BUFFER_BYTES: usize = 64 << 10;

pub(super) struct Listener {
    socket: std::net::TcpListener,
    address: SocketAddr,
}

struct Server {
    handler: Handler,
    certificate: watch::Receiver<ServingState>,
    phase: watch::Receiver<Phase>,
    closing: CancellationToken,
}

#[derive(Default)]
struct Activity {
    is_answering: AtomicBool,
    has_answered: AtomicBool,
}

/// Dropping a runtime inside another would panic.
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

impl Listener {
    pub(super) async fn bind(address: &BindAddress) -> Result<Self, ManagerError> {
        let bound = async {
            let socket = address.bind().await?;
            Ok(Self {
                address: socket.local_addr()?,
                socket: socket.into_std()?,
            })
        };
        bound.await.map_err(|source| ManagerError::Bind {
            server: "webhooks",
            flag: "--webhook-bind-address",
            address: address.clone(),
            source,
        })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves on threads of its own, so that neither syncs nor large lists can delay a request.
    pub(super) async fn serve(
        self,
        handler: Handler,
        certificate: watch::Receiver<ServingState>,
        phase: watch::Receiver<Phase>,
        cx: RunContext,
    ) -> Result<(), BoxError> {
        // One poll of a busy guest takes 10 ms, so look for I/O more often than Tokio would.
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("davit-webhook")
            .on_thread_start(davit_wasm::run_guests_on_this_thread)
            .event_interval(4)
            .global_queue_interval(4)
            .enable_all()
            .build()?;
        let (handle, _threads) = (runtime.handle().clone(), Threads(Some(runtime)));
        tracing::info!(server = "webhooks", address = %self.address, tls = true, "listening");
        let server = Arc::new(Server {
            handler,
            certificate,
            phase,
            closing: CancellationToken::new(),
        });
        task::spawn_on(&handle, server.accept(self.socket, cx)).await?
    }
}

impl Server {
    async fn accept(
        self: Arc<Self>,
        socket: std::net::TcpListener,
        cx: RunContext,
    ) -> Result<(), BoxError> {
        let socket = TcpListener::from_std(socket)?;
        let (mut connections, mut by_age) = (JoinSet::new(), Vec::new());
        let mut drained = std::pin::pin!(async {
            cx.stopping().await;
            let phase = *self.phase.borrow();
            if let Phase::Draining { until } = phase {
                sleep_until(until).await;
            }
        });
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept() => accepted,
                Some(_) = connections.join_next() => continue,
                () = &mut drained => break,
            };
            match accepted {
                Ok((stream, peer)) if make_room(&mut by_age) => {
                    let (server, activity) = (self.clone(), Arc::new(Activity::default()));
                    let shared = activity.clone();
                    let connection = async move {
                        if let Err(error) = server.answer(stream, &shared).await {
                            tracing::debug!(%peer, %error, "a connection failed");
                        }
                    };
                    by_age.push((
                        connections.spawn(connection.with_current_subscriber()),
                        activity,
                    ));
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(server = "webhooks", %error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(socket);
        self.closing.cancel();
        // Each request has a deadline, and the supervisor has one for the stop.
        while connections.join_next().await.is_some() {}
        Ok(())
    }

    async fn answer(&self, stream: TcpStream, activity: &Activity) -> Result<(), BoxError> {
        stream.set_nodelay(true)?;
        let handshake = async {
            let acceptor = self
                .certificate
                .clone()
                .wait_for(Result::is_ok)
                .await?
                .clone()?;
            Ok::<_, BoxError>(acceptor.accept(stream).await?)
        };
        let Some(stream) = self
            .closing
            .run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, handshake))
            .await
        else {
            return Ok(());
        };
        let service = service_fn(move |request| async move {
            let mut response = self
                .handler
                .answer(request, || activity.is_answering.store(true, Relaxed))
                .await;
            activity.is_answering.store(false, Relaxed);
            activity
                .has_answered
                .fetch_or(response.status().is_success(), Relaxed);
            // The API server then connects anew, and reaches another replica.
            if let Phase::Draining { .. } = *self.phase.borrow() {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(MAX_BUFFER_BYTES);
        let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream??), service));
        tokio::select! {
            result = connection.as_mut() => return Ok(result?),
            () = self.closing.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        Ok(connection.await?)
    }
}

/// At the limit, closes the oldest connection that has never had an answer, or else the oldest
/// idle one. Returns false if every connection is being answered.
fn make_room(by_age: &mut Vec<(AbortHandle, Arc<Activity>)>) -> bool {
    by_age.retain(|(task, _)| !task.is_finished());
    if by_age.len() < MAX_CONNECTIONS {
        return true;
    }
    let idle = by_age
        .iter()
        .enumerate()
        .filter(|(_, (_, activity))| !activity.is_answering.load(Relaxed));
    let least_useful = idle.min_by_key(|(_, (_, activity))| activity.has_answered.load(Relaxed));
    least_useful
        .map(|(position, _)| position)
        .map(|position| by_age.remove(position).0.abort())
        .is_some()
}
