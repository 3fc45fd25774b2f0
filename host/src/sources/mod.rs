//! Fetches a component's bytes, and follows its source for changes.

mod file;
mod oci;
pub(crate) mod signature;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::{
    guest::limits::{Limit, Quota},
    task::{self, Task},
};
use parking_lot::Mutex;
use tracing::Instrument;

pub(crate) use self::file::Fingerprint;
pub use self::oci::push::{Pushed, push};
use self::{
    file::FileFollower,
    oci::{OciFollower, Trust},
    signature::{Proof, is_trusted},
};
use crate::{
    ComponentConfig, Options, Source, environment::Environment, tenants::secrets::TenantSecrets,
};

/// A component's bytes, read once.
#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) wasm: Bytes,
    pub(crate) digest: String,
    /// Its signatures, if keys are configured.
    pub(crate) proof: Option<Arc<Proof>>,
}

impl Content {
    /// Blocks.
    pub(crate) fn of(wasm: Vec<u8>) -> Self {
        Self {
            digest: davit_wasm::digest(&wasm),
            wasm: wasm.into(),
            proof: None,
        }
    }
}

/// Why a source gave nothing that may run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct SourceError {
    pub(crate) message: String,
    /// What the source holds, if that is known.
    pub(crate) digest: Option<String>,
}

impl From<String> for SourceError {
    fn from(message: String) -> Self {
        Self {
            message,
            digest: None,
        }
    }
}

/// Why pulls fail, while the content that was last given came from the cache.
pub(crate) type Outage = Arc<Mutex<Option<String>>>;

/// Follows the source of one component.
pub(crate) struct SourceFollower {
    pub(crate) outage: Outage,
    /// `None` while `busy` has it.
    idle: Option<Follower>,
    busy: Option<Task<(Follower, Result<Content, SourceError>)>>,
}

struct Follower {
    source: Source,
    pin: Pin,
    kind: Kind,
    needs_signature: bool,
    last_error: Option<SourceError>,
}

enum Kind {
    File(FileFollower),
    Oci(Box<OciFollower>),
}

impl SourceFollower {
    pub(crate) fn new(config: &ComponentConfig, environment: &Environment) -> Self {
        Self::with_trust(
            config,
            &environment.options,
            environment.quota(config),
            trust(config, environment),
        )
    }

    pub(crate) fn with_options(
        config: &ComponentConfig,
        options: &Options,
        quota: Arc<Quota>,
    ) -> Self {
        let keys = config.verify_keys(options).into();
        Self::with_trust(
            config,
            options,
            quota,
            Trust {
                keys,
                pull_secrets: None,
            },
        )
    }

    fn with_trust(
        config: &ComponentConfig,
        options: &Options,
        quota: Arc<Quota>,
        trust: Trust,
    ) -> Self {
        let (size, needs_signature) = (SizeLimit(quota), !trust.keys.is_empty());
        let (pin, outage) = (Pin(config.digest.clone()), Outage::default());
        let kind = match &config.source {
            Source::Path(path) => Kind::File(FileFollower::new(path.clone(), size)),
            Source::Oci(reference) => Kind::Oci(
                OciFollower::new(
                    reference.0.clone(),
                    pin.clone(),
                    size,
                    outage.clone(),
                    options,
                )
                .with_trust(trust)
                .into(),
            ),
        };
        Self {
            idle: Some(Follower {
                source: config.source.clone(),
                pin,
                kind,
                last_error: None,
                needs_signature,
            }),
            busy: None,
            outage,
        }
    }

    /// What the source holds: at once the first time, and then whenever it may have changed. An
    /// error is not repeated, and content follows it once the source recovers. Dropping the future
    /// loses nothing, and a pull goes on meanwhile.
    pub(crate) async fn next(&mut self) -> Result<Content, SourceError> {
        let busy = self.busy.get_or_insert_with(|| {
            let mut follower = self.idle.take().expect("the follower is idle or busy");
            let step = async move {
                let content = follower.next().await;
                (follower, content)
            };
            task::spawn(step.in_current_span())
        });
        // The task is cancelled only when the runtime shuts down.
        let (follower, content) = match busy.await {
            Ok(finished) => finished,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => std::future::pending().await,
        };
        (self.idle, self.busy) = (Some(follower), None);
        content
    }
}

