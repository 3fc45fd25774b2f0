//! What a guest says, on its way into the log: bounded, line by line, and unable to forge a line.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use davit_core::{
    guest::limits::{LOG_LINE_OVERHEAD, Limit, Quota},
    text::{printable, truncate},
};
use parking_lot::Mutex;
use tracing::{Level, level_filters::LevelFilter};
use wasmtime_wasi::{
    cli::{IsTerminal, StdoutStream},
    p2::{OutputStream, Pollable, StreamResult},
};

pub(crate) const MAX_LINE_BYTES: usize = 8 << 10;
const KEPT_STDERR_BYTES: usize = 2 << 10;

/// The tracing target of a guest that has a log level of its own. A subscriber should pass all of
/// it. Other guests log under `guest`.
pub const OWN_LEVEL_TARGET: &str = "guest::own_level";

/// Runs a tracing macro, whose target and level must be constants, for ones known only now.
macro_rules! at_level {
    ($own_level:expr, $level:expr, $action:ident!($($arguments:tt)*)) => {
        match $own_level {
            Some(_) => at_level!(@target OWN_LEVEL_TARGET, $level, $action!($($arguments)*)),
            None => at_level!(@target "guest", $level, $action!($($arguments)*)),
        }
    };
    (@target $target:expr, $level:expr, $action:ident!($($arguments:tt)*)) => {
        match $level {
            Level::ERROR => tracing::$action!(target: $target, Level::ERROR $($arguments)*),
            Level::WARN => tracing::$action!(target: $target, Level::WARN $($arguments)*),
            Level::INFO => tracing::$action!(target: $target, Level::INFO $($arguments)*),
            Level::DEBUG => tracing::$action!(target: $target, Level::DEBUG $($arguments)*),
            Level::TRACE => tracing::$action!(target: $target, Level::TRACE $($arguments)*),
        }
    };
}

/// The log of one instance.
pub(crate) struct Output {
    own_level: Option<LevelFilter>,
    quota: Arc<Quota>,
    spent: usize,
    /// Whether any of this call's output was dropped.
    dropped: bool,
    end_of_stderr: Vec<u8>,
    unfinished: [Vec<u8>; 2],
}

#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Stdout,
    Stderr,
}

impl Output {
    pub(crate) fn new(own_level: Option<LevelFilter>, quota: Arc<Quota>) -> Self {
        Self {
            own_level,
            quota,
            spent: 0,
            dropped: false,
            end_of_stderr: Vec::new(),
            unfinished: Default::default(),
        }
    }

    pub(crate) fn keeps(&self, level: Level) -> bool {
        self.own_level.is_none_or(|own| level <= own)
            && at_level!(self.own_level, level, enabled!())
    }

    pub(crate) fn log(
        &mut self,
        level: Level,
        message: &str,
        fields: Option<&str>,
        stream: Option<&str>,
    ) {
        if self.is_cut() || !self.keeps(level) {
            return;
        }
        let message = printable(truncate(message, MAX_LINE_BYTES));
        let fields = fields.map(|fields| printable(truncate(fields, MAX_LINE_BYTES)));
        let bytes = message.len() + fields.as_deref().map_or(0, str::len);
        self.spent += bytes + LOG_LINE_OVERHEAD;
        if self.quota.allows_log_line(bytes) {
            let fields = fields.as_deref().map(tracing::field::display);
            at_level!(self.own_level, level, event!(, fields, stream, "{message}"));
        } else {
            self.dropped = true;
        }
        if self.is_cut() {
            self.dropped = true;
            self.quota.report(
                Limit::LogPerCall,
                "the guest's output is cut for the rest of this call",
            );
        }
    }

    fn is_cut(&self) -> bool {
        self.spent > self.quota.limits().count(Limit::LogPerCall)
    }

    fn write(&mut self, channel: Channel, bytes: &[u8]) {
        if matches!(channel, Channel::Stderr) {
            let kept = &mut self.end_of_stderr;
            kept.extend_from_slice(&bytes[bytes.len().saturating_sub(KEPT_STDERR_BYTES)..]);
            kept.drain(..kept.len().saturating_sub(KEPT_STDERR_BYTES));
        }
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.is_cut() {
                return;
            }
            let line = &mut self.unfinished[channel as usize];
            line.extend_from_slice(&piece[..piece.len().min(MAX_LINE_BYTES - line.len())]);
            if piece.ends_with(b"\n") {
                self.finish_line(channel);
            }
        }
    }

    fn finish_line(&mut self, channel: Channel) {
        let line = std::mem::take(&mut self.unfinished[channel as usize]);
        if !line.trim_ascii().is_empty() {
            let stream = if matches!(channel, Channel::Stdout) {
                "stdout"
            } else {
                "stderr"
            };
            self.log(
                Level::INFO,
                &String::from_utf8_lossy(line.trim_ascii_end()),
                None,
                Some(stream),
            );
        }
    }

    /// Returns the end of stderr, if that may be missing from the log.
    pub(crate) fn end_call(&mut self) -> Option<String> {
        self.finish_line(Channel::Stdout);
        self.finish_line(Channel::Stderr);
        self.spent = 0;
        let end = std::mem::take(&mut self.end_of_stderr);
        (std::mem::take(&mut self.dropped) && !end.is_empty())
            .then(|| printable(&String::from_utf8_lossy(end.trim_ascii())).into())
    }
}

/// WASI's stdout or stderr. It is always ready, and never fails.
#[derive(Clone)]
pub(crate) struct Stream(pub(crate) Arc<Mutex<Output>>, pub(crate) Channel);

impl IsTerminal for Stream {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Stream {
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }

    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }
}

#[async_trait::async_trait]
impl Pollable for Stream {
    async fn ready(&mut self) {}
}

impl OutputStream for Stream {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.0.lock().write(self.1, &bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}

impl tokio::io::AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.lock().write(self.1, bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
