//! The table of kubeconfigs, certificates and proxy settings on which the host agrees with kubectl.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use super::{
    comparison::{compare, connects, refused},
    peers::Protocol,
    pki::{CA, Pki, SERVER},
};

#[tokio::test]
async fn the_server_certificates_that_kubectl_trusts_are_trusted() {
    let Some(pki) = Pki::new() else { return };
    pki.issue("own-ca", "own-ca", &[CA, SERVER], "");
    pki.issue("also-ca", "ca", &[CA, SERVER], "");
    pki.issue("middle", "ca", &[CA], "");
    pki.issue("below", "middle", &[SERVER], "");
    pki.issue("bare", "bare", &[], "");
    pki.issue("of-bare", "bare", &[SERVER], "");
    pki.issue("sha512", "ca", &[SERVER], "-sha512");
    pki.key("p521", "EC -pkeyopt ec_paramgen_curve:P-521");
    pki.issue("p521", "p521", &[CA], "");
    pki.issue("of-p521", "p521", &[SERVER], "");
    pki.key("rsa", "RSA");
    pki.issue("rsa", "rsa", &[CA, SERVER], "-sha1");
    pki.issue("of-rsa", "rsa", &[SERVER], "");
    pki.issue(
        "fenced",
        "fenced",
        &[CA, "nameConstraints=critical,permitted;DNS:test"],
        "",
    );
    pki.issue("inside", "fenced", &["subjectAltName=DNS:*.api.test"], "");
    let broken = "-----BEGIN CERTIFICATE-----\n!\n-----END CERTIFICATE-----\n";
    let bundle = [
        "# é\n",
        broken,
        &pki.text("client.key"),
        &pki.text("ca.crt"),
    ]
    .concat();
    pki.put("messy.crt", bundle.replace('\n', "\r\n"));
    let data = pki.base64("ca.crt");
    let wrapped = format!("{}\n{}\n", &data[..64], &data[64..]);
    let cases = vec![
        connects("HTTP/2"),
        connects("HTTP/1.1").over(Protocol::Http1),
        connects("HTTP/2 turned off").variable("DISABLE_HTTP2", "1"),
        connects("TLS 1.2").over(Protocol::Tls12),
        connects("a CA that serves")
            .serving(&["own-ca"])
            .trusting("own-ca.crt"),
        connects("an issued CA that serves").serving(&["also-ca"]),
        connects("only the server's own is trusted").trusting("server.crt"),
        connects("an intermediate").serving(&["below", "client", "middle"]),
        connects("a trusted intermediate")
            .serving(&["below"])
            .trusting("middle.crt"),
        connects("a CA of version 1")
            .serving(&["of-bare"])
            .trusting("bare.crt"),
        connects("version 1, unchecked")
            .serving(&["bare"])
            .insecure(),
        connects("version 1, TLS 1.2")
            .serving(&["bare"])
            .insecure()
            .over(Protocol::Tls12),
        connects("P-256 with SHA-512").serving(&["sha512"]),
        connects("a CA on P-521")
            .serving(&["of-p521"])
            .trusting("p521.crt"),
        connects("an anchor that signed itself with SHA-1")
            .serving(&["of-rsa"])
            .trusting("rsa.crt"),
        connects("a wildcard within a name constraint")
            .serving(&["inside"])
            .trusting("fenced.crt")
            .cluster("tls-server-name", "a.api.test"),
        connects("a messy bundle").trusting("messy.crt"),
        connects("base64 in lines")
            .trusting("")
            .cluster("certificate-authority-data", wrapped),
        connects("the system's store")
            .trusting("")
            .variable("SSL_CERT_FILE", "../ca.crt"),
    ];
    compare(&pki, cases).await;
}

