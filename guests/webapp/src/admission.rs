//! Defaults and validation for WebApps, in any version.

use davit_guest::{Verdict, prelude::*};

use crate::resource::WebApp;

/// Tells the application its port, in the variable that most frameworks read. Only a new WebApp
/// gets it, since a change of `env` restarts the pods.
pub(crate) fn default(_: &Context, app: &mut WebApp) -> Result<()> {
    if app.metadata.creation_timestamp.is_none() {
        let port = app.spec.port.to_string();
        app.spec.env.entry("PORT".into()).or_insert(port);
    }
    Ok(())
}

/// Refuses what the controller could not turn into a working Deployment and Service. An update is
/// judged only on what it changes, so that an older WebApp can still be edited and deleted.
pub(crate) fn validate(_: &Context, change: &Change<WebApp>) -> Result<Verdict> {
    let (app, mut verdict) = (change.object(), Verdict::allow());
    let old = match change {
        Change::Updated(old, _) => Some(&old.spec),
        _ => None,
    };
    if old.is_none() && !is_service_name(&app.name_any()) {
        verdict.invalid("metadata.name", "it also names a Service, so it starts with a letter, has no dots, and has at most 63 characters");
    }

    let image = &app.spec.image;
    if old.is_none_or(|old| old.image != *image) {
        let last_part = image.rsplit('/').next().unwrap_or_default();
        if image.contains(char::is_whitespace) {
            verdict.invalid("spec.image", format_args!("{image:?} has white space"));
        } else if !last_part.contains(':') || last_part.ends_with(":latest") {
            verdict.warn(format_args!(
                "the image {image:?} has no fixed tag, so its pods may run different code"
            ));
        }
    }
    for name in app
        .spec
        .env
        .keys()
        .filter(|name| old.is_none_or(|old| !old.env.contains_key(*name)))
    {
        if name.is_empty() || name.contains(|c: char| c == '=' || !(' '..='~').contains(&c)) {
            verdict.invalid("spec.env", format_args!("{name:?} cannot name a variable"));
        }
    }
    Ok(verdict)
}

/// The API server has checked that this is a DNS name.
fn is_service_name(name: &str) -> bool {
    name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_lowercase()) && !name.contains('.')
}
