//! What `setup` builds. These types serialize to the declaration that the host reads. They also
//! hold the guest's closures, which are not serialized.

mod controller;
mod permission;
mod watch;

use serde::Serialize;

#[cfg(not(target_family = "wasm"))]
pub(crate) use self::watch::Trigger;
pub(crate) use self::watch::WatchSpec;
pub use self::{
    controller::{Controller, Watchdog},
    permission::{Permission, Verb},
    watch::{Change, Watch},
};
use crate::{Check, Context, Error, Host, Metric, Result, Setup, http::Url};

/// Everything that a guest asks of the host. A lone [`Controller`] converts into one.
#[derive(Default, Serialize)]
#[must_use]
pub struct Component {
    pub(crate) controllers: Vec<Controller>,
    pub(crate) permissions: Vec<Permission>,
    pub(crate) hosts: Vec<String>,
    pub(crate) checks: Vec<Check>,
    pub(crate) metrics: Vec<Metric>,
}

impl Component {
    /// An empty component. Add at least one controller.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a controller. Its permissions hold for the whole component.
    pub fn controller(mut self, mut controller: Controller) -> Self {
        for permission in controller.permissions.drain(..) {
            if !self.permissions.contains(&permission) {
                self.permissions.push(permission);
            }
        }
        self.controllers.push(controller);
        self
    }

    /// Allows HTTP to `host`, `host:port` or `*.domain`. Without a port, only the scheme's default
    /// port is allowed.
    pub fn host(mut self, pattern: impl Into<String>) -> Self {
        self.hosts.push(pattern.into());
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
        match component
            .controllers
            .iter()
            .find_map(|controller| Some((&controller.name, controller.mistake?)))
        {
            Some((name, mistake)) => Err(Error::new(format!("the controller `{name}` {mistake}"))),
            None => Ok(component),
        }
    }

    pub(crate) fn context<'a>(&'a self, controller: &str, host: Host<'a>) -> Result<Context<'a>> {
        match self
            .controllers
            .iter()
            .find(|known| known.name == controller)
        {
            Some(controller) => Ok(Context {
                setup: Setup { host },
                controller,
                responses: Default::default(),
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
