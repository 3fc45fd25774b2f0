//! The page on a bad day: many components, each with many failing keys.

use serde_json::{Value, json};

use super::{command::succeeds, page::it_fits_a_narrow_window};
use crate::support::{Browser, Scenario, eventually};

const REFRESHES: &str = "performance.getEntriesByType('resource').length";

/// The error quotes `what`, and is terminal, so the key costs one sync.
async fn fail(scenario: &Scenario, number: usize, what: &str) {
    let name = format!("key-{number:02}");
    scenario.tell(&name, json!({"do": what})).await;
}

async fn wait_for(browser: &Browser, expression: &str, expected: Value) {
    eventually(expression, async || {
        let value = browser.eval(expression).await;
        if value == expected {
            Ok(())
        } else {
            Err(value)
        }
    })
    .await;
}

async fn wait_for_rows(browser: &Browser, rows: usize) {
    let count = "document.querySelectorAll('.keys .trouble').length";
    wait_for(browser, count, rows.into()).await;
}

#[tokio::test]
async fn among_hundreds_of_failing_keys_the_page_stays_quick_and_any_error_can_be_read() {
    bad_day(5).await;
}

#[tokio::test]
#[ignore = "starts 50 components, which takes minutes on a busy machine"]
async fn among_thousands_of_failing_keys_the_page_stays_quick_and_any_error_can_be_read() {
    bad_day(50).await;
}

/// Each of the components fails on 40 keys, and later on 56.
async fn bad_day(component_count: usize) {
    let failing = |keys_each: usize| format!("{} keys failing", component_count * keys_each);
    let Some(scenario) = Scenario::for_misbehave().await else {
        return;
    };
    let Some(browser) = Browser::start().await else {
        return;
    };
    for number in 0..40 {
        fail(&scenario, number, "nonsense").await;
    }
    // One comes first, so that the others find the compiled code in the cache.
    let host = scenario.misbehave([""; 0]).await;
    let components = (0..component_count).map(|number| {
        let mut component = scenario.component("misbehave");
        component["name"] = format!("part-{number:02}").into();
        component["workers"] = 1.into();
        component
    });
    scenario.configure(&Vec::from_iter(components));
    eventually("all keys to fail", async || {
        let summary = host.status().await["verdict"]["summary"].take();
        if summary == failing(40) {
            Ok(())
        } else {
            Err(summary)
        }
    })
    .await;
    let address = host.address("metrics").await.to_string();
    browser.open(&format!("http://{address}/")).await;
    browser.wait_for_text("#verdict", &failing(40)).await;
    wait_for_rows(&browser, 0).await;

    a_refresh_is_quick_with_every_fold_open(&browser, component_count).await;
    it_fits_a_narrow_window(&browser).await;

    for number in 40..54 {
        fail(&scenario, number, "nonsense").await;
    }
    fail(&scenario, 54, &"y".repeat(5000)).await;
    fail(&scenario, 55, &format!("needle {} end", "x".repeat(3000))).await;
    browser.wait_for_text("#verdict", &failing(56)).await;
    the_keyboard_reaches_a_component_and_its_last_key(&browser).await;
    the_filter_finds_an_error_and_a_link_shows_all_of_it(&browser).await;
    assert_eq!(browser.console().await, json!([]));

    let key = format!("{}/key-55", scenario.namespace);
    let text = succeeds([&address, "--filter=part-03"]).await;
    assert!(text.contains("and 6 more of part-03/main; see them with --skip 50"));
    let text = succeeds([&address, "--filter=part-03", "--skip=50"]).await;
    assert_eq!(text.matches("/key-").count(), 6);
    let text = succeeds([&address, "--filter", &key]).await;
    assert!(text.contains("x end"));
    let text = succeeds([&address, "--filter", &key.replace("key-55", "key-54")]).await;
    assert!(text.contains("y… (the host dropped the rest"));
}

async fn a_refresh_is_quick_with_every_fold_open(browser: &Browser, component_count: usize) {
    let open = "document.querySelectorAll('.keys').forEach((fold) => { fold.open = true })";
    browser.eval(open).await;
    wait_for_rows(browser, component_count * 10).await;

    // The page's own CPU time, which other tests do not lengthen.
    let clock = json!({"timeDomain": "threadTicks"});
    browser.devtools("Performance.enable", clock).await;
    let busy_seconds = async || {
        let answer = browser.devtools("Performance.getMetrics", json!({})).await;
        let mut metrics = answer["metrics"].as_array().unwrap().iter();
        let tasks = metrics.find(|metric| metric["name"] == "TaskDuration");
        tasks.unwrap()["value"].as_f64().unwrap()
    };
    let refreshes = async || browser.eval(REFRESHES).await.as_u64().unwrap();
    let (before, first) = (busy_seconds().await, refreshes().await);
    let wait = "new Promise((done) => { let left = 2; new PerformanceObserver(() => \
        --left || requestAnimationFrame(() => setTimeout(done))).observe({type: 'resource'}) })";
    browser.eval(wait).await;
    let each = (busy_seconds().await - before) / (refreshes().await - first) as f64;
    println!("a refresh took {each:.3} s of CPU");
    assert!(each < 0.4, "{each} s");
}

async fn the_keyboard_reaches_a_component_and_its_last_key(browser: &Browser) {
    browser
        .press(&["/", Browser::TAB, Browser::TAB, Browser::ENTER])
        .await;
    wait_for(browser, "location.hash", "#component=part-01".into()).await;
    wait_for_rows(browser, 50).await;
    browser.eval("$('.keys > .more a').focus()").await;
    browser.press(&[Browser::ENTER]).await;
    browser
        .wait_for_text(".keys > .more", "51 to 56 of 56")
        .await;
    wait_for_rows(browser, 6).await;
    browser.eval("$('nav a').click()").await;
    wait_for_rows(browser, 0).await;
}

async fn the_filter_finds_an_error_and_a_link_shows_all_of_it(browser: &Browser) {
    let typed: Vec<_> = "/part-04 NEEDLE".chars().map(String::from).collect();
    let typed: Vec<_> = typed.iter().map(String::as_str).collect();
    browser.press(&typed).await;
    browser.wait_for_text(".keys", "1 of 56 keys failing").await;
    let cards = "[...document.querySelectorAll('h3 a')].map((link) => link.textContent)";
    wait_for(browser, cards, json!(["part-04"])).await;
    wait_for_rows(browser, 1).await;

    browser.eval("$('.trouble summary').click()").await;
    browser.wait_for_text(".trouble .more", "cut short").await;
    browser.eval("$('.trouble .more a').click()").await;
    browser.wait_for_text(".trouble pre", "x end").await;
    it_fits_a_narrow_window(browser).await;
}
