//! Runs the property tests, which are kept beside the code that they test, in files named
//! `properties.rs`.
//!
//! Every run tries the same cases, unless `PROPTEST_RNG_SEED` names another seed or
//! `PROPTEST_CASES` another number. A failure prints both, and the smallest input that fails.

mod json;
mod selectors;
mod text;

use std::cell::Cell;

pub use json::{json_object, json_string, spell};
use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngSeed, TestRunner},
};
pub use selectors::{LABEL_VALUES, LABELS, label_selectors};
pub use text::{matching, near};

const DEFAULT_SEED: u64 = 1;

/// Runs `test`, which fails by panicking, on `cases` inputs.
#[track_caller]
pub fn check<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value)) {
    let from_environment = Config::default();
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() {
        from_environment.cases
    } else {
        cases
    };
    let seed = if let RngSeed::Fixed(seed) = from_environment.rng_seed {
        seed
    } else {
        DEFAULT_SEED
    };
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..from_environment
    };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        // For the jitter in the code under test.
        fastrand::seed(seed);
        test(input);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}\nrepeat it with PROPTEST_RNG_SEED={seed} PROPTEST_CASES={cases}");
    }
}

/// As [`check`], each case on a runtime of its own whose clock is paused.
#[track_caller]
pub fn check_paused<S: Strategy>(cases: u32, inputs: S, test: impl AsyncFn(S::Value)) {
    check(cases, inputs, |input| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        runtime
            .expect("a runtime without I/O")
            .block_on(test(input));
    });
}

/// As [`check`], for a `test` that returns whether the parser took the input. It also fails if the
/// inputs are nearly all good or nearly all bad, since half of the parser would then go untested.
#[track_caller]
pub fn check_parser<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value) -> bool) {
    let (tried, taken) = (Cell::new(0), Cell::new(0));
    check(cases, inputs, |input| {
        taken.set(taken.get() + u64::from(test(input)));
        tried.set(tried.get() + 1);
    });
    let (tried, taken) = (tried.get(), taken.get());
    assert!(
        tried < 200 || (5..95).contains(&(taken * 100 / tried)),
        "the parser took {taken} of {tried} inputs"
    );
}
