//! Uses the documented Rust API that 0.2.0 added, so that a breaking change fails to compile.
//!
//! Nothing here runs. Fix the library when this program stops compiling; do not edit the program.
//!
//! A function is pinned by assigning it to a function pointer. A generic, `const` or `async`
//! function is pinned by a wrapper with the signature that 0.2.0 had.

#![allow(dead_code, reason = "compiling is the test")]
#![allow(
    clippy::extra_unused_lifetimes,
    clippy::needless_lifetimes,
    clippy::result_large_err,
    clippy::type_complexity,
    reason = "the signatures are spelled out on purpose"
)]

mod guest;
mod guest_webhook;
mod host;
mod host_protobuf;
mod host_webhook;

/// Compiles only if the type implements each of the traits.
macro_rules! implements {
    ($type:ty: $($bound:path),+) => {{
        fn check<Checked: $($bound +)+>() {}
        check::<$type>();
    }};
}
use implements;

/// Compiles only if the future has this output and can move between threads.
fn send_future<Output>(_: impl Future<Output = Output> + Send) {}

/// Compiles only if both arguments have the same type.
fn same_type<T: ?Sized>(_: std::marker::PhantomData<T>, _: std::marker::PhantomData<T>) {}

/// Compiles only if each pair of paths names one type.
macro_rules! same_types {
    ($($left:ty = $right:ty;)+) => {
        $(crate::same_type(std::marker::PhantomData::<$left>, std::marker::PhantomData::<$right>);)+
    };
}
use same_types;

fn main() {}
