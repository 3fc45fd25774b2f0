//! What describes a component in `davit_host`: its source, grants and limits.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use davit_host::{
    ComponentConfig, ConfigError, Grant, HostPattern, InvalidInput, Limit, Limits, OciReference,
    Rule, Source, tracing,
};
use serde::Serialize;

use crate::implements;

fn component_config_type() {
    implements!(ComponentConfig: Clone, Debug, PartialEq, Send, Sync, FromStr<Err = InvalidInput>);
    fn public_fields(value: ComponentConfig) {
        let _: String = value.name;
        let _: Source = value.source;
        let _: Option<String> = value.digest;
        let _: bool = value.paused;
        let _: Option<tracing::level_filters::LevelFilter> = value.log_level;
        let _: serde_json::Value = value.config;
        let _: Vec<String> = value.namespaces;
        let _: Option<Vec<Grant>> = value.grants;
        let _: Option<u32> = value.workers;
        let _: Limits = value.limits;
        let _: BTreeMap<String, PathBuf> = value.secrets;
    }
    fn new(name: impl Into<String>, source: Source) -> ComponentConfig {
        ComponentConfig::new(name, source)
    }
}

fn config_error_type() {
    implements!(ConfigError: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    fn variants(value: ConfigError) {
        match value {
            ConfigError::File { path, problem, .. } => {
                let _: PathBuf = path;
                let _: String = problem;
            }
            ConfigError::Component { name, problem, .. } => {
                let _: String = name;
                let _: String = problem;
            }
            _ => {}
        }
    }
}

fn source_type() {
    implements!(Source: Clone, Debug, Eq, PartialEq, Send, Sync, FromStr<Err = InvalidInput>);
    implements!(Source: Display);
    let _: fn(PathBuf) -> Source = Source::Path;
    let _: fn(OciReference) -> Source = Source::Oci;
}

fn oci_reference_type() {
    implements!(OciReference: Clone, Debug, Eq, PartialEq, Send, Sync);
}

fn invalid_input_type() {
    implements!(InvalidInput: Clone, Debug, Eq, PartialEq, std::error::Error, Send, Sync);
    implements!(InvalidInput: From<String>);
}

fn grant_type() {
    implements!(Grant: Clone, Debug, Eq, PartialEq, Send, Sync, Serialize, Display);
    let _: fn(Rule) -> Grant = Grant::Rule;
    let _: fn(HostPattern) -> Grant = Grant::Host;
    let _: Grant = Grant::Liveness;
}

fn rule_type() {
    implements!(Rule: Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize, Send, Sync);
    let _: fn(&str, &str, &[&str]) -> Rule = Rule::new;
    fn public_fields(value: Rule) {
        let _: String = value.group;
        let _: String = value.resource;
        let _: String = value.subresource;
        let _: Vec<String> = value.verbs;
        let _: Vec<String> = value.names;
        let _: Vec<String> = value.namespaces;
    }
}

fn host_pattern_type() {
    implements!(HostPattern: Clone, Debug, Eq, PartialEq, Send, Sync, FromStr<Err = InvalidInput>);
    implements!(HostPattern: Display);
}

fn limit_type() {
    implements!(Limit: Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Send, Sync);
    let _: fn(Limit) -> &'static str = Limit::name;
    let _: fn(&str) -> Option<Limit> = Limit::named;
    let _: fn(Limit) -> &'static str = Limit::description;
    let _: fn(Limit) -> bool = Limit::is_host_wide;
    let _: Limit = Limit::Memory;
    let _: Limit = Limit::Instances;
    let _: Limit = Limit::Stack;
    let _: Limit = Limit::SyncTimeout;
    let _: Limit = Limit::SetupTimeout;
    let _: Limit = Limit::FilterTimeout;
    let _: Limit = Limit::IndexerTimeout;
    let _: Limit = Limit::CheckerTimeout;
    let _: Limit = Limit::ComponentSize;
    let _: Limit = Limit::ValueSize;
    let _: Limit = Limit::HttpResponseSize;
    let _: Limit = Limit::HttpRequests;
    let _: Limit = Limit::QueuedKeys;
    let _: Limit = Limit::Timers;
    let _: Limit = Limit::ReadsPerKey;
    let _: Limit = Limit::Reads;
    let _: Limit = Limit::IndexValues;
    let _: Limit = Limit::Handles;
    let _: Limit = Limit::Listings;
    let _: Limit = Limit::Guards;
    let _: Limit = Limit::LogPerCall;
    let _: Limit = Limit::LogRate;
    let _: Limit = Limit::MetricSeries;
    let _: Limit = Limit::ApiRate;
    const _: &[Limit] = Limit::ALL;
    const _: &[&str] = Limit::NAMES;
    const fn default_value(this: Limit) -> Option<u64> {
        Limit::default_value(this)
    }
    const fn maximum(this: Limit) -> u64 {
        Limit::maximum(this)
    }
}

fn limits_type() {
    implements!(Limits: Clone, Debug, Default, Eq, PartialEq, Send, Sync);
    let _: fn(&mut Limits, Limit, u64) -> Result<(), InvalidInput> = Limits::set;
    let _: fn(&Limits, Limit) -> bool = Limits::is_set;
    let _: fn(&Limits, &Limits) -> Limits = Limits::or;
    let _: fn(&Limits, Limit) -> u64 = Limits::get;
    let _: fn(&Limits, Limit) -> usize = Limits::count;
    let _: fn(&Limits, Limit) -> Duration = Limits::duration;
}

fn api_error_type() {}
