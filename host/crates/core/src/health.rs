//! Named checks, and their answers in controller-runtime's format.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    sync::Arc,
};

use parking_lot::Mutex;

use crate::text::quoted;

/// A check. It must answer at once, from what is known already.
pub type Check = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// The checks of one probe. Clones share them.
#[derive(Clone, Default)]
pub struct Checks {
    checks: Arc<Mutex<BTreeMap<String, Check>>>,
    left_out: Arc<Mutex<BTreeSet<String>>>,
}

/// Why a check was not added.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckError {
    /// The name is taken.
    #[error("a check named {} exists already", quoted(.0))]
    Duplicate(String),
    /// The name could not be asked for in a URL.
    #[error("{0}")]
    InvalidName(String),
}

/// The HTTP answer of a probe.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Answer {
    /// 200, 404 or 500.
    pub status: u16,
    /// Plain text.
    pub body: String,
}

impl Checks {
    /// Adds a check. Its name is one or more plain names joined by `/`.
    pub fn add(&self, name: &str, check: Check) -> Result<(), CheckError> {
        name.split('/')
            .try_for_each(crate::text::check_plain_name)
            .map_err(CheckError::InvalidName)?;
        let mut checks = self.checks.lock();
        if checks.contains_key(name) {
            return Err(CheckError::Duplicate(name.into()));
        }
        checks.insert(name.into(), check);
        Ok(())
    }

    /// Removes a check, if it exists.
    pub fn remove(&self, name: &str) {
        self.checks.lock().remove(name);
        self.left_out.lock().remove(name);
    }

    /// Leaves the check `name`, and those under `name/`, out of the answer for all checks. They
    /// can still be asked for one by one.
    pub fn leave_out(&self, name: &str) {
        self.left_out.lock().insert(name.into());
    }

    fn snapshot(&self) -> BTreeMap<String, Check> {
        let mut checks = self.checks.lock().clone();
        if checks.is_empty() {
            checks.insert("ping".into(), Arc::new(|| Ok(())));
        }
        checks
    }

    /// The answer for all checks but the `excluded`.
    pub fn answer_all(&self, verbose: bool, excluded: &[String]) -> Answer {
        let checks = self.snapshot();
        let left_out = self.left_out.lock().clone();
        let mut lines = String::new();
        let mut failed = false;
        for (name, check) in &checks {
            let first_part = name.split('/').next().unwrap_or_default();
            let (sign, result) = if excluded.contains(name) || left_out.contains(first_part) {
                ('+', "excluded: ok")
            } else if let Err(reason) = run(check) {
                tracing::debug!(check = name, reason, "a health check fails");
                failed = true;
                ('-', "failed: reason withheld")
            } else {
                ('+', "ok")
            };
            let _ = writeln!(lines, "[{sign}]{name} {result}");
        }
        if !failed && !verbose {
            return Answer {
                status: 200,
                body: "ok".into(),
            };
        }
        let unknown: BTreeSet<_> = excluded
            .iter()
            .filter(|name| !checks.contains_key(*name))
            .map(|name| format!("{name:?}"))
            .collect();
        if !unknown.is_empty() {
            let _ = writeln!(
                lines,
                "warn: some health checks cannot be excluded: no matches for {}",
                Vec::from_iter(unknown).join(",")
            );
        }
        let (status, result) = if failed {
            (500, "failed")
        } else {
            (200, "passed")
        };
        Answer {
            status,
            body: format!("{lines}healthz check {result}\n"),
        }
    }

    /// The names of the checks that fail, each with its reason.
    #[doc(hidden)]
    pub fn failing(&self) -> Vec<(String, String)> {
        let checks = self.snapshot().into_iter();
        let failure = |(name, check): (String, Check)| Some((name, run(&check).err()?));
        checks.filter_map(failure).collect()
    }

    /// The answer for one check.
    pub fn answer_one(&self, name: &str) -> Answer {
        match self.snapshot().get(name).map(run) {
            Some(Ok(())) => Answer {
                status: 200,
                body: "ok".into(),
            },
            Some(Err(reason)) => Answer {
                status: 500,
                body: format!("internal server error: {reason}\n"),
            },
            None => Answer {
                status: 404,
                body: "404 page not found\n".into(),
            },
        }
    }
}

fn run(check: &Check) -> Result<(), String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check()))
        .unwrap_or_else(|_| Err("the check panicked".into()))
}

/// The checks of both probes.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Health {
    /// A failure here restarts the process.
    pub liveness: Checks,
    /// A failure here marks the process not ready.
    pub readiness: Checks,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checks() -> Checks {
        let checks = Checks::default();
        checks.add("b", Arc::new(|| Err("no disk".into()))).unwrap();
        checks.add("a", Arc::new(|| Ok(()))).unwrap();
        checks
    }

    fn answer(status: u16, body: &str) -> Answer {
        Answer {
            status,
            body: body.into(),
        }
    }

    #[test]
    fn a_failure_is_always_verbose_and_withholds_its_reason() {
        assert_eq!(
            checks().answer_all(false, &[]),
            answer(
                500,
                "[+]a ok\n[-]b failed: reason withheld\nhealthz check failed\n"
            )
        );
    }

    #[test]
    fn excluded_checks_do_not_count_and_unknown_ones_are_named() {
        let excluded = ["b".to_owned(), "y".into(), "x".into()];
        assert_eq!(checks().answer_all(false, &excluded), answer(200, "ok"));
        let body = "[+]a ok\n[+]b excluded: ok\n\
                    warn: some health checks cannot be excluded: no matches for \"x\",\"y\"\n\
                    healthz check passed\n";
        assert_eq!(checks().answer_all(true, &excluded), answer(200, body));
    }

    #[test]
    fn one_check_gives_its_reason() {
        assert_eq!(checks().answer_one("a"), answer(200, "ok"));
        assert_eq!(
            checks().answer_one("b"),
            answer(500, "internal server error: no disk\n")
        );
        assert_eq!(
            checks().answer_one("c"),
            answer(404, "404 page not found\n")
        );
    }

    #[test]
    fn a_probe_without_checks_passes_as_ping() {
        assert_eq!(
            Checks::default().answer_all(true, &[]),
            answer(200, "[+]ping ok\nhealthz check passed\n")
        );
        assert_eq!(Checks::default().answer_one("ping"), answer(200, "ok"));
    }

    #[test]
    fn a_duplicate_name_is_refused_and_the_first_check_stays() {
        let checks = checks();
        assert_eq!(
            checks.add("b", Arc::new(|| Ok(()))),
            Err(CheckError::Duplicate("b".into()))
        );
        assert_eq!(checks.answer_one("b").status, 500);
    }
}
