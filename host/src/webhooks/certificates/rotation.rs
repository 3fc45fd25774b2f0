//! When a new certificate is served, and which CAs a `caBundle` holds. Nothing here does I/O.
//!
//! Every replica adds the CAs that it needs to the registrations, and serves a new certificate only
//! once they are there. Only the leader removes a CA, long after the last change.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use tokio::time::Instant;

/// The time that API servers get to notice a changed registration.
const PROPAGATION: Duration = Duration::from_secs(6);
/// How long other replicas may take to see a new certificate. A mounted Secret lags by minutes.
const RETENTION: Duration = Duration::from_secs(600);
const MAX_RETAINED: usize = 8;

pub(super) type Authority = CertificateDer<'static>;

pub(super) trait Vouched: PartialEq {
    fn authorities(&self) -> &[Authority];
}

pub(super) struct Rotation<T> {
    serving: Option<T>,
    next: Option<T>,
    /// Since when the registrations have held the authorities of `next`.
    trusted_since: Option<Instant>,
    last_change: Instant,
    /// The CAs in the registrations, and since when this replica has seen each there.
    registered: Vec<(Authority, Instant)>,
}

/// The CAs that this replica needs.
pub(crate) struct Trust {
    authorities: Vec<Authority>,
    /// Those that the other replicas have had time to leave. A newer one may be in use by a replica
    /// whose files have changed before ours.
    outdated: Vec<Authority>,
}

impl<T: Vouched> Rotation<T> {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            serving: None,
            next: None,
            trusted_since: None,
            last_change: now,
            registered: Vec::new(),
        }
    }

    /// Notes what the certificate's source holds.
    pub(super) fn offer(&mut self, latest: T, now: Instant) {
        if self.next.as_ref().or(self.serving.as_ref()) != Some(&latest) {
            self.next = Some(latest).filter(|latest| self.serving.as_ref() != Some(latest));
            (self.trusted_since, self.last_change) = (None, now);
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.next.is_some()
    }

    pub(super) fn trust(&self, now: Instant) -> Option<Trust> {
        let mut authorities = Vec::new();
        for authority in self
            .serving
            .iter()
            .chain(&self.next)
            .flat_map(T::authorities)
        {
            if !authorities.contains(authority) {
                authorities.push(authority.clone());
            }
        }
        let is_settled = self.next.is_none() && now >= self.last_change + RETENTION;
        let is_outdated = |(authority, since): &&(Authority, Instant)| {
            is_settled && now >= *since + RETENTION && !authorities.contains(authority)
        };
        let outdated = self
            .registered
            .iter()
            .filter(is_outdated)
            .map(|(authority, _)| authority.clone())
            .collect();
        (!authorities.is_empty()).then_some(Trust {
            authorities,
            outdated,
        })
    }

    /// Returns the certificate to serve from now on, if that has changed. `stored` has the
    /// `clientConfig` of each registration, or is `None` if one could not be read.
    pub(super) fn advance(&mut self, stored: Option<&[Value]>, now: Instant) -> Option<&T> {
        let bundles = stored.map(|stored| Vec::from_iter(stored.iter().map(authorities_in)));
        if let Some(bundles) = &bundles {
            self.registered
                .retain(|(known, _)| bundles.iter().any(|bundle| bundle.contains(known)));
            for authority in bundles.iter().flatten() {
                if !self.registered.iter().any(|(known, _)| known == authority) {
                    self.registered.push((authority.clone(), now));
                }
            }
        }
        let next = self.next.as_ref()?;
        let has_next = |bundle: &Vec<Authority>| {
            next.authorities()
                .iter()
                .all(|needed| bundle.contains(needed))
        };
        let is_trusted = bundles.is_some_and(|bundles| bundles.iter().all(has_next));
        self.trusted_since = is_trusted.then(|| self.trusted_since.unwrap_or(now));
        let is_due = self
            .serving
            .as_ref()
            .is_none_or(|serving| serving.authorities() == next.authorities())
            || self
                .trusted_since
                .is_some_and(|since| now >= since + PROPAGATION);
        if !is_due {
            return None;
        }
        (self.serving, self.last_change) = (self.next.take(), now);
        self.serving.as_ref()
    }
}

