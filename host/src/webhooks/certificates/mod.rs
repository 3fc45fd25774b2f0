//! The webhook server's certificate: where it comes from, and when a new one is served.

mod identity;
mod rotation;
mod secret;

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use davit_cluster::Client;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};
use tokio_rustls::TlsAcceptor;

pub(crate) use self::rotation::Trust;
pub(crate) use self::secret::secret_object;
use self::{identity::Identity, rotation::Rotation, secret::SharedSecret};
use super::{options::WebhookOptions, own_objects::HostId};
use crate::{Error, environment::Environment};

/// How connections are accepted, or why none can be.
pub(super) type ServingState = Result<TlsAcceptor, String>;

pub(super) struct Certificates {
    source: Source,
    rotation: Rotation<Identity>,
    serving: watch::Sender<ServingState>,
}

enum Source {
    /// With the name that the certificate must have.
    Folder(PathBuf, Option<String>),
    Secret(SharedSecret),
    /// This process alone serves, so nothing is shared.
    Memory {
        lifetime: Duration,
        made: Option<(Identity, SystemTime)>,
    },
}

impl Certificates {
    /// Fails if a given folder holds no usable certificate.
    pub(super) async fn new(
        environment: &Environment,
        options: &WebhookOptions,
    ) -> Result<Self, Error> {
        let lifetime = options.certificate_lifetime;
        let source = match (&options.certificate_dir, &options.endpoint) {
            (Some(folder), _) => {
                check_folder(options, &environment.namespace)
                    .await
                    .map_err(Error::Options)?;
                Source::Folder(
                    folder.clone(),
                    registered_name(options, &environment.namespace),
                )
            }
            (None, Some(endpoint)) if options.uses_secret() => {
                let client: Client =
                    environment.host_client("sharing the webhooks' certificate")?;
                let host = HostId::of(&environment.options, &environment.namespace);
                Source::Secret(SharedSecret::new(
                    client,
                    &host,
                    endpoint.server_name(&host.namespace),
                    lifetime,
                ))
            }
            (None, _) => Source::Memory {
                lifetime,
                made: None,
            },
        };
        let serving = watch::Sender::new(Err("the certificate has not been read yet".into()));
        Ok(Self {
            source,
            rotation: Rotation::new(Instant::now()),
            serving,
        })
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<ServingState> {
        self.serving.subscribe()
    }

    /// Reads the certificate, and renews it if that is due. After an error, the last one stays.
    pub(super) async fn refresh(&mut self) -> Result<(), String> {
        let latest = match &mut self.source {
            Source::Folder(folder, name) => Identity::read(folder, name.as_deref()).await,
            Source::Secret(secret) => secret.read_or_renew().await,
            Source::Memory { lifetime, made } => {
                let (identity, _) = match made
                    .take()
                    .filter(|(_, renewal)| SystemTime::now() < *renewal)
                {
                    Some(current) => made.insert(current),
                    None => made.insert(Identity::issue(
                        ["localhost", "127.0.0.1", "::1"].map(String::from).into(),
                        *lifetime,
                    )?),
                };
                Ok(identity.clone())
            }
        };
        match latest {
            Ok(identity) => self.rotation.offer(identity, Instant::now()),
            Err(error) => {
                if self.serving.borrow().is_err() {
                    drop(self.serving.send_replace(Err(error.clone())));
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// What the API server must trust, once there is a certificate.
    pub(super) fn trust(&self) -> Option<Trust> {
        self.rotation.trust(Instant::now())
    }

    /// Serves a new certificate if its time has come. `stored` has the `clientConfig` of each
    /// registration, if all were read. Returns whether a certificate still waits.
    pub(super) fn advance(&mut self, stored: Option<&[Value]>) -> bool {
        if let Some(identity) = self.rotation.advance(stored, Instant::now())
            && self.serving.send_replace(identity.acceptor()).is_ok()
        {
            tracing::info!("the webhooks serve a new certificate");
        }
        self.rotation.is_waiting()
    }
}

fn registered_name(options: &WebhookOptions, namespace: &str) -> Option<String> {
    Some(options.endpoint.as_ref()?.server_name(namespace))
}

/// Fails if a folder is given, and holds no usable certificate.
pub(crate) async fn check_folder(options: &WebhookOptions, namespace: &str) -> Result<(), String> {
    let Some(folder) = &options.certificate_dir else {
        return Ok(());
    };
    Identity::read(folder, registered_name(options, namespace).as_deref())
        .await
        .map(drop)
}
