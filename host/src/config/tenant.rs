//! One entry of `tenants`: where Components are accepted, and the most that they may do.
//!
//! The comments on the entry's fields are the descriptions in `docs/config.schema.json`.

use std::collections::BTreeMap;

use davit_core::{
    guest::{grants::Grant, limits::Limits},
    text,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_saphyr::Spanned;

use super::{
    Source,
    entry::{EntryContext, Scalar, VerifyEntry},
    grants::GrantLine,
    limits::{self, LimitKey},
};
use crate::VerifyKey;

const DEFAULT_MAX_COMPONENTS: usize = 100;
/// In `actsIn` and in a Component's `namespaces`.
pub(crate) const ALL_NAMESPACES: &str = "*";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tenant {
    pub(crate) namespaces: Vec<String>,
    pub(crate) sources: Vec<SourcePattern>,
    pub(crate) grants: Vec<Grant>,
    pub(crate) cluster_grants: Vec<Grant>,
    pub(crate) acts_in: Vec<String>,
    pub(crate) crds: Vec<String>,
    pub(crate) limits: Limits,
    pub(crate) max_components: usize,
    pub(crate) verify: Vec<VerifyKey>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct TenantEntry {
    /// The namespaces in which Components are accepted.
    #[schemars(with = "Vec<String>", length(min = 1))]
    namespaces: Spanned<Vec<Scalar>>,
    /// The oci:// references that a Component may name. One that ends in /* covers all repositories below it, and one that ends in :* all tags and digests of a repository.
    #[schemars(with = "Vec<String>", length(min = 1))]
    sources: Spanned<Vec<Scalar>>,
    /// The most that a Component may declare, within the namespaces that it acts in; [] for nothing.
    #[schemars(with = "Vec<GrantLine>")]
    grants: Vec<Spanned<GrantLine>>,
    /// What a Component may declare on cluster-scoped kinds. By default nothing.
    #[schemars(with = "Option<Vec<GrantLine>>")]
    cluster_grants: Option<Vec<Spanned<GrantLine>>>,
    /// Further namespaces that a Component may ask to act in, or * for the whole cluster. By default none.
    #[schemars(with = "Option<Vec<String>>")]
    acts_in: Option<Vec<Scalar>>,
    /// The names of the CRDs that a Component may have the host apply. By default none.
    #[schemars(with = "Option<Vec<String>>")]
    crds: Option<Vec<Scalar>>,
    /// The limits of each Component, which it can only lower. By default the host's.
    #[serde(default)]
    #[schemars(schema_with = "limits::schema")]
    limits: Option<BTreeMap<LimitKey, Option<Scalar>>>,
    /// How many Components each of the namespaces may have. By default 100.
    #[schemars(with = "Option<u32>")]
    max_components: Option<Scalar>,
    /// Replaces the keys of --verify-key.
    #[serde(default, deserialize_with = "super::file::present")]
    #[schemars(with = "VerifyEntry")]
    verify: Option<VerifyEntry>,
}

impl TenantEntry {
    /// `taken` has the namespaces of the entries before this one.
    pub(super) fn convert(
        self,
        context: &EntryContext<'_>,
        taken: &mut Vec<String>,
    ) -> Result<Tenant, String> {
        for (key, list) in [("namespaces", &self.namespaces), ("sources", &self.sources)] {
            if list.value.is_empty() {
                return Err(context.error_at(
                    list.defined,
                    key,
                    "the list is empty; name at least one",
                ));
            }
        }
        let namespaces = context.each("namespaces", &self.namespaces.value, |name| {
            text::check_namespace(name)?;
            if taken.iter().any(|other| other == name) {
                return Err(format!(
                    "{name} is listed twice; a namespace belongs to one tenant"
                ));
            }
            taken.push(name.into());
            Ok(name.to_owned())
        })?;
        let count = |text: &str| text.parse().map_err(|_| "write a whole number".to_owned());
        Ok(Tenant {
            namespaces,
            sources: context.each("sources", &self.sources.value, SourcePattern::parse)?,
            grants: context.grants("grants", self.grants)?,
            cluster_grants: context
                .grants("clusterGrants", self.cluster_grants.unwrap_or_default())?,
            acts_in: context.each("actsIn", &self.acts_in.unwrap_or_default(), |name| {
                (name == ALL_NAMESPACES)
                    .then_some(())
                    .map_or_else(|| text::check_namespace(name), Ok)
                    .map(|()| name.into())
            })?,
            crds: context.each("crds", &self.crds.unwrap_or_default(), |name| {
                davit_core::check_dns_name("a CRD's name", name).map(|()| name.into())
            })?,
            limits: context.limits(self.limits)?,
            max_components: context
                .optional("maxComponents", self.max_components.as_ref(), count)?
                .unwrap_or(DEFAULT_MAX_COMPONENTS),
            verify: context.verify_keys(self.verify)?,
        })
    }
}

impl Tenant {
    pub(crate) fn acts_everywhere(&self) -> bool {
        self.acts_in
            .iter()
            .any(|namespace| namespace == ALL_NAMESPACES)
    }
}

/// Some artifacts, as `sources` names them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SourcePattern {
    pub(crate) text: String,
    form: Form,
}

#[derive(Clone, Debug, PartialEq)]
enum Form {
    /// `REGISTRY/` or `REGISTRY/PATH/`.
    Below(String),
    /// `REGISTRY/REPOSITORY`.
    Repository(String),
    Exactly(Source),
}

fn repository_of(source: &Source) -> Option<String> {
    let Source::Oci(reference) = source else {
        return None;
    };
    Some(format!(
        "{}/{}",
        reference.0.registry(),
        reference.0.repository()
    ))
}

impl SourcePattern {
    fn parse(text: &str) -> Result<Self, String> {
        let repository = |example: &str| {
            let source = example.parse::<Source>().map_err(String::from);
            let hint =
                "a tenant's source is oci://REGISTRY/REPOSITORY:TAG, or ends in :* or /* instead";
            // The error would quote the example, and not what was written.
            let source =
                source.map_err(|error| if example == text { error } else { hint.into() })?;
            repository_of(&source).ok_or_else(|| hint.to_owned())
        };
        let form = if let Some(start) = text.strip_suffix("/*") {
            // Two parts, or Docker Hub's `library/` would be put before the only one.
            Form::Below(
                repository(&format!("{start}/x/x:x"))?
                    .strip_suffix("x/x")
                    .unwrap_or_default()
                    .into(),
            )
        } else if let Some(start) = text.strip_suffix(":*") {
            Form::Repository(repository(&format!("{start}:x"))?)
        } else {
            repository(text)?;
            Form::Exactly(text.parse()?)
        };
        Ok(Self {
            text: text.into(),
            form,
        })
    }

    pub(crate) fn matches(&self, source: &Source) -> bool {
        match &self.form {
            Form::Below(start) => {
                repository_of(source).is_some_and(|repository| repository.starts_with(start))
            }
            Form::Repository(own) => repository_of(source).as_ref() == Some(own),
            Form::Exactly(own) => own == source,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_whole_parts_of_a_reference_and_never_a_file() {
        let pinned = format!("oci://r.example/team/web@sha256:{}", "a".repeat(64));
        for (pattern, source, is_match) in [
            ("oci://r.example/*", "oci://r.example/web:1", true),
            ("oci://r.example/*", "oci://r.example.org/web:1", false),
            ("oci://r.example/*", "oci://r.example:5000/web:1", false),
            ("oci://r.example/*", "r.example/web", false),
            ("oci://r.example/team/*", "oci://r.example/team/a/b:1", true),
            ("oci://r.example/team/*", "oci://r.example/team:1", false),
            (
                "oci://r.example/team/*",
                "oci://r.example/team-b/web:1",
                false,
            ),
            ("oci://r.example/team/web:*", &pinned, true),
            (
                "oci://r.example/team/web:*",
                "oci://r.example/team/web/more:1",
                false,
            ),
            ("oci://r.example/web:1", "oci://r.example/web:1", true),
            ("oci://r.example/web:1", "oci://r.example/web:10", false),
            ("oci://docker.io/*", "oci://docker.io/team/web:1", true),
        ] {
            assert_eq!(
                SourcePattern::parse(pattern)
                    .unwrap()
                    .matches(&source.parse().unwrap()),
                is_match,
                "{pattern} {source}"
            );
        }
        for pattern in [
            "*",
            "/guests/*",
            "web.wasm",
            "oci://*",
            "oci://r.example/te*",
            "oci://*.example/*",
            "oci://r.example:*",
        ] {
            assert!(SourcePattern::parse(pattern).is_err(), "{pattern}");
        }
    }
}
