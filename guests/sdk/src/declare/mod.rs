//! What `setup` builds. These types serialize as the host's declaration, and keep the closures beside it.

mod controller;
mod permission;
mod watch;

use serde::Serialize;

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
    /// A component that still needs a controller.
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

    /// Allows HTTP to `host`, `host:port` or `*.domain`. Without a port, only the scheme's own.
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

    /// Runs `setup`, and reports what its builders could not.
    pub(crate) fn build(setup: impl FnOnce(&Setup) -> Result<Self>, host: Host) -> Result<Self> {
        let component = setup(&Setup { host })?;
        match component
            .controllers
            .iter()
            .find_map(|it| Some((&it.name, it.mistake?)))
        {
            Some((name, mistake)) => Err(Error::new(format!("the controller `{name}` {mistake}"))),
            None => Ok(component),
        }
    }

    pub(crate) fn context<'a>(&'a self, controller: &str, host: Host<'a>) -> Result<Context<'a>> {
        match self.controllers.iter().find(|it| it.name == controller) {
            Some(controller) => Ok(Context {
                setup: Setup { host },
                controller,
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
