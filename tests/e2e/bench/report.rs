//! The samples, as a table, as JSON and as a plot. In every row less is better.

use std::{fmt::Write, fs, path::Path};

use serde_json::{Value, json};

#[derive(Default)]
pub struct Report(Vec<Work>);

pub struct Row(usize);

/// Holds for each of Davit's medians in a row.
pub enum Aim {
    AtMost(f64),
    /// For every sample too.
    AlwaysAtMost(f64),
    /// At most this part of a rival's.
    Ratio(String, f64),
}

struct Work {
    name: String,
    unit: &'static str,
    /// Its name without the size, and the size.
    scale: Option<(String, usize)>,
    series: Vec<Series>,
    aims: Vec<Aim>,
}

struct Series {
    who: String,
    samples: Vec<f64>,
}

pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

/// Three significant digits, or all before the point.
fn figure(value: f64) -> String {
    let decimals = if value == 0.0 {
        0.0
    } else {
        (2.0 - value.log10().floor()).clamp(0.0, 3.0)
    };
    format!("{value:.*}", decimals as usize)
}

impl Series {
    fn median(&self) -> f64 {
        percentile(&self.samples, 50)
    }

    fn is_davit(&self) -> bool {
        self.who.starts_with("Davit")
    }

    fn describe(&self) -> String {
        let [least, median, most] = [0, 50, 100].map(|it| figure(percentile(&self.samples, it)));
        if least == most {
            median
        } else {
            format!("{median} ({least}–{most})")
        }
    }
}

impl Work {
    fn median_of(&self, who: &str) -> Option<f64> {
        self.series
            .iter()
            .find(|it| it.who == who)
            .map(Series::median)
    }

    /// Davit's median as a part of a rival's.
    fn ratio_to(&self, rival: &Series) -> Option<f64> {
        Some(self.median_of("Davit")? / rival.median())
            .filter(|ratio| !rival.is_davit() && ratio.is_finite())
    }

    fn judge(&self, aim: &Aim) -> (String, bool) {
        let davits = || self.series.iter().filter(|it| it.is_davit());
        let (text, bound) = match aim {
            Aim::AlwaysAtMost(most) => {
                let (within, over): (Vec<f64>, _) = davits()
                    .flat_map(|it| &it.samples)
                    .partition(|it| *it <= most);
                let count = within.len() + over.len();
                return (
                    format!("each ≤ {most} ({} of {count} are)", within.len()),
                    over.is_empty(),
                );
            }
            Aim::AtMost(most) => (format!("≤ {most}"), *most),
            Aim::Ratio(rival, most) => (
                format!("≤ {most} of {rival}"),
                most * self.median_of(rival).unwrap(),
            ),
        };
        (text, davits().all(|it| it.median() <= bound))
    }
}

impl Report {
    pub fn row(&mut self, name: &str, unit: &'static str) -> Row {
        eprintln!("measuring: {name}");
        self.0.push(Work {
            name: name.into(),
            unit,
            scale: None,
            series: vec![],
            aims: vec![],
        });
        Row(self.0.len() - 1)
    }

    /// `#` in `name` stands for `size`. The row is compared with that of a tenth the size.
    pub fn row_of(&mut self, name: &str, size: usize, unit: &'static str) -> Row {
        let row = self.row(&name.replace('#', &size.to_string()), unit);
        self.0[row.0].scale = Some((name.into(), size));
        row
    }

    pub fn add(&mut self, row: &Row, who: &str, sample: f64) {
        let series = &mut self.0[row.0].series;
        match series.iter_mut().find(|it| it.who == who) {
            Some(series) => series.samples.push(sample),
            None => series.push(Series {
                who: who.into(),
                samples: vec![sample],
            }),
        }
    }

    pub fn aim(&mut self, row: &Row, aim: Aim) {
        self.0[row.0].aims.push(aim);
    }

    pub fn publish(mut self, folder: &Path) {
        self.0.retain(|work| !work.series.is_empty());
        fs::create_dir_all(folder).unwrap();
        let json = serde_json::to_string_pretty(&self.json()).unwrap();
        for (name, text) in [
            ("table.md", self.table()),
            ("results.json", json),
            ("plot.svg", self.plot()),
        ] {
            fs::write(folder.join(name), text).unwrap();
        }
        println!(
            "\n{}\ntable.md, results.json and plot.svg are in {}",
            self.table(),
            folder.display()
        );
    }

    /// Each aim of a row, and whether it is met.
    fn verdicts(&self, work: &Work) -> Vec<(String, bool)> {
        let growth = work.scale.as_ref().and_then(|(name, size)| {
            let tenth = self
                .0
                .iter()
                .find(|it| it.scale == Some((name.clone(), size / 10)))?;
            let growth = work.median_of("Davit")? / tenth.median_of("Davit")?;
            Some((
                format!("≤ 10 times a tenth's (is {})", figure(growth)),
                growth <= 10.0,
            ))
        });
        work.aims
            .iter()
            .map(|aim| work.judge(aim))
            .chain(growth)
            .collect()
    }

