//! The page, in a real browser. Starting a browser is slow, so one test covers everything.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Browser, Host, Scenario, another_build, eventually, http_get, revision};

const MARKUP: &str = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>&amp;";

#[tokio::test]
async fn the_page_shows_what_is_stuck_as_text_and_keeps_up_without_disturbing_its_reader() {
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let Some(browser) = Browser::start().await else {
        return;
    };
    let host = scenario.misbehave(["--identity", MARKUP]).await;
    browser
        .open(&format!("http://{}/", host.address("metrics").await))
        .await;
    browser
        .wait_for_text("#verdict", "Nothing is failing · 1 component running")
        .await;

    markup_stays_text(&scenario, &browser).await;
    the_keyboard_opens_a_failure_and_a_refresh_leaves_it_so(&scenario, &browser).await;
    selecting_a_key_leaves_its_row_open(&browser).await;
    a_swap_is_marked_on_each_plot(&scenario, &host, &browser).await;
    both_colour_schemes_can_be_read(&browser).await;
    it_fits_a_narrow_window(&browser).await;
    let asked = "[...new Set(performance.getEntriesByType('resource').map((entry) => \
        entry.name.replace(location, '').split('?')[0]))]";
    assert_eq!(browser.eval(asked).await, json!(["status"]));
    assert_eq!(browser.console().await, json!([]));

    the_top_line_stays_true_when_selected_and_paused(&scenario, &browser).await;
    host.signal(Signal::STOP);
    browser
        .wait_for_text("#verdict", "The host does not answer")
        .await;
    browser.wait_for_text("main", "misbehave/main").await;
    browser.wait_for_text("#host .plain", "was leader").await;
    host.signal(Signal::CONT);
    browser.wait_for_text("#verdict", "2 keys failing").await;
    browser.eval("$('#pause').click()").await;
    browser.wait_for_text("article", "told to be unready").await;

    let hide = "(Object.defineProperty(document, 'hidden', {value: true}), \
        document.dispatchEvent(new Event('visibilitychange')), document.title)";
    assert_eq!(browser.eval(hide).await, "Not updating – Davit");
}

async fn selecting_a_key_leaves_its_row_open(browser: &Browser) {
    browser.drag_across(".trouble[open] b").await;
    let state = "[getSelection().toString().includes('/od'), $('.trouble').open]";
    assert_eq!(browser.eval(state).await, json!([true, true]));
}

async fn the_top_line_stays_true_when_selected_and_paused(scenario: &Scenario, browser: &Browser) {
    let freeze = "($('#pause').click(), getSelection().selectAllChildren(document.body))";
    browser.eval(freeze).await;
    scenario.tell("mood", json!({"do": "unready"})).await;
    browser.wait_for_text("#verdict", "1 check failing").await;
    browser.wait_for_text("#notice", "Paused").await;
    let state = "[document.title.includes('check'), $('main').innerText.includes('unready')]";
    assert_eq!(browser.eval(state).await, json!([true, false]));
}

async fn markup_stays_text(scenario: &Scenario, browser: &Browser) {
    scenario.tell("odd", json!({"do": MARKUP})).await;
    browser.wait_for_text("#verdict", "1 key failing").await;
    for text in [MARKUP, "/odd", "1 attempt · no retry"] {
        browser.wait_for_text(".trouble", text).await;
    }
    browser.wait_for_text("#host", MARKUP).await;
    assert_eq!(
        browser
            .eval("[document.images.length, document.scripts.length]")
            .await,
        json!([0, 1])
    );
}

