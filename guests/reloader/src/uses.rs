//! Which ConfigMaps and Secrets a pod reads, and which of their keys.

use std::{collections::BTreeSet, fmt};

use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, Volume};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Source {
    ConfigMap,
    Secret,
}

impl Source {
    /// Such as `Secret/db`.
    pub(crate) fn object(self, name: &str) -> String {
        format!("{self:?}/{name}")
    }
}

/// One key of an object, or all of it.
#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Use<'a> {
    pub(crate) source: Source,
    pub(crate) name: &'a str,
    pub(crate) key: Option<&'a str>,
    /// Whether a container can start without it.
    pub(crate) optional: bool,
}

impl fmt::Display for Use<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source.object(self.name))?;
        self.key.map_or(Ok(()), |key| write!(f, "/{key}"))
    }
}

pub(crate) fn of(pod: &PodSpec) -> BTreeSet<Use<'_>> {
    let mut uses = Uses::default();
    pod.containers
        .iter()
        .chain(pod.init_containers.iter().flatten())
        .for_each(|container| uses.container(container));
    pod.volumes
        .iter()
        .flatten()
        .for_each(|volume| uses.volume(volume));
    uses.0
}

#[derive(Default)]
struct Uses<'a>(BTreeSet<Use<'a>>);

impl<'a> Uses<'a> {
    fn add(&mut self, source: Source, name: &'a str, key: Option<&'a str>, optional: Option<bool>) {
        if !name.is_empty() {
            self.0.insert(Use {
                source,
                name,
                key,
                optional: optional == Some(true),
            });
        }
    }

    fn mount(
        &mut self,
        source: Source,
        name: &'a str,
        items: &'a Option<Vec<KeyToPath>>,
        optional: Option<bool>,
    ) {
        match items.as_deref() {
            None | Some([]) => self.add(source, name, None, optional),
            Some(items) => items
                .iter()
                .for_each(|item| self.add(source, name, Some(&item.key), optional)),
        }
    }

    fn container(&mut self, container: &'a Container) {
        for from in container.env_from.iter().flatten() {
            from.config_map_ref.iter().for_each(|reference| {
                self.add(Source::ConfigMap, &reference.name, None, reference.optional)
            });
            from.secret_ref.iter().for_each(|reference| {
                self.add(Source::Secret, &reference.name, None, reference.optional)
            });
        }
        for from in container
            .env
            .iter()
            .flatten()
            .filter_map(|variable| variable.value_from.as_ref())
        {
            from.config_map_key_ref.iter().for_each(|selector| {
                self.add(
                    Source::ConfigMap,
                    &selector.name,
                    Some(&selector.key),
                    selector.optional,
                )
            });
            from.secret_key_ref.iter().for_each(|selector| {
                self.add(
                    Source::Secret,
                    &selector.name,
                    Some(&selector.key),
                    selector.optional,
                )
            });
        }
    }

    fn volume(&mut self, volume: &'a Volume) {
        volume.config_map.iter().for_each(|config_map| {
            self.mount(
                Source::ConfigMap,
                &config_map.name,
                &config_map.items,
                config_map.optional,
            )
        });
        if let Some(secret) = &volume.secret {
            self.mount(
                Source::Secret,
                secret.secret_name.as_deref().unwrap_or_default(),
                &secret.items,
                secret.optional,
            );
        }
        for projection in volume
            .projected
            .iter()
            .flat_map(|projected| projected.sources.iter().flatten())
        {
            projection.config_map.iter().for_each(|config_map| {
                self.mount(
                    Source::ConfigMap,
                    &config_map.name,
                    &config_map.items,
                    config_map.optional,
                )
            });
            projection.secret.iter().for_each(|secret| {
                self.mount(Source::Secret, &secret.name, &secret.items, secret.optional)
            });
        }
    }
}
