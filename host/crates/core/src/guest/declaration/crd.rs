//! A CustomResourceDefinition that a component carries.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    ConversionDeclaration,
    validate::{Validation, at, each, require},
};
use crate::check_dns_name;

/// A CustomResourceDefinition of `apiextensions.k8s.io/v1`. Only its name and `spec` are used.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(transparent)]
pub struct Crd(Map<String, Value>);

impl Crd {
    /// `PLURAL.GROUP`.
    pub fn name(&self) -> &str {
        let name = self
            .0
            .get("metadata")
            .and_then(|metadata| metadata["name"].as_str());
        name.unwrap_or_default()
    }

    /// Its `spec`.
    pub fn spec(&self) -> &Value {
        self.0.get("spec").unwrap_or(&Value::Null)
    }

    /// The entries of `spec.versions`.
    pub fn versions(&self) -> &[Value] {
        self.spec()["versions"]
            .as_array()
            .map_or(&[], Vec::as_slice)
    }

    /// Checks what the host relies on. The API server checks the rest.
    pub(super) fn validate(&self, conversions: &[ConversionDeclaration]) -> Validation {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (plural, group) = (
            text(&self.spec()["names"]["plural"]),
            text(&self.spec()["group"]),
        );
        at("metadata.name", check_dns_name("name", self.name()))?;
        require(
            "metadata.name",
            self.name() == format!("{plural}.{group}"),
            "the name is `spec.names.plural`, a dot and `spec.group`",
        )?;
        let conversion = conversions
            .iter()
            .find(|conversion| conversion.name() == self.name());
        each("spec.versions", self.versions(), |version| {
            let name = text(&version["name"]);
            at("name", check_dns_name("version", &name))?;
            require(
                "name",
                conversion.is_none_or(|conversion| conversion.versions.contains(&name)),
                "the kind's conversion lacks this version",
            )
        })?;
        let stored = self
            .versions()
            .iter()
            .filter(|version| version["storage"] == true);
        require(
            "spec.versions",
            stored.count() == 1,
            "exactly one version has `storage: true`",
        )
    }
}
