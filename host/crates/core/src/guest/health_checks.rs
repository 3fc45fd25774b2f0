//! Health checks that a guest reports, so that a probe never has to run one.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    clock::Expiry,
    gate::{Gate, Term},
    guest::declaration::{CheckDeclaration, Probe},
    guest::imports::ApiError,
    health::{Checks, Health},
    text::quoted,
};

/// The reported checks of one component. They outlive a swap.
pub struct GuestHealthChecks {
    component: String,
    health: Health,
    gate: Gate,
    paused: AtomicBool,
    awaits_reports: AtomicBool,
    checks: Mutex<HashMap<String, (CheckDeclaration, Option<Report>)>>,
}

struct Report {
    failure: Option<String>,
    expires: Option<Expiry>,
    term: Term,
}

impl GuestHealthChecks {
    /// No checks yet.
    pub fn new(component: &str, health: Health, gate: Gate) -> Arc<Self> {
        Arc::new(Self {
            component: component.into(),
            health,
            gate,
            paused: AtomicBool::new(false),
            awaits_reports: AtomicBool::new(true),
            checks: Mutex::default(),
        })
    }

    /// Makes `declared` the component's checks. A passing report is kept, so that a swap does not
    /// make a probe flap. A failing report is dropped, because the new code may be the fix.
    pub fn declare(self: &Arc<Self>, declared: &[CheckDeclaration]) {
        let mut checks = self.checks.lock();
        checks.retain(|_, (check, report)| {
            report.take_if(|report| report.failure.is_some());
            let stays = declared.contains(check);
            if !stays {
                self.probe(check).remove(&self.full_name(check));
            }
            stays
        });
        for check in declared {
            if !checks.contains_key(&check.name) {
                checks.insert(check.name.clone(), (check.clone(), None));
                let (weak, name) = (Arc::downgrade(self), check.name.clone());
                let evaluate = move || {
                    weak.upgrade()
                        .map_or(Ok(()), |checks| checks.evaluate(&name))
                };
                if let Err(error) = self
                    .probe(check)
                    .add(&self.full_name(check), Arc::new(evaluate))
                {
                    tracing::error!(%error, "a declared check is not served");
                }
            }
        }
    }

    /// A paused component cannot report, so its checks pass, as on a standby. Pausing and resuming
    /// both drop the earlier reports.
    pub fn set_paused(&self, paused: bool) {
        let mut checks = self.checks.lock();
        if self.paused.swap(paused, Ordering::Relaxed) != paused {
            checks.values_mut().for_each(|(_, report)| *report = None);
        }
    }

    /// A replica that holds only some shards awaits no report, since it may hold no key that makes one.
    pub fn set_awaits_reports(&self, awaits: bool) {
        self.awaits_reports.store(awaits, Ordering::Relaxed);
    }

    /// Stores a guest's report, and returns whether the check changed between passing and failing.
    /// A standby drops the report.
    pub fn report(
        &self,
        name: &str,
        failure: Option<&str>,
        lifetime: Option<Duration>,
    ) -> Result<bool, ApiError> {
        let mut checks = self.checks.lock();
        let (_, report) = checks
            .get_mut(name)
            .ok_or_else(|| ApiError::invalid(format!("no check {} is declared", quoted(name))))?;
        let failure = failure.map(str::to_owned);
        let has_changed = report
            .as_ref()
            .and_then(|last| last.failure.as_ref())
            .is_some()
            != failure.is_some();
        *report = self.gate.term().map(|term| Report {
            failure,
            expires: lifetime.map(Expiry::after),
            term,
        });
        Ok(has_changed)
    }

    fn evaluate(&self, name: &str) -> Result<(), String> {
        let checks = self.checks.lock();
        let is_syncing = self.gate.term().is_some() && !self.paused.load(Ordering::Relaxed);
        let Some((check, report)) = checks.get(name).filter(|_| is_syncing) else {
            return Ok(());
        };
        match report.as_ref().filter(|report| report.term.is_current()) {
            None if check.await_report && self.awaits_reports.load(Ordering::Relaxed) => {
                Err("not reported yet".into())
            }
            Some(Report {
                failure: Some(failure),
                ..
            }) => Err(failure.clone()),
            Some(Report {
                expires: Some(expires),
                ..
            }) if expires.has_passed() => Err("the last report has expired".into()),
            _ => Ok(()),
        }
    }

    fn full_name(&self, check: &CheckDeclaration) -> String {
        format!("{}/{}", self.component, check.name)
    }

    fn probe(&self, check: &CheckDeclaration) -> &Checks {
        match check.probe {
            Probe::Liveness => &self.health.liveness,
            Probe::Readiness => &self.health.readiness,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{clock::tests::pretend_to_sleep, task};

    const MINUTE: Duration = Duration::from_secs(60);

    fn declared(
        gate: &Gate,
        await_report: bool,
    ) -> (Arc<GuestHealthChecks>, impl Fn() -> u16 + use<>) {
        let health = Health::default();
        let checks = GuestHealthChecks::new("guest", health.clone(), gate.clone());
        checks.declare(&[CheckDeclaration {
            name: "fresh".into(),
            probe: Probe::Readiness,
            await_report,
        }]);
        (checks, move || {
            health.readiness.answer_one("guest/fresh").status
        })
    }

    #[tokio::test(start_paused = true)]
    async fn silence_past_a_lifetime_fails_the_check() {
        let (checks, status) = declared(&Gate::always_open(), false);
        checks.report("fresh", None, Some(MINUTE)).unwrap();
        tokio::time::advance(MINUTE - Duration::from_millis(1)).await;
        assert_eq!(status(), 200);
        tokio::time::advance(Duration::from_millis(1)).await;
        assert_eq!(status(), 500);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lifetime_counts_the_time_that_the_machine_sleeps() {
        let (checks, status) = declared(&Gate::always_open(), false);
        checks.report("fresh", None, Some(2 * MINUTE)).unwrap();
        pretend_to_sleep(MINUTE);
        assert_eq!(status(), 200);
        pretend_to_sleep(MINUTE);
        assert_eq!(status(), 500);
        checks.report("fresh", None, Some(MINUTE)).unwrap();
        assert_eq!(status(), 200);
    }

    #[tokio::test(start_paused = true)]
    async fn a_standby_passes_and_each_term_awaits_its_own_report() {
        let gate = Gate::closed();
        let (checks, status) = declared(&gate, true);
        assert_eq!(status(), 200);
        gate.open(task::after(MINUTE));
        assert_eq!(status(), 500);
        checks.report("fresh", None, None).unwrap();
        assert_eq!(status(), 200);
        gate.open(task::after(MINUTE));
        assert_eq!(status(), 500);
    }

    #[tokio::test]
    async fn a_check_that_is_no_longer_declared_is_gone() {
        let (checks, status) = declared(&Gate::always_open(), false);
        checks.declare(&[]);
        assert_eq!(status(), 404);
        assert_eq!(
            checks.report("fresh", None, None).unwrap_err().reason,
            ApiError::INVALID_ARGUMENT
        );
    }
}
