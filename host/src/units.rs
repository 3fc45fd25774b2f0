//! Durations and sizes as people write them for Kubernetes.

use std::time::Duration;

use davit_core::guest::limits::{Limit, Unit};

/// Reads a duration such as `30s`, `1m30s`, `1.5h` or `500ms`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text.trim() == "0" {
        return Ok(Duration::ZERO);
    }
    let parsed = jiff::fmt::friendly::SpanParser::new()
        .parse_duration(text.trim())
        .ok()
        .and_then(|signed| signed.try_into().ok());
    parsed.ok_or_else(|| {
        format!(
            "{text:?} is not a duration; write a number and a unit (h, m, s, ms), \
            such as 30s or 1m30s"
        )
    })
}

/// As [`parse_duration`], for a time that must not be zero.
pub fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "it must be longer than zero, such as 30s".into())
}

/// Reads a number of bytes such as `128Mi`, `1.5Gi`, `128M` or `1048576`.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let trimmed = text.trim();
    let (number, suffix) = trimmed.split_at(
        trimmed
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(trimmed.len()),
    );
    let unit: Option<u64> = match suffix.trim_start() {
        "" => Some(1),
        "k" => Some(1000),
        "M" => Some(1000_u64.pow(2)),
        "G" => Some(1000_u64.pow(3)),
        "T" => Some(1000_u64.pow(4)),
        "Ki" => Some(1 << 10),
        "Mi" => Some(1 << 20),
        "Gi" => Some(1 << 30),
        "Ti" => Some(1 << 40),
        _ => None,
    };
    unit.and_then(|unit| multiply(number, unit)).ok_or_else(|| {
        format!(
            "{text:?} is not a size; write a number and a unit (Ki, Mi, Gi, k, M, G), such as 128Mi"
        )
    })
}

/// A decimal number times `unit`, rounded up. In floating point, `1.1k` would come to 1101.
fn multiply(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let whole: u64 = if whole.is_empty() && !fraction.is_empty() {
        0
    } else {
        whole.parse().ok()?
    };
    let shift_in =
        |rest: u64, digit: char| Some((u64::from(digit.to_digit(10)?) * unit + rest).div_ceil(10));
    whole
        .checked_mul(unit)?
        .checked_add(fraction.chars().try_rfold(0, shift_in)?)
}

/// Reads the value of a limit, in the limit's unit.
pub fn parse_limit(limit: Limit, text: &str) -> Result<u64, String> {
    let value = match limit.unit() {
        Unit::Bytes => parse_bytes(text)?,
        Unit::Milliseconds => parse_positive_duration(text)?
            .as_nanos()
            .div_ceil(1_000_000)
            .try_into()
            .unwrap_or(u64::MAX),
        Unit::Count => text
            .trim()
            .parse()
            .map_err(|_| format!("{text:?} is not a whole number, such as 1000"))?,
    };
    limit.check(value).map(|()| value)
}

#[cfg(test)]
mod properties;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        for (text, millis) in [
            ("0", 0),
            ("0s", 0),
            ("90s", 90_000),
            ("1m30s", 90_000),
            ("1.5m", 90_000),
            ("500ms", 500),
            ("2h", 7_200_000),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_millis(millis)),
                "{text}"
            );
        }
        for text in [
            "",
            "30",
            "-1s",
            "soon",
            "1d",
            "1s1m",
            "99999999999999999999h",
        ] {
            assert!(
                parse_duration(text).unwrap_err().contains("such as 30s"),
                "{text}"
            );
        }
    }

    #[test]
    fn sizes_are_read_as_kubernetes_quantities() {
        for (text, bytes) in [
            ("128Mi", 128 << 20),
            ("128M", 128_000_000),
            ("1.5Gi", 3 << 29),
            ("1024", 1024),
            ("2k", 2000),
        ] {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
        for text in ["", "Mi", "128MB", "128m", "-1", "1.2.3", "99999999999Ti"] {
            assert!(
                parse_bytes(text).unwrap_err().contains("such as 128Mi"),
                "{text}"
            );
        }
        assert!(
            parse_limit(Limit::Memory, "128")
                .unwrap_err()
                .contains("add a unit")
        );
    }
}
