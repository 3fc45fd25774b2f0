//! What `host rollback` and `host approve` do to a record.

use super::record::{Edit, Record, Rollback, RollbackCause, RollbackReason};

/// Enough digits that a typo is unlikely to match another digest.
const MIN_DIGEST_DIGITS: usize = 8;

/// Returns the edit that brings back the revision before the one that serves, and what it does.
pub(crate) fn roll_back(record: &Record, time: String) -> Result<(Edit, String), String> {
    let serving = record.newest().ok_or("no revision has served yet")?;
    let restored = [&record.last_good, &record.previous]
        .into_iter()
        .flatten()
        .find(|earlier| *earlier != serving && record.rollback_of(earlier, None).is_none())
        .ok_or_else(|| {
            format!(
                "the record is at {} and has no earlier revision; put the code that you want in \
                 the source",
                serving.digest
            )
        })?;
    let is_convertible = record.conversions.check(restored);
    is_convertible.map_err(|why| {
        format!(
            "{} cannot be restored, since {why}; ship a fix instead",
            restored.digest
        )
    })?;
    let reason = RollbackReason {
        cause: RollbackCause::Requested,
        message: "a request by `host rollback`".into(),
        time,
    };
    let summary = if serving.digest == restored.digest {
        format!("rolling {} back to its previous settings", serving.digest)
    } else {
        format!(
            "rolling back from {} to {}; a host that cannot load that code stops the component \
             until `host approve`",
            serving.digest, restored.digest
        )
    };
    let edit = Edit::RollBack {
        bad: serving.clone(),
        rollback: Box::new(Rollback::new(serving, restored, None, reason)),
        restored: restored.clone(),
    };
    Ok((edit, summary))
}

/// As [`roll_back`], for an annotation, which may be old. So it counts only if `digest` serves.
pub(crate) fn roll_back_from(
    record: &Record,
    digest: &str,
    time: String,
) -> Result<(Option<Edit>, String), String> {
    let serving = record.newest().ok_or("no revision has served yet")?;
    if !names(digest, &serving.digest) {
        return Err(format!(
            "nothing was rolled back, since {} serves; name that, or at least its first {MIN_DIGEST_DIGITS} digits",
            serving.digest
        ));
    }
    let (mut edit, summary) = roll_back(record, time)?;
    if let Edit::RollBack { rollback, .. } = &mut edit {
        rollback.reason.message = "a request by an annotation".into();
    }
    Ok((Some(edit), summary))
}

/// Whether `typed` is `digest`, or enough of its start.
fn names(typed: &str, digest: &str) -> bool {
    let typed = typed.trim().to_ascii_lowercase();
    let digits = typed.trim_start_matches("sha256:");
    digits.len() >= MIN_DIGEST_DIGITS && digest.starts_with(&format!("sha256:{digits}"))
}

/// Returns the edit that releases a held revision, or lets another serve without probation, and
/// what it does. `digest` may be shortened, as `host status` prints it.
pub(crate) fn approve(record: &Record, digest: &str) -> Result<(Option<Edit>, String), String> {
    let mut known: Vec<(&str, &str)> = Vec::new();
    let rolled_back = record.rolled_back.iter().rev();
    let held = record
        .shadow_verdicts
        .iter()
        .filter(|verdict| verdict.holds());
    let on_probation = record.newest().into_iter().chain(&record.serving);
    let on_probation = on_probation.filter(|serving| record.last_good.as_ref() != Some(serving));
    for (digest, state) in rolled_back
        .map(|rollback| (&rollback.digest, ROLLED_BACK))
        .chain(held.map(|verdict| (&verdict.digest, HELD)))
        .chain(on_probation.map(|revision| (&revision.digest, ON_PROBATION)))
        .chain(record.approved.iter().map(|digest| (digest, "approved")))
        .chain(record.last_good.iter().map(|good| (&good.digest, "good")))
        .chain(record.previous.iter().map(|good| (&good.digest, "good")))
    {
        if !known.iter().any(|(listed, _)| listed == digest) {
            known.push((digest, state));
        }
    }

    let matches = known.iter().filter(|(known, _)| names(digest, known));
    match matches.collect::<Vec<_>>()[..] {
        [&(digest, state)] => Ok(match state {
            HELD => (
                Some(Edit::Release(digest.into())),
                format!("released {digest}; it takes over if the source holds it"),
            ),
            ROLLED_BACK | ON_PROBATION => (
                Some(Edit::Approve(digest.into())),
                format!("approved {digest}; it serves without probation if the source holds it"),
            ),
            _ => (
                None,
                format!("{digest} is {state} already; nothing changed"),
            ),
        }),
        _ => {
            let known = known
                .iter()
                .map(|(digest, state)| format!("{digest} ({state})"));
            Err(format!(
                "{} is not a known digest; give one of these, or at least its first \
                 {MIN_DIGEST_DIGITS} digits: {}",
                davit_core::text::quoted(digest),
                known.collect::<Vec<_>>().join(", ")
            ))
        }
    }
}

const ROLLED_BACK: &str = "rolled back";
const HELD: &str = "held";
const ON_PROBATION: &str = "on probation";
