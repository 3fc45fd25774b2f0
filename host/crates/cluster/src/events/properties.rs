//! Any text fits into an event.

use davit_properties::{check, matching};
use proptest::prelude::*;

use super::fit;
use crate::names::is_dns_subdomain;

#[test]
fn an_event_about_any_subject_has_a_valid_name() {
    check(
        1000,
        (
            matching("[aA0.:é-]{0,8}|[aA.é-]{230,260}"),
            any::<u64>(),
            0..64_u32,
        ),
        |(subject, nanos, shift)| {
            let name = fit::name(&subject, nanos >> shift);
            assert!(
                is_dns_subdomain(&name) && name.ends_with(&format!(".{:x}", nanos >> shift)),
                "{name}"
            );
        },
    );
}

#[test]
fn a_message_loses_only_its_end_and_no_more_than_it_must() {
    check(500, matching("x{1010}[aé🦀]{0,12}"), |text| {
        let fitted = fit::message(&text);
        if text.len() <= fit::MAX_MESSAGE_BYTES {
            return assert_eq!(fitted, text);
        }
        let lost = text
            .strip_prefix(fitted.strip_suffix('…').unwrap())
            .unwrap();
        let with_one_more = fitted.len() + lost.chars().next().unwrap().len_utf8();
        assert!((fitted.len()..with_one_more).contains(&fit::MAX_MESSAGE_BYTES));
    });
}
