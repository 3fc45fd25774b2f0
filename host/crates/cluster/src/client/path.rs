//! Where the API server keeps things.

use davit_core::ResourceType;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b':');

/// The percent-encoded path `/api/v1/namespaces/NAMESPACE/PLURAL/NAME/SUBRESOURCE`. Empty parts are
/// left out, as is the namespace of a kind that has none.
pub fn resource_path(
    resource: &ResourceType,
    namespace: &str,
    name: &str,
    subresource: &str,
) -> String {
    let scope = if resource.namespaced && !namespace.is_empty() {
        ["namespaces", namespace]
    } else {
        ["", ""]
    };
    join(
        group_path(resource),
        scope
            .into_iter()
            .chain([&resource.plural, name, subresource]),
    )
}

pub(super) fn group_path(resource: &ResourceType) -> String {
    let root = if resource.group.is_empty() {
        "/api"
    } else {
        "/apis"
    };
    join(root.into(), [&*resource.group, &*resource.version])
}

fn join<'a>(mut path: String, segments: impl IntoIterator<Item = &'a str>) -> String {
    for segment in segments.into_iter().filter(|segment| !segment.is_empty()) {
        path.push('/');
        path.extend(utf8_percent_encode(
            segment,
            if matches!(segment, "." | "..") {
                NON_ALPHANUMERIC
            } else {
                ESCAPED
            },
        ));
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_parts_are_left_out() {
        let pods = ResourceType::namespaced("v1", "Pod", "pods");
        assert_eq!(resource_path(&pods, "", "", ""), "/api/v1/pods");
        assert_eq!(
            resource_path(&pods, "a", "b", "status"),
            "/api/v1/namespaces/a/pods/b/status"
        );
        let things = ResourceType::cluster_scoped("a.example/v2", "Thing", "things");
        assert_eq!(
            resource_path(&things, "a", "system:b", ""),
            "/apis/a.example/v2/things/system:b"
        );
    }

    #[test]
    fn each_part_stays_one_segment() {
        let pods = ResourceType::namespaced("v1", "Pod", "pods");
        assert_eq!(
            resource_path(&pods, "..", "a/b?c#%", "é"),
            "/api/v1/namespaces/%2E%2E/pods/a%2Fb%3Fc%23%25/%C3%A9"
        );
    }
}