    fn table(&self) -> String {
        let mut table =
            String::from("| Work | Davit | kube-rs | Ratio | Aim |\n|---|---|---|---|---|\n");
        for work in &self.0 {
            let cell = |is_davit: bool| {
                let describe = |it: &Series| match it.who.split_once(' ') {
                    Some((_, form)) => format!("{form}: {}", it.describe()),
                    None => it.describe(),
                };
                work.series
                    .iter()
                    .filter(|it| it.is_davit() == is_davit)
                    .map(describe)
                    .collect::<Vec<_>>()
            };
            let ratios = work
                .series
                .iter()
                .filter_map(|it| work.ratio_to(it))
                .map(|it| format!("{it:.2}"))
                .collect();
            let verdict = |(aim, met): (String, bool)| {
                format!("{aim}: {}", if met { "met" } else { "**missed**" })
            };
            let verdicts = self.verdicts(work).into_iter().map(verdict).collect();
            let cells =
                [cell(true), cell(false), ratios, verdicts].map(|it: Vec<String>| it.join("<br>"));
            writeln!(
                table,
                "| {} ({}) | {} |",
                work.name,
                work.unit,
                cells.join(" | ")
            )
            .unwrap();
        }
        table
    }

    fn json(&self) -> Value {
        let work = |work: &Work| {
            let series = |it: &Series| json!({"who": it.who, "median": it.median(), "davitRatio": work.ratio_to(it), "samples": it.samples});
            let aims: Value = self
                .verdicts(work)
                .iter()
                .map(|(aim, met)| json!({"aim": aim, "met": met}))
                .collect();
            let series: Value = work.series.iter().map(series).collect();
            json!({"work": work.name, "unit": work.unit, "series": series, "aims": aims})
        };
        json!({"cores": std::thread::available_parallelism().unwrap(), "rows": Value::from_iter(self.0.iter().map(work))})
    }

    /// A bar for each median and a line for each spread, in the rows that have both a rival and an aim.
    fn plot(&self) -> String {
        const LEFT: f64 = 140.0;
        const LONGEST: f64 = 420.0;
        let (mut shapes, mut y) = (String::new(), 0);
        for work in self
            .0
            .iter()
            .filter(|it| !it.aims.is_empty() && it.series.iter().any(|it| !it.is_davit()))
        {
            y += 28;
            writeln!(
                shapes,
                r#"<text x="8" y="{y}" font-weight="bold">{} ({})</text>"#,
                work.name, work.unit
            )
            .unwrap();
            let most = work
                .series
                .iter()
                .map(|it| percentile(&it.samples, 100))
                .fold(f64::MIN_POSITIVE, f64::max);
            for series in &work.series {
                y += 18;
                let [least, median, worst] =
                    [0, 50, 100].map(|it| percentile(&series.samples, it) / most * LONGEST);
                let (who, value) = (&series.who, figure(series.median()));
                let colour = if series.is_davit() {
                    "#1f6feb"
                } else {
                    "#9aa4b0"
                };
                let (top, middle, from, to) = (y - 11, y - 4, LEFT + least, LEFT + worst);
                writeln!(
                    shapes,
                    "<text x='8' y='{y}'>{who}</text><rect x='{LEFT}' y='{top}' width='{median:.1}' height='14' \
                     fill='{colour}'/><path d='M{from:.1} {middle}H{to:.1}' stroke='black'/>\
                     <text x='{to:.1}' dx='6' y='{y}'>{value}</text>"
                )
                .unwrap();
            }
        }
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='620' height='{}' font-family='sans-serif' font-size='12'>\n\
             <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n",
            y + 16
        )
    }
}

#[test]
fn a_miss_is_reported_as_a_miss() {
    let mut report = Report::default();
    let (small, large) = (
        report.row_of("# keys", 1, "s"),
        report.row_of("# keys", 10, "s"),
    );
    report.add(&small, "Davit", 0.1);
    [3.0, 1.0, 2.0]
        .into_iter()
        .for_each(|sample| report.add(&large, "Davit", sample));
    report.add(&large, "kube-rs", 4.0);
    report.aim(&large, Aim::Ratio("kube-rs".into(), 0.5));
    report.aim(&large, Aim::AtMost(1.5));
    report.aim(&large, Aim::AlwaysAtMost(2.5));
    let expected = "| 10 keys (s) | 2.00 (1.00–3.00) | 4.00 | 0.50 | ≤ 0.5 of kube-rs: met<br>≤ 1.5: **missed**<br>\
                    each ≤ 2.5 (2 of 3 are): **missed**<br>≤ 10 times a tenth's (is 20.0): **missed** |\n";
    assert!(report.table().ends_with(expected), "{}", report.table());
}
