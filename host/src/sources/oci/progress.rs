//! A download's progress, on one line of a terminal.

use std::io::Write;

const CLEAR_LINE: &str = "\x1b[2K";

/// Clears its line when it is dropped.
pub(super) struct Progress<'a, W: Write> {
    terminal: W,
    name: &'a str,
    total: u64,
    shown: Option<u64>,
}

impl<'a, W: Write> Progress<'a, W> {
    pub(super) fn new(terminal: W, name: &'a str, total: u64) -> Self {
        Self {
            terminal,
            name,
            total,
            shown: None,
        }
    }

    pub(super) fn show(&mut self, bytes: u64) {
        let percent = bytes * 100 / self.total.max(1);
        if self.shown.replace(percent) != Some(percent) {
            // The cursor returns to the start, so that a log line overwrites this one.
            let line = format!(
                "{CLEAR_LINE}pulling {}: {percent}% of {} KiB\r",
                self.name,
                self.total.div_ceil(1024)
            );
            let _ = self.terminal.write_all(line.as_bytes());
        }
    }
}

impl<W: Write> Drop for Progress<'_, W> {
    fn drop(&mut self) {
        let _ = self.terminal.write_all(CLEAR_LINE.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_percent_is_drawn_once_and_the_line_is_cleared() {
        let mut terminal = Vec::new();
        let mut progress = Progress::new(&mut terminal, "web", 2048);
        [1024, 1025, 2048]
            .into_iter()
            .for_each(|bytes| progress.show(bytes));
        drop(progress);
        let drawn = String::from_utf8(terminal)
            .unwrap()
            .replace(CLEAR_LINE, "|");
        assert_eq!(
            drawn,
            "|pulling web: 50% of 2 KiB\r|pulling web: 100% of 2 KiB\r|"
        );
    }
}
