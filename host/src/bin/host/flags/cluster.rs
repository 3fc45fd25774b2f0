//! The flags on where the cluster is, and how it is called.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use davit_host::{
    Error, Options,
    units::{parse_duration, parse_positive_duration},
};

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub(crate) struct ClusterFlags {
    /// The kubeconfig [default: as kubectl finds it, else the pod's service account]
    #[arg(long, env = "DAVIT_KUBECONFIG", value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, env = "DAVIT_CONTEXT", value_name = "NAME")]
    pub(crate) context: Option<String>,
    /// Start a throwaway etcd and kube-apiserver on loopback, and print its kubeconfig's path
    #[arg(long, env = "DAVIT_LOCAL_CLUSTER")]
    pub(crate) local_cluster: bool,
    /// The host's own namespace [default: the service account's, else the kubeconfig's, else
    /// default]
    #[arg(long, env = "DAVIT_NAMESPACE", value_name = "NAME")]
    pub(crate) namespace: Option<String>,
    /// API calls a second [default: unlimited]
    #[arg(long, env = "DAVIT_KUBE_API_QPS", value_name = "NUMBER", value_parser = parse_rate)]
    kube_api_qps: Option<f64>,
    /// API calls that may come at once, above --kube-api-qps
    #[arg(
        long,
        env = "DAVIT_KUBE_API_BURST",
        value_name = "NUMBER",
        default_value_t = 10,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    kube_api_burst: u32,
    /// The User-Agent of API calls [default: davit/VERSION]
    #[arg(long, env = "DAVIT_USER_AGENT", value_name = "TEXT")]
    user_agent: Option<String>,
    /// The deadline of one API call, and of one outbound HTTP request
    #[arg(
        long,
        env = "DAVIT_REQUEST_TIMEOUT",
        value_name = "DURATION",
        default_value = "30s",
        value_parser = parse_positive_duration
    )]
    request_timeout: Duration,
    /// A watch that is silent for this long is opened again
    #[arg(
        long,
        env = "DAVIT_WATCH_IDLE_TIMEOUT",
        value_name = "DURATION",
        default_value = "90s",
        value_parser = parse_positive_duration
    )]
    watch_idle_timeout: Duration,
    /// Events about one object that pass before the spam filter starts
    #[arg(
        long,
        env = "DAVIT_EVENT_BURST",
        value_name = "NUMBER",
        default_value_t = 25,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    event_burst: u32,
    /// After that, one event about the object passes in this time
    #[arg(
        long,
        env = "DAVIT_EVENT_INTERVAL",
        value_name = "DURATION",
        default_value = "5m",
        value_parser = parse_duration
    )]
    event_interval: Duration,
}

impl ClusterFlags {
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.local_cluster && (self.kubeconfig.is_some() || self.context.is_some()) {
            return Err(Error::Options(
                "--local-cluster makes its own kubeconfig; leave out --kubeconfig and --context"
                    .into(),
            ));
        }
        Ok(())
    }

    pub(crate) fn apply(self, options: &mut Options) -> Result<(), Error> {
        self.check()?;
        options.connect.kubeconfig = self.kubeconfig;
        options.connect.context = self.context;
        options.local_cluster = self.local_cluster;
        options.namespace = self.namespace;
        options.client.qps = self.kube_api_qps;
        options.client.burst = self.kube_api_burst;
        if let Some(user_agent) = self.user_agent {
            options.client.user_agent = user_agent;
        }
        options.client.timeout = self.request_timeout;
        options.client.watch_idle_timeout = self.watch_idle_timeout;
        options.events.burst = self.event_burst;
        options.events.refill_interval = self.event_interval;
        Ok(())
    }
}

fn parse_rate(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate > 0.0)
        .ok_or_else(|| "write a number above zero, or leave the flag out".into())
}
