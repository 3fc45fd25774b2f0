//! Follows an artifact in a registry: polls a tag, and falls back on the cache at the start.

mod artifact;
mod cache;
mod credentials;
mod progress;
pub(super) mod push;
mod registry;
mod signatures;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use davit_core::{clock::Expiry, task};
use oci_spec::distribution::Reference;

pub(super) use self::artifact::wasm_layer;
use self::{
    artifact::Layer,
    cache::BlobCache,
    credentials::Credentials,
    progress::Progress,
    registry::{Registry, RegistryError},
};
use super::{
    Content, Outage, Pin, SizeLimit, SourceError, backoff, blocking,
    signature::{VerifyKey, is_trusted},
};
use crate::{OciOptions, Options, tenants::secrets::TenantSecrets};

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Unless the poll interval is longer.
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// How long a start waits for a silent registry when the cache could serve.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(5);

/// Whose signatures a component needs, and with which logins it is pulled.
#[derive(Clone, Default)]
pub(super) struct Trust {
    pub(super) keys: Vec<VerifyKey>,
    /// Set for a tenant, which never gets the host's logins.
    pub(super) pull_secrets: Option<TenantSecrets>,
}

impl Trust {
    async fn connect<'a>(
        &self,
        reference: &'a Reference,
        options: &OciOptions,
    ) -> Result<Registry<'a>, RegistryError> {
        let credentials = match &self.pull_secrets {
            Some(secrets) => Some(Credentials::of_secrets(
                &secrets.pull_secrets().await?,
                reference,
            )),
            None => None,
        };
        Registry::connect(reference, options, credentials).await
    }
}

pub(super) struct OciFollower {
    trust: Trust,
    reference: Reference,
    pin: Pin,
    size: SizeLimit,
    outage: Outage,
    options: OciOptions,
    cache_dir: Option<(PathBuf, u64)>,
    cache: Option<BlobCache>,
    state: State,
    last_manifest: Option<KnownManifest>,
    failures: u32,
    /// Whether the last attempt reached an artifact that may not run.
    was_refused: bool,
}

enum State {
    New,
    /// The last answer was the layer with this digest.
    Current {
        digest: String,
    },
    /// The last answer came from the cache, and no pull has worked since.
    Cached {
        digest: String,
    },
    /// The last answer was an error.
    Failed,
    /// The content of a manifest's digest never changes.
    Final,
}

/// Registries count each GET of a manifest as a pull. So a manifest is read once, even if its
/// artifact is refused or its download fails.
struct KnownManifest {
    version: Option<String>,
    /// The Wasm layer and the manifest itself, or why there is no such layer.
    layer: Result<(Layer, Vec<u8>), String>,
}

enum PullError {
    /// Another attempt may succeed.
    Failed(String),
    /// The tag holds something that may not run, so retrying early is of no use.
    Refused(SourceError),
    /// A refusal that is tried again early, since a signature usually follows its artifact.
    Unsigned(SourceError),
}

impl From<String> for PullError {
    fn from(message: String) -> Self {
        Self::Failed(message)
    }
}

impl From<RegistryError> for PullError {
    fn from(error: RegistryError) -> Self {
        Self::Failed(error.into())
    }
}

impl OciFollower {
    pub(super) fn new(
        reference: Reference,
        pin: Pin,
        size: SizeLimit,
        outage: Outage,
        options: &Options,
    ) -> Self {
        let cache_dir = options
            .compile
            .cache_dir
            .clone()
            .map(|dir| (dir, options.compile.cache_bytes));
        Self {
            reference,
            pin,
            size,
            outage,
            options: options.oci.clone(),
            cache_dir,
            cache: None,
            state: State::New,
            last_manifest: None,
            failures: 0,
            was_refused: false,
            trust: Trust::default(),
        }
    }

    pub(super) fn with_trust(self, trust: Trust) -> Self {
        Self { trust, ..self }
    }

    pub(super) async fn next(&mut self) -> Result<Content, SourceError> {
        match self.state {
            State::New => {
                let started = self.start().await;
                return started.inspect_err(|_| self.state = State::Failed);
            }
            State::Final => return std::future::pending().await,
            _ => {}
        }
        loop {
            let mut delay = wait(self.failures, self.options.poll_interval);
            if self.was_refused {
                delay = delay.min(wait(0, self.options.poll_interval));
            }
            Expiry::after(delay).passed().await;
            match (self.attempt(self.options.timeout).await, &self.state) {
                (Ok(None), _) => {}
                (Ok(Some(pulled)), State::Cached { digest }) if *digest == pulled.digest => {
                    tracing::info!("the registry confirms the cached revision");
                    self.accept(pulled);
                }
                (Ok(Some(pulled)), _) => return Ok(self.accept(pulled)),
                // An error would withdraw the cached revision, perhaps before it has started.
                (Err(problem), State::Cached { .. }) if self.may_use_cache() => {
                    let problem = problem.message;
                    if self.outage.lock().replace(problem.clone()).as_ref() != Some(&problem) {
                        tracing::warn!(problem, "the pull still fails; the cached revision stays");
                    }
                }
                (Err(problem), _) => {
                    *self.outage.lock() = None;
                    self.state = State::Failed;
                    return Err(problem);
                }
            }
        }
    }

