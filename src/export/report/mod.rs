//! One page about a run, to attach to a bug or send to a colleague.

mod chart;
mod contents;
mod html;
mod markdown;

pub use html::html;
pub use markdown::markdown;

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::profile::synthetic::Job;
    use crate::profile::{MetricPoint, Snapshot};
    use crate::protocol::{Excerpt, Finding, Frame, Real};

    const HOSTILE: &str = "<img src=//x> [a](//b) | `c`\n# d ``` \u{202e}";

    fn hostile() -> Snapshot {
        let mut snapshot = Job::new(2, 2).trained(12).snapshot();
        let text = || HOSTILE.to_owned();
        (snapshot.run.name, snapshot.run.command) = (Some(text()), Some(text()));
        Arc::make_mut(&mut snapshot.modules[1].info).type_name = text();
        snapshot.metrics.insert(text(), vec![MetricPoint { step: 1, value: Real(f64::NAN) }]);
        snapshot.config = Some(serde_json::json!({HOSTILE: HOSTILE}));
        snapshot.findings = vec![Finding {
            kind: "crash".into(),
            message: text(),
            source: Some(text()),
            stack: vec![Frame { file: text(), line: 2, function: text() }],
            excerpt: Some(Excerpt { first_line: 2, line: 2, lines: vec![text()] }),
            ..Finding::default()
        }];
        snapshot
    }

    #[test]
    fn users_text_stays_text_in_a_page() {
        let page = super::html(&hostile());
        assert!(page.contains("&lt;img src=//x&gt;") && page.contains("<svg"));
        assert!(!page.contains("<img") && !page.contains("<script") && !page.contains('\u{202e}'));
        assert!(!page.contains("NaN,") && !page.contains("href") && !page.contains("url("));
    }

    #[test]
    fn users_text_stays_text_in_markdown() {
        let text = super::markdown(&hostile());
        let outside_code = text.lines().filter(|line| !line.starts_with("    "));
        for line in outside_code.map(|line| line.replace("\\<", "").replace("\\[", "")) {
            assert!(!line.contains(['<', '[']) && !line.starts_with("# d "), "{line}");
        }
        assert!(text.contains(r"\<img src=//x\> \[a\](//b) \| \`c\`"), "{text}");
    }

    #[test]
    fn an_empty_snapshot_has_a_page_too() {
        assert!(super::html(&Snapshot::default()).contains("No step was seen"));
    }
}
