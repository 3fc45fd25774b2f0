//! The status page: one document, which may run only its own script and call only its own host.

use axum::{
    http::header,
    response::Html,
    routing::{MethodRouter, get},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

const HTML: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(
    include_str!("dom.js"),
    include_str!("format.js"),
    include_str!("view.js"),
    include_str!("plot.js"),
    include_str!("troubles.js"),
    include_str!("changes.js"),
    include_str!("cards.js"),
    include_str!("page.js")
);

/// The page is assembled for each request, so that the host keeps no copy in memory.
pub(crate) fn page() -> MethodRouter {
    get(async || {
        let [style, script] =
            [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
             connect-src 'self'; \
             img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
             require-trusted-types-for 'script'"
        );
        let document = HTML
            .replace("<!-- style -->", &format!("<style>{STYLE}</style>"))
            .replace(
                "<!-- script -->",
                &format!("<script type=\"module\">{SCRIPT}</script>"),
            );
        ([(header::CONTENT_SECURITY_POLICY, policy)], Html(document))
    })
}
