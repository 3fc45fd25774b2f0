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
        .for_each(|it| uses.container(it));
    pod.volumes.iter().flatten().for_each(|it| uses.volume(it));
    uses.0
}

#[derive(Default)]
struct Uses<'a>(BTreeSet<Use<'a>>);

impl<'a> Uses<'a> {
    fn add(&mut self, source: Source, name: &'a str, key: Option<&'a str>) {
        if !name.is_empty() {
            self.0.insert(Use { source, name, key });
        }
    }

    fn mount(&mut self, source: Source, name: &'a str, items: &'a Option<Vec<KeyToPath>>) {
        match items.as_deref() {
            None | Some([]) => self.add(source, name, None),
            Some(items) => items
                .iter()
                .for_each(|it| self.add(source, name, Some(&it.key))),
        }
    }

    fn container(&mut self, container: &'a Container) {
        for from in container.env_from.iter().flatten() {
            from.config_map_ref
                .iter()
                .for_each(|it| self.add(Source::ConfigMap, &it.name, None));
            from.secret_ref
                .iter()
                .for_each(|it| self.add(Source::Secret, &it.name, None));
        }
        for from in container
            .env
            .iter()
            .flatten()
            .filter_map(|it| it.value_from.as_ref())
        {
            from.config_map_key_ref
                .iter()
                .for_each(|it| self.add(Source::ConfigMap, &it.name, Some(&it.key)));
            from.secret_key_ref
                .iter()
                .for_each(|it| self.add(Source::Secret, &it.name, Some(&it.key)));
        }
    }

    fn volume(&mut self, volume: &'a Volume) {
        volume
            .config_map
            .iter()
            .for_each(|it| self.mount(Source::ConfigMap, &it.name, &it.items));
        if let Some(secret) = &volume.secret {
            self.mount(
                Source::Secret,
                secret.secret_name.as_deref().unwrap_or_default(),
                &secret.items,
            );
        }
        for projection in volume
            .projected
            .iter()
            .flat_map(|it| it.sources.iter().flatten())
        {
            projection
                .config_map
                .iter()
                .for_each(|it| self.mount(Source::ConfigMap, &it.name, &it.items));
            projection
                .secret
                .iter()
                .for_each(|it| self.mount(Source::Secret, &it.name, &it.items));
        }
    }
}
