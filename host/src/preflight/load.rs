//! Loads each component and runs its `setup` once, to get its declaration.

use std::sync::Arc;

use davit_core::guest::declaration::Declaration;

use crate::{
    Builder, ComponentConfig, Error, Options,
    components::SetupRunner,
    config::{self, Desired, Tenant},
    environment::Environment,
    sources::fetch_once,
};

/// A component whose `setup` has passed.
pub struct Loaded {
    /// Its settings.
    pub config: ComponentConfig,
    /// The digest of its file.
    pub digest: String,
    /// The version of `davit:controller` that it was built against.
    pub wit_version: String,
    /// What it declared.
    pub declaration: Declaration,
}

/// The components of a host, each loaded or with the reason why not.
#[derive(Default)]
pub struct Survey {
    /// In the order of the configuration.
    pub loaded: Vec<Loaded>,
    /// The names and errors of the components that did not load.
    pub failed: Vec<(String, String)>,
    /// Files of a directory that a run would leave out, and why.
    pub skipped: Vec<String>,
    pub(super) tenants: Vec<Tenant>,
}

impl Survey {
    /// Loads the components of `builder`. With no namespace given, the host's is `default`.
    pub async fn of(builder: &Builder) -> Result<Self, Error> {
        builder.options.validate()?;
        Self::load(
            &builder.desired,
            &builder.options,
            offline_namespace(&builder.options),
        )
        .await
    }

    /// Whether the configuration accepts Component resources.
    pub fn has_tenants(&self) -> bool {
        !self.tenants.is_empty()
    }

    pub(super) async fn load(
        desired: &Desired,
        options: &Options,
        namespace: &str,
    ) -> Result<Self, Error> {
        let expansion = config::expand(desired).await?;
        let skipped = expansion
            .skipped
            .iter()
            .map(|(file, why)| format!("{} is left out: {why}", file.display()));
        let mut survey = Self {
            skipped: skipped.collect(),
            tenants: expansion.configured.tenants,
            ..Self::default()
        };
        let environment = Arc::new(Environment::of_command(options, namespace));
        let runner = SetupRunner::new(environment.clone())?;
        for config in expansion.configured.components {
            let set_up = async {
                runner
                    .set_up(&config, fetch_once(&config, &environment).await?)
                    .await
            };
            match set_up.await {
                Ok(guest) => survey.loaded.push(Loaded {
                    config,
                    digest: guest.code().digest().into(),
                    wit_version: guest.code().wit_version().into(),
                    declaration: guest.declaration().clone(),
                }),
                Err(error) => survey.failed.push((config.name, error)),
            }
        }
        Ok(survey)
    }
}

/// Ignores the kubeconfig, so that the result is the same on every machine.
pub(super) fn offline_namespace(options: &Options) -> &str {
    options.namespace.as_deref().unwrap_or("default")
}
