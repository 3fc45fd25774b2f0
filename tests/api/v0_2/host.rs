//! The additions at the root of `davit_host`, and in its modules `cluster` and `core`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use davit_host::cluster::ElectionError;
use davit_host::core::{ApiError, cache::Object, gate::Interruption};
use davit_host::webhook::WebhookOptions;
use davit_host::{
    Allowance, ComponentConfig, ControllerConfig, Election, InvalidInput, Limit, ManagerError,
    OciOptions, Options, ProcessConfig, RecordingOptions, Shadow, ShadowLimits, VerifyKey,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::implements;

fn options_fields(value: Options) {
    let _: Option<u64> = value.memory_budget;
    let _: bool = value.shadow;
    let _: Option<WebhookOptions> = value.webhooks;
    let _: bool = value.apply_crds;
    let _: Option<RecordingOptions> = value.recording;
}

fn oci_options_fields(value: OciOptions) {
    let _: Vec<VerifyKey> = value.verify_keys;
}

fn election_fields(value: Election) {
    let _: bool = value.sharding;
    let _: u32 = value.shards;
}

fn component_config_fields(value: ComponentConfig) {
    let _: ProcessConfig = value.process;
    let _: BTreeMap<String, PathBuf> = value.folders;
    let _: Option<u32> = value.shards;
    let _: BTreeMap<String, ControllerConfig> = value.controllers;
    let _: Option<bool> = value.apply_crds;
    let _: Option<Duration> = value.probation;
    let _: Shadow = value.shadow;
    let _: Vec<VerifyKey> = value.verify;
}

fn variants() {
    let _: Limit = Limit::KeyHistory;
    let _: fn(io::Error) -> ManagerError = ManagerError::Thread;
    let _: fn(usize) -> ElectionError = ElectionError::NameTooLongForSharding;
    let _: fn(String) -> Interruption = Interruption::Memory;
}

fn recording_options_type() {
    implements!(RecordingOptions: Clone, Debug, Send, Sync);
    fn public_fields(value: RecordingOptions) {
        let _: PathBuf = value.dir;
        let _: bool = value.with_secrets;
    }
    fn new(dir: impl Into<PathBuf>) -> RecordingOptions {
        RecordingOptions::new(dir)
    }
}

fn controller_config_type() {
    implements!(ControllerConfig: Clone, Debug, Default, PartialEq, Send, Sync);
    fn public_fields(value: ControllerConfig) {
        let _: Option<u32> = value.workers;
        let _: bool = value.paused;
    }
}

fn process_config_type() {
    implements!(ProcessConfig: Clone, Debug, Default, Eq, Hash, PartialEq, Send, Sync);
    implements!(ProcessConfig: Serialize, DeserializeOwned);
    let _: fn(&ProcessConfig) -> bool = ProcessConfig::is_empty;
    let _: fn(&ProcessConfig) -> Result<(), String> = ProcessConfig::validate;
    fn public_fields(value: ProcessConfig) {
        let _: Vec<String> = value.args;
        let _: BTreeMap<String, String> = value.env;
        let _: BTreeMap<String, String> = value.files;
    }
}

fn shadow_type() {
    implements!(Shadow: Clone, Debug, Default, PartialEq, Send, Sync);
    let _: Shadow = Shadow::AsHost;
    let _: Shadow = Shadow::Off;
    let _: fn(ShadowLimits) -> Shadow = Shadow::On;
}

fn shadow_limits_type() {
    implements!(ShadowLimits: Clone, Debug, Default, PartialEq, Send, Sync);
    fn public_fields(value: ShadowLimits) {
        let _: Allowance = value.max_changed;
        let _: Allowance = value.max_deleted;
        let _: Allowance = value.max_failed;
        let _: Duration = value.timeout;
    }
}

fn allowance_type() {
    implements!(Allowance: Clone, Copy, Debug, Display, PartialEq, Send, Sync);
    let _: fn(usize) -> Allowance = Allowance::Count;
    let _: fn(f64) -> Allowance = Allowance::Percent;
}

fn verify_key_type() {
    implements!(VerifyKey: Clone, Debug, Display, PartialEq, Send, Sync);
    implements!(VerifyKey: FromStr<Err = InvalidInput>);
    let _: fn(&Path) -> Result<VerifyKey, InvalidInput> = VerifyKey::read;
}

fn api_error_type() {
    implements!(ApiError: Serialize, DeserializeOwned);
}

fn object_type() {
    let _: for<'s> fn(&'s Object) -> Cow<'s, [u8]> = Object::to_json;
}
