//! Leases with conditional writes.

use std::collections::BTreeMap;

use crate::sharding::calls::{Answer, Content, LeaseName, Operation, Stored};

#[derive(Default)]
pub(super) struct Server {
    pub(super) leases: BTreeMap<LeaseName, Stored>,
    writes: u64,
}

impl Server {
    pub(super) fn call(&mut self, name: &LeaseName, operation: Operation) -> Answer {
        let stored = self.leases.get(name);
        let version = stored.map(|stored| &stored.version);
        match operation {
            Operation::Read => Answer::Read(stored.cloned()),
            Operation::Write(expected, mut content) if expected.as_ref() == version => {
                self.writes += 1;
                if let Content::Election(claim) = &mut content {
                    claim.stamp = self.writes.to_string();
                }
                let stored = Stored {
                    version: self.writes.to_string(),
                    content,
                };
                self.leases.insert(name.clone(), stored.clone());
                Answer::Written(stored)
            }
            Operation::Delete(expected) if version.is_none_or(|version| *version == expected) => {
                self.leases.remove(name);
                Answer::Deleted
            }
            Operation::Write(..) | Operation::Delete(_) => Answer::Conflict,
        }
    }
}