fn authorities_in(client_config: &Value) -> Vec<Authority> {
    let bundle = BASE64_STANDARD.decode(client_config["caBundle"].as_str().unwrap_or_default());
    CertificateDer::pem_slice_iter(&bundle.unwrap_or_default())
        .map_while(Result::ok)
        .collect()
}

impl Trust {
    /// The `caBundle` that should replace that of `client_config`.
    pub(crate) fn bundle(&self, client_config: &Value, leads: bool) -> Value {
        let mut bundle = authorities_in(client_config);
        bundle.retain(|stored| !(leads && self.outdated.contains(stored)));
        for authority in &self.authorities {
            if !bundle.contains(authority) {
                bundle.push(authority.clone());
            }
        }
        while bundle.len() > self.authorities.len() + MAX_RETAINED
            && let Some(oldest) = bundle
                .iter()
                .position(|stored| !self.authorities.contains(stored))
        {
            bundle.remove(oldest);
        }
        let blocks = Vec::from_iter(
            bundle
                .iter()
                .map(|der| Pem::new("CERTIFICATE", der.to_vec())),
        );
        let text =
            pem::encode_many_config(&blocks, EncodeConfig::new().set_line_ending(LineEnding::LF));
        BASE64_STANDARD.encode(text).into()
    }
}

#[cfg(test)]
mod tests {
    use davit_properties::check;
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;

    impl Vouched for Vec<Authority> {
        fn authorities(&self) -> &[Authority] {
            self
        }
    }

    /// Three replicas take turns at any pace, writes fail, the lead moves, and the CA is
    /// replaced. Each replica hears of that in its own time.
    #[test]
    fn the_api_server_always_trusts_what_any_replica_serves() {
        let step = (
            0..3_usize,
            any::<bool>(),
            0..3_usize,
            0..8_u64,
            prop::bool::weighted(0.05),
            prop::bool::weighted(0.3),
        );
        check(200, vec(step, 0..60), |steps| {
            let (mut now, mut latest) = (Instant::now(), 0_u8);
            let mut replicas = [(); 3].map(|()| Rotation::<Vec<Authority>>::new(now));
            let mut history = vec![(now, json!({}))];
            let mut pass = |replica: &mut Rotation<_>, latest, leads, can_write, now| {
                replica.offer(vec![Authority::from(vec![latest])], now);
                let (trust, stored) = (
                    replica.trust(now).unwrap(),
                    history.last().unwrap().1.clone(),
                );
                if can_write {
                    history.push((now, json!({"caBundle": trust.bundle(&stored, leads)})));
                }
                replica.advance(Some(&[stored]), now);
                // What an API server that lags behind has seen.
                let seen = history.iter().rfind(|(time, _)| *time + PROPAGATION <= now);
                (
                    seen.map(|(_, seen)| authorities_in(seen)),
                    authorities_in(&history.last().unwrap().1),
                )
            };
            for replica in &mut replicas {
                pass(replica, latest, false, true, now);
            }
            now += RETENTION;
            let mut heard = [latest; 3];
            for (replica, can_write, leader, seconds, renews, hears) in steps {
                now += Duration::from_secs(seconds);
                latest = (latest + u8::from(renews)).min(MAX_RETAINED as u8);
                if hears {
                    heard[replica] = latest;
                }
                let (seen, stored) = pass(
                    &mut replicas[replica],
                    heard[replica],
                    replica == leader,
                    can_write,
                    now,
                );
                for served in replicas
                    .iter()
                    .flat_map(|replica| replica.serving.iter().flatten())
                {
                    assert!(stored.contains(served) && seen.as_ref().unwrap().contains(served));
                }
            }
            let mut stored = Vec::new();
            for _ in 0..6 {
                now += RETENTION;
                for (number, replica) in replicas.iter_mut().enumerate() {
                    (_, stored) = pass(replica, latest, number == 0, true, now);
                }
            }
            assert_eq!(
                stored,
                [Authority::from(vec![latest])],
                "old CAs go in the end"
            );
        });
    }
}
