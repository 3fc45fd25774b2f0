//! Keeps one credential fresh: before it expires, when its files change, and when it is refused.

use std::{future::pending, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::{
    Credential, ReloadCause,
    plugin::{self, Issued},
    source::Source,
};

/// The kubelet replaces a token at least two minutes before it expires.
const REREAD_AFTER: Duration = Duration::from_secs(60);
/// The plugin is run this long before the expiry, or after half of a shorter life.
const RENEW_AHEAD: Duration = Duration::from_secs(120);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// What callers see. Both fields are empty until the plugin's first run ends.
#[derive(Clone, Default)]
pub(super) struct State {
    pub(super) credential: Option<Arc<Credential>>,
    /// Why the last renewal failed.
    pub(super) failure: Option<String>,
}

/// A caller's request for another credential.
pub(super) struct Reload {
    pub(super) cause: ReloadCause,
    pub(super) used: Option<Arc<Credential>>,
    pub(super) asked: Instant,
    /// Dropped when the state is up to date.
    pub(super) _done: oneshot::Sender<()>,
}

pub(super) struct Renewal {
    source: Source,
    state: watch::Sender<State>,
    issued: Option<Issued>,
    /// When the plugin's last run ended.
    ran: Option<Instant>,
    /// How many runs in a row have failed, or have given a credential that had expired.
    failures: u32,
    next_run: Option<Instant>,
    next_read: Option<Instant>,
}

impl Renewal {
    pub(super) fn new(source: Source, state: watch::Sender<State>) -> Self {
        Self {
            next_run: source.plugin.is_some().then(Instant::now),
            next_read: source.has_files().then(|| Instant::now() + REREAD_AFTER),
            source,
            state,
            issued: None,
            ran: None,
            failures: 0,
        }
    }

    pub(super) async fn run(mut self, mut reloads: mpsc::Receiver<Reload>) {
        loop {
            tokio::select! {
                biased;
                () = until(self.next_run) => self.run_plugin().await,
                () = until(self.next_read) => self.read_files(),
                reload = reloads.recv() => match reload {
                    Some(reload) => self.reload(&reload).await,
                    None => return,
                },
            }
        }
    }

    async fn reload(&mut self, reload: &Reload) {
        let current = self.state.borrow().credential.clone();
        if current.as_ref().map(Arc::as_ptr) != reload.used.as_ref().map(Arc::as_ptr) {
            return;
        }
        let needs_plugin = reload.cause == ReloadCause::Rejected
            || current.is_none_or(|current| current.has_expired());
        match self.ran {
            // A plugin that fails is run again by the timer, and callers get its error at once.
            Some(ran) if needs_plugin && ran < reload.asked && self.failures == 0 => {
                sleep_until(ran + SHORTEST_PAUSE).await;
                self.run_plugin().await;
            }
            _ if self.source.has_files() && !needs_plugin => self.read_files(),
            None => self.read_files(),
            Some(_) => {}
        }
    }

    async fn run_plugin(&mut self) {
        let Some(config) = &self.source.plugin else {
            return;
        };
        let loaded = plugin::run(config).await.and_then(|issued| {
            let credential = self.source.load(Some(&issued), None)?;
            Ok((credential, issued))
        });
        let life = loaded.as_ref().ok().map(|(_, issued)| {
            let left = issued.expiry?.duration_since(Timestamp::now());
            Some(Duration::try_from(left).unwrap_or_default())
        });
        let has_failed = matches!(life, None | Some(Some(Duration::ZERO)));
        self.failures = if has_failed { self.failures + 1 } else { 0 };
        self.ran = Some(Instant::now());
        self.next_run = pause(life.flatten(), self.failures).map(davit_core::task::after);
        match loaded {
            Ok((credential, issued)) => {
                self.issued = Some(issued);
                self.publish(Ok(credential));
            }
            Err(failure) => self.publish(Err(failure)),
        }
    }

    fn read_files(&mut self) {
        self.next_read = Some(Instant::now() + REREAD_AFTER);
        let state = self.state.borrow().clone();
        // While the plugin fails, its error stays in place.
        if self.failures == 0 {
            let loaded = (self.source).load(self.issued.as_ref(), state.credential.as_deref());
            self.publish(loaded);
        }
    }

    fn publish(&self, loaded: Result<Credential, String>) {
        let mut state = self.state.borrow().clone();
        match loaded {
            Ok(credential) => {
                if !(state.credential.as_ref()).is_some_and(|old| old.is_same_as(&credential)) {
                    tracing::debug!("loaded the credentials for the API server");
                    state.credential = Some(Arc::new(credential));
                }
                state.failure = None;
            }
            Err(error) => {
                // The first failure is reported by whoever waits for the credential.
                if state.credential.is_some() && state.failure.as_ref() != Some(&error) {
                    tracing::warn!(
                        error,
                        "the credentials were not reloaded; the old ones stay in use"
                    );
                }
                state.failure = Some(error);
            }
        }
        self.state.send_replace(state);
    }
}

/// How long after a run the plugin is run again, given the time left of what it issued. A plugin
/// with a cache returns the same credential until shortly before its expiry, so the pauses shrink.
fn pause(life: Option<Duration>, failures: u32) -> Option<Duration> {
    if let Some(earlier) = failures.checked_sub(1) {
        return Some((SHORTEST_PAUSE * (1 << earlier.min(8))).min(LONGEST_PAUSE));
    }
    life.map(|life| (life - RENEW_AHEAD.min(life / 2)).max(SHORTEST_PAUSE))
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plugin_runs_before_the_expiry_and_never_in_a_tight_loop() {
        for (life, failures, expected) in [
            (None, 0, None),
            (Some(3600), 0, Some(3480)),
            (Some(80), 0, Some(40)),
            (Some(1), 0, Some(1)),
            (None, 1, Some(1)),
            (Some(0), 3, Some(4)),
            (None, 99, Some(16)),
        ] {
            let pause = pause(life.map(Duration::from_secs), failures);
            assert_eq!(pause, expected.map(Duration::from_secs));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_certificate_is_looked_at_each_minute_and_replaced_once_it_has_its_key() {
        let folder = tempfile::tempdir().unwrap();
        let put = |name: &str, pem: String| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).to_str().map(String::from)
        };
        let [old, new] =
            [(); 2].map(|()| rcgen::generate_simple_self_signed(["client".to_owned()]).unwrap());
        let mut config = kube::Config::new("https://127.0.0.1:1".parse().unwrap());
        config.root_cert = Some(vec![old.cert.der().to_vec()]);
        config.auth_info.client_certificate = put("crt", old.cert.pem());
        config.auth_info.client_key = put("key", old.signing_key.serialize_pem());
        let (sender, mut state) = watch::channel(State::default());
        let (_reloads, receiver) = mpsc::channel(1);
        let renewal = Renewal::new(Source::new(&config).unwrap(), sender);
        let _task = davit_core::task::spawn(renewal.run(receiver));
        let started = Instant::now();
        let mut next = async || {
            state.changed().await.unwrap();
            let State {
                credential,
                failure,
            } = state.borrow_and_update().clone();
            (credential.unwrap(), failure)
        };

        let (first, _) = next().await;
        assert!(Arc::ptr_eq(&first, &next().await.0));
        put("crt", new.cert.pem());
        let (kept, failure) = next().await;
        assert!(Arc::ptr_eq(&first, &kept) && failure.unwrap().contains("does not belong"));
        put("key", new.signing_key.serialize_pem());
        assert!(!Arc::ptr_eq(&first.tls, &next().await.0.tls));
        assert_eq!(started.elapsed(), 4 * REREAD_AFTER);
    }
}
