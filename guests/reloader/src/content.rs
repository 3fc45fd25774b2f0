//! Fingerprints of what ConfigMaps and Secrets hold.
//!
//! Fingerprints are stored on workloads, which more people can read than Secrets. A plain hash
//! would let those people test guesses at a password, so a Secret's fingerprint is an HMAC under a
//! key that the workload does not show.

use std::collections::BTreeMap;

use davit_guest::prelude::*;
use hmac::{Hmac, KeyInit, Mac};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use sha2::Sha256;

use crate::uses::{Source, Use};

/// The fingerprint recorded for an object that has never existed.
pub(crate) const ABSENT: &str = "absent";

pub(crate) trait Content: Typed {
    const SOURCE: Source;

    fn entries(&self) -> BTreeMap<&str, &[u8]>;
}

impl Content for ConfigMap {
    const SOURCE: Source = Source::ConfigMap;

    fn entries(&self) -> BTreeMap<&str, &[u8]> {
        let text = self
            .data
            .iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), value.as_bytes()));
        text.chain(
            self.binary_data
                .iter()
                .flatten()
                .map(|(key, value)| (key.as_str(), &value.0[..])),
        )
        .collect()
    }
}

impl Content for Secret {
    const SOURCE: Source = Source::Secret;

    fn entries(&self) -> BTreeMap<&str, &[u8]> {
        self.data
            .iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), &value.0[..]))
            .collect()
    }
}

/// Returns `SCHEME:HEX`, or `None` if the object does not exist. Without `hash_key`, the HMAC key
/// for a Secret is its UID.
pub(crate) fn fingerprint(
    cx: &Context,
    workload: &Key,
    used: &Use,
    hash_key: Option<&[u8]>,
) -> Result<Option<String>> {
    let key = Key::new(&workload.namespace, used.name);
    // Hash the workload and the use too. Otherwise someone could put a guess into an object of
    // their own, and compare the two fingerprints.
    let place = format!("{workload}/{used}");
    let digest = |secret: &[u8], entries: BTreeMap<&str, &[u8]>| {
        let entries = entries
            .into_iter()
            .filter(|(name, _)| used.key.is_none_or(|key| key == *name));
        mac(
            secret,
            entries
                .flat_map(|(name, value)| [name.as_bytes(), value])
                .chain([place.as_bytes()]),
        )
    };
    Ok(match (used.source, hash_key) {
        (Source::ConfigMap, _) => cx
            .get::<ConfigMap>(&key)?
            .map(|config_map| format!("plain:{}", digest(b"", config_map.entries()))),
        (Source::Secret, None) => cx.get::<Secret>(&key)?.map(|object| {
            format!(
                "uid:{}",
                digest(
                    object.uid().unwrap_or_default().as_bytes(),
                    object.entries()
                )
            )
        }),
        (Source::Secret, Some(secret)) => cx.get::<Secret>(&key)?.map(|object| {
            format!(
                "key-{:.8}:{}",
                mac(secret, []),
                digest(secret, object.entries())
            )
        }),
    })
}

/// Fingerprints made with different schemes or keys cannot be compared, so they count as unchanged.
pub(crate) fn has_changed(old: &str, new: &str) -> bool {
    old != new && (old == ABSENT || old.split(':').next() == new.split(':').next())
}

fn mac<'a>(secret: &[u8], parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
    for part in parts {
        mac.update(&(part.len() as u64).to_be_bytes());
        mac.update(part);
    }
    mac.finalize().into_bytes()[..16]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
