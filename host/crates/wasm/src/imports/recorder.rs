//! `davit:controller/recorder`.

use davit_core::{
    event::{self, Event},
    guest::imports::{Call, MAX_LINE_BYTES},
    text::truncate,
};

use super::GuestResult;
use crate::{
    bindings::wit::recorder::{EventType, Host, ObjectReference},
    instance::State,
};

impl Host for State {
    fn emit(
        &mut self,
        subject: Option<ObjectReference>,
        event_type: EventType,
        reason: String,
        message: String,
    ) -> GuestResult<()> {
        let (reason, message) = (
            truncate(&reason, MAX_LINE_BYTES),
            truncate(&message, MAX_LINE_BYTES),
        );
        let mut event = match event_type {
            EventType::Normal => Event::normal(reason, message),
            EventType::Warning => Event::warning(reason, message),
        };
        event.subject = subject.map(
            |ObjectReference {
                 api_version,
                 kind,
                 namespace,
                 name,
                 uid,
             }| {
                event::ObjectReference {
                    api_version,
                    kind,
                    namespace,
                    name,
                    uid,
                }
            },
        );
        Ok(self.invocation.call(Call::Emit(event))?)
    }
}
