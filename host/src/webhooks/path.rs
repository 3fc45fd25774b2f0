//! The path of a webhook: `/VERB/COMPONENT/NAME`.

use std::fmt;

use davit_core::guest::declaration::WebhookType;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WebhookPath<'a> {
    /// `None` for a conversion.
    pub(crate) type_: Option<WebhookType>,
    pub(crate) component: &'a str,
    /// The webhook's declared name, or the name of the CRD.
    pub(crate) name: &'a str,
}

impl<'a> WebhookPath<'a> {
    /// Ignores what comes before the last three parts, such as the path of `--webhook-url`.
    pub(crate) fn parse(path: &'a str) -> Option<Self> {
        let mut parts = path.rsplit('/');
        let (name, component) = (parts.next()?, parts.next()?);
        let type_ = match parts.next()? {
            "mutate" => Some(WebhookType::Mutating),
            "validate" => Some(WebhookType::Validating),
            "convert" => None,
            _ => return None,
        };
        Some(Self {
            type_,
            component,
            name,
        })
    }

    pub(crate) fn of_client_config(config: &'a Value) -> Option<Self> {
        Self::parse(
            config["url"]
                .as_str()
                .or(config["service"]["path"].as_str())?,
        )
    }
}

impl fmt::Display for WebhookPath<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = self.type_.map_or("convert", WebhookType::verb);
        write!(f, "/{verb}/{}/{}", self.component, self.name)
    }
}
