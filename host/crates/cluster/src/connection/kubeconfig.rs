//! Reads and merges kubeconfigs as kubectl does, and refuses nearly all that kubectl refuses.
//!
//! kube's reader differs in many details. For example, it takes an empty field for a value.

use std::{
    collections::BTreeMap,
    fs,
    path::{self, Path},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use davit_core::text::quoted;
use http::Uri;
use kube::config::{AuthInfo, Cluster, ExecAuthCluster};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{ProxyVariables, client::tls::certificates, proxy::stays_on_this_machine};

const PLUGIN_V1: &str = "client.authentication.k8s.io/v1";
const PLUGIN_V1BETA1: &str = "client.authentication.k8s.io/v1beta1";
const PLUGIN_EXTENSION: &str = "client.authentication.k8s.io/exec";

/// Kubeconfigs, merged. The first file to set the current context, or to use a name, wins.
#[derive(Default)]
pub(super) struct Merged {
    pub(super) current_context: Option<String>,
    pub(super) contexts: BTreeMap<String, Value>,
    clusters: BTreeMap<String, Value>,
    users: BTreeMap<String, Value>,
}

impl Merged {
    pub(super) fn add(&mut self, file: &Path) -> Result<(), String> {
        let text = decode(&fs::read(file).map_err(|error| error.to_string())?)?;
        let file = path::absolute(file).map_err(|error| error.to_string())?;
        let folder = file.parent().unwrap_or(&file);
        for mut document in parse(&text)? {
            remove_empty_fields(&mut document);
            if !(document.is_object() || document.is_null()) {
                return Err("its YAML is not a mapping".into());
            }
            if self.current_context.is_none() {
                self.current_context = document["current-context"].as_str().map(Into::into);
            }
            for (kind, merged) in [
                ("context", &mut self.contexts),
                ("cluster", &mut self.clusters),
                ("user", &mut self.users),
            ] {
                for (name, mut entry) in entries(&document, kind)? {
                    resolve_paths(&mut entry, folder);
                    merged.entry(name).or_insert(entry);
                }
            }
        }
        Ok(())
    }

    /// The configuration of one of `contexts`.
    pub(super) fn config(
        &self,
        context: &Value,
        proxies: &ProxyVariables,
    ) -> Result<kube::Config, String> {
        let name = |kind: &str| context[kind].as_str().unwrap_or_default();
        let cluster = self.clusters.get(name("cluster"));
        let cluster = cluster.ok_or(format!("there is no cluster {}", quoted(name("cluster"))))?;
        let about =
            |kind: &str, problem: String| format!("the {kind} {}: {problem}", quoted(name(kind)));
        let (mut config, plugin_info) =
            of_cluster(cluster, proxies).map_err(|problem| about("cluster", problem))?;
        if let Some(user) = self.users.get(name("user")) {
            config.auth_info = of_user(user).map_err(|problem| about("user", problem))?;
        }
        if let Some(plugin) = &mut config.auth_info.exec {
            plugin.cluster = Some(plugin_info);
        }
        if let Some(namespace) = context["namespace"].as_str() {
            config.default_namespace = namespace.into();
        }
        // kubectl sends no credential without TLS. A server on this machine may rely on one, but
        // a `proxy-url` would carry the credential elsewhere in clear text.
        if config.cluster_url.scheme_str() == Some("http") && !stays_on_this_machine(&config) {
            let user = std::mem::take(&mut config.auth_info);
            config.auth_info.impersonate = user.impersonate;
            config.auth_info.impersonate_uid = user.impersonate_uid;
            config.auth_info.impersonate_groups = user.impersonate_groups;
            config.auth_info.impersonate_user_extra = user.impersonate_user_extra;
        }
        Ok(config)
    }
}

/// Also decodes UTF-16, which Windows PowerShell writes.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = rest.as_chunks().0.iter().copied().map(unit);
        char::decode_utf16(units)
            .collect::<Result<String, _>>()
            .ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    text.ok_or("it is neither UTF-8 nor UTF-16".into())
}

