//! The Secrets that a Component names. Whoever may write a Component could otherwise read any Secret
//! of its namespace, so only those with a label are seen.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use davit_core::{
    Key, ResourceType,
    cache::{Informer, Started, Store, Target},
    guest::imports::ApiError,
    text::quoted,
};
use serde::Deserialize;

use crate::{config::Tenancy, environment::Environment};

const LABEL: &str = "davit.example/component-secret=true";
const PULL_SECRET_KEY: &str = ".dockerconfigjson";
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct TenantSecrets {
    tenancy: Arc<Tenancy>,
    /// Set if the Component names any Secret.
    informer: Option<(Arc<Informer>, Arc<Started>)>,
}

#[derive(Deserialize)]
struct Secret {
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl TenantSecrets {
    pub(crate) fn new(tenancy: &Arc<Tenancy>, environment: &Environment) -> Self {
        let names_any = !(tenancy.secrets.is_empty() && tenancy.pull_secrets.is_empty());
        let informer = environment
            .cluster
            .as_ref()
            .filter(|_| names_any)
            .map(|cluster| {
                let secrets = Target::new(ResourceType::namespaced("v1", "Secret", "secrets"));
                let labelled = secrets.with_labels(LABEL.parse().expect("the label is valid"));
                let informer = cluster
                    .informers
                    .informer(labelled.in_namespace(&tenancy.resource.namespace));
                let started = Arc::new(informer.start());
                (informer, started)
            });
        Self {
            tenancy: tenancy.clone(),
            informer,
        }
    }

    pub(crate) fn namespace(&self) -> &str {
        &self.tenancy.resource.namespace
    }

    pub(crate) async fn for_guest(&self, name: &str) -> Result<Vec<u8>, ApiError> {
        let value = async {
            let place = self
                .tenancy
                .secrets
                .get(name)
                .and_then(|place| place.to_str()?.split_once('/'));
            let (secret, key) = place.ok_or("add it to the Component's `secrets`")?;
            self.value(secret, key).await
        };
        value.await.map_err(|why: String| {
            ApiError::host(
                ApiError::UNAVAILABLE,
                format!("secret {}: {why}", quoted(name)),
            )
        })
    }

    pub(super) fn is_for(&self, tenancy: &Arc<Tenancy>) -> bool {
        self.tenancy == *tenancy
    }

    /// Why the guest could not read one of its secrets, as far as is known yet.
    pub(super) fn problem(&self) -> Option<String> {
        let store = self
            .informer
            .as_ref()
            .map(|(informer, _)| informer.store())
            .filter(|store| store.state().synced)?;
        self.tenancy.secrets.iter().find_map(|(name, place)| {
            let (secret, key) = place.to_str()?.split_once('/')?;
            let why = self.read(store, secret, key).err()?;
            Some(format!("spec.secrets.{name}: {why}"))
        })
    }

    /// Each with its name.
    pub(crate) async fn pull_secrets(&self) -> Result<Vec<(String, Vec<u8>)>, String> {
        let mut files = Vec::new();
        for name in &self.tenancy.pull_secrets {
            files.push((name.clone(), self.value(name, PULL_SECRET_KEY).await?));
        }
        Ok(files)
    }

    async fn value(&self, secret: &str, key: &str) -> Result<Vec<u8>, String> {
        let store = self
            .informer
            .as_ref()
            .ok_or("there is no cluster")?
            .0
            .store();
        if tokio::time::timeout(
            FIRST_LIST_TIMEOUT,
            store.wait_until(|store| store.state().synced),
        )
        .await
        .is_err()
        {
            let why = store
                .state()
                .problem
                .map_or("the API server does not answer".into(), |problem| {
                    problem.to_string()
                });
            return Err(format!("the Secret {secret} cannot be read: {why}"));
        }
        self.read(store, secret, key)
    }

    fn read(&self, store: &Store, secret: &str, key: &str) -> Result<Vec<u8>, String> {
        let object = store.get(&Key::new(self.namespace(), secret));
        let object = object.ok_or_else(|| {
            format!(
                "there is no Secret {secret} with the label {LABEL} in {}",
                self.namespace()
            )
        })?;
        let value = object
            .decode::<Secret>()
            .ok()
            .and_then(|secret| STANDARD.decode(secret.data.get(key)?).ok());
        value.ok_or_else(|| format!("the Secret {secret} has no key {}", quoted(key)))
    }
}
