//! Rotates one generated Secret on a schedule, and keeps the previous value for an overlap period.
//!
//! The schedule is computed from the time of the last rotation, which is stored on the Secret.
//! Timers only queue the sync.

#[cfg(test)]
mod tests;

use std::time::Duration;

use davit_guest::{GoDuration, jiff::Timestamp, prelude::*};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use serde::Deserialize;

const ROTATED_AT: &str = "davit.example/rotated-at";
const CURRENT: &str = "current";
const PREVIOUS: &str = "previous";

const FRESH: Check = Check::readiness("fresh").await_report();
const ROTATIONS: Metric = Metric::counter(
    "rotator_rotations_total",
    "Values generated, the first one included.",
);
const LAST_ROTATION: Metric = Metric::gauge(
    "rotator_last_rotation_timestamp_seconds",
    "When the current value was generated.",
);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    namespace: Option<String>,
    name: Option<String>,
    period: Option<GoDuration>,
    overlap: Option<GoDuration>,
    grace: Option<GoDuration>,
}

struct Plan {
    secret: Key,
    period: Duration,
    overlap: Duration,
    /// How late a sync may be before the check fails.
    grace: Duration,
}

impl Plan {
    fn new(cx: &Setup) -> Result<Self> {
        let config: Config = cx.config()?;
        let duration = |name, given: Option<GoDuration>, default| match given {
            Some(value) if value.is_negative() => {
                Err(Error::new(format!("`{name}` must not be negative")))
            }
            _ => Ok(given.map_or(default, Duration::from)),
        };
        let period = duration("period", config.period, Duration::from_hours(24))?;
        let overlap = duration("overlap", config.overlap, period / 24)?;
        if period < Duration::from_secs(1) || overlap > period {
            return Err(Error::new(
                "`period` must be at least 1s, and `overlap` at most `period`",
            ));
        }
        let namespace = config.namespace.unwrap_or_else(|| cx.host_namespace());
        let secret = Key::new(namespace, config.name.unwrap_or("rotated".into()));
        Ok(Self {
            secret,
            period,
            overlap,
            grace: duration("grace", config.grace, Duration::from_mins(1))?,
        })
    }
}

davit_guest::export!(setup);

fn setup(cx: &Setup) -> Result<Component> {
    let plan = Plan::new(cx)?;
    let Key { namespace, name } = plan.secret.clone();
    let watch = Watch::<Secret>::all()
        .within(&namespace)
        .fields(format!("metadata.name={name}"));
    let rotator = Controller::new("rotator", move |cx, _| sync(cx, &plan))
        .initial_key(Key::SINGLETON)
        .watch(watch.triggers_singleton())
        // RBAC cannot narrow a create by name.
        .permit(Permission::on::<Secret>([Verb::Create]).within(&namespace))
        .permit(
            Permission::on::<Secret>([Verb::Patch])
                .within(&namespace)
                .named(&name),
        )
        .backoff(Duration::from_millis(100), Duration::from_secs(30));
    Ok(Component::from(rotator)
        .check(FRESH)
        .metric(ROTATIONS)
        .metric(LAST_ROTATION))
}

fn sync(cx: &Context, plan: &Plan) -> Result<Action> {
    let (stored, now) = (cx.get::<Secret>(&plan.secret)?, cx.now());
    if let Some(foreign) = stored
        .as_ref()
        .filter(|secret| secret.annotation(ROTATED_AT).is_none())
    {
        let why = format!(
            "the Secret {} is not the rotator's; delete it, or annotate it with {ROTATED_AT}",
            plan.secret
        );
        cx.warning(foreign, "NotManaged", &why);
        cx.health(FRESH).fail(&why)?;
        return Err(Error::new(why).terminal());
    }

    let fresh_since = stored
        .as_ref()
        .and_then(|secret| fresh_since(secret, now, plan.period));
    let rotated_at = fresh_since.unwrap_or(now);
    let age = Duration::try_from(now.duration_since(rotated_at)).unwrap_or_default();
    let value = fresh_since.is_none().then(generate).transpose()?;
    let edit = |secret: &mut Secret| {
        if let Some(value) = value {
            secret
                .annotations_mut()
                .insert(ROTATED_AT.into(), now.to_string());
            let data = secret.data.get_or_insert_default();
            if let Some(previous) = data.insert(CURRENT.into(), value) {
                data.insert(PREVIOUS.into(), previous);
            }
        }
        if age >= plan.overlap {
            secret.data.get_or_insert_default().remove(PREVIOUS);
        }
    };
    let secret = match stored {
        Some(mut secret) => cx.modify(&mut secret, edit).map(|_| secret)?,
        None => {
            let mut secret = Secret {
                metadata: plan.secret.metadata(),
                ..Default::default()
            };
            edit(&mut secret);
            cx.create(&secret).requeue_if_stale()?
        }
    };
    if fresh_since.is_none() {
        cx.normal(&secret, "Rotated", "Generated a new value");
        cx.metric(ROTATIONS, &[]).add(1.0)?;
    }
    cx.metric(LAST_ROTATION, &[])
        .set(rotated_at.as_duration().as_secs_f64())?;

    // A failed sync reports nothing, so the check fails by itself once the next step is overdue.
    let wait = if has_key(&secret, PREVIOUS) {
        plan.overlap
    } else {
        plan.period
    }
    .saturating_sub(age);
    cx.health(FRESH)
        .lifetime(wait.saturating_add(plan.grace))
        .pass()?;
    Ok(Action::RequeueAfter(wait))
}

fn has_key(secret: &Secret, key: &str) -> bool {
    secret
        .data
        .as_ref()
        .is_some_and(|data| data.contains_key(key))
}

/// Returns when the current value was generated, or `None` if a new value is needed: the value is
/// due or missing, or its time is invalid or a period or more ahead.
fn fresh_since(secret: &Secret, now: Timestamp, period: Duration) -> Option<Timestamp> {
    let rotated_at = secret.annotation(ROTATED_AT)?.parse().ok()?;
    (has_key(secret, CURRENT) && now.duration_since(rotated_at).unsigned_abs() < period)
        .then_some(rotated_at)
}

/// 256 random bits as hexadecimal text.
fn generate() -> Result<ByteString> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(ByteString(
        bytes
            .iter()
            .flat_map(|byte| format!("{byte:02x}").into_bytes())
            .collect(),
    ))
}
