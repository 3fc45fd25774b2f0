//! Kubernetes events, as those who emit them see them.

/// Whether an event is normal or a warning.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum EventType {
    /// Routine.
    Normal,
    /// Something that a person may have to fix.
    Warning,
}

/// The object that an event is about.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct ObjectReference {
    /// Its `apiVersion`.
    pub api_version: String,
    /// Its `kind`.
    pub kind: String,
    /// Its namespace; empty if it is cluster-scoped.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID, without which `kubectl describe` does not show the event.
    pub uid: String,
}

/// One occurrence.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// What it is about; `None` means the workload that this process belongs to.
    pub subject: Option<ObjectReference>,
    /// Normal or warning.
    pub event_type: EventType,
    /// A short cause in UpperCamelCase.
    pub reason: String,
    /// A sentence for people.
    pub message: String,
}

impl Event {
    /// A normal event about this process's workload.
    pub fn normal(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            subject: None,
            event_type: EventType::Normal,
            reason: reason.into(),
            message: message.into(),
        }
    }

    /// A warning about this process's workload.
    pub fn warning(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            event_type: EventType::Warning,
            ..Self::normal(reason, message)
        }
    }

    /// Makes the event one about `subject`.
    #[must_use]
    pub fn about(self, subject: ObjectReference) -> Self {
        Self {
            subject: Some(subject),
            ..self
        }
    }
}

/// Takes events. It never waits, and may merge or drop them.
pub trait Recorder: Send + Sync {
    /// Notes one occurrence.
    fn record(&self, event: Event);
}

/// The recorder of a process without a cluster: events go to the log.
#[derive(Clone, Copy, Debug)]
pub struct LogRecorder;

impl Recorder for LogRecorder {
    fn record(&self, event: Event) {
        let subject = event.subject.map(|subject| {
            format!(
                "{} {}",
                subject.kind,
                crate::Key::new(&subject.namespace, &subject.name)
            )
        });
        tracing::info!(
            r#type = ?event.event_type,
            reason = event.reason,
            subject,
            note = event.message,
            "event"
        );
    }
}

/// As [`LogRecorder`], within a guest's rate of log lines.
#[doc(hidden)]
pub struct GuestLogRecorder(pub std::sync::Arc<crate::guest::limits::Quota>);

impl Recorder for GuestLogRecorder {
    fn record(&self, event: Event) {
        if self
            .0
            .allows_log_line(event.reason.len() + event.message.len())
        {
            LogRecorder.record(event);
        }
    }
}
