//! The samples, as a table, as JSON and as a plot. Lower is better in every row.

use std::{fmt::Write, fs, path::Path};

use serde_json::{Value, json};

#[derive(Default)]
pub struct Report(Vec<Work>);

pub struct Row(usize);

struct Work {
    name: String,
    unit: &'static str,
    series: Vec<Series>,
    is_plotted: bool,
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

/// Three significant digits, or all digits before the decimal point.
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
        let [least, median, most] =
            [0, 50, 100].map(|percent| figure(percentile(&self.samples, percent)));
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
            .find(|series| series.who == who)
            .map(Series::median)
    }

    /// Davit's median divided by the peer's.
    fn ratio_to(&self, peer: &Series) -> Option<f64> {
        Some(self.median_of("Davit")? / peer.median())
            .filter(|ratio| !peer.is_davit() && ratio.is_finite())
    }
}

impl Report {
    pub fn row(&mut self, name: &str, unit: &'static str) -> Row {
        eprintln!("measuring: {name}");
        self.0.push(Work {
            name: name.into(),
            unit,
            series: vec![],
            is_plotted: false,
        });
        Row(self.0.len() - 1)
    }

    pub fn add(&mut self, row: &Row, who: &str, sample: f64) {
        let series = &mut self.0[row.0].series;
        match series.iter_mut().find(|series| series.who == who) {
            Some(series) => series.samples.push(sample),
            None => series.push(Series {
                who: who.into(),
                samples: vec![sample],
            }),
        }
    }

    /// Shows `row` in the plot as well as in the table.
    pub fn add_to_plot(&mut self, row: &Row) {
        self.0[row.0].is_plotted = true;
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

    fn table(&self) -> String {
        let mut table = String::from("| Work | Davit | Native | Ratio |\n|---|---|---|---|\n");
        for work in &self.0 {
            let cell = |is_davit: bool| {
                let describe = |series: &Series| match series.who.strip_prefix("Davit") {
                    Some("") => series.describe(),
                    form => format!(
                        "{}: {}",
                        form.unwrap_or(&series.who).trim_start_matches(", "),
                        series.describe()
                    ),
                };
                work.series
                    .iter()
                    .filter(|series| series.is_davit() == is_davit)
                    .map(describe)
                    .collect::<Vec<_>>()
            };
            let ratios = work
                .series
                .iter()
                .filter_map(|peer| work.ratio_to(peer))
                .map(|ratio| format!("{ratio:.2}"))
                .collect();
            let cells =
                [cell(true), cell(false), ratios].map(|lines: Vec<String>| lines.join("<br>"));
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
            let series = |series: &Series| {
                json!({
                    "who": series.who,
                    "median": series.median(),
                    "davitRatio": work.ratio_to(series),
                    "samples": series.samples,
                })
            };
            let series: Value = work.series.iter().map(series).collect();
            json!({"work": work.name, "unit": work.unit, "series": series})
        };
        json!({
            "cores": std::thread::available_parallelism().unwrap(),
            "rows": Value::from_iter(self.0.iter().map(work)),
        })
    }

    /// Draws a bar for each median, and a line from the smallest sample to the largest.
    fn plot(&self) -> String {
        const LEFT: f64 = 140.0;
        const LONGEST: f64 = 420.0;
        let (mut shapes, mut y) = (String::new(), 0);
        for work in self.0.iter().filter(|work| work.is_plotted) {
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
                .map(|series| percentile(&series.samples, 100))
                .fold(f64::MIN_POSITIVE, f64::max);
            for series in &work.series {
                y += 18;
                let [least, median, worst] = [0, 50, 100]
                    .map(|percent| percentile(&series.samples, percent) / most * LONGEST);
                let (who, value) = (&series.who, figure(series.median()));
                let colour = if series.is_davit() {
                    "#1f6feb"
                } else {
                    "#9aa4b0"
                };
                let (top, middle, from, to) = (y - 11, y - 4, LEFT + least, LEFT + worst);
                writeln!(
                    shapes,
                    "<text x='8' y='{y}'>{who}</text><rect x='{LEFT}' y='{top}' \
                     width='{median:.1}' height='14' \
                     fill='{colour}'/><path d='M{from:.1} {middle}H{to:.1}' stroke='black'/>\
                     <text x='{to:.1}' dx='6' y='{y}'>{value}</text>"
                )
                .unwrap();
            }
        }
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='620' height='{}' \
             font-family='sans-serif' font-size='12'>\n\
             <rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n",
            y + 16
        )
    }
}

#[test]
fn the_table_has_every_row_and_the_plot_only_the_chosen_ones() {
    let mut report = Report::default();
    let (alone, compared) = (report.row("1 key", "s"), report.row("10 keys", "s"));
    report.add(&alone, "Davit", 0.1);
    for sample in [3.0, 1.0, 2.0] {
        report.add(&compared, "Davit", sample);
    }
    report.add(&compared, "kube-rs", 4.0);
    report.add(&compared, "kube-rs paged", 1.0);
    report.add_to_plot(&compared);

    assert_eq!(
        report.table(),
        "| Work | Davit | Native | Ratio |\n\
         |---|---|---|---|\n\
         | 1 key (s) | 0.100 |  |  |\n\
         | 10 keys (s) | 2.00 (1.00–3.00) | kube-rs: 4.00<br>kube-rs paged: 1.00 | 0.50<br>2.00 |\n"
    );
    let plot = report.plot();
    assert!(
        plot.contains("10 keys (s)") && !plot.contains("1 key (s)"),
        "{plot}"
    );
}
