//! `host unregister`: removes what a host that is gone for good has left in the cluster.

use davit_cluster::{Client, ClientOptions, ConnectOptions};
use davit_core::{BoxError, check_dns_name, metrics::Metrics, text};

use super::{
    configurations, crd_plan,
    crds::{self, CLIENT_CONFIG, MANAGED_BY},
    object::is_ours,
};
use crate::webhooks::{certificates::secret_object, own_objects::HostId};

/// What was done, and what could not be.
#[derive(Default)]
pub struct Unregistered {
    /// One sentence for each object.
    pub done: Vec<String>,
    /// The objects that still point at the host, and why.
    pub left: Vec<String>,
}

/// Removes the webhook configurations and the Secret of the host with this namespace and id, and
/// takes its conversions out of CRDs where that loses nothing.
pub async fn unregister(
    connect: &ConnectOptions,
    namespace: Option<String>,
    id: &str,
) -> Result<Unregistered, BoxError> {
    let config = davit_cluster::load_config(connect)
        .await?
        .ok_or("no cluster is configured; pass --kubeconfig")?;
    let namespace = namespace.unwrap_or_else(|| davit_cluster::detect_namespace(Some(&config)));
    text::check_namespace(&namespace)?;
    check_dns_name("the id", id)?;
    let host = HostId {
        namespace,
        id: id.into(),
    };
    let client = Client::new(config, ClientOptions::default(), &Metrics::default())?;

    let mut result = Unregistered::default();
    // The configurations come first, since their webhooks could block the other writes.
    for type_ in configurations::TYPES {
        let object = configurations::object(&client, &host, type_);
        if let Some(live) = object.get().await? {
            object.delete(&live).await?;
            result.done.push(format!("deleted {object}"));
        }
    }
    let secret = secret_object(client.clone(), &host);
    if let Some(live) = secret.get().await?.filter(is_ours) {
        secret.delete(&live).await?;
        result.done.push(format!("deleted {secret}"));
    }

    for (name, _) in crds::managed_crds(&client, &host).await? {
        let object = crds::crd_object(&client, &name);
        let Some(mut crd) = object.get().await? else {
            continue;
        };
        let has_conversion = crd.pointer(CLIENT_CONFIG).is_some();
        if has_conversion && let Err(why) = crd_plan::end_conversion(&mut crd) {
            result
                .left
                .push(format!("{object} is left as it is: {why}"));
            continue;
        }
        crd["metadata"]["annotations"]
            .as_object_mut()
            .map(|annotations| annotations.remove(MANAGED_BY));
        object.replace(&crd).await?;
        result.done.push(match has_conversion {
            true => format!("{object} now serves only its stored version, with no conversion"),
            false => format!("{object} is no longer managed by this host"),
        });
    }
    if result.done.is_empty() && result.left.is_empty() {
        let HostId { namespace, id } = host;
        result.done.push(format!(
            "nothing is registered for the id {id} in the namespace {namespace}"
        ));
    }
    Ok(result)
}
