//! A subcommand that has run to its end.

use std::{ffi::OsStr, process::Command};

use serde_json::Value;

use super::Host;

#[derive(Debug)]
pub struct Answer {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Answer {
    /// Runs `host SUBCOMMAND ARGS` in the environment of [`Host::command`]. Blocks.
    pub fn of(subcommand: &str, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let usual = Host::command([""; 0]);
        let mut command = Command::new(usual.get_program());
        for (name, value) in usual.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        Self::of_command(command.arg(subcommand).args(args))
    }

    pub fn of_command(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            code: output.status.code(),
            stdout,
            stderr,
        }
    }

    /// Checks that the subcommand succeeded, and returns what it printed.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}
