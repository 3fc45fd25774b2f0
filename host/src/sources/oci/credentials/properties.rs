//! Docker's credential file, as its tools and people write it.

use base64::engine::general_purpose::STANDARD;
use davit_properties::{check_parser, matching};
use proptest::prelude::*;
use serde_json::json;

use super::*;

#[test]
fn a_password_comes_back_whole_and_only_for_its_own_registry() {
    let host = || matching(r"(a\.)?[aA]\.example(:5000)?");
    let keys = (matching("|https://|http://"), host(), matching("|/|/v1/"));
    let login = (
        matching("[a-cé]{1,4}"),
        matching("[a-c:= é🦀]{0,60}"),
        any::<bool>(),
    );
    check_parser(
        1000,
        (keys, host(), login),
        |((scheme, stored, path), asked, (user, password, by_echo))| {
            let key = if scheme.is_empty() {
                stored.clone()
            } else {
                format!("{scheme}{stored}{path}")
            };
            let mut auth = STANDARD.encode(format!(
                "{user}:{password}{}",
                if by_echo { "\n" } else { "" }
            ));
            if by_echo && auth.len() > 76 {
                auth.insert(76, '\n');
            }
            let found = look_up(
                json!({"auths": {key: {"auth": auth}}})
                    .to_string()
                    .as_bytes(),
                &asked,
                "team/web",
            )
            .ok();
            let is_own = stored.to_lowercase() == asked.to_lowercase();
            assert_eq!(
                found,
                is_own.then_some(vec![Login::Password { user, password }])
            );
            is_own
        },
    );
}
