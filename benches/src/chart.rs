//! A workload's rates as a bar chart: the median, and a line for the range.

use std::path::Path;

use anyhow::Result;
use lowmark_bench::{Spread, short};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::runner::CaseResult;
use crate::workload::Workload;

const FIRST: RGBColor = RGBColor(0x1f, 0x6f, 0xeb);
const OTHERS: RGBColor = RGBColor(0xaf, 0xb8, 0xc1);

pub(crate) fn draw(path: &Path, workload: Workload, rows: &[CaseResult]) -> Result<()> {
    let rates = |row: &CaseResult| Spread::of(row.samples.iter().map(|sample| sample.rate));
    let bars = Vec::from_iter(rows.iter().filter_map(|row| Some((&*row.name, rates(row)?))));
    let most = bars.iter().map(|(_, rates)| rates.high).fold(1.0, f64::max);
    let area = SVGBackend::new(path, (840, 56 + 28 * bars.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{workload}: records per second"), ("sans-serif", 20))
        .margin(8)
        .margin_left(290)
        .build_cartesian_2d(0.0..most * 1.12, -(bars.len() as f64) + 0.5..0.5)?;
    let font = TextStyle::from(("sans-serif", 17));
    let [before, after] =
        [HPos::Right, HPos::Left].map(|side| font.pos(Pos::new(side, VPos::Center)));
    for (place, (name, Spread { low, median, high })) in bars.into_iter().enumerate() {
        let (y, colour) = (-(place as f64), if place == 0 { FIRST } else { OTHERS });
        chart.draw_series([Rectangle::new(
            [(0.0, y - 0.35), (median, y + 0.35)],
            colour.filled(),
        )])?;
        chart.draw_series([PathElement::new([(low, y), (high, y)], BLACK)])?;
        let [(left, middle), (right, _)] = [0.0, high].map(|x| chart.backend_coord(&(x, y)));
        area.draw_text(name, &before, (left - 8, middle))?;
        area.draw_text(&short(median), &after, (right + 8, middle))?;
    }
    Ok(area.present()?)
}
