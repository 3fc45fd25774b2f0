//! The table of unusual names, constraints and policies on which the host agrees with kubectl.

use super::{
    comparison::{Case, compare, connects, refused},
    pki::{CA, Pki, SERVER},
};

const OUTSIDE: &str = "name constraints";
const POLICY: &str = "policy constraints";
const MALFORMED: &str = "BadEncoding";

/// Makes the certificates of a case. Each `&str` of extensions has one on each line.
struct Chains {
    pki: Pki,
    count: std::cell::Cell<usize>,
}

impl Chains {
    fn new() -> Option<Self> {
        Some(Self {
            pki: Pki::new()?,
            count: 0.into(),
        })
    }

    fn issue(&self, issuer: Option<&str>, extensions: &[&str]) -> &'static str {
        self.count.set(self.count.get() + 1);
        let name: &str = format!("link-{}", self.count.get()).leak();
        self.pki.issue(name, issuer.unwrap_or(name), extensions, "");
        name
    }

    /// `cas` are the extensions of the anchor, and then of each intermediate.
    fn case(&self, case: Case, cas: &[&str], server: &[&str]) -> Case {
        let mut chain = Vec::new();
        for extensions in cas {
            chain.insert(0, self.issue(chain.first().copied(), &[CA, extensions]));
        }
        chain.insert(0, self.issue(Some(chain[0]), server));
        let anchor = chain.pop().unwrap();
        case.serving(&chain).trusting(&format!("{anchor}.crt"))
    }
}

#[tokio::test]
async fn names_and_their_constraints_are_judged_as_by_kubectl() {
    const DIRECTORY: &str = "permitted;dirName:other\n[other]\nO=other";
    let Some(chains) = Chains::new() else { return };
    // The server has `names` beside its usual ones, below an intermediate with `constraints`.
    let below = |case, constraints: &str, names: &str| {
        let constraints = format!("nameConstraints={constraints}");
        chains.case(case, &["", &constraints], &[&format!("{SERVER}{names}")])
    };
    let named = |case, name: &str, asked: &str| {
        let names = format!("subjectAltName={name}");
        chains
            .case(case, &[""], &[&names])
            .cluster("tls-server-name", asked)
    };
    let uris = "critical,permitted;URI:.example.test";
    let emails = "critical,permitted;email:example.test,excluded;email:b@example.test";
    let cases = vec![
        named(
            connects("a wildcard below one label"),
            "DNS:*.internal",
            "a.internal",
        ),
        named(
            connects("another case and a final dot"),
            "DNS:API.test",
            "api.Test.",
        ),
        named(
            refused("two labels for a wildcard", "not valid for"),
            "DNS:*.internal",
            "a.b.internal",
        ),
        named(
            refused("no label for a wildcard", "not valid for"),
            "DNS:*.internal",
            "internal",
        ),
        named(
            refused("a bare wildcard", "not valid for"),
            "DNS:*",
            "internal",
        ),
        named(
            refused("part of a label", "not valid for"),
            "DNS:a*.api.test",
            "ab.api.test",
        ),
        named(
            refused("an address as a DNS name", "not valid for"),
            "DNS:127.0.0.1",
            "",
        ),
        named(
            refused("an address of 3 bytes", MALFORMED),
            "DER:300b87047f0000018703010203",
            "",
        ),
        below(
            connects("a permitted URI"),
            uris,
            ",URI:spiffe://u@a.example.test:1/b",
        ),
        below(
            refused("another URI", OUTSIDE),
            uris,
            ",URI:spiffe://example.test/b",
        ),
        below(refused("a URI without a host", OUTSIDE), uris, ",URI:urn:a"),
        below(
            connects("a permitted email"),
            emails,
            ",email:a@example.test",
        ),
        below(
            refused("an excluded email", OUTSIDE),
            emails,
            ",email:b@Example.test",
        ),
        below(
            refused("another email", OUTSIDE),
            emails,
            ",email:a@other.test",
        ),
        below(
            connects("permitted addresses"),
            "permitted;IP:0.0.0.0/128.0.0.0",
            "",
        ),
        below(
            refused("an address of another family", OUTSIDE),
            "permitted;IP:0.0.0.0/0.0.0.0",
            ",IP:::1",
        ),
        below(
            refused("an excluded address", OUTSIDE),
            "excluded;IP:127.0.0.0/255.0.0.0",
            "",
        ),
        below(
            refused("a mask with a gap", MALFORMED),
            "excluded;IP:10.0.0.0/255.0.255.0",
            "",
        ),
        below(
            refused("a suffix within a label", OUTSIDE),
            "permitted;DNS:pi.test",
            "",
        ),
        below(
            refused("only subdomains", OUTSIDE),
            "permitted;DNS:.api.test",
            "",
        ),
        below(
            refused("a wildcard over an excluded name", OUTSIDE),
            "excluded;DNS:a.b.test",
            ",DNS:*.b.test",
        ),
        below(connects("a directory name"), DIRECTORY, ""),
        below(
            refused("a critical directory name", "critical"),
            &format!("critical,{DIRECTORY}"),
            "",
        ),
        below(
            refused("no constraints", MALFORMED),
            "critical,DER:3000",
            "",
        ),
        below(
            refused("an empty list of constraints", MALFORMED),
            "critical,DER:3002a000",
            "",
        ),
        chains.case(
            connects("a CA that serves below constraints"),
            &["nameConstraints=permitted;DNS:test"],
            &[CA, SERVER],
        ),
        chains.case(
            refused("an intermediate's own name", OUTSIDE),
            &[
                "nameConstraints=permitted;DNS:test",
                "subjectAltName=DNS:other",
            ],
            &[SERVER],
        ),
    ];
    compare(&chains.pki, cases).await;
}

