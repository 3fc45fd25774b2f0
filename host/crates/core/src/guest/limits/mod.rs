//! How much one component may have.
//!
//! A [`Limit`] is a row of one table, [`Limits`] holds the values that an operator chose, and a
//! [`Quota`] applies them to a component: it counts each hit and writes the error message.

mod host_log;
mod quota;
mod table;

use std::{collections::BTreeMap, time::Duration};

pub use quota::{Exceeded, LOG_LINE_OVERHEAD, Quota};
pub use table::Limit;

/// What a limit's value counts.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(missing_docs)]
pub enum Unit {
    Bytes,
    Milliseconds,
    Count,
}

impl Unit {
    /// `value` as the configuration would give it, such as `128Mi` or `90s`.
    pub fn format(self, value: u64) -> String {
        let (multiples, plain): (&[(u64, &str)], _) = match self {
            Self::Bytes => (&[(1 << 30, "Gi"), (1 << 20, "Mi"), (1 << 10, "Ki")], ""),
            Self::Milliseconds => (&[(3_600_000, "h"), (60_000, "m"), (1000, "s")], "ms"),
            Self::Count => (&[], ""),
        };
        let fitting = multiples
            .iter()
            .find(|(size, _)| value >= *size && value.is_multiple_of(*size));
        fitting.map_or_else(
            || format!("{value}{plain}"),
            |(size, suffix)| format!("{}{suffix}", value / size),
        )
    }
}

impl Limit {
    /// The limit's name in the configuration, in `--limit` and in metrics.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// The limit with this [name](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|limit| limit.name() == name)
    }

    /// What the limit bounds.
    pub fn description(self) -> &'static str {
        self.row().description.trim()
    }

    /// What the limit's value counts.
    #[doc(hidden)]
    pub fn unit(self) -> Unit {
        self.row().unit
    }

    /// The default value; `None` for a deadline that is by default [`Self::SyncTimeout`].
    pub const fn default_value(self) -> Option<u64> {
        self.row().default
    }

    /// The largest value that the limit can have.
    pub const fn maximum(self) -> u64 {
        *self.row().range.end()
    }

    /// Whether all components of a host share one value of this limit. Wasmtime has one stack size
    /// for an engine.
    pub fn is_host_wide(self) -> bool {
        self == Self::Stack
    }

    /// Refuses a value outside the limit's range.
    #[doc(hidden)]
    pub fn check(self, value: u64) -> Result<(), String> {
        let (range, unit) = (self.row().range, self.unit());
        if value < *range.start() {
            let hint = if unit == Unit::Bytes {
                "; add a unit, such as Ki or Mi"
            } else {
                ""
            };
            Err(format!(
                "the {} limit is at least {}{hint}",
                self.name(),
                unit.format(*range.start())
            ))
        } else if value > *range.end() {
            Err(format!(
                "the {} limit is at most {}",
                self.name(),
                unit.format(*range.end())
            ))
        } else {
            Ok(())
        }
    }
}

/// The limits that were set. Any other has its default.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Limits(BTreeMap<Limit, u64>);

impl Limits {
    /// Sets `limit` to `value`, in the limit's [`Unit`].
    pub fn set(&mut self, limit: Limit, value: u64) -> Result<(), crate::InvalidInput> {
        limit.check(value)?;
        self.0.insert(limit, value);
        Ok(())
    }

    /// Whether `limit` was set.
    pub fn is_set(&self, limit: Limit) -> bool {
        self.0.contains_key(&limit)
    }

    /// These limits, and those of `fallback` that are not set here.
    #[must_use]
    pub fn or(&self, fallback: &Self) -> Self {
        Self(
            fallback
                .0
                .clone()
                .into_iter()
                .chain(self.0.clone())
                .collect(),
        )
    }

    /// The value of `limit`, in its [`Unit`].
    pub fn get(&self, limit: Limit) -> u64 {
        self.0
            .get(&limit)
            .copied()
            .or(limit.default_value())
            .unwrap_or_else(|| self.get(Limit::SyncTimeout))
    }

    /// The value of a count or a size, to compare with a length.
    pub fn count(&self, limit: Limit) -> usize {
        self.get(limit).try_into().unwrap_or(usize::MAX)
    }

    /// The value of a time.
    pub fn duration(&self, limit: Limit) -> Duration {
        Duration::from_millis(self.get(limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_components_limits_go_before_the_hosts_and_deadlines_follow_the_sync() {
        let (mut host, mut own) = (Limits::default(), Limits::default());
        for (limit, value) in [
            (Limit::SyncTimeout, 1000),
            (Limit::SetupTimeout, 2000),
            (Limit::Timers, 3),
        ] {
            host.set(limit, value).unwrap();
        }
        own.set(Limit::SyncTimeout, 4000).unwrap();
        let asked = [
            Limit::SyncTimeout,
            Limit::FilterTimeout,
            Limit::SetupTimeout,
            Limit::Timers,
            Limit::Guards,
        ];
        assert_eq!(
            asked.map(|limit| own.or(&host).get(limit)),
            [4000, 4000, 2000, 3, 64]
        );
    }

    #[test]
    fn every_default_can_be_set_and_zero_never() {
        for &limit in Limit::ALL {
            assert_eq!(limit.check(Limits::default().get(limit)), Ok(()));
            assert!(limit.check(0).unwrap_err().contains("at least"));
            assert_eq!(Limit::named(limit.name()), Some(limit));
        }
    }
}
