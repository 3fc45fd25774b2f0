//! `wasi:cli/stdout` and `wasi:cli/stderr`. Each line becomes one log call.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use davit_core::{
    guest::imports::{Call, LogLine, LogStatus, MAX_LINE_BYTES, StdStream},
    text::printable,
};
use parking_lot::Mutex;
use tracing::Level;
use wasmtime_wasi::{
    cli::{IsTerminal, StdoutStream},
    p2::{OutputStream, Pollable, StreamResult},
};

use super::CurrentInvocation;

const KEPT_STDERR_BYTES: usize = 2 << 10;

/// Splits one instance's output into lines, and keeps the end of stderr to explain a trap.
pub(crate) struct LineWriter {
    invocation: CurrentInvocation,
    /// Whether the log has dropped any line of this invocation.
    has_dropped: bool,
    /// Whether the log will drop all later lines of this invocation.
    is_exhausted: bool,
    end_of_stderr: Vec<u8>,
    /// The unfinished line of each [`StdStream`].
    unfinished: [Vec<u8>; 2],
}

impl LineWriter {
    pub(crate) fn new(invocation: CurrentInvocation) -> Self {
        Self {
            invocation,
            has_dropped: false,
            is_exhausted: false,
            end_of_stderr: Vec::new(),
            unfinished: Default::default(),
        }
    }

    pub(super) fn log(&mut self, line: LogLine) {
        if !self.is_exhausted {
            let status = self.invocation.call(Call::Log(line));
            self.has_dropped |= status != Ok(LogStatus::Accepted);
            self.is_exhausted = status == Ok(LogStatus::Exhausted);
        }
    }

    fn write(&mut self, stream: StdStream, bytes: &[u8]) {
        if stream == StdStream::Stderr {
            let kept = &mut self.end_of_stderr;
            kept.extend_from_slice(&bytes[bytes.len().saturating_sub(KEPT_STDERR_BYTES)..]);
            kept.drain(..kept.len().saturating_sub(KEPT_STDERR_BYTES));
        }
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.is_exhausted {
                return;
            }
            let line = &mut self.unfinished[stream as usize];
            line.extend_from_slice(&piece[..piece.len().min(MAX_LINE_BYTES - line.len())]);
            if piece.ends_with(b"\n") {
                self.finish_line(stream);
            }
        }
    }

    fn finish_line(&mut self, stream: StdStream) {
        let line = std::mem::take(&mut self.unfinished[stream as usize]);
        if !line.trim_ascii().is_empty() {
            self.log(LogLine {
                level: Level::INFO,
                message: String::from_utf8_lossy(line.trim_ascii_end()).into(),
                fields: Vec::new(),
                stream: Some(stream),
            });
        }
    }

    /// Logs the unfinished lines. Returns the end of stderr if that is `wanted`, or if the log may
    /// have dropped it.
    pub(crate) fn end_invocation(&mut self, wanted: bool) -> Option<String> {
        self.finish_line(StdStream::Stdout);
        self.finish_line(StdStream::Stderr);
        self.is_exhausted = false;
        let end = std::mem::take(&mut self.end_of_stderr);
        ((std::mem::take(&mut self.has_dropped) || wanted) && !end.is_empty())
            .then(|| printable(&String::from_utf8_lossy(end.trim_ascii())).into())
    }
}

/// WASI's stdout or stderr. The stream is always ready, and never fails.
#[derive(Clone)]
pub(crate) struct StdioHandle(pub(crate) Arc<Mutex<LineWriter>>, pub(crate) StdStream);

impl IsTerminal for StdioHandle {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for StdioHandle {
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }

    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }
}

#[async_trait::async_trait]
impl Pollable for StdioHandle {
    async fn ready(&mut self) {}
}

impl OutputStream for StdioHandle {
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

impl tokio::io::AsyncWrite for StdioHandle {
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
