//! Connections, TLS and credentials.
//!
//! Credentials that come from files or from a plugin can change. Then the whole connection pool is
//! made anew, so that no old connection goes on with an old certificate. Open watches run to their
//! end.

use std::{fs, path::Path, sync::Arc, time::Duration};

use davit_core::{BoxError, text::chain};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::client::{Body, ConfigExt};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::ServiceBuilder;

/// The kubelet replaces a token at least two minutes before it expires.
const REREAD_AFTER: Duration = Duration::from_secs(60);
/// A connection whose peer has vanished is probed after this long, and closed after three probes.
const KEEPALIVE: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 3;

/// One pool of connections, with one set of credentials.
pub(super) type Pool = Arc<kube::Client>;

/// Why the credentials are reloaded.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum ReloadCause {
    /// The credentials are old, or no connection could be made.
    Stale,
    /// The API server answered 401.
    Rejected,
}

pub(super) struct Transport {
    current: Arc<Mutex<Current>>,
    /// `None` if nothing can change. Whoever holds the lock is renewing.
    source: Option<Arc<tokio::sync::Mutex<Source>>>,
}

struct Current {
    pool: Pool,
    checked: Instant,
}

struct Source {
    config: kube::Config,
    /// What the files held when they were last tried.
    files: Files,
}

/// The token, the client's certificate and key, and the CA. `None` for one that cannot be read.
type Files = [Option<Vec<u8>>; 4];

impl Transport {
    pub(super) fn new(config: kube::Config) -> Result<Self, BoxError> {
        let files = read_files(&config);
        let mut transport = Self::fixed(connect(config.clone())?);
        if config.auth_info.exec.is_some() || files.iter().any(Option::is_some) {
            transport.source = Some(Arc::new(Source { config, files }.into()));
        }
        Ok(transport)
    }

    pub(super) fn fixed(client: kube::Client) -> Self {
        Self {
            current: Arc::new(Mutex::new(Current {
                pool: Arc::new(client),
                checked: Instant::now(),
            })),
            source: None,
        }
    }

    pub(super) fn pool(&self) -> Pool {
        self.current.lock().pool.clone()
    }

    /// Whether it is time to read the files again. Only one caller gets `true`.
    pub(super) fn take_due(&self) -> bool {
        let mut current = self.current.lock();
        let due = current.checked.elapsed() >= REREAD_AFTER;
        if due {
            current.checked = Instant::now();
        }
        due
    }

    /// Returns whether there are other credentials now than those of `used`. The caller sets the
    /// deadline.
    pub(super) async fn renew(&self, used: &Pool, cause: ReloadCause) -> bool {
        let Some(source) = self.source.clone() else {
            return false;
        };
        let mut source = source.lock_owned().await;
        if !Arc::ptr_eq(used, &self.pool()) {
            return true;
        }
        let (current, logger) = (
            self.current.clone(),
            tracing::dispatcher::get_default(Clone::clone),
        );
        let renewed = tokio::task::spawn_blocking(move || {
            let client = tracing::dispatcher::with_default(&logger, || source.reconnect(cause));
            client
                .map(|client| current.lock().pool = Arc::new(client))
                .is_some()
        });
        renewed.await.unwrap_or(false)
    }
}

impl Source {
    /// Blocks on files and on the plugin. What is missing or half written leaves the old
    /// credentials in use.
    fn reconnect(&mut self, cause: ReloadCause) -> Option<kube::Client> {
        let files = read_files(&self.config);
        let asks_plugin = cause == ReloadCause::Rejected && self.config.auth_info.exec.is_some();
        if std::mem::replace(&mut self.files, files) == self.files && !asks_plugin {
            return None;
        }
        connect(self.config.clone())
            .inspect(|_| tracing::debug!("reloaded the credentials for the API server"))
            .inspect_err(|error| {
                tracing::warn!(
                    error = chain(&**error),
                    "the credentials were not reloaded; the old ones stay in use"
                );
            })
            .ok()
    }
}

fn read_files(config: &kube::Config) -> Files {
    let auth = &config.auth_info;
    let [token, certificate, key] = [&auth.token_file, &auth.client_certificate, &auth.client_key]
        .map(|path| path.as_deref().map(Path::new));
    [token, certificate, key, config.root_cert_file.as_deref()].map(|path| fs::read(path?).ok())
}

/// kube would send a final newline, or an empty file, as the token.
fn read_token(path: &str) -> Result<String, String> {
    let text = fs::read_to_string(path)
        .map_err(|error| format!("cannot read the token file {path}: {error}"))?;
    match text.trim() {
        "" => Err(format!("the token file {path} is empty")),
        token if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(token.into()),
        _ => Err(format!(
            "the token file {path} holds something other than one token"
        )),
    }
}

/// kube's own stack leaves Nagle's algorithm on and logs each failed attempt as an error, so it is
/// used only where a proxy needs it.
fn connect(mut config: kube::Config) -> Result<kube::Client, BoxError> {
    // kube takes the process's provider, so there must be one.
    crate::crypto_provider();
    config.default_retry = false;
    // As in client-go, the file wins over a token beside it.
    match config
        .auth_info
        .token_file
        .take()
        .as_deref()
        .map(read_token)
    {
        Some(Ok(token)) => config.auth_info.token = Some(token.into()),
        Some(Err(problem)) if config.auth_info.token.is_none() => return Err(problem.into()),
        _ => {}
    }
    if config.proxy_url.is_some() {
        return Ok(config.try_into()?);
    }

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    tcp.set_connect_timeout(config.connect_timeout);
    let pool = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(kube::Client::new(service, config.default_namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config() -> kube::Config {
        kube::Config::new("https://127.0.0.1:1".parse().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_certificate_is_looked_at_each_minute_and_replaced_once_it_has_its_key() {
        let folder = tempfile::tempdir().unwrap();
        let put = |name: &str, pem: String| {
            fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name).to_str().map(String::from)
        };
        let [old, new] =
            [(); 2].map(|()| rcgen::generate_simple_self_signed(["client".to_owned()]).unwrap());
        let mut config = config();
        config.root_cert = Some(vec![old.cert.der().to_vec()]);
        config.auth_info.client_certificate = put("crt", old.cert.pem());
        config.auth_info.client_key = put("key", old.signing_key.serialize_pem());
        let transport = Transport::new(config).unwrap();
        assert!(!transport.take_due());
        tokio::time::advance(REREAD_AFTER).await;
        assert_eq!([transport.take_due(), transport.take_due()], [true, false]);

        let first = transport.pool();
        assert!(!transport.renew(&first, ReloadCause::Rejected).await);
        put("crt", new.cert.pem());
        assert!(!transport.renew(&first, ReloadCause::Stale).await);
        put("key", new.signing_key.serialize_pem());
        assert!(transport.renew(&first, ReloadCause::Stale).await);
        assert!(!Arc::ptr_eq(&first, &transport.pool()));
    }

    #[test]
    fn a_token_file_is_trimmed_and_one_without_a_token_is_named_but_not_quoted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_str().unwrap();
        let read = |text: &str| fs::write(path, text).map(|()| read_token(path)).unwrap();
        assert_eq!(read(" hunter2\r\n").unwrap(), "hunter2");
        for text in ["\n", "hunter2\nhunter3"] {
            let problem = read(text).unwrap_err();
            assert!(
                problem.contains(path) && !problem.contains("hunter"),
                "{problem}"
            );
        }
    }
}
