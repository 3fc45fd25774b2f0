//! Reads the values that entries of `components` and `tenants` have in common, with errors that
//! name the line and the key.

use std::{collections::BTreeMap, path::Path};

use davit_core::guest::{grants::Grant, limits::Limits};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_saphyr::Spanned;

use super::{
    grants::GrantLine,
    limits::{self, LimitKey},
    yaml,
};
use crate::{VerifyKey, units};

/// A scalar as it is written, and where.
pub(super) type Scalar = Spanned<String>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct VerifyEntry {
    /// Only artifacts that cosign has signed with one of these run. Each is a public key in PEM, or the path of one.
    #[schemars(with = "Vec<String>", length(min = 1))]
    keys: Spanned<Vec<Scalar>>,
}

/// An entry's position in the file, for error messages and relative paths.
pub(super) struct EntryContext<'a> {
    pub(super) list: &'static str,
    pub(super) index: usize,
    pub(super) text: &'a str,
    pub(super) base: &'a Path,
}

impl EntryContext<'_> {
    pub(super) fn key(&self, key: &str) -> String {
        format!("{}[{}].{key}", self.list, self.index)
    }

    pub(super) fn error_at(
        &self,
        place: serde_saphyr::Location,
        key: &str,
        problem: &str,
    ) -> String {
        yaml::error_at(place, &self.key(key), problem)
    }

    pub(super) fn each<T>(
        &self,
        key: &str,
        list: &[Scalar],
        mut parse: impl FnMut(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        list.iter()
            .map(|item| self.read(key, item, &mut parse))
            .collect()
    }

    pub(super) fn grants(
        &self,
        key: &str,
        lines: Vec<Spanned<GrantLine>>,
    ) -> Result<Vec<Grant>, String> {
        let grant = |(index, line): (usize, Spanned<GrantLine>)| {
            line.value.convert().map_err(|problem| {
                self.error_at(line.defined, &format!("{key}[{index}]"), &problem)
            })
        };
        lines.into_iter().enumerate().map(grant).collect()
    }

    pub(super) fn limits(
        &self,
        written: Option<BTreeMap<LimitKey, Option<Scalar>>>,
    ) -> Result<Limits, String> {
        let mut set = Limits::default();
        for (LimitKey(limit), value) in written.into_iter().flatten() {
            self.optional(
                &format!("limits.{}", limit.name()),
                value.as_ref(),
                |text| {
                    limits::check_own(limit)?;
                    Ok(set.set(limit, units::parse_limit(limit, text)?)?)
                },
            )?;
        }
        Ok(set)
    }

    pub(super) fn verify_keys(
        &self,
        verify: Option<VerifyEntry>,
    ) -> Result<Vec<VerifyKey>, String> {
        let Some(VerifyEntry { keys }) = verify else {
            return Ok(Vec::new());
        };
        if keys.value.is_empty() {
            return Err(self.error_at(
                keys.defined,
                "verify.keys",
                "the list is empty; name at least one key",
            ));
        }
        self.each("verify.keys", &keys.value, |text| {
            Ok(if text.contains("-----BEGIN") {
                text.parse()?
            } else {
                VerifyKey::read(&self.base.join(text))?
            })
        })
    }

    pub(super) fn read<T>(
        &self,
        key: &str,
        scalar: &Scalar,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        parse(scalar.value.trim())
            .map_err(|problem| yaml::error_at(scalar.defined, &self.key(key), &problem))
    }

    pub(super) fn optional<T>(
        &self,
        key: &str,
        scalar: Option<&Scalar>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        scalar
            .map(|scalar| self.read(key, scalar, parse))
            .transpose()
    }
}
