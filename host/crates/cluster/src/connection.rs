//! Finding the cluster: which server, as whom, and in which namespace.

mod kubeconfig;

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use davit_core::{BoxError, text::quoted};

use self::kubeconfig::Merged;
use crate::ProxyVariables;

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// Which kubeconfig to use.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// The file. By default `KUBECONFIG`, else `~/.kube/config`.
    pub kubeconfig: Option<PathBuf>,
    /// The context. By default the file's current one.
    pub context: Option<String>,
}

/// Why there is no client. Each message holds its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// A kubeconfig is missing or broken.
    #[error(
        "cannot use the kubeconfig {files}: {cause}; repair it, or name another with --kubeconfig"
    )]
    #[non_exhaustive]
    Kubeconfig {
        /// The file, or the files that were merged.
        files: String,
        /// What is wrong.
        cause: String,
    },
    /// The context is not in the kubeconfig, or none is chosen.
    #[error("the kubeconfig {files} has {missing}; choose one with --context (it has: {known})")]
    #[non_exhaustive]
    Context {
        /// The file, or the files that were merged.
        files: String,
        /// What was looked for.
        missing: String,
        /// The contexts that there are.
        known: String,
    },
    /// A context is named, but there is no kubeconfig.
    #[error(
        "the context {} is named, but there is no kubeconfig; name one with --kubeconfig",
        quoted(.0)
    )]
    NoKubeconfig(String),
    /// This is a pod, but its service account cannot be read.
    #[error(
        "cannot use the pod's service account: {0}; mount its token, or name a kubeconfig with \
         --kubeconfig"
    )]
    InCluster(#[source] BoxError),
    /// The certificates, credentials or proxy are unusable.
    #[error(
        "cannot make a client for {server}: {cause}; check the kubeconfig's certificates, \
         credentials and proxy"
    )]
    #[non_exhaustive]
    Client {
        /// The API server's address.
        server: String,
        /// What is wrong.
        cause: String,
    },
    /// A client option is out of range.
    #[error("{0}")]
    Options(String),
}

/// Finds the configuration as kubectl does (the option, `KUBECONFIG`, `~/.kube/config`), else the
/// pod's. `None` means that nothing is configured. It makes no request.
///
/// # Errors
/// A broken file, a missing one that was named, or an unknown context. Nothing else is tried then.
pub async fn load_config(options: &ConnectOptions) -> Result<Option<kube::Config>, ConnectError> {
    let files = kubeconfig_files(options, env::var_os("KUBECONFIG"), env::home_dir());
    if !files.is_empty() {
        return load_files(&files, options.context.as_deref()).map(Some);
    }
    if let Some(context) = &options.context {
        return Err(ConnectError::NoKubeconfig(context.clone()));
    }
    if env::var_os("KUBERNETES_SERVICE_HOST").is_none_or(|host| host.is_empty()) {
        return Ok(None);
    }
    let mut config =
        kube::Config::incluster().map_err(|error| ConnectError::InCluster(error.into()))?;
    // Within a cluster, the API server's CPU is scarcer than the network.
    config.disable_compression = true;
    Ok(Some(config))
}

fn kubeconfig_files(
    options: &ConnectOptions,
    variable: Option<OsString>,
    home: Option<PathBuf>,
) -> Vec<PathBuf> {
    if let Some(file) = &options.kubeconfig {
        return vec![file.clone()];
    }
    let listed: Vec<_> = variable
        .iter()
        .flat_map(env::split_paths)
        .filter(|path| !path.as_os_str().is_empty())
        .collect();
    if listed.iter().any(|path| path.exists()) {
        // As in kubectl, files in the list may be missing.
        return listed
            .into_iter()
            .filter(|path| path.try_exists().unwrap_or(true))
            .collect();
    }
    if !listed.is_empty() {
        return listed;
    }
    home.map(|home| home.join(".kube/config"))
        .into_iter()
        .filter(|path| path.symlink_metadata().is_ok())
        .collect()
}

fn load_files(paths: &[PathBuf], context: Option<&str>) -> Result<kube::Config, ConnectError> {
    let mut merged = Merged::default();
    for path in paths {
        merged.add(path).map_err(|cause| ConnectError::Kubeconfig {
            files: path.display().to_string(),
            cause,
        })?;
    }
    let files = paths
        .iter()
        .map(|path| path.display().to_string())
        .collect::<Vec<_>>()
        .join(", ");
    let wanted = context
        .filter(|name| !name.is_empty())
        .or(merged.current_context.as_deref());
    let Some(context) = wanted.and_then(|name| merged.contexts.get(name)) else {
        let known: Vec<_> = merged.contexts.keys().map(String::as_str).collect();
        return Err(ConnectError::Context {
            files,
            missing: wanted.map_or("no current context".into(), |name| {
                format!("no context {}", quoted(name))
            }),
            known: if known.is_empty() {
                "none".into()
            } else {
                known.join(", ")
            },
        });
    };
    merged
        .config(context, &ProxyVariables::from_env())
        .map_err(|cause| ConnectError::Kubeconfig { files, cause })
}

