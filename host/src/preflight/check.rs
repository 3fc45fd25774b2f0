//! Finds everything that would keep a host from starting or from doing its work.

use std::collections::{BTreeMap, BTreeSet};

use davit_cluster::{Client, LocalCluster, LocalClusterError};
use davit_core::{guest::imports::ApiError, metrics::Metrics, observer::FileObserver, text};
use serde::Serialize;

use super::{
    GroupResource, Loaded, Survey, crds,
    load::offline_namespace,
    needs::{Needs, Purpose},
    reviews,
    scope::Scopes,
};
use crate::{
    Builder, Error, Options,
    config::Desired,
    webhook::Endpoint,
    webhooks::{certificates::check_folder, registration::crds::crd_object},
};

/// What a host is checked against.
pub enum Against {
    /// Only the host's files and registries.
    NoCluster,
    /// Also the cluster that the host would connect to.
    Cluster {
        /// The user to impersonate.
        user: Option<String>,
    },
}

/// What a check has found.
#[derive(Default, Serialize)]
pub struct Report {
    /// Whether no finding is an error.
    pub ok: bool,
    /// The API server that answered, if any.
    pub cluster: Option<String>,
    /// The components that load, and their digests.
    pub components: BTreeMap<String, String>,
    /// In the order of the checks.
    pub findings: Vec<Finding>,
    /// 0 without errors, 2 if one is in the flags or the configuration, else 1.
    #[serde(skip)]
    pub exit_code: u8,
}

/// One problem.
#[derive(Serialize)]
pub struct Finding {
    /// Whether it fails the check.
    pub severity: Severity,
    /// `configuration`, `component`, `grants`, `cluster`, `kinds`, `crds`, `webhooks` or `rbac`.
    pub check: &'static str,
    /// The component that the problem concerns, if any.
    pub component: Option<String>,
    /// The cause and the remedy.
    pub message: String,
}

/// Whether a finding fails the check.
#[derive(Clone, Copy, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The host or a component would not start, or would be refused a call that it needs.
    Error,
    /// The host would work, though perhaps not as intended.
    Warning,
}

/// Checks the host that `builder` would make. It goes on after a problem wherever it can.
pub async fn check(builder: &Builder, against: Against) -> Report {
    let (options, mut report) = (&builder.options, Report::default());
    report.check_options(options).await;
    let (mut namespace, mut cluster) = (offline_namespace(options).to_owned(), None);
    let mut lacks_cluster = false;
    match against {
        Against::NoCluster => {}
        Against::Cluster { .. } if options.local_cluster => report.check_local_cluster(),
        Against::Cluster { user } => match connect(options, user).await {
            Ok(Some((client, server, own))) => (namespace, cluster) = (own, Some((client, server))),
            Ok(None) => lacks_cluster = true,
            Err(error) => report.fail(error),
        },
    }
    if let Some(webhooks) = &options.webhooks
        && let Err(problem) = check_folder(webhooks, &namespace).await
    {
        report.fail(Error::Options(problem));
    }
    let survey = report.check_components(builder, &namespace).await;
    let components = &survey.loaded;
    let needs_cluster = options.election.is_some()
        || survey.has_tenants()
        || options.reviews_callers()
        || options.registers_webhooks()
        || components
            .iter()
            .any(|component| component.declaration.needs_cluster());
    if lacks_cluster && needs_cluster {
        let message = "this host needs a cluster, and none is configured; pass --kubeconfig, \
            set KUBECONFIG, or check the rest with --offline";
        report.add(Severity::Error, "cluster", None, message);
    }
    if let Some((client, server)) = cluster {
        match report
            .check_cluster(&client, &survey, options, &namespace)
            .await
        {
            Ok(()) => {
                report.cluster = Some(server);
                // As the kubeconfig's own user: a host that only uses CRDs need not read them.
                if let Ok(Some((client, ..))) = connect(options, None).await {
                    report
                        .check_webhooks(&client, components, options, &namespace)
                        .await;
                }
            }
            Err(error) => {
                let message = format!(
                    "kinds and RBAC were not checked: {error}; to do without, pass --offline"
                );
                report.add(Severity::Error, "cluster", None, message);
            }
        }
    }
    report.ok = report.exit_code == 0;
    report
}

