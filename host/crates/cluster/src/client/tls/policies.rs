//! Certificate policies (RFC 5280, section 6.1), for a client that accepts any policy, as kubectl
//! does. Such a client only needs to know whether some policy holds for the whole chain, so a set
//! of policies stands in for the RFC's tree.

use std::collections::BTreeSet;

use super::certificate::{Certificate, sequence, value};

const ANY_POLICY: &[u8] = &[0x55, 0x1d, 0x20, 0x00];
const INTEGER_TAG: u8 = 0x02;
const OID_TAG: u8 = 0x06;
const REQUIRE_EXPLICIT_TAG: u8 = 0x80;
const INHIBIT_MAPPING_TAG: u8 = 0x81;

/// What one certificate says about policies.
#[derive(Default)]
pub(super) struct Policies<'a> {
    asserted: BTreeSet<&'a [u8]>,
    /// A policy of the issuer, and the subject's policy that stands for it.
    mappings: Vec<(&'a [u8], &'a [u8])>,
    // Each is the number of certificates that may follow before the rule applies.
    require_explicit: Option<usize>,
    inhibit_mapping: Option<usize>,
    inhibit_any: Option<usize>,
}

impl<'a> Policies<'a> {
    pub(super) fn read_asserted(&mut self, extension: &'a [u8]) -> Option<()> {
        for policy in sequence(extension)? {
            let is_new = self.asserted.insert(oid(sequence(policy)?.first()?)?);
            is_new.then_some(())?;
        }
        Some(())
    }

    pub(super) fn read_mappings(&mut self, extension: &'a [u8]) -> Option<()> {
        for mapping in sequence(extension)? {
            let [from, to, ..] = sequence(mapping)?[..] else {
                return None;
            };
            self.mappings.push((oid(from)?, oid(to)?));
        }
        Some(())
    }

    pub(super) fn read_constraints(&mut self, extension: &[u8]) -> Option<()> {
        for field in sequence(extension)? {
            match field[0] {
                REQUIRE_EXPLICIT_TAG => self.require_explicit = integer(field)?.try_into().ok(),
                INHIBIT_MAPPING_TAG => self.inhibit_mapping = integer(field)?.try_into().ok(),
                _ => break,
            }
        }
        Some(())
    }

    pub(super) fn read_inhibit_any(&mut self, extension: &[u8]) -> Option<()> {
        let count = integer(extension).filter(|_| extension[0] == INTEGER_TAG)?;
        self.inhibit_any = count.try_into().ok();
        Some(())
    }
}

fn oid(element: &[u8]) -> Option<&[u8]> {
    value(element).filter(|id| element[0] == OID_TAG && !id.is_empty())
}

/// May be negative, which Go takes for no rule.
fn integer(element: &[u8]) -> Option<i64> {
    let (first, rest) = value(element)?.split_first()?;
    let append = |number: i64, byte: &u8| (number << 8) | i64::from(*byte);
    (rest.len() < 8).then(|| rest.iter().fold(first.cast_signed().into(), append))
}

/// `chain` runs from the server's certificate to the anchor, whose own policies do not count.
pub(super) fn are_satisfied(chain: &[&Certificate]) -> bool {
    let [server, intermediates @ .., _anchor] = chain else {
        return true;
    };
    let (mut until_explicit, mut until_no_mapping, mut until_no_any) =
        (usize::MAX, usize::MAX, usize::MAX);
    let (mut valid, mut all_have_policies) = (BTreeSet::from([ANY_POLICY]), true);
    for ca in intermediates.iter().rev() {
        let (own, is_self_issued) = (&ca.policies, ca.issuer == ca.subject);
        all_have_policies &= !own.asserted.is_empty();
        let held = narrow(&valid, own, until_no_any > 0 || is_self_issued);
        valid.clone_from(&held);
        for (from, _) in &own.mappings {
            valid.remove(from);
        }
        if until_no_mapping > 0 && all_have_policies {
            for &(from, to) in &own.mappings {
                if from == ANY_POLICY || to == ANY_POLICY {
                    return false;
                }
                if held.contains(from) || held.contains(ANY_POLICY) {
                    valid.insert(to);
                }
            }
        }
        for (left, limit) in [
            (&mut until_explicit, own.require_explicit),
            (&mut until_no_mapping, own.inhibit_mapping),
            (&mut until_no_any, own.inhibit_any),
        ] {
            let counted = left.saturating_sub(usize::from(!is_self_issued));
            *left = counted.min(limit.unwrap_or(usize::MAX));
        }
    }
    let needs_policy = until_explicit <= 1 || server.policies.require_explicit == Some(0);
    !needs_policy || !narrow(&valid, &server.policies, until_no_any > 0).is_empty()
}

/// The policies that hold for a certificate whose issuers allow `valid`.
fn narrow<'a>(
    valid: &BTreeSet<&'a [u8]>,
    own: &Policies<'a>,
    may_assert_any: bool,
) -> BTreeSet<&'a [u8]> {
    let mut held = own.asserted.clone();
    let asserts_any = held.remove(ANY_POLICY);
    held.retain(|policy| valid.contains(policy) || valid.contains(ANY_POLICY));
    if asserts_any && may_assert_any {
        held.extend(valid);
    }
    held
}
