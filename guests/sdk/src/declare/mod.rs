//! What `setup` builds. These types serialize to the declaration that the host reads. They also
//! hold the guest's closures, which are not serialized.

mod controller;
mod conversion;
mod crd;
mod permission;
mod watch;
mod webhook;

use serde::Serialize;

#[cfg(not(target_family = "wasm"))]
pub(crate) use self::watch::Trigger;
pub(crate) use self::watch::WatchSpec;
pub use self::{
    controller::{Controller, Watchdog},
    conversion::Conversion,
    crd::Crd,
    permission::{Permission, Verb},
    watch::{Change, Watch},
    webhook::Webhook,
};
use crate::{Check, Context, Error, Host, Metric, Result, Setup, http::Url};

/// Everything that a guest asks of the host. A lone [`Controller`] converts into one.
#[derive(Default, Serialize)]
#[must_use]
pub struct Component {
    pub(crate) controllers: Vec<Controller>,
    // Left out when empty, so that a guest without them still loads in a host of 0.1.0.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) webhooks: Vec<Webhook>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) conversions: Vec<Conversion>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) crds: Vec<Crd>,
    pub(crate) permissions: Vec<Permission>,
    pub(crate) hosts: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instances: Option<&'static str>,
    pub(crate) checks: Vec<Check>,
    pub(crate) metrics: Vec<Metric>,
}

impl Component {
    /// An empty component. Add at least one controller, webhook or conversion.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a controller. Its permissions hold for the whole component.
    pub fn controller(mut self, mut controller: Controller) -> Self {
        self.take_permissions(&mut controller);
        self.controllers.push(controller);
        self
    }

    /// Adds an admission webhook. Mutating ones run in the order in which they are added.
    pub fn webhook(mut self, mut webhook: Webhook) -> Self {
        self.take_permissions(&mut webhook.scope);
        self.webhooks.push(webhook);
        self
    }

    /// Adds the conversion between the versions of a custom resource.
    pub fn conversion<Hub>(mut self, conversion: Conversion<Hub>) -> Self {
        self.conversions.push(conversion.untyped());
        self
    }

    /// Carries a CRD, for `host crds`, `host check` and `--apply-crds`.
    pub fn crd(mut self, crd: Crd) -> Self {
        self.crds.push(crd);
        self
    }

    fn take_permissions(&mut self, controller: &mut Controller) {
        for permission in controller.permissions.drain(..) {
            if !self.permissions.contains(&permission) {
                self.permissions.push(permission);
            }
        }
    }

    /// Each controller, and what stands in for one in the calls of each webhook and conversion.
    pub(crate) fn scopes(&self) -> impl Iterator<Item = &Controller> {
        let of_webhooks = self.webhooks.iter().map(|webhook| &webhook.scope);
        let of_conversions = self.conversions.iter().map(|conversion| &conversion.scope);
        self.controllers
            .iter()
            .chain(of_webhooks)
            .chain(of_conversions)
    }

    /// Allows HTTP to `host`, `host:port` or `*.domain`. Without a port, only the scheme's default
    /// port is allowed.
    pub fn host(mut self, pattern: impl Into<String>) -> Self {
        self.hosts.push(pattern.into());
        self
    }

    /// Lets controllers share instances, and likewise filters and indexes, and webhooks. One of each
    /// kind stays when it is unused. This is for guests that are large or slow to start.
    pub fn shared_instances(mut self) -> Self {
        self.instances = Some("shared");
        self
    }

    /// Runs all syncs and filters in turn in one instance, whose memory can so hold state. If that
    /// instance is lost, a new one starts and every key is queued.
    pub fn single_instance(mut self) -> Self {
        self.instances = Some("single");
        self
    }

    /// Allows HTTP to the host and port of this URL.
    pub fn host_of(self, url: &str) -> Result<Self> {
        Ok(self.host(Url::parse(url)?.authority().to_ascii_lowercase()))
    }

    /// Declares a health check.
    pub fn check(mut self, check: Check) -> Self {
        self.checks.push(check);
        self
    }

    /// Declares a metric.
    pub fn metric(mut self, metric: Metric) -> Self {
        self.metrics.push(metric);
        self
    }

    /// Runs `setup`, and returns any mistake that a builder method recorded but could not return.
    pub(crate) fn build(setup: impl FnOnce(&Setup) -> Result<Self>, host: Host) -> Result<Self> {
        let component = setup(&Setup { host })?;
        let mistake = component
            .scopes()
            .find_map(|controller| Some((&controller.name, controller.mistake?)));
        match mistake {
            Some((name, mistake)) => Err(Error::new(format!("the controller `{name}` {mistake}"))),
            None => Ok(component),
        }
    }

    pub(crate) fn context<'a>(&'a self, controller: &str, host: Host<'a>) -> Result<Context<'a>> {
        match self.scopes().find(|known| known.name == controller) {
            Some(controller) => Ok(Context {
                setup: Setup { host },
                controller,
                responses: Default::default(),
                request: None,
            }),
            None => Err(Error::new(format!(
                "`setup` declares no controller named `{controller}`"
            ))),
        }
    }
}

impl From<Controller> for Component {
    fn from(controller: Controller) -> Self {
        Self::new().controller(controller)
    }
}

impl From<Webhook> for Component {
    fn from(webhook: Webhook) -> Self {
        Self::new().webhook(webhook)
    }
}