/// A client, its server, and the host's own namespace.
async fn connect(
    options: &Options,
    user: Option<String>,
) -> Result<Option<(Client, String, String)>, Error> {
    let Some(mut config) = davit_cluster::load_config(&options.connect).await? else {
        return Ok(None);
    };
    // A pod's namespace is that of its service account.
    let of_account = user.as_deref().and_then(|user| {
        user.strip_prefix("system:serviceaccount:")?
            .split(':')
            .next()
    });
    let given = options.namespace.as_deref().or(of_account);
    let namespace = given.map_or_else(
        || davit_cluster::detect_namespace(Some(&config)),
        Into::into,
    );
    if user.is_some() {
        let auth = &mut config.auth_info;
        (
            auth.impersonate,
            auth.impersonate_uid,
            auth.impersonate_groups,
            auth.impersonate_user_extra,
        ) = (user, None, None, None);
    }
    let server = davit_cluster::server_of(&config).into();
    Ok(Some((
        Client::authenticated(config, options.client.clone(), &Metrics::default()).await?,
        server,
        namespace,
    )))
}

impl Report {
    fn add(
        &mut self,
        severity: Severity,
        check: &'static str,
        component: Option<&str>,
        message: impl Into<String>,
    ) {
        self.exit_code = self.exit_code.max((severity == Severity::Error).into());
        self.findings.push(Finding {
            severity,
            check,
            component: component.map(Into::into),
            message: message.into(),
        });
    }

    /// Records an error that would keep the host from starting.
    pub fn fail(&mut self, error: impl Into<Error>) {
        let error = error.into();
        self.add(Severity::Error, "configuration", None, text::chain(&error));
        (self.ok, self.exit_code) = (false, self.exit_code.max(error.exit_code()));
    }

    async fn check_options(&mut self, options: &Options) {
        let mut observer = FileObserver::new(options.observer_interval);
        let observed = options
            .restart_on_change
            .iter()
            .map(|path| observer.observe(path).map_err(Error::from));
        let verdicts = [
            options.validate(),
            options.manager.validate().await.map_err(Error::from),
        ];
        verdicts
            .into_iter()
            .chain(observed)
            .filter_map(Result::err)
            .for_each(|error| self.fail(error));
    }

    fn check_local_cluster(&mut self) {
        for program in ["etcd", "kube-apiserver"]
            .into_iter()
            .filter(|program| LocalCluster::find_program(program).is_none())
        {
            self.add(
                Severity::Error,
                "cluster",
                None,
                LocalClusterError::Missing(program).to_string(),
            );
        }
    }

    async fn check_components(&mut self, builder: &Builder, namespace: &str) -> Survey {
        let survey = match Survey::load(&builder.desired, &builder.options, namespace).await {
            Ok(survey)
                if survey.loaded.is_empty()
                    && survey.failed.is_empty()
                    && !survey.has_tenants() =>
            {
                let message = "there is no component to run; see --component and --config";
                self.add(Severity::Warning, "configuration", None, message);
                survey
            }
            Ok(survey) => survey,
            Err(error) => {
                self.fail(error);
                let of_flags = Desired {
                    file: None,
                    ..builder.desired.clone()
                };
                Survey::load(&of_flags, &builder.options, namespace)
                    .await
                    .unwrap_or_default()
            }
        };
        survey
            .skipped
            .iter()
            .for_each(|why| self.add(Severity::Warning, "configuration", None, why));
        survey
            .failed
            .iter()
            .for_each(|(name, error)| self.add(Severity::Error, "component", Some(name), error));
        if survey
            .tenants
            .iter()
            .any(|tenant| tenant.namespaces.iter().any(|name| name == namespace))
        {
            self.add(
                Severity::Warning,
                "configuration",
                None,
                crate::tenants::OWN_NAMESPACE_WARNING,
            );
        }
        for component in &survey.loaded {
            let name = &component.config.name;
            self.components
                .insert(name.clone(), component.digest.clone());
            if let Err(refusal) = Needs::default().add_component(component, &Scopes::default()) {
                self.add(Severity::Error, "grants", Some(name), refusal);
            }
            let serves_webhooks = builder.options.webhooks.is_some();
            for warning in component
                .config
                .warnings(&component.declaration, serves_webhooks)
            {
                self.add(Severity::Warning, "configuration", Some(name), warning);
            }
            // Only a warning: secrets are read on demand, and may be mounted only where the host
            // runs.
            for (secret, path) in component
                .config
                .secrets
                .iter()
                .filter(|(_, path)| !path.is_file())
            {
                let message = format!(
                    "the secret {} is not a file here: {}",
                    text::quoted(secret),
                    path.display()
                );
                self.add(Severity::Warning, "configuration", Some(name), message);
            }
        }
        survey
    }

