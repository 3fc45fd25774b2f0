//! The settings of an election, and the rules that keep two leaders apart.

use std::time::Duration;

use davit_core::text::quoted;

use crate::names::{host_name, is_dns_label, is_dns_subdomain};

/// Which Lease to campaign for, as whom, and with which timings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ElectionOptions {
    /// The Lease's name.
    pub name: String,
    /// The Lease's namespace.
    pub namespace: String,
    /// This process's name, which no other candidate may share.
    pub identity: String,
    /// How long others wait after the last renewal that they saw. The Lease stores whole seconds,
    /// so a fraction is dropped.
    pub lease_duration: Duration,
    /// How long this process goes on leading after it sent its last successful renewal.
    pub renew_deadline: Duration,
    /// The pause between renewals, and between a standby's polls.
    pub retry_period: Duration,
}

/// Why election settings are refused.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ElectionError {
    /// The Lease's name is not valid.
    #[error(
        "the leader election ID {0} names a Lease, so it must be 1 to 253 lower-case letters, \
         digits, '-' or '.'"
    )]
    Name(String),
    /// The Lease's name does not fit in a label.
    #[error("with sharding, the leader election ID must have at most 63 characters, not {0}")]
    NameTooLongForSharding(usize),
    /// The Lease's namespace is not valid.
    #[error("the leader election namespace {0} must be 1 to 63 lower-case letters, digits or '-'")]
    Namespace(String),
    /// The identity is empty, which in a Lease means that nobody leads.
    #[error("the identity for leader election must not be empty")]
    EmptyIdentity,
    /// The retry period is zero.
    #[error("the leader election retry period must be greater than zero")]
    ZeroRetryPeriod,
    /// The renew deadline leaves no time for a renewal.
    #[error(
        "the leader election renew deadline ({renew_deadline:?}) must be greater than 1.2 times \
         the retry period ({retry_period:?})"
    )]
    #[non_exhaustive]
    RenewDeadlineTooShort {
        /// As given.
        renew_deadline: Duration,
        /// As given.
        retry_period: Duration,
    },
    /// Another candidate could take over while this one still leads.
    #[error(
        "the leader election lease duration ({lease_duration:?}), rounded down to the whole \
         seconds that a Lease stores, must be greater than the renew deadline ({renew_deadline:?})"
    )]
    #[non_exhaustive]
    LeaseTooShort {
        /// As given.
        lease_duration: Duration,
        /// As given.
        renew_deadline: Duration,
    },
    /// The lease duration does not fit in a Lease.
    #[error("the leader election lease duration ({0:?}) must be at most {max}s", max = i32::MAX)]
    LeaseTooLong(Duration),
}

impl ElectionOptions {
    /// Options with controller-runtime's timings: 15 s, 10 s and 2 s.
    pub fn new(
        name: impl Into<String>,
        namespace: impl Into<String>,
        identity: impl Into<String>,
    ) -> Self {
        Self {
            name: name.into(),
            namespace: namespace.into(),
            identity: identity.into(),
            lease_duration: Duration::from_secs(15),
            renew_deadline: Duration::from_secs(10),
            retry_period: Duration::from_secs(2),
        }
    }

    /// Checks the names, and that lease duration > renew deadline > 1.2 × retry period > 0.
    pub fn validate(&self) -> Result<(), ElectionError> {
        let &Self {
            lease_duration,
            renew_deadline,
            retry_period,
            ..
        } = self;
        if !is_dns_subdomain(&self.name) {
            Err(ElectionError::Name(quoted(&self.name)))
        } else if !is_dns_label(&self.namespace) {
            Err(ElectionError::Namespace(quoted(&self.namespace)))
        } else if self.identity.is_empty() {
            Err(ElectionError::EmptyIdentity)
        } else if retry_period.is_zero() {
            Err(ElectionError::ZeroRetryPeriod)
        } else if Duration::from_secs(lease_duration.as_secs()) <= renew_deadline {
            Err(ElectionError::LeaseTooShort {
                lease_duration,
                renew_deadline,
            })
        } else if renew_deadline <= retry_period.saturating_add(retry_period / 5) {
            Err(ElectionError::RenewDeadlineTooShort {
                renew_deadline,
                retry_period,
            })
        } else if i32::try_from(lease_duration.as_secs()).is_err() {
            Err(ElectionError::LeaseTooLong(lease_duration))
        } else {
            Ok(())
        }
    }
}

/// `HOSTNAME_UUID`, with a new UUID at each call.
pub fn default_identity() -> String {
    format!("{}_{}", host_name(), uuid::Uuid::new_v4())
}
