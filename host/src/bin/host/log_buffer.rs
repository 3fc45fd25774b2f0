//! Keeps log lines until a thread of their own has written them, so that a reader who stops
//! reading holds up nothing else.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

/// A line that would take the buffer past this is dropped.
const MAX_BYTES: usize = 4 << 20;
/// Roughly the bytes that the queue and the allocator add to each line.
const LINE_OVERHEAD: usize = 48;

pub(crate) struct LogBuffer {
    state: Mutex<State>,
    line_added: Condvar,
    emptied: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Box<[u8]>>,
    /// Includes the line that is being written.
    bytes: usize,
}

impl LogBuffer {
    /// Starts the thread that writes to stderr.
    pub(crate) fn start() -> io::Result<Arc<Self>> {
        let dropped = IntCounter::new(
            "davit_log_lines_dropped_total",
            "Log lines that were dropped because stderr did not take them.",
        );
        let buffer = Arc::new(Self {
            state: Mutex::default(),
            line_added: Condvar::new(),
            emptied: Condvar::new(),
            dropped: dropped.map_err(io::Error::other)?,
        });
        let written = buffer.clone();
        std::thread::Builder::new()
            .name("davit-log".into())
            .spawn(move || written.write_for_ever())?;
        Ok(buffer)
    }

    pub(crate) fn dropped_lines(&self) -> &IntCounter {
        &self.dropped
    }

    pub(crate) fn push(&self, line: &[u8]) {
        let (line, cost) = (Box::from(line), line.len() + LINE_OVERHEAD);
        let mut state = self.state.lock();
        if state.bytes + cost > MAX_BYTES {
            return self.dropped.inc();
        }
        state.bytes += cost;
        state.lines.push_back(line);
        drop(state);
        self.line_added.notify_one();
    }

    /// Waits until every line is written, but no longer than `timeout`.
    pub(crate) fn wait_until_written(&self, timeout: Duration) {
        let mut state = self.state.lock();
        self.emptied
            .wait_while_for(&mut state, |state| state.bytes > 0, timeout);
    }

    fn write_for_ever(&self) {
        let mut reported = 0;
        loop {
            let line = self.next_line();
            // One write for each line, so that other writers to the same pipe cannot split it.
            let is_written = io::stderr().write_all(&line).is_ok();
            let dropped = self.dropped.get();
            if !is_written {
                self.dropped.inc();
            } else if dropped > reported && self.state.lock().bytes < MAX_BYTES / 2 {
                let count = dropped - std::mem::replace(&mut reported, dropped);
                tracing::error!(count, "log lines were dropped, as stderr did not take them");
            }
            let mut state = self.state.lock();
            state.bytes -= line.len() + LINE_OVERHEAD;
            if state.bytes == 0 {
                self.emptied.notify_all();
            }
        }
    }

    fn next_line(&self) -> Box<[u8]> {
        let mut state = self.state.lock();
        loop {
            match state.lines.pop_front() {
                Some(line) => return line,
                None => self.line_added.wait(&mut state),
            }
        }
    }
}

/// The subscriber writes each line in one call.
impl Write for &LogBuffer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
