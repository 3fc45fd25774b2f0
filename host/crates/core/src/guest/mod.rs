//! What a guest declares, what it is granted, its limits, and the imports through which it acts.

pub mod declaration;
pub mod grants;
pub mod health_checks;
pub mod imports;
pub mod limits;
pub mod metrics;
