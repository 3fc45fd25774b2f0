//! A headless Chromium, driven over WebDriver.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use bytes::Bytes;
use davit_cluster::LocalCluster;
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};

use super::{PATIENCE, eventually, skip};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server \
    --window-size=1200,900";

/// The driver and the browser are killed when this is dropped.
pub struct Browser {
    driver: Child,
    url: String,
    _home: tempfile::TempDir,
}

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";

    pub async fn start() -> Option<Self> {
        let browser = ["chromium", "chromium-browser", "google-chrome"]
            .into_iter()
            .find_map(LocalCluster::find_program);
        let (Some(browser), Some(driver)) = (browser, LocalCluster::find_program("chromedriver"))
        else {
            skip(
                "chromium or chromedriver is not on PATH; on Debian, \
                 install chromium and chromium-driver",
            );
            return None;
        };
        let home = tempfile::tempdir().unwrap();
        let (log, profile) = (home.path().join("log"), home.path().join("profile"));
        let mut command = Command::new(driver);
        command
            .arg("--port=0")
            .env("HOME", home.path())
            .env("TMPDIR", home.path())
            .process_group(0);
        let driver = command
            .stdout(File::create(&log).unwrap())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut this = Self {
            driver,
            url: String::new(),
            _home: home,
        };
        let port: u16 = eventually("chromedriver to listen", async || {
            let log = fs::read_to_string(&log).unwrap();
            let port = log
                .split_once("successfully on port ")
                .and_then(|(_, rest)| rest.split_once('.'));
            port.and_then(|(port, _)| port.parse().ok()).ok_or(log)
        })
        .await;

        let mut args: Vec<String> = FLAGS.split(' ').map(Into::into).collect();
        args.push(format!("--user-data-dir={}", profile.display()));
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        // Chromium refuses to run as root in its sandbox.
        args.extend(geteuid().is_root().then(|| "--no-sandbox".into()));
        let wanted = json!({
            "goog:chromeOptions": {"binary": browser, "args": args},
            "goog:loggingPrefs": {"browser": "ALL"},
        });
        this.url = format!("http://127.0.0.1:{port}/session");
        let session = this
            .post("", json!({"capabilities": {"alwaysMatch": wanted}}))
            .await;
        this.url = format!("{}/{}", this.url, session["sessionId"].as_str().unwrap());
        Some(this)
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    /// The value of a JavaScript expression, in which `$` is `document.querySelector`.
    pub async fn eval(&self, expression: &str) -> Value {
        let script = format!(
            "const $ = (selector) => document.querySelector(selector); return {expression};"
        );
        self.post("/execute/sync", json!({"script": script, "args": []}))
            .await
    }

    /// Waits until the first element of `selector` shows `text`.
    pub async fn wait_for_text(&self, selector: &str, text: &str) {
        eventually(&format!("{selector} to show {text:?}"), async || {
            let shown = self.eval(&format!("$({selector:?})?.innerText")).await;
            if shown.as_str().is_some_and(|shown| shown.contains(text)) {
                Ok(())
            } else {
                Err(shown)
            }
        })
        .await;
    }

    pub async fn press(&self, keys: &[&str]) {
        let stroke = |key| ["keyDown", "keyUp"].map(|what| json!({"type": what, "value": key}));
        let strokes: Vec<_> = keys.iter().flat_map(stroke).collect();
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]}),
        )
        .await;
    }

    /// Calls `Emulation.METHOD` of the DevTools protocol.
    pub async fn emulate(&self, method: &str, parameters: Value) {
        self.devtools(&format!("Emulation.{method}"), parameters)
            .await;
    }

    /// Calls a method of the DevTools protocol.
    pub async fn devtools(&self, method: &str, parameters: Value) -> Value {
        let call = json!({"cmd": method, "params": parameters});
        self.post("/goog/cdp/execute", call).await
    }

    /// Drags the mouse across the text of the first element of `selector`.
    pub async fn drag_across(&self, selector: &str) {
        let area = format!("$({selector:?}).getBoundingClientRect().toJSON()");
        let area = self.eval(&area).await;
        let edge = |name: &str| area[name].as_f64().unwrap() as i64;
        let move_to = |x: i64| json!({"type": "pointerMove", "x": x, "y": edge("top") + 8});
        let steps = json!([
            move_to(edge("left") + 2),
            {"type": "pointerDown", "button": 0},
            move_to(edge("right") - 1),
            {"type": "pointerUp", "button": 0},
        ]);
        let mouse = json!({"type": "pointer", "id": "mouse", "actions": steps});
        self.post("/actions", json!({"actions": [mouse]})).await;
    }

    /// What the console has shown since the last call: errors of scripts, loads and the content
    /// security policy.
    pub async fn console(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"})).await
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        let request = http::Request::post(format!("{}{path}", self.url))
            .header("content-type", "application/json");
        let request = request
            .body(Full::new(Bytes::from(body.to_string())))
            .unwrap();
        let exchange = async {
            let response = Client::builder(TokioExecutor::new())
                .build_http()
                .request(request)
                .await
                .unwrap();
            (
                response.status(),
                response.into_body().collect().await.unwrap().to_bytes(),
            )
        };
        let (status, answer) = tokio::time::timeout(PATIENCE, exchange)
            .await
            .expect("an answer from chromedriver");
        let mut answer: Value = serde_json::from_slice(&answer).unwrap();
        assert!(
            status.is_success(),
            "{path} {body}: {}",
            answer["value"]["message"]
        );
        answer["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
