//! The API server's rules for names, and this machine's own.

pub(crate) const MAX_NAME_BYTES: usize = 253;

pub(crate) fn is_dns_label(text: &str) -> bool {
    davit_core::text::check_namespace(text).is_ok()
}

pub(crate) fn is_dns_subdomain(text: &str) -> bool {
    davit_core::check_dns_name("", text).is_ok()
}

pub(crate) fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}
