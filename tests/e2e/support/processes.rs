//! The machine's processes, as `ps` shows them.

use std::process::Command;

#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub resident_kib: u64,
    pub command: String,
}

impl Process {
    /// All processes, except those that have ended and only wait to be reaped.
    pub fn all() -> Vec<Self> {
        let columns = ["pid=", "ppid=", "rss=", "stat=", "args="]
            .into_iter()
            .flat_map(|column| ["-o", column]);
        let output = Command::new("ps")
            .arg("-Aww")
            .args(columns)
            .output()
            .expect("ps, from procps");
        assert!(output.status.success(), "{output:?}");
        let parse = |line: &str| {
            let mut words = line.split_whitespace();
            let (pid, parent) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            let (resident_kib, state) = (words.next()?.parse().ok()?, words.next()?);
            let command = words.collect::<Vec<_>>().join(" ");
            (!state.starts_with('Z')).then_some(Self {
                pid,
                parent,
                resident_kib,
                command,
            })
        };
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(parse)
            .collect()
    }

    pub fn find(pid: u32) -> Option<Self> {
        Self::all().into_iter().find(|process| process.pid == pid)
    }

    pub fn children_of(parent: u32) -> Vec<Self> {
        Self::all()
            .into_iter()
            .filter(|process| process.parent == parent)
            .collect()
    }

    pub fn is_alive(&self) -> bool {
        Self::find(self.pid).is_some_and(|process| process.command == self.command)
    }
}
