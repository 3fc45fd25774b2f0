//! Loads a revision beside the one that serves: gets its code, compiles it, runs `setup`, and waits
//! for its caches.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use davit_core::cache::{Cache, Problem};
use davit_wasm::{Code, Guest, LoadError};
use futures::future::join_all;
use tokio::sync::watch;

use super::Revision;
use crate::{
    ComponentConfig,
    components::{
        context::ComponentContext,
        driver::Outbox,
        observer::SyncHistory,
        rollout::{
            conversions::check_stored,
            messages::LoadRefusal,
            record::{Record, RevisionId},
        },
        store::RecordStore,
    },
    sources::{self, Content, signature::Proof},
    webhooks::{
        own_objects::HostId,
        registration::{
            crd_plan::stored_versions,
            crds::{crd_object, is_converted_by},
        },
    },
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// How often a revision that waits for its caches looks for a reason why they cannot sync.
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The code of a revision, as far as the driver has it.
pub(crate) enum CodeInput {
    Compiled(Code, Option<Arc<Proof>>),
    Fetched(Content),
    /// To be found by its digest, in the cache folder or the source.
    Missing,
}

pub(crate) enum LoadUpdate {
    Refused(LoadRefusal),
    /// The revision is set up, and waits for its caches.
    Built(Arc<Revision>),
    /// It has begun to keep caches, and waits for them.
    Refilling,
    Stalled,
    Ready,
}

pub(in crate::components) struct Load {
    pub(in crate::components) context: ComponentContext,
    pub(in crate::components) id: RevisionId,
    /// The current configuration. The revision's own settings replace some of it.
    pub(in crate::components) config: Arc<ComponentConfig>,
    pub(in crate::components) code: CodeInput,
    pub(in crate::components) history: Arc<SyncHistory>,
    pub(in crate::components) store: RecordStore,
    /// The digest of the signed manifest that names the code, if the record has it.
    pub(in crate::components) manifest: Option<String>,
    /// The record, while a revision serves.
    pub(in crate::components) record: watch::Receiver<Option<Record>>,
}

struct LoadFailure {
    refusal: LoadRefusal,
    /// The cause may be the machine or the network rather than the code.
    is_worth_retrying: bool,
}

impl LoadFailure {
    fn lasting(cause: &'static str, message: String) -> Self {
        Self {
            refusal: LoadRefusal { cause, message },
            is_worth_retrying: false,
        }
    }
}

impl Load {
    pub(in crate::components) async fn run(mut self, outbox: Outbox) {
        let mut retry_after = FIRST_RETRY;
        let revision = loop {
            match self.build().await {
                Ok(revision) => break Arc::new(revision),
                Err(failure) => {
                    outbox
                        .load_changed(LoadUpdate::Refused(failure.refusal))
                        .await;
                    if !failure.is_worth_retrying {
                        return;
                    }
                }
            }
            tokio::time::sleep(retry_after).await;
            retry_after = (retry_after * 2).min(LONGEST_RETRY);
        };
        outbox
            .load_changed(LoadUpdate::Built(revision.clone()))
            .await;
        // Before it serves, so that code which becomes the last good revision is always kept.
        if let CodeInput::Fetched(content) = std::mem::replace(&mut self.code, CodeInput::Missing) {
            self.store.keep_code(content).await;
        }

        let mut changes = revision.informers.subscribe();
        loop {
            let load = async {
                self.wait_until_ready(&revision, &outbox).await;
                std::future::pending().await
            };
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = load => {}
            }
            if revision.is_caching() {
                outbox.load_changed(LoadUpdate::Refilling).await;
            }
        }
    }

    /// Without caches, this replica cannot tell whether they would sync. So it follows the replicas
    /// that have them, through the record.
    async fn wait_until_tried_elsewhere(&self) {
        let serves = || {
            self.context
                .state
                .serving()
                .is_some_and(|serving| serving.digest() == self.id.digest)
        };
        let is_tried = |record: &Record| {
            record.revisions().any(|known| *known == self.id)
                || record
                    .shadow_verdicts
                    .iter()
                    .any(|verdict| verdict.digest == self.id.digest)
        };
        if !serves() {
            let _ = self
                .record
                .clone()
                .wait_for(|record| record.as_ref().is_none_or(is_tried))
                .await;
        }
    }

    async fn wait_until_ready(&self, revision: &Revision, outbox: &Outbox) {
        if !revision.is_caching() {
            self.wait_until_tried_elsewhere().await;
        }
        let loses_namespace = || {
            let serving = self.context.state.serving();
            serving.is_some_and(|serving| loses_namespace(&serving, revision))
        };
        let synced = async {
            join_all(revision.awaited().iter().map(|cache| cache.synced())).await;
            while loses_namespace() {
                tokio::time::sleep(STALL_CHECK_INTERVAL).await;
            }
        };
        let watch_for_stall = async {
            loop {
                tokio::time::sleep(STALL_CHECK_INTERVAL).await;
                if revision.awaited().iter().any(is_stalled) || loses_namespace() {
                    outbox.load_changed(LoadUpdate::Stalled).await;
                    std::future::pending::<()>().await;
                }
            }
        };
        tokio::select! {
            _ = synced => {}
            () = watch_for_stall => {}
        }
        outbox.load_changed(LoadUpdate::Ready).await;
    }

    async fn build(&mut self) -> Result<Revision, LoadFailure> {
        let config = self.id.settings.applied_to(&self.config);
        let config = Arc::new(config.map_err(|error| LoadFailure::lasting("limits", error))?);
        let (code, proof) = self.compile().await?;
        let settings = self.context.guest_settings(&config);
        let settings = Arc::new(settings.map_err(|error| self.explain(&LoadError::Setup(error)))?);
        let guest = Guest::set_up(code, settings).await;
        let guest = guest.map_err(|error| self.explain(&error))?;
        self.context
            .state
            .set_declared(&self.id.digest, guest.declaration());
        guest
            .check_instances(|declared| config.workers_of(declared))
            .map_err(|error| LoadFailure::lasting("limits", error))?;
        let revision = Revision::build(guest, config, self.history.clone(), &self.context);
        let mut revision = revision.map_err(|error| LoadFailure::lasting("grants", error))?;
        let keys = self
            .config
            .verify_keys(&self.context.services.environment.options);
        let signer = proof
            .as_ref()
            .and_then(|proof| proof.signer(&self.id.digest, keys));
        (revision.signer, revision.proof) = (signer.map(ToString::to_string), proof);
        self.check_stored_versions(&revision).await?;
        Ok(revision)
    }

    /// Refuses code that would leave stored objects unreadable.
    async fn check_stored_versions(&self, revision: &Revision) -> Result<(), LoadFailure> {
        let (environment, webhooks) = (&self.context.services.environment, &revision.webhooks);
        let (host, mut readable) = (
            HostId::of(&environment.options, &environment.namespace),
            webhooks.converted_versions(),
        );
        let mut stored = self
            .context
            .state
            .route
            .state()
            .revisions
            .stored_versions
            .clone();
        // The record may be missing, or older than a migration or the deletion of the CRD.
        let declared = readable
            .keys()
            .cloned()
            .chain(webhooks.crds.iter().map(|crd| crd.name().into()));
        let declared = declared.filter(|_| environment.options.registers_webhooks());
        for name in BTreeSet::from_iter(declared.chain(stored.keys().cloned())) {
            if let Ok(client) = environment.host_client("reading CRDs")
                && let Ok(live) = crd_object(&client, &name).get().await
            {
                stored.remove(&name);
                let live = live.filter(|live| {
                    readable.contains_key(&name) || is_converted_by(live, &host, &self.config.name)
                });
                stored.extend(live.map(|live| (name, stored_versions(&live))));
            }
        }
        // Without a conversion, the one stored version must be the one that the code uses.
        for (name, watched) in &webhooks.watched {
            if stored.get(name).is_some_and(|stored| stored.len() == 1) {
                readable
                    .entry(name.clone())
                    .or_insert_with(|| watched.clone());
            }
        }
        check_stored(&stored, &readable).map_err(|why| LoadFailure {
            refusal: LoadRefusal {
                cause: "conversion",
                message: format!("{} is refused, since {why}", self.id.digest),
            },
            is_worth_retrying: true,
        })
    }

    async fn compile(&mut self) -> Result<(Code, Option<Arc<Proof>>), LoadFailure> {
        let content = match &self.code {
            CodeInput::Compiled(code, proof) => return Ok((code.clone(), proof.clone())),
            CodeInput::Fetched(content) => content.clone(),
            CodeInput::Missing => self.find_code().await?,
        };
        self.code = CodeInput::Fetched(content.clone());
        let engine = &self.context.services.engine;
        let code = engine.load(content.wasm, &content.digest).await;
        Ok((code.map_err(|error| self.explain(&error))?, content.proof))
    }

    async fn find_code(&self) -> Result<Content, LoadFailure> {
        let (digest, source) = (&self.id.digest, &self.config.source);
        let environment = &self.context.services.environment;
        let kept = self.store.kept_code(digest);
        let found = sources::find(
            &self.config,
            environment,
            (digest, self.manifest.as_deref()),
            kept,
        )
        .await;
        found.map_err(|problem| LoadFailure {
            refusal: LoadRefusal {
                cause: "source",
                message: format!("{digest} cannot be loaded from {source}: {problem}"),
            },
            is_worth_retrying: true,
        })
    }

    fn explain(&self, error: &LoadError) -> LoadFailure {
        let (cause, is_worth_retrying) = match error {
            LoadError::Compiler(_) | LoadError::CompileTimeout(_) => ("compiler", true),
            LoadError::CompileMemory(_) => ("compiler", true),
            LoadError::Setup(_) => ("setup", true),
            LoadError::Declaration(_) | LoadError::MissingExport { .. } => ("declaration", false),
            _ => ("file", false),
        };
        let message = format!("{} ({}): {error}", self.config.source, self.id.digest);
        LoadFailure {
            refusal: LoadRefusal { cause, message },
            is_worth_retrying,
        }
    }
}

fn is_stalled(cache: &Cache) -> bool {
    let mut states = (cache.informers().iter()).map(|informer| informer.store().state());
    cache.is_stale() || states.any(|state| state.problem == Some(Problem::NotServed))
}

/// Whether `candidate` is forbidden to list in a namespace that `serving` works in, as when new
/// code watches a kind that one namespace's RBAC lacks. A swap would then stop the work there.
fn loses_namespace(serving: &Revision, candidate: &Revision) -> bool {
    fn forbidden(revision: &Revision) -> HashSet<&str> {
        let caches = revision.awaited().iter();
        caches
            .flat_map(|cache| cache.forbidden_namespaces())
            .collect()
    }
    let is_watched = |namespace: &&str| {
        let mut informers = serving.awaited().iter().flat_map(|cache| cache.informers());
        informers.any(|informer| {
            let target = informer.target();
            target.resource.namespaced && target.covers_namespace(namespace)
        })
    };
    let (before, after) = (forbidden(serving), forbidden(candidate));
    after.difference(&before).any(is_watched)
}
