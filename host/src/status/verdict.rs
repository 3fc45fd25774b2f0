//! The one answer to "is anything wrong?", which `/status`, its page, `host status` and a metric
//! all show.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    #[default]
    Ok,
    Warning,
    Failing,
}

/// In the order of the summary: likely causes come before their effects.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FindingKind {
    Cluster,
    Election,
    Config,
    Check,
    Component,
    Informer,
    Keys,
    Stopping,
    Memory,
    Waiting,
    Shards,
    Record,
    Unsynced,
    Slow,
    Requeued,
}

impl FindingKind {
    fn level(self) -> Level {
        use FindingKind::*;
        match self {
            Cluster | Election | Config | Check | Component | Informer | Keys => Level::Failing,
            Stopping | Memory | Waiting | Shards | Record | Unsynced | Slow | Requeued => {
                Level::Warning
            }
        }
    }

    fn phrase(self, amount: usize) -> String {
        match self {
            Self::Cluster => "The API server cannot be used".into(),
            Self::Election => "Leader election fails".into(),
            Self::Config => "The configuration was refused".into(),
            Self::Check => count(amount, "check", "failing"),
            Self::Component => count(amount, "component", "with an error"),
            Self::Informer => count(amount, "informer", "with a problem"),
            Self::Keys => count(amount, "key", "failing"),
            Self::Stopping => "The host is stopping".into(),
            Self::Memory => "Memory is short".into(),
            Self::Waiting => count(amount, "component", "waiting"),
            Self::Shards => count(amount, "shard", "without an owner"),
            Self::Record => count(amount, "rollout record", "not stored"),
            Self::Unsynced => count(amount, "informer", "not synced"),
            Self::Slow => count(amount, "sync", "taking long"),
            Self::Requeued => count(amount, "key", "requeued"),
        }
    }

    /// As [`Self::phrase`], where only one component is meant.
    fn phrase_for_component(self, amount: usize) -> String {
        match self {
            Self::Component => "Has an error".into(),
            Self::Waiting => "Not ready".into(),
            _ => self.phrase(amount),
        }
    }
}

pub(super) fn count(amount: usize, noun: &str, rest: &str) -> String {
    let plural = if amount == 1 { "" } else { "s" };
    format!("{amount} {noun}{plural} {rest}")
}

/// One thing that is wrong.
#[derive(Debug, Serialize)]
pub(super) struct Finding {
    level: Level,
    kind: FindingKind,
    component: Option<String>,
    subject: String,
    message: String,
    /// How many keys or syncs this stands for.
    #[serde(skip)]
    amount: usize,
}

impl Finding {
    pub(super) fn new(kind: FindingKind, subject: &str, message: &str) -> Self {
        Self {
            level: kind.level(),
            kind,
            component: None,
            subject: subject.into(),
            message: message.into(),
            amount: 1,
        }
    }

    /// A finding about some of a controller's keys, if `amount` is not zero.
    pub(super) fn counted(kind: FindingKind, controller: &str, amount: usize) -> Option<Self> {
        (amount > 0).then(|| Self {
            amount,
            ..Self::new(kind, controller, &kind.phrase(amount))
        })
    }

    pub(super) fn of(self, component: Option<&str>) -> Self {
        Self {
            component: component.map(Into::into),
            ..self
        }
    }

    pub(super) fn with_detail(self, detail: &str) -> Self {
        Self {
            message: format!("{}: {detail}", self.message),
            ..self
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Assessment {
    pub(super) level: Level,
    summary: String,
}

impl Assessment {
    fn new<'a>(
        findings: impl Iterator<Item = &'a Finding>,
        phrase: fn(FindingKind, usize) -> String,
    ) -> Self {
        let mut amounts = BTreeMap::<FindingKind, usize>::new();
        for finding in findings {
            *amounts.entry(finding.kind).or_default() += finding.amount;
        }
        let Some(level) = amounts.keys().map(|kind| kind.level()).max() else {
            return Self {
                level: Level::Ok,
                summary: "Nothing is failing".into(),
            };
        };
        let phrases = amounts.iter().map(|(kind, amount)| phrase(*kind, *amount));
        Self {
            level,
            summary: Vec::from_iter(phrases).join(" · "),
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Verdict {
    #[serde(flatten)]
    pub(super) overall: Assessment,
    findings: Vec<Finding>,
}

impl Verdict {
    /// `when_ok` are added to the summary if nothing is wrong.
    pub(super) fn new(mut findings: Vec<Finding>, when_ok: Vec<String>) -> Self {
        findings.sort_by_key(|finding| finding.kind);
        let mut overall = Assessment::new(findings.iter(), FindingKind::phrase);
        for phrase in when_ok.iter().filter(|_| findings.is_empty()) {
            overall.summary += &format!(" · {phrase}");
        }
        Self { overall, findings }
    }

    /// A component's own part of the verdict.
    pub(super) fn of_component(&self, name: &str) -> Assessment {
        let findings = self.findings.iter();
        let own = findings.filter(|finding| finding.component.as_deref() == Some(name));
        Assessment::new(own, FindingKind::phrase_for_component)
    }
}

#[cfg(test)]
mod tests {
    use super::{FindingKind::*, *};

    fn shown(assessment: &Assessment) -> (Level, &str) {
        (assessment.level, &assessment.summary)
    }

    #[test]
    fn the_worst_finding_sets_the_level_and_each_component_gets_its_own_part() {
        let counted = |kind, component, amount| {
            Finding::counted(kind, "main", amount).map(|finding| finding.of(Some(component)))
        };
        let findings = [
            counted(Slow, "b", 1),
            counted(Keys, "a", 2),
            counted(Keys, "b", 0),
            counted(Keys, "c", 3),
            Some(Finding::new(Cluster, "API server", "silent")),
        ];
        let findings = findings.into_iter().flatten().collect();
        let verdict = Verdict::new(findings, vec!["4 components running".into()]);
        let summary = "The API server cannot be used · 5 keys failing · 1 sync taking long";
        assert_eq!(shown(&verdict.overall), (Level::Failing, summary));
        for (name, expected) in [
            ("a", (Level::Failing, "2 keys failing")),
            ("b", (Level::Warning, "1 sync taking long")),
            ("d", (Level::Ok, "Nothing is failing")),
        ] {
            assert_eq!(shown(&verdict.of_component(name)), expected);
        }
    }
}
