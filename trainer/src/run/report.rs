//! Renders a run's report as a self-contained HTML page.

use anyhow::Result;
use bpb_wire::ReadCounts;
use maud::{DOCTYPE, Html, html};
use plotters::prelude::*;

use super::{MetricsRecord, RunState};
use crate::model::Architecture;
use crate::summary::Summary;

const CHART_SIZE: (u32, u32) = (520, 280);
/// Colors from the Okabe-Ito palette, which color-blind readers can distinguish.
const SERIES_COLORS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];
const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1120px; margin: 2em auto; padding: 0 1em }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(460px, 100%), 1fr)); gap: 0 2.5em }
h1 { margin-bottom: 0 } h2 { font-size: 1.05em; margin: 1.6em 0 .4em } small { margin-left: 1.2em }
svg { width: 100%; height: auto } p { margin: .3em 0 } pre { white-space: pre-wrap; overflow-wrap: anywhere; columns: 2; margin: 0 }
table { width: 100%; border-collapse: collapse } th { font-weight: normal; text-align: left }
th, td { padding: .2em .8em .2em 0; white-space: nowrap } td { text-align: right; font-variant-numeric: tabular-nums }
td.bar { width: 50% } td.bar div { height: .9em; background: #0072b2 }
";

type Series = (&'static str, Vec<(f64, f64)>);

/// Renders `series` over steps or epochs. Renders nothing if they have no points.
fn render_line_chart(
    title: &str,
    x_label: &str,
    series: &[Series],
    starts_at_zero: bool,
) -> Result<Html> {
    let points = || series.iter().flat_map(|(_, points)| points);
    let Some(max_x) = points().map(|point| point.0).reduce(f64::max) else { return Ok(html! {}) };
    let (min_y, max_y) = points().fold((f64::MAX, f64::MIN), |(min_y, max_y), point| {
        (min_y.min(point.1), max_y.max(point.1))
    });
    let margin = (0.08 * (max_y - min_y)).max(0.02 * max_y.abs()).max(1e-6);
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, CHART_SIZE).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(8).margin_right(24).x_label_area_size(40).y_label_area_size(64);
        let mut chart = builder.build_cartesian_2d(
            0..max_x as u64 + 1,
            if starts_at_zero { 0.0 } else { min_y - margin }..max_y + margin,
        )?;
        // The light lines are transparent, because a count of zero makes plotters loop forever.
        chart
            .configure_mesh()
            .x_desc(x_label)
            .x_labels(6)
            .y_labels(6)
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(("sans-serif", 16))
            .draw()?;
        for ((_, points), color) in series.iter().zip(SERIES_COLORS) {
            let line =
                LineSeries::new(points.iter().map(|&(x, y)| (x as u64, y)), color.stroke_width(2));
            chart.draw_series(line.point_size(if points.len() < 30 { 3 } else { 0 }))?;
        }
    }
    let legend = series
        .iter()
        .zip(SERIES_COLORS)
        .filter(|((_, points), _)| series.len() > 1 && !points.is_empty());
    Ok(html! { section {
        h2 {
            (title)
            @for ((name, _), RGBColor(red, green, blue)) in legend {
                small style=(format!("color: rgb({red} {green} {blue})")) { "— " (name) }
            }
        }
        (Html::from_already_escaped(svg))
    } })
}

/// Renders a horizontal bar for each of `rows`, which has a name, a value and the formatted value.
fn render_bar_chart(rows: &[(String, f64, String)]) -> Html {
    let max_value = rows.iter().map(|row| row.1).fold(f64::MIN_POSITIVE, f64::max);
    html! { table { @for (name, value, text) in rows {
        tr { th { (name) } td { (text) } td.bar { div style=(format!("width: {:.1}%", 100.0 * value / max_value)) {} } }
    } } }
}

