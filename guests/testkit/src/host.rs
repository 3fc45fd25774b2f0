//! The `host` binary, as a child process that logs into a file.

use std::{
    ffi::OsString,
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{Error, PATIENCE, wait::retry};

// A common DNS tool is also called `host`, and may come first on the PATH.
const REMEDY: &str = "if this is not Davit's host, set DAVIT_HOST to its path";
const MAX_ANSWER_BYTES: u64 = 64 << 10;

/// `named` is the value of `DAVIT_HOST`.
pub(crate) fn program(named: Option<OsString>) -> PathBuf {
    named
        .filter(|path| !path.is_empty())
        .unwrap_or("host".into())
        .into()
}

pub(crate) struct Host {
    child: Child,
    log: NamedTempFile,
}

impl Host {
    pub(crate) async fn start(
        program: &Path,
        kubeconfig: &Path,
        args: &[OsString],
    ) -> Result<Self, Error> {
        let failed = |problem| Error::Host {
            program: program.into(),
            problem,
        };
        let spawned = Self::spawn(program, kubeconfig, args);
        let mut host =
            spawned.map_err(|error| failed(format!("cannot run it: {error}; {REMEDY}")))?;
        let exit = retry(async || match host.child.try_wait() {
            Ok(Some(status)) => Ok(Some(status)),
            _ => host.readiness().await.map(|()| None),
        });
        match exit.await {
            Ok(None) => Ok(host),
            Ok(Some(status)) => Err(failed(format!(
                "it ended ({status}); {REMEDY}. Its log:\n{}",
                host.log()
            ))),
            Err(why) => Err(failed(format!(
                "it was not ready within {PATIENCE:?}: {why}"
            ))),
        }
    }

    fn spawn(program: &Path, kubeconfig: &Path, args: &[OsString]) -> io::Result<Self> {
        let log = NamedTempFile::new()?;
        let mut command = Command::new(program);
        command.args([
            "--health-probe-bind-address=127.0.0.1:0",
            "--metrics-bind-address=0",
            "--log-format=json",
        ]);
        command.arg("--kubeconfig").arg(kubeconfig).args(args);
        // The host also reads flags from these variables. Keep the developer's settings out of
        // tests.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"DAVIT_"))
        {
            command.env_remove(name);
        }
        command
            .stdin(Stdio::null())
            .stdout(log.as_file().try_clone()?)
            .stderr(log.as_file().try_clone()?);
        Ok(Self {
            child: command.spawn()?,
            log,
        })
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap_or_default()).into()
    }

    fn probe_address(&self) -> Option<SocketAddr> {
        let log = self.log();
        let mut lines = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.find(|line| line["message"] == "listening" && line["server"] == "probes")?["address"]
            .as_str()?
            .parse()
            .ok()
    }

    async fn readiness(&self) -> Result<(), String> {
        let address = self
            .probe_address()
            .ok_or("it has not logged where it listens")?;
        let ask = async {
            let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
            stream
                .write_all(b"GET /readyz?verbose HTTP/1.0\r\n\r\n")
                .await?;
            stream
                .take(MAX_ANSWER_BYTES)
                .read_to_string(&mut answer)
                .await
                .map(|_| answer)
        };
        let answer = ask.await.map_err(|error| error.to_string())?;
        match answer.split(' ').nth(1) {
            Some("200") => Ok(()),
            _ => Err(answer.split_once("\r\n\r\n").unwrap_or_default().1.into()),
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        eprintln!("--- the host's log ---\n{}---", self.log());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_comes_before_the_path() {
        assert_eq!(program(Some("/opt/davit".into())), Path::new("/opt/davit"));
        assert_eq!(
            [program(None), program(Some("".into()))],
            [Path::new("host"); 2]
        );
    }

    #[tokio::test]
    async fn a_missing_or_foreign_program_is_named_with_the_remedy() {
        let dir = tempfile::tempdir().unwrap();
        for (program, cause) in [
            (dir.path().join("absent"), "cannot run it"),
            ("false".into(), "it ended"),
        ] {
            let error = Host::start(&program, dir.path(), &[])
                .await
                .err()
                .unwrap()
                .to_string();
            assert!(
                error.starts_with(&format!("{}: {cause}", program.display()))
                    && error.contains(REMEDY),
                "{error}"
            );
        }
    }
}