#[tokio::test]
async fn the_server_certificates_that_kubectl_refuses_are_refused() {
    let Some(pki) = Pki::new() else { return };
    const UNKNOWN: &str = "1.2.3.4=critical,DER:05:00";
    for (name, extensions, flags) in [
        ("expired-ca", &[CA][..], "-days -1"),
        ("no-ca", &["basicConstraints=CA:FALSE"], ""),
        ("unmarked-ca", &["keyUsage=keyCertSign"], ""),
        ("unsigning-ca", &[CA, "keyUsage=digitalSignature"], ""),
        ("client-ca", &[CA, "extendedKeyUsage=clientAuth"], ""),
        ("odd-ca", &[CA, UNKNOWN], ""),
        (
            "fenced-ca",
            &[CA, "nameConstraints=critical,permitted;DNS:other.test"],
            "",
        ),
        ("short-ca", &["basicConstraints=CA:TRUE,pathlen:0"], ""),
    ] {
        pki.issue(name, name, extensions, flags);
        pki.issue(&format!("of-{name}"), name, &[SERVER], "");
    }
    pki.issue("middle", "short-ca", &[CA], "");
    pki.issue("below", "middle", &[SERVER], "");
    pki.issue("of-client", "client", &[SERVER], "");
    pki.issue("of-server", "server", &[SERVER], "");
    pki.issue("expired", "ca", &[SERVER], "-days -1");
    pki.issue(
        "for-clients",
        "ca",
        &[SERVER, "extendedKeyUsage=clientAuth"],
        "",
    );
    pki.issue("odd", "ca", &[SERVER, UNKNOWN], "");
    pki.issue("sha1", "ca", &[SERVER], "-sha1");
    pki.issue("api.test", "ca", &["keyUsage=digitalSignature"], "");
    pki.issue("own-ca", "own-ca", &[CA, SERVER], "");
    pki.put("namesake.crt", Pki::new().unwrap().text("ca.crt"));
    pki.put("junk.crt", "junk");
    let cases = vec![
        refused("another CA", "UnknownIssuer").trusting("own-ca.crt"),
        refused("another CA of that name", "signature").trusting("namesake.crt"),
        refused("the system's store", "UnknownIssuer").trusting(""),
        refused("an untrusted CA", "UnknownIssuer").serving(&["own-ca", "own-ca"]),
        refused("an expired server", "expired").serving(&["expired"]),
        refused("a trusted but expired server", "expired")
            .serving(&["expired"])
            .trusting("expired.crt"),
        refused("an expired CA", "expired")
            .serving(&["of-expired-ca"])
            .trusting("expired-ca.crt"),
        refused("no CA", "not a CA")
            .serving(&["of-no-ca"])
            .trusting("no-ca.crt"),
        refused("not marked as a CA", "not a CA")
            .serving(&["of-unmarked-ca"])
            .trusting("unmarked-ca.crt"),
        refused("a server as intermediate", "not a CA").serving(&["of-server", "server"]),
        refused("a client as intermediate", "serverAuth").serving(&["of-client", "client"]),
        refused("a CA that may not sign", "keyCertSign")
            .serving(&["of-unsigning-ca"])
            .trusting("unsigning-ca.crt"),
        refused("a CA for clients", "serverAuth")
            .serving(&["of-client-ca"])
            .trusting("client-ca.crt"),
        refused("a CA's unknown extension", "critical")
            .serving(&["of-odd-ca"])
            .trusting("odd-ca.crt"),
        refused("a name constraint", "name constraints")
            .serving(&["of-fenced-ca"])
            .trusting("fenced-ca.crt"),
        refused("too long a chain", "fewer")
            .serving(&["below", "middle"])
            .trusting("short-ca.crt"),
        refused("a missing intermediate", "UnknownIssuer")
            .serving(&["below"])
            .trusting("short-ca.crt"),
        refused("a client's certificate", "serverAuth").serving(&["for-clients"]),
        refused("an unknown extension", "critical").serving(&["odd"]),
        refused("SHA-1", "SHA-1").serving(&["sha1"]),
        refused("another name", "not valid for").cluster("tls-server-name", "other.test"),
        refused("a trusted server with another name", "not valid for")
            .trusting("server.crt")
            .cluster("tls-server-name", "other.test"),
        refused("only a common name", "not valid for")
            .serving(&["api.test"])
            .cluster("tls-server-name", "api.test"),
        refused("a stolen certificate", "BadSignature").signing_with("client"),
        refused("a stolen one, TLS 1.2", "BadSignature")
            .signing_with("client")
            .over(Protocol::Tls12),
        refused("a stolen one, unchecked", "BadSignature")
            .signing_with("client")
            .insecure(),
        refused("a CA file of junk", "no PEM").trusting("junk.crt"),
        refused("a missing CA file", "missing.crt").trusting("missing.crt"),
        refused("two CAs", "both").cluster("certificate-authority-data", pki.base64("ca.crt")),
    ];
    compare(&pki, cases).await;
}

