//! The findings of a diff or a shadow run, as text.

use std::{collections::BTreeMap, fmt};

use clap::builder::styling::{AnsiColor, Style};
use davit_core::text::printable;
use davit_host::diff::{Change, ChangeVerb, Findings, KeyTrouble};

use super::output::{has_colours, table};

/// How many objects of each kind would be created, changed and deleted.
pub(super) fn summary(f: &mut fmt::Formatter<'_>, findings: &Findings) -> fmt::Result {
    let mut kinds = BTreeMap::<_, [usize; 4]>::new();
    let changes = findings.changes.iter().map(|change| match change.verb {
        ChangeVerb::Create => (change, 0),
        ChangeVerb::Update | ChangeVerb::Skip => (change, 1),
        ChangeVerb::Delete => (change, 2),
    });
    for (change, column) in changes.chain(findings.status_changes.iter().map(|change| (change, 3)))
    {
        kinds
            .entry((&change.kind, &change.api_version))
            .or_default()[column] += 1;
    }
    let row = |((kind, version), counts): ((&String, &String), [usize; 4])| {
        let [created, changed, deleted, status] = counts.map(|count| count.to_string());
        [
            kind.clone(),
            version.clone(),
            created,
            changed,
            deleted,
            status,
        ]
    };
    let headings = [
        "KIND",
        "API VERSION",
        "CREATE",
        "UPDATE",
        "DELETE",
        "STATUS ONLY",
    ];
    table(f, headings, kinds.into_iter().map(row))
}

/// Each change as a unified diff, and then the keys that fail or are inconclusive.
pub(super) fn details(f: &mut fmt::Formatter<'_>, findings: &Findings) -> fmt::Result {
    findings
        .changes
        .iter()
        .try_for_each(|change| diff(f, change))?;
    if !findings.status_changes.is_empty() {
        writeln!(f, "\nChanges to status alone, which do not count:")?;
    }
    findings
        .status_changes
        .iter()
        .try_for_each(|change| diff(f, change))?;
    let row = |trouble: &KeyTrouble| {
        [&trouble.key, &trouble.controller, &trouble.message].map(String::clone)
    };
    table(
        f,
        ["DENIED OBJECT", "BY", "WHY"],
        findings.denied.iter().map(row),
    )?;
    table(
        f,
        ["FAILED KEY", "CONTROLLER", "ERROR"],
        findings.failed.iter().map(row),
    )?;
    table(
        f,
        ["INCONCLUSIVE KEY", "CONTROLLER", "WHY"],
        findings.inconclusive.iter().map(row),
    )
}

fn diff(f: &mut fmt::Formatter<'_>, change: &Change) -> fmt::Result {
    let has_colours = has_colours();
    let mut line = |style: Style, text: &str| {
        let style = if has_colours { style } else { Style::new() };
        writeln!(f, "{style}{}{style:#}", printable(text))
    };
    let (bold, estimated) = (
        Style::new().bold(),
        if change.estimated { " (estimated)" } else { "" },
    );
    let path = [&change.kind, &change.namespace, &change.name]
        .into_iter()
        .filter(|part| !part.is_empty());
    let path = Vec::from_iter(path.map(String::as_str)).join("/");
    let side = |prefix, is_absent| {
        if is_absent {
            "/dev/null".into()
        } else {
            format!("{prefix}/{path}")
        }
    };
    line(Style::new(), "")?;
    line(
        bold,
        &format!(
            "{change}, by {} on {}{estimated}",
            change.controller, change.key
        ),
    )?;
    line(
        bold,
        &format!("--- {}", side("before", change.verb == ChangeVerb::Create)),
    )?;
    line(
        bold,
        &format!("+++ {}", side("after", change.verb == ChangeVerb::Delete)),
    )?;
    change
        .diff
        .lines()
        .try_for_each(|text| match text.bytes().next() {
            Some(b'+') => line(AnsiColor::Green.on_default(), text),
            Some(b'-') => line(AnsiColor::Red.on_default(), text),
            Some(b'@') => line(AnsiColor::Cyan.on_default(), text),
            _ => line(Style::new(), text),
        })
}

/// Such as `30 keys: 2 changed, 27 deleted, 1 failed`.
pub(super) fn totals(findings: &Findings) -> String {
    let counts = findings.counts;
    let parts = [
        (counts.changed, "created or updated"),
        (counts.deleted, "deleted"),
        (counts.status_only, "changed in status alone"),
        (counts.denied, "denied"),
        (counts.failed, "failed"),
        (counts.inconclusive, "inconclusive"),
    ];
    let mut parts = Vec::from_iter(
        parts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}")),
    );
    if counts.changed + counts.deleted == 0 {
        parts.insert(0, "no changes".into());
    }
    let plural = if counts.keys == 1 { "" } else { "s" };
    format!("{} key{plural}: {}", counts.keys, parts.join(", "))
}
