//! The flags on how guests are compiled, limited, judged and recorded.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use davit_host::{
    Error, Limit, Options, RecordingOptions,
    units::{parse_bytes, parse_duration, parse_limit, parse_positive_duration},
};

use super::COMPILE_COMMAND;

#[derive(Args)]
#[command(next_help_heading = "Guests")]
pub(crate) struct GuestFlags {
    /// The deadline of a sync, and by default of a guest's setup, filters and indexers
    #[arg(
        long,
        env = "DAVIT_SYNC_TIMEOUT",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = |text: &str| parse_limit(Limit::SyncTimeout, text)
    )]
    sync_timeout: u64,
    /// The memory of one guest instance
    #[arg(
        long,
        env = "DAVIT_MEMORY_LIMIT",
        value_name = "SIZE",
        default_value = "128Mi",
        value_parser = |text: &str| parse_limit(Limit::Memory, text)
    )]
    memory_limit: u64,
    /// The memory of the whole host: instances, caches, mailboxes and compilers [default: from the
    /// cgroup's limit]
    #[arg(
        long,
        env = "DAVIT_MEMORY_BUDGET",
        value_name = "SIZE",
        value_parser = parse_bytes
    )]
    memory_budget: Option<u64>,
    /// A limit of each component that does not set its own, such as apiRate=50; see docs/limits.md.
    /// Repeatable
    #[arg(
        long,
        env = "DAVIT_LIMIT",
        value_name = "NAME=VALUE",
        value_delimiter = ',',
        value_parser = parse_named_limit
    )]
    limit: Vec<(Limit, u64)>,
    /// How long a key waits for the cache to show its writes, before it reads live instead
    #[arg(
        long,
        env = "DAVIT_OWN_WRITES_TIMEOUT",
        value_name = "DURATION",
        default_value = "10s",
        value_parser = parse_duration
    )]
    own_writes_timeout: Duration,
    /// A key is throttled once its own writes have queued it this many times in a row within 10 s
    #[arg(
        long,
        env = "DAVIT_HOT_LOOP_THRESHOLD",
        value_name = "NUMBER",
        default_value_t = 20,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    hot_loop_threshold: u32,
    /// How long a new revision must sync before it is good; 0s for no probation
    #[arg(
        long,
        env = "DAVIT_PROBATION",
        value_name = "DURATION",
        default_value = "1m",
        value_parser = parse_duration
    )]
    probation: Duration,
    /// Hold a new revision unless a run with its writes captured stays within the limits of
    /// `shadow`; see docs/shadow.md
    #[arg(long, env = "DAVIT_SHADOW")]
    shadow: bool,
    /// Record the retries of failed keys in this folder, for `host replay`
    #[arg(long, env = "DAVIT_RECORD_DIR", value_name = "DIR")]
    record_dir: Option<PathBuf>,
    /// Keep Secrets, secret files, HTTP headers and random bytes in recordings
    #[arg(long, env = "DAVIT_RECORD_SECRETS")]
    pub(crate) record_secrets: bool,
    /// The name server of the DNS owner check [default: the system's]
    #[arg(
        long,
        env = "DAVIT_WATCHDOG_NAME_SERVER",
        value_name = "IP[:PORT]",
        value_parser = parse_name_server
    )]
    watchdog_name_server: Option<SocketAddr>,
    /// Where compiled code, pulled components and rollout records are kept [default: davit in the user's cache folder]
    #[arg(long, env = "DAVIT_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Compiled code and pulled files may each take this much; the least recently used are removed
    #[arg(
        long,
        env = "DAVIT_CACHE_SIZE",
        value_name = "SIZE",
        default_value = "512Mi",
        value_parser = parse_bytes
    )]
    cache_size: u64,
    /// The deadline of compiling one component
    #[arg(
        long,
        env = "DAVIT_COMPILE_TIMEOUT",
        value_name = "DURATION",
        default_value = "5m",
        value_parser = parse_positive_duration
    )]
    compile_timeout: Duration,
}

impl GuestFlags {
    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        let with_own_flag = [
            (Limit::SyncTimeout, self.sync_timeout),
            (Limit::Memory, self.memory_limit),
        ];
        for (limit, value) in with_own_flag.into_iter().chain(self.limit) {
            options
                .limits
                .set(limit, value)
                .map_err(|error| Error::Options(error.into()))?;
        }
        options.memory_budget = self.memory_budget;
        options.own_writes_timeout = self.own_writes_timeout;
        options.hot_loop_threshold = self.hot_loop_threshold;
        options.probation = self.probation;
        options.shadow = self.shadow;
        options.recording = self.record_dir.map(|dir| {
            let mut recording = RecordingOptions::new(dir);
            recording.with_secrets = self.record_secrets;
            recording
        });
        options.watchdog_name_server = self.watchdog_name_server;
        options.compile.command =
            own_program().map(|program| (program, vec![COMPILE_COMMAND.into()]));
        options.compile.cache_dir = self.cache_dir.or_else(default_cache_dir);
        options.compile.cache_bytes = self.cache_size;
        options.compile.timeout = self.compile_timeout;
        Ok(())
    }
}

fn parse_named_limit(text: &str) -> Result<(Limit, u64), String> {
    let (name, value) = text
        .split_once('=')
        .ok_or("write NAME=VALUE, such as apiRate=50")?;
    let limit = Limit::named(name.trim())
        .ok_or_else(|| format!("the limits are {}", Limit::NAMES.join(", ")))?;
    Ok((limit, parse_limit(limit, value)?))
}

fn parse_name_server(text: &str) -> Result<SocketAddr, String> {
    let without_port = |_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53));
    text.parse()
        .or_else(without_port)
        .map_err(|_| "write an IP address, with or without a port".into())
}

pub(crate) fn default_cache_dir() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    Some(
        configured
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
            .join("davit"),
    )
}

/// The path of this program. On Linux, the path still works after the file has been replaced.
pub(crate) fn own_program() -> Option<PathBuf> {
    Some(PathBuf::from("/proc/self/exe"))
        .filter(|path| path.exists())
        .or_else(|| std::env::current_exe().ok())
}
