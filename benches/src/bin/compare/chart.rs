//! Latency and throughput against the message size.

use crate::{programs::Program, runner::Runner, table::figure};
use anyhow::Result;
use plotters::prelude::*;

pub const SIZES: [u64; 8] = [
    64,
    256,
    1 << 10,
    4 << 10,
    16 << 10,
    64 << 10,
    256 << 10,
    1 << 20,
];
/// Distinct to colour-blind readers too.
const COLOURS: [RGBColor; 4] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(110, 110, 110),
];

/// A name, and the program for each size.
pub type Series<'a> = (&'a str, &'a dyn Fn(u64) -> Program);

pub fn latency(runner: &Runner<'_>, series: &[Series<'_>]) -> Result<()> {
    draw(
        runner,
        "latency",
        "round trip, µs (lower is better)",
        series,
        |_, micros| micros,
    )
}

pub fn throughput(runner: &Runner<'_>, series: &[Series<'_>]) -> Result<()> {
    draw(
        runner,
        "throughput",
        "one way, MB/s (higher is better)",
        series,
        |size, micros| size / micros,
    )
}

/// Iterations that take about as long at every size: `small` for the smallest.
pub fn iters(size: u64, small: u64, bytes_per_iter_cost: u64) -> u64 {
    small / (1 + size / bytes_per_iter_cost)
}

fn draw(
    runner: &Runner<'_>,
    name: &str,
    axis: &str,
    series: &[Series<'_>],
    value: fn(f64, f64) -> f64,
) -> Result<()> {
    let mut lines = vec![Vec::new(); series.len()];
    for size in SIZES {
        let programs: Vec<_> = series.iter().map(|(_, program)| program(size)).collect();
        for (line, micros) in lines.iter_mut().zip(runner.medians(&programs)?) {
            line.push((size.ilog2(), value(size as f64, micros)));
        }
    }
    let values = || lines.iter().flatten().map(|&(_, value)| value);
    let (low, high) = (
        values().fold(f64::MAX, f64::min) / 1.5,
        values().fold(0.0, f64::max) * 1.5,
    );

    let path = runner.file(&format!("{name}.svg"));
    let canvas = SVGBackend::new(&path, (720, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(
            format!("{} {name}", runner.flags.ib_dev),
            ("sans-serif", 20),
        )
        .margin(12)
        .margin_right(30)
        .x_label_area_size(44)
        .y_label_area_size(70)
        .build_cartesian_2d(
            SIZES[0].ilog2()..SIZES[SIZES.len() - 1].ilog2(),
            (low..high).log_scale(),
        )?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_labels(SIZES.len())
        .y_labels(6)
        .x_label_formatter(&|&bits| {
            format!(
                "{} {}",
                1 << (bits % 10),
                ["B", "KiB", "MiB"][bits as usize / 10]
            )
        })
        .y_label_formatter(&|&value| {
            if value < 1.0 {
                figure(value)
            } else {
                format!("{value:.0}")
            }
        })
        .x_desc("message size")
        .y_desc(axis)
        .draw()?;
    for ((line, (label, _)), colour) in lines.into_iter().zip(series).zip(COLOURS) {
        let style = colour.filled().stroke_width(2);
        let sample = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart
            .draw_series(LineSeries::new(line, style).point_size(3))?
            .label(*label)
            .legend(sample);
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::LowerRight)
        .label_font(("sans-serif", 15));
    legend.background_style(WHITE).border_style(BLACK).draw()?;
    Ok(canvas.present()?)
}
