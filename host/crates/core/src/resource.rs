//! Kinds of API object, and the rules that keep their names safe in a URL.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::text::quoted;

/// A kind of object and where the API server keeps it.
#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct ResourceType {
    /// The API group; empty for the core group.
    #[serde(default)]
    pub group: String,
    /// The version within the group, such as `v1`.
    pub version: String,
    /// The kind, such as `ConfigMap`.
    pub kind: String,
    /// The resource name that URLs and RBAC use, such as `configmaps`.
    pub plural: String,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
}

impl ResourceType {
    /// A namespaced kind. `api_version` is as in a manifest: `v1` or `apps/v1`.
    pub fn namespaced(api_version: &str, kind: &str, plural: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self {
            group: group.into(),
            version: version.into(),
            kind: kind.into(),
            plural: plural.into(),
            namespaced: true,
        }
    }

    /// A kind whose objects have no namespace.
    pub fn cluster_scoped(api_version: &str, kind: &str, plural: &str) -> Self {
        Self {
            namespaced: false,
            ..Self::namespaced(api_version, kind, plural)
        }
    }

    /// The `apiVersion` of its objects.
    pub fn api_version(&self) -> String {
        match self.group.as_str() {
            "" => self.version.clone(),
            group => format!("{group}/{}", self.version),
        }
    }

    /// Whether both name the same stored objects, in whichever version.
    pub(crate) fn same_objects(&self, other: &Self) -> bool {
        self.group == other.group && self.plural == other.plural
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        if !self.group.is_empty() {
            check_dns_name("group", &self.group)?;
        }
        check_dns_name("version", &self.version)?;
        check_dns_name("plural", &self.plural)?;
        // The API server reads these as verbs, and the next segment as the resource.
        if ["watch", "proxy"].contains(&self.plural.as_str()) {
            return Err(format!(
                "plural {} is reserved by the API server",
                quoted(&self.plural)
            ));
        }
        check_dns_name("kind", &self.kind.to_ascii_lowercase())
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group.as_str() {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}

/// Refuses anything but lower-case letters, digits, `-` and `.`, with a letter or digit at each end
/// of each part.
pub fn check_dns_name(what: &str, text: &str) -> Result<(), String> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(plain)
            && part.ends_with(plain)
            && part.chars().all(|c| plain(c) || c == '-')
    };
    if text.len() <= 253 && text.split('.').all(is_part) {
        Ok(())
    } else {
        Err(format!(
            "{what} {} must be 1 to 253 lower-case letters, digits, '-' or '.', with a letter or \
             digit at each end and beside each '.'",
            quoted(text)
        ))
    }
}

/// The server sets no limit on the names of some kinds, such as ClusterRoles. Ours bounds memory.
pub(crate) const MAX_OBJECT_NAME_BYTES: usize = 1024;

/// A name in a permission or a grant. Signers and users are no objects, and have
/// names such as `example.com/*`.
pub(crate) fn check_rule_name(name: &str, has_only_calls: bool) -> Result<(), String> {
    let fits = (1..=MAX_OBJECT_NAME_BYTES).contains(&name.len());
    if !has_only_calls && fits && !name.contains(char::is_control) {
        return Ok(());
    }
    check_object_name(name)
}

/// Object names are freer than DNS names (`system:node`, `a#b?c`), but never more than one path
/// segment.
pub(crate) fn check_object_name(name: &str) -> Result<(), String> {
    let unsafe_char = |c: char| c.is_control() || matches!(c, '/' | '%');
    if matches!(name, "" | "." | "..")
        || name.len() > MAX_OBJECT_NAME_BYTES
        || name.contains(unsafe_char)
    {
        Err(format!(
            "name {} must be 1 to {MAX_OBJECT_NAME_BYTES} bytes, neither '.' nor '..', and free of \
             '/', '%' and control characters",
            quoted(name)
        ))
    } else {
        Ok(())
    }
}
