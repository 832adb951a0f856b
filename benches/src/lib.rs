//! How the benchmarks show a figure.

/// The median and the range of the rounds.
#[derive(Clone, Copy)]
pub struct Spread {
    /// The lowest.
    pub low: f64,
    /// The median.
    pub median: f64,
    /// The highest.
    pub high: f64,
}

impl Spread {
    /// Returns `None` if there are no values.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (&low, &high) = (values.first()?, values.last()?);
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { low, median, high })
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [median, low, high] = [self.median, self.low, self.high].map(short);
        let dash = if self.low < 0.0 { " to " } else { "–" };
        if low == high { f.write_str(&median) } else { write!(f, "{median} ({low}{dash}{high})") }
    }
}

/// Formats a number with about three significant digits.
pub fn short(value: f64) -> String {
    let (value, unit) = match value.abs() {
        1e6.. => (value / 1e6, "M"),
        1e4.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let decimals = [10.0, 100.0].iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}{unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_median_and_the_range() {
        let spread = |values: &[f64]| Spread::of(values.to_vec()).map(|spread| spread.to_string());
        assert_eq!(spread(&[900.0, 1.0, 20.0]).unwrap(), "20.0 (1.00–900)");
        assert_eq!(spread(&[9e6, -1.0, 2e4, 3e4]).unwrap(), "25.0k (-1.00 to 9.00M)");
        assert_eq!(spread(&[]), None);
    }
}
