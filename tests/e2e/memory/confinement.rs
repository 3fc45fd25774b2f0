//! A real limit on a host's memory: a cgroup where the test may make one, and else an rlimit.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// An rlimit also counts stacks and other pages that are never touched.
const RLIMIT_ALLOWANCE: u64 = 256 << 20;

pub enum Confinement {
    /// A child of the test's own cgroup, so that the limits on the test still apply.
    Cgroup(PathBuf),
    Rlimit(u64),
}

impl Confinement {
    pub fn new(bytes: u64) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let cgroup = memberships.lines().find_map(|line| {
            let (mount, file, own) = match line.split_once(':')?.1.split_once(":/")? {
                ("memory", own) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", own),
                ("", own) => ("/sys/fs/cgroup", "memory.max", own),
                _ => return None,
            };
            let parent = Path::new(mount).join(own);
            parent.join(file).exists().then_some(())?;
            let folder = parent.join(format!("davit-test-{}", std::process::id()));
            fs::create_dir(&folder).ok()?;
            // Removes the folder again if the limit cannot be set.
            let cgroup = Self::Cgroup(folder.clone());
            fs::write(folder.join(file), bytes.to_string()).ok()?;
            Some(cgroup)
        });
        cgroup.unwrap_or(Self::Rlimit(bytes))
    }

    /// `host`, started under the limit. The host finds a cgroup's limit by itself.
    pub fn confine(&self, host: &Command) -> Command {
        let mut shell = Command::new("sh");
        match self {
            Self::Cgroup(folder) => shell
                .args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#])
                .arg(folder),
            Self::Rlimit(bytes) => shell
                .args(["-c", r#"ulimit -d "$0" && exec "$@""#])
                .arg(((bytes + RLIMIT_ALLOWANCE) >> 10).to_string()),
        };
        shell.arg(host.get_program()).args(host.get_args());
        if let Self::Rlimit(bytes) = self {
            shell.arg(format!("--memory-budget={bytes}"));
        }
        for (name, value) in host.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        if let Self::Cgroup(folder) = self {
            let _ = fs::remove_dir(folder);
        }
    }
}
