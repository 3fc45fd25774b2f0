//! The levels of use at which the budget acts.

const MI: u64 = 1 << 20;
/// More than any machine has, and small enough that sums cannot overflow.
const UNLIMITED: u64 = 1 << 60;

/// The size of a budget, and the levels below it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Marks {
    /// Above this, memory is tight: instances and compilers yield if they fill half of their room.
    pub(super) yield_at: u64,
    /// Nothing may grow past this.
    pub(super) limit: u64,
    /// The part of `limit` that caches leave free, so that calls can still run.
    pub(super) reserve: u64,
    is_from_cgroup: bool,
}

impl Marks {
    /// No budget: use is only counted.
    pub const UNLIMITED: Self = Self::of_size(UNLIMITED);

    /// A budget that the operator chose.
    pub const fn of_size(bytes: u64) -> Self {
        let limit = if bytes < UNLIMITED { bytes } else { UNLIMITED };
        Self {
            yield_at: limit / 4 * 3,
            limit,
            reserve: limit / 8,
            is_from_cgroup: false,
        }
    }

    /// The default budget of a process that the kernel kills at `bytes`. Caches may come close to
    /// that, so that a host which fits without a budget also fits with this one.
    pub fn within_cgroup(bytes: u64) -> Self {
        let bytes = bytes.min(UNLIMITED);
        Self {
            yield_at: bytes / 4 * 3,
            // The rest is for the kernel's own memory, and for growth between two measurements.
            limit: bytes - (bytes / 32).min(32 * MI),
            reserve: (bytes / 32).min(32 * MI),
            is_from_cgroup: true,
        }
    }

    /// The size of the budget, if there is one.
    pub fn limit(&self) -> Option<u64> {
        (self.limit < UNLIMITED).then_some(self.limit)
    }

    /// How an operator gets a larger budget.
    pub(super) fn remedy(&self) -> &'static str {
        if self.is_from_cgroup {
            "raise the container's memory limit"
        } else {
            "raise --memory-budget"
        }
    }
}
