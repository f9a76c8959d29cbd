//! Draws latency and bandwidth against size, as SVG.

use plotters::coord::Shift;
use plotters::prelude::*;
use serde_json::Value;

use crate::common::Outcome;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// The chart of a report's rows. It has one curve for each operation, type and operator, out of place.
pub fn draw(title: &str, rows: &[Value]) -> Outcome<String> {
    let is_drawn = |row: &&Value| row["in_place"] == false && row["count"] != 0;
    let rows = Vec::from_iter(rows.iter().filter(is_drawn));
    if rows.is_empty() {
        return Err("--plot needs an operation with a size".into());
    }
    let curves = Vec::from_iter(rows.chunk_by(|one, next| name(one) == name(next)));
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (1000, 420)).into_drawing_area();
        page.fill(&WHITE)?;
        let (left, right) = page.titled(title, ("sans-serif", 18))?.split_horizontally(500);
        panel(&left, &curves, "time_us", "Latency, µs")?;
        panel(&right, &curves, "algbw", "Bandwidth, GB/s")?;
        page.present()?;
    }
    Ok(svg)
}

fn name(row: &Value) -> String {
    Vec::from_iter(["op", "type", "redop"].iter().filter_map(|column| row[column].as_str()))
        .join(" ")
}

/// Draws `column` against size. Both axes are logarithmic.
fn panel(area: &Area, curves: &[&[&Value]], column: &str, label: &str) -> Outcome<()> {
    let number = |row: &Value, column: &str| row[column].as_f64().unwrap_or(0.0).max(1e-4);
    let span = |column| {
        let values = curves.iter().copied().flatten().map(|row| number(row, column));
        values.clone().fold(f64::MAX, f64::min) / 1.5..values.fold(0.0, f64::max) * 1.5
    };
    let sizes = span("bytes").log_scale().base(4.0);
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(sizes, span(column).log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 14))
        .x_desc("Size")
        .y_desc(label)
        .x_label_formatter(&|&bytes| size(bytes))
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    for (curve, colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let points = curve.iter().map(|row| (number(row, "bytes"), number(row, column)));
        let line = colour.filled().stroke_width(2);
        let series = chart.draw_series(LineSeries::new(points, line).point_size(2))?;
        series
            .label(name(curve[0]))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], line));
    }
    // Latency rises to the right, which leaves this corner free. One legend serves both panels.
    if column == "time_us" {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 14)).draw()?;
    }
    Ok(())
}

fn size(bytes: f64) -> String {
    let power = ((bytes.round().log2() / 10.0) as usize).min(4);
    format!("{:.0}{}", bytes / 1024f64.powi(power as i32), ["", "K", "M", "G", "T"][power])
}
