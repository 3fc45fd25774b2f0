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
/// Says that `current` was generated. Without it, the value may be one that the user handed over.
const FORMAT: &str = "davit.example/rotated-format";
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
            let previous = current(secret).cloned();
            let annotations = secret.annotations_mut();
            annotations.insert(ROTATED_AT.into(), now.to_string());
            annotations.insert(FORMAT.into(), "hex64".into());
            let data = secret.data.get_or_insert_default();
            data.insert(CURRENT.into(), value);
            data.extend(previous.map(|previous| (PREVIOUS.into(), previous)));
        }
        // A blank `previous` would be a valid password for whoever accepts both values.
        if age >= plan.overlap || filled(secret, PREVIOUS).is_none() {
            secret.data.get_or_insert_default().remove(PREVIOUS);
        }
    };
    let exists = stored.is_some();
    let mut secret = stored.unwrap_or_else(|| Secret {
        metadata: plan.secret.metadata(),
        ..Default::default()
    });
    let written = if exists {
        cx.modify(&mut secret, edit).map(drop)
    } else {
        edit(&mut secret);
        cx.create(&secret).map(|created| secret = created)
    };
    if let Err(error) = written.requeue_if_stale() {
        if !error.is_requeue() {
            cx.warning(&secret, "RotationFailed", &error);
            if current(&secret).is_none() {
                cx.health(FRESH).fail("the Secret has no valid value")?;
            }
        }
        return Err(error);
    }
    if fresh_since.is_none() {
        cx.normal(&secret, "Rotated", "Generated a new value");
        cx.metric(ROTATIONS, &[]).add(1.0)?;
    }
    cx.metric(LAST_ROTATION, &[])
        .set(rotated_at.as_duration().as_secs_f64())?;

    // A failed sync does not renew the report, so the check fails once the next step is overdue.
    let wait = if filled(&secret, PREVIOUS).is_some() {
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

/// The value of `key`, unless it is missing or blank.
fn filled<'a>(secret: &'a Secret, key: &str) -> Option<&'a ByteString> {
    let value = secret.data.as_ref()?.get(key)?;
    (!value.0.trim_ascii().is_empty()).then_some(value)
}

/// The current value, unless it was lost or overwritten with a placeholder.
fn current(secret: &Secret) -> Option<&ByteString> {
    filled(secret, CURRENT).filter(|ByteString(value)| {
        secret.annotation(FORMAT).is_none()
            || (value.len() == 64 && value.iter().all(u8::is_ascii_hexdigit))
    })
}

/// Returns when the current value was generated, or `None` if a new value is needed: the value is
/// due or not valid, or its time is invalid or a period or more ahead.
fn fresh_since(secret: &Secret, now: Timestamp, period: Duration) -> Option<Timestamp> {
    let rotated_at = secret.annotation(ROTATED_AT)?.parse().ok()?;
    (current(secret).is_some() && now.duration_since(rotated_at).unsigned_abs() < period)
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
