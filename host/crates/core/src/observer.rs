//! Notices when files change.
