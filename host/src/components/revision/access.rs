//! Compares what a revision can reach with what a new configuration allows.

use davit_core::guest::grants::Grants;

use super::Revision;
use crate::{
    ComponentConfig, Options, components::rollout::messages::AccessFit,
    sources::signature::is_trusted,
};

impl Revision {
    pub(in crate::components) fn access_fit(
        &self,
        new: &ComponentConfig,
        options: &Options,
    ) -> AccessFit {
        if !is_trusted(
            self.digest(),
            self.proof.as_deref(),
            new.verify_keys(options),
        ) {
            return AccessFit::NotGranted(
                "it is not known to be signed by one of the new keys".into(),
            );
        }
        match new.admit(self.guest.declaration()) {
            Err(why) => AccessFit::NotGranted(why),
            Ok(_) if self.exceeds_new_access(new) => AccessFit::Exceeds,
            Ok(_) => AccessFit::Within,
        }
    }

    /// Whether `new` takes away a namespace, a secret or a grant that this revision has.
    pub(crate) fn exceeds_new_access(&self, new: &ComponentConfig) -> bool {
        !self.keeps_access(&self.config, new)
    }

    /// Whether `new` gives this revision a namespace, a secret or a grant that it lacks.
    pub(in crate::components) fn gains_access(&self, new: &ComponentConfig) -> bool {
        let keeps_names = new
            .host_paths()
            .all(|path| self.config.host_paths().any(|known| known == path));
        !(keeps_names && self.keeps_access(new, &self.config))
    }

    fn keeps_access(&self, old: &ComponentConfig, new: &ComponentConfig) -> bool {
        let keeps_namespaces = new.namespaces.is_empty()
            || (!old.namespaces.is_empty()
                && (old.namespaces.iter()).all(|namespace| new.namespaces.contains(namespace)));
        let mut secret_paths = old.host_paths();
        let keeps_secrets =
            secret_paths.all(|(_, path)| new.host_paths().any(|(_, kept)| kept == path));
        keeps_namespaces && keeps_secrets && self.keeps_grants(old, new)
    }

    fn keeps_grants(&self, old: &ComponentConfig, new: &ComponentConfig) -> bool {
        let Some(new_lines) = &new.grants else {
            return true;
        };
        let declaration = self.guest.declaration();
        let are_all_kept = (old.grants.as_ref())
            .is_some_and(|lines| lines.iter().all(|line| new_lines.contains(line)));
        are_all_kept
            || match (
                old.admit(declaration),
                Grants::admit(declaration, &old.namespaces, Some(new_lines)),
            ) {
                (Ok(before), Ok(after)) => before.reach_as_far_as(&after),
                _ => false,
            }
    }
}
