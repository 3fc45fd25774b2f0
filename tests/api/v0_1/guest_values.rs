//! Errors, keys, reports and HTTP in `davit_guest`.

use std::borrow::Cow;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::time::Duration;

use davit_guest::http::{Request, Response, segment};
use davit_guest::{
    Action, Check, Context, Error, EventType, Health, Key, Kind, Metric, Result, Series, Typed,
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::{ApiResource, ObjectMeta, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::implements;

fn action_type() {
    implements!(Action: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    let _: Action = Action::Done;
    let _: fn(Duration) -> Action = Action::RequeueAfter;
    let _: Action = Action::Requeue;
}

fn error_type() {
    implements!(Error: Send, Sync, Display, Debug);
    let _: fn(Error) -> Error = Error::terminal;
    let _: fn(Error) -> Error = Error::requeue;
    let _: fn(&Error) -> bool = Error::is_terminal;
    let _: fn(&Error) -> bool = Error::is_requeue;
    let _: fn(&Error) -> Option<u16> = Error::code;
    let _: fn(&Error) -> Option<&str> = Error::reason;
    let _: fn(&Error) -> Option<Status> = Error::status;
    let _: fn(&Error) -> bool = Error::is_not_found;
    let _: fn(&Error) -> bool = Error::is_conflict;
    let _: fn(&Error) -> bool = Error::is_already_exists;
    let _: fn(&Error) -> bool = Error::is_invalid;
    let _: fn(&Error) -> bool = Error::is_not_granted;
    let _: fn(&Error) -> bool = Error::is_watchdog_refusal;
    fn new(message: impl Into<String>) -> Error {
        Error::new(message)
    }
    fn refusal(code: u16, reason: &str, message: impl Into<String>) -> Error {
        Error::refusal(code, reason, message)
    }
    fn context(this: Error, doing: impl Display) -> Error {
        Error::context(this, doing)
    }
}

fn key_type() {
    implements!(Key: Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, Send);
    implements!(Key: Sync, Display);
    const _: Key = Key::SINGLETON;
    let _: fn(&Key) -> ObjectMeta = Key::metadata;
    fn public_fields(value: Key) {
        let _: String = value.namespace;
        let _: String = value.name;
    }
    fn literal(namespace: String, name: String) -> Key {
        Key { namespace, name }
    }
    fn new(namespace: impl Into<String>, name: impl Into<String>) -> Key {
        Key::new(namespace, name)
    }
    fn cluster(name: impl Into<String>) -> Key {
        Key::cluster(name)
    }
}

fn kind_type() {
    implements!(Kind: Clone, Debug, Eq, PartialEq, Serialize, Send, Sync, Display);
    let _: fn(&str, &str, &str) -> Kind = Kind::namespaced;
    let _: fn(&str, &str, &str) -> Kind = Kind::cluster_scoped;
    let _: fn(&Kind) -> ApiResource = Kind::api_resource;
    fn of<T: Typed>() -> Kind {
        Kind::of::<T>()
    }
}

fn event_type_type() {
    implements!(EventType: Clone, Copy, Debug, Eq, PartialEq, Send, Sync);
    let _: EventType = EventType::Normal;
    let _: EventType = EventType::Warning;
    fn variants(value: EventType) {
        match value {
            EventType::Normal => {}
            EventType::Warning => {}
        }
    }
}

fn check_type() {
    implements!(Check: Clone, Copy, Debug, Serialize, Send, Sync);
    const fn readiness(name: &'static str) -> Check {
        Check::readiness(name)
    }
    const fn liveness(name: &'static str) -> Check {
        Check::liveness(name)
    }
    const fn await_report(this: Check) -> Check {
        Check::await_report(this)
    }
}

fn metric_type() {
    implements!(Metric: Clone, Copy, Debug, Serialize, Send, Sync);
    const fn counter(name: &'static str, help: &'static str) -> Metric {
        Metric::counter(name, help)
    }
    const fn gauge(name: &'static str, help: &'static str) -> Metric {
        Metric::gauge(name, help)
    }
    const fn histogram(name: &'static str, help: &'static str, buckets: &'static [f64]) -> Metric {
        Metric::histogram(name, help, buckets)
    }
    const fn labels(this: Metric, labels: &'static [&'static str]) -> Metric {
        Metric::labels(this, labels)
    }
}

fn context_type<'a>() {
    let _: for<'s> fn(&'s Context<'a>, Check) -> Health<'s> = Context::health;
    let _: for<'s> fn(&'s Context<'a>, Metric, &[&str]) -> Series<'s> = Context::metric;
    fn normal<'a>(this: &Context<'a>, object: &impl Typed, reason: &str, message: impl Display) {
        Context::normal(this, object, reason, message)
    }
    fn warning<'a>(this: &Context<'a>, object: &impl Typed, reason: &str, message: impl Display) {
        Context::warning(this, object, reason, message)
    }
    fn event<'a>(
        this: &Context<'a>,
        subject: Option<ObjectReference>,
        type_: EventType,
        reason: &str,
        message: impl Display,
    ) {
        Context::event(this, subject, type_, reason, message)
    }
}