#[tokio::test]
async fn a_user_proves_the_same_as_with_kubectl() {
    const V1: &str = "client.authentication.k8s.io/v1";
    let Some(pki) = Pki::new() else { return };
    pki.issue("v1", "ca", &[], "");
    pki.openssl("ecparam -name prime256v1 -genkey -out parameters.key");
    pki.key("p521", "EC -pkeyopt ec_paramgen_curve:P-521");
    pki.key("ed25519", "ED25519");
    for name in ["parameters", "p521", "ed25519"] {
        pki.issue(name, "ca", &["extendedKeyUsage=clientAuth"], "");
    }
    pki.put("both.pem", pki.text("client.key") + &pki.text("client.crt"));
    pki.put("token", "from-file\n");
    // The token shows what the plugin was told.
    let script = r#"#!/bin/sh
for word in interactive.:false server.:.https certificate-authority-data audience; do
  told=$told$(echo "$KUBERNETES_EXEC_INFO" | grep -c "$word")
done
echo '{"apiVersion":"'$1'","kind":"ExecCredential","status":{"token":"'$told-$A-${B+set}'"}}'
"#;
    pki.put("plugin", script);
    fs::set_permissions(pki.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
    let issued = json!({"apiVersion": V1, "kind": "ExecCredential", "status": {
        "token": "beside",
        "clientCertificateData": pki.text("client.crt"),
        "clientKeyData": pki.text("client.key"),
    }});
    pki.put("issued", issued.to_string());
    let files = |certificate: &str, key: &str| json!({"client-certificate": certificate, "client-key": key});
    let pair = |name: &str| files(&format!("{name}.crt"), &format!("{name}.key"));
    let exec = |more: Value| {
        let mut exec = json!({"apiVersion": V1, "command": "./plugin", "args": [V1], "interactiveMode": "IfAvailable", "env": null});
        exec.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        exec
    };
    let plugin = |more: Value| json!({"token": "", "exec": exec(more)});
    let beta = "client.authentication.k8s.io/v1beta1";
    let extensions =
        json!([{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]);
    let cases = vec![
        connects("version 1").user(pair("v1")),
        connects("a key after its parameters").user(pair("parameters")),
        connects("P-521").user(pair("p521")),
        connects("Ed25519").user(pair("ed25519")),
        connects("one file for both").user(files("both.pem", "both.pem")),
        connects("a certificate and a token").user(json!({
            "token": "a",
            "client-certificate-data": pki.base64("client.crt"),
            "client-key": "client.key",
        })),
        connects("empty fields").user(
            json!({"token": "a", "client-certificate-data": "", "client-key-data": "", "as": ""}),
        ),
        connects("a key alone").user(json!({"token": "a", "client-key": "client.key"})),
        connects("a token and its file").user(json!({"token": "a", "tokenFile": "token"})),
        connects("a password").user(json!({"username": "a", "password": "b:é"})),
        connects("impersonation").user(json!({
            "token": "a",
            "as": "me",
            "as-uid": "7",
            "as-groups": ["x", "y"],
            "as-user-extra": {"a.example/b": ["c"]},
        })),
        connects("a plugin").user(plugin(
            json!({"env": [{"name": "A", "value": "a"}, {"name": "B", "value": ""}]}),
        )),
        connects("a plugin of v1beta1").user(plugin(
            json!({"apiVersion": beta, "args": [beta], "interactiveMode": null}),
        )),
        connects("a plugin that is told the cluster")
            .user(plugin(json!({"provideClusterInfo": true})))
            .cluster("extensions", extensions),
        connects("a plugin's certificate and token").user(plugin(
            json!({"command": "cat", "args": [pki.path("issued")]}),
        )),
        connects("a token beside a plugin")
            .user(json!({"token": "a", "exec": exec(json!({"command": "false"}))})),
        refused("another certificate's key", "does not belong").user(files("client.crt", "v1.key")),
        refused("no key", "client-key").user(files("client.crt", "")),
        refused("a missing token file", "absent").user(json!({"tokenFile": "absent"})),
        refused("a token and a password", "both")
            .user(json!({"token": "hunter2", "username": "a", "password": "b"})),
        refused("groups of nobody", "need `as`").user(json!({"token": "a", "as-groups": ["x"]})),
        refused("a removed provider", "gcp").user(json!({"auth-provider": {"name": "gcp"}})),
        refused("a failing plugin", "log in first").user(plugin(
            json!({"command": "sh", "args": ["-c", "echo log in first >&2; exit 1", "hunter2"]}),
        )),
        refused("a missing plugin", "get it here").user(plugin(
            json!({"command": "absent", "installHint": "get it here"}),
        )),
        refused("a plugin's other version", "apiVersion").user(plugin(json!({"args": [beta]}))),
        refused("a plugin that needs a terminal", "terminal")
            .user(plugin(json!({"interactiveMode": "Always"}))),
    ];
    compare(&pki, cases).await;
}

#[tokio::test]
async fn kubeconfigs_are_read_and_proxies_chosen_as_by_kubectl() {
    const YAML: &str = "
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters:
- name: c
  cluster: &shared
    server: https://127.0.0.1:$PORT
    certificate-authority: ca.crt
users:
- {name: u, user: {token: hunter2}}
";
    let Some(pki) = Pki::new() else { return };
    pki.put(
        "emptied",
        "current-context: ''\nclusters: null\ncontexts: null\nusers: null\n",
    );
    pki.put("blank", "");
    pki.put("user", "users: [{name: u, user: {tokenFile: token}}]");
    pki.put("token", "from-file");
    let edited = |old: &str, new: &str| YAML.replace(old, new);
    // This address reaches the server too, but proxies apply to it, as they do not to loopback.
    let remote = |name| connects(name).cluster("server", "https://0.0.0.0:$PORT");
    let plain = |name| {
        remote(name)
            .cluster("server", "http://0.0.0.0:$PORT")
            .over(Protocol::Plain)
    };
    let cases = vec![
        connects("empty files first").variable("KUBECONFIG", "../absent:../blank:../emptied::$OWN"),
        connects("the first user wins").variable("KUBECONFIG", "../user:$OWN"),
        connects("a byte-order mark and CRLF").text(format!("\u{feff}{}", edited("\n", "\r\n"))),
        connects("a key twice").text(format!("current-context: other{YAML}")),
        connects("half-made entries").text(edited(
            "contexts: [",
            "contexts: [{name: a, context: {}}, {name: b}, ",
        )),
        connects("a YAML merge").text(
            edited("- name: c\n", "- name: base\n")
                .replace("users:", "- {name: c, cluster: {<<: *shared}}\nusers:"),
        ),
        refused("a name twice", "twice").text(format!("{YAML}- {{name: u, user: {{token: b}}}}")),
        refused("broken YAML", "YAML").text(edited("hunter2}}", "hunter2")),
        connects("a path prefix").cluster("server", "https://127.0.0.1:$PORT/prefix/"),
        connects("an empty proxy-url")
            .cluster("proxy-url", "")
            .cluster("tls-server-name", ""),
        plain("no token without TLS"),
        plain("no scheme").cluster("server", "0.0.0.0:$PORT"),
        plain("no token to the proxy of a loopback server")
            .cluster("server", "http://127.0.0.1:$PORT")
            .cluster("proxy-url", "http://$PROXY")
            .proxied(),
        connects("an HTTP proxy")
            .cluster("proxy-url", "http://a:p%40ss@$PROXY")
            .proxied(),
        connects("an HTTPS proxy")
            .cluster("proxy-url", "https://$PROXY")
            .proxied(),
        connects("SOCKS")
            .cluster("proxy-url", "socks5://$PROXY")
            .proxied(),
        connects("SOCKS with a login and a name")
            .cluster("server", "https://api.test:$PORT")
            .cluster("proxy-url", "socks5://a:p%40ss@$PROXY")
            .proxied(),
        refused("another kind of proxy", "proxy-url").cluster("proxy-url", "ftp://$PROXY"),
        connects("proxy-url beats NO_PROXY")
            .cluster("proxy-url", "http://$PROXY")
            .variable("NO_PROXY", "*")
            .proxied(),
        connects("loopback").variable("HTTPS_PROXY", "http://$PROXY"),
        remote("a proxy without a scheme")
            .variable("https_proxy", "$PROXY")
            .proxied(),
        remote("socks5h")
            .variable("HTTPS_PROXY", "socks5h://$PROXY")
            .proxied(),
        remote("the other scheme's proxy")
            .variable("HTTP_PROXY", "$PROXY")
            .variable("ALL_PROXY", "$PROXY"),
        remote("a network in NO_PROXY")
            .variable("HTTPS_PROXY", "$PROXY")
            .variable("no_proxy", ",a b, 0.0.0.0/8"),
        remote("another port in NO_PROXY")
            .variable("HTTPS_PROXY", "$PROXY")
            .variable("NO_PROXY", "0.0.0.0:1,")
            .proxied(),
        plain("HTTP_PROXY")
            .variable("HTTP_PROXY", "http://a:b@$PROXY")
            .proxied(),
    ];
    compare(&pki, cases).await;
}