    async fn start(&mut self) -> Result<Content, SourceError> {
        if let Some((dir, max_bytes)) = self.cache_dir.take() {
            let opened = blocking(move || BlobCache::open(&dir, max_bytes)).await?;
            let tenant = self
                .trust
                .pull_secrets
                .as_ref()
                .map(TenantSecrets::namespace);
            self.cache = opened
                .map(|cache| tenant.into_iter().fold(cache, BlobCache::of_tenant))
                .inspect_err(
                    |error| tracing::warn!(%error, "pulls are not cached; see --cache-dir"),
                )
                .ok();
        }
        let (reference, pin) = (self.reference.whole(), self.pin.0.clone());
        let cached = self
            .with_cache(move |cache| cache.last_pull(&reference))
            .await
            .flatten();
        let cached = cached.filter(|content| pin.is_none_or(|pin| pin == content.digest));
        let cached = cached.filter(|content| content.wasm.len() as u64 <= self.size.bytes());
        let cached = cached.filter(|content| {
            is_trusted(&content.digest, content.proof.as_deref(), &self.trust.keys)
        });
        if let Some(content) = cached.clone().filter(|_| self.reference.digest().is_some()) {
            self.state = State::Final;
            return Ok(content);
        }
        let patience = cached.as_ref().map_or(self.options.timeout, |_| {
            PATIENCE_WITH_CACHE.min(self.options.timeout)
        });
        match (self.attempt(patience).await, cached) {
            (Ok(pulled), _) => {
                Ok(self.accept(pulled.ok_or_else(|| "the registry gave no manifest".to_owned())?))
            }
            (
                Err(SourceError {
                    message: problem, ..
                }),
                Some(content),
            ) if self.may_use_cache() => {
                tracing::warn!(
                    problem,
                    revision = content.digest,
                    "the pull failed; starting the cached revision"
                );
                self.state = State::Cached {
                    digest: content.digest.clone(),
                };
                *self.outage.lock() = Some(problem);
                Ok(content)
            }
            (Err(problem), _) => Err(problem),
        }
    }

    /// With keys, and for a tenant, a refusal must show as one. The rollout record then names what serves.
    fn may_use_cache(&self) -> bool {
        !self.was_refused || (self.trust.keys.is_empty() && self.trust.pull_secrets.is_none())
    }

    fn accept(&mut self, content: Content) -> Content {
        *self.outage.lock() = None;
        self.state = if self.reference.digest().is_some() {
            State::Final
        } else {
            State::Current {
                digest: content.digest.clone(),
            }
        };
        content
    }

    /// `None` if the tag still holds the layer that was last given.
    async fn attempt(&mut self, patience: Duration) -> Result<Option<Content>, SourceError> {
        let result = within_timeout(self.options.timeout, self.pull(patience)).await;
        self.failures = match result {
            Err(PullError::Failed(_) | PullError::Unsigned(_)) => self.failures.saturating_add(1),
            _ => 0,
        };
        self.was_refused = matches!(result, Err(PullError::Refused(_) | PullError::Unsigned(_)));
        result.map_err(|error| match error {
            PullError::Failed(message) => message.into(),
            PullError::Refused(refusal) | PullError::Unsigned(refusal) => refusal,
        })
    }

    /// `patience` bounds the part before the download.
    async fn pull(&mut self, patience: Duration) -> Result<Option<Content>, PullError> {
        let (reference, timeout) = (self.reference.clone(), self.options.timeout);
        let look_up = async {
            let mut registry = self.trust.connect(&reference, &self.options).await?;
            let layer = self.look_up(&mut registry).await?;
            Ok::<_, PullError>((layer, registry))
        };
        let silent = |_| match patience < timeout {
            true => format!("the registry did not answer within {patience:?}"),
            false => overdue(timeout),
        };
        let ((layer, manifest), mut registry) =
            tokio::time::timeout_at(task::after(patience), look_up)
                .await
                .map_err(silent)??;
        if matches!(&self.state, State::Current { digest } if *digest == layer.digest) {
            return Ok(None);
        }
        self.pin.check(&layer.digest).map_err(PullError::Refused)?;
        self.size.check(layer.size).map_err(refused)?;

        let mut proof = None;
        if !self.trust.keys.is_empty() {
            let unsigned = |message| {
                PullError::Unsigned(SourceError {
                    message,
                    digest: Some(layer.digest.clone()),
                })
            };
            proof = Some(Arc::new(
                signatures::prove(&mut registry, &manifest, &self.trust.keys)
                    .await?
                    .map_err(unsigned)?,
            ));
        }

        let digest = layer.digest.clone();
        let content = match self
            .with_cache(move |cache| cache.load(&digest))
            .await
            .flatten()
        {
            Some(content) => content,
            None => self.download(&mut registry, &layer).await?,
        };
        let content = Content { proof, ..content };
        let (reference, stored) = (self.reference.whole(), content.clone());
        if let Some(Err(error)) = self
            .with_cache(move |cache| cache.store(&reference, &stored))
            .await
        {
            tracing::warn!(%error, "the pull was not cached; see --cache-dir");
        }
        Ok(Some(content))
    }