fn health_type<'a>() {
    let _: fn(Health<'a>, Duration) -> Health<'a> = Health::lifetime;
    let _: fn(Health<'a>) -> Result<()> = Health::pass;
    fn fail<'a>(this: Health<'a>, why: impl Display) -> Result<()> {
        Health::fail(this, why)
    }
}

fn series_type<'a>() {
    let _: fn(&Series<'a>, f64) -> Result<()> = Series::add;
    let _: fn(&Series<'a>, f64) -> Result<()> = Series::set;
    let _: fn(&Series<'a>, f64) -> Result<()> = Series::observe;
    let _: fn(&Series<'a>) -> Result<()> = Series::remove;
}

fn segment_function() {
    fn call(text: &str) -> impl Display {
        segment(text)
    }
}

fn request_type() {
    implements!(Request: Clone, Send, Sync);
    let _: fn(Request, &str) -> Request = Request::bearer;
    let _: fn(Request, Duration) -> Request = Request::timeout;
    let _: fn(Request, usize) -> Request = Request::max_response_bytes;
    let _: fn(&Request, &Context) -> Result<Response> = Request::send;
    fn public_fields(value: Request) {
        let _: String = value.method;
        let _: String = value.url;
        let _: Vec<(String, String)> = value.headers;
        let _: Vec<u8> = value.body;
        let _: Duration = value.timeout;
        let _: usize = value.max_response_bytes;
    }
    fn new(method: &str, url: impl Into<String>) -> Request {
        Request::new(method, url)
    }
    fn get(url: impl Into<String>) -> Request {
        Request::get(url)
    }
    fn post(url: impl Into<String>) -> Request {
        Request::post(url)
    }
    fn put(url: impl Into<String>) -> Request {
        Request::put(url)
    }
    fn delete(url: impl Into<String>) -> Request {
        Request::delete(url)
    }
    fn header(this: Request, name: &str, value: impl Into<String>) -> Request {
        Request::header(this, name, value)
    }
    fn body(this: Request, body: impl Into<Vec<u8>>) -> Request {
        Request::body(this, body)
    }
    fn json(this: Request, body: &impl Serialize) -> Result<Request> {
        Request::json(this, body)
    }
}

fn response_type() {
    implements!(Response: Clone, Debug, Send, Sync);
    let _: for<'s> fn(&'s Response, &str) -> Option<&'s str> = Response::header;
    let _: fn(&Response) -> Cow<'_, str> = Response::text;
    let _: fn(Response) -> Result<Response> = Response::error_for_status;
    fn public_fields(value: Response) {
        let _: u16 = value.status;
        let _: Vec<(String, String)> = value.headers;
        let _: Vec<u8> = value.body;
    }
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Response {
        Response::new(status, body)
    }
    fn json<T: DeserializeOwned>(this: &Response) -> Result<T> {
        Response::json::<T>(this)
    }
}
