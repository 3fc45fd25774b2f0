//! The layer of imports that notes each call and its reply.

use std::{io, sync::Arc};

use davit_core::guest::imports::{
    ApiError, AsyncCall, Call, Export, Imports, Invocation, PendingReply, Reply,
};
use parking_lot::Mutex;
use serde::Serialize;

use super::format::{AnyCall, Exchange, MAX_CONTENT_BYTES};

/// An exchange is larger in memory than its JSON is.
const BYTES_PER_EXCHANGE: usize = size_of::<Exchange>();

#[derive(Default)]
pub(super) struct CallLog {
    /// The calls of `setup` come first.
    exchanges: Vec<Exchange>,
    setup_calls: usize,
    bytes: usize,
}

impl CallLog {
    /// The calls of `setup` and of the sync, or `None` if they were too much.
    pub(super) fn take(&mut self) -> Option<(Vec<Exchange>, Vec<Exchange>)> {
        let fits = self.bytes <= MAX_CONTENT_BYTES;
        // A request that outlives the sync finds the log full.
        self.bytes = usize::MAX;
        let mut setup = std::mem::take(&mut self.exchanges);
        let sync = fits.then(|| setup.split_off(self.setup_calls))?;
        Some((setup, sync))
    }

    fn makes_room_for(&mut self, part: &impl Serialize) -> bool {
        let fits =
            self.bytes <= MAX_CONTENT_BYTES && serde_json::to_writer(&mut *self, part).is_ok();
        if !fits {
            self.exchanges = Vec::new();
        }
        fits
    }

    fn begin(&mut self, invocation: &Invocation, call: AnyCall) -> usize {
        self.bytes = self.bytes.saturating_add(BYTES_PER_EXCHANGE);
        if self.makes_room_for(&call) {
            self.setup_calls += usize::from(matches!(invocation.export(), Export::Setup));
            self.exchanges.push(Exchange {
                call,
                reply: None,
                error: None,
                overtaken_by: 0,
            });
        }
        self.exchanges.len().wrapping_sub(1)
    }

    fn end(&mut self, position: usize, answer: &Result<Reply, ApiError>) {
        let count = self.exchanges.len();
        if self.makes_room_for(answer)
            && let Some(exchange) = self.exchanges.get_mut(position)
        {
            (exchange.reply, exchange.error) = (answer.clone().ok(), answer.clone().err());
            exchange.overtaken_by = count - position - 1;
        }
    }
}

/// Counts bytes, and fails at the limit, so that a huge list is not serialised to its end.
impl io::Write for CallLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len();
        match self.bytes <= MAX_CONTENT_BYTES {
            true => Ok(bytes.len()),
            false => Err(io::ErrorKind::FileTooLarge.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct LoggingImports {
    pub(super) inner: Arc<dyn Imports>,
    pub(super) log: Arc<Mutex<CallLog>>,
}

impl Imports for LoggingImports {
    fn call(&self, invocation: &Invocation, call: Call) -> Result<Reply, ApiError> {
        let position = self
            .log
            .lock()
            .begin(invocation, AnyCall::Immediate(call.clone()));
        let answer = self.inner.call(invocation, call);
        self.log.lock().end(position, &answer);
        answer
    }

    fn call_async<'a>(&'a self, invocation: &'a Invocation, call: AsyncCall) -> PendingReply<'a> {
        let position = self
            .log
            .lock()
            .begin(invocation, AnyCall::Async(call.clone()));
        Box::pin(async move {
            let answer = self.inner.call_async(invocation, call).await;
            self.log.lock().end(position, &answer);
            answer
        })
    }
}