async fn the_keyboard_opens_a_failure_and_a_refresh_leaves_it_so(
    scenario: &Scenario,
    browser: &Browser,
) {
    browser.press(&[Browser::TAB, Browser::ENTER]).await;
    browser.wait_for_text(":focus", "Resume").await;
    browser.press(&[Browser::ENTER]).await;
    // Past the JSON link, the filter, the component's link and the fold of its keys.
    browser.press(&[Browser::TAB; 5]).await;
    browser.press(&[Browser::ENTER]).await;
    browser.wait_for_text(".trouble[open] pre", MARKUP).await;
    browser
        .eval("getSelection().selectAllChildren($('.trouble pre'))")
        .await;
    let reader = "[$('.trouble[open] :focus b')?.innerText, getSelection().toString()]";
    let before = browser.eval(reader).await;
    assert!(
        before[0] == format!("{}/odd", scenario.namespace)
            && before[1].as_str().unwrap().contains(MARKUP),
        "{before}"
    );

    // Its error changes too, but is selected.
    scenario.tell("odd", json!({"do": "something else"})).await;
    scenario.tell("failing", json!({"do": "fail"})).await;
    browser.wait_for_text("#verdict", "2 keys failing").await;
    browser.wait_for_text(".trouble", "2 attempts").await;
    browser.wait_for_text("pre.outdated", MARKUP).await;
    assert_eq!(browser.eval(reader).await, before);
    browser.eval("getSelection().removeAllRanges()").await;
    browser
        .wait_for_text(".trouble[open] pre", "something else")
        .await;
}

async fn a_swap_is_marked_on_each_plot(scenario: &Scenario, host: &Host, browser: &Browser) {
    let marks = "[...document.querySelectorAll('svg')].map((plot) => \
        plot.querySelectorAll('.mark.swapped').length)";
    assert_eq!(browser.eval(marks).await, json!([0, 0, 0]));
    let next = another_build("misbehave", "one");
    scenario.put("misbehave.wasm", &next);
    host.wait_for_revision("misbehave", &revision(&next)).await;
    eventually("the marks", async || {
        browser.eval(marks).await == json!([1, 1, 1])
    })
    .await;
    browser.wait_for_text(".head", &revision(&next)[..19]).await;
    let drawn = "[$('.errors .area').getBBox().height > 50, $('.mark').getBBox().x > 0, \
        $('svg').ariaLabel.includes('swapped')]";
    assert_eq!(browser.eval(drawn).await, json!([true, true, true]));
}

async fn both_colour_schemes_can_be_read(browser: &Browser) {
    let lightness = "['backgroundColor', 'color'].map((it) => \
        +getComputedStyle(document.body)[it].match(/\\d+/g)[1])";
    for (scheme, sign) in [("light", 1), ("dark", -1)] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.emulate("setEmulatedMedia", features).await;
        let [page, text]: [i32; 2] = serde_json::from_value(browser.eval(lightness).await).unwrap();
        assert!(sign * (page - text) > 150, "{scheme}: {text} on {page}");
    }
}

pub(super) async fn it_fits_a_narrow_window(browser: &Browser) {
    let phone = json!({"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false});
    browser.emulate("setDeviceMetricsOverride", phone).await;
    let unfold = "$('article').querySelectorAll('details').forEach((fold) => { fold.open = true })";
    browser.eval(unfold).await;
    eventually("the folds to fill", async || {
        browser
            .eval("$('details[open][data-open=false]')")
            .await
            .is_null()
    })
    .await;
    // An element that scrolls sideways would hide text without widening the page.
    let widths = "[innerWidth, Math.max(document.documentElement.scrollWidth, \
        ...[...document.querySelectorAll('td, pre')].map((text) => \
        Math.ceil(text.getBoundingClientRect().right)))]";
    let widths = browser.eval(widths).await;
    assert!(
        widths[0] == 360 && widths[1].as_u64() <= Some(360),
        "{widths}"
    );
}

#[tokio::test]
async fn the_page_may_load_nothing_from_elsewhere_and_is_not_on_the_probe_listener() {
    let host = Host::spawn([""; 0]);
    let page = http_get(host.address("metrics").await, "/").await.unwrap();
    assert_eq!(page.headers["content-type"], "text/html; charset=utf-8");
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert!(
        policy.starts_with("default-src 'none'; ") && !policy.contains("unsafe"),
        "{policy}"
    );
    assert_eq!(host.probe("/").await.status, 404);
}
