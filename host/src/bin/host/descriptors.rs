//! The limit on open files. Without HTTP/2, each watch needs a connection of its own.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Linux's default ceiling, and then the one of macOS, whose hard limit claims to be infinite.
const CEILINGS: [u64; 2] = [1 << 20, 10_240];

/// Raises the soft limit to the hard one, as every Go program does.
pub fn raise_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    for ceiling in CEILINGS {
        let wanted = maximum.unwrap_or(u64::MAX).min(ceiling);
        let raised = Rlimit {
            current: Some(wanted),
            maximum,
        };
        if current.is_none_or(|soft| soft >= wanted) || setrlimit(Resource::Nofile, raised).is_ok()
        {
            return;
        }
    }
}
