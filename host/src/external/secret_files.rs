//! Reads the files that the operator lists in a component's `secrets`.

use std::{collections::BTreeMap, path::PathBuf};

use davit_core::{guest::imports::ApiError, text::quoted};
use tokio::io::AsyncReadExt;

const MAX_SECRET_BYTES: u64 = 1 << 20;

/// Reads the file on every call, so that the guest sees a rotated secret.
pub(super) async fn read(
    files: &BTreeMap<String, PathBuf>,
    name: &str,
) -> Result<Vec<u8>, ApiError> {
    let unavailable = |why: String| {
        ApiError::host(
            ApiError::UNAVAILABLE,
            format!("secret {}: {why}", quoted(name)),
        )
    };
    let path = files.get(name).ok_or_else(|| {
        unavailable("add it to the component's `secrets` in the configuration file".into())
    })?;
    let mut content = Vec::new();
    let read = async {
        tokio::fs::File::open(path)
            .await?
            .take(MAX_SECRET_BYTES + 1)
            .read_to_end(&mut content)
            .await
    };
    match read.await {
        Ok(length) if length as u64 > MAX_SECRET_BYTES => Err(ApiError::limit(format!(
            "secret {} has more than 1 MiB",
            quoted(name)
        ))),
        Ok(_) => Ok(content),
        Err(error) => Err(unavailable(format!(
            "cannot read {}: {error}",
            path.display()
        ))),
    }
}
