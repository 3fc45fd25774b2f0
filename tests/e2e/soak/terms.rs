//! Checks, from what each host's proxy saw, whether it wrote only while it led.
//!
//! A host may lead from the answer to a write of the Lease until the renew deadline after that
//! write arrived. The host sent the write before it arrived, so the true term lies within the
//! observed one.

use std::time::Duration;

/// How long a write may take from the host's gate to the proxy. It is less than the time between
/// the end of a term and the start of a rival's.
const TRANSIT: Duration = Duration::from_millis(1500);

/// The life of one process. All times count from the start of the run.
#[derive(Clone, Default)]
pub struct History {
    pub host: String,
    pub renewals: Vec<Span>,
    pub writes: Vec<Write>,
    /// From just after each SIGSTOP to just after its SIGCONT.
    pub freezes: Vec<Span>,
}

/// For a renewal: from its arrival to the API server's successful answer.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: Duration,
    pub to: Duration,
}

#[derive(Clone)]
pub struct Write {
    pub what: String,
    pub arrived: Duration,
    /// The guest that wrote is known to have been asleep until then.
    pub not_before: Duration,
}

#[derive(Debug, Default)]
pub struct Summary {
    pub terms: usize,
    pub in_term: usize,
    /// Writes that arrived just after a term, and may have passed the gate within it.
    pub in_transit: usize,
    /// Writes that arrived just after a SIGCONT, and may have passed the gate before the SIGSTOP.
    pub frozen_in_transit: usize,
    pub violations: Vec<String>,
}

impl History {
    fn terms(&self, renew_deadline: Duration) -> Vec<Span> {
        let mut spans: Vec<_> = self
            .renewals
            .iter()
            .map(|renewal| Span {
                from: renewal.to,
                to: renewal.from + renew_deadline,
            })
            .collect();
        spans.retain(|span| span.from < span.to);
        spans.sort_by_key(|span| span.from);
        spans.dedup_by(|next, term| {
            let continues = next.from <= term.to;
            if continues {
                term.to = term.to.max(next.to);
            }
            continues
        });
        spans
    }
}

pub fn check(histories: &[History], renew_deadline: Duration) -> Summary {
    let (mut summary, mut all_terms) = (Summary::default(), Vec::new());
    for history in histories {
        let terms = history.terms(renew_deadline);
        for write in &history.writes {
            let arrived = write.arrived;
            // Whether the write can have passed the gate in a term, at most `TRANSIT` before
            // `time`.
            let left_by = |time: Duration| {
                let earliest = write.not_before.max(time.saturating_sub(TRANSIT));
                terms
                    .iter()
                    .any(|term| earliest.max(term.from) <= time.min(term.to))
            };
            let thawed = |freeze: &Span| (freeze.from..=freeze.to + TRANSIT).contains(&arrived);
            if terms
                .iter()
                .any(|term| (term.from..=term.to).contains(&arrived))
            {
                summary.in_term += 1;
            } else if left_by(arrived) {
                summary.in_transit += 1;
            } else if history
                .freezes
                .iter()
                .any(|freeze| thawed(freeze) && left_by(freeze.from))
            {
                summary.frozen_in_transit += 1;
            } else {
                summary.violations.push(format!(
                    "{} sent {} at {arrived:.3?}, outside a term",
                    history.host, write.what
                ));
            }
        }
        all_terms.extend(terms.into_iter().map(|term| (term, &history.host)));
    }
    all_terms.sort_by_key(|(term, _)| term.from);
    for [(first, one), (second, other)] in all_terms.array_windows() {
        if second.from < first.to {
            summary.violations.push(format!(
                "{other} took the lease at {:.3?}, while {one} could lead",
                second.from
            ));
        }
    }
    Summary {
        terms: all_terms.len(),
        ..summary
    }
}

mod tests {
    use super::*;

    const DEADLINE: Duration = Duration::from_secs(4);

    fn span(from: f64, to: f64) -> Span {
        Span {
            from: Duration::from_secs_f64(from),
            to: Duration::from_secs_f64(to),
        }
    }

    /// A host that leads from 10.1 to 16, and from 40.1 to 44.
    fn leader() -> History {
        let renewals = vec![span(10.0, 10.1), span(12.0, 12.1), span(40.0, 40.1)];
        History {
            host: "a".into(),
            renewals,
            ..History::default()
        }
    }

    /// The counts: in a term, in transit, frozen in transit, violations.
    fn check_write(mut history: History, not_before: f64, arrived: f64) -> [usize; 4] {
        let Span {
            from: not_before,
            to: arrived,
        } = span(not_before, arrived);
        history.writes.push(Write {
            what: "a patch".into(),
            arrived,
            not_before,
        });
        let summary = check(&[history], DEADLINE);
        [
            summary.in_term,
            summary.in_transit,
            summary.frozen_in_transit,
            summary.violations.len(),
        ]
    }

    #[test]
    fn a_write_before_between_or_after_terms_is_a_violation() {
        for arrived in [10.2, 15.9, 41.0] {
            assert_eq!(
                check_write(leader(), 0.0, arrived),
                [1, 0, 0, 0],
                "{arrived}"
            );
        }
        for arrived in [5.0, 10.05, 17.6, 40.05, 50.0] {
            assert_eq!(
                check_write(leader(), 0.0, arrived),
                [0, 0, 0, 1],
                "{arrived}"
            );
        }
    }

    #[test]
    fn a_write_just_after_a_term_is_excused_unless_its_guest_slept_past_the_end() {
        assert_eq!(check_write(leader(), 0.0, 17.4), [0, 1, 0, 0]);
        assert_eq!(check_write(leader(), 16.1, 16.2), [0, 0, 0, 1]);
    }

    #[test]
    fn a_freeze_excuses_only_what_can_have_passed_the_gate_before_it() {
        let frozen = |from| History {
            freezes: vec![span(from, 30.0)],
            ..leader()
        };
        assert_eq!(check_write(frozen(13.0), 0.0, 30.1), [0, 0, 1, 0]);
        assert_eq!(
            check_write(frozen(13.0), 0.0, 31.6),
            [0, 0, 0, 1],
            "long after the thaw"
        );
        assert_eq!(
            check_write(frozen(13.0), 13.5, 30.1),
            [0, 0, 0, 1],
            "asleep at the freeze"
        );
        assert_eq!(
            check_write(frozen(20.0), 0.0, 30.1),
            [0, 0, 0, 1],
            "a standby at the freeze"
        );
    }

    #[test]
    fn a_renewal_that_is_answered_after_its_deadline_earns_no_term() {
        let history = History {
            renewals: vec![span(10.0, 15.0)],
            ..leader()
        };
        assert_eq!(check_write(history, 0.0, 15.1), [0, 0, 0, 1]);
    }

    #[test]
    fn two_hosts_terms_must_not_overlap() {
        let rival = |at| History {
            host: "b".into(),
            renewals: vec![span(at, at)],
            ..History::default()
        };
        let apart = check(&[leader(), rival(16.1)], DEADLINE);
        assert_eq!((apart.terms, apart.violations.len()), (3, 0));
        assert_eq!(
            check(&[leader(), rival(15.9)], DEADLINE).violations.len(),
            1
        );
    }
}
