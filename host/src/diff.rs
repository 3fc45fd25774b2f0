//! `host diff`: syncs every key of some components once, with the writes captured. Their
//! webhooks are shown the existing objects.

use std::{sync::Arc, time::Duration};

use davit_core::{Key, memory::Budget, task, text::quoted};
use parking_lot::Mutex;

pub use crate::shadow::{
    change::{Change, ChangeVerb},
    findings::{Counts, Findings, KeyTrouble},
    run::Progress,
};
use crate::{
    Builder, Error,
    components::SetupRunner,
    config,
    environment::{Cluster, Environment},
    recording::Recorder,
    shadow::{
        findings::{Collector, Detail},
        run::Run,
    },
    sources::fetch_once,
};

/// Which keys a diff runs.
pub struct DiffOptions {
    /// By default, all keys.
    pub key: Option<Key>,
    /// `NAME` or `COMPONENT/NAME`; by default, all controllers.
    pub controller: Option<String>,
    /// Records the sync of `key`. The value says whether the recording keeps secrets.
    pub record: Option<bool>,
    /// After this time, the keys that are left are inconclusive.
    pub timeout: Duration,
    /// Counts the keys while the diff runs.
    pub progress: Arc<Progress>,
}

/// What a diff has found.
pub struct Diff {
    /// The changes, and the keys that fail or are inconclusive.
    pub findings: Findings,
    /// The file's content, if a recording was asked for.
    pub recording: Option<Result<Vec<u8>, String>>,
}

/// Loads the components of `builder`, and runs their keys. Nothing is stored in the cluster.
pub async fn diff(builder: &Builder, options: DiffOptions) -> Result<Diff, Error> {
    let environment = Arc::new(connect(builder).await?);
    let runner = SetupRunner::new(environment.clone())?;
    let recorder = options.record.map(Recorder::of_every_sync);
    let (mut controllers, mut object_runs) = (Vec::new(), Vec::new());
    for config in config::resolve(&builder.desired).await? {
        let load = async {
            let content = fetch_once(&config, &environment).await?;
            runner
                .shadow_controllers(&config, content, recorder.clone())
                .await
        };
        let loaded = load
            .await
            .map_err(|error| format!("{}: {error}", config.name));
        let (loaded, objects) = loaded.map_err(Error::Options)?;
        controllers.extend(loaded);
        object_runs.extend(objects.filter(|_| options.controller.is_none()));
    }
    let names = Vec::from_iter(controllers.iter().map(|found| found.controller.name())).join(", ");
    if controllers.is_empty() && object_runs.is_empty() {
        return Err(Error::Options(
            "there is no controller to run; see --component and --config".into(),
        ));
    }
    if let Some(wanted) = &options.controller {
        controllers
            .retain(|found| [&found.name, found.controller.name()].contains(&wanted.as_str()));
        if controllers.is_empty() {
            let problem = format!(
                "there is no controller {}; there are {names}",
                quoted(wanted)
            );
            return Err(Error::Options(problem));
        }
    }

    let collector = Arc::new(Mutex::new(Collector::new(Detail::FULL)));
    let run = Run::new(
        Vec::new(),
        controllers,
        options.key.clone(),
        collector.clone(),
        options.progress.clone(),
    );
    let (findings, only_key, timeout) = (collector.clone(), options.key.clone(), options.timeout);
    let work = async move {
        let deadline = task::after(timeout);
        sync_keys(run, options).await?;
        for objects in object_runs {
            let ended =
                tokio::time::timeout_at(deadline, objects.run(only_key.as_ref(), &findings)).await;
            ended.map_err(|_| {
                format!("the webhooks had not seen all objects within {timeout:?}")
            })??;
        }
        Ok(())
    };
    let work = task::spawn_on(runner.guest_threads(), work);
    let ended = work
        .await
        .map_err(|error| Error::Engine(error.to_string()))?;
    ended.map_err(Error::Options)?;
    let findings = collector.lock().sorted();
    Ok(Diff {
        findings,
        recording: recorder.map(|recorder| recorder.take_latest()),
    })
}

async fn sync_keys(run: Arc<Run>, options: DiffOptions) -> Result<(), String> {
    let timeout = options.timeout;
    let deadline = task::after(timeout);
    let listed = tokio::time::timeout_at(deadline, run.list_keys()).await;
    let mut keys = listed.map_err(|_| format!("the keys were not listed within {timeout:?}"))??;
    if let (Some(key), 0) = (&options.key, keys) {
        tracing::warn!(%key, "no watch queues this key, so it is synced as that of a deleted object");
        keys = run.add_key(key);
    }
    if options.record.is_some() && keys > 1 {
        return Err(
            "several controllers have this key; choose the one to record with --controller".into(),
        );
    }
    let ended = tokio::time::timeout_at(deadline, run.sync_keys()).await;
    ended.unwrap_or_else(|_| {
        run.give_up(timeout);
        Ok(())
    })
}

async fn connect(builder: &Builder) -> Result<Environment, Error> {
    let options = &builder.options;
    options.validate()?;
    if options.local_cluster {
        return Err(Error::Options(
            "a new cluster has nothing to compare; leave out --local-cluster".into(),
        ));
    }
    let config = davit_cluster::load_config(&options.connect).await?;
    let namespace = options.namespace.clone();
    let namespace = namespace.unwrap_or_else(|| davit_cluster::detect_namespace(config.as_ref()));
    let mut environment = Environment::of_command(options, &namespace);
    environment.options.recording = None;
    environment.memory = Budget::new(options.memory_marks(), &environment.metrics);
    if let Some(config) = config {
        let (memory, metrics) = (&environment.memory, &environment.metrics);
        let (cluster, _unsent_events) =
            Cluster::connect(config, options, (&namespace, ""), memory, metrics).await?;
        environment.cluster = Some(cluster);
    }
    Ok(environment)
}
