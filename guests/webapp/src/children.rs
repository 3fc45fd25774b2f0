//! The Deployment and the Service that a WebApp should have.

use std::collections::BTreeMap;

use davit_guest::prelude::*;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec},
        core::v1::{
            Container, ContainerPort, EnvVar, PodSpec, PodTemplateSpec, Service, ServicePort,
            ServiceSpec,
        },
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};

use crate::resource::WebApp;

pub(crate) const LABEL: &str = "davit.example/webapp";

fn labels(app: &WebApp) -> Option<BTreeMap<String, String>> {
    Some([(LABEL.into(), app.name_any())].into())
}

fn metadata(app: &WebApp) -> ObjectMeta {
    ObjectMeta {
        labels: labels(app),
        ..app.key().metadata()
    }
}

pub(crate) fn deployment(app: &WebApp) -> Result<Deployment> {
    let env = app.spec.env.clone().into_iter();
    let container = Container {
        name: "app".into(),
        image: Some(app.spec.image.clone()),
        ports: Some(vec![ContainerPort {
            container_port: app.spec.port,
            ..Default::default()
        }]),
        env: Some(
            env.map(|(name, value)| EnvVar {
                name,
                value: Some(value),
                ..Default::default()
            })
            .collect(),
        )
        .filter(|variables: &Vec<_>| !variables.is_empty()),
        ..Default::default()
    };
    let spec = DeploymentSpec {
        replicas: Some(app.spec.replicas),
        selector: LabelSelector {
            match_labels: labels(app),
            ..Default::default()
        },
        template: PodTemplateSpec {
            metadata: Some(ObjectMeta {
                labels: labels(app),
                ..Default::default()
            }),
            spec: Some(PodSpec {
                containers: vec![container],
                ..Default::default()
            }),
        },
        ..Default::default()
    };
    Deployment {
        metadata: metadata(app),
        spec: Some(spec),
        ..Default::default()
    }
    .controlled_by(app)
}

pub(crate) fn service_port(app: &WebApp) -> ServicePort {
    let port = app.spec.port;
    ServicePort {
        name: Some("http".into()),
        port,
        target_port: Some(IntOrString::Int(port)),
        ..Default::default()
    }
}

pub(crate) fn service(app: &WebApp) -> Result<Service> {
    let spec = ServiceSpec {
        selector: labels(app),
        ports: Some(vec![service_port(app)]),
        ..Default::default()
    };
    Service {
        metadata: metadata(app),
        spec: Some(spec),
        ..Default::default()
    }
    .controlled_by(app)
}