fn parse(text: &str) -> Result<Vec<Value>, String> {
    if let Ok(document) = serde_json::from_str(text) {
        return Ok(vec![document]);
    }
    let options = serde_saphyr::options! {
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        // The parser's further lines quote the file, which holds credentials.
        let error = error.to_string();
        format!("bad YAML: {}", error.lines().next().unwrap_or_default())
    })
}

/// To Go, a field that is null or empty is a field that is absent.
fn remove_empty_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null() && field.as_str() != Some(""));
            // An extension is passed to the plugin as it is.
            let own = fields.iter_mut().filter(|(name, _)| *name != "extension");
            own.for_each(|(_, field)| remove_empty_fields(field));
        }
        Value::Array(items) => items.iter_mut().for_each(remove_empty_fields),
        _ => {}
    }
}

/// The clusters, users or contexts of one document, by name.
fn entries(document: &Value, kind: &str) -> Result<BTreeMap<String, Value>, String> {
    let list = match &document[format!("{kind}s")] {
        Value::Array(list) => list.as_slice(),
        Value::Null => &[],
        _ => return Err(format!("`{kind}s` is not a list")),
    };
    let mut entries = BTreeMap::new();
    for named in list {
        let name = match &named["name"] {
            Value::String(name) => name.clone(),
            Value::Null => String::new(),
            other => return Err(format!("the name {other} of a {kind} needs quotes")),
        };
        let entry = match &named[kind] {
            Value::Object(fields) => fields.clone(),
            Value::Null => serde_json::Map::new(),
            _ => return Err(format!("the {kind} {} is not a mapping", quoted(&name))),
        };
        if entries.insert(name.clone(), entry.into()).is_some() {
            return Err(format!("it has the {kind} {} twice", quoted(&name)));
        }
    }
    Ok(entries)
}

fn resolve_paths(entry: &mut Value, folder: &Path) {
    const COMMAND: &str = "/exec/command";
    for pointer in [
        "/certificate-authority",
        "/client-certificate",
        "/client-key",
        "/tokenFile",
        COMMAND,
    ] {
        if let Some(Value::String(path)) = entry.pointer_mut(pointer)
            // A command without a folder is looked for on PATH.
            && (pointer != COMMAND || path.contains('/'))
        {
            *path = folder.join(&*path).to_string_lossy().into_owned();
        }
    }
}

fn typed<T: DeserializeOwned>(entry: &Value) -> Result<T, String> {
    let mut entry = entry.clone();
    for (name, field) in entry.as_object_mut().into_iter().flatten() {
        match field {
            // Go's base64 may be broken into lines.
            Value::String(data) if name.ends_with("-data") => {
                data.retain(|character| !matches!(character, '\r' | '\n'));
            }
            Value::Array(extensions) if name == "extensions" => {
                extensions.retain(|named| named["name"] == PLUGIN_EXTENSION);
                extensions.retain(|named| !named["extension"].is_null());
            }
            _ => {}
        }
    }
    serde_json::from_value(entry).map_err(|error| {
        // The rest of the message quotes the value, which may be a credential.
        match error.to_string().rsplit_once(", expected ") {
            Some((_, expected)) => {
                format!("a field has the wrong type or value; expected {expected}")
            }
            None => error.to_string(),
        }
    })
}

fn refuse_both(entry: &Value, one: &str, other: &str) -> Result<(), String> {
    let is_set = |name: &str| !entry[name].is_null();
    match is_set(one) && is_set(other) {
        true => Err(format!(
            "it has both {one} and {other}, and may have only one"
        )),
        false => Ok(()),
    }
}

