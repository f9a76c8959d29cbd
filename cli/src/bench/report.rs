//! Prints results as they come: as the table of nccl-tests, as CSV or as JSON.

use std::fs::{self, File};
use std::io::{self, Write, stdout};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
use symcoll_core::OpKind;

use super::arguments::{Arguments, Format, Mode, Operation};
use super::plot;
use super::timing::Measurement;
use crate::common::Outcome;

/// The table's two heading lines. Each has a part for the case, and a part that repeats for each form.
const HEADINGS: [[&str; 2]; 2] = [
    ["       size       count    type     redop  root", "       time   algbw   busbw #wrong"],
    ["        (B)  (elements)                        ", "       (us)  (GB/s)  (GB/s)       "],
];

pub struct Report<'a> {
    arguments: &'a Arguments,
    ranks: usize,
    title: String,
    /// The operation whose table is being printed.
    heading: Option<Operation>,
    /// A JSON object for each measurement so far. Every format is printed from these.
    rows: Vec<Value>,
    /// It shows on standard error, if that is a terminal.
    progress: ProgressBar,
}

/// Checks, before the sweep, that the chart can be written. It leaves an existing file as it is.
pub fn check_plot(arguments: &Arguments) -> Result<(), String> {
    let Some(path) = &arguments.plot else { return Ok(()) };
    let opened = match path.extension().is_some_and(|it| it.eq_ignore_ascii_case("svg")) {
        true => File::options().append(true).create(true).open(path),
        false => Err(io::Error::other("the chart is SVG, so its name must end in .svg")),
    };
    opened.map(drop).map_err(|problem| format!("--plot {}: {problem}", path.display()))
}

impl<'a> Report<'a> {
    pub fn start(arguments: &'a Arguments, mode: Mode, ranks: usize, lines: u64) -> Outcome<Self> {
        check_plot(arguments)?;
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} cases, {elapsed}")?;
        let progress =
            ProgressBar::new(lines).with_style(style).with_finish(ProgressFinish::AndClear);
        let Arguments { backend, memory, .. } = arguments;
        let title = format!(
            "symcoll bench: {ranks} ranks, {backend} backend, {memory} memory, {mode} mode"
        );
        if arguments.format == Format::Table {
            writeln!(stdout(), "# {title}")?;
        }
        Ok(Self { arguments, ranks, title, heading: None, rows: Vec::new(), progress })
    }

    /// Adds one line: a case out of place, and then in place if it has that form.
    pub fn add(&mut self, forms: &[Measurement]) -> io::Result<()> {
        let rows = Vec::from_iter(forms.iter().map(|form| self.row(form)));
        self.progress.clone().suspend(|| match self.arguments.format {
            Format::Table => self.print_line(forms[0].case.operation, &rows),
            Format::Csv => self.print_csv(&rows),
            Format::Json => Ok(()),
        })?;
        self.rows.extend(rows);
        self.progress.inc(1);
        Ok(())
    }

    /// Prints the summary, draws any chart, and returns how many elements were wrong.
    pub fn finish(self) -> Outcome<u64> {
        self.progress.finish_and_clear();
        let wrong = self.rows.iter().map(|row| row["wrong"].as_u64()).sum();
        if self.arguments.format == Format::Table {
            let verdict = match wrong {
                Some(0) => "0 OK".into(),
                Some(wrong) => format!("{wrong} FAILED"),
                None => "not checked".into(),
            };
            let total = self.rows.iter().filter_map(|row| row["busbw"].as_f64()).sum::<f64>();
            writeln!(stdout(), "# Wrong values      : {verdict}")?;
            writeln!(stdout(), "# Avg bus bandwidth : {:.2}", total / self.rows.len() as f64)?;
        } else if self.arguments.format == Format::Json {
            writeln!(stdout(), "{:#}", json!(self.rows))?;
        }
        if let Some(path) = &self.arguments.plot {
            fs::write(path, plot::draw(&self.title, &self.rows)?)?;
        }
        Ok(wrong.unwrap_or(0))
    }

    fn row(&self, &Measurement { case, time_us, wrong }: &Measurement) -> Value {
        let rounded = |value: f64| (value * 1e4).round() / 1e4;
        let algbw = case.used_bytes(self.ranks) as f64 / time_us.max(1e-4) / 1e3;
        json!({
            "op": case.operation.to_string(),
            "bytes": case.bytes,
            "in_place": case.in_place,
            "time_us": rounded(time_us),
            "algbw": rounded(algbw),
            "busbw": rounded(algbw * case.operation.bus_factor(self.ranks)),
            "wrong": wrong,
            "count": case.used_bytes(self.ranks) / case.dtype.size(),
            "type": case.dtype.to_string(),
            "redop": case.op.map(|op| OpKind::from(op).to_string()),
            "root": case.root,
            "ranks": self.ranks,
            "backend": self.arguments.backend.to_string(),
            "memory": self.arguments.memory.to_string(),
            "mode": case.mode.to_string(),
        })
    }

    /// Every cell is a number or one of this program's own names, so none needs quoting.
    fn print_csv(&self, rows: &[Value]) -> io::Result<()> {
        let print = |cells: Vec<String>| writeln!(stdout(), "{}", cells.join(","));
        let mut rows = rows.iter().filter_map(Value::as_object).peekable();
        if let Some(first) = rows.peek().filter(|_| self.rows.is_empty()) {
            print(first.keys().cloned().collect())?;
        }
        rows.try_for_each(|row| print(row.values().map(|value| cell(value, "")).collect()))
    }

    fn print_line(&mut self, operation: Operation, forms: &[Value]) -> io::Result<()> {
        let mut out = stdout().lock();
        if self.heading.replace(operation) != Some(operation) {
            let titles = if forms.len() == 2 { ["out-of-place", "in-place"] } else { [""; 2] };
            let titles = format!("# {operation:<48}{:^34}{:^34}", titles[0], titles[1]);
            let [names, units] =
                HEADINGS.map(|[case, form]| case.to_owned() + &form.repeat(forms.len()));
            writeln!(out, "#\n{}\n#{names}\n#{}", titles.trim_end(), units.trim_end())?;
        }
        let [size, count, dtype, op] =
            ["bytes", "count", "type", "redop"].map(|name| cell(&forms[0][name], "none"));
        let root = cell(&forms[0]["root"], if operation.has_root() { "each" } else { "-1" });
        write!(out, " {size:>11} {count:>11} {dtype:>7} {op:>9} {root:>5}")?;
        for form in forms {
            let [time, alg, bus] =
                ["time_us", "algbw", "busbw"].map(|name| form[name].as_f64().unwrap_or(0.0));
            write!(out, " {time:>10.3} {alg:>7.2} {bus:>7.2} {:>6}", cell(&form["wrong"], "N/A"))?;
        }
        writeln!(out)
    }
}

/// A value as text, or `absent` if it is null.
fn cell(value: &Value, absent: &str) -> String {
    match value {
        Value::Null => absent.into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
