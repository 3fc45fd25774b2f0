//! A component's webhooks in `/status`.

use davit_core::guest::declaration::WebhookType;
use serde::Serialize;

use crate::webhooks::{path::WebhookPath, set::Webhooks};

#[derive(Serialize)]
pub(super) struct WebhookStatus {
    name: String,
    #[serde(rename = "type")]
    type_: &'static str,
    /// Also the label `webhook` of its metrics.
    path: String,
}

impl WebhookStatus {
    pub(super) fn all_of(webhooks: &Webhooks) -> Vec<Self> {
        let admission = webhooks.admission.iter().map(|webhook| {
            (
                Some(webhook.declaration.type_),
                webhook.declaration.name.clone(),
            )
        });
        let conversions = webhooks
            .conversions
            .iter()
            .map(|conversion| (None, conversion.declaration.name()));
        let status = |(type_, name): (_, String)| Self {
            path: WebhookPath {
                type_,
                component: &webhooks.component,
                name: &name,
            }
            .to_string(),
            type_: match type_ {
                Some(WebhookType::Mutating) => "mutating",
                Some(WebhookType::Validating) => "validating",
                None => "conversion",
            },
            name,
        };
        admission.chain(conversions).map(status).collect()
    }
}