    async fn check_cluster(
        &mut self,
        client: &Client,
        survey: &Survey,
        options: &Options,
        namespace: &str,
    ) -> Result<(), ApiError> {
        let components = &survey.loaded;
        // Ask this first, so that an unreachable cluster costs one timeout and gives one finding.
        let mut scopes = Scopes(reviews::served(client, "").await?);
        let permissions = components
            .iter()
            .flat_map(|component| &component.declaration.permissions);
        let mut groups: BTreeSet<_> = permissions
            .map(|permission| permission.group.as_str())
            .collect();
        groups.retain(|group| *group != "*");
        let mut discovered = BTreeSet::from([""]);
        for group in groups.into_iter().filter(|group| !group.is_empty()) {
            match reviews::served(client, group).await {
                Ok(resources) => {
                    scopes.0.extend(resources);
                    discovered.insert(group);
                }
                Err(error) => self.add(
                    Severity::Error,
                    "kinds",
                    None,
                    format!("cannot discover {group}: {error}"),
                ),
            }
        }
        let mut needs = Needs::of_host(options, namespace);
        needs.add_tenants(&survey.tenants, options, namespace);
        if survey.has_tenants() && !client.serves(&crate::tenants::resource()).await? {
            self.add(
                Severity::Error,
                "kinds",
                None,
                "the cluster does not serve Components; apply the output of `host crds`",
            );
        }
        for component in components {
            self.check_kinds(
                client,
                component,
                &scopes,
                &discovered,
                component.config.applies_crds(options),
            )
            .await;
            needs.add_webhooks(component, options);
            // Ignore an error: the findings already include it.
            let _ = needs.add_component(component, &scopes);
        }
        self.check_access(client, &needs).await
    }

    async fn check_kinds(
        &mut self,
        client: &Client,
        component: &Loaded,
        served: &Scopes,
        groups: &BTreeSet<&str>,
        applies_crds: bool,
    ) {
        let (name, declaration) = (Some(&*component.config.name), &component.declaration);
        let mut watched = BTreeMap::new();
        for watch in declaration.watches() {
            let key = (
                GroupResource::from(&watch.resource),
                &watch.resource.version,
            );
            let (_, optional) = watched.entry(key).or_insert((&watch.resource, true));
            *optional &= watch.optional;
        }
        for ((_, version), (resource, optional)) in &watched {
            let absent = format!("the cluster does not serve {resource}/{version}");
            let (severity, message) = match client.serves(resource).await {
                Ok(true) => continue,
                Ok(false)
                    if applies_crds
                        && declaration
                            .crds
                            .iter()
                            .any(|crd| crd.name() == resource.to_string()) =>
                {
                    continue;
                }
                Ok(false) if *optional => (
                    Severity::Warning,
                    format!("{absent}, so its optional watch stays empty"),
                ),
                Ok(false) => (
                    Severity::Error,
                    format!("{absent}, so the component would wait; install its CRD"),
                ),
                Err(error) => (Severity::Error, error.to_string()),
            };
            self.add(severity, "kinds", name, message);
        }
        let called = declaration
            .permissions
            .iter()
            .filter(|permission| permission.verbs.iter().any(|verb| verb.is_call()))
            .map(|permission| GroupResource::new(&permission.group, &permission.resource));
        for resource in called.collect::<BTreeSet<_>>() {
            let is_known = served.0.contains_key(&resource)
                || watched.keys().any(|(kind, _)| *kind == resource);
            if !is_known && !resource.is_wildcard() && groups.contains(&*resource.group) {
                let message = format!(
                    "the cluster does not serve {resource}, so calls to it fail; install its CRD"
                );
                self.add(Severity::Warning, "kinds", name, message);
            }
        }
    }

