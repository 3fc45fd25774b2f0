//! The process's one credential for a cluster, which all its clients share.
//!
//! If the credential comes from files or from a plugin, a thread of its own renews it. So a slow
//! plugin holds up no runtime, a caller that gives up does not lose the plugin's answer, and
//! clients on different runtimes do not depend on each other.

mod plugin;
mod renewal;
mod source;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use http::HeaderValue;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::ClientConfig;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};

use self::{
    renewal::{Reload, Renewal, State},
    source::Source,
};

const QUEUED_RELOADS: usize = 64;
/// How long the last client waits for the thread to kill a plugin that is running.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);

/// The credentials in use, by a digest of their configuration.
static SHARED: Mutex<Vec<(Vec<u8>, Weak<Credentials>)>> = Mutex::new(Vec::new());

/// What one request proves itself with, and whom it trusts.
pub(super) struct Credential {
    pub(super) authorization: Option<HeaderValue>,
    /// The same `Arc` for as long as the certificates stay the same.
    pub(super) tls: Arc<ClientConfig>,
    expiry: Option<Timestamp>,
}

impl Credential {
    /// By the wall clock, since timers stand still while a laptop sleeps.
    fn has_expired(&self) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= Timestamp::now())
    }

    fn is_same_as(&self, other: &Self) -> bool {
        (&self.authorization, self.expiry) == (&other.authorization, other.expiry)
            && Arc::ptr_eq(&self.tls, &other.tls)
    }
}

/// Why the credentials are reloaded.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum ReloadCause {
    /// The credential has expired, or no connection could be made.
    Stale,
    /// The API server answered 401.
    Rejected,
}

pub(super) struct Credentials {
    state: watch::Receiver<State>,
    has_files: bool,
    /// `None` if nothing can change.
    thread: Option<RenewalThread>,
}

struct RenewalThread {
    reloads: mpsc::Sender<Reload>,
    /// Dropping it stops the thread.
    stop: Option<oneshot::Sender<()>>,
    /// Disconnects when the thread has stopped. Set only if there is a plugin.
    stopped: Option<Mutex<std::sync::mpsc::Receiver<()>>>,
}

impl Credentials {
    /// The credentials of `config`. The first caller reads its files and starts its plugin.
    pub(super) fn shared(config: &kube::Config) -> Result<Arc<Self>, String> {
        let key = digest(config);
        let mut shared = SHARED.lock();
        shared.retain(|(_, credentials)| credentials.strong_count() > 0);
        let known = shared.iter().find(|(known, _)| *known == key);
        if let Some(credentials) = known.and_then(|(_, credentials)| credentials.upgrade()) {
            return Ok(credentials);
        }
        let credentials = Arc::new(Self::new(config)?);
        shared.push((key, Arc::downgrade(&credentials)));
        Ok(credentials)
    }

    fn new(config: &kube::Config) -> Result<Self, String> {
        let mut source = Source::new(config)?;
        let (has_files, has_plugin) = (source.has_files(), source.plugin.is_some());
        let from_files = source.load(None, None)?;
        let (sender, state) = watch::channel(State {
            credential: (!has_plugin).then(|| Arc::new(from_files)),
            failure: None,
        });
        let thread = (has_files || has_plugin)
            .then(|| RenewalThread::start(Renewal::new(source, sender), has_plugin))
            .transpose()
            .map_err(|error| format!("cannot start the thread that renews credentials: {error}"))?;
        Ok(Self {
            state,
            has_files,
            thread,
        })
    }

    /// Waits for the plugin only if there is no credential yet, or it has expired.
    pub(super) async fn current(&self) -> Result<Arc<Credential>, String> {
        let usable = |state: &State| state.credential.clone().filter(|held| !held.has_expired());
        let state = self.state.borrow().clone();
        if let Some(credential) = usable(&state) {
            return Ok(credential);
        }
        self.reload(state.credential, ReloadCause::Stale).await;
        let state = self.state.borrow().clone();
        match (usable(&state), state.failure) {
            (Some(credential), _) => Ok(credential),
            (None, Some(failure)) => Err(failure),
            (None, None) => state.credential.ok_or("there is no credential".into()),
        }
    }

    /// Returns whether there is another credential now than `used`. The caller sets the deadline.
    pub(super) async fn renew(&self, used: &Arc<Credential>, cause: ReloadCause) -> bool {
        if cause == ReloadCause::Rejected || self.has_files {
            self.reload(Some(used.clone()), cause).await;
        }
        let state = self.state.borrow();
        (state.credential.as_ref()).is_some_and(|current| !Arc::ptr_eq(current, used))
    }

    async fn reload(&self, used: Option<Arc<Credential>>, cause: ReloadCause) {
        let Some(thread) = &self.thread else { return };
        let (done, finished) = oneshot::channel();
        let reload = Reload {
            cause,
            used,
            asked: Instant::now(),
            _done: done,
        };
        let _ = thread.reloads.send(reload).await.is_ok() && finished.await.is_err();
    }
}

impl RenewalThread {
    fn start(renewal: Renewal, has_plugin: bool) -> std::io::Result<Self> {
        let (reloads, receiver) = mpsc::channel(QUEUED_RELOADS);
        let (stop, stopping) = oneshot::channel();
        let (running, stopped) = std::sync::mpsc::channel();
        let logger = tracing::dispatcher::get_default(Clone::clone);
        let run = move || {
            let _running: std::sync::mpsc::Sender<()> = running;
            let _logger = tracing::dispatcher::set_default(&logger);
            let mut builder = tokio::runtime::Builder::new_current_thread();
            if has_plugin {
                builder.enable_io();
            }
            match builder.enable_time().build() {
                Ok(runtime) => runtime.block_on(async {
                    tokio::select! {
                        _ = stopping => {}
                        () = renewal.run(receiver) => {}
                    }
                }),
                Err(error) => tracing::error!(%error, "credentials cannot be renewed"),
            }
        };
        let thread = std::thread::Builder::new().name("credentials".into());
        thread.spawn(run)?;
        Ok(Self {
            reloads,
            stop: Some(stop),
            stopped: has_plugin.then(|| stopped.into()),
        })
    }
}

impl Drop for RenewalThread {
    fn drop(&mut self) {
        self.stop = None;
        // The process may be about to exit, and would leave the plugin behind.
        if let Some(stopped) = &self.stopped {
            let _ = stopped.lock().recv_timeout(STOP_TIMEOUT);
        }
    }
}

/// Covers all that a credential is made from.
fn digest(config: &kube::Config) -> Vec<u8> {
    let plugin = config.auth_info.exec.as_ref();
    let mut parts = json!([
        config.cluster_url.to_string(),
        config.proxy_url.as_ref().map(ToString::to_string),
        config.accept_invalid_certs,
        config.root_cert,
        config
            .root_cert_file
            .as_ref()
            .map(|path| path.to_string_lossy()),
        source::fields(&config.auth_info),
        plugin.map(|plugin| (&plugin.cluster, &plugin.drop_env)),
    ]);
    parts.sort_all_objects();
    Sha256::digest(parts.to_string()).to_vec()
}
