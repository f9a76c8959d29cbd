//! Prints results as they come: as the table of nccl-tests, as CSV or as JSON.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Write, stdout};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use symcoll_core::OpKind;

use super::arguments::{Format, Mode, Operation};
use super::{Arguments, Case, plot};

/// The result of one form of one case.
pub struct Measurement {
    pub in_place: bool,
    /// The size used, which is the size asked for in whole elements and blocks.
    pub bytes: usize,
    pub time_us: f64,
    /// `None` if verification is off.
    pub wrong: Option<u64>,
}

pub struct Report<'a> {
    arguments: &'a Arguments,
    mode: Mode,
    ranks: usize,
    /// The operation whose table is being printed.
    heading: Option<Operation>,
    rows: Vec<Value>,
    /// On standard error, if that is a terminal.
    progress: ProgressBar,
}

/// Refuses a chart that could not be written, before the sweep and without emptying an older one.
pub fn check_plot(arguments: &Arguments) -> Result<(), String> {
    let Some(path) = &arguments.plot else { return Ok(()) };
    let opened =
        match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
            true => File::options()
                .append(true)
                .create(true)
                .open(path)
                .map(drop)
                .map_err(|error| error.to_string()),
            false => Err("the chart is SVG, so its name must end in .svg".into()),
        };
    opened.map_err(|problem| format!("--plot {}: {problem}", path.display()))
}

impl<'a> Report<'a> {
    pub fn start(
        arguments: &'a Arguments,
        mode: Mode,
        ranks: usize,
        cases: usize,
    ) -> Result<Self, Box<dyn Error>> {
        check_plot(arguments)?;
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} cases, {elapsed}")?;
        let progress =
            ProgressBar::new(cases as u64).with_style(style).with_finish(ProgressFinish::AndClear);
        let report = Self { arguments, mode, ranks, heading: None, rows: Vec::new(), progress };
        if arguments.format == Format::Table {
            writeln!(stdout(), "# {}", report.title())?;
        }
        Ok(report)
    }

    fn title(&self) -> String {
        let Self { arguments: Arguments { backend, memory, .. }, ranks, mode, .. } = self;
        format!("symcoll bench: {ranks} ranks, {backend} backend, {memory} memory, {mode} mode")
    }

    pub fn add(&mut self, case: Case, forms: &[Measurement]) -> io::Result<()> {
        let rows = Vec::from_iter(forms.iter().map(|form| self.row(case, form)));
        self.progress.clone().suspend(|| match self.arguments.format {
            Format::Table => self.print_line(case.operation, &rows),
            Format::Csv => self.print_csv(&rows),
            Format::Json => Ok(()),
        })?;
        self.rows.extend(rows);
        self.progress.inc(1);
        Ok(())
    }

    pub fn finish(self) -> Result<(), Box<dyn Error>> {
        self.progress.finish_and_clear();
        self.print_end()?;
        if let Some(path) = &self.arguments.plot {
            fs::write(path, plot::draw(&self.title(), &self.rows)?)?;
        }
        Ok(())
    }

    fn print_end(&self) -> io::Result<()> {
        let column =
            |name: &'static str| self.rows.iter().filter_map(move |row| row[name].as_f64());
        match self.arguments.format {
            Format::Table => {
                let wrong = match column("wrong").reduce(|a, b| a + b) {
                    Some(0.0) => "0 OK".into(),
                    Some(wrong) => format!("{wrong} FAILED"),
                    None => "not checked".into(),
                };
                let mean = column("busbw").sum::<f64>() / self.rows.len() as f64;
                writeln!(stdout(), "# Wrong values      : {wrong}\n# Avg bus bandwidth : {mean:.2}")
            }
            Format::Csv => Ok(()),
            Format::Json => writeln!(stdout(), "{:#}", json!(self.rows)),
        }
    }

    fn row(&self, case: Case, form: &Measurement) -> Value {
        let rounded = |value: f64| (value * 1e4).round() / 1e4;
        let algbw = form.bytes as f64 / form.time_us.max(1e-4) / 1e3;
        json!({
            "op": case.operation.to_string(),
            "bytes": case.bytes,
            "in_place": form.in_place,
            "time_us": rounded(form.time_us),
            "algbw": rounded(algbw),
            "busbw": rounded(algbw * case.operation.bus_factor(self.ranks)),
            "wrong": form.wrong,
            "count": form.bytes / case.dtype.size(),
            "type": case.dtype.to_string(),
            "redop": case.op.map(|op| OpKind::from(op).to_string()),
            "root": case.root,
            "ranks": self.ranks,
            "backend": self.arguments.backend.to_string(),
            "memory": self.arguments.memory.to_string(),
            "mode": self.mode.to_string(),
        })
    }

    /// Every cell is a number or a name of this program's own, so none needs quoting.
    fn print_csv(&self, rows: &[Value]) -> io::Result<()> {
        for (index, row) in rows.iter().filter_map(Value::as_object).enumerate() {
            if self.rows.is_empty() && index == 0 {
                writeln!(stdout(), "{}", Vec::from_iter(row.keys().cloned()).join(","))?;
            }
            writeln!(
                stdout(),
                "{}",
                Vec::from_iter(row.values().map(|value| cell(value, ""))).join(",")
            )?;
        }
        Ok(())
    }

    fn print_line(&mut self, operation: Operation, forms: &[Value]) -> io::Result<()> {
        let line = |left: [&str; 5], right: &dyn Fn(usize) -> [String; 4]| {
            let [size, count, dtype, op, root] = left;
            let cells = (0..forms.len())
                .map(right)
                .map(|[time, alg, bus, wrong]| format!(" {time:>10} {alg:>7} {bus:>7} {wrong:>6}"));
            format!(
                "{size:>11} {count:>11} {dtype:>7} {op:>9} {root:>5}{}",
                String::from_iter(cells)
            )
        };
        if self.heading.replace(operation) != Some(operation) {
            let titles = if forms.len() == 2 {
                format!("{:^34}{:^34}", "out-of-place", "in-place")
            } else {
                String::new()
            };
            let names = line(["size", "count", "type", "redop", "root"], &|_| {
                ["time", "algbw", "busbw", "#wrong"].map(Into::into)
            });
            let units = line(["(B)", "(elements)", "", "", ""], &|_| {
                ["(us)", "(GB/s)", "(GB/s)", ""].map(Into::into)
            });
            writeln!(
                stdout(),
                "#\n{}\n#{names}\n#{}",
                format!("# {operation:<48}{titles}").trim_end(),
                units.trim_end()
            )?;
        }
        let left = [
            ("bytes", ""),
            ("count", ""),
            ("type", ""),
            ("redop", "none"),
            ("root", if operation.has_root() { "each" } else { "-1" }),
        ];
        let left = left.map(|(name, absent)| cell(&forms[0][name], absent));
        let figures = |form: usize| {
            let number = |name: &str, digits: usize| {
                format!("{:.digits$}", forms[form][name].as_f64().unwrap_or(0.0))
            };
            [
                number("time_us", 3),
                number("algbw", 2),
                number("busbw", 2),
                cell(&forms[form]["wrong"], "N/A"),
            ]
        };
        writeln!(stdout(), " {}", line(left.each_ref().map(String::as_str), &figures))
    }
}

fn cell(value: &Value, absent: &str) -> String {
    match value {
        Value::Null => absent.into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
