//! Reads the parts of an X.509 certificate that decide whether it is trusted.
//!
//! webpki's parser refuses certificates that Go reads, such as those of version 1.

use der::{Decode, Reader, SliceReader, asn1::AnyRef};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use rustls::pki_types::SignatureVerificationAlgorithm;

use super::{
    names::{Name, NameConstraints},
    policies::Policies,
};

const SEQUENCE_TAG: u8 = 0x30;
const VERSION_TAG: u8 = 0xa0;
const EXTENSIONS_TAG: u8 = 0xa3;
const BOOLEAN_TAG: u8 = 0x01;
const INTEGER_TAG: u8 = 0x02;
const UTC_TIME_TAG: u8 = 0x17;

// The last arcs of the extensions under 2.5.29, which DER writes as 0x55 0x1d.
const KEY_USAGE: u8 = 15;
const ALTERNATIVE_NAMES: u8 = 17;
const BASIC_CONSTRAINTS: u8 = 19;
const NAME_CONSTRAINTS: u8 = 30;
const REVOCATION_LISTS: u8 = 31;
const POLICIES: u8 = 32;
const POLICY_MAPPINGS: u8 = 33;
const POLICY_CONSTRAINTS: u8 = 36;
const EXTENDED_KEY_USAGE: u8 = 37;
const INHIBIT_ANY_POLICY: u8 = 54;

const KEY_CERT_SIGN: u8 = 0x04;
const ANY_PURPOSE: &[u8] = &[0x55, 0x1d, 0x25, 0x00];
const SERVER_AUTH: &[u8] = &[0x2b, 0x06, 0x01, 0x05, 0x05, 0x07, 0x03, 0x01];
const CLIENT_AUTH: &[u8] = &[0x2b, 0x06, 0x01, 0x05, 0x05, 0x07, 0x03, 0x02];

pub(super) struct Certificate<'a> {
    pub(super) der: &'a [u8],
    /// The bytes that the issuer signed.
    pub(super) signed: &'a [u8],
    pub(super) signature_algorithm: &'a [u8],
    pub(super) signature: &'a [u8],
    pub(super) issuer: &'a [u8],
    pub(super) subject: &'a [u8],
    pub(super) not_before: Timestamp,
    pub(super) not_after: Timestamp,
    pub(super) key: PublicKey<'a>,
    /// Versions 1 and 2 have no extensions, so they cannot say that they are a CA.
    pub(super) predates_extensions: bool,
    pub(super) is_ca: bool,
    /// The most intermediate CAs that may follow this one.
    pub(super) max_path_length: Option<usize>,
    pub(super) may_sign_certificates: bool,
    pub(super) allows_servers: bool,
    pub(super) allows_clients: bool,
    pub(super) names: Vec<Name<'a>>,
    pub(super) name_constraints: Option<NameConstraints<'a>>,
    pub(super) policies: Policies<'a>,
    pub(super) has_unknown_critical_extension: bool,
}

pub(super) struct PublicKey<'a> {
    /// The whole `SubjectPublicKeyInfo`.
    pub(super) der: &'a [u8],
    pub(super) algorithm: &'a [u8],
    pub(super) bytes: &'a [u8],
}

impl<'a> PublicKey<'a> {
    pub(super) fn parse(der: &'a [u8]) -> Option<Self> {
        let [algorithm, bits] = fields(der)?[..] else {
            return None;
        };
        Some(Self {
            der,
            algorithm: value(algorithm)?,
            bytes: value(bits)?.strip_prefix(&[0])?,
        })
    }

    pub(super) fn verifies(
        &self,
        algorithm: &dyn SignatureVerificationAlgorithm,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        *algorithm.public_key_alg_id() == *self.algorithm
            && algorithm
                .verify_signature(self.bytes, message, signature)
                .is_ok()
    }
}

