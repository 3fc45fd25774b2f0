//! What differs between Deployments and StatefulSets.

use davit_guest::prelude::*;
use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::PodTemplateSpec,
};

use crate::{
    RELOADED_AT,
    uses::{self, Use},
};

pub(crate) trait Workload: Typed {
    fn template(&self) -> Option<&PodTemplateSpec>;

    fn template_mut(&mut self) -> &mut PodTemplateSpec;

    /// Whether there are pods of an older template.
    fn is_rolling(&self) -> bool;

    /// Whether a pod of the current template is known to have started.
    fn has_started(&self) -> bool;

    /// False if the workload cannot have lost an annotation since it was created.
    fn may_have_been_replaced(&self) -> bool;

    fn uses(&self) -> Vec<Use<'_>> {
        self.template()
            .and_then(|template| template.spec.as_ref())
            .into_iter()
            .flat_map(uses::of)
            .collect()
    }

    fn reloaded_at(&self) -> Option<&str> {
        self.template_annotation(RELOADED_AT)
    }

    fn template_annotation(&self, name: &str) -> Option<&str> {
        let annotations = self.template()?.metadata.as_ref()?.annotations.as_ref()?;
        annotations.get(name).map(String::as_str)
    }
}

impl Workload for Deployment {
    fn template(&self) -> Option<&PodTemplateSpec> {
        Some(&self.spec.as_ref()?.template)
    }

    fn template_mut(&mut self) -> &mut PodTemplateSpec {
        &mut self.spec.get_or_insert_default().template
    }

    fn is_rolling(&self) -> bool {
        self.status.as_ref().is_some_and(|status| {
            status.updated_replicas.unwrap_or(0) < status.replicas.unwrap_or(0)
        })
    }

    fn has_started(&self) -> bool {
        !self.is_rolling()
            && self.status.as_ref().is_some_and(|status| {
                status.observed_generation >= self.metadata.generation
                    && status.ready_replicas > Some(0)
            })
    }

    fn may_have_been_replaced(&self) -> bool {
        // A change to a Deployment's annotations raises its generation.
        self.metadata.generation > Some(1)
    }
}

impl Workload for StatefulSet {
    fn template(&self) -> Option<&PodTemplateSpec> {
        Some(&self.spec.as_ref()?.template)
    }

    fn template_mut(&mut self) -> &mut PodTemplateSpec {
        &mut self.spec.get_or_insert_default().template
    }

    fn is_rolling(&self) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| status.current_revision != status.update_revision)
    }

    fn has_started(&self) -> bool {
        !self.is_rolling()
            && self.status.as_ref().is_some_and(|status| {
                status.observed_generation >= self.metadata.generation
                    && status.ready_replicas > Some(0)
            })
    }

    fn may_have_been_replaced(&self) -> bool {
        true
    }
}