    /// Compares the components' CRDs with the cluster's, and looks for the webhooks' Service.
    async fn check_webhooks(
        &mut self,
        client: &Client,
        components: &[Loaded],
        options: &Options,
        namespace: &str,
    ) {
        if let Some(Endpoint::Service { name, .. }) = options
            .webhooks
            .as_ref()
            .and_then(|webhooks| webhooks.endpoint.as_ref())
            && let Err(error) = client
                .get::<serde_json::Value>(&format!(
                    "/api/v1/namespaces/{namespace}/services/{name}"
                ))
                .await
            && error.is_not_found()
        {
            let message = format!(
                "the Service {namespace}/{name} does not exist, so the API server could not reach the webhooks"
            );
            self.add(Severity::Warning, "webhooks", None, message);
        }
        for Loaded {
            config,
            declaration,
            ..
        } in components
        {
            let mut add =
                |severity, message| self.add(severity, "crds", Some(&config.name), message);
            let converted = declaration
                .conversions
                .iter()
                .map(|conversion| conversion.name());
            for name in BTreeSet::from_iter(
                declaration
                    .crds
                    .iter()
                    .map(|crd| crd.name().to_owned())
                    .chain(converted),
            ) {
                let carried = declaration.crds.iter().find(|crd| crd.name() == name);
                let differences = match crd_object(client, &name).get().await {
                    Ok(None) => vec![(Severity::Error, "does not exist".into())],
                    Ok(Some(live)) => {
                        for version in crds::unconverted(declaration, &name, &live) {
                            add(
                                Severity::Error,
                                format!(
                                    "{name} may have objects stored in {version}, which it cannot convert"
                                ),
                            );
                        }
                        carried
                            .map(|carried| crds::differences(carried, &live))
                            .unwrap_or_default()
                    }
                    Err(error) => {
                        add(
                            Severity::Warning,
                            format!("the CRD {name} was not compared: {error}"),
                        );
                        continue;
                    }
                };
                for (severity, difference) in differences {
                    let (severity, remedy) = match (carried, config.applies_crds(options)) {
                        (Some(_), true) => (Severity::Warning, "the host will apply its own"),
                        (Some(_), false) => (
                            severity,
                            "apply the output of `host crds`, or pass --apply-crds",
                        ),
                        (None, _) => (severity, "install it"),
                    };
                    add(severity, format!("the CRD {name} {difference}; {remedy}"));
                }
            }
        }
    }

    async fn check_access(&mut self, client: &Client, needs: &Needs) -> Result<(), ApiError> {
        let mut lacking = BTreeMap::<_, Vec<_>>::new();
        for access in reviews::denied(client, needs.purposes.keys()).await? {
            for purpose in &needs.purposes[access] {
                lacking
                    .entry((purpose, access.objects()))
                    .or_default()
                    .push(access.verb);
            }
        }
        for ((purpose, objects), verbs) in lacking {
            let lack = format!("the host may not {} {objects}", verbs.join(", "));
            let (severity, component, lack) = match purpose {
                Purpose::Component(name) => (Severity::Error, Some(name.as_str()), lack),
                Purpose::Host(task) => (Severity::Error, None, format!("{lack}, for {task}")),
                Purpose::RolloutRecord => (
                    Severity::Warning,
                    None,
                    format!("{lack}, so other replicas will not learn of its rollbacks"),
                ),
                Purpose::ClientCertificates => (
                    Severity::Warning,
                    None,
                    format!("{lack}, so no caller can log in with a client certificate"),
                ),
                Purpose::FindingWorkload => (
                    Severity::Warning,
                    None,
                    format!("{lack}, so its own events will not name its workload"),
                ),
            };
            self.add(
                severity,
                "rbac",
                component,
                format!("{lack}; apply the output of `host rbac`"),
            );
        }
        Ok(())
    }
}
