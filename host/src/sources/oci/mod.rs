//! Follows an artifact in a registry: polls a tag, and falls back on the cache at the start.

mod cache;
mod credentials;
mod progress;
mod registry;

use std::{path::PathBuf, time::Duration};

use davit_core::task;
use oci_client::Reference;

use self::{cache::BlobCache, registry::Registry};
use super::{Content, Outage, Pin, SizeLimit, SourceError, backoff, blocking};
use crate::{OciOptions, Options};

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Unless the poll interval is longer.
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// How long a start waits for a silent registry when the cache could serve.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(5);

pub(super) struct OciFollower {
    reference: Reference,
    pin: Pin,
    size: SizeLimit,
    outage: Outage,
    options: OciOptions,
    cache_dir: Option<(PathBuf, u64)>,
    cache: Option<BlobCache>,
    state: State,
    failures: u32,
}

enum State {
    New,
    /// The last answer was the content of this manifest.
    Current {
        manifest: String,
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

struct Pulled {
    manifest: String,
    content: Content,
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
            failures: 0,
        }
    }

    pub(super) async fn next(&mut self) -> Result<Content, SourceError> {
        match self.state {
            State::New => return self.start().await,
            State::Final => return std::future::pending().await,
            _ => {}
        }
        loop {
            tokio::time::sleep_until(task::after(wait(self.failures, self.options.poll_interval)))
                .await;
            match (self.attempt(self.options.timeout).await, &self.state) {
                (Ok(None), _) => {}
                (Ok(Some(pulled)), State::Cached { digest })
                    if *digest == pulled.content.digest =>
                {
                    tracing::info!("the registry confirms the cached revision");
                    self.accept(pulled);
                }
                (Ok(Some(pulled)), _) => return Ok(self.accept(pulled)),
                // An error would withdraw the cached revision, perhaps before it has started.
                (Err(problem), State::Cached { .. }) => {
                    let problem = problem.message;
                    if self.outage.lock().replace(problem.clone()).as_ref() != Some(&problem) {
                        tracing::warn!(problem, "the pull still fails; the cached revision stays");
                    }
                }
                (Err(problem), _) => {
                    self.state = State::Failed;
                    return Err(problem);
                }
            }
        }
    }

    async fn start(&mut self) -> Result<Content, SourceError> {
        self.state = State::Failed;
        if let Some((dir, max_bytes)) = self.cache_dir.take() {
            let opened = blocking(move || BlobCache::open(&dir, max_bytes)).await?;
            self.cache = opened
                .inspect_err(
                    |error| tracing::warn!(%error, "pulls are not cached; see --cache-dir"),
                )
                .ok();
        }
        let (reference, pin) = (self.reference.whole(), self.pin.0.clone());
        let cached = self
            .with_cache(move |cache| cache.load(&cache.recall(&reference)?))
            .await
            .flatten();
        let cached = cached.filter(|content| pin.is_none_or(|pin| pin == content.digest));
        let cached = cached.filter(|content| content.wasm.len() as u64 <= self.size.bytes());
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
            ) => {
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
            (Err(problem), None) => Err(problem),
        }
    }

    fn accept(&mut self, Pulled { manifest, content }: Pulled) -> Content {
        *self.outage.lock() = None;
        self.state = if self.reference.digest().is_some() {
            State::Final
        } else {
            State::Current { manifest }
        };
        content
    }

    /// `None` if the tag has not moved.
    async fn attempt(&mut self, patience: Duration) -> Result<Option<Pulled>, SourceError> {
        let result = within_timeout(&self.options, self.pull(patience)).await;
        self.failures = if result.is_ok() {
            0
        } else {
            self.failures.saturating_add(1)
        };
        result
    }

    /// `patience` bounds the part before the download.
    async fn pull(&self, patience: Duration) -> Result<Option<Pulled>, SourceError> {
        let look_up = async {
            let registry = Registry::connect(&self.reference, &self.options).await?;
            if let State::Current { manifest } = &self.state
                && *manifest == registry.manifest_digest().await?
            {
                return Ok::<_, String>(None);
            }
            Ok(Some((registry.artifact().await?, registry)))
        };
        let silent = |_| match patience < self.options.timeout {
            true => format!("the registry did not answer within {patience:?}"),
            false => overdue(self.options.timeout),
        };
        let looked_up = tokio::time::timeout_at(task::after(patience), look_up)
            .await
            .map_err(silent)??;
        let Some((artifact, registry)) = looked_up else {
            return Ok(None);
        };
        self.pin.check(&artifact.digest)?;
        self.size.check(artifact.size)?;

        let digest = artifact.digest.clone();
        let content = match self
            .with_cache(move |cache| cache.load(&digest))
            .await
            .flatten()
        {
            Some(content) => content,
            None => registry.download(&artifact).await?,
        };
        let (reference, stored) = (self.reference.whole(), content.clone());
        if let Some(Err(error)) = self
            .with_cache(move |cache| cache.store(&reference, &stored))
            .await
        {
            tracing::warn!(%error, "the pull was not cached; see --cache-dir");
        }
        Ok(Some(Pulled {
            manifest: artifact.manifest,
            content,
        }))
    }

    async fn with_cache<T: Send + 'static>(
        &self,
        work: impl FnOnce(BlobCache) -> T + Send + 'static,
    ) -> Option<T> {
        let cache = self.cache.clone()?;
        blocking(move || work(cache)).await.ok()
    }
}

/// A layer by its digest, from the repository of `reference`.
pub(super) async fn find_blob(
    reference: &Reference,
    digest: &str,
    size: &SizeLimit,
    options: &Options,
) -> Result<Content, String> {
    let pull = async {
        let registry = Registry::connect(reference, &options.oci).await?;
        registry.download_blob(digest, size.bytes()).await
    };
    within_timeout(&options.oci, pull).await
}

async fn within_timeout<T, E: From<String>>(
    options: &OciOptions,
    pull: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    // The registry client panics on some malformed answers.
    let pull = task::catch_panic(pull);
    match tokio::time::timeout_at(task::after(options.timeout), pull).await {
        Ok(Ok(result)) => result,
        Ok(Err(panic)) => Err(format!("the registry's answer cannot be used: {panic}").into()),
        Err(_) => Err(overdue(options.timeout).into()),
    }
}

fn overdue(timeout: Duration) -> String {
    format!("the pull did not end within {timeout:?}; check the network, or raise --oci-timeout")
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn polls_and_retries_are_spread_around_their_time() {
        for (failures, seconds) in [(0, 30), (1, 1), (3, 4), (50, 60)] {
            let waits: BTreeSet<_> = (0..100)
                .map(|_| wait(failures, Duration::from_secs(30)).as_millis())
                .collect();
            assert!(
                waits.len() > 10
                    && waits
                        .iter()
                        .all(|wait| (seconds * 800..=seconds * 1200).contains(wait)),
                "{waits:?}"
            );
        }
    }
}