/// The API server's host and port, without any user and password that its address holds.
pub fn server_of(config: &kube::Config) -> &str {
    config
        .cluster_url
        .authority()
        .and_then(|authority| authority.as_str().rsplit('@').next())
        .unwrap_or_default()
}

/// The host's own namespace: the service account's, else the kubeconfig's, else `default`.
pub fn detect_namespace(config: Option<&kube::Config>) -> String {
    namespace_from(Path::new(NAMESPACE_FILE), config)
}

fn namespace_from(file: &Path, config: Option<&kube::Config>) -> String {
    let mounted = std::fs::read_to_string(file).unwrap_or_default();
    let candidates = [
        mounted.trim(),
        config.map_or("", |config| &config.default_namespace),
    ];
    candidates
        .into_iter()
        .find(|namespace| !namespace.is_empty())
        .unwrap_or("default")
        .to_owned()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const TWO_CONTEXTS: &str = "
current-context: a
clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1'}}]
users: [{name: u, user: {}}]
contexts:
- {name: a, context: {cluster: c, user: u}}
- {name: b, context: {cluster: c, user: u, namespace: team-b}}
";

    async fn load(text: Option<&str>, context: Option<&str>) -> Result<kube::Config, String> {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("my-config");
        if let Some(text) = text {
            fs::write(&file, text).unwrap();
        }
        let options = ConnectOptions {
            kubeconfig: Some(file),
            context: context.map(Into::into),
        };
        load_config(&options)
            .await
            .map(Option::unwrap)
            .map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_named_context_overrides_the_current_one() {
        assert_eq!(
            load(Some(TWO_CONTEXTS), None)
                .await
                .unwrap()
                .default_namespace,
            "default"
        );
        assert_eq!(
            load(Some(TWO_CONTEXTS), Some("b"))
                .await
                .unwrap()
                .default_namespace,
            "team-b"
        );
    }

    #[tokio::test]
    async fn a_loopback_server_without_tls_gets_the_token_unless_a_proxy_would_see_it() {
        let direct = TWO_CONTEXTS.replace("user: {}", "user: {token: hunter2}");
        let config = load(Some(&direct), None).await.unwrap();
        assert!(config.auth_info.token.is_some());
        for scheme in ["http", "https", "socks5"] {
            let proxy = format!("proxy-url: '{scheme}://proxy.test', server:");
            let proxied = direct.replace("server:", &proxy);
            let config = load(Some(&proxied), None).await.unwrap();
            assert!(config.auth_info.token.is_none(), "{scheme}");
        }
    }

    #[tokio::test]
    async fn a_bad_kubeconfig_is_named_with_cause_and_remedy() {
        for (text, context, cause, remedy) in [
            (None, None, "No such file", "--kubeconfig"),
            (
                Some("users: [{user: {token: hunter2"),
                None,
                "YAML",
                "--kubeconfig",
            ),
            (Some(""), None, "no current context", "--context"),
            (
                Some(TWO_CONTEXTS),
                Some("z"),
                "no context \"z\"",
                "it has: a, b",
            ),
        ] {
            let error = load(text, context).await.unwrap_err();
            assert!(
                error.contains("my-config") && error.contains(cause) && error.contains(remedy),
                "{error}"
            );
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn the_option_beats_the_variable_which_beats_the_home_folder() {
        let home = tempfile::tempdir().unwrap();
        let find = |option: Option<&str>, variable: &str| {
            let options = ConnectOptions {
                kubeconfig: option.map(Into::into),
                context: None,
            };
            kubeconfig_files(&options, Some(variable.into()), Some(home.path().into()))
        };
        assert_eq!(find(None, ""), [] as [PathBuf; 0]);
        let default = home.path().join(".kube/config");
        fs::create_dir(home.path().join(".kube")).unwrap();
        fs::write(&default, "").unwrap();
        assert_eq!(find(None, ""), [default.as_path()]);
        assert_eq!(find(None, "missing"), [Path::new("missing")]);
        assert_eq!(
            find(None, &format!("missing:{}", default.display())),
            [default.as_path()]
        );
        assert_eq!(find(Some("named"), "missing"), [Path::new("named")]);
    }

    #[test]
    fn the_service_accounts_namespace_beats_the_kubeconfigs() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("namespace");
        let mut config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        config.default_namespace = "configured".into();
        assert_eq!(namespace_from(&file, None), "default");
        assert_eq!(namespace_from(&file, Some(&config)), "configured");
        fs::write(&file, " mounted\n").unwrap();
        assert_eq!(namespace_from(&file, Some(&config)), "mounted");
    }
}