impl<'a> Certificate<'a> {
    pub(super) fn parse(der: &'a [u8]) -> Option<Self> {
        let [signed, algorithm, signature] = fields(der)?[..] else {
            return None;
        };
        let parts = fields(signed)?;
        let (version, parts) = match parts.split_first()? {
            (version, rest) if version[0] == VERSION_TAG => (number(value(version)?)? + 1, rest),
            _ => (1, parts.as_slice()),
        };
        let [
            serial,
            signed_algorithm,
            issuer,
            validity,
            subject,
            key,
            rest @ ..,
        ] = parts
        else {
            return None;
        };
        let has_negative_serial = value(serial)?.first()?.cast_signed() < 0;
        if *signed_algorithm != algorithm || version > 3 || has_negative_serial {
            return None;
        }
        let [not_before, not_after] = fields(validity)?[..] else {
            return None;
        };
        let mut certificate = Self {
            der,
            signed,
            signature_algorithm: value(algorithm)?,
            signature: value(signature)?.strip_prefix(&[0])?,
            issuer,
            subject,
            not_before: time(not_before)?,
            not_after: time(not_after)?,
            key: PublicKey::parse(key)?,
            predates_extensions: version < 3,
            is_ca: false,
            max_path_length: None,
            may_sign_certificates: true,
            allows_servers: true,
            allows_clients: true,
            names: Vec::new(),
            name_constraints: None,
            policies: Policies::default(),
            has_unknown_critical_extension: false,
        };
        // Go ignores the extensions of an older version, so they cannot make a CA.
        if !certificate.predates_extensions
            && let Some(extensions) = rest.iter().find(|part| part[0] == EXTENSIONS_TAG)
        {
            certificate.read_extensions(value(extensions)?)?;
        }
        Some(certificate)
    }

    fn read_extensions(&mut self, extensions: &'a [u8]) -> Option<()> {
        let mut seen = std::collections::HashSet::new();
        for extension in fields(extensions)? {
            let (id, is_critical, content) = match fields(extension)?[..] {
                [id, content] => (value(id)?, false, value(content)?),
                [id, flag, content] => (value(id)?, value(flag)? != [0], value(content)?),
                _ => return None,
            };
            if !seen.insert(id) {
                return None;
            }
            match *id {
                [0x55, 0x1d, BASIC_CONSTRAINTS] => {
                    for field in fields(content)? {
                        match field[0] {
                            BOOLEAN_TAG => self.is_ca = value(field)? != [0],
                            INTEGER_TAG => self.max_path_length = Some(number(field)?),
                            _ => return None,
                        }
                    }
                }
                [0x55, 0x1d, KEY_USAGE] => {
                    let (_unused_bits, usages) = value(content)?.split_first()?;
                    self.may_sign_certificates =
                        usages.iter().all(|bits| *bits == 0) || usages[0] & KEY_CERT_SIGN != 0;
                }
                [0x55, 0x1d, EXTENDED_KEY_USAGE] => {
                    let purposes = fields(content)?;
                    let allows = |purpose| {
                        purposes.is_empty()
                            || purposes
                                .iter()
                                .filter_map(|id| value(id))
                                .any(|id| id == purpose || id == ANY_PURPOSE)
                    };
                    (self.allows_servers, self.allows_clients) =
                        (allows(SERVER_AUTH), allows(CLIENT_AUTH));
                }
                [0x55, 0x1d, ALTERNATIVE_NAMES] => {
                    self.names = Name::parse_all(content)?;
                    self.has_unknown_critical_extension |= is_critical && self.names.is_empty();
                }
                [0x55, 0x1d, NAME_CONSTRAINTS] => {
                    let constraints = NameConstraints::parse(content)?;
                    self.has_unknown_critical_extension |=
                        is_critical && constraints.has_unhandled_kind;
                    self.name_constraints = Some(constraints);
                }
                [0x55, 0x1d, POLICIES] => self.policies.read_asserted(content)?,
                [0x55, 0x1d, POLICY_MAPPINGS] => self.policies.read_mappings(content)?,
                [0x55, 0x1d, POLICY_CONSTRAINTS] => self.policies.read_constraints(content)?,
                [0x55, 0x1d, INHIBIT_ANY_POLICY] => self.policies.read_inhibit_any(content)?,
                // Go knows this extension, but checks no revocation.
                [0x55, 0x1d, REVOCATION_LISTS] => {}
                _ => self.has_unknown_critical_extension |= is_critical,
            }
        }
        Some(())
    }
}

