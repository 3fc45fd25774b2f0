//! Durations against Go's `time.ParseDuration`, and sizes against Kubernetes's quantities, in exact
//! arithmetic.

use davit_properties::{check, check_parser, matching, near};

use super::*;

/// Takes a decimal number off the front of `text`, as a numerator and a denominator.
fn decimal(text: &mut &str) -> Option<(u128, u128)> {
    let (number, rest) = text.split_at(
        text.find(|c| !matches!(c, '0'..='9' | '.'))
            .unwrap_or(text.len()),
    );
    *text = rest;
    let places = number
        .split_once('.')
        .map_or(0, |(_, fraction)| fraction.len());
    Some((
        number.replacen('.', "", 1).parse().ok()?,
        10_u128.checked_pow(places as u32)?,
    ))
}

/// In nanoseconds.
fn go_duration(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    let mut total = 0;
    if rest == "0" {
        return Some(0);
    }
    loop {
        let (numerator, denominator) = decimal(&mut rest)?;
        let unit;
        (unit, rest) = rest.split_at(
            rest.find(|c| matches!(c, '0'..='9' | '.'))
                .unwrap_or(rest.len()),
        );
        let nanos: u128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        total += numerator.checked_mul(nanos)? / denominator;
        if rest.is_empty() {
            return i64::try_from(total)
                .ok()
                .map(|total| if text.starts_with('-') { -total } else { total });
        }
    }
}

/// Units in descending order with a fraction on the last, which covers all that Go prints.
const USUAL_DURATION: &str = concat!(
    r"0|([0-9]{1,5}h)?([0-9]{1,3}m)?([0-9]{1,5}(\.[0-9]{1,9})?s|([0-9]{1,2}s)?[0-9]{1,4}(\.[0-9]{1,3})?(ms|us|µs))",
    r"|[0-9]{1,3}(\.[0-9]{1,9})?[hm]|[0-9]{1,12}ns"
);

#[test]
fn a_duration_that_go_could_have_printed_is_read_as_go_reads_it() {
    check(3000, matching(USUAL_DURATION), |text| {
        assert_eq!(
            parse_duration(&text).unwrap().as_nanos(),
            go_duration(&text).unwrap() as u128
        );
    });
}

#[test]
fn no_text_means_another_duration_than_in_go() {
    const PIECES: &[&str] = &[
        "0",
        "7",
        "999999999",
        ".",
        ",",
        "h",
        "m",
        "M",
        "s",
        "ms",
        "ns",
        "d",
        "-",
        "+",
        " ",
        ":",
        "é",
    ];
    check_parser(5000, near(matching(USUAL_DURATION), PIECES), |text| {
        let parsed = parse_duration(&text);
        if let (Ok(parsed), Some(expected)) = (&parsed, go_duration(&text)) {
            assert_eq!(parsed.as_nanos() as i128, i128::from(expected));
        }
        parsed.is_ok()
    });
}

/// Rounded up, as `Quantity.Value` does. Signs, exponents and the suffixes below 1 and above T are
/// left out.
fn quantity(text: &str) -> Option<u64> {
    let mut suffix = text.trim();
    let (numerator, denominator) = decimal(&mut suffix)?;
    let power = |suffixes: [&str; 5], base: u128| {
        Some(base.pow(suffixes.iter().position(|known| *known == suffix.trim())? as u32))
    };
    let unit =
        power(["", "k", "M", "G", "T"], 1000).or(power(["", "Ki", "Mi", "Gi", "Ti"], 1024))?;
    numerator
        .checked_mul(unit)?
        .div_ceil(denominator)
        .try_into()
        .ok()
}

#[test]
fn a_size_is_exactly_the_quantity_that_kubernetes_reads() {
    const PIECES: &[&str] = &[
        "0", "7", ".", "k", "K", "M", "m", "i", "B", "e3", "-", "+", " ", "é",
    ];
    let sizes =
        matching(r"([0-9]{1,3}(\.[0-9]{0,3})?|\.[0-9]{1,20}|[0-9]{15,20})(|k|M|G|T|Ki|Mi|Gi|Ti)");
    check_parser(5000, near(sizes, PIECES), |text| {
        assert_eq!(parse_bytes(&text).ok(), quantity(&text));
        quantity(&text).is_some()
    });
}