/// The configuration without a user, and what a credential plugin is told of the cluster.
fn of_cluster(
    entry: &Value,
    proxies: &ProxyVariables,
) -> Result<(kube::Config, ExecAuthCluster), String> {
    const CA: &str = "certificate-authority";
    const CA_DATA: &str = "certificate-authority-data";
    refuse_both(entry, CA, CA_DATA)?;
    let cluster: Cluster = typed(entry)?;
    let mut config = kube::Config::new(server_url(cluster.server.as_deref())?);
    config.proxy_url = match &cluster.proxy_url {
        Some(url) => Some(proxy_url(url)?),
        None => proxies.proxy_for(&config.cluster_url).cloned(),
    };
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.disable_compression = cluster.disable_compression == Some(true);
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    let pem = match (
        &cluster.certificate_authority,
        &cluster.certificate_authority_data,
    ) {
        (Some(path), _) => {
            fs::read(path).map_err(|error| format!("cannot read {path}: {error}"))?
        }
        (None, data) => BASE64_STANDARD
            .decode(data.as_deref().unwrap_or_default())
            .map_err(|_| format!("{CA_DATA} is not base64"))?,
    };
    if config.cluster_url.scheme_str() == Some("https") && !pem.is_empty() {
        if config.accept_invalid_certs {
            // kubectl refuses this, but Davit 0.1 connected.
            tracing::warn!(
                "the kubeconfig has both a {CA} and insecure-skip-tls-verify, so the server's \
                 certificate is not checked; remove insecure-skip-tls-verify to use the CA"
            );
        } else {
            let anchors: Vec<_> = certificates(&pem).iter().map(|der| der.to_vec()).collect();
            if anchors.is_empty() {
                return Err(format!("its {CA} holds no PEM certificate"));
            }
            config.root_cert = Some(anchors);
            // So that a new CA is noticed, as it is in a pod.
            config.root_cert_file = cluster.certificate_authority.map(Into::into);
        }
    }
    let extension = cluster.extensions.into_iter().flatten().next();
    let plugin_info = ExecAuthCluster {
        server: cluster.server,
        insecure_skip_tls_verify: cluster.insecure_skip_tls_verify,
        certificate_authority_data: (!pem.is_empty()).then_some(pem),
        proxy_url: cluster.proxy_url,
        tls_server_name: cluster.tls_server_name,
        config: extension.map(|named| named.extension),
    };
    Ok((config, plugin_info))
}

fn server_url(server: Option<&str>) -> Result<Uri, String> {
    let server = server.ok_or("it has no server")?;
    let server = server.split(['?', '#']).next().unwrap_or_default();
    let (scheme, rest) = server.split_once("://").unwrap_or(("http", server));
    format!("{}://{rest}", scheme.to_lowercase())
        .parse()
        .map_err(|error| format!("its server is no URL: {error}"))
}

fn proxy_url(url: &str) -> Result<Uri, String> {
    match url.parse::<Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https" | "socks5")) => Ok(url),
        _ => Err(
            "its proxy-url must be a URL that starts with http://, https:// or socks5://".into(),
        ),
    }
}

fn of_user(entry: &Value) -> Result<AuthInfo, String> {
    for (one, other) in [
        ("token", "username"),
        ("token", "password"),
        ("client-certificate", "client-certificate-data"),
        ("exec", "auth-provider"),
    ] {
        refuse_both(entry, one, other)?;
    }
    let user: AuthInfo = typed(entry)?;
    if user.client_certificate.is_some() || user.client_certificate_data.is_some() {
        refuse_both(entry, "client-key", "client-key-data")?;
    }
    let has_details = user.impersonate_uid.is_some()
        || user.impersonate_groups.iter().flatten().next().is_some()
        || user
            .impersonate_user_extra
            .iter()
            .flatten()
            .next()
            .is_some();
    if has_details && user.impersonate.is_none() {
        return Err("as-uid, as-groups and as-user-extra need `as`".into());
    }
    if let Some(plugin) = &user.exec {
        match plugin.api_version.as_deref() {
            _ if plugin.command.is_none() => return Err("its exec has no command".into()),
            // kubectl requires an interactiveMode with v1, but Davit 0.1 did not.
            Some(PLUGIN_V1 | PLUGIN_V1BETA1) => {}
            _ => {
                return Err(format!(
                    "its exec needs the apiVersion {PLUGIN_V1} or v1beta1"
                ));
            }
        }
    }
    Ok(user)
}
