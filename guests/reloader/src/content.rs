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
/// The fingerprint recorded for a required object that was deleted after the pods had started.
pub(crate) const GONE: &str = "gone";

/// `SCHEME:HEX` of what a use holds, and of what the use would hold if its key were missing.
pub(crate) struct Fingerprint {
    pub(crate) value: String,
    without_key: Option<String>,
}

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

/// Returns `None` if the object does not exist. Without `hash_key`, the HMAC key for a Secret is
/// its UID.
pub(crate) fn fingerprint(
    cx: &Context,
    workload: &Key,
    used: &Use,
    hash_key: Option<&[u8]>,
) -> Result<Option<Fingerprint>> {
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
    let fingerprint = |scheme: &str, secret: &[u8], entries: BTreeMap<&str, &[u8]>| Fingerprint {
        value: format!("{scheme}:{}", digest(secret, entries)),
        without_key: used
            .key
            .map(|_| format!("{scheme}:{}", digest(secret, BTreeMap::new()))),
    };
    Ok(match (used.source, hash_key) {
        (Source::ConfigMap, _) => cx
            .get::<ConfigMap>(&key)?
            .map(|config_map| fingerprint("plain", b"", config_map.entries())),
        (Source::Secret, None) => cx.get::<Secret>(&key)?.map(|object| {
            let uid = object.uid().unwrap_or_default();
            fingerprint("uid", uid.as_bytes(), object.entries())
        }),
        (Source::Secret, Some(secret)) => cx.get::<Secret>(&key)?.map(|object| {
            let scheme = format!("key-{:.8}", mac(secret, []));
            fingerprint(&scheme, secret, object.entries())
        }),
    })
}

impl Fingerprint {
    /// Whether a container may be running with the content that `old` stands for.
    pub(crate) fn outdates(&self, old: &str, used: &Use) -> bool {
        if old == self.value {
            false
        } else if old == ABSENT || self.without_key.as_deref() == Some(old) {
            // A container that requires the content has waited for it, and starts by itself.
            used.optional
        } else {
            // Fingerprints of different schemes or keys cannot be compared.
            old == GONE || old.split(':').next() == self.value.split(':').next()
        }
    }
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