fn compute_hit_rates(kind: &str, reads: ReadCounts) -> impl Iterator<Item = (String, f64, String)> {
    let total = reads.counts_by_tier().iter().map(|(_, count)| count).sum::<u64>().max(1) as f64;
    reads.counts_by_tier().into_iter().map(move |(tier, count)| {
        let fraction = count as f64 / total;
        (format!("{kind} {tier}"), fraction, format!("{:.1}%", 100.0 * fraction))
    })
}

/// Renders the report of `state` and `summary`. `options` is the text of the options file.
pub fn render_page(state: &RunState, summary: &Summary, options: &str) -> Result<String> {
    let collect_step_series = |index: usize| {
        Vec::from_iter(state.history.iter().filter_map(|record| match *record {
            MetricsRecord::Steps { step, loss, seeds, rows, rows_max } => {
                Some((step as f64, [loss, seeds, rows, rows_max as f64][index]))
            }
            MetricsRecord::Epoch(_) => None,
        }))
    };
    let epoch_losses = state.iter_epochs().map(|epoch| (epoch.step as f64, epoch.loss)).collect();
    let mut charts = vec![render_line_chart(
        "Training loss",
        "step",
        &[("steps", collect_step_series(0)), ("epochs", epoch_losses)],
        true,
    )?];
    for (metric, title) in [
        ("accuracy", "Accuracy"),
        ("auc", "ROC-AUC"),
        ("f1", "F1"),
        ("rmse", "RMSE"),
        ("mrr", "MRR"),
    ] {
        let series = ["valid", "test"].map(|split| {
            let value = |epoch: &super::EpochRecord| {
                let (_, metrics) = epoch.evaluation.splits().find(|(name, _)| *name == split)?;
                Some((
                    epoch.epoch as f64,
                    metrics.iter_named().find(|(name, _)| *name == metric)?.1,
                ))
            };
            (split, state.iter_epochs().filter_map(value).collect())
        });
        charts.push(render_line_chart(title, "epoch", &series, false)?);
    }
    charts.push(render_line_chart(
        "Seeds in a batch",
        "step",
        &[("mean", collect_step_series(1))],
        true,
    )?);
    charts.push(render_line_chart(
        "Rows in a batch",
        "step",
        &[("mean", collect_step_series(2)), ("largest", collect_step_series(3))],
        true,
    )?);

    let stages = summary.speed.stages;
    let times =
        stages.list_work_stages().into_iter().chain([("waiting for batches", stages.waiting_ms)]);
    let times =
        Vec::from_iter(times.map(|(stage, ms)| (stage.to_owned(), ms, format!("{ms:.2} ms"))));
    let evaluation_seconds: f64 = state.iter_epochs().map(|epoch| epoch.evaluation_seconds).sum();
    let config = state.metadata.config;
    let model_name = match config.architecture {
        Architecture::Sage => "SAGE",
        Architecture::Gcn => "GCN",
        Architecture::Gat => "GAT",
    };
    let title = format!("{model_name} with {} layers", config.layer_count);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "BPB run: " (title) }
                style { (Html::from_already_escaped_const(STYLE)) }
            }
            body {
                h1 { (title) }
                p { "It predicts " (state.metadata.target.describe()) " on dataset " (state.metadata.dataset_id) "." }
                @for line in summary.to_string().lines() { p { (line) } }
                main {
                    @for chart in charts { (chart) }
                    section {
                        h2 { "Time in a step" }
                        (render_bar_chart(&times))
                        p { "Planning, sampling and fetching run beside compute. Evaluation took " (format!("{evaluation_seconds:.1}")) " s in all." }
                    }
                    section {
                        h2 { "Where the data was found" }
                        @let stats = &summary.storage;
                        (render_bar_chart(&Vec::from_iter(compute_hit_rates("rows", stats.rows).chain(compute_hit_rates("edges", stats.lists)))))
                        p { "The data is " (stats.storage) "." }
                        @if stats.traffic.remote_rows > 0 { p { "From other stores: " (stats.traffic) "." } }
                    }
                    section { h2 { "Options" } pre { (options) } }
                }
            }
        }
    };
    Ok(page.into_string())
}