#[tokio::test]
async fn policies_are_judged_as_by_kubectl() {
    const REQUIRE: &str = "policyConstraints=critical,requireExplicitPolicy:0";
    const NO_MAPPING: &str = "policyConstraints=requireExplicitPolicy:0,inhibitPolicyMapping:0";
    const NO_ANY: &str = "inhibitAnyPolicy=critical,0";
    const ONE: &str = "certificatePolicies=critical,1.2.3.1";
    const TWO: &str = "certificatePolicies=1.2.3.2";
    const ANY: &str = "certificatePolicies=2.5.29.32.0";
    const MAP: &str = "policyMappings=critical,1.2.3.1:1.2.3.2";
    let Some(chains) = Chains::new() else { return };
    let below = |case, intermediates: &[&[&str]], server: &str| {
        let joined: Vec<_> = intermediates.iter().map(|lines| lines.join("\n")).collect();
        let mut cas = vec![""];
        cas.extend(joined.iter().map(String::as_str));
        chains.case(case, &cas, &[SERVER, server])
    };
    let after = |count: u8| format!("policyConstraints=requireExplicitPolicy:{count}");
    let cases = vec![
        chains.case(
            connects("an anchor's rules"),
            &[&[REQUIRE, NO_ANY].join("\n")],
            &[SERVER],
        ),
        below(connects("a critical policy"), &[], ONE),
        below(
            connects("policies that nobody requires"),
            &[&[ONE, NO_ANY]],
            TWO,
        ),
        below(connects("the required policy"), &[&[REQUIRE, ONE]], ONE),
        below(refused("no policy", POLICY), &[&[REQUIRE, ONE]], ""),
        below(refused("another policy", POLICY), &[&[REQUIRE, ONE]], TWO),
        below(refused("a CA without a policy", POLICY), &[&[REQUIRE]], ONE),
        below(
            refused("the server's own requirement", POLICY),
            &[],
            REQUIRE,
        ),
        below(refused("required after one", POLICY), &[&[&after(1)]], ""),
        below(connects("required after two"), &[&[&after(2)]], ""),
        below(
            refused("the second of two", POLICY),
            &[&[&after(2)], &[]],
            "",
        ),
        below(connects("a CA for any policy"), &[&[REQUIRE, ANY]], TWO),
        below(connects("a server for any policy"), &[&[REQUIRE, ONE]], ANY),
        below(
            refused("any policy, inhibited", POLICY),
            &[&[REQUIRE, ONE, NO_ANY]],
            ANY,
        ),
        below(connects("a mapped policy"), &[&[REQUIRE, ONE, MAP]], TWO),
        below(
            refused("a policy that was mapped away", POLICY),
            &[&[REQUIRE, ONE, MAP]],
            ONE,
        ),
        below(
            refused("an inhibited mapping", POLICY),
            &[&[NO_MAPPING, ONE], &[ONE, MAP]],
            TWO,
        ),
        below(
            refused("a mapping to any policy", POLICY),
            &[&[ONE, "policyMappings=1.2.3.1:2.5.29.32.0"]],
            ONE,
        ),
    ];
    compare(&chains.pki, cases).await;
}

#[tokio::test]
async fn versions_and_serial_numbers_are_judged_as_by_kubectl() {
    let Some(chains) = Chains::new() else { return };
    let pki = &chains.pki;
    pki.key("rsa", "RSA -pkeyopt rsa_keygen_bits:2048");
    pki.issue("rsa", "rsa", &[CA], "");
    let intermediate = |case: Case, version, serial| {
        let middle = chains.issue(Some("rsa"), &[CA]);
        let server = chains.issue(Some(middle), &[SERVER]);
        pki.rewrite(middle, "rsa", version, serial);
        case.serving(&[server, middle]).trusting("rsa.crt")
    };
    let server = |case: Case, version, serial| {
        let server = chains.issue(Some("rsa"), &[SERVER]);
        pki.rewrite(server, "rsa", version, serial);
        case.serving(&[server]).trusting("rsa.crt")
    };
    let cases = vec![
        intermediate(connects("a serial number of 0"), 3, 0),
        intermediate(refused("a CA extension in version 1", "not a CA"), 1, 2),
        intermediate(refused("a CA extension in version 2", "not a CA"), 2, 2),
        intermediate(refused("a CA's negative serial number", MALFORMED), 3, -2),
        server(refused("a negative serial number", MALFORMED), 3, -2),
        server(refused("names in version 2", "not valid for"), 2, 2),
    ];
    compare(pki, cases).await;
}
