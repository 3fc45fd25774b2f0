//! The CA whose client certificates the cluster trusts.

use std::{sync::Arc, time::Duration};

use davit_core::clock::Expiry;
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{Client, client::tls::certificates, deadline::within};

/// The namespace and the name of the ConfigMap in which the API server publishes it.
pub const CLIENT_CA_CONFIG_MAP: (&str, &str) =
    ("kube-system", "extension-apiserver-authentication");
const LIFETIME: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(5);

/// Read only when a caller shows a certificate, so a host whose callers have tokens needs no access.
#[derive(Default)]
pub(crate) struct ClientCa(Mutex<State>);

#[derive(Default)]
struct State {
    anchors: Arc<[CertificateDer<'static>]>,
    expiry: Option<Expiry>,
    is_failing: bool,
}

impl ClientCa {
    pub(crate) async fn anchors(&self, client: &Client) -> Arc<[CertificateDer<'static>]> {
        let mut state = self.0.lock().await;
        if state.expiry.is_none_or(Expiry::has_passed) {
            let (namespace, name) = CLIENT_CA_CONFIG_MAP;
            let path = format!("/api/v1/namespaces/{namespace}/configmaps/{name}");
            let read = within(TIMEOUT, client.get::<Value>(&path)).await;
            match &read {
                Ok(map) => {
                    let pem = map["data"]["client-ca-file"].as_str().unwrap_or_default();
                    state.anchors = certificates(pem.as_bytes()).into();
                }
                Err(error) => {
                    if !state.is_failing {
                        tracing::warn!(%error, "cannot read the CA of client certificates; the host needs get on the ConfigMap {namespace}/{name}");
                    }
                    // An outage does not take the last CA away, but a refusal does.
                    if matches!(error.code, 403 | 404) {
                        state.anchors = Arc::default();
                    }
                }
            }
            (state.is_failing, state.expiry) = (read.is_err(), Some(Expiry::after(LIFETIME)));
        }
        state.anchors.clone()
    }
}
