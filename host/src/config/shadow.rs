//! A component's `shadow`: whether a candidate must pass a shadow run, and within which limits.

use std::{fmt, time::Duration};

use davit_core::text::quoted;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::units::parse_positive_duration;

/// Whether a component's candidates get a shadow run.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Shadow {
    /// As the host's [`shadow`](crate::Options::shadow) says, with the default limits.
    #[default]
    AsHost,
    /// No.
    Off,
    /// Yes, with these limits.
    On(ShadowLimits),
}

/// What a candidate may do differently from the serving revision, and still take over.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ShadowLimits {
    /// Objects that are created or updated; 10% by default.
    pub max_changed: Allowance,
    /// Objects that are deleted; none by default.
    pub max_deleted: Allowance,
    /// Keys that fail or are inconclusive; none by default.
    pub max_failed: Allowance,
    /// After this time, the keys that are left are inconclusive; 10 min by default.
    pub timeout: Duration,
}

impl Default for ShadowLimits {
    fn default() -> Self {
        Self {
            max_changed: Allowance::Percent(10.0),
            max_deleted: Allowance::Count(0),
            max_failed: Allowance::Count(0),
            timeout: Duration::from_secs(600),
        }
    }
}

/// How many of something a shadow run may find.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Allowance {
    /// This many.
    Count(usize),
    /// This share of the keys that were run, rounded up. A key can write several objects, so more
    /// than 100 makes sense.
    Percent(f64),
}

impl Allowance {
    pub(crate) fn of(self, keys: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (percent * keys as f64 / 100.0).ceil() as usize,
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let allowance = match text.strip_suffix('%') {
            Some(number) => (number.trim().parse().ok())
                .filter(|percent: &f64| percent.is_finite() && *percent >= 0.0)
                .map(Self::Percent),
            None => text
                .strip_suffix(".0")
                .unwrap_or(text)
                .parse()
                .ok()
                .map(Self::Count),
        };
        allowance.ok_or_else(|| "write a whole number, or a share of the keys such as 10%".into())
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl Shadow {
    /// The limits that apply, or `None` if there is no shadow run.
    pub(crate) fn limits(&self, is_on_in_host: bool) -> Option<ShadowLimits> {
        match self {
            Self::AsHost => is_on_in_host.then(ShadowLimits::default),
            Self::Off => None,
            Self::On(limits) => Some(limits.clone()),
        }
    }

    /// Reads the value of the key `shadow`.
    pub(super) fn parse(value: &Value) -> Result<Self, String> {
        let text = |value: &Value| {
            value
                .as_str()
                .map_or(value.to_string(), |text| text.trim().into())
        };
        let mut limits = ShadowLimits::default();
        let Value::Object(fields) = value else {
            let is_on = super::file::parse_switch(&text(value));
            let is_on =
                is_on.map_err(|_| "write true, false, or limits such as {maxChanged: 5%}")?;
            return Ok(if is_on { Self::On(limits) } else { Self::Off });
        };
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let in_field = |problem| format!("{name}: {problem}");
            let allowance = || Allowance::parse(&text(value)).map_err(in_field);
            match name.as_str() {
                "maxChanged" => limits.max_changed = allowance()?,
                "maxDeleted" => limits.max_deleted = allowance()?,
                "maxFailed" => limits.max_failed = allowance()?,
                "timeout" => {
                    limits.timeout = parse_positive_duration(&text(value)).map_err(in_field)?
                }
                _ => {
                    return Err(format!(
                        "unknown key {}; the keys are maxChanged, maxDeleted, maxFailed and timeout",
                        quoted(name)
                    ));
                }
            }
        }
        Ok(Self::On(limits))
    }
}

pub(super) fn schema(_: &mut SchemaGenerator) -> Schema {
    let allowance = |what: &str, default: &str| {
        json!({
            "description": format!("{what}: a count, or a share of the keys. By default {default}."),
            "type": ["integer", "string", "null"],
        })
    };
    json_schema!({
        "type": ["object", "boolean"],
        "properties": {
            "maxChanged": allowance("Objects that a candidate may create or update", "10%"),
            "maxDeleted": allowance("Objects that a candidate may delete", "0"),
            "maxFailed": allowance("Keys that may fail or be inconclusive", "0"),
            "timeout": {
                "description": "After this time, the keys that are left are inconclusive. By default 10m.",
                "type": ["string", "null"],
            },
        },
        "additionalProperties": false,
    })
}
