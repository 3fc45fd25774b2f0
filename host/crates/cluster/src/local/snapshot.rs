//! Takes a local cluster back to an earlier state, as a restore of etcd from a backup does.

use std::{fs, io, path::Path};

use super::{API_SERVER, ETCD, ETCD_DATA, LocalCluster, LocalClusterError, despite_lost_ports};

const SNAPSHOT: &str = "etcd-snapshot";

impl LocalCluster {
    /// Copies etcd's data, in place of any earlier copy. etcd is stopped for that moment.
    #[doc(hidden)]
    pub fn snapshot_etcd(&self) -> Result<(), LocalClusterError> {
        let dir = &self.api_server.dir;
        let copy = || replace_folder(&dir.join(ETCD_DATA), &dir.join(SNAPSHOT));
        let copied = self.processes.lock().while_stopped(ETCD, copy);
        copied.map_err(|error| LocalClusterError::Prepare(error.into()))
    }

    /// Kills etcd and the API server, and starts them again on the last
    /// [snapshot](Self::snapshot_etcd). Later writes are lost, and resource versions go back.
    #[doc(hidden)]
    pub async fn restore_etcd(&self) -> Result<(), LocalClusterError> {
        let dir = &self.api_server.dir;
        if !dir.join(SNAPSHOT).is_dir() {
            let cause = "there is no snapshot of etcd to restore";
            return Err(LocalClusterError::Prepare(cause.into()));
        }
        despite_lost_ports(|| async {
            self.processes.lock().kill(API_SERVER);
            self.processes.lock().kill(ETCD);
            replace_folder(&dir.join(SNAPSHOT), &dir.join(ETCD_DATA))
                .map_err(|error| LocalClusterError::Prepare(error.into()))?;
            self.start_etcd().await?;
            self.start_api_server().await
        })
        .await
    }
}

fn replace_folder(source: &Path, destination: &Path) -> io::Result<()> {
    if destination.exists() {
        fs::remove_dir_all(destination)?;
    }
    fs::create_dir(destination)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let (path, copy) = (entry.path(), destination.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            replace_folder(&path, &copy)?;
        // etcd keeps its next log file ready under this ending: 64 MB of zeroes.
        } else if path.extension().is_none_or(|ending| ending != "tmp") {
            fs::copy(path, copy)?;
        }
    }
    Ok(())
}