/// The content of one DER element.
pub(super) fn value(element: &[u8]) -> Option<&[u8]> {
    AnyRef::from_der(element).ok().map(AnyRef::value)
}

/// The elements of a DER sequence. Each begins with its tag, so none is empty.
pub(super) fn fields(sequence: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut reader, mut fields) = (SliceReader::new(value(sequence)?).ok()?, Vec::new());
    while !reader.is_finished() {
        fields.push(reader.tlv_bytes().ok()?);
    }
    Some(fields)
}

/// As [`fields`], for an element that must have the tag of a sequence.
pub(super) fn sequence(element: &[u8]) -> Option<Vec<&[u8]>> {
    fields(element).filter(|_| element[0] == SEQUENCE_TAG)
}

fn number(element: &[u8]) -> Option<usize> {
    let number = i32::from_der(element).ok()?;
    number.try_into().ok()
}

/// Certificates use years from 1 to 9999, which is more than the `der` crate's times can hold.
fn time(element: &[u8]) -> Option<Timestamp> {
    let text = str::from_utf8(value(element)?).ok()?;
    let century = match element[0] {
        UTC_TIME_TAG if text < "50" => "20",
        UTC_TIME_TAG => "19",
        _ => "",
    };
    let text = format!("{century}{text}");
    let (date, time) = text.strip_suffix('Z')?.split_at_checked(8)?;
    let civil: DateTime = format!("{date}T{time}").parse().ok()?;
    // The last day of 9999, which stands for "never", is beyond the last timestamp.
    Some(Offset::UTC.to_timestamp(civil).unwrap_or(Timestamp::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_of_every_century_are_read() {
        for (tag, text, expected) in [
            (UTC_TIME_TAG, "491231235959Z", "2049-12-31T23:59:59Z"),
            (UTC_TIME_TAG, "500101000000Z", "1950-01-01T00:00:00Z"),
            (0x18, "00010101000000Z", "0001-01-01T00:00:00Z"),
            (0x18, "99991231235959Z", "9999-12-30T22:00:00.999999999Z"),
        ] {
            let element = [&[tag, text.len() as u8], text.as_bytes()].concat();
            assert_eq!(time(&element).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_cut_certificate_is_refused_and_a_damaged_one_causes_no_panic() {
        let mut parameters = rcgen::CertificateParams::new(["a".to_owned()]).unwrap();
        parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(2));
        parameters.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        parameters.name_constraints = Some(rcgen::NameConstraints {
            permitted_subtrees: vec![
                rcgen::GeneralSubtree::DnsName("a".into()),
                rcgen::GeneralSubtree::Rfc822Name("a@b".into()),
            ],
            excluded_subtrees: vec![rcgen::GeneralSubtree::IpAddress(
                "10.0.0.0/8".parse().unwrap(),
            )],
        });
        let key = rcgen::KeyPair::generate().unwrap();
        let der = parameters.self_signed(&key).unwrap().der().to_vec();
        assert_eq!(Certificate::parse(&der).unwrap().max_path_length, Some(2));
        for position in 0..der.len() {
            assert!(Certificate::parse(&der[..position]).is_none());
            for byte in [0x00, 0x01, 0x80, 0xff] {
                let mut damaged = der.clone();
                damaged[position] = byte;
                Certificate::parse(&damaged);
            }
        }
    }
}
