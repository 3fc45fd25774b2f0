//! Names that suit cargo, Rust and Kubernetes at once.

use std::path::Path;

use davit_core::text::{check_namespace, quoted};

/// The standard crates, and those that a project depends on.
const CRATES: &str = "alloc core proc-macro std test davit-guest k8s-openapi kube schemars serde \
    serde-json serde-saphyr";
/// Type names that the generated file or its macros already use, so a kind cannot have them.
const TYPES: &str = "Box Clone Conditions CustomResource Debug Default Deserialize JsonSchema \
    Option Result Self \
                     Serialize String Vec";

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

fn is_dns_label(text: &str) -> bool {
    check_namespace(text).is_ok()
}

/// The name of the project in `folder`. It is also used as a crate name, a component name and a
/// label value.
pub(super) fn project(folder: &Path) -> Result<&str, String> {
    let name = folder.file_name().unwrap_or(folder.as_os_str());
    let is_valid =
        |name: &&str| name.starts_with(|c: char| c.is_ascii_lowercase()) && is_dns_label(name);
    match name.to_str().filter(is_valid) {
        Some(name) if is_among(CRATES, name) => Err(format!(
            "the name {} is that of a crate that the project uses; choose another",
            quoted(name)
        )),
        Some(name) => Ok(name),
        None => Err(format!(
            "the name {} must be 1 to 63 lower-case letters, digits or '-', \
             start with a letter and not end with '-', \
             as in my-controller",
            quoted(&name.to_string_lossy())
        )),
    }
}

pub(super) fn parse_kind(text: &str) -> Result<String, String> {
    // Kubernetes appends "List" to the kind, and the result must fit in 63 characters.
    let fits = text.len() <= 59 && text.chars().all(|c| c.is_ascii_alphanumeric());
    if !fits || !text.starts_with(|c: char| c.is_ascii_uppercase()) {
        return Err(
            "write up to 59 letters and digits, starting with a capital, as in BackupPlan".into(),
        );
    }
    if is_among(TYPES, text) {
        return Err("Rust or the SDK uses that name; choose another".into());
    }
    Ok(text.into())
}

pub(super) fn parse_group(text: &str) -> Result<String, String> {
    if !text.contains('.') || !text.split('.').all(is_dns_label) {
        return Err(
            "write a domain in lower case with at least one dot, as in ops.example.com".into(),
        );
    }
    if [".k8s.io", ".kubernetes.io"]
        .iter()
        .any(|suffix| format!(".{text}").ends_with(suffix))
    {
        return Err("that domain is reserved for Kubernetes itself; use one of yours".into());
    }
    Ok(text.into())
}

/// A custom resource's names.
pub(super) struct Resource {
    pub(super) kind: String,
    pub(super) group: String,
    pub(super) singular: String,
    pub(super) plural: String,
}

impl Resource {
    pub(super) fn new(kind: String, group: String) -> Result<Self, String> {
        let singular = kind.to_ascii_lowercase();
        let plural = match singular.strip_suffix('y') {
            Some(stem) if !stem.ends_with(['a', 'e', 'i', 'o', 'u']) => format!("{stem}ies"),
            _ if ["s", "x", "z", "ch", "sh"]
                .iter()
                .any(|ending| singular.ends_with(ending)) =>
            {
                format!("{singular}es")
            }
            _ => format!("{singular}s"),
        };
        if plural.len() + 1 + group.len() > 253 {
            return Err(
                "--kind and --group make a CRD name of more than 253 characters; shorten one"
                    .into(),
            );
        }
        Ok(Self {
            kind,
            group,
            singular,
            plural,
        })
    }
}