impl Follower {
    async fn next(&mut self) -> Result<Content, SourceError> {
        let named = |error: SourceError| SourceError {
            message: format!("{}: {error}", self.source),
            ..error
        };
        loop {
            let content = match &mut self.kind {
                Kind::File(file) => file.next().await.map_err(SourceError::from),
                Kind::Oci(oci) => oci.next().await.map_err(named),
            };
            let content = content.and_then(|content| {
                if self.needs_signature && content.proof.is_none() {
                    let message = "a file has no signature, and keys are configured; push it with `host push`, and sign that".into();
                    return Err(named(SourceError { message, digest: Some(content.digest) }));
                }
                self.pin
                    .check(&content.digest)
                    .map(|()| content)
                    .map_err(named)
            });
            let error = content.as_ref().err();
            if error.is_none() || error != self.last_error.as_ref() {
                self.last_error = error.cloned();
                return content;
            }
        }
    }
}

/// The code with this digest, for a revision that the source may no longer hold. `kept` reads the
/// host's own copy, and `manifest` is where its signature was found. The current pins, keys and size
/// limit apply, as they do to new code.
pub(crate) async fn find(
    config: &ComponentConfig,
    environment: &Environment,
    (digest, manifest): (&str, Option<&str>),
    kept: impl Future<Output = Option<Content>>,
) -> Result<Content, String> {
    let size = SizeLimit(environment.quota(config));
    Pin(config.digest.clone())
        .check(digest)
        .map_err(|error| error.message)?;
    let reference = match &config.source {
        Source::Oci(reference) => Some(&reference.0),
        Source::Path(_) => None,
    };
    let is_pinned = reference.is_some_and(|reference| reference.digest().is_some());
    if !is_pinned {
        let trust = trust(config, environment);
        if let Some(content) = kept
            .await
            .filter(|kept| is_trusted(digest, kept.proof.as_deref(), &trust.keys))
        {
            return size.check(content.wasm.len() as u64).map(|()| content);
        }
        if let Some(reference) = reference {
            return oci::find_blob(
                reference,
                (digest, manifest),
                &trust,
                &size,
                &environment.options,
            )
            .await;
        }
    }
    match SourceFollower::new(config, environment).next().await {
        Ok(content) if content.digest == digest => Ok(content),
        _ if is_pinned => Err("the reference pins other code".into()),
        _ => Err("neither the file nor the cache folder has it".into()),
    }
}

fn trust(config: &ComponentConfig, environment: &Environment) -> Trust {
    Trust {
        keys: config.verify_keys(&environment.options).into(),
        pull_secrets: config
            .tenancy
            .as_ref()
            .map(|tenancy| TenantSecrets::new(tenancy, environment)),
    }
}

/// The only digest that is admitted, if there is one.
#[derive(Clone)]
struct Pin(Option<String>);

impl Pin {
    fn check(&self, digest: &str) -> Result<(), SourceError> {
        match &self.0 {
            Some(pin) if pin != digest => Err(SourceError {
                message: format!(
                    "its .wasm bytes have the digest {digest}, but {pin} is pinned; change `digest` if this is meant to run"
                ),
                digest: Some(digest.into()),
            }),
            _ => Ok(()),
        }
    }
}

/// The size of the largest component that is admitted.
#[derive(Clone)]
struct SizeLimit(Arc<Quota>);

impl SizeLimit {
    fn bytes(&self) -> u64 {
        self.0.limits().get(Limit::ComponentSize)
    }

    fn check(&self, bytes: u64) -> Result<(), String> {
        if bytes <= self.bytes() {
            return Ok(());
        }
        Err(format!(
            "it has {bytes} bytes: {}, or build it in release mode",
            self.0.hit(Limit::ComponentSize)
        ))
    }
}

/// Whether `text` is written as [`davit_wasm::digest`] writes it.
pub(crate) fn is_digest(text: &str) -> bool {
    let is_hex = |hex: &str| {
        hex.len() == 64
            && hex
                .bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    text.strip_prefix("sha256:").is_some_and(is_hex)
}

/// The wait after this many failures in a row.
fn backoff(failures: u32, first: Duration, longest: Duration) -> Duration {
    first
        .saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)))
        .min(longest)
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| error.to_string())
}

/// What the source holds now. A running host falls back on its last pull, but a command must see
/// what a tag points to.
pub(crate) async fn fetch_once(
    config: &ComponentConfig,
    environment: &Environment,
) -> Result<Content, String> {
    let mut uncached = environment.options.clone();
    uncached.compile.cache_dir = None;
    let mut source = SourceFollower::with_options(config, &uncached, environment.quota(config));
    source.next().await.map_err(|error| error.message)
}
