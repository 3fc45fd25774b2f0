//! The Secret in which replicas share their certificate. Any of them may renew it.
//!
//! It is read through the API, since a mounted Secret lags by up to two minutes.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use davit_cluster::Client;
use davit_core::{BoxError, ResourceType};
use jiff::Timestamp;
use serde_json::json;

use super::identity::Identity;
use crate::webhooks::{
    own_objects::HostId,
    registration::object::{Object, is_ours},
};

const NAMES: &str = "davit.example/names";
const RENEW_AT: &str = "davit.example/renew-at";
const MAX_NAMES: usize = 32;

pub(super) struct SharedSecret {
    object: Object,
    server_name: String,
    lifetime: Duration,
}

pub(crate) fn secret_object(client: Client, host: &HostId) -> Object {
    Object::new(
        client,
        ResourceType::namespaced("v1", "Secret", "secrets"),
        &host.namespace,
        &host.secret_name(),
    )
}

impl SharedSecret {
    pub(super) fn new(
        client: Client,
        host: &HostId,
        server_name: String,
        lifetime: Duration,
    ) -> Self {
        Self {
            object: secret_object(client, host),
            server_name,
            lifetime,
        }
    }

    pub(super) async fn read_or_renew(&self) -> Result<Identity, String> {
        let tried = async {
            // Another replica may renew it first, and the second try then reads that certificate.
            for _ in 0..3 {
                if let Some(identity) = self.try_once().await? {
                    return Ok(identity);
                }
            }
            Err::<_, BoxError>("something else keeps changing it".into())
        };
        tried
            .await
            .map_err(|error| format!("cannot use {}: {error}", self.object))
    }

    async fn try_once(&self) -> Result<Option<Identity>, BoxError> {
        let mut secret = match self.object.get().await? {
            Some(secret) => secret,
            None => self.object.create(json!({})).await?,
        };
        if !is_ours(&secret) {
            return Err("it lacks the label app.kubernetes.io/managed-by=davit, so it is somebody else's; mount it and pass --webhook-cert-path, or delete it".into());
        }
        let note = |name: &str| {
            secret["metadata"]["annotations"][name]
                .as_str()
                .unwrap_or_default()
        };
        let mut names: BTreeSet<String> = note(NAMES)
            .split_terminator(',')
            .take(MAX_NAMES)
            .map(Into::into)
            .collect();
        let is_due = !note(RENEW_AT)
            .parse()
            .is_ok_and(|time: Timestamp| SystemTime::now() < SystemTime::from(time));
        let file = |name: &str| {
            BASE64_STANDARD
                .decode(secret["data"][name].as_str().unwrap_or_default())
                .unwrap_or_default()
        };
        if let Ok(identity) = Identity::new(Identity::FILES.map(file))
            && !is_due
            && names.contains(&self.server_name)
        {
            return Ok(Some(identity));
        }

        // In a rolling update to another endpoint, the old replicas still need the old name.
        if names.len() == MAX_NAMES {
            names.clear();
        }
        names.insert(self.server_name.clone());
        let names = Vec::from_iter(names);
        let (identity, renewal) = Identity::issue(names.clone(), self.lifetime)?;
        secret["metadata"]["annotations"][NAMES] = names.join(",").into();
        secret["metadata"]["annotations"][RENEW_AT] =
            Timestamp::try_from(renewal)?.to_string().into();
        for (name, content) in Identity::FILES.iter().zip(&identity.files) {
            secret["data"][name] = BASE64_STANDARD.encode(content).into();
        }
        match self.object.replace(&secret).await {
            Err(error) if error.code == 409 => return Ok(None),
            result => result?,
        };
        tracing::info!("stored a new CA and certificate in {}", self.object);
        Ok(Some(identity))
    }
}
