//! The module table for spreadsheets and scripts: base units, and empty where not measured.

use csv::{QuoteStyle, WriterBuilder};

use crate::profile::{ModuleRow, Snapshot};
use crate::text::printable;

type Column = (&'static str, fn(&ModuleRow) -> Option<u64>);

const FIGURES: [Column; 15] = [
    ("params", |row| Some(row.info.params)),
    ("trainable", |row| Some(row.info.trainable)),
    ("calls", |row| row.calls),
    ("flops_forward", |row| Some(row.flops?.forward)),
    ("flops_backward", |row| Some(row.flops?.backward)),
    ("flops_recompute", |row| Some(row.flops?.recompute)),
    ("time_ns_forward", |row| Some(row.time_ns?.forward)),
    ("time_ns_backward", |row| Some(row.time_ns?.backward)),
    ("time_ns_recompute", |row| Some(row.time_ns?.recompute)),
    ("activation_bytes", |row| Some(row.memory?.activations)),
    ("peak_bytes", |row| row.memory?.peak),
    ("traffic_bytes", |row| Some(row.traffic?.bytes)),
    ("blocked_ns", |row| Some(row.traffic?.blocked_ns)),
    ("flops_lower_bound", |row| row.flops.map(|_| row.lower_bound.into())),
    ("time_estimated", |row| row.time_ns.map(|_| row.estimated.into())),
];

pub fn module_csv(snapshot: &Snapshot) -> anyhow::Result<String> {
    // Quotes keep a name whole where a spreadsheet also splits at semicolons.
    let mut writer = WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(vec![]);
    writer.write_record(["path", "type"].into_iter().chain(FIGURES.map(|(title, _)| title)))?;
    for row in &snapshot.modules {
        let names = [as_text(&row.info.path), as_text(&row.info.type_name)];
        let figures = FIGURES.map(|(_, get)| get(row).map(|n| n.to_string()).unwrap_or_default());
        writer.write_record(names.into_iter().chain(figures))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Puts an apostrophe before what a spreadsheet would take for a formula, a number (`1.10`, from
/// nested sequences), a truth value or a date (`dec1`, from a decoder).
fn as_text(name: &str) -> String {
    const MONTHS: &str = "january february march april may june july august september october \
                          november december";
    let name = printable(name);
    let lower = name.to_lowercase();
    let word = lower.trim_end_matches(|c: char| c.is_ascii_digit() || " .-/,".contains(c));
    let is_date = (3..lower.len()).contains(&word.len())
        && MONTHS.split(' ').any(|month| month.starts_with(word));
    let is_plain = name.chars().next().is_none_or(|first| first.is_alphabetic() || first == '_');
    if is_plain && !is_date && !matches!(&*lower, "true" | "false") {
        name.into()
    } else {
        format!("'{name}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::synthetic::Job;

    #[test]
    fn names_stay_text() {
        for name in ["=1+1", "+a", "-a", "@a", " =a", "0", "1.10", "TRUE", "dec1", "Sept.2", "'a"] {
            assert_eq!(as_text(name), format!("'{name}"));
        }
        for name in ["", "transformer.h.0", "_orig_mod", "dec", "decoder.1", "ma1", "注意"] {
            assert_eq!(as_text(name), name);
        }
        assert_eq!(as_text("a\n\x1b"), r"a\n\x1b");
    }

    #[test]
    fn figures_are_exact_and_unknown_is_empty() {
        let mut snapshot = Job::new(1, 1).trained(3).snapshot();
        std::sync::Arc::make_mut(&mut snapshot.modules[0].info).type_name = "a,\"b\";c".into();
        snapshot.modules[0].lower_bound = true;
        let text = module_csv(&snapshot).unwrap();
        let rows: Vec<std::collections::HashMap<String, String>> =
            csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect();
        assert_eq!(rows.len(), snapshot.modules.len());
        assert_eq!(rows[0]["type"], "a,\"b\";c");
        assert_eq!(rows[0]["flops_backward"], "8000000");
        assert_eq!(rows[0]["flops_recompute"], "0");
        assert_eq!(rows[0]["activation_bytes"], "");
        assert_eq!([&rows[0]["flops_lower_bound"], &rows[0]["time_estimated"]], ["1", "0"]);
    }
}
