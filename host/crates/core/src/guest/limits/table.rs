//! Every limit that can be set. Tests check the configuration's schema and `docs/limits.md` against
//! this table.

use std::ops::RangeInclusive;

use super::Unit;

const KI: u64 = 1 << 10;
const MI: u64 = 1 << 20;
const MINUTE: u64 = 60_000;
const ANY: u64 = u64::MAX;

pub(super) struct Row {
    pub(super) description: &'static str,
    pub(super) unit: Unit,
    /// `None` for a deadline that follows [`Limit::SyncTimeout`].
    pub(super) default: Option<u64>,
    pub(super) range: RangeInclusive<u64>,
}

macro_rules! limits {
    ($(
        #[doc = $description:literal]
        $variant:ident($name:literal, $unit:ident, $default:expr, $range:expr),
    )*) => {
        /// One thing that a component may have only so much of.
        #[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
        #[non_exhaustive]
        pub enum Limit {
            $(#[doc = $description] $variant,)*
        }

        impl Limit {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            /// Their [names](Self::name), in the same order.
            pub const NAMES: &[&str] = &[$($name),*];

            pub(super) const fn row(self) -> Row {
                match self {
                    $(Self::$variant => {
                        Row {
                            description: $description,
                            unit: Unit::$unit,
                            default: $default,
                            range: $range,
                        }
                    })*
                }
            }
        }
    };
}

limits! {
    /// All memories and tables of one instance together
    Memory("memory", Bytes, Some(128 * MI), 64 * KI..=ANY),
    /// Instances that one revision can need at once
    Instances("instances", Count, Some(64), 1..=ANY),
    /// The stack of one call
    Stack("stack", Bytes, Some(MI), 64 * KI..=256 * MI),
    /// The time of one sync
    SyncTimeout("syncTimeout", Milliseconds, Some(MINUTE), 1..=ANY),
    /// The time of an instance's start-up code and `setup` together
    SetupTimeout("setupTimeout", Milliseconds, None, 1..=ANY),
    /// The time of one call of a filter
    FilterTimeout("filterTimeout", Milliseconds, None, 1..=ANY),
    /// The time of one call of an indexer
    IndexerTimeout("indexerTimeout", Milliseconds, None, 1..=ANY),
    /// The time of one call of a watchdog's checker, whatever it declares
    CheckerTimeout("checkerTimeout", Milliseconds, Some(5 * MINUTE), 1..=ANY),
    /// The component's file, from any source
    ComponentSize("componentSize", Bytes, Some(256 * MI), KI..=1024 * MI),
    /// The arguments of one call of an import, or the result of one export
    ValueSize("valueSize", Bytes, Some(16 * MI), 64 * KI..=ANY),
    /// The body of one response to outbound HTTP
    HttpResponseSize("httpResponseSize", Bytes, Some(8 * MI), KI..=ANY),
    /// Outbound HTTP requests of one instance that are in flight or unread
    HttpRequests("httpRequests", Count, Some(8), 1..=4096),
    /// Keys that one controller holds when the guest adds another
    QueuedKeys("queuedKeys", Count, Some(250_000), 1..=ANY),
    /// Delayed keys that one controller holds when the guest delays another
    Timers("timers", Count, Some(200_000), 1..=ANY),
    /// Cached reads that one key is subscribed to
    ReadsPerKey("readsPerKey", Count, Some(4096), 1..=ANY),
    /// Cached reads that all keys of one controller are subscribed to
    Reads("reads", Count, Some(1_000_000), 1..=ANY),
    /// Values of one object in one index
    IndexValues("indexValues", Count, Some(1000), 1..=ANY),
    /// Resource handles of one instance, such as streams, pollables and listings
    Handles("handles", Count, Some(1024), 16..=1_000_000),
    /// Cache listings that one call has open
    Listings("listings", Count, Some(64), 1..=ANY),
    /// Watchdog guards that one sync holds
    Guards("guards", Count, Some(64), 1..=ANY),
    /// Log lines, stdout and stderr of one call
    LogPerCall("logPerCall", Bytes, Some(256 * KI), KI..=ANY),
    /// Log lines, stdout and stderr of the component in a second, after a burst of ten times as much
    LogRate("logRate", Bytes, Some(MI), 4 * KI..=100 * MI),
    /// Series of all the component's own metrics
    MetricSeries("metricSeries", Count, Some(10_000), 1..=ANY),
    /// API calls of the component in a second, after a burst of as many
    ApiRate("apiRate", Count, Some(1000), 1..=1_000_000),
    /// The histories of one controller's keys, of which the oldest are forgotten
    KeyHistory("keyHistory", Bytes, Some(4 * MI), KI..=ANY),
}