    /// The layer that the reference names now, and its manifest.
    async fn look_up(
        &mut self,
        registry: &mut Registry<'_>,
    ) -> Result<(Layer, Vec<u8>), PullError> {
        let name = self.reference.digest().or(self.reference.tag());
        let name = name.unwrap_or("latest");
        // The first attempt needs the manifest in any case.
        let version = match self.state {
            State::New => None,
            _ => registry.manifest_version(name).await?,
        };
        if let Some(known) = &self.last_manifest
            && version.is_some()
            && version == known.version
        {
            return known.layer.clone().map_err(refused);
        }
        let manifest = registry.manifest(name).await?;
        let layer = manifest
            .json
            .and_then(|json| Ok((wasm_layer(&json)?, json)));
        self.last_manifest = Some(KnownManifest {
            version: manifest.version.or(version),
            layer: layer.clone(),
        });
        layer.map_err(refused)
    }

    async fn download(
        &self,
        registry: &mut Registry<'_>,
        layer: &Layer,
    ) -> Result<Content, PullError> {
        let (reference, size) = (&self.reference, layer.size);
        tracing::info!(%reference, revision = layer.digest, bytes = size, "pulling");
        let mut progress = (self.options.show_progress)
            .then(|| Progress::new(std::io::stderr(), reference.repository(), size));
        let show = |bytes| progress.iter_mut().for_each(|line| line.show(bytes));
        let content = registry.blob(&layer.digest, size, show).await?;
        content.ok_or_else(|| {
            format!("its layer has more than the {size} bytes in its manifest; push it again")
                .into()
        })
    }

    async fn with_cache<T: Send + 'static>(
        &self,
        work: impl FnOnce(BlobCache) -> T + Send + 'static,
    ) -> Option<T> {
        let cache = self.cache.clone()?;
        blocking(move || work(cache)).await.ok()
    }
}

/// A layer by its digest, from the repository of `reference`. With keys, `manifest` must be the
/// digest of a signed manifest that names the layer.
pub(super) async fn find_blob(
    reference: &Reference,
    (digest, manifest): (&str, Option<&str>),
    trust: &Trust,
    size: &SizeLimit,
    options: &Options,
) -> Result<Content, String> {
    let pull = async {
        let mut registry = trust.connect(reference, &options.oci).await?;
        let mut proof = None;
        if !trust.keys.is_empty() {
            let manifest = registry
                .manifest(manifest.ok_or("no signature of it is known".to_owned())?)
                .await?
                .json?;
            let found = signatures::prove(&mut registry, &manifest, &trust.keys).await??;
            found
                .signer(digest, &trust.keys)
                .ok_or("its signed manifest names other code".to_owned())?;
            proof = Some(Arc::new(found));
        }
        tracing::info!(%reference, revision = digest, "pulling");
        let max_bytes = size.bytes();
        let content = registry.blob(digest, max_bytes, drop).await?;
        content
            .map(|content| Content { proof, ..content })
            .ok_or_else(|| {
                format!("it has more than the {max_bytes} bytes of the componentSize limit")
            })
    };
    within_timeout(options.oci.timeout, pull).await
}

async fn within_timeout<T, E: From<String>>(
    timeout: Duration,
    pull: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let result = tokio::time::timeout_at(task::after(timeout), pull).await;
    result.unwrap_or_else(|_| Err(overdue(timeout).into()))
}

fn refused(message: String) -> PullError {
    PullError::Refused(message.into())
}

fn overdue(timeout: Duration) -> String {
    format!(
        "the transfer did not end within {timeout:?}; check the network, or raise --oci-timeout"
    )
}

/// Within a fifth of the nominal time, so that hosts that started together drift apart.
fn wait(failures: u32, poll_interval: Duration) -> Duration {
    let nominal = match failures {
        0 => poll_interval,
        _ => backoff(
            failures,
            FIRST_RETRY.min(poll_interval),
            LONGEST_RETRY.max(poll_interval),
        ),
    };
    (nominal / 1000).saturating_mul(fastrand::u32(800..=1200))
}
