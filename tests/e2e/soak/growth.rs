//! Checks whether a process's memory, threads and file descriptors stay flat.
//!
//! These rise and fall with the process's role and work, but a leak also raises their low points.
//! So the low values of the run's second quarter are compared with those of its last.

use std::fs;

/// From this many samples, one a second, each quarter has seen the process both lead and stand by.
const LONG_RUN: usize = 480;
const FEWEST_SAMPLES: usize = 16;

/// Each measure's name, and how much it may rise in a short run and in a long one.
const MEASURES: [(&str, f64, f64); 3] = [
    ("resident MiB", 24.0, 8.0),
    ("threads", 6.0, 1.0),
    ("file descriptors", 32.0, 6.0),
];

/// In the order of `MEASURES`.
pub type Sample = [f64; 3];

/// Read from the kernel, so it works on a stopped process too.
pub fn sample(pid: u32) -> Option<Sample> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| {
        status.lines().find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
    };
    let (resident_kib, threads): (f64, f64) = (field("VmRSS:")?, field("Threads:")?);
    Some([
        resident_kib / 1024.0,
        threads,
        fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as f64,
    ])
}

/// A line for each measure, which is an error if it grew.
pub fn check(samples: &[Sample]) -> Vec<Result<String, String>> {
    if samples.len() < FEWEST_SAMPLES {
        return vec![Err(format!(
            "{} samples are too few to tell growth",
            samples.len()
        ))];
    }
    let quarter = samples.len() / 4;
    let check_measure = |(index, (name, short, long)): (usize, (&str, f64, f64))| {
        let lowest_decile = |samples: &[Sample]| {
            let mut values: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 10]
        };
        let (early, late) = (
            lowest_decile(&samples[quarter..2 * quarter]),
            lowest_decile(&samples[3 * quarter..]),
        );
        let peak = samples
            .iter()
            .map(|sample| sample[index])
            .fold(0.0, f64::max);
        let allowed = if samples.len() < LONG_RUN {
            short
        } else {
            long
        };
        let line = format!(
            "{name}: {early:.0} early, {late:.0} late (may rise by {allowed}), \
             {peak:.0} at the peak"
        );
        if late - early <= allowed {
            Ok(line)
        } else {
            Err(line)
        }
    };
    MEASURES
        .into_iter()
        .enumerate()
        .map(check_measure)
        .collect()
}

mod tests {
    use super::*;

    /// A process that warms up for a minute and is busy every other 20 s. It leaks this much a
    /// minute.
    fn flat(seconds: u32, leak: Sample) -> Vec<bool> {
        let sample = |second: u32| {
            let (minutes, busy) = (f64::from(second) / 60.0, f64::from(second / 20 % 2));
            leak.map(|leak| 20.0 * minutes.min(1.0) + 40.0 * busy + leak * minutes)
        };
        check(&(0..seconds).map(sample).collect::<Vec<_>>())
            .iter()
            .map(Result::is_ok)
            .collect()
    }

    #[test]
    fn warming_up_and_busy_spells_are_no_growth() {
        assert_eq!(flat(1800, [0.0; 3]), [true; 3]);
    }

    #[test]
    fn a_slow_leak_of_each_kind_is_found_in_a_long_run() {
        assert_eq!(flat(1800, [1.0, 0.0, 0.0]), [false, true, true]);
        assert_eq!(flat(1800, [0.0, 0.2, 0.0]), [true, false, true]);
        assert_eq!(flat(1800, [0.0, 0.0, 0.5]), [true, true, false]);
    }

    #[test]
    fn a_fast_leak_is_found_in_a_minute_and_too_few_samples_pass_nothing() {
        assert_eq!(flat(60, [60.0, 15.0, 60.0]), [false; 3]);
        assert_eq!(flat(10, [0.0; 3]), [false]);
    }
}
